//! The host's network interfaces, and what each can be expected to do.
#![forbid(unsafe_code)]

use std::path::PathBuf;

use if_addrs::IfAddr;
use ucs::OsContext;
use uct::socket::DeviceAddress;
use uct::{Capabilities, Device, Features, Result};

use crate::frame;

/// A worker's address lists these, and must stay small.
const MAX_ADDRESSES: usize = 4;

/// Bytes per second of one stream when the processor is the limit.
const STREAM_BANDWIDTH: f64 = 4e9;

/// Assumed of a device that does not tell its speed.
const DEFAULT_MEGABITS: f64 = 1000.0;

pub(crate) struct NetworkDevice {
    pub name: String,
    pub addresses: Vec<DeviceAddress>,
    is_up: bool,
}

/// The interfaces that have an IP address.
pub(crate) fn list() -> Result<Vec<NetworkDevice>> {
    let mut devices: Vec<NetworkDevice> = Vec::new();
    for interface in if_addrs::get_if_addrs().or_cannot("list the network interfaces")? {
        let prefix = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let address =
            DeviceAddress { ip: interface.ip(), prefix, scope: interface.index.unwrap_or(0) };
        match devices.iter_mut().find(|device| device.name == interface.name) {
            Some(device) => device.addresses.push(address),
            None => devices.push(NetworkDevice {
                is_up: interface.is_oper_up(),
                name: interface.name,
                addresses: vec![address],
            }),
        }
    }
    for device in &mut devices {
        device.addresses.sort_by_key(|address| (address.is_link_local(), address.ip.is_ipv6()));
        device.addresses.truncate(MAX_ADDRESSES);
    }
    Ok(devices)
}

impl NetworkDevice {
    pub(crate) fn describe(&self) -> Device {
        let capabilities = match self.is_up {
            true => Ok(self.capabilities()),
            false => Err(ucs::error!(NoDevice, "its link is down")),
        };
        Device { name: self.name.clone(), capabilities }
    }

    fn capabilities(&self) -> Capabilities {
        let is_loopback = self.addresses.iter().any(|address| address.ip.is_loopback());
        let (latency, bandwidth) = match is_loopback {
            true => (2e-6, STREAM_BANDWIDTH),
            false => (10e-6, (self.megabits() * 1e6 / 8.0).min(STREAM_BANDWIDTH)),
        };
        Capabilities {
            features: Features::MESSAGES | Features::GATHER | Features::SOCKET,
            // A bridge usually leads to this host's containers and nowhere else.
            priority: u32::from(!self.attribute("bridge").exists()),
            max_short: frame::MAX_COPIED,
            max_packed: frame::MAX_COPIED,
            max_gathered: frame::MAX_PAYLOAD,
            latency,
            overhead: 3e-6,
            bandwidth,
            ..Capabilities::default()
        }
    }

    fn megabits(&self) -> f64 {
        let speed = std::fs::read_to_string(self.attribute("speed")).ok();
        let speed =
            speed.and_then(|text| text.trim().parse::<u32>().ok()).filter(|&speed| speed > 0);
        speed.map_or(DEFAULT_MEGABITS, f64::from)
    }

    fn attribute(&self, name: &str) -> PathBuf {
        ["/sys/class/net", &self.name, name].iter().collect()
    }
}
