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
