//! What each of the host's network interfaces can be expected to do.
#![forbid(unsafe_code)]

use uct::socket::NetworkDevice;
use uct::{Capabilities, Device, Features};

use crate::frame;

/// Bytes per second of one stream when the processor is the limit.
const STREAM_BANDWIDTH: f64 = 4e9;

/// The speed that is assumed of a device which does not report one.
const DEFAULT_MEGABITS: f64 = 1000.0;

pub(crate) fn describe(device: &NetworkDevice) -> Device {
    let capabilities = match device.is_up {
        true => Ok(capabilities(device)),
        false => Err(ucs::error!(NoDevice, "its link is down")),
    };
    Device { name: device.name.clone(), capabilities }
}

fn capabilities(device: &NetworkDevice) -> Capabilities {
    let is_loopback = device.addresses.iter().any(|address| address.ip.is_loopback());
    let (latency, bandwidth) = match is_loopback {
        true => (2e-6, STREAM_BANDWIDTH),
        false => (10e-6, (megabits(device) * 1e6 / 8.0).min(STREAM_BANDWIDTH)),
    };
    Capabilities {
        features: Features::MESSAGES | Features::GATHER | Features::SOCKET | Features::ENCRYPT,
        priority: u32::from(!device.is_internal),
        max_short: frame::MAX_COPIED,
        max_packed: frame::MAX_COPIED,
        max_gathered: frame::MAX_PAYLOAD,
        latency,
        overhead: 3e-6,
        bandwidth,
        ..Capabilities::default()
    }
}

fn megabits(device: &NetworkDevice) -> f64 {
    let speed = std::fs::read_to_string(format!("/sys/class/net/{}/speed", device.name)).ok();
    let speed = speed.and_then(|text| text.trim().parse::<u32>().ok()).filter(|&speed| speed > 0);
    speed.map_or(DEFAULT_MEGABITS, f64::from)
}
