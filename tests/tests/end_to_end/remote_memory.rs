//! Put, get, atomics, fence and flush on every transport.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use ucp::report::Protocol;
use ucp::{Access, AtomicOperation, Error, Region, RemoteKey};
use ucx_tests::*;

on_every_transport!(
    every_size_is_put_and_got,
    the_best_path_is_taken,
    a_flush_of_the_worker_covers_every_endpoint,
    a_fence_orders_accesses_on_different_paths,
    atomics_act_on_both_widths,
    many_gets_wait_their_turn,
    an_access_outside_the_key_changes_nothing,
    a_released_region_is_out_of_reach,
    a_damaged_or_foreign_key_is_refused,
    a_notice_follows_its_put,
    a_refused_put_brings_no_notice,
    only_mapped_memory_has_a_pointer,
);

on_transports!(
    [shm, tcp],
    a_flush_of_the_worker_covers_a_dropped_endpoint,
    a_close_reports_a_refused_put
);

on_transports!([shm, tcp, named], atomics_of_several_peers_add_up);

/// A region that the library allocated and one from the heap, each with its key.
fn regions(pair: &Pair, length: usize, access: Access) -> [(Region, RemoteKey); 2] {
    let regions = [
        pair.context.allocate(length, access),
        pair.context.register(vec![0; length].into(), access),
    ];
    regions.map(Result::unwrap).map(|region| {
        let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
        (region, key)
    })
}

fn contents(region: &Region, offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

fn every_size_is_put_and_got(setup: Setup) {
    let pair = Pair::new(setup);
    for (region, key) in regions(&pair, 10 << 20, Access::all()) {
        for (seed, size) in (0..).zip(pair.sizes()) {
            let after = contents(&region, 3 + size, 1);
            pair.finish(pair.endpoint.put(pattern(seed, size), &key, 3)).unwrap();
            pair.finish(pair.endpoint.flush()).unwrap();
            assert_pattern(&contents(&region, 3, size), seed);
            assert_eq!((contents(&region, 2, 1), contents(&region, 3 + size, 1)), (vec![0], after));

            region.write(5, &pattern(seed + 1, size)).unwrap();
            assert_pattern(
                &pair.finish(pair.endpoint.get(vec![0; size], &key, 5)).unwrap().buffer,
                seed + 1,
            );
        }
    }
}

fn the_best_path_is_taken(setup: Setup) {
    use Protocol::{Direct, EmulatedCopy, Native};
    let pair = Pair::new(setup);
    let paths = regions(&pair, 8, Access::all())
        .map(|(_, key)| (key.put_path(8).protocol, key.get_path(8).protocol));
    let lanes = pair.endpoint.report().unwrap().lanes;
    let expected = match (setup.transport, lanes.len()) {
        ("self" | "rc_verbs", _) => [(Native, Native); 2],
        ("shm", 1) => [(Direct, Direct), (EmulatedCopy, EmulatedCopy)],
        ("shm", _) => [(Direct, Direct), (Native, Native)],
        _ => [(EmulatedCopy, EmulatedCopy); 2],
    };
    assert_eq!(paths, expected);
}

fn a_flush_of_the_worker_covers_every_endpoint(setup: Setup) {
    let pair = Pair::new(setup);
    let region = pair.context.register(vec![0; 4 << 20].into(), Access::all()).unwrap();
    let endpoints = [0, 1, 2, 3].map(|_| pair.a.connect(pair.b().address()).unwrap());
    for (seed, endpoint) in (0..).zip(&endpoints) {
        let key = endpoint.unpack_key(region.packed_key()).unwrap();
        drop(endpoint.put(pattern(seed, 1 << 20), &key, seed << 20));
        progress_until(&[&pair.a, pair.b()], || {
            endpoint.try_put(&pattern(seed, 8), &key, seed << 20).unwrap()
        });
    }
    let flush = pair.a.flush();
    pair.finish(flush).unwrap();
    (0..4)
        .for_each(|seed| assert_pattern(&contents(&region, (seed as usize) << 20, 1 << 20), seed));
    assert!(pair.a.flush().test(), "nothing is outstanding");
}

fn a_fence_orders_accesses_on_different_paths(setup: Setup) {
    let pair = Pair::new(setup);
    let [(flag, flag_key), (data, data_key)] = regions(&pair, 1 << 20, Access::all());
    for seed in 1..20 {
        // On shm the first goes by message and the second directly, and the get by cma.
        drop(pair.endpoint.put(pattern(seed, 8), &data_key, 0));
        pair.endpoint.fence().unwrap();
        drop(pair.endpoint.put(vec![seed as u8], &flag_key, 0));
        pair.until(|| contents(&flag, 0, 1) == [seed as u8]);
        assert_pattern(&contents(&data, 0, 8), seed);

        drop(pair.endpoint.put(pattern(seed, 1 << 20), &data_key, 0));
        pair.endpoint.fence().unwrap();
        let get = pair.endpoint.get(vec![0; 1 << 20], &data_key, 0);
        pair.endpoint.fence().unwrap();
        drop(pair.endpoint.put(vec![0; 8], &data_key, (1 << 20) - 8));
        assert_pattern(&pair.finish(get).unwrap().buffer, seed);
    }
}

fn atomics_act_on_both_widths(setup: Setup) {
    use AtomicOperation::*;
    let pair = Pair::new(setup);
    for (region, key) in regions(&pair, 16, Access::all()) {
        let steps = [
            (Add(12u64), 0),
            (And(6), 12),
            (Or(3), 4),
            (Xor(2), 7),
            (CompareSwap { expected: 4, new: 9 }, 5),
            (CompareSwap { expected: 5, new: 1 << 40 }, 5),
            (Swap(1), 1 << 40),
        ];
        for (operation, earlier) in steps {
            assert_eq!(
                pair.finish(pair.endpoint.fetch_atomic(operation, &key, 0)).unwrap().info,
                earlier
            );
        }
        (0..2).for_each(|_| drop(pair.endpoint.atomic(Add(u32::MAX), &key, 8)));
        pair.finish(pair.endpoint.flush()).unwrap();
        assert_eq!(contents(&region, 8, 8), [(u32::MAX - 1).to_ne_bytes(), [0; 4]].concat());

        let misaligned = pair.endpoint.atomic(Add(1u64), &key, 4).wait().unwrap_err().error;
        assert_eq!(misaligned, Error::Misaligned { offset: 4, width: 8 });
        for (operation, earlier) in
            [(And(0xf6u32), u32::MAX - 1), (Or(1), 0xf6), (Xor(0xf0), 0xf7), (Swap(3), 7)]
        {
            let fetched = pair.finish(pair.endpoint.fetch_atomic(operation, &key, 8));
            assert_eq!(fetched.unwrap().info, earlier);
        }
    }
    let sent = pair.endpoint.counters().unwrap().traffic.sent;
    if setup.settings.contains(&("ATOMIC_MODE", "device")) {
        assert!(sent.keys().eq(&[Protocol::Native, Protocol::EmulatedCopy]), "{sent:?}");
        println!("{} atomic operations went through the device", sent[&Protocol::Native].messages);
    } else if setup.transport.ends_with("verbs") && !has(&pair, uct::Features::COHERENT_ATOMICS) {
        assert!(sent.keys().eq(&[Protocol::EmulatedCopy]), "{sent:?}");
    }
}

/// Whether the pair's transport has `feature`.
fn has(pair: &Pair, feature: uct::Features) -> bool {
    pair.context.resources().iter().any(|device| device.capabilities.features.contains(feature))
}

/// An adapter that is shown a revoked key breaks the connection.
fn is_refusal(pair: &Pair, error: &Error) -> bool {
    match has(pair, uct::Features::KEY_FAULTS_ARE_FATAL) {
        true => matches!(error, Error::ConnectionLost(_)),
        false => *error == Error::Revoked,
    }
}

/// Peers on their own threads, through the owner's adapter if it says so.
fn atomics_of_several_peers_add_up(setup: Setup) {
    const ROUNDS: u32 = 100;
    let context = setup.context(&[]);
    let (owner, region) = (context.worker().unwrap(), context.allocate(8, Access::all()).unwrap());
    let address = owner.address().clone();
    let add = |bit: u32| {
        let worker = setup.context(&[]).worker().unwrap();
        let endpoint = worker.connect(&address).unwrap();
        let key = endpoint.unpack_key(region.packed_key()).unwrap();
        for _ in 0..ROUNDS {
            wait(endpoint.fetch_atomic(AtomicOperation::Add(1u32), &key, 0)).unwrap();
            wait(endpoint.atomic(AtomicOperation::Xor(1u32 << bit), &key, 4)).unwrap();
        }
        wait(endpoint.atomic(AtomicOperation::Or(1u32 << bit), &key, 4)).unwrap();
        wait(endpoint.close()).unwrap();
    };
    std::thread::scope(|threads| {
        let peers = [0, 1, 2].map(|bit| threads.spawn(move || add(bit)));
        progress_until(&[&owner], || peers.iter().all(|peer| peer.is_finished()));
    });
    assert_eq!(contents(&region, 0, 8), [3 * ROUNDS, 0b111].map(u32::to_ne_bytes).concat());
}

#[test]
fn atomics_without_the_device_that_was_asked_for_go_to_the_processor() {
    for transport in ["shm", "tcp"] {
        let context = context(&[("ATOMIC_MODE", "device"), ("TLS", transport)]).unwrap();
        let [owner, peer] = [0, 1].map(|_| context.worker().unwrap());
        let region = context.allocate(8, Access::all()).unwrap();
        let endpoint = peer.connect(owner.address()).unwrap();
        let key = endpoint.unpack_key(region.packed_key()).unwrap();
        let _added = endpoint.fetch_atomic(AtomicOperation::Add(7u64), &key, 0);
        progress_until(&[&owner, &peer], || contents(&region, 0, 8) == 7u64.to_ne_bytes());
    }
}

fn many_gets_wait_their_turn(setup: Setup) {
    let pair = Pair::new(setup);
    let [_, (region, key)] = regions(&pair, 20_000, Access::READ);
    let bytes = pattern(1, 20_000);
    region.write(0, &bytes).unwrap();
    let gets: Vec<_> = (0..20_000).map(|offset| pair.endpoint.get(vec![0], &key, offset)).collect();
    pair.finish(pair.endpoint.flush()).unwrap();
    for (mut get, byte) in gets.into_iter().zip(bytes) {
        assert!(get.test(), "a get outlasted the flush");
        assert_eq!(get.wait().unwrap().buffer, [byte]);
    }
}

fn an_access_outside_the_key_changes_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    for (region, key) in regions(&pair, 100, Access::all()) {
        for offset in [97, 101, u64::MAX] {
            let error = Error::OutOfRange { offset, length: 4, size: 100 };
            assert_eq!(pair.endpoint.put(b"abcd", &key, offset).wait().unwrap_err().error, error);
            assert_eq!(
                pair.endpoint.get(vec![0; 4], &key, offset).wait().unwrap_err().error,
                error
            );
        }
        pair.finish(pair.endpoint.flush()).unwrap();
        assert_eq!(contents(&region, 0, 100), [0; 100]);
    }
    for (_region, key) in regions(&pair, 100, Access::READ) {
        assert_eq!(pair.endpoint.try_put(b"a", &key, 0), Err(Error::AccessDenied));
        pair.finish(pair.endpoint.get(vec![0; 4], &key, 96)).unwrap();
    }
}

fn a_released_region_is_out_of_reach(setup: Setup) {
    let pair = Pair::new(setup);
    for (region, key) in regions(&pair, 1 << 20, Access::all()) {
        pair.finish(pair.endpoint.get(vec![0; 4], &key, 0)).unwrap();
        drop(region);
        let error = pair.finish(pair.endpoint.get(vec![0; 4], &key, 0)).unwrap_err().error;
        assert!(is_refusal(&pair, &error), "{error}");
        if error != Error::Revoked {
            return;
        }
        for size in [4, 1 << 20] {
            // A put by message hears of it at the next flush, also across a fence.
            let put = pair
                .finish(pair.endpoint.put(vec![1; size], &key, 0))
                .map(drop)
                .map_err(Error::from);
            pair.endpoint.fence().unwrap();
            let flush = pair.finish(pair.endpoint.flush()).map(drop).map_err(Error::from);
            assert_eq!(put.and(flush), Err(Error::Revoked));
        }
        pair.finish(pair.endpoint.flush()).unwrap();
    }
}

fn a_damaged_or_foreign_key_is_refused(setup: Setup) {
    let pair = Pair::new(setup);
    let [(region, key), _] = regions(&pair, 8, Access::all());
    let packed = region.packed_key();
    let is_refused =
        |bytes: &[u8]| matches!(pair.endpoint.unpack_key(bytes), Err(Error::BadKey(_)));
    for index in 0..packed.len() {
        let mut damaged = packed.to_vec();
        damaged[index] ^= 0x10;
        assert!(is_refused(&damaged) && is_refused(&packed[..index]), "at byte {index}");
    }
    assert!(is_refused(setup.context(&[]).allocate(8, Access::all()).unwrap().packed_key()));

    let other = pair.a.connect(pair.b().address()).unwrap();
    assert!(matches!(other.try_put(b"a", &key, 0), Err(Error::BadKey(_))));
}

fn a_flush_of_the_worker_covers_a_dropped_endpoint(setup: Setup) {
    let pair = Pair::new(setup);
    let region = pair.context.register(vec![0].into(), Access::all()).unwrap();
    let endpoint = pair.a.connect(pair.b().address()).unwrap();
    wait(endpoint.put(b"x", &endpoint.unpack_key(region.packed_key()).unwrap(), 0)).unwrap();
    drop(endpoint);
    pair.finish(pair.a.flush()).unwrap();
    assert_eq!(contents(&region, 0, 1), b"x");
}

/// The fence's own flush is the one that hears of it.
fn a_close_reports_a_refused_put(setup: Setup) {
    let pair = Pair::new(setup);
    let endpoint = pair.a.connect(pair.b().address()).unwrap();
    let region = pair.context.register(vec![0].into(), Access::all()).unwrap();
    let key = endpoint.unpack_key(region.packed_key()).unwrap();
    drop(region);
    drop((endpoint.put(b"x", &key, 0), endpoint.get(vec![0], &key, 0)));
    endpoint.fence().unwrap();
    assert_eq!(pair.finish(endpoint.close()).unwrap_err().error, Error::Revoked);
}

/// The handler checks the region, and an active message after each put checks the order.
fn a_notice_follows_its_put(setup: Setup) {
    let pair = Pair::new(setup);
    for (region, key) in regions(&pair, 10 << 20, Access::all()) {
        let (region, heard) = (Arc::new(region), Rc::new(RefCell::new(Vec::new())));
        let (target, notices, messages) =
            (Arc::clone(&region), Rc::clone(&heard), Rc::clone(&heard));
        let check = move |notice: ucp::Notice<'_>| {
            assert_pattern(&contents(&target, 5, notice.value() as usize), notice.value().into());
            assert_eq!(notice.reply_endpoint().unwrap().status(), Ok(()));
            notices.borrow_mut().push(notice.value());
        };
        pair.b().on_notice(check).unwrap();
        pair.b().on_active_message(0, move |_| messages.borrow_mut().push(!0)).unwrap();
        for (size, shape) in pair.sizes().into_iter().zip(Shape::ALL.into_iter().cycle()) {
            let data = shape.of(pattern(size as u64, size));
            let put = pair.endpoint.put_notify(data, &key, 5, size as u32);
            drop(pair.endpoint.am_send(0, &[], b""));
            pair.until(|| heard.borrow().len() == 2);
            assert_eq!(heard.take(), [size as u32, !0]);
            pair.finish(put).unwrap();
        }
    }
}

fn a_refused_put_brings_no_notice(setup: Setup) {
    let pair = Pair::new(setup);
    pair.b().on_notice(|notice| panic!("{notice:?}")).unwrap();
    let (region, key) = regions(&pair, 100, Access::all()).into_iter().next().unwrap();
    let outside = pair.finish(pair.endpoint.put_notify(vec![1; 100], &key, 1, 1)).unwrap_err();
    assert_eq!(outside.error, Error::OutOfRange { offset: 1, length: 100, size: 100 });
    drop(region);
    let put = pair.finish(pair.endpoint.put_notify(vec![1; 100], &key, 0, 2)).map(drop);
    let flush = pair.finish(pair.endpoint.flush()).map(drop);
    let error = put.map_err(Error::from).and(flush.map_err(Error::from)).unwrap_err();
    assert!(is_refusal(&pair, &error), "{error}");
    if error == Error::Revoked { pair.settle() } else { idle(&[pair.b()]) }
}

fn only_mapped_memory_has_a_pointer(setup: Setup) {
    let pair = Pair::new(setup);
    let [(region, key), (_heap, heap_key)] = regions(&pair, 4096, Access::all());
    assert_eq!(heap_key.pointer(), Ok(None));
    assert_eq!(key.pointer().unwrap().is_some(), setup.transport == "shm");
    if let Some(pointer) = key.pointer().unwrap() {
        region.write(4000, &[41]).unwrap();
        // SAFETY: The byte is in the region, and the key lives.
        unsafe { pointer.add(4095).write_volatile(pointer.add(4000).read_volatile() + 1) };
        assert_eq!(contents(&region, 4095, 1), [42]);
        drop(region);
        assert_eq!(key.pointer(), Err(Error::Revoked));
    }
}

/// Peers on shared memory, on TCP and in the owner's own worker, and its processor too.
#[test]
fn atomics_agree_across_transports() {
    const ROUNDS: u64 = 2000;
    let context = context(&[]).unwrap();
    let (owner, region) = (context.worker().unwrap(), context.allocate(16, Access::all()).unwrap());
    let (address, packed) = (owner.address().clone(), region.packed_key());
    let take_tickets = |endpoint: ucp::Endpoint| {
        let key = endpoint.unpack_key(packed).unwrap();
        let take = |_| {
            wait(endpoint.atomic(AtomicOperation::Add(1u32), &key, 8)).unwrap();
            wait(endpoint.fetch_atomic(AtomicOperation::Add(1u64), &key, 0)).unwrap().info
        };
        let tickets: Vec<_> = (0..ROUNDS).map(take).collect();
        wait(endpoint.close()).unwrap();
        tickets
    };
    let mut tickets = std::thread::scope(|threads| {
        let peers = [Setup::shm(), Setup::shm(), Setup::tcp(), Setup::tcp()].map(|setup| {
            let (address, take_tickets) = (&address, &take_tickets);
            threads.spawn(move || {
                let worker = setup.context(&[]).worker().unwrap();
                let endpoint = worker.connect(address).unwrap();
                assert_eq!(endpoint.report().unwrap().lanes[0].transport, setup.transport);
                take_tickets(endpoint)
            })
        });
        let mut tickets = take_tickets(owner.connect(&address).unwrap());
        tickets.extend((0..ROUNDS).map(|_| region.atomic(AtomicOperation::Add(1u64), 0).unwrap()));
        progress_until(&[&owner], || peers.iter().all(|peer| peer.is_finished()));
        tickets.extend(peers.into_iter().flat_map(|peer| peer.join().unwrap()));
        tickets
    });
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..6 * ROUNDS));
    assert_eq!(region.atomic(AtomicOperation::Or(0u32), 8), Ok(5 * ROUNDS as u32));
    let misaligned = region.atomic(AtomicOperation::Or(0u64), 4);
    assert_eq!(misaligned, Err(Error::Misaligned { offset: 4, width: 8 }));
}
