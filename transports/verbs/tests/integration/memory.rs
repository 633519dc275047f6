//! The cache of registrations.

use ucs::config::Config;
use uct::transport::Registration;
use uct::{Access, Buffer};
use uct_verbs::simulated::{Adapter, Model};
use uct_verbs::{Memory, Port};

#[test]
fn only_local_use_inside_a_live_registration_shares_it() {
    let adapter = Adapter::plug_in(Model::default());
    let memory = Memory::new(&Port::open(&adapter.port(), &Config::default()).unwrap());
    let bytes = vec![0u8; 3000];
    let register = |offset: usize, length, access| {
        // SAFETY: The bytes outlive every registration, and nothing accesses them.
        unsafe { memory.register(Buffer::new(&bytes[offset], length), access) }.unwrap()
    };
    let whole = register(1000, 1000, Access::all());
    let is_shared = |offset, length, access| {
        let before = adapter.counters().registrations;
        assert_ne!(register(offset, length, access).memory().local_key, 0);
        adapter.counters().registrations == before
    };
    assert!(is_shared(1000, 1000, Access::empty()) && is_shared(1999, 1, Access::empty()));
    assert!(!is_shared(999, 2, Access::empty()) && !is_shared(1999, 2, Access::empty()));
    // A peer's key must die with its own registration, and a second one here evicts nothing.
    assert!(!is_shared(1000, 10, Access::READ) && is_shared(1500, 10, Access::empty()));

    let part = register(1500, 10, Access::empty());
    assert_eq!(part.memory().local_key, whole.memory().local_key);
    drop(whole);
    assert!(!is_shared(1000, 10, Access::empty()));
    assert_ne!(adapter.counters().registered_bytes, 0);
    drop(part);
    assert_eq!(adapter.counters().registered_bytes, 0);
}
