//! The checked traffic between two hosts: one side measures while the other answers, and then they
//! change places.
//!
//! The measuring side sends steps, and the other echoes each. A step with a size announces a
//! payload, whose arrival is echoed too. Payloads are written and checked outside the timed part.

use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use ucp::{Endpoint, Request, Worker};

use super::survey::{Failure, Fault};
use crate::base::interrupt::TICK;
use crate::base::units;

const SIZES: RangeInclusive<usize> = 64 << 10..=16 << 20;
/// Payloads double up to this size, so that pairs are compared at one size, and a rate limit's
/// allowance for bursts counts for little.
const USUAL_SIZE: usize = 4 << 20;
/// Payloads stay smaller if they take longer than this, and grow further if they take less.
const PAYLOAD_TIMES: RangeInclusive<Duration> =
    Duration::from_micros(500)..=Duration::from_millis(30);
/// A wait sleeps after this long, since the peer may need this CPU.
const SPIN_TIME: Duration = Duration::from_micros(30);
const PINGS: RangeInclusive<u32> = 10..=1000;

/// The size in the last step.
const END: u32 = u32::MAX;
const STEP_TAG: u64 = 0;
const ECHO_TAG: u64 = 1;
const PAYLOAD_TAG: u64 = 2;

/// The length of the pattern is a prime, so that a misplaced page or segment does not match.
const PERIOD: usize = 65521;

/// Random bytes that repeat. Each payload is a part of them, from an offset of its own.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut period);
    period.repeat(SIZES.end() / PERIOD + 2)
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    /// How long each direction's bandwidth is measured.
    pub duration: Duration,
    /// How long any one message may take.
    pub timeout: Duration,
    /// Whether payloads are sent with one wrong byte, to show that the check sees it.
    pub corrupts: bool,
}

pub(super) struct Transfer<'a> {
    pub worker: &'a Worker,
    pub endpoint: &'a Endpoint,
    pub settings: Settings,
}

type Result<T> = std::result::Result<T, Failure>;

impl Transfer<'_> {
    pub(super) fn connect(&self) -> Result<()> {
        // The library's own time-out comes first, since its error lists the addresses.
        let timeout = self.settings.timeout + self.settings.timeout / 4;
        self.wait_for(self.endpoint.connected(), timeout, 0)
    }

    /// Returns the least latency in microseconds, and the best bandwidth to the peer.
    pub(super) fn measure(&self) -> Result<(f64, f64)> {
        let (start, mut least) = (Instant::now(), Duration::MAX);
        for number in 1..=*PINGS.end() {
            let sent = Instant::now();
            self.step(0, number)?;
            least = least.min(sent.elapsed());
            if number >= *PINGS.start() && start.elapsed() > self.settings.duration / 8 {
                break;
            }
        }
        let bandwidth = self.bandwidth()?;
        self.step(END, 0)?;
        Ok((least.as_nanos() as f64 / 2e3, bandwidth.round()))
    }

    fn bandwidth(&self) -> Result<f64> {
        let (start, mut size, mut payload) = (Instant::now(), *SIZES.start(), Vec::new());
        let mut times = Vec::new();
        while times.len() < 3 || start.elapsed() < self.settings.duration {
            let offset = fastrand::u32(..PERIOD as u32);
            PATTERN[offset as usize..][..size].clone_into(&mut payload);
            payload[size / 2] ^= u8::from(self.settings.corrupts);
            let step = self.step(size as u32, offset)?;
            let sent = Instant::now();
            let send = self.endpoint.tag_send(payload, PAYLOAD_TAG);
            self.await_echo(step, size)?;
            let time = sent.elapsed();
            payload = self.wait(send, size)?;
            times.push(time);
            let limit = if size < USUAL_SIZE { PAYLOAD_TIMES.end() } else { PAYLOAD_TIMES.start() };
            if time < *limit && size < *SIZES.end() {
                size *= 2;
                times.clear();
            }
        }
        // The first payload of a size meets fresh pages, or the saved-up credit of a rate limit.
        let best = times[1..].iter().min().expect("there are three times");
        Ok(size as f64 / best.as_secs_f64())
    }

    /// Answers the peer's steps until its last.
    pub(super) fn answer(&self) -> Result<()> {
        let mut payload = Vec::new();
        loop {
            let step = *self.wait(self.worker.tag_receive(Box::new([0u8; 8]), STEP_TAG), 0)?;
            let word = u64::from_le_bytes(step);
            let (size, offset) = ((word >> 32) as usize, word as u32 as usize);
            let echo = || self.wait(self.endpoint.tag_send(step, ECHO_TAG), 0);
            match size {
                0 => _ = echo()?,
                _ if size == END as usize => return echo().map(drop),
                _ if !SIZES.contains(&size) || offset >= PERIOD => return Err(corrupt_step()),
                _ => {
                    let expected = &PATTERN[offset..][..size];
                    // What the buffer held before must not pass for the payload.
                    payload.clear();
                    payload.extend_from_slice(&PATTERN[(offset + 1) % PERIOD..][..size]);
                    let receive = self.worker.tag_receive(payload, PAYLOAD_TAG);
                    echo()?;
                    payload = self.wait(receive, size)?;
                    echo()?;
                    check(&payload, expected)?;
                }
            }
        }
    }

    fn step(&self, size: u32, number: u32) -> Result<[u8; 8]> {
        let step = (u64::from(size) << 32 | u64::from(number)).to_le_bytes();
        self.wait(self.endpoint.tag_send(step, STEP_TAG), 0)?;
        self.await_echo(step, 0).map(|()| step)
    }

    fn await_echo(&self, step: [u8; 8], payload_size: usize) -> Result<()> {
        let echo =
            self.wait(self.worker.tag_receive(Box::new([0u8; 8]), ECHO_TAG), payload_size)?;
        if *echo == step { Ok(()) } else { Err(corrupt_step()) }
    }

    fn wait<B: Send, T>(&self, request: Request<B, T>, payload_size: usize) -> Result<B> {
        self.wait_for(request, self.settings.timeout, payload_size)
    }

    /// `payload_size` is that of the payload which the request depends on, or else 0.
    fn wait_for<B: Send, T>(
        &self,
        mut request: Request<B, T>,
        timeout: Duration,
        payload_size: usize,
    ) -> Result<B> {
        let start = Instant::now();
        let mut last_event = start;
        loop {
            let is_idle = self.worker.progress() == 0;
            if let Some(result) = request.take_result() {
                return Ok(result.map_err(|failure| failure.error)?.buffer);
            }
            let now = Instant::now();
            if !is_idle {
                last_event = now;
            } else if now - start > timeout {
                return Err(timed_out(timeout, payload_size));
            } else if now - last_event > SPIN_TIME {
                self.endpoint.status()?;
                self.worker.sleep(Some(TICK))?;
            }
        }
    }
}

impl From<ucp::Error> for Failure {
    fn from(error: ucp::Error) -> Self {
        Self { fault: Fault::Dead, reason: error.to_string() }
    }
}

fn timed_out(timeout: Duration, payload_size: usize) -> Failure {
    if payload_size == 0 {
        return Failure { fault: Fault::Dead, reason: format!("no answer came in {timeout:?}") };
    }
    let size = units::bytes(payload_size as u64);
    let reason = format!("{size} did not arrive in {timeout:?}; compare the MTUs along the way");
    Failure { fault: Fault::Stalled, reason }
}

fn check(payload: &[u8], expected: &[u8]) -> Result<()> {
    if payload == expected {
        return Ok(());
    }
    let offset = payload.iter().zip(expected).take_while(|(found, byte)| found == byte).count();
    let reason = format!("byte {offset} of {} arrived wrong", expected.len());
    Err(Failure { fault: Fault::Corrupt, reason })
}

fn corrupt_step() -> Failure {
    Failure { fault: Fault::Corrupt, reason: "a message of 8 bytes arrived wrong".into() }
}
