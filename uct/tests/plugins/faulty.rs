//! The host checks the counts and pointers that a transport's safe methods return.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use ucs::config::Config;
use uct::{Access, EndpointId, Status};

use crate::support::{Folder, probe, scan};

fn open() -> uct::Domain {
    let folder = Folder::with("probe", &probe());
    let plugin = scan(&[&folder.path], &[]).unwrap().load("probe").unwrap();
    plugin.open("quiet", &Config::default()).unwrap()
}

#[test]
fn a_miscounted_body_exposes_no_old_memory() {
    let (mut interface, _) = open().open_interface(false, &Config::default()).unwrap();
    let mut body = vec![MaybeUninit::new(7); 100_000];
    assert_eq!(interface.read_body(EndpointId(0), &mut body), Ok(100_000));
    // SAFETY: The vector was made of initialised bytes.
    assert!(unsafe { body.assume_init_ref() }.iter().all(|&byte| byte == 0));
    let error = interface.read_body(EndpointId(1), &mut body[..10]).unwrap_err();
    assert_eq!(error.message(), "probe read 11 bytes into 10");
}

#[test]
fn an_allocation_that_is_short_misplaced_or_unmapped_is_refused() {
    let (domain, all) = (open(), Access::all());
    domain.allocate(4096, all, None).unwrap();
    let elsewhere = Some(NonNull::dangling());
    for (length, access, fixed) in
        [(8192, all, None), (4096, all, elsewhere), (4096, Access::empty(), None)]
    {
        assert_eq!(domain.allocate(length, access, fixed).unwrap_err().status(), Status::Io);
    }
}
