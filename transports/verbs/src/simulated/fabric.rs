//! The state of a simulated network: its adapters, and their queues, keys and events.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};

use super::wire::{Datagram, Request};
use super::{Counters, Faults, Model};
use crate::sys;

/// Every object has a handle that is never used again. A queue pair's is its number.
#[derive(Default)]
pub(super) struct Fabric {
    pub adapters: Vec<Hardware>,
    pub last_handle: u32,
    /// Each context's adapter, and its events: their type, and their queue pair if any.
    pub contexts: BTreeMap<u32, (usize, Signalled<(u32, u32)>)>,
    /// Each completion channel holds the handles of the queues that have raised an event.
    pub channels: BTreeMap<u32, Signalled<u32>>,
    pub regions: BTreeMap<u32, Region>,
    pub completions: BTreeMap<u32, Completions>,
    /// The shared receive queues, and each queue pair's own under its number.
    pub receives: BTreeMap<u32, Receives>,
    pub pairs: BTreeMap<u32, Pair>,
    pub paths: BTreeMap<u32, sys::ibv_ah_attr>,
    /// The queue pairs that have sends to carry out.
    pub busy: VecDeque<u32>,
}

pub(super) struct Hardware {
    pub model: Model,
    pub gids: Vec<(Ipv6Addr, u32)>,
    pub lid: u16,
    pub is_up: bool,
    pub faults: Faults,
    pub counters: Counters,
    pub overtaken: Option<Datagram>,
    random: u64,
}

pub(super) struct Region {
    pub domain: u32,
    pub start: u64,
    pub length: u64,
    pub access: u32,
}

#[derive(Default)]
pub(super) struct Completions {
    pub adapter: usize,
    /// The address of the C object.
    pub address: usize,
    pub channel: Option<u32>,
    pub capacity: usize,
    pub is_armed: bool,
    pub polls: u64,
    pub visible: VecDeque<Completion>,
    pub hidden: VecDeque<Completion>,
}

#[derive(Clone, Copy)]
pub(super) struct Completion {
    pub entry: sys::ibv_wc,
    /// For a send, the count of its queue's requests whose slots are free once it is polled.
    pub retires: Option<u64>,
    /// The count of polls when it was made.
    pub since: u64,
}

pub(super) struct Receives {
    pub capacity: usize,
    pub posted: VecDeque<(u64, sys::ibv_sge)>,
}

#[derive(Default)]
pub(super) struct Pair {
    pub adapter: usize,
    pub context: u32,
    pub domain: u32,
    /// The address of the C object.
    pub address: usize,
    pub is_datagram: bool,
    pub limits: sys::ibv_qp_cap,
    pub values: sys::ibv_qp_attr,
    pub send_completions: u32,
    pub receive_completions: u32,
    pub receives: u32,
    pub sends: VecDeque<Request>,
    pub posted: u64,
    pub retired: u64,
    /// Events that were read and not yet acknowledged.
    pub unacknowledged: usize,
}

/// A queue whose descriptor is readable while it holds anything.
pub(super) struct Signalled<T> {
    descriptor: OwnedFd,
    items: VecDeque<T>,
}

impl<T> Signalled<T> {
    pub(super) fn new() -> rustix::io::Result<Self> {
        Ok(Self { descriptor: eventfd(0, EventfdFlags::CLOEXEC)?, items: VecDeque::new() })
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }

    fn push(&mut self, item: T) {
        self.items.push_back(item);
        let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let item = self.items.pop_front()?;
        if self.items.is_empty() {
            let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        }
        Some(item)
    }
}

impl Hardware {
    pub(super) fn new(model: Model, index: usize) -> Self {
        let host = index as u8 + 1;
        let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host.into());
        let ipv4 = Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped();
        let (first, second) = (sys::IBV_GID_TYPE_ROCE_V1, sys::IBV_GID_TYPE_ROCE_V2);
        let gids = model.gids.clone().unwrap_or_else(|| match model.is_infiniband {
            true => vec![(link_local, sys::IBV_GID_TYPE_IB)],
            false => vec![(link_local, first), (link_local, second), (ipv4, first), (ipv4, second)],
        });
        let lid = if model.is_infiniband { host.into() } else { 0 };
        let (faults, counters, overtaken) = Default::default();
        Self { model, gids, lid, is_up: true, faults, counters, overtaken, random: host.into() }
    }

    /// Returns true in this `share` of the calls. Every run gives the same answers.
    pub(super) fn chance(&mut self, share: f64) -> bool {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.random >> 32) as f64) < share * (1u64 << 32) as f64
    }

    /// Whether a packet that follows `path` arrives at `other`.
    pub(super) fn reaches(&self, path: &sys::ibv_ah_attr, other: &Self) -> bool {
        let source = self.gids.get(usize::from(path.grh.sgid_index));
        let is_routed = source.is_some_and(|&(source, version)| {
            let destination = Ipv6Addr::from(path.grh.dgid.raw);
            source.to_ipv4_mapped().is_some() == destination.to_ipv4_mapped().is_some()
                && other.gids.contains(&(destination, version))
        });
        let is_addressed = if path.is_global == 1 { is_routed } else { other.lid != 0 };
        self.is_up && other.is_up && is_addressed && path.dlid == other.lid
    }
}

impl Fabric {
    pub(super) fn pair(&mut self, number: u32) -> &mut Pair {
        self.pairs.get_mut(&number).expect("the queue pair exists")
    }

    pub(super) fn queue(&mut self, handle: u32) -> &mut Completions {
        self.completions.get_mut(&handle).expect("the completion queue exists")
    }

    pub(super) fn announce(&mut self, adapter: usize, kind: u32) {
        let contexts = self.contexts.values_mut().filter(|(owner, _)| *owner == adapter);
        contexts.for_each(|(_, events)| events.push((kind, 0)));
    }

    pub(super) fn announce_for(&mut self, number: u32, kind: u32) {
        let context = self.pair(number).context;
        self.contexts.entry(context).and_modify(|(_, events)| events.push((kind, number)));
    }

    /// Adds a completion. A send's completion goes behind those that are hidden.
    pub(super) fn complete(&mut self, handle: u32, entry: sys::ibv_wc, retires: Option<u64>) {
        let queue = self.queue(handle);
        let (completion, adapter) =
            (Completion { entry, retires, since: queue.polls }, queue.adapter);
        if queue.visible.len() + queue.hidden.len() >= queue.capacity {
            self.adapters[adapter].counters.overflows += 1;
            self.announce(adapter, sys::IBV_EVENT_CQ_ERR);
        } else if retires.is_some() {
            queue.hidden.push_back(completion);
            self.reveal(handle);
        } else {
            self.show(handle, completion);
        }
    }

    /// Shows the completions that the adapter's faults no longer hide.
    pub(super) fn reveal(&mut self, handle: u32) {
        let queue = &self.completions[&handle];
        let Faults { hold_completions, completion_lag, .. } = self.adapters[queue.adapter].faults;
        let is_due = |completion: &&Completion| {
            queue.is_armed || queue.polls - completion.since >= completion_lag.into()
        };
        if !hold_completions {
            self.show_hidden(handle, queue.hidden.iter().take_while(is_due).count());
        }
    }

    pub(super) fn release_completions(&mut self, adapter: usize, count: usize) {
        let owned = self.completions.iter().filter(|(_, queue)| queue.adapter == adapter);
        let handles: Vec<u32> = owned.map(|(&handle, _)| handle).collect();
        handles.into_iter().for_each(|handle| self.show_hidden(handle, count));
    }

    /// Does all that a change of faults has made possible.
    pub(super) fn settle(&mut self) {
        self.run(true);
        let handles: Vec<u32> = self.completions.keys().copied().collect();
        handles.into_iter().for_each(|handle| self.reveal(handle));
    }

    fn show_hidden(&mut self, handle: u32, count: usize) {
        for _ in 0..count {
            let Some(completion) = self.queue(handle).hidden.pop_front() else { return };
            self.show(handle, completion);
        }
    }

    fn show(&mut self, handle: u32, completion: Completion) {
        let queue = self.queue(handle);
        queue.visible.push_back(completion);
        if std::mem::take(&mut queue.is_armed)
            && let Some(channel) = queue.channel
        {
            self.channels.entry(channel).and_modify(|channel| channel.push(handle));
        }
    }

    /// Whether `key` opens `length` bytes at `address` to this domain, for `access`.
    pub(super) fn permits(&self, domain: u32, key: u32, part: (u64, u64), access: u32) -> bool {
        let (address, length) = part;
        self.regions.get(&key).is_some_and(|region| {
            let room = region.length.checked_sub(address.wrapping_sub(region.start));
            region.domain == domain && region.access & access == access && room >= Some(length)
        })
    }
}
