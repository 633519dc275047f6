//! The interface address of a transport with [`Features::SOCKET`](crate::Features::SOCKET).
//!
//! Such a transport neither listens nor dials. Its address lists the IP addresses of its device.
//! The host listens on them, dials the peer's, checks who answers, and hands each side the
//! connected, non-blocking socket as the last descriptor of the parcel that it gives to `accept`
//! or `complete`.
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use if_addrs::IfAddr;
use ucs::config::{Description, Setting, Source};
use ucs::{OsContext, Result};

/// How soon a silent host or path is reported. The host has the kernel probe each idle socket, and
/// the transport decides when its silence has lasted too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// A fifth of the setting, in the kernel's whole seconds.
    pub step: Duration,
}

impl Keepalive {
    /// The number of silent steps after which a connection fails. The setting spans one more, since
    /// the kernel's timers run up to an eighth late, and what has arrived is delivered first.
    pub const STEPS: u32 = 4;

    const SETTING: Setting<Duration> = Setting::new(
        "KEEPALIVE_INTERVAL",
        "20s",
        "The time within which a silent host or a cut link fails its endpoints: 5s or more, or inf. \
         A peer that is stopped or busy is not silent: its kernel answers.",
    );

    /// `UCX_KEEPALIVE_INTERVAL`, for a transport's list of settings.
    pub const DESCRIPTION: Description = Self::SETTING.description();

    /// Reads the setting, and returns `None` if that turns keepalive off.
    pub fn read(settings: &dyn Source) -> Result<Option<Self>> {
        let time = Self::SETTING.read(settings)?;
        let seconds = (time.as_secs() / u64::from(Self::STEPS + 1)).clamp(1, 30_000);
        let is_on = !time.is_zero() && time != Duration::MAX;
        Ok(is_on.then_some(Self { step: Duration::from_secs(seconds) }))
    }

    /// Returns the keepalive time-out: the silence after which a connection fails.
    #[doc(alias = "timeout")]
    pub fn patience(self) -> Duration {
        Self::STEPS * self.step
    }
}

/// One IP address of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceAddress {
    /// The address.
    pub ip: IpAddr,
    /// How many of its leading bits name the subnet.
    pub prefix: u8,
    /// The device's index on its host, which a link-local address needs.
    pub scope: u32,
}

/// The most IP addresses of one device. A worker's address lists them all, and must stay small.
const MAX_ADDRESSES: usize = 4;

const PACKED_SIZE: usize = 21;

impl DeviceAddress {
    /// Makes an interface address.
    pub fn pack(addresses: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(addresses.len() * PACKED_SIZE);
        for address in addresses {
            bytes.extend(widen(address.ip).octets());
            bytes.push(address.prefix);
            bytes.extend(address.scope.to_le_bytes());
        }
        bytes
    }

    /// Reads an interface address.
    pub fn unpack(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks::<PACKED_SIZE>().0.iter().map(|&[ip @ .., prefix, a, b, c, d]| Self {
            ip: Ipv6Addr::from(ip).to_canonical(),
            prefix,
            scope: u32::from_le_bytes([a, b, c, d]),
        })
    }

    /// Whether this is an IPv6 link-local address, which is usable only together with a device.
    pub fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// Whether `other` is in this address's subnet.
    pub fn shares_subnet(&self, other: IpAddr) -> bool {
        let prefix = u32::from(self.prefix) + if self.ip.is_ipv4() { 96 } else { 0 };
        self.ip.is_ipv4() == other.is_ipv4()
            && (widen(self.ip).to_bits() ^ widen(other).to_bits()).leading_zeros() >= prefix
    }
}

/// One of the host's IP interfaces.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NetworkDevice {
    /// The interface's name, such as `eth0`.
    pub name: String,
    /// The first few addresses: IPv4 first, link-local ones last.
    pub addresses: Vec<DeviceAddress>,
    /// Whether the link is up.
    pub is_up: bool,
    /// Whether the interface probably leads only to this host's containers: it is a bridge or has
    /// only link-local addresses, and does not have the default route.
    pub is_internal: bool,
}

/// The interfaces that have an IP address, with the likeliest ways to other hosts first.
pub fn network_devices() -> Result<Vec<NetworkDevice>> {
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
                is_internal: false,
                name: interface.name,
                addresses: vec![address],
            }),
        }
    }
    let routes = std::fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let rank = |mut device: NetworkDevice| {
        device.addresses.sort_by_key(|address| (address.is_link_local(), address.ip.is_ipv6()));
        device.addresses.truncate(MAX_ADDRESSES);
        let (first, (is_bridge, is_virtual)) = (device.addresses[0], kind_of(&device.name));
        let is_default = routes.contains(&format!("\n{}\t00000000\t", device.name));
        device.is_internal = !is_default && (is_bridge || first.is_link_local());
        ((!first.ip.is_loopback(), device.is_internal, is_virtual && !is_default), device)
    };
    let mut ranked: Vec<_> = devices.into_iter().map(rank).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(_, device)| device).collect())
}

/// Whether the interface is a bridge, and whether it is on no bus. This asks the driver, since `/sys`
/// may show another network namespace.
fn kind_of(name: &str) -> (bool, bool) {
    /// The kernel's `ethtool_drvinfo`, whose names are the driver, two versions and the bus.
    #[repr(C)]
    struct DriverInfo {
        command: u32,
        names: [[u8; 32]; 4],
        _rest: [u8; 64],
    }
    const ETHTOOL_GDRVINFO: u32 = 3;

    let mut info = DriverInfo { command: ETHTOOL_GDRVINFO, names: [[0; 32]; 4], _rest: [0; 64] };
    if let Ok(socket) = UnixDatagram::unbound() {
        // SAFETY: Zeros are a valid `ifreq`, and the call writes one `ethtool_drvinfo`.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            let name = request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1));
            name.for_each(|(to, byte)| *to = byte as _);
            request.ifr_ifru.ifru_data = (&raw mut info).cast();
            libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request);
        }
    }
    let [driver, .., bus] = info.names;
    (driver.starts_with(b"bridge\0"), bus[0] == 0 || bus.starts_with(b"N/A"))
}

fn widen(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_back_and_know_their_subnet() {
        let v4 = DeviceAddress { ip: "10.1.2.3".parse().unwrap(), prefix: 23, scope: 2 };
        let v6 = DeviceAddress { ip: "fe80::1".parse().unwrap(), prefix: 64, scope: 700 };
        let packed = DeviceAddress::pack(&[v4, v6]);
        assert_eq!(DeviceAddress::unpack(&packed).collect::<Vec<_>>(), [v4, v6]);

        assert!(v4.shares_subnet("10.1.3.255".parse().unwrap()));
        assert!(!v4.shares_subnet("10.1.4.0".parse().unwrap()));
        assert!(v6.shares_subnet("fe80::9".parse().unwrap()));
        assert!(!v6.shares_subnet("fe80:0:0:1::1".parse().unwrap()));
    }
}
