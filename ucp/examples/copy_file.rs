//! Copies a file, this program's own, through a stream with `std::io`.
//!
//! ```sh
//! cargo run --example copy_file
//! ```
#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use ucp::Context;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let worker = Context::new()?.worker()?;
    let listener = worker.listen("127.0.0.1:0".parse()?)?;
    let (address, path) = (listener.local_address(), env::current_exe()?);
    let sender = thread::spawn(move || send(&path, address));

    let deadline = Instant::now() + Duration::from_secs(60);
    let endpoint = worker.accept(listener.next_blocking(Some(deadline))?)?;
    let (mut stream, mut name, mut copy) = (BufReader::new(&endpoint), String::new(), Vec::new());
    stream.read_line(&mut name)?;
    // The stream ends at the sender's close. Had the sender died, this would fail.
    stream.read_to_end(&mut copy)?;
    endpoint.close().wait()?;
    sender.join().expect("the sender does not panic")?;

    if copy != fs::read(env::current_exe()?)? {
        return Err("the copy differs".into());
    }
    println!("{}: {} bytes arrived intact", name.trim_end(), copy.len());
    Ok(())
}

fn send(path: &Path, address: SocketAddr) -> io::Result<()> {
    let worker = Context::new()?.worker()?;
    let endpoint = worker.dial(address)?;
    writeln!(&endpoint, "{}", path.display())?;
    io::copy(&mut File::open(path)?, &mut &endpoint)?;
    endpoint.close().wait()?;
    Ok(())
}
