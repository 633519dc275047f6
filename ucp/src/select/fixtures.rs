//! Made-up workers and devices, for the tests of selection.

use ucs::config::Config;
use uct::socket::DeviceAddress;
use uct::{Capabilities, Features, Reach};

use crate::address::{Identity, Place, Port};
use crate::settings::Settings;

pub(crate) fn worker(id: u64, host: u64, ports: Vec<Port>) -> Identity {
    Identity {
        worker: id,
        context: id,
        token: [0; 2],
        name: format!("worker{id}"),
        place: Place { host, network: 1, user: 1000, ..Place::default() },
        features: crate::Features::default().bits(),
        tcp_port: 4000,
        ports,
        ..Identity::default()
    }
}

pub(crate) fn port(transport: &str, device: &str, capabilities: Capabilities) -> Port {
    let (transport, device) = (transport.to_owned(), device.to_owned());
    Port { transport, device, profile: (&capabilities).into(), address: Vec::new() }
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

/// A socket port in a /24 subnet.
pub(crate) fn socket(device: &str, ip: &str, capabilities: Capabilities) -> Port {
    let address = DeviceAddress { ip: ip.parse().unwrap(), prefix: 24, scope: 1 };
    Port { address: DeviceAddress::pack(&[address]), ..port("net", device, capabilities) }
}

pub(crate) fn settings(values: &[(&str, &str)]) -> Settings {
    let mut config = Config::default();
    for (name, value) in values {
        config.set(name, value);
    }
    Settings::read(&config).unwrap()
}
