//! Lanes with their protocol tables, shared by all endpoints whose lanes are alike.

use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use uct::{Features, Reach};

use super::protocols::Model;
use super::sends::{Costs, SendTables};
use super::{DatatypeClass, LanePlan, MemoryKind, Protocol, Role, SendKey, SendMode};
use crate::address::{Identity, InterfaceAttributes};
use crate::report::{self, Path};
use crate::settings::{Scheme, Settings};

#[derive(Default)]
pub(crate) struct EndpointConfigs(Mutex<Vec<Weak<EndpointConfig>>>);

impl EndpointConfigs {
    /// Finds or makes the configuration for `plan`, and says whether it is new.
    pub(crate) fn get(
        &self,
        plan: &LanePlan,
        local: &Identity,
        remote: &Identity,
        settings: &Settings,
    ) -> (Arc<EndpointConfig>, bool) {
        let lanes = plan.lanes.iter().map(|pair| {
            let interface = &local.interfaces[pair.local];
            LaneConfig {
                interface: pair.local,
                transport: interface.transport.clone(),
                device: interface.device.clone(),
                attributes: interface
                    .attributes
                    .intersect(&remote.interfaces[pair.remote].attributes),
            }
        });
        let (lanes, roles) = (lanes.collect::<Vec<_>>(), plan.roles);
        let rails: Vec<_> = plan.rails().take(settings.max_rails.max(1)).collect();
        let is_same_host = local.location.host == remote.location.host;

        let mut known = self.0.lock();
        known.retain(|config| config.strong_count() > 0);
        let same = known.iter().filter_map(Weak::upgrade).find(|old| {
            (&old.lanes, old.roles, &old.rails, old.is_same_host)
                == (&lanes, roles, &rails, is_same_host)
        });
        if let Some(config) = same {
            return (config, false);
        }
        let config = Arc::new(EndpointConfig::new(lanes, roles, rails, is_same_host, settings));
        known.push(Arc::downgrade(&config));
        (config, true)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct LaneConfig {
    /// The index of the context's resource, and of the worker's interface.
    pub interface: usize,
    pub attributes: InterfaceAttributes,
    transport: String,
    device: String,
}

#[derive(Debug)]
pub(crate) struct EndpointConfig {
    pub lanes: Vec<LaneConfig>,
    roles: [Option<usize>; Role::ALL.len()],
    /// The lanes on which the data of a rendezvous is sent, the best first.
    pub rails: Vec<usize>,
    pub is_same_host: bool,
    /// Whether the peer is on this host, and we may map its GPU memory.
    pub has_cuda_ipc: bool,
    /// Whether the bulk get lane is an adapter, which may be able to reach GPU memory.
    pub has_gpu_direct: bool,
    pub sends: SendTables,
    /// For each lane, the size from which data with a known destination is sent in place.
    pub zero_copy_from: Vec<usize>,
    /// Short messages below this size are never batched. This is zero on a network lane, where a
    /// burst shares one system call.
    pub unbatched_below: usize,
    pub short_below: usize,
    /// Contiguous messages below this size are one copied frame.
    pub copied_below: usize,
    /// From this size, messages in memory that the library allocated are mapped by the receiver.
    pub mapped_from: usize,
    /// Whether a rendezvous that the table has as a get is sent in frames if those prove faster.
    pub tunes_rendezvous: bool,
}

impl EndpointConfig {
    fn new(
        lanes: Vec<LaneConfig>,
        roles: [Option<usize>; Role::ALL.len()],
        rails: Vec<usize>,
        is_same_host: bool,
        settings: &Settings,
    ) -> Self {
        use Protocol::{Copied, Fragmented, Short};
        let attributes = |role: Role| roles[role as usize].map(|lane| &lanes[lane].attributes);
        let model = |is_contiguous| Model { settings, is_same_host, is_contiguous };
        let mut bulk = lanes[rails[0]].attributes;
        bulk.bandwidth = rails.iter().map(|&rail| lanes[rail].attributes.bandwidth).sum();
        let messages = |is_contiguous| {
            model(is_contiguous).messages(&lanes[0].attributes, &bulk, attributes(Role::BulkRma))
        };
        let (contiguous, packed) = (messages(true), messages(false));
        let short_below = contiguous.end_of(&[Short]);
        let transfers = lanes.iter().map(|lane| model(true).transfers(&lane.attributes));
        let zero_copy_from: Vec<_> =
            transfers.map(|table| table.end_of(&[Short, Copied, Fragmented])).collect();
        let mapped_from = model(true).mapped_from(&lanes[0].attributes);
        let has_gpu_direct =
            attributes(Role::BulkRma).is_some_and(|get| get.has(Features::NEEDS_LOCAL_KEY));
        let has_cuda_ipc = is_same_host && settings.check_cuda_ipc().is_ok();
        Self {
            has_cuda_ipc,
            has_gpu_direct,
            sends: SendTables::new(&Costs {
                in_place: &contiguous,
                copied: &packed,
                zero_copy_from: zero_copy_from[0],
                buffered_below: model(true).buffered_below(),
                mapped_from,
                has_threshold: model(true).rendezvous_threshold().is_some(),
                cuda_ipc_from: model(true).cuda_ipc_from(has_cuda_ipc),
                has_gpu_direct,
            }),
            zero_copy_from,
            unbatched_below: if lanes[0].attributes.reaches(Reach::Network) {
                0
            } else {
                short_below
            },
            short_below,
            copied_below: contiguous.end_of(&[Short, Copied]),
            mapped_from,
            tunes_rendezvous: settings.rendezvous_scheme == Scheme::Auto
                && attributes(Role::BulkRma).is_some_and(|get| get.has(Features::SHARED_COPY)),
            lanes,
            roles,
            rails,
            is_same_host,
        }
    }

    pub(crate) fn lane(&self, role: Role) -> Option<usize> {
        self.roles[role as usize]
    }

    /// The rails whose adapters can put and get, if the bulk get lane is one of them.
    pub(crate) fn one_sided_rails(&self) -> impl Iterator<Item = usize> {
        let has_reader = self.lane(Role::BulkRma).is_some_and(|lane| self.rails.contains(&lane));
        let features = Features::PUT | Features::GET | Features::PROBE;
        self.rails
            .iter()
            .copied()
            .filter(move |&lane| has_reader && self.lanes[lane].attributes.has(features))
    }
}

impl EndpointConfig {
    pub(crate) fn describe_lane(
        &self,
        index: usize,
        peer_device: &str,
        encrypts: bool,
    ) -> report::Lane {
        let LaneConfig { transport, device, attributes, .. } = &self.lanes[index];
        let has_role = |&role: &Role| match role {
            Role::BulkMessages => self.rails.contains(&index),
            _ => self.lane(role) == Some(index),
        };
        report::Lane {
            transport: transport.clone(),
            device: device.clone(),
            peer_device: peer_device.to_owned(),
            roles: Role::ALL.into_iter().filter(has_role).collect(),
            is_encrypted: encrypts && attributes.has(Features::SOCKET),
        }
    }

    pub(crate) fn message_paths(&self) -> Vec<(RangeInclusive<usize>, Path)> {
        self.paths(MemoryKind::Host, SendMode::Auto)
    }

    pub(crate) fn gpu_paths(&self) -> Vec<(RangeInclusive<usize>, Path)> {
        self.paths(MemoryKind::Gpu, SendMode::Auto)
    }

    pub(crate) fn active_paths(&self) -> Vec<(RangeInclusive<usize>, Path)> {
        self.paths(MemoryKind::Host, SendMode::Active)
    }

    fn paths(&self, memory: MemoryKind, mode: SendMode) -> Vec<(RangeInclusive<usize>, Path)> {
        let key = SendKey { memory, datatype: DatatypeClass::Contiguous, mode };
        let ranges = self.sends.table(key).ranges();
        ranges.map(|(sizes, protocol)| (sizes, self.message_path(protocol.reported()))).collect()
    }

    fn message_path(&self, protocol: Protocol) -> Path {
        let lane = match protocol {
            Protocol::CudaIpc => return Path::cuda_ipc(),
            Protocol::Rendezvous => self.rails[0],
            Protocol::RendezvousGet => self.lane(Role::BulkRma).unwrap_or(0),
            _ => 0,
        };
        self.path(lane, protocol)
    }

    pub(crate) fn mapped_paths(&self) -> Vec<(RangeInclusive<usize>, Path)> {
        let path =
            (self.mapped_from < usize::MAX).then(|| self.path(0, Protocol::RendezvousMapped));
        path.map(|path| (self.mapped_from..=usize::MAX, path)).into_iter().collect()
    }

    pub(crate) fn emulation_paths(&self) -> Vec<(RangeInclusive<usize>, Path)> {
        let ranges = match self.zero_copy_from[0] {
            0 | usize::MAX => vec![0..=usize::MAX],
            first => vec![0..=first - 1, first..=usize::MAX],
        };
        ranges
            .into_iter()
            .map(|sizes| (sizes.clone(), self.emulation_path(*sizes.start())))
            .collect()
    }

    pub(crate) fn emulation_path(&self, size: usize) -> Path {
        let is_copied = size < self.zero_copy_from[0];
        self.path(0, if is_copied { Protocol::EmulatedCopy } else { Protocol::EmulatedZeroCopy })
    }

    pub(crate) fn path(&self, lane: usize, protocol: Protocol) -> Path {
        let LaneConfig { transport, device, .. } = &self.lanes[lane];
        Path { transport: transport.clone(), device: device.clone(), protocol }
    }
}
