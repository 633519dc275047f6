//! Fuzzing of what programs carry between processes for us, and what all of this crate's targets
//! share. Those of the frames and of wire-up are beside the code that they drive.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

pub(crate) mod address;
pub(crate) mod keys;
pub(crate) mod parcels;
pub(crate) mod selection;
pub(crate) mod settings;

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use ucx_fuzzing::Input;

use crate::{Config, Context, Endpoint, Worker};

/// Between them they have every protocol. None reaches beyond this process and loopback.
static CONTEXTS: LazyLock<[Context; 4]> = LazyLock::new(|| {
    [
        context(&[("TLS", "posix"), ("RNDV_THRESH", "1K")]),
        context(&[("TLS", "posix"), ("MAX_UNEXPECTED", "2K")]),
        context(&[("TLS", "sm"), ("RNDV_THRESH", "1K"), ("RNDV_SCHEME", "get_zcopy")]),
        context(&[("TLS", "tcp"), ("RNDV_THRESH", "64K"), ("ZCOPY_THRESH", "4K")]),
    ]
});

/// Two new workers of one context, and the ends of their connection.
pub(crate) struct Peers {
    pub endpoints: [Endpoint; 2],
    pub workers: [Worker; 2],
    pub context: &'static Context,
}

impl Peers {
    pub(crate) fn new(input: &mut Input<'_>) -> Self {
        let context = &CONTEXTS[input.below(CONTEXTS.len())];
        let workers = [(); 2].map(|()| context.worker().unwrap());
        let endpoints = [0, 1].map(|side| {
            let endpoint = workers[side].connect(workers[1 - side].address()).unwrap();
            // This waits for the connection.
            endpoint.report().unwrap();
            endpoint
        });
        Self { endpoints, workers, context }
    }
}

pub(crate) fn progress_until(workers: &[Worker], mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !is_done() {
        assert!(Instant::now() < deadline, "an operation does not end");
        if workers.iter().map(Worker::progress).sum::<usize>() == 0 {
            thread::yield_now();
        }
    }
}

fn context(settings: &[(&str, &str)]) -> Context {
    let mut config = Config::default();
    config.set("NET_DEVICES", "lo").set("LOG_LEVEL", "error").set("CONNECT_TIMEOUT", "20s");
    for (name, value) in settings {
        config.set(name, value);
    }
    Context::builder().config(config).build().unwrap()
}

/// An address or key whose body was edited before it was sealed, or now and then after.
fn reseal(valid: &[u8], input: &mut Input<'_>) -> Vec<u8> {
    let body = input.mutate(&valid[12..]);
    let (length, checksum) = (body.len() as u16, crc32fast::hash(&body));
    let sealed = [&valid[..6], &length.to_le_bytes(), &checksum.to_le_bytes(), &body].concat();
    if input.one_in(8) { input.mutate(&sealed) } else { sealed }
}
