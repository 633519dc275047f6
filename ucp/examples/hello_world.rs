//! A client greets a server with a tagged message, and the server answers.
//!
//! ```sh
//! cargo run --example hello_world                      # both, on this host
//! cargo run --example hello_world listen 0.0.0.0:13337 # or a server here,
//! cargo run --example hello_world dial SERVER:13337    # and a client there
//! ```

#![forbid(unsafe_code)]

use std::error::Error;
use std::net::ToSocketAddrs;
use std::process::Command;
use std::time::{Duration, Instant};

use ucp::{Context, Listener, Worker};

const GREETING: u64 = 1;
const ANSWER: u64 = 2;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let worker = Context::new()?.worker()?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [] => {
            let listener = worker.listen("127.0.0.1:0".parse()?)?;
            let address = listener.local_address().to_string();
            let mut client =
                Command::new(std::env::current_exe()?).args(["dial", &address]).spawn()?;
            serve(&worker, &listener)?;
            if client.wait()?.success() { Ok(()) } else { Err("the client failed".into()) }
        }
        [role, address] if role == "listen" => serve(&worker, &worker.listen(address.parse()?)?),
        [role, address] if role == "dial" => greet(&worker, address),
        _ => Err("usage: hello_world [listen IP:PORT | dial HOST:PORT]".into()),
    }
}

fn serve(worker: &Worker, listener: &Listener) -> Result {
    println!("server: listening on {}", listener.local_address());
    let client = worker.accept(listener.next_blocking(in_a_minute())?)?;

    let mut buffer = [0; 100];
    let length = worker.tag_receive_blocking(&mut buffer, GREETING, in_a_minute())?.length;
    println!("server: heard {:?}", String::from_utf8_lossy(&buffer[..length]));

    client.tag_send("hello, client", ANSWER).wait()?;
    client.close().wait()?;
    Ok(())
}

fn greet(worker: &Worker, address: &str) -> Result {
    let server = worker.dial(address.to_socket_addrs()?.next().ok_or("no such host")?)?;
    let lane = server.report()?.lanes.remove(0);
    server.tag_send("hello, server", GREETING).wait()?;

    let mut buffer = [0; 100];
    let length = worker.tag_receive_blocking(&mut buffer, ANSWER, in_a_minute())?.length;
    let answer = String::from_utf8_lossy(&buffer[..length]);
    println!("client: heard {answer:?} over {}/{}", lane.transport, lane.device);

    server.close().wait()?;
    Ok(())
}

fn in_a_minute() -> Option<Instant> {
    Some(Instant::now() + Duration::from_secs(60))
}
