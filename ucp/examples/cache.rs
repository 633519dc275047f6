//! A cache server on tokio, and clients that check it.
//!
//! ```sh
//! cargo run --features tokio --example cache
//! ```
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use ucp::call::{self, Call, Client, Server};
use ucp::{Bytes, Context, Features};

/// The body is a key of 8 bytes.
const GET: u32 = 1;
/// The body is a key, and then its value.
const PUT: u32 = 2;
const CLIENTS: u64 = 16;
const PATIENCE: Duration = Duration::from_secs(60);

type Cache = Arc<Mutex<HashMap<[u8; 8], Bytes>>>;
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main]
async fn main() -> Result {
    let context = Context::builder().features(Features::AM | Features::WAKEUP).build()?;
    let server = Server::bind(&context, "127.0.0.1:0".parse()?)?;
    let address = format!("localhost:{}", server.local_address().port());
    tokio::spawn(serve(server));

    let mut checks = JoinSet::new();
    for key in 0..CLIENTS {
        checks.spawn(check(Client::connect(&context, &address).await?, key));
    }
    checks.join_all().await.into_iter().collect::<Result>()?;
    println!("{CLIENTS} clients read their values back");
    Ok(())
}

async fn serve(server: Server) -> Result {
    let cache = Cache::default();
    loop {
        let (mut calls, cache) = (server.accept().await?, Arc::clone(&cache));
        tokio::spawn(async move {
            while let Some(mut call) = calls.next().await {
                match answer(&cache, &mut call).await {
                    Ok(reply) => call.reply(reply),
                    Err(error) => call.fail(error),
                }
            }
        });
    }
}

async fn answer(cache: &Cache, call: &mut Call) -> Result<Bytes> {
    let body = call.body().await?;
    let key = *body.first_chunk().ok_or("the key is missing")?;
    let mut cache = cache.lock().expect("nothing panics under the lock");
    match call.method() {
        GET => Ok(cache.get(&key).ok_or("no such key")?.clone()),
        PUT => Ok(cache.insert(key, body.slice(8..)).unwrap_or_default()),
        other => Err(format!("there is no method {other}").into()),
    }
}

async fn check(client: Client, number: u64) -> Result {
    let (key, value) = (number.to_le_bytes().to_vec(), vec![number as u8; 256 << number]);
    let miss = client.call(GET, key.clone(), PATIENCE).await;
    client.call(PUT, [&key[..], &value].concat(), PATIENCE).await?;
    let hit = client.call(GET, key, PATIENCE).await?;
    let is_right = miss == Err(call::Error::Failed("no such key".into())) && hit == value;
    if is_right { Ok(()) } else { Err(format!("key {number} gave a wrong answer").into()) }
}
