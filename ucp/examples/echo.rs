//! An echo server on tokio, with a task for each client, and many clients that check its answers.
//!
//! ```sh
//! cargo run --features tokio --example echo
//! ```

#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use ucp::mode::Multi;
use ucp::tokio::Stream;
use ucp::{Context, Features, Listener, Worker};

const CLIENTS: usize = 100;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = Context::builder().features(Features::STREAM | Features::WAKEUP).build()?;
    let (server, client) = (driven_worker(&context)?, driven_worker(&context)?);
    let listener = server.listen("127.0.0.1:0".parse()?)?;
    let address = listener.local_address();
    tokio::spawn(serve(server, listener));

    let mut conversations = JoinSet::new();
    for number in 0..CLIENTS {
        conversations.spawn(converse(Stream::new(client.dial(address)?), number));
    }
    let counts = tokio::time::timeout(Duration::from_secs(60), conversations.join_all()).await?;
    let total = counts.into_iter().sum::<io::Result<usize>>()?;
    println!("{CLIENTS} clients got their {total} bytes back");
    Ok(())
}

fn driven_worker(context: &Context) -> ucp::Result<Worker<Multi>> {
    let worker = context.worker_builder().multi()?;
    tokio::spawn(ucp::tokio::drive(&worker)?);
    Ok(worker)
}

async fn serve(worker: Worker<Multi>, listener: Listener<Multi>) {
    while let Ok(request) = listener.next().await {
        let (client, endpoint) = (request.client_address(), worker.accept(request));
        tokio::spawn(async move {
            if let Err(error) = async { echo(Stream::new(endpoint?)).await }.await {
                eprintln!("{client}: {error}");
            }
        });
    }
}

async fn echo(stream: Stream) -> io::Result<()> {
    let (mut from, mut to) = tokio::io::split(stream);
    tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}

/// Returns the number of bytes that came back.
async fn converse(mut stream: Stream, number: usize) -> io::Result<usize> {
    let text = format!("This is client {number}. ").repeat(50 * number + 1);
    stream.write_all(text.as_bytes()).await?;
    stream.shutdown().await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    if answer == text { Ok(answer.len()) } else { Err(io::Error::other("the echo differs")) }
}
