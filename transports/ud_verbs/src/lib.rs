//! The RDMA datagram transport, `ud_verbs`: one queue pair for all peers.
//!
//! The adapter keeps no state for a peer, so this scales to more endpoints than connections do. In
//! return datagrams may be lost, so reliability is done in software. A message fits in one packet:
//! `ucp` builds longer ones, and put, get and atomics, on those.
//!
//! | Module | Job |
//! |---|---|
//! | `reliability` | One connection's protocol, with no I/O |
//! | `queue` | The queue pair and its buffers |
//! | `mux` | Joins the two for all peers, under the interface's lock |
//! | `interface`, `connector`, `service` | The three that take that lock |
//!
//! # Reliability
//!
//! Every datagram acknowledges what has come the other way, so a ping-pong needs few others. A separate acknowledgement
//! goes at once for a gap, a duplicate or a flush, four times in each window, and otherwise after 4 ms. It also lists what
//! has arrived out of order, so only what is missing is sent again.
//!
//! | Limit for each endpoint | Messages | Lifted when |
//! |---|--:|---|
//! | Credit | 256 | the peer's worker takes messages |
//! | Kept for retransmission | 64 | the oldest is acknowledged |
//! | Window | 16 at first, up to 64 | any is acknowledged. A loss halves it, to no less than 8, and a time-out makes it 1. |
//!
//! A message counts as lost when one that left three or more after it has arrived, or after a time-out. That follows the
//! measured round trip, is at least 12 ms, and doubles up to 1 s.
//!
//! The service thread acknowledges and retransmits while the worker does not progress, so this is the one transport with a
//! lock. A send is complete once it is copied, but it is safe against the sender's exit only after a flush or a close.
//!
//! # Costs
//!
//! `cargo test -p uct-ud-verbs --test costs -- --show-output` measures these, on the simulated adapter with an MTU of 4096.
//!
//! | What | Cost |
//! |---|---|
//! | A worker's locked buffers | 2.5 MiB, whatever the number of peers |
//! | An idle endpoint, without `ucp`'s part | 268 bytes of heap, averaged over 10,000 that have carried traffic. Peers behind one port share an address handle. |
//! | A stream of 8-byte messages | One inline request each, a completion for 1 in 16, and an acknowledgement for about 1 in 16 |
//! | Steady traffic | No allocation and no registration |
//!
//! A busy endpoint also holds its messages on the heap, up to the limits above. They are copied into and out of the locked
//! buffers, which is one more copy at each end than `rc_verbs` makes. In return a slow peer can never hold the buffers that
//! the others need. A sleeping worker is woken by way of the service thread.

mod connector;
mod interface;
mod mux;
mod queue;
mod reliability;
mod route;
mod service;
mod settings;

use std::sync::Arc;

use ucs::config::{Description, Source};
use uct::transport::{MemoryDomain, Transport};
use uct::{Capabilities, Device, Features, Result};
use uct_verbs::{Port, QueuePair};

use crate::interface::UdInterface;
use crate::reliability::Header;
use crate::route::Routes;
use crate::settings::Settings;

#[cfg(fuzzing)]
pub use crate::reliability::fuzz::fuzz_datagrams;

uct::export_plugin!(uct_plugin_ud_verbs, Ud);

/// The processor time that a message costs beyond its work request. With it, a reliable connection
/// is preferred for as long as that scales.
const RELIABILITY_OVERHEAD: f64 = 100e-9;

struct Ud;

impl Transport for Ud {
    const NAME: &'static str = "ud_verbs";
    const SETTINGS: &'static [Description] = &Settings::DESCRIPTIONS;

    type Domain = UdDomain;

    fn devices(settings: &dyn Source) -> Result<Vec<Device>> {
        uct_verbs::list(settings, &uct_verbs::UD, |port| {
            Settings::read(settings).and_then(|_| capabilities(port))
        })
    }

    fn open(name: &str, settings: &dyn Source) -> Result<UdDomain> {
        Ok(UdDomain { routes: Arc::new(Routes::new(Port::open(name, settings, &uct_verbs::UD)?)) })
    }
}

fn capabilities(port: &Port) -> Result<Capabilities> {
    let (mtu, link) = (port.mtu_bytes(), port.capabilities());
    let payload = mtu - Header::SIZE;
    if payload < Capabilities::MIN_PACKED {
        return Err(ucs::error!(Unsupported, "its MTU of {mtu} bytes is too small for datagrams"));
    }
    QueuePair::probe(port, queue::KIND)?;
    Ok(Capabilities {
        features: Features::MESSAGES | Features::PROBE,
        max_short: payload,
        max_packed: payload,
        overhead: link.overhead + RELIABILITY_OVERHEAD,
        bandwidth: link.bandwidth * payload as f64 / mtu as f64,
        registration: 0.0,
        ..link
    })
}

struct UdDomain {
    routes: Arc<Routes>,
}

impl MemoryDomain for UdDomain {
    type Interface = UdInterface;

    fn open_interface(&self, _wakeup: bool, settings: &dyn Source) -> Result<UdInterface> {
        UdInterface::new(&self.routes, &Settings::read(settings)?)
    }
}
