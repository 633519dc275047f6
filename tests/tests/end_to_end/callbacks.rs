//! What the program's own code may do, when the library runs it, without corrupting memory.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};

use ucp::{Buffer, Pack, Packed};
use ucx_tests::*;

const LARGE: usize = 1 << 20;

#[test]
fn a_panic_whose_payload_panics_still_ends_a_blocking_send() {
    struct Unruly(bool);
    impl Drop for Unruly {
        fn drop(&mut self) {
            assert!(!self.0, "dropping the payload");
        }
    }

    let pair = Pair::new(Setup::shm_and_cma());
    pair.a.on_active_message(0, |message| panic_any(Unruly(message.len() > 1))).unwrap();
    pair.back().report().unwrap();
    // Both come in one round, which can pass on only the first panic.
    for bytes in [&b"1"[..], b"22"] {
        assert!(pair.back().try_am_send(0, &[], bytes).unwrap());
    }

    let mut buffer = vec![1; LARGE];
    let send = || pair.endpoint.tag_send_blocking(&buffer, 1, far_off());
    assert!(catch_unwind(AssertUnwindSafe(send)).is_err());
    buffer.fill(2);
    let receive = pair.b().tag_receive(vec![0; LARGE], 1);
    idle(&[pair.b()]);
    assert_unread(receive);
}

#[test]
fn a_worker_that_its_pack_callback_drops_lets_go_before_buffers_are_freed() {
    thread_local!(static STEPS: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default());
    fn next_step() {
        STEPS.with_borrow_mut(Vec::pop).unwrap()();
    }

    struct Meddler;
    impl Pack for Meddler {
        fn size(&self) -> usize {
            1
        }
        fn pack(&mut self, _offset: usize, _room: &mut [u8]) {
            next_step();
        }
    }

    struct Watched(Vec<u8>);
    // SAFETY: The vector is left alone until this is dropped.
    unsafe impl Buffer for Watched {
        fn bytes(&self) -> *const [u8] {
            self.0.bytes()
        }
    }
    impl Drop for Watched {
        fn drop(&mut self) {
            self.0.fill(2);
            next_step();
        }
    }

    let context = Setup::shm_and_cma().context(&[]);
    let (a, b) = (context.worker().unwrap(), context.worker().unwrap());
    let endpoint = a.connect(b.address()).unwrap();
    endpoint.report().unwrap();
    drop(endpoint.tag_send(Watched(vec![1; LARGE]), 1));
    let read = move || {
        let receive = b.tag_receive(vec![0; LARGE], 1);
        idle(&[&b]);
        assert_unread(receive);
    };
    STEPS.set(vec![Box::new(read), Box::new(|| drop(a))]);
    drop(endpoint.tag_send(Packed::new(Meddler), 2));
    drop(endpoint);
    assert!(STEPS.with_borrow(Vec::is_empty));
}

#[track_caller]
fn assert_unread(mut receive: ucp::Request<Vec<u8>, ucp::TagInfo>) {
    assert!(
        !receive.test() || receive.wait().is_err(),
        "the peer read a buffer that was taken back"
    );
}
