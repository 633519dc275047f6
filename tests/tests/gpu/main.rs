//! GPU memory through the public API. `cargo xtask gpu-test` runs these tests on a real GPU, except
//! for the modules named `simulated`, which need the simulated driver's controls.

mod adapters;
mod processes;
mod transfers;

use ucp::raw::{Sink, Source};
use ucp::report::Protocol;
use ucp::{Block, Datatype, DatatypeMut, GpuBuffer, Worker};
use ucx_tests::cuda;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Host,
    Device,
    Managed,
}

/// A sender's and a receiver's memory, of which at least one is on a GPU.
const PAIRS: [(Memory, Memory); 5] = {
    use Memory::{Device, Host, Managed};
    [(Device, Device), (Device, Host), (Host, Device), (Managed, Device), (Device, Managed)]
};

/// A buffer in any kind of memory.
#[derive(Debug)]
enum Held {
    Host(Vec<u8>),
    Gpu(GpuBuffer),
}

impl Memory {
    fn hold(self, bytes: Vec<u8>) -> Held {
        if self == Self::Host { Held::Host(bytes) } else { Held::Gpu(self.on_gpu(&bytes)) }
    }

    fn on_gpu(self, bytes: &[u8]) -> GpuBuffer {
        if self == Self::Device {
            return cuda::upload(0, bytes);
        }
        cuda::load();
        let buffer = GpuBuffer::managed(0, bytes.len()).unwrap();
        buffer.write(0, bytes).map(|()| buffer).unwrap()
    }
}

impl Held {
    fn bytes(self) -> Vec<u8> {
        match self {
            Self::Host(bytes) => bytes,
            Self::Gpu(buffer) => cuda::download(&buffer),
        }
    }
}

// SAFETY: Each variant implements `Datatype`, and this only delegates to it.
unsafe impl Datatype for Held {
    fn source(&mut self) -> Source {
        match self {
            Self::Host(bytes) => bytes.source(),
            Self::Gpu(buffer) => buffer.source(),
        }
    }
}

// SAFETY: Each variant implements `DatatypeMut`, and this only delegates to it.
unsafe impl DatatypeMut for Held {
    fn sink(&mut self) -> Sink {
        match self {
            Self::Host(bytes) => bytes.sink(),
            Self::Gpu(buffer) => buffer.sink(),
        }
    }
}

/// `count` blocks that fill a buffer, in the opposite order on the peer's side.
fn reversing(count: usize, length: usize) -> Vec<Block> {
    let remote = |index| ((count - 1 - index) * length) as u64;
    (0..count).map(|index| Block { local: index * length, remote: remote(index), length }).collect()
}

fn reversed(bytes: &[u8], length: usize) -> Vec<u8> {
    bytes.rchunks(length).collect::<Vec<_>>().concat()
}

/// How many of a worker's sends, puts and gets have taken `protocol`.
fn sent_by(worker: &Worker, protocol: Protocol) -> u64 {
    worker.counters().unwrap().traffic.sent.get(&protocol).map_or(0, |tally| tally.messages)
}
