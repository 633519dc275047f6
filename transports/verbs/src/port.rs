//! A port of a device: what the transports list, open and connect through.
#![forbid(unsafe_code)]

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use ucs::Result;
use ucs::config::{Setting, Source};
use uct::filter::Devices;
use uct::{Capabilities, Reach};

use crate::address::{Gid, Path, PortAddress};
use crate::device::{Device, DeviceList, ProtectionDomain};
use crate::events::{AsyncEvents, Subscription};
use crate::settings::{Overrides, Settings};
use crate::unmaps::Monitor;
use crate::{routing, sys};

/// The bit of a partition key that marks full membership.
const FULL_MEMBER: u16 = 0x8000;

/// UCX's traffic class for RoCE v2, which many fabrics keep lossless: DSCP 26, with ECN.
const ROCE_TRAFFIC_CLASS: u8 = 106;

/// The host declares this setting. Opening a device that it leaves out would take time and memory.
const ALLOWED: Setting<Devices> = Setting::new("NET_DEVICES", "all", "");

/// Every port on this host, named like `mlx5_0:1`, with what `describe` makes of it or the reason
/// why it is unusable. Fails, with the reason, if there is no library or no device.
pub fn list(
    source: &dyn Source,
    overrides: &Overrides,
    describe: impl Fn(&Port) -> Result<Capabilities>,
) -> Result<Vec<uct::Device>> {
    let (devices, mut ports) = (DeviceList::new()?, Vec::new());
    for name in devices.names() {
        // As in UCX, a bad value does no harm on a host without an adapter.
        let (settings, allowed) = (Settings::read(source, overrides)?, ALLOWED.read(source)?);
        let left_out = || ucs::error!(NoDevice, "UCX_NET_DEVICES={allowed} leaves it out");
        let count =
            fs::read_dir(format!("/sys/class/infiniband/{name}/ports")).map_or(1, Iterator::count);
        let names: Vec<_> = (1..=count).map(|port| format!("{name}:{port}")).collect();
        if !names.iter().any(|name| allowed.allows(name)) {
            ports.extend(
                names.into_iter().map(|name| uct::Device { name, capabilities: Err(left_out()) }),
            );
            continue;
        }
        match devices.open(&name).and_then(ProtectionDomain::new) {
            Err(error) => ports.push(uct::Device { name, capabilities: Err(error) }),
            Ok(domain) => {
                ports.extend((1..=domain.device.attributes().phys_port_cnt).map(|port| {
                    let name = format!("{name}:{port}");
                    let capabilities = match allowed.allows(&name) {
                        true => {
                            Port::new(domain.clone(), port, settings).and_then(|it| describe(&it))
                        }
                        false => Err(left_out()),
                    };
                    uct::Device { name, capabilities }
                }))
            }
        }
    }
    Ok(ports)
}

/// An active port, with a protection domain.
pub struct Port {
    events: AsyncEvents,
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) number: u8,
    pub(crate) partition_index: u16,
    name: String,
    attributes: sys::ibv_port_attr,
    address: PortAddress,
    pub(crate) settings: Settings,
}

impl Port {
    /// Opens a port that [`list`] named.
    pub fn open(name: &str, source: &dyn Source, overrides: &Overrides) -> Result<Arc<Self>> {
        let settings = Settings::read(source, overrides)?;
        let parts = name.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
        let (device, number) = parts
            .ok_or_else(|| ucs::error!(NoDevice, "{name:?} is not a port's name, like mlx5_0:1"))?;
        let domain = ProtectionDomain::new(DeviceList::new()?.open(device)?)?;
        let port = Self::new(domain, number, settings).map_err(|error| error.context(name))?;
        ucs::log_info!("{name} has an MTU of {} and the GIDs {}", port.mtu_bytes(), port.address);
        Ok(Arc::new(port))
    }

    fn new(domain: Arc<ProtectionDomain>, number: u8, mut settings: Settings) -> Result<Self> {
        let device = &*domain.device;
        let attributes = device.query_port(number)?;
        match attributes.state {
            sys::IBV_PORT_ACTIVE => {}
            sys::IBV_PORT_INIT | sys::IBV_PORT_ARMED => {
                return Err(ucs::error!(
                    NoDevice,
                    "it is not active; is a subnet manager running?"
                ));
            }
            _ => return Err(ucs::error!(NoDevice, "its link is down")),
        }
        let is_ethernet = attributes.link_layer == sys::IBV_LINK_LAYER_ETHERNET;
        let gids = gids(device, number, &attributes, settings.gid_index)?;
        let (partition_index, partition) = match is_ethernet {
            true => (0, !FULL_MEMBER),
            false => partition(device, number, &attributes, settings.partition)?,
        };
        if u32::from(gids[0].version) == sys::IBV_GID_TYPE_ROCE_V2 {
            settings.traffic_class.get_or_insert_with(|| roce_traffic_class(device.name(), number));
        }
        let address = PortAddress {
            lid: attributes.lid,
            mtu: attributes.active_mtu.min(settings.mtu) as u8,
            partition,
            is_global: is_ethernet || attributes.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
            gids,
        };
        let (name, events) = (format!("{}:{number}", device.name()), AsyncEvents::default());
        Ok(Self { events, domain, number, partition_index, name, attributes, address, settings })
    }

    /// Returns the port's name, such as `mlx5_0:1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the adapter that the port belongs to.
    pub fn device(&self) -> &Device {
        &self.domain.device
    }

    /// Returns the port's state when it was opened.
    pub fn attributes(&self) -> &sys::ibv_port_attr {
        &self.attributes
    }

    /// Returns what peers must know to reach the port.
    pub fn address(&self) -> &PortAddress {
        &self.address
    }

    /// The largest payload of one packet, under `UCX_IB_PATH_MTU`.
    pub fn mtu_bytes(&self) -> usize {
        128 << self.address.mtu
    }

    /// Returns the path to the port at `peer`, or why there is none.
    pub fn path_to(&self, peer: &PortAddress) -> Result<Path> {
        let (ours, theirs) = self.address.pair_with(peer)?;
        self.check_route(ours, theirs)?;
        let mut attributes = sys::ibv_ah_attr {
            dlid: peer.lid,
            sl: self.settings.service_level,
            port_num: self.number,
            ..Default::default()
        };
        if self.address.is_global || peer.is_global {
            attributes.is_global = 1;
            attributes.grh = sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: theirs.bits.octets() },
                flow_label: 0,
                sgid_index: ours.index,
                hop_limit: self.settings.hop_limit,
                traffic_class: self.settings.traffic_class.unwrap_or(0),
            };
        }
        ucs::log_debug!("{}: the path leads from {ours} to {theirs}", self.name);
        Ok(Path { attributes, mtu: self.address.mtu.min(peer.mtu).into() })
    }

    /// Fails if packets from `ours` would be lost on their way to `theirs`.
    fn check_route(&self, ours: Gid, theirs: Gid) -> Result<()> {
        // The event of a port's return may be yet to come.
        if self.events.is_lost() && self.identity().outage(self.device()).is_some() {
            return Err(ucs::error!(Unreachable, "the port is down"));
        }
        let entry =
            self.device().query_gid(self.number, ours.index).filter(|it| Gid::from(*it) == ours);
        let entry = entry.ok_or_else(|| ucs::error!(Unreachable, "our GID ({ours}) has gone"))?;
        let is_cut_off = match entry.gid_type {
            sys::IBV_GID_TYPE_IB => ours.subnet() != theirs.subnet(),
            sys::IBV_GID_TYPE_ROCE_V2 => {
                routing::has_no_route(entry.ndev_ifindex, theirs.bits.to_canonical())
            }
            _ => false,
        };
        if is_cut_off {
            return Err(ucs::error!(
                Unreachable,
                "no route leads from {ours} to the peer's {theirs}"
            ));
        }
        Ok(())
    }

    /// Starts to collect the events of the port, its device and their queue pairs. The port counts as
    /// lost only once it has been unusable for `patience`.
    pub fn subscribe(&self, patience: Duration) -> Result<Subscription> {
        self.events.subscribe(&self.domain.device, self.identity(), patience)
    }

    fn identity(&self) -> Identity {
        let PortAddress { lid, partition, ref gids, .. } = self.address;
        let partition = (self.attributes.link_layer != sys::IBV_LINK_LAYER_ETHERNET)
            .then_some((self.partition_index, partition));
        Identity { number: self.number, lid, gid: gids[0], partition }
    }

    /// The reach and the costs of the link, for a transport to complete. The figures are those that
    /// are usual for an adapter of this speed, and are not measured.
    pub fn capabilities(&self) -> Capabilities {
        let lanes = match self.attributes.active_width {
            2 => 4.0,
            4 => 8.0,
            8 => 12.0,
            16 => 2.0,
            _ => 1.0,
        };
        // These are the data rates of one link lane, net of its line encoding.
        let (gigabits, latency) = match self.attributes.active_speed {
            1 => (2.0, 5e-6),
            2 => (4.0, 2.5e-6),
            4 | 8 if self.address.lid == 0 => (10.0, 1.3e-6),
            4 => (8.0, 1.3e-6),
            8 => (10.0, 0.7e-6),
            16 => (13.6, 0.7e-6),
            32 => (25.0, 0.6e-6),
            64 => (50.0, 0.6e-6),
            _ => (100.0, 0.6e-6),
        };
        Capabilities {
            reach: Reach::Network,
            latency,
            overhead: 75e-9,
            bandwidth: lanes * gigabits * 1e9 / 8.0,
            // With the cache, most buffers cost only a lookup.
            registration: if self.settings.max_cached > 0 && Monitor::probe().is_ok() {
                1e-6
            } else {
                16e-6
            },
            ..Capabilities::default()
        }
    }
}

/// What the peers know of a port, and what must therefore stay the same.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub number: u8,
    lid: u16,
    /// The GID that most peers use.
    gid: Gid,
    /// On InfiniBand, the index and the key of the partition.
    partition: Option<(u16, u16)>,
}

impl Identity {
    /// Why the port's connections carry nothing now, if that is so.
    pub(crate) fn outage(&self, device: &Device) -> Option<&'static str> {
        let &Self { number, lid, gid, partition } = self;
        let Some(now) =
            device.query_port(number).ok().filter(|it| it.state == sys::IBV_PORT_ACTIVE)
        else {
            return Some("the link went down");
        };
        let has_left = |(index, key)| {
            device.query_pkey(number, index).map(|it| it & !FULL_MEMBER) != Some(key)
        };
        let changes = [
            (now.lid != lid, "the port was given another LID"),
            (
                device.query_gid(number, gid.index).map(Gid::from) != Some(gid),
                "the port has lost its GID",
            ),
            (partition.is_some_and(has_left), "the port has left its partition"),
        ];
        changes.into_iter().find_map(|(has_changed, what)| has_changed.then_some(what))
    }
}

fn roce_traffic_class(device: &str, port: u8) -> u8 {
    let text =
        fs::read_to_string(format!("/sys/class/infiniband/{device}/tc/{port}/traffic_class"));
    let global =
        |text: String| text.strip_prefix("Global tclass=")?.split_whitespace().next()?.parse().ok();
    text.ok().and_then(global).unwrap_or(ROCE_TRAFFIC_CLASS)
}

fn gids(
    device: &Device,
    port: u8,
    attributes: &sys::ibv_port_attr,
    chosen: Option<u8>,
) -> Result<Vec<Gid>> {
    let indices = match chosen {
        Some(index) => index..=index,
        // A path names its GID in one byte.
        None if attributes.link_layer == sys::IBV_LINK_LAYER_ETHERNET => {
            0..=(attributes.gid_tbl_len - 1).clamp(0, 255) as u8
        }
        None => 0..=0,
    };
    let gids = Gid::candidates(indices.filter_map(|index| device.query_gid(port, index)));
    match chosen {
        _ if !gids.is_empty() => Ok(gids),
        Some(index) => Err(ucs::error!(NoDevice, "it has no GID at UCX_IB_GID_INDEX={index}")),
        None => Err(ucs::error!(NoDevice, "it has no GID; give its interface an IP address")),
    }
}

fn partition(
    device: &Device,
    port: u8,
    attributes: &sys::ibv_port_attr,
    chosen: Option<u16>,
) -> Result<(u16, u16)> {
    let found = (0..attributes.pkey_tbl_len).find_map(|index| {
        let key = device.query_pkey(port, index)?;
        let number = key & !FULL_MEMBER;
        let suits = chosen.map_or(key != number, |chosen| chosen & !FULL_MEMBER == number);
        (suits && number != 0).then_some((index, number))
    });
    found.ok_or_else(|| match chosen {
        Some(key) => ucs::error!(NoDevice, "it is not in the partition UCX_IB_PKEY={key:#x}"),
        None => ucs::error!(NoDevice, "it is a full member of no partition; see UCX_IB_PKEY"),
    })
}
