//! Many endpoints, regions and clients, under the usual limit of 1,024 descriptors.

use std::collections::HashSet;
use std::fs;
use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;

use rustix::process::Resource;
use ucp::{Access, Error, Worker};
use ucx_tests::usage::{self, Limit};
use ucx_tests::*;

on_transports!(
    [shm, tcp, named],
    unused_endpoints_cost_no_descriptor_and_little_memory,
    endpoints_pair_up_in_the_order_of_their_making,
    a_peer_hears_of_the_close_of_an_unused_endpoint,
    a_closed_connection_with_unread_bytes_holds_no_descriptor,
    a_forked_child_makes_a_worker_and_a_region_on_an_inherited_context,
);
on_transports!([shm, shm_and_cma], a_hundred_thousand_regions_fit_and_a_key_reaches_only_its_own);

const ANY_PORT: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);

fn workers<const N: usize>(setup: Setup) -> [Worker; N] {
    [(); N].map(|()| setup.context(&[]).worker().unwrap())
}

fn unused_endpoints_cost_no_descriptor_and_little_memory(setup: Setup) {
    const COUNT: usize = 100_000;
    Child::spawn(|_| {
        let [a, b] = workers(setup);
        let mut endpoints = Vec::with_capacity(COUNT);
        let (address, descriptors, heap) = (b.address(), usage::descriptors(), usage::heap());
        endpoints.extend((0..COUNT).map(|_| a.connect(address).unwrap()));
        finish(&[&a, &b], a.flush()).unwrap();
        idle(&[&a, &b]);
        assert_eq!(
            (usage::descriptors(), b.counters().unwrap().endpoints_opened),
            (descriptors, 0)
        );
        assert!(
            usage::heap() - heap <= COUNT << 10,
            "{} bytes each",
            (usage::heap() - heap) / COUNT
        );

        finish(&[&a, &b], endpoints[COUNT / 2].tag_send(b"first use", 1)).unwrap();
        assert_eq!(finish(&[&a, &b], b.tag_receive(vec![0; 9], 1)).unwrap().buffer, b"first use");
        drop(endpoints);
        idle(&[&a, &b]);
        assert_eq!(b.counters().unwrap().endpoints_opened, 1);
    })
    .join();
}

fn endpoints_pair_up_in_the_order_of_their_making(setup: Setup) {
    let [a, b] = workers(setup);
    let [ours, theirs] =
        [(&a, &b), (&b, &a)].map(|(from, to)| [0; 3].map(|_| from.connect(to.address()).unwrap()));
    for index in [2, 0, 1] {
        finish(&[&a, &b], ours[index].stream_send(vec![index as u8])).unwrap();
        assert_eq!(
            finish(&[&a, &b], theirs[index].stream_receive_all(vec![9])).unwrap().buffer,
            [index as u8]
        );
    }
}

fn a_peer_hears_of_the_close_of_an_unused_endpoint(setup: Setup) {
    for is_forced in [false, true] {
        let [a, b] = workers(setup);
        let (ours, theirs) = (a.connect(b.address()).unwrap(), b.connect(a.address()).unwrap());
        if is_forced {
            ours.abort()
        } else {
            drop(ours)
        }
        assert_eq!(finish(&[&a, &b], theirs.peer_closed()).is_err(), is_forced);
    }
}

fn a_closed_connection_with_unread_bytes_holds_no_descriptor(setup: Setup) {
    Child::spawn(|_| {
        let [client, server] = workers(setup);
        let visit = |number: u8| {
            let endpoint = client.connect(server.address()).unwrap();
            finish(&[&client, &server], endpoint.stream_send(vec![number])).unwrap();
            finish(&[&client, &server], endpoint.close()).unwrap();
        };
        let has_closed = |count| {
            [&client, &server].iter().all(|it| it.counters().unwrap().endpoints_closed == count)
        };
        visit(0);
        progress_until(&[&client, &server], || has_closed(1));
        idle(&[]);
        let descriptors = usage::descriptors();
        (1..20).for_each(visit);
        progress_until(&[&client, &server], || {
            has_closed(20) && usage::descriptors() <= descriptors
        });

        let streams = server.ready_streams().unwrap();
        let unread =
            streams.iter().flat_map(|it| wait(it.stream_receive_all(vec![0])).unwrap().buffer);
        assert_eq!(unread.collect::<HashSet<_>>(), (0..20).collect());
    })
    .join();
}

fn a_forked_child_makes_a_worker_and_a_region_on_an_inherited_context(setup: Setup) {
    Child::spawn(|_| {
        let context = setup.context(&[]);
        let parent = context.worker().unwrap();
        let address = parent.address().clone();
        // SAFETY: The child uses only what it makes itself, and exits.
        let (child, mut status) = (unsafe { libc::fork() }, -1);
        if child == 0 {
            let is_done = uct::ucs::catch_panic(|| {
                let (worker, region) =
                    (context.worker().unwrap(), context.allocate(5, Access::READ).unwrap());
                region.write(0, b"child").unwrap();
                let endpoint = worker.connect(&address).unwrap();
                wait(endpoint.tag_send(region, 1)).unwrap();
                wait(endpoint.close()).unwrap();
            });
            // SAFETY: It ends the child.
            unsafe { libc::_exit(i32::from(!is_done)) };
        }
        assert_eq!(wait(parent.tag_receive(vec![0; 5], 1)).unwrap().buffer, b"child");
        // SAFETY: It writes one `int`.
        progress_until(
            &[&parent],
            || unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } == child,
        );
        assert_eq!(status, 0);
    })
    .join();
}

fn a_hundred_thousand_regions_fit_and_a_key_reaches_only_its_own(setup: Setup) {
    Child::spawn(|_| {
        let (pair, _limit) = (Pair::new(setup), Limit::new(Resource::Nofile, 1024));
        let allocate = || pair.context.allocate(100, Access::all()).unwrap();
        let mut regions: Vec<_> = (0..100_000).map(|_| allocate()).collect();
        let key_to = |region: &ucp::Region| pair.endpoint.unpack_key(region.packed_key()).unwrap();
        let keys: Vec<_> = regions.iter().step_by(97).map(key_to).collect();
        for (seed, key) in (1..).zip(&keys) {
            assert!(key.pointer().unwrap().is_some());
            pair.finish(pair.endpoint.put(pattern(seed, 100), key, 0)).unwrap();
            let error = pair.finish(pair.endpoint.put(vec![1], key, 4096)).unwrap_err().error;
            assert!(matches!(error, Error::OutOfRange { .. }), "{error}");
        }
        let read = |region: &ucp::Region| {
            let mut bytes = vec![0; 100];
            region.read(0, &mut bytes).map(|()| bytes).unwrap()
        };
        for (seed, neighbours) in (1..).zip(regions.chunks(97)) {
            assert_pattern(&read(&neighbours[0]), seed);
            assert_eq!(read(&neighbours[1]), [0; 100]);
        }

        // The key to a region that is gone reaches no newer one, and its neighbour's still works.
        regions[97] = allocate();
        assert_eq!(
            pair.finish(pair.endpoint.put(vec![1], &keys[1], 0)).unwrap_err().error,
            Error::Revoked
        );
        assert_eq!(read(&regions[97]), [0; 100]);
        assert_pattern(
            &pair.finish(pair.endpoint.get(vec![0; 100], &keys[2], 0)).unwrap().buffer,
            3,
        );
    })
    .join();
}

/// Dials `address`, has one of `servers` accept, and returns the index of the one that got the message.
fn serve(client: &Worker, address: SocketAddr, servers: &[(&Worker, &ucp::Listener)]) -> usize {
    let endpoint = client.dial(address).unwrap();
    let mut found = None;
    progress_until(&[client], || {
        found = servers
            .iter()
            .enumerate()
            .find_map(|(index, it)| Some((index, it.1.try_next().unwrap()?)));
        found.is_some()
    });
    let (index, request) = found.unwrap();
    let (server, send) = (servers[index].0, endpoint.tag_send(pattern(1, 100_000), 1));
    let _accepted = server.accept(request).unwrap();
    assert_pattern(
        &finish(&[client, server], server.tag_receive(vec![0; 100_000], 1)).unwrap().buffer,
        1,
    );
    finish(&[client, server], send).unwrap();
    index
}

#[test]
fn two_servers_behind_a_load_balancer_serve_every_client() {
    let [client, first, second] = workers(Setup::tcp());
    let listeners = [&first, &second].map(|server| server.listen(ANY_PORT).unwrap());
    let (front, backs) =
        (TcpListener::bind(ANY_PORT).unwrap(), listeners.each_ref().map(|it| it.local_address()));
    let address = front.local_addr().unwrap();
    std::thread::spawn(move || {
        for (outer, back) in front.incoming().zip(backs.iter().cycle()).take(10) {
            let (outer, inner) = (outer.unwrap(), TcpStream::connect(back).unwrap());
            for ends in [[&outer, &inner], [&inner, &outer]] {
                let [mut from, mut to] = ends.map(|it| it.try_clone().unwrap());
                std::thread::spawn(move || {
                    (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                });
            }
        }
    });
    let servers = [(&first, &listeners[0]), (&second, &listeners[1])];
    assert_eq!([0; 10].map(|_| serve(&client, address, &servers)), [0, 1, 0, 1, 0, 1, 0, 1, 0, 1]);
}

/// Each silent connection would be waited for for ten seconds, which is more than the client's limit.
#[test]
fn silent_connections_keep_no_client_waiting() {
    let role = Role::new(|parent| {
        if parent.receive() == b"flood" {
            let address: SocketAddr = parent.receive_text().parse().unwrap();
            let mut sockets: Vec<_> =
                (0..500).map(|_| TcpStream::connect(address).unwrap()).collect();
            sockets.iter_mut().step_by(2).for_each(|socket| drop(socket.write_all(b"U")));
            parent.send(b"connected");
            return drop(parent.receive());
        }
        let _limit = Limit::new(Resource::Nofile, 1024);
        let [client, server] =
            [0; 2].map(|_| Setup::tcp().context(&[("CONNECT_TIMEOUT", "9s")]).worker().unwrap());
        let listener = server.listen(ANY_PORT).unwrap();
        parent.send(listener.local_address().to_string().as_bytes());
        parent.receive();
        serve(&client, listener.local_address(), &[(&server, &listener)]);
    });
    let mut server = role.start("");
    server.line.send(b"serve");
    let address = server.line.receive();
    let _floods = [0; 4].map(|_| {
        let mut flood = role.start("");
        flood.line.send(b"flood");
        flood.line.send(&address);
        flood.line.receive();
        flood
    });
    server.line.send(b"go");
    server.join();
}

#[test]
fn a_worker_that_is_out_of_descriptors_says_so_to_its_callers() {
    let mut child = Child::spawn(|parent| {
        let [worker] = workers(Setup::tcp());
        let listener = worker.listen(ANY_PORT).unwrap();
        let (address, _limit) = (worker.address(), Limit::new(Resource::Nofile, 64));
        let _all: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
        parent.send(address.as_bytes());
        parent.send(listener.local_address().to_string().as_bytes());
        parent.receive();
    });
    let ([worker], address) = (workers(Setup::tcp()), child.line.receive_address());
    for endpoint in
        [worker.connect(&address), worker.dial(child.line.receive_text().parse().unwrap())]
    {
        let error = wait(endpoint.unwrap().flush()).unwrap_err().to_string();
        assert!(error.contains("it refused") && error.contains("ulimit -n"), "{error}");
    }
}

#[test]
fn a_worker_opens_no_port_until_its_address_is_taken() {
    Child::spawn(|_| {
        let open_ports = || {
            let files = fs::read_dir("/proc/self/fd").unwrap();
            let own: HashSet<_> = files
                .filter_map(|it| Some(fs::metadata(it.ok()?.path()).ok()?.ino().to_string()))
                .collect();
            let table = ["tcp", "tcp6"]
                .map(|name| {
                    fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default()
                })
                .concat();
            let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
            rows.filter(|row| row[3] == "0A" && own.contains(row[9])).count()
        };
        let [client, server] = workers(Setup::tcp());
        assert_eq!(open_ports(), 0);
        let listener = server.listen(ANY_PORT).unwrap();
        serve(&client, listener.local_address(), &[(&server, &listener)]);
        assert_eq!(open_ports(), 1);
        let endpoint = client.connect(server.address()).unwrap();
        assert!(open_ports() > 1);
        assert_eq!(endpoint.report().unwrap().lanes[0].transport, "tcp");
    })
    .join();
}
