//! Fake workers and devices, for the tests of selection.

use ucs::config::Config;
use uct::socket::DeviceAddress;
use uct::{Capabilities, Features, Reach};

use crate::address::{Identity, InterfaceInfo, Location};
use crate::settings::Settings;

pub(crate) fn worker(id: u64, host: u64, interfaces: Vec<InterfaceInfo>) -> Identity {
    Identity {
        worker: id,
        context: id,
        token: [0; 2],
        name: format!("worker{id}"),
        location: Location { host, network: 1, user: 1000, ..Location::default() },
        features: crate::Features::default().bits(),
        tcp_port: 4000,
        interfaces,
        ..Identity::default()
    }
}

pub(crate) fn interface(
    transport: &str,
    device: &str,
    capabilities: Capabilities,
) -> InterfaceInfo {
    let (transport, device) = (transport.to_owned(), device.to_owned());
    InterfaceInfo { transport, device, attributes: (&capabilities).into(), address: Vec::new() }
}

pub(crate) fn ring() -> Capabilities {
    Capabilities {
        features: Features::MESSAGES | Features::PUT | Features::GET | Features::ALLOCATE,
        reach: Reach::Host,
        max_short: 100,
        max_packed: 8192,
        max_transfer: usize::MAX,
        latency: 100e-9,
        overhead: 10e-9,
        bandwidth: 10e9,
        ..Capabilities::default()
    }
}

pub(crate) fn reader(bandwidth: f64) -> Capabilities {
    let features = Features::GET | Features::REGISTER;
    Capabilities { features, overhead: 1e-6, bandwidth, ..ring() }
}

pub(crate) fn stream(latency: f64, bandwidth: f64) -> Capabilities {
    Capabilities {
        features: Features::MESSAGES | Features::GATHER | Features::SOCKET,
        reach: Reach::Network,
        max_short: 8192,
        max_gathered: 1 << 20,
        latency,
        overhead: 3e-6,
        bandwidth,
        ..ring()
    }
}

/// A socket interface in a /24 subnet.
pub(crate) fn socket(device: &str, ip: &str, capabilities: Capabilities) -> InterfaceInfo {
    let address = DeviceAddress { ip: ip.parse().unwrap(), prefix: 24, scope: 1 };
    InterfaceInfo {
        address: DeviceAddress::pack(&[address]),
        ..interface("net", device, capabilities)
    }
}

pub(crate) fn settings(values: &[(&str, &str)]) -> Settings {
    let mut config = Config::default();
    for (name, value) in values {
        config.set(name, value);
    }
    Settings::read(&config).unwrap()
}
