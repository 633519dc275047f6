//! A prefill process hands the pages of a key-value cache, from its GPU, to a decode process. Each
//! layer is one list of blocks with a notice, so the decoder can start on it while the next is sent.
//!
//! ```sh
//! cargo run --example paged_cache
//! ```

#![forbid(unsafe_code)]

use std::error::Error;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ucp::{Access, Block, Context, GpuBuffer};

const LAYERS: usize = 4;
/// Each layer of a cache has this many pages, of which one request uses some.
const PAGES: usize = 128;
const USED: usize = 64;
const PAGE: usize = 32 << 10;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let (context, cache) = (Context::new()?, GpuBuffer::new(0, LAYERS * PAGES * PAGE)?);
    match std::env::args().nth(1) {
        None => decode(&context, &cache),
        Some(address) => prefill(&context, &cache, &address),
    }
}

fn offset(layer: usize, page: usize) -> usize {
    (layer * PAGES + page) * PAGE
}

/// What a model would have computed for the request's page `index`.
fn contents(layer: usize, index: usize) -> Vec<u8> {
    [layer as u8, index as u8].repeat(PAGE / 2)
}

fn decode(context: &Context, cache: &GpuBuffer) -> Result {
    let (worker, region) = (context.worker()?, context.register_gpu(cache, Access::WRITE)?);
    let listener = worker.listen("127.0.0.1:0".parse()?)?;
    let mut peer =
        Command::new(std::env::current_exe()?).arg(listener.local_address().to_string()).spawn()?;
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut endpoint = worker.accept(listener.next_blocking(Some(deadline))?)?;
    let (tell, layers) = mpsc::channel();
    worker.on_notice(move |notice| _ = tell.send(notice.value() as usize))?;

    // The decoder sends the pages that it has free, and then its key.
    let table: Vec<u8> = (0..USED).map(|index| (index * 37 % PAGES) as u8).collect();
    endpoint.stream_send([&table, region.packed_key()].concat()).wait()?;
    endpoint.shutdown().wait()?;
    endpoint.peer_closed().wait()?;
    peer.wait()?;

    let (mut bytes, mut intact) = (vec![0; PAGE], 0);
    for layer in layers.try_iter() {
        for (index, &page) in table.iter().enumerate() {
            cache.read(offset(layer, page.into()), &mut bytes)?;
            intact += usize::from(bytes == contents(layer, index));
        }
    }
    println!("decode: {intact} pages arrived intact");
    if intact == LAYERS * USED { Ok(()) } else { Err("a page was lost".into()) }
}

fn prefill(context: &Context, cache: &GpuBuffer, address: &str) -> Result {
    let worker = context.worker()?;
    let endpoint = worker.dial(address.parse()?)?;
    let mut offer = Vec::new();
    std::io::Read::read_to_end(&mut &endpoint, &mut offer)?;
    let (table, key) = (&offer[..USED], endpoint.unpack_key(&offer[USED..])?);

    let mut lists = Vec::new();
    for layer in 0..LAYERS {
        let mut blocks = Vec::new();
        for (index, &page) in table.iter().enumerate() {
            let (local, remote) = (offset(layer, 2 * index), offset(layer, page.into()) as u64);
            cache.write(local, &contents(layer, index))?;
            blocks.push(Block { local, remote, length: PAGE });
        }
        lists.push(endpoint.put_list(cache.clone(), &key, &blocks, Some(layer as u32)));
    }
    lists.into_iter().try_for_each(|list| list.wait().map(drop))?;
    for (protocol, tally) in worker.counters()?.traffic.sent {
        println!("prefill: {} bytes {protocol}", tally.bytes);
    }
    Ok(endpoint.close().wait().map(drop)?)
}
