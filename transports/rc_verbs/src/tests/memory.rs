//! Order and atomicity on remote memory, where the adapter gives less than the interface promises.

use std::ptr::NonNull;

use uct::{Atomic, AtomicOperation, Buffer, Flags, Outcome, Status, Width};
use uct_verbs::simulated::{Faults, Model};

use super::peer::{FIRST, Peer, Region};

#[test]
fn a_put_overtakes_a_get_unless_there_is_a_fence() {
    for (is_fenced, seen) in [(true, 0), (false, 7)] {
        let [mut a, b] = Peer::pair(&[]);
        let (region, mut found, new) = (Region::new(&b, &a), u64::MAX, 7u64);
        a.adapter.set_faults(Faults { late_sends: true, ..Faults::default() });
        let (into, from) = ((&raw mut found).cast(), (&raw const new).cast());
        // SAFETY: Both words outlive the operations.
        unsafe {
            let get = a.interface.get(FIRST, Buffer::new(into, 8), region.at(0, Flags::empty()));
            a.count(FIRST, get);
            if is_fenced {
                a.interface.fence(FIRST).unwrap();
            }
            let put =
                a.interface.put(FIRST, Buffer::new(from, 8), region.at(0, Flags::empty()), None);
            a.count(FIRST, put);
        }
        a.progress();
        assert_eq!((found, region.first_word()), (seen, 7));
    }
}

#[test]
fn emulated_atomics_lose_nothing_when_peers_collide() {
    const ROUNDS: u64 = 300;
    let mut owner = Peer::new(Model::default(), &[]);
    let mut users = [(); 3].map(|()| Peer::new(Model::default(), &[]));
    let region = Region::new(&owner, &users[0]);
    users.iter_mut().for_each(|user| _ = user.connect(&mut owner));
    let mut fetched = [[0u64; ROUNDS as usize]; 3];
    let results = fetched.each_mut().map(|all| NonNull::from(all).cast::<u64>());
    // Each swap puts a new number in, so every number must come out once, or be left in the word.
    for _ in 0..10 * ROUNDS {
        for ((user, first), results) in users.iter_mut().zip([1, 2, 3]).zip(results) {
            let (next, target) = (user.stats(FIRST).later, region.at(0, Flags::empty()));
            let (operation, value) = (AtomicOperation::Swap, first + 3 * next);
            if next < ROUNDS {
                let swap = Atomic { operation, width: Width::U64, value, compare: 0 };
                // SAFETY: The result is inside its array, which outlives the operation.
                let outcome = unsafe {
                    user.interface.atomic(FIRST, &swap, target, Some(results.add(next as usize)))
                };
                user.count(FIRST, outcome);
            }
            user.progress();
        }
    }
    let mut numbers = [fetched.concat(), vec![region.first_word()]].concat();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..=3 * ROUNDS));
    let attempts: u64 = users.iter().map(|user| user.counters().atomics).sum();
    assert!(attempts > 4 * ROUNDS, "only {attempts} attempts, so there was little collision");
}

#[test]
fn an_undisturbed_atomic_is_one_request_on_the_device() {
    use AtomicOperation::*;
    let [mut a, b] = Peer::pair(&[]);
    let region = Region::new(&b, &a);
    for (index, operation) in [Swap, Xor, Or, And, Add].into_iter().enumerate() {
        let atomic = Atomic { operation, width: Width::U64, value: 3 << index, compare: 0 };
        // SAFETY: Nothing is fetched.
        let outcome =
            unsafe { a.interface.atomic(FIRST, &atomic, region.at(0, Flags::MORE), None) };
        a.count(FIRST, outcome);
        a.progress();
    }
    assert_eq!((region.first_word(), a.counters().atomics), (((3 ^ 6) | 12) & 24 | 48, 5));
}

#[test]
fn nothing_overtakes_an_emulated_atomic() {
    let [mut a, b] = Peer::pair(&[]);
    let region = Region::new(&b, &a);
    let swap = Atomic { operation: AtomicOperation::Swap, width: Width::U64, value: 1, compare: 0 };
    // SAFETY: Nothing is fetched.
    let outcome = unsafe { a.interface.atomic(FIRST, &swap, region.at(0, Flags::empty()), None) };
    a.count(FIRST, outcome);
    assert!(!a.send(FIRST, 8, Flags::empty()));
    assert_eq!(a.interface.flush(FIRST), Ok(Outcome::NoRoom));
    a.progress();
    assert!(a.send(FIRST, 8, Flags::empty()));
}

#[test]
fn a_long_transfer_with_no_local_key_is_refused_alone() {
    let [mut a, b] = Peer::pair(&[]);
    let (region, bytes) = (Region::new(&b, &a), vec![0; 8249]);
    let source = Buffer::new(bytes.as_ptr(), bytes.len());
    // SAFETY: The bytes outlive the endpoint.
    let error =
        unsafe { a.interface.put(FIRST, source, region.at(0, Flags::empty()), None) }.unwrap_err();
    assert_eq!(error.status(), Status::ExceedsLimit);
    assert!(error.message().contains("unregistered memory"), "{error}");
    assert!(a.send(FIRST, 8, Flags::empty()));
}
