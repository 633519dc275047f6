//! Echoes bodies through `ucp::call` over tcp, tonic and quinn, all on loopback, and prints their rates.
//!
//! The client and the server each have a thread with a runtime of its own, and one connection.

mod grpc;
mod quic;

use std::net::{SocketAddr, SocketAddrV4};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::task::JoinSet;
use ucp::call::{Client, Server};

const LOOPBACK: SocketAddr = SocketAddr::V4(SocketAddrV4::new(std::net::Ipv4Addr::LOCALHOST, 0));
const PATIENCE: Duration = Duration::from_secs(30);
const ROUND: Duration = Duration::from_millis(500);
const ROUNDS: usize = 5;

/// The size of a body, and the number of calls at once.
const CASES: [(usize, usize); 4] = [(64, 1), (64, 64), (1 << 20, 1), (1 << 20, 8)];

type Key = rcgen::CertifiedKey<rcgen::KeyPair>;

/// A client of a server that it has started.
trait Echo: Clone + Send + 'static {
    /// Both ends encrypt if there is a `key`.
    async fn start(key: Option<&Key>) -> Result<Self>;
    fn echo(&mut self, body: Bytes) -> impl Future<Output = Result<Bytes>> + Send;
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    println!("| TLS | Body | At once | ucx-rs | tonic | quinn | Over the faster |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    compare(None).await?;
    compare(Some(&make_key()?)).await
}

fn make_key() -> Result<Key> {
    Ok(rcgen::generate_simple_self_signed(["localhost".to_owned()])?)
}

async fn compare(key: Option<&Key>) -> Result<()> {
    let clients = (
        Client::start(key).await?,
        grpc::Client::start(key).await?,
        quic::Client::start(key).await?,
    );
    for case @ (size, width) in CASES {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push([
                rate(&clients.0, case).await?,
                rate(&clients.1, case).await?,
                rate(&clients.2, case).await?,
            ]);
        }
        let [ours, tonic, quinn] = [0, 1, 2].map(|column| {
            rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
            rounds[ROUNDS / 2][column]
        });
        println!(
            "| {} | {size} B | {width} | {ours:.0} | {tonic:.0} | {quinn:.0} | {:.2} |",
            if key.is_some() { "yes" } else { "no" },
            ours / tonic.max(quinn)
        );
    }
    Ok(())
}

/// The calls in each second of one round.
async fn rate(client: &impl Echo, (size, width): (usize, usize)) -> Result<f64> {
    let (body, start) = ((0..size).map(|index| index as u8).collect::<Bytes>(), Instant::now());
    let caller = |_| {
        let (mut client, body, mut count) = (client.clone(), body.clone(), 0);
        async move {
            while start.elapsed() < ROUND {
                ensure!(client.echo(body.clone()).await? == body, "a reply differs from its call");
                count += 1;
            }
            Ok(count)
        }
    };
    let counts =
        tokio::time::timeout(PATIENCE, (0..width).map(caller).collect::<JoinSet<_>>().join_all())
            .await?;
    Ok(f64::from(counts.into_iter().sum::<Result<u32>>()?) / start.elapsed().as_secs_f64())
}

/// Runs a server on a thread of its own, and returns the address that it announces.
fn spawn_server<F: Future<Output = Result<()>>>(
    serve: impl FnOnce(mpsc::Sender<SocketAddr>) -> F + Send + 'static,
) -> Result<SocketAddr> {
    let (announce, announced) = mpsc::channel();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || {
        runtime.block_on(serve(announce)).inspect_err(|error| eprintln!("{error}"))
    });
    Ok(announced.recv_timeout(PATIENCE)?)
}

fn context(key: Option<&Key>) -> Result<ucp::Context> {
    let (mut config, file) = (ucp::Config::default(), tempfile::NamedTempFile::new()?);
    config.set("TLS", "tcp").set("NET_DEVICES", "lo");
    if let Some(key) = key {
        std::fs::write(&file, key.signing_key.serialize_pem() + &key.cert.pem())?;
        config.set("ENCRYPT_KEY", file.path().display());
    }
    Ok(ucp::Context::builder().config(config).features(ucp::Features::all()).build()?)
}

impl Echo for Client {
    async fn start(key: Option<&Key>) -> Result<Self> {
        let servers = context(key)?;
        let address = spawn_server(async move |announce| {
            let server = Server::bind(&servers, LOOPBACK)?;
            announce.send(server.local_address())?;
            let mut calls = server.accept().await?;
            while let Some(mut call) = calls.next().await {
                tokio::spawn(async move { call.body().await.map(|body| call.reply(body)) });
            }
            Ok(())
        })?;
        Ok(Self::connect(&context(key)?, address).await?)
    }

    async fn echo(&mut self, body: Bytes) -> Result<Bytes> {
        Ok(self.call(0, body, PATIENCE).await?)
    }
}
