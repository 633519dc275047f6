//! Threads sum their vectors around a ring, each with a worker of its own.
//!
//! ```sh
//! cargo run --example all_reduce
//! ```
#![forbid(unsafe_code)]

use std::error::Error;
use std::sync::OnceLock;
use std::thread;

use ucp::{Address, Context, Elements};

const RANKS: usize = 4;
/// Each rank sums one chunk of the vector, and is given the others.
const CHUNK: usize = 100_000;

fn main() -> Result<(), Box<dyn Error>> {
    let (context, addresses) = (Context::new()?, [const { OnceLock::new() }; RANKS]);
    let sums = thread::scope(|scope| {
        let (context, addresses) = (&context, &addresses);
        let ranks: [_; RANKS] =
            std::array::from_fn(|rank| scope.spawn(move || reduce(context, addresses, rank)));
        ranks.map(|rank| rank.join().expect("no rank panics"))
    });

    let sum = |index| (0..RANKS).map(|rank| value(rank, index)).sum();
    let expected: Vec<f32> = (0..RANKS * CHUNK).map(sum).collect();
    for sum in sums {
        if sum? != expected {
            return Err("a rank has a wrong sum".into());
        }
    }
    println!("{RANKS} ranks agree on {} sums", expected.len());
    Ok(())
}

fn value(rank: usize, index: usize) -> f32 {
    (rank * index) as f32
}

fn reduce(context: &Context, all: &[OnceLock<Address>], rank: usize) -> ucp::Result<Vec<f32>> {
    let worker = context.worker()?;
    all[rank].get_or_init(|| worker.address().clone());
    let next = worker.connect(all[(rank + 1) % RANKS].wait())?;
    let mut values: Vec<_> = (0..RANKS * CHUNK).map(|index| value(rank, index)).collect();

    // A chunk goes round once to gather the sum, and once more to spread it.
    let mut incoming = Elements(vec![0.0; CHUNK]);
    for step in 0..2 * (RANKS - 1) {
        let start = |behind| (2 * RANKS + rank - behind) % RANKS * CHUNK;
        let outgoing = Elements(values[start(step)..][..CHUNK].to_vec());
        let send = next.tag_send(outgoing, step as u64);
        incoming = worker.tag_receive(incoming, step as u64).wait()?.buffer;
        send.wait()?;
        for (ours, theirs) in values[start(step + 1)..].iter_mut().zip(&incoming.0) {
            *ours = if step < RANKS - 1 { *ours + theirs } else { *theirs };
        }
    }
    next.close().wait()?;
    Ok(values)
}
