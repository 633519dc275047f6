//! The settings that apply to every RDMA transport, and each transport's overrides of them.
#![forbid(unsafe_code)]

use rustix::process::{Resource, getrlimit};
use ucs::Result;
use ucs::config::{Auto, Description, Setting, Size, Source, Value, choices};

use crate::sys;

/// The value of a transport's own setting, which takes the place of the general one.
#[derive(Clone, Copy, Debug)]
struct Override<T>(Option<T>);

impl<T: Value> Value for Override<T> {
    const SYNTAX: &'static str = "'inherit', or a value of the UCX_IB_ setting";

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self((text != "inherit").then(|| T::parse(text)).transpose()?))
    }
}

macro_rules! inherited {
    ($($field:ident, $constant:ident: $type:ty = $name:literal, $default:literal, $doc:literal;)*) => {
        $(const $constant: Setting<$type> = Setting::new(concat!("IB_", $name), $default, $doc);)*

        /// One transport's settings that override `UCX_IB_*` ones.
        pub struct Overrides {
            $($field: Setting<Override<$type>>,)*
        }

        /// The overrides of `rc_verbs`.
        pub const RC: Overrides = Overrides { $($field: inherited!("RC", $name),)* };
        /// The overrides of `ud_verbs`.
        pub const UD: Overrides = Overrides { $($field: inherited!("UD", $name),)* };

        /// The number of settings that [`with_settings`] adds.
        pub const SETTINGS_COUNT: usize = 2 * [$($name),*].len() + SHARED.len();

        /// A transport's `own` settings, and then those that a [`Port`](crate::Port) reads. `COUNT` is
        /// the number of both.
        pub const fn with_settings<const COUNT: usize>(
            own: &[Description],
            overrides: &Overrides,
        ) -> [Description; COUNT] {
            let mut all = [SHARED[0]; COUNT];
            let (first, rest) = all.split_at_mut(own.len());
            let (inherited, shared) = rest.split_at_mut(SETTINGS_COUNT - SHARED.len());
            first.copy_from_slice(own);
            inherited.copy_from_slice(&[$(overrides.$field.description(),)* $($constant.description()),*]);
            shared.copy_from_slice(SHARED);
            all
        }
    };
    ($kind:literal, $name:literal) => {
        Setting::new(
            concat!($kind, "_VERBS_", $name),
            "inherit",
            concat!("UCX_IB_", $name, " for this transport alone."),
        )
        .or_named(&[concat!($kind, "_", $name)])
    };
}

inherited! {
    gid_index, GID_INDEX: Auto<Byte> = "GID_INDEX", "auto",
        "The entry of the port's GID table to use. With 'auto', a RoCE v2 GID is chosen for each peer.";
    mtu, PATH_MTU: Mtu = "PATH_MTU", "default",
        "An upper limit on the packet size. A path never exceeds the active MTU of either port.";
    service_level, SERVICE_LEVEL: Auto<ServiceLevel> = "SL", "auto",
        "The service level of outgoing packets. 'auto' is 0.";
    traffic_class, TRAFFIC_CLASS: Auto<Byte> = "TRAFFIC_CLASS", "auto",
        "The traffic class of routed packets: with RoCE v2, DSCP times 4, plus ECN. There 'auto' \
         is the port's global class or else 106, as in UCX, and elsewhere it is 0.";
    hop_limit, HOP_LIMIT: Byte = "HOP_LIMIT", "255", "The number of routers that a packet may pass.";
    partition, PARTITION: Auto<PartitionKey> = "PKEY", "auto",
        "The InfiniBand partition. With 'auto', the first of which the port is a full member.";
}

const SHARED: &[Description] =
    &[CACHES.description(), MAX_CACHED.description(), RELAXED_ORDERING.description()];

const CACHES: Setting<Wish> = Setting::new(
    "RCACHE_ENABLE",
    "try",
    "Keep the registrations of the program's buffers with an RDMA adapter, where the kernel can \
     tell us of their unmapping.",
);

const MAX_CACHED: Setting<Size> = Setting::new(
    "RCACHE_MAX_SIZE",
    "inf",
    "The most bytes in kept registrations. They are never more than a quarter of ulimit -l, or of \
     the host's memory.",
);

const RELAXED_ORDERING: Setting<Wish> = Setting::new(
    "IB_PCI_RELAXED_ORDERING",
    "try",
    "Let the adapter reorder its accesses to a large operation's own buffer. It never does in a region.",
);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub gid_index: Option<u8>,
    /// The largest MTU to use, as an `IBV_MTU_*`.
    pub mtu: u32,
    pub service_level: u8,
    pub traffic_class: Option<u8>,
    pub hop_limit: u8,
    pub partition: Option<u16>,
    /// The most bytes in the cache of registrations, or zero for no cache.
    pub max_cached: usize,
    pub is_relaxed: bool,
}

impl Settings {
    pub(crate) fn read(source: &dyn Source, own: &Overrides) -> Result<Self> {
        fn read<T: Value>(
            source: &dyn Source,
            own: &Setting<Override<T>>,
            general: &Setting<T>,
        ) -> Result<T> {
            own.read(source)?.0.map_or_else(|| general.read(source), Ok)
        }
        let system = rustix::system::sysinfo();
        let memory = (system.totalram as usize).saturating_mul(system.mem_unit as usize);
        let lockable =
            getrlimit(Resource::Memlock).current.map_or(memory, |it| memory.min(it as usize));
        Ok(Self {
            gid_index: read(source, &own.gid_index, &GID_INDEX)?.get().map(|index| index.0),
            mtu: match read(source, &own.mtu, &PATH_MTU)? {
                Mtu::Bytes512 => sys::IBV_MTU_512,
                Mtu::Bytes1024 => sys::IBV_MTU_1024,
                Mtu::Bytes2048 => sys::IBV_MTU_2048,
                Mtu::Bytes4096 | Mtu::Default => sys::IBV_MTU_4096,
            },
            service_level: read(source, &own.service_level, &SERVICE_LEVEL)?
                .get()
                .map_or(0, |it| it.0),
            traffic_class: read(source, &own.traffic_class, &TRAFFIC_CLASS)?.get().map(|it| it.0),
            hop_limit: read(source, &own.hop_limit, &HOP_LIMIT)?.0,
            partition: read(source, &own.partition, &PARTITION)?.get().map(|key| key.0),
            max_cached: match CACHES.read(source)? {
                Wish::No => 0,
                Wish::Try => MAX_CACHED.read(source)?.0.min(lockable / 4),
            },
            is_relaxed: matches!(RELAXED_ORDERING.read(source)?, Wish::Try),
        })
    }
}

choices! {
    enum Wish {
        Try = "try" | "auto" | "y" | "yes" | "on" | "1",
        No = "n" | "no" | "off" | "0"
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
