//! Peers in other processes, which exit, stop, fork and get killed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ucp::{Access, Error, Worker};
use ucx_tests::*;

const LARGE: usize = 64 << 20;

on_transports!(
    [shm, shm_and_cma, tcp, encrypted],
    what_was_closed_arrives_after_the_sender_has_exited,
    what_completed_is_delivered_before_the_death,
    a_killed_peer_fails_every_operation_and_no_other_endpoint,
    a_sender_killed_between_fragments_fails_the_receive,
    a_stopped_peer_is_not_dead,
    memory_is_shared_across_processes,
    a_forked_child_neither_harms_nor_hides_its_parent,
    closed_connections_leave_no_descriptor_or_mapping,
);

on_transports!([shm, tcp], a_stopped_peer_cannot_be_connected_to_for_ever);

on_transports!([shm], direct_access_notices_a_death_without_progress);

/// A worker in the child, whose address goes to the parent.
fn listen(setup: Setup, parent: &mut Parent) -> Worker {
    let worker = setup.context(&[]).worker().unwrap();
    parent.send(worker.address().as_bytes());
    worker
}

fn what_was_closed_arrives_after_the_sender_has_exited(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let worker = setup.context(&[]).worker().unwrap();
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        let sends: Vec<_> = (0..1000).map(|seed| endpoint.tag_send(pattern(seed, 40), 1)).collect();
        sends.into_iter().for_each(|send| drop(wait(send).unwrap()));
        wait(endpoint.close()).unwrap();
        std::mem::forget(worker);
    });
    let worker = listen(setup, &mut child.line);
    child.join();
    (0..1000).for_each(|seed| {
        assert_pattern(&wait(worker.tag_receive(vec![0; 40], 1)).unwrap().buffer, seed)
    });
}

fn what_completed_is_delivered_before_the_death(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let worker = listen(setup, parent);
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        (0..100)
            .for_each(|seed| endpoint.tag_send_blocking(&pattern(seed, 40), 1, far_off()).unwrap());
        parent.send(b"sent");
        parent.receive();
    });
    let worker = listen(setup, &mut child.line);
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    child.line.receive();
    child.kill();

    progress_until(&[&worker], || endpoint.status().is_err());
    for seed in 0..100 {
        assert_pattern(&wait(worker.tag_receive(vec![0; 40], 1)).unwrap().buffer, seed);
    }
}

fn a_killed_peer_fails_every_operation_and_no_other_endpoint(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let context = setup.context(&[]);
        let (worker, region) = (
            context.worker().unwrap(),
            context.register(vec![0; LARGE].into(), Access::all()).unwrap(),
        );
        parent.send(worker.address().as_bytes());
        parent.send(region.packed_key());
        parent.receive();
    });
    let pair = Pair::new(setup);
    let endpoint = pair.a.connect(&child.line.receive_address()).unwrap();
    let key = endpoint.unpack_key(&child.line.receive()).unwrap();
    // The peer never progresses, so this fence holds back even what needs no help from it.
    drop(endpoint.atomic(ucp::AtomicOperation::Add(1u64), &key, 0));
    endpoint.fence().unwrap();
    let mut pending = vec![
        endpoint.tag_send(vec![0; LARGE], 1),
        endpoint.put(vec![0; LARGE], &key, 0),
        endpoint.get(vec![0; 8], &key, 0),
        endpoint.am_send(1, b"queued", vec![0; 8]),
    ];
    let (flush, worker_flush) = (endpoint.flush(), pair.a.flush());
    assert!(pending.iter_mut().all(|request| !request.test()));
    child.kill();

    let is_lost = |error: Error| matches!(error, Error::ConnectionLost(_));
    for request in pending {
        let failure = wait(request).unwrap_err();
        assert!(is_lost(failure.error) && failure.buffer.is_some());
    }
    for request in [flush, worker_flush, endpoint.flush()] {
        assert!(is_lost(wait(request).unwrap_err().error));
    }
    assert!(is_lost(endpoint.try_tag_send(b"", 1).unwrap_err()));
    assert!(is_lost(endpoint.try_put(b"", &key, 0).unwrap_err()));
    assert!(is_lost(endpoint.fence().unwrap_err()));
    assert!(is_lost(endpoint.close().wait().unwrap_err().error));
    pair.settle();
}

fn a_sender_killed_between_fragments_fails_the_receive(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let address = parent.receive_address();
        let send = |tag, threshold| {
            let worker = setup.context(&[("RNDV_THRESH", threshold)]).worker().unwrap();
            let endpoint = worker.connect(&address).unwrap();
            endpoint.report().unwrap();
            (endpoint.tag_send(vec![1; LARGE], tag), endpoint, worker)
        };
        let _sends = [send(1, "inf"), send(2, "auto"), send(3, "inf"), send(4, "auto")];
        parent.send(b"begun");
        parent.receive();
    });
    let worker = listen(setup, &mut child.line);
    child.line.receive();
    child.kill();

    let matched = [1, 2].map(|tag| worker.tag_receive(vec![0; LARGE], tag));
    for receive in matched {
        assert!(matches!(wait(receive).unwrap_err().error, Error::ConnectionLost(_)));
    }
    // What nothing had matched is gone too, once its connection has ended.
    for tag in [3, 4] {
        progress_until(&[&worker], || worker.try_tag_receive(&mut [], tag) == Ok(None));
    }
}

fn a_stopped_peer_is_not_dead(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let worker = listen(setup, parent);
        parent.receive();
        assert_pattern(&wait(worker.tag_receive(vec![0; LARGE], 1)).unwrap().buffer, 1);
    });
    let worker = setup.context(&[("KEEPALIVE_INTERVAL", "1s")]).worker().unwrap();
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    endpoint.report().unwrap();
    child.stop();
    child.line.send(b"go");
    let mut send = endpoint.tag_send(pattern(1, LARGE), 1);
    assert!(!send.wait_until(Instant::now() + Duration::from_millis(300)));
    child.resume();
    wait(send).unwrap();
    wait(endpoint.close()).unwrap();
    child.join();
}

fn memory_is_shared_across_processes(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let context = setup.context(&[]);
        let worker = context.worker().unwrap();
        let regions = [
            context.allocate(1 << 20, Access::all()),
            context.register(vec![0; 1 << 20].into(), Access::all()),
        ];
        parent.send(worker.address().as_bytes());
        regions.iter().for_each(|region| parent.send(region.as_ref().unwrap().packed_key()));
        wait(worker.tag_receive(vec![], 1)).unwrap();
    });
    let worker = setup.context(&[]).worker().unwrap();
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    for seed in 0..2 {
        let (key, mut back) =
            (endpoint.unpack_key(&child.line.receive()).unwrap(), vec![0; 1 << 20]);
        endpoint.put_blocking(&pattern(seed, 1 << 20), &key, 0, far_off()).unwrap();
        wait(endpoint.flush()).unwrap();
        endpoint.get_blocking(&mut back, &key, 0, far_off()).unwrap();
        assert_pattern(&back, seed);
    }
    endpoint.tag_send_blocking(&[], 1, far_off()).unwrap();
    child.join();
}

fn a_forked_child_neither_harms_nor_hides_its_parent(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let worker = listen(setup, parent);
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        endpoint.tag_send_blocking(b"before", 1, far_off()).unwrap();
        let region = setup.context(&[]).allocate(6, Access::all()).unwrap();
        region.write(0, b"after ").unwrap();
        // SAFETY: The other threads are the test harness's and the library's, which expects this.
        if unsafe { libc::fork() } == 0 {
            let is_inert = endpoint.try_tag_send(b"forked", 1) == Err(Error::Forked)
                && region.write(0, b"x") == Err(Error::Forked);
            drop((endpoint, worker, region));
            Pair::new(setup).settle();
            parent.send(&[is_inert.into()]);
            // The forked process outlives its parent, until the test lets it exit.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parent.receive()));
            // SAFETY: It ends the process.
            unsafe { libc::_exit(0) };
        }
        wait(worker.tag_receive(vec![], 2)).unwrap();
        wait(endpoint.tag_send(region, 1)).unwrap();
        std::thread::sleep(PATIENCE);
    });
    let worker = listen(setup, &mut child.line);
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    assert_eq!(child.line.receive(), [1]);
    endpoint.tag_send_blocking(&[], 2, far_off()).unwrap();
    for expected in [b"before", b"after "] {
        assert_eq!(wait(worker.tag_receive(vec![0; 6], 1)).unwrap().buffer, expected);
    }
    child.kill();
    progress_until(&[&worker], || endpoint.status().is_err());
    child.line.send(b"you may go");
}

/// In a process of its own, where no other test opens anything.
fn closed_connections_leave_no_descriptor_or_mapping(setup: Setup) {
    let open = || -> BTreeSet<_> {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let rings = maps.lines().filter(|line| line.contains("memfd:")).map(Into::into);
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
        descriptors.map(|entry| entry.unwrap().file_name()).chain(rings).collect()
    };
    Child::spawn(|_| {
        // The first worker makes what the process keeps for good.
        drop(Pair::new(setup));
        let at_rest = open();
        let [a, b] = [0, 1].map(|_| setup.context(&[]).worker().unwrap());
        let listener = b.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        // The service thread makes its liveness page for its first connection.
        let first = joined(&a, &b);
        let have_endpoints =
            |count| [&a, &b].iter().all(|it| it.counters().unwrap().endpoints.len() == count);
        progress_until(&[&a, &b], || have_endpoints(1));
        drop(first);
        progress_until(&[&a, &b], || have_endpoints(0));
        idle(&[]);
        let unconnected = open().len();
        for round in 0..30 {
            let (endpoint, reverse) = if round % 5 < 2 {
                let endpoint = a.dial(listener.local_address()).unwrap();
                (endpoint, Some(b.accept(listener.next_blocking(far_off()).unwrap()).unwrap()))
            } else {
                let endpoint = a.connect(b.address()).unwrap();
                (endpoint, (round % 2 == 0).then(|| b.connect(a.address()).unwrap()))
            };
            finish(&[&a, &b], endpoint.tag_send(b"x", 1)).unwrap();
            match round % 3 {
                0 => drop(finish(&[&a, &b], endpoint.close()).unwrap()),
                1 => endpoint.abort(),
                _ => drop(endpoint),
            }
            drop(reverse);
            progress_until(&[&a, &b], || open().len() == unconnected);
        }
        drop((a, b));
        progress_until(&[], || open() == at_rest);
    })
    .join();
}

fn a_stopped_peer_cannot_be_connected_to_for_ever(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let _worker = listen(setup, parent);
        parent.receive();
    });
    let address = child.line.receive_address();
    child.stop();
    let worker = setup.context(&[("CONNECT_TIMEOUT", "200ms")]).worker().unwrap();
    let error = wait(worker.connect(&address).unwrap().tag_send(b"", 1)).unwrap_err().to_string();
    assert!(
        error.ends_with("its Unix socket: no answer (UCX_CONNECT_TIMEOUT is 200ms)"),
        "{error}"
    );
}

fn direct_access_notices_a_death_without_progress(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let context = setup.context(&[]);
        let (worker, region) =
            (context.worker().unwrap(), context.allocate(8, Access::all()).unwrap());
        parent.send(worker.address().as_bytes());
        parent.send(region.packed_key());
        parent.receive();
    });
    let (address, packed) = (child.line.receive_address(), child.line.receive());
    let workers = [0, 1].map(|_| setup.context(&[]).worker().unwrap());
    let [reader, flusher] = workers.each_ref().map(|worker| worker.connect(&address).unwrap());
    let [key, _] = [&reader, &flusher].map(|endpoint| endpoint.unpack_key(&packed).unwrap());
    child.kill();
    progress_until(&[], || reader.get_blocking(&mut [0], &key, 0, None).is_err());
    progress_until(&[], || flusher.flush().wait().is_err());
}
