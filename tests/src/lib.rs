//! Shared test support: two workers on a chosen transport, and peers in other processes.

pub mod cuda;
pub mod usage;

mod agent;
mod capture;
mod child;
mod hosts;
mod keys;
mod log;
mod shapes;

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use ucp::mode::Mode;
use ucp::{Completed, Config, Context, Endpoint, Failure, Features, Request, Result, Worker};

pub use crate::agent::Agent;
pub use crate::capture::Capture;
pub use crate::child::{Child, Parent, Role, with_linked_transports};
pub use crate::hosts::Host;
pub use crate::keys::Authority;
pub use crate::log::Log;
pub use crate::shapes::{Shape, Shaped};

/// The time-out of a wait in a test. It is far above the expected times, so that a busy machine
/// does not fail a test.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A choice of transports and thresholds.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The transport that should carry the messages.
    pub transport: &'static str,
    /// The settings that select that transport.
    pub settings: &'static [(&'static str, &'static str)],
}

/// Runs each named `fn(Setup)` as a test on every setup.
#[macro_export]
macro_rules! on_every_transport {
    ($($test:ident),* $(,)?) => {
        $crate::on_transports!([loopback, shm, shm_and_cma, tcp, tcp_copying, encrypted, named], $($test),*);
    };
}

/// Runs each named `fn(Setup)` as a test on the listed setups.
#[macro_export]
macro_rules! on_transports {
    ($setups:tt, $($test:ident),* $(,)?) => { $($crate::on_transports!(@one $test $setups);)* };
    (@one $test:ident [$($setup:ident),*]) => {
        mod $test {
            $(#[test]
            fn $setup() {
                super::$test($crate::Setup::$setup());
            })*
        }
    };
}

impl Setup {
    /// The `self` transport, on which a worker sends to itself.
    pub fn loopback() -> Self {
        Self { transport: "self", settings: &[("TLS", "self")] }
    }

    /// Shared memory, with every byte going through the ring.
    pub fn shm() -> Self {
        Self { transport: "shm", settings: &[("TLS", "posix")] }
    }

    /// Shared memory, with the receiver reading large messages itself.
    pub fn shm_and_cma() -> Self {
        Self { transport: "shm", settings: &[("TLS", "sm"), ("RNDV_SCHEME", "get_zcopy")] }
    }

    /// TCP with the default settings.
    pub fn tcp() -> Self {
        Self { transport: "tcp", settings: &[("TLS", "tcp")] }
    }

    /// TCP with no zero-copy, and sockets that fill quickly.
    pub fn tcp_copying() -> Self {
        let settings = &[("TLS", "tcp"), ("ZCOPY_THRESH", "inf"), ("TCP_SNDBUF", "128K")];
        Self { transport: "tcp", settings }
    }

    /// TCP with TLS, and sockets that fill quickly.
    pub fn encrypted() -> Self {
        let settings =
            vec![("TLS", "tcp"), ("ENCRYPT_KEY", keys::shared()), ("TCP_SNDBUF", "128K")];
        Self { transport: "tcp", settings: settings.leak() }
    }

    /// Shared memory, with GPU memory mapped between the two sides.
    pub fn cuda_ipc() -> Self {
        Self { transport: "shm", settings: &[("TLS", "sm,cuda")] }
    }

    /// The transport that `TEST_TRANSPORT` names, on any device, with the mode in
    /// `TEST_ATOMIC_MODE`. If `TEST_TRANSPORT` is unset, the default settings apply.
    pub fn named() -> Self {
        let Ok(name) = std::env::var("TEST_TRANSPORT") else {
            return Self { transport: "shm", settings: &[] };
        };
        let transport = &*name.leak();
        let atomics = std::env::var("TEST_ATOMIC_MODE").map_or("guess", |mode| mode.leak());
        let settings = vec![("TLS", transport), ("NET_DEVICES", "all"), ("ATOMIC_MODE", atomics)];
        Self { transport, settings: settings.leak() }
    }

    /// Makes a context with these settings, whose workers can sleep.
    pub fn wakeful_context(&self) -> Context {
        Context::builder().config(config(self.settings)).features(Features::all()).build().unwrap()
    }

    /// Makes a context with these settings and `more`.
    pub fn context(&self, more: &[(&str, &str)]) -> Context {
        context(&[self.settings, more].concat()).unwrap()
    }
}

/// Sends raw frames on the message lane, bypassing the sender's protocol layer. Returns how many
/// were sent, which is zero if the connection has failed.
pub fn inject(endpoint: &Endpoint, frames: &[(u8, u64, Vec<u8>)]) -> usize {
    let send = |lane: ucp::raw::Transport<'_>| {
        let has_gone = |(id, word, payload): &&(u8, u64, Vec<u8>)| {
            let envelope = uct::Envelope { id: *id, word: *word, flags: uct::Flags::UNTRACKED };
            lane.interface.send_short(lane.endpoint, envelope, payload) == Ok(uct::Outcome::Done)
        };
        frames.iter().take_while(has_gone).count()
    };
    // SAFETY: The endpoint has no operation in progress, and `send` leaves none behind.
    unsafe { ucp::raw::with_transport(endpoint, None, send) }.unwrap_or(0)
}

/// Makes a context from [`config`].
pub fn context(settings: &[(&str, &str)]) -> Result<Context> {
    Context::builder().config(config(settings)).build()
}

/// Returns a configuration with only these settings, and with loopback as the network device.
pub fn config(settings: &[(&str, &str)]) -> Config {
    let mut config = Config::default();
    config.set("NET_DEVICES", "lo");
    for (name, value) in settings {
        config.set(name, value);
    }
    config
}

/// Two workers that one thread progresses. On the `self` transport both are the same worker.
pub struct Pair {
    /// The sender's worker.
    pub a: Worker,
    b: Option<Worker>,
    /// The context of [`Self::b`].
    pub context: Context,
    /// The endpoint from `a` to `b`.
    pub endpoint: Endpoint,
    back: OnceCell<Endpoint>,
}

impl Pair {
    /// Connects two workers, and checks that the intended transport was chosen.
    pub fn new(setup: Setup) -> Self {
        Self::with(setup, &[])
    }

    /// Connects two workers like [`Self::new`], with `more` settings on both sides.
    pub fn with(setup: Setup, more: &[(&str, &str)]) -> Self {
        let context = setup.context(more);
        let (a, b) = match setup.transport {
            "self" => (context.worker().unwrap(), None),
            _ => (setup.context(more).worker().unwrap(), Some(context.worker().unwrap())),
        };
        let endpoint = a.connect(b.as_ref().unwrap_or(&a).address()).unwrap();
        assert_eq!(endpoint.report().unwrap().lanes[0].transport, setup.transport);
        Self { a, b, context, endpoint, back: OnceCell::new() }
    }

    /// The endpoint from `b` to `a`, on the same connection. On `self` it is [`Self::endpoint`].
    pub fn back(&self) -> &Endpoint {
        let Some(b) = &self.b else { return &self.endpoint };
        self.back.get_or_init(|| b.connect(self.a.address()).unwrap())
    }

    /// The receiver's worker.
    pub fn b(&self) -> &Worker {
        self.b.as_ref().unwrap_or(&self.a)
    }

    /// Progresses both workers until `done` returns true.
    #[track_caller]
    pub fn until(&self, done: impl FnMut() -> bool) {
        progress_until(&[&self.a, self.b()], done);
    }

    /// Progresses both workers until the request ends.
    #[track_caller]
    pub fn finish<B: Send, T>(
        &self,
        request: Request<B, T>,
    ) -> Result<Completed<B, T>, Failure<B>> {
        finish(&[&self.a, self.b()], request)
    }

    /// Returns once each worker has handled all that the other has sent. The tag `!0` is reserved
    /// for this.
    #[track_caller]
    pub fn settle(&self) {
        for _ in 0..2 {
            let marker = self.b().tag_receive(vec![0], u64::MAX);
            self.finish(self.endpoint.tag_send(b"!", u64::MAX)).unwrap();
            self.finish(marker).unwrap();
        }
    }

    /// Returns message sizes from zero up, including those on both sides of each protocol
    /// threshold.
    pub fn sizes(&self) -> Vec<usize> {
        let report = self.endpoint.report().unwrap();
        let changes =
            report.messages.iter().chain(&report.emulation).map(|(sizes, _)| *sizes.start());
        let mut sizes = vec![0, 1, 7, 8, 23, 24, 48, 49, 1000, 100_000, 1 << 20, (9 << 20) + 1];
        for size in changes.chain([8256, 16 << 10, 32816]).filter(|&size| size > 8) {
            sizes.extend([size - 9, size - 8, size - 1, size, size + 1]);
        }
        sizes
    }
}

/// Progresses `workers` until `done`. Fails once they have been idle for [`PATIENCE`], or busy for
/// ten times as long, since a large transfer on a loaded machine may be slow without being stuck.
#[track_caller]
pub fn progress_until(workers: &[&Worker], mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    let mut last_busy = start;
    while !done() {
        let now = Instant::now();
        assert!(now < last_busy + PATIENCE && now < start + 10 * PATIENCE, "gave up waiting");
        match workers.iter().map(|worker| worker.progress()).sum::<usize>() {
            0 => std::thread::yield_now(),
            _ => last_busy = now,
        }
    }
}

/// Connects two workers, and returns an endpoint in each direction once the connection is up.
pub fn joined(a: &Worker, b: &Worker) -> (Endpoint, Endpoint) {
    let ends = (a.connect(b.address()).unwrap(), b.connect(a.address()).unwrap());
    ends.0.report().and(ends.1.report()).unwrap();
    ends
}

/// Progresses `workers` for 200 ms, so that operations in progress have time to finish.
pub fn idle(workers: &[&Worker]) {
    for _ in 0..200 {
        workers.iter().for_each(|worker| _ = worker.progress());
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Progresses `workers` until the request ends.
#[track_caller]
pub fn finish<B: Send, T>(
    workers: &[&Worker],
    mut request: Request<B, T>,
) -> Result<Completed<B, T>, Failure<B>> {
    progress_until(workers, || request.test());
    request.wait()
}

/// Waits for the request as a program would, but fails after [`PATIENCE`].
#[track_caller]
pub fn wait<B: Send, T, M: Mode>(
    mut request: Request<B, T, M>,
) -> Result<Completed<B, T>, Failure<B>> {
    assert!(request.wait_until(Instant::now() + PATIENCE), "gave up waiting");
    request.wait()
}

/// How often a long test repeats its steps: `count` times, or a fifth of that in the guests of
/// `cargo xtask rdma-test`, whose emulated processor is tens of times slower.
pub fn repeats(count: u32) -> u32 {
    if std::env::var_os("TEST_EMULATED").is_some() { count / 5 } else { count }
}

/// A deadline that a passing test never reaches.
pub fn far_off() -> Option<Instant> {
    Some(Instant::now() + PATIENCE)
}

/// Returns bytes that depend on the seed and on their position.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    let (salt, mask) = (seed << 40, u64::from_ne_bytes([seed as u8; 8]));
    let mut bytes = vec![0; length.next_multiple_of(8)];
    // The tests are barely optimized, so a plain loop is several times faster than iterators.
    let (words, mut index) = (bytes.as_chunks_mut().0, 0);
    while index < words.len() {
        words[index] =
            ((index as u64 ^ salt).wrapping_add(1).wrapping_mul(STEP) ^ mask).to_be_bytes();
        index += 1;
    }
    bytes.truncate(length);
    bytes
}

/// Checks that `bytes` are the [`pattern`] of `seed`. A failure prints only the first wrong offset.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], seed: u64) {
    let expected = pattern(seed, bytes.len());
    if bytes != expected {
        let place = bytes.iter().zip(&expected).position(|(a, b)| a != b);
        panic!("message {seed} of {} bytes differs at {place:?}", bytes.len());
    }
}

/// Compiles and runs the README's program.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/first-program.md")]
struct FirstProgram;
