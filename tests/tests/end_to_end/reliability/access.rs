//! What a peer gets without the right token or key.

use ucp::{Access, Address, AtomicOperation};
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp, named],
    a_connection_without_the_token_gets_nothing,
    a_forged_key_changes_no_memory,
);

/// The bytes before the body of an address or a key.
const HEADER: usize = 12;

/// Puts another body into an address or a key, with the right length and checksum.
fn reseal(original: &[u8], body: &[u8]) -> Vec<u8> {
    let (length, checksum) = (body.len() as u16, crc32fast::hash(body));
    [&original[..6], &length.to_le_bytes(), &checksum.to_le_bytes(), body].concat()
}

/// The worker, the token, the pin and the name with which an address begins.
type Start = ([u8; 8], [[u8; 8]; 2], Option<[u8; 16]>, String);

fn forge_address(address: &Address, change: impl FnOnce(&mut Start)) -> ucp::Result<Address> {
    let (mut start, rest) = postcard::take_from_bytes(&address.as_bytes()[HEADER..]).unwrap();
    change(&mut start);
    let body = [&postcard::to_stdvec(&start).unwrap(), rest].concat();
    Address::from_bytes(&reseal(address.as_bytes(), &body))
}

fn a_connection_without_the_token_gets_nothing(setup: Setup) {
    let [a, b] = [0, 1].map(|_| setup.context(&[]).worker().unwrap());
    for half in 0..2 {
        let address = forge_address(b.address(), |(_, token, ..)| token[half][0] ^= 1).unwrap();
        let send = a.connect(&address).unwrap().tag_send(b"let me in", 1);
        let error = finish(&[&a, &b], send).unwrap_err().to_string();
        assert!(error.contains("this is not the worker that the address names"), "{error}");
    }
    assert_eq!(b.counters().unwrap().endpoints_opened, 0);

    let unchanged = forge_address(b.address(), |_| {}).unwrap();
    finish(&[&a, &b], a.connect(&unchanged).unwrap().tag_send(b"let me in", 1)).unwrap();
}

/// The context, the region, its address, length and access, the transports' own keys, and whether
/// an access may run on into the next region.
type Key = (u64, u64, [u64; 3], Vec<(usize, Option<Vec<u8>>)>, bool, Option<()>);

fn a_forged_key_changes_no_memory(setup: Setup) {
    let guessed: fn(&mut Key) = |key| (key.1, key.3) = (key.1 ^ 1, Vec::new());
    let writable: fn(&mut Key) = |key| key.2[2] = Access::all().bits().into();
    let writable_by_message: fn(&mut Key) =
        |key| (key.2[2], key.3) = (Access::all().bits().into(), Vec::new());
    let longer: fn(&mut Key) = |key| key.2[1] += 4096;
    let forgeries = [
        ("guessed", guessed, Access::all(), 0),
        ("read-only", writable, Access::READ, 0),
        ("read-only, by message", writable_by_message, Access::READ, 0),
        ("longer", longer, Access::all(), 64),
    ];
    for (name, forge, access, offset) in forgeries {
        for (is_allocated, is_atomic) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            // An adapter ends the connection at a violation.
            let pair = Pair::with(setup, &[("LOG_LEVEL", "error")]);
            let mut own = vec![0u64; 1024];
            let region = match is_allocated {
                true => pair.context.allocate(64, access),
                // SAFETY: The vector outlives the region, and is read only through that.
                false => unsafe {
                    ucp::raw::register(&pair.context, own.as_mut_ptr().cast(), 64, access)
                },
            };
            let region = region.unwrap();
            let mut key: Key = postcard::from_bytes(&region.packed_key()[HEADER..]).unwrap();
            forge(&mut key);
            let packed = reseal(region.packed_key(), &postcard::to_stdvec(&key).unwrap());
            let key = pair.endpoint.unpack_key(&packed).unwrap();

            let is_posted = match is_atomic {
                true => pair
                    .finish(pair.endpoint.atomic(AtomicOperation::Add(1u64), &key, offset))
                    .is_ok(),
                false => pair.finish(pair.endpoint.put(b"intruder", &key, offset)).is_ok(),
            };
            assert!(!is_posted || pair.finish(pair.endpoint.flush()).is_err(), "{name}: no error");
            // SAFETY: Both kinds of memory go on for at least a page.
            let memory = unsafe { std::slice::from_raw_parts(region.as_ptr(), 4096) };
            assert!(memory.iter().all(|&byte| byte == 0), "{name}: the memory changed");
        }
    }
}

#[test]
fn a_peers_text_cannot_forge_a_line_or_drive_a_terminal() {
    let pair = Pair::new(Setup::tcp());
    let evil = "x\n[0] UCX ERROR \x1b[2J\u{9b}";
    let error = forge_address(pair.a.address(), |(.., name)| *name = evil.to_owned()).unwrap_err();
    assert_eq!(error.to_string(), "bad worker address: its contents make no sense");

    let listener = pair.b().listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = pair.a.dial(listener.local_address()).unwrap();
    listener.next_blocking(far_off()).unwrap().reject(evil);
    let error = endpoint.report().unwrap_err().to_string();
    assert!(error.contains("UCX ERROR") && !error.contains(char::is_control), "{error:?}");
}

#[test]
fn an_address_with_too_many_devices_or_ip_addresses_is_refused() {
    // What follows the start: the host, the network, the folder, the socket under /proc and the port.
    type Middle = ([u8; 8], u64, Option<[u64; 2]>, Option<[u32; 3]>, u16);
    let worker = Setup::tcp().context(&[]).worker().unwrap();
    let bytes = worker.address().as_bytes();
    let (_, list) = postcard::take_from_bytes::<(Start, Middle)>(&bytes[HEADER..]).unwrap();
    let ([0, 1, port @ ..], start) = (list, &bytes[HEADER..bytes.len() - list.len()]) else {
        panic!("it should have no control address, and one port");
    };
    let is_taken = |addresses: usize, ports: u8| {
        let counts = postcard::to_stdvec(&(vec![[0u8; 6]; addresses], ports)).unwrap();
        let body = [start, &counts, &port.repeat(ports.into())].concat();
        Address::from_bytes(&reseal(bytes, &body)).is_ok()
    };
    assert_eq!([is_taken(24, 24), is_taken(0, 25), is_taken(129, 1)], [true, false, false]);
}
