//! Calls with a deadline: each is an active message, and its answer a tagged one.
//!
//! ```sh
//! cargo run --example remote_calls
//! ```
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use ucp::{ActiveMessage, Context, Error};

/// Answers with its short argument in capitals.
const SHOUT: u16 = 1;
/// Never answers.
const SULK: u16 = 2;
const PATIENCE: Duration = Duration::from_secs(60);

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result {
    let (announce, announced) = mpsc::channel();
    let server = thread::spawn(move || serve(&announce));
    let worker = Context::new()?.worker()?;
    let endpoint = worker.dial(announced.recv()?)?;

    let call = |number: u64, method, argument: &str, patience| -> ucp::Result<String> {
        let (deadline, mut answer) = (Some(Instant::now() + patience), [0; 256]);
        endpoint.am_send_blocking(method, &number.to_le_bytes(), argument.as_bytes(), deadline)?;
        let length = worker.tag_receive_blocking(&mut answer, number, deadline)?.length;
        Ok(String::from_utf8_lossy(&answer[..length]).into_owned())
    };
    for (number, word) in (0..).zip(["one", "two", "three"]) {
        if call(number, SHOUT, word, PATIENCE)? != word.to_uppercase() {
            return Err("an answer is wrong".into());
        }
    }
    if call(3, SULK, "", Duration::from_millis(100)) != Err(Error::DeadlinePassed) {
        return Err("a call did not time out".into());
    }
    endpoint.close().wait()?;
    server.join().expect("the server does not panic")?;
    println!("3 calls were answered, and 1 timed out");
    Ok(())
}

fn serve(announce: &mpsc::Sender<SocketAddr>) -> Result {
    let worker = Context::new()?.worker()?;
    worker.on_active_message(SULK, |_| {})?;
    worker.on_active_message(SHOUT, |call| {
        if let Err(error) = shout(&call) {
            eprintln!("cannot answer: {error}");
        }
    })?;
    let listener = worker.listen("127.0.0.1:0".parse()?)?;
    announce.send(listener.local_address())?;
    let client = worker.accept(listener.next_blocking(Some(Instant::now() + PATIENCE))?)?;
    client.peer_closed().wait()?;
    Ok(())
}

fn shout(call: &ActiveMessage) -> Result {
    let number = u64::from_le_bytes(call.header().try_into()?);
    let answer = call.data().ok_or("the argument is too long")?.to_ascii_uppercase();
    // A handler cannot wait, and need not: a send goes on when its request is dropped.
    drop(call.reply_endpoint()?.tag_send(answer, number));
    Ok(())
}
