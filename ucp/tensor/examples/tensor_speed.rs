//! Times transfers of one cached tensor from a second process.
//!
//! ```sh
//! cargo run --release --example tensor_speed -- BYTES COUNT IN_FLIGHT skip|read CPU CPU
//! ```
//!
//! With `read` the consumer copies each tensor out, and with `skip` it checks only the last.

#![forbid(unsafe_code)]

mod processes;

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_setaffinity};
use ucp_tensor::{Error, Exchange, Transfer};

use crate::processes::{Child, Result, TIMEOUT, exchange, join_parent};

const NAME: &str = "gradient";

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [bytes, count, window, reading, consumer_cpu, producer_cpu, role @ ..] = &arguments[..]
    else {
        return Err("it takes BYTES COUNT IN_FLIGHT skip|read CPU CPU".into());
    };
    let (bytes, count, window) =
        (bytes.parse()?, u64::from(count.parse::<u32>()?), window.parse()?);
    if count == 0 || window == 0 || !["skip", "read"].contains(&&**reading) {
        return Err("COUNT and IN_FLIGHT must be positive, and then comes skip or read".into());
    }
    let warm_up = count / 10 + window as u64;
    let exchange = exchange()?;
    let mut tensor = exchange.pool().zeros(ucp_tensor::ElementType::U8, &[bytes])?;
    (0..251).cycle().zip(tensor.bytes_mut()?).for_each(|(value, byte)| *byte = value);

    if !role.is_empty() {
        pin(producer_cpu.parse()?)?;
        join_parent(&exchange)?;
        let offer = |step| exchange.offer(step, NAME, tensor.clone());
        stream(0..warm_up + count, window, offer, drop)?;
        return Ok(exchange.close_blocking(Some(Instant::now() + TIMEOUT))?);
    }

    let child = Child::start(&exchange, &[&arguments[..], &["producer".into()]].concat())?;
    pin(consumer_cpu.parse()?)?;
    let request = |step| exchange.request(&child.peer, step, NAME);
    let (is_read, mut copy) = (reading == "read", vec![0; bytes]);
    let mut take = |received: ucp_tensor::Tensor| {
        if is_read {
            black_box(&mut copy).copy_from_slice(received.bytes());
        }
    };
    stream(0..warm_up, window, request, &mut take)?;
    let (before, start) = (misses_and_registrations(&exchange)?, Instant::now());
    stream(warm_up..warm_up + count - 1, window, request, &mut take)?;
    let last = request(warm_up + count - 1).with_deadline(start + TIMEOUT).wait()?;
    let seconds = start.elapsed().as_secs_f64();

    if last.bytes() != tensor.bytes() || misses_and_registrations(&exchange)? != before {
        return Err("the data is wrong, or the run was not in steady state".into());
    }
    println!("{:.4} µs for each tensor", seconds * 1e6 / count as f64);
    exchange.close_blocking(Some(Instant::now() + TIMEOUT))?;
    child.join()
}

/// Runs a transfer for each step, with `window` of them pending.
fn stream<T: 'static>(
    mut steps: std::ops::Range<u64>,
    window: usize,
    post: impl Fn(u64) -> Transfer<T>,
    mut take: impl FnMut(T),
) -> Result {
    let deadline = Instant::now() + TIMEOUT;
    let mut pending: VecDeque<_> = steps.by_ref().take(window).map(&post).collect();
    while let Some(mut transfer) = pending.pop_front() {
        if !transfer.wait_until(deadline) {
            return Err(Error::DeadlinePassed.into());
        }
        take(transfer.wait()?);
        pending.extend(steps.next().map(&post));
    }
    Ok(())
}

/// The two counters that must not rise in steady state.
fn misses_and_registrations(exchange: &Exchange) -> Result<[u64; 2]> {
    Ok([exchange.counters()?.misses, exchange.pool().usage().registrations])
}

fn pin(cpu: usize) -> Result {
    let mut set = CpuSet::new();
    (cpu < CpuSet::MAX_CPU).then(|| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}
