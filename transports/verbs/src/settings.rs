//! The `UCX_IB_*` settings, which apply to every RDMA transport.
#![forbid(unsafe_code)]

use ucs::Result;
use ucs::config::{Auto, Description, Setting, Source, Value, choices};

use crate::sys;

/// The settings that [`list`](crate::list) and [`Port::open`](crate::Port::open) read.
pub const SETTINGS: &[Description] = &[
    GID_INDEX.description(),
    PATH_MTU.description(),
    SERVICE_LEVEL.description(),
    TRAFFIC_CLASS.description(),
    HOP_LIMIT.description(),
    PARTITION.description(),
];

/// A transport's `own` settings, followed by [`SETTINGS`]. `COUNT` is the sum of their lengths.
pub const fn with_settings<const COUNT: usize>(own: &[Description]) -> [Description; COUNT] {
    let mut all = [SETTINGS[0]; COUNT];
    let (first, second) = all.split_at_mut(own.len());
    first.copy_from_slice(own);
    second.copy_from_slice(SETTINGS);
    all
}

const GID_INDEX: Setting<Auto<Byte>> = Setting::new(
    "IB_GID_INDEX",
    "auto",
    "The entry of the port's GID table to use. With 'auto', a RoCE v2 GID is chosen for each peer.",
);

const PATH_MTU: Setting<Mtu> = Setting::new(
    "IB_PATH_MTU",
    "default",
    "An upper limit on the packet size. A path never exceeds the active MTU of either port.",
);

const SERVICE_LEVEL: Setting<Auto<ServiceLevel>> =
    Setting::new("IB_SL", "auto", "The service level of outgoing packets. 'auto' is 0.");

const TRAFFIC_CLASS: Setting<Auto<Byte>> = Setting::new(
    "IB_TRAFFIC_CLASS",
    "auto",
    "The traffic class of routed packets: with RoCE v2, DSCP times 4, plus ECN. 'auto' is 0.",
);

const HOP_LIMIT: Setting<Byte> =
    Setting::new("IB_HOP_LIMIT", "255", "The number of routers that a packet may pass.");

const PARTITION: Setting<Auto<PartitionKey>> = Setting::new(
    "IB_PKEY",
    "auto",
    "The InfiniBand partition. With 'auto', the first of which the port is a full member.",
);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub gid_index: Option<u8>,
    /// The largest MTU to use, as an `IBV_MTU_*`.
    pub mtu: u32,
    pub service_level: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub partition: Option<u16>,
}

impl Settings {
    pub(crate) fn read(source: &dyn Source) -> Result<Self> {
        Ok(Self {
            gid_index: GID_INDEX.read(source)?.get().map(|index| index.0),
            mtu: match PATH_MTU.read(source)? {
                Mtu::Bytes512 => sys::IBV_MTU_512,
                Mtu::Bytes1024 => sys::IBV_MTU_1024,
                Mtu::Bytes2048 => sys::IBV_MTU_2048,
                Mtu::Bytes4096 | Mtu::Default => sys::IBV_MTU_4096,
            },
            service_level: SERVICE_LEVEL.read(source)?.get().map_or(0, |level| level.0),
            traffic_class: TRAFFIC_CLASS.read(source)?.get().map_or(0, |class| class.0),
            hop_limit: HOP_LIMIT.read(source)?.0,
            partition: PARTITION.read(source)?.get().map(|key| key.0),
        })
    }
}

choices! {
    enum Mtu {
        Default = "default",
        Bytes512 = "512",
        Bytes1024 = "1024",
        Bytes2048 = "2048",
        Bytes4096 = "4096",
    }
}

#[derive(Clone, Copy, Debug)]
struct Byte(u8);

impl Value for Byte {
    const SYNTAX: &'static str = "a whole number up to 255";

    fn parse(text: &str) -> Result<Self, String> {
        u32::parse(text)?.try_into().map(Self).map_err(|_| "it is too large".into())
    }
}

#[derive(Clone, Copy, Debug)]
struct ServiceLevel(u8);

impl Value for ServiceLevel {
    const SYNTAX: &'static str = "a whole number up to 15";

    fn parse(text: &str) -> Result<Self, String> {
        match Byte::parse(text)? {
            Byte(level @ 0..16) => Ok(Self(level)),
            _ => Err("it is too large".into()),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct PartitionKey(u16);

impl Value for PartitionKey {
    const SYNTAX: &'static str = "a hexadecimal key such as 0x8001";

    fn parse(text: &str) -> Result<Self, String> {
        let digits = text.strip_prefix("0x").ok_or_else(String::new)?;
        u16::from_str_radix(digits, 16).map(Self).map_err(|_| String::new())
    }
}
