//! Processes draw tickets from one counter with remote atomics, and sign for each with a put. The
//! owner has no handler for any of it.
//!
//! ```sh
//! cargo run --example counter
//! ```

#![forbid(unsafe_code)]

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use ucp::{Access, AtomicOperation, Context};

const CLIENTS: u8 = 4;
const DRAWS: usize = 1000;
const TICKETS: usize = CLIENTS as usize * DRAWS;

// The region holds the counter, and then a byte for each ticket: who drew it.
const COUNTER: usize = 0;
const SIGNATURES: usize = 8;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let context = Context::new()?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => own(&context),
        [address, name] => draw(&context, address, name.parse()?),
        _ => Err("it takes no arguments".into()),
    }
}

fn own(context: &Context) -> Result {
    let (worker, region) =
        (context.worker()?, context.allocate(SIGNATURES + TICKETS, Access::all())?);
    let listener = worker.listen("127.0.0.1:0".parse()?)?;
    let mut clients = Vec::new();
    for name in 1..=CLIENTS {
        let arguments = [listener.local_address().to_string(), name.to_string()];
        let process = Command::new(std::env::current_exe()?).args(arguments).spawn()?;
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut endpoint = worker.accept(listener.next_blocking(Some(deadline))?)?;
        endpoint.stream_send(region.packed_key().to_vec()).wait()?;
        endpoint.shutdown().wait()?;
        clients.push((process, endpoint));
    }
    // Waiting progresses the worker, which serves the clients that cannot map the region.
    for (mut process, endpoint) in clients {
        endpoint.peer_closed().wait()?;
        process.wait()?;
    }

    let (count, mut signatures) =
        (region.atomic(AtomicOperation::Add(0u64), COUNTER)?, [0; TICKETS]);
    region.read(SIGNATURES, &mut signatures)?;
    let drawn_by = |name| signatures.iter().filter(|&&signature| signature == name).count();
    if count != TICKETS as u64 || (1..=CLIENTS).any(|name| drawn_by(name) != DRAWS) {
        return Err("a ticket was lost, or drawn twice".into());
    }
    println!("{CLIENTS} processes drew {count} tickets, and none twice");
    Ok(())
}

fn draw(context: &Context, address: &str, name: u8) -> Result {
    let worker = context.worker()?;
    let owner = worker.dial(address.parse()?)?;
    // It ends early, where the owner's stream does.
    let packed = owner.stream_receive_all(vec![0; 4096]).wait()?;
    let key = owner.unpack_key(&packed.buffer[..packed.info])?;
    for _ in 0..DRAWS {
        let ticket =
            owner.fetch_atomic(AtomicOperation::Add(1u64), &key, COUNTER as u64).wait()?.info;
        owner.put_blocking(&[name], &key, SIGNATURES as u64 + ticket, None)?;
    }
    owner.close().wait()?;
    Ok(())
}
