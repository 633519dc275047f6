//! One thread's memory, workers and connections.

use std::cell::OnceCell;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use ucp::report::{EndpointReport, Path};
use ucp::{Access, Address, Context, Endpoint, Error, Region, RemoteKey, Result, Worker};
use ucs::error;

use super::protocol::Protocol;
use super::subflow::Subflow;
use super::transport::Transport;
use super::{Backend, Initiator, Target, transport};
use crate::base::{Layer, Operation, host};
use crate::control::peer_info::{PeerInfo, SubflowLayout};
use crate::options::{Completion, MAX_SUBFLOWS, Spec};

pub(crate) struct FlowEnd {
    pub is_initiator: bool,
    pub specs: Vec<Spec>,
}

/// How a subflow's operations travel. These fields are part of the format of `--json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FlowRoute {
    pub transport: String,
    pub device: String,
    pub protocol: String,
}

/// A thread's resources. The fields are ordered so that each is dropped before what it uses.
pub(crate) struct ThreadContext {
    pub(super) flows: Vec<FlowConnection>,
    pub(super) workers: Vec<Worker>,
    pub(super) subflows: Rc<[Subflow]>,
    pub(super) region: Region,
    pub(super) failure: Rc<OnceCell<Error>>,
    ends: Vec<(FlowEnd, Vec<SubflowLayout>)>,
}

pub(super) struct FlowConnection {
    pub endpoint: Endpoint,
    pub key: RemoteKey,
    pub worker: usize,
    pub report: EndpointReport,
}

impl ThreadContext {
    /// With `is_separate`, each flow has its own worker, and so its own completion queues.
    pub(crate) fn open(context: &Context, ends: Vec<FlowEnd>, is_separate: bool) -> Result<Self> {
        let (mut length, mut indices) = (0, 0..MAX_SUBFLOWS as u16);
        let mut laid_out = Vec::new();
        for end in ends {
            let layouts = end.specs.iter().map(|spec| {
                spec.validate()?;
                let index = indices.next().ok_or_else(|| error!(ExceedsLimit, "too many flows"))?;
                Ok(SubflowLayout::new(index, spec, end.is_initiator, &mut length))
            });
            let layouts = layouts.collect::<Result<_>>()?;
            laid_out.push((end, layouts));
        }
        let limit = host::memory() / 4;
        if length > limit {
            return Err(error!(
                ExceedsLimit,
                "one thread's buffers would take {length} bytes, and a quarter of this host's \
                 memory is {limit}; lower the size, a scenario's --library, or with checking the \
                 window"
            )
            .into());
        }
        let region = context.allocate(length as usize, Access::all())?;
        let workers = (0..if is_separate { laid_out.len() } else { 1 }).map(|_| context.worker());
        let (workers, (flows, subflows, failure)) =
            (workers.collect::<Result<_>>()?, Default::default());
        Ok(Self { flows, workers, subflows, region, failure, ends: laid_out })
    }

    /// For each flow, the information that its other end needs to connect.
    pub(crate) fn peer_infos(&self) -> impl Iterator<Item = PeerInfo> {
        self.ends.iter().zip(self.workers.iter().cycle()).map(|((_, layouts), worker)| PeerInfo {
            address: worker.address().as_bytes().to_vec(),
            key: self.region.packed_key().to_vec(),
            layouts: layouts.clone(),
        })
    }

    /// Connects each flow to its peer. No peer may start traffic before this returns. Two threads
    /// must list their common flows in the same order, so that each flow gets one connection.
    pub(crate) fn connect(&mut self, peer_infos: &[PeerInfo]) -> Result<()> {
        let workers = self.workers.iter().enumerate().cycle();
        let endpoints = peer_infos.iter().zip(workers).map(|(peer_info, (index, worker))| {
            Ok((worker.connect(&Address::from_bytes(&peer_info.address)?)?, index))
        });
        let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
        let mut subflows = Vec::new();
        for ((peer_info, (end, layouts)), (endpoint, worker)) in
            peer_infos.iter().zip(&self.ends).zip(endpoints)
        {
            if peer_info.layouts.len() != layouts.len() {
                return Err(error!(Io, "the peer has other operations on its flow").into());
            }
            let place = (self.flows.len(), end.is_initiator);
            for ((&spec, &here), &there) in end.specs.iter().zip(layouts).zip(&peer_info.layouts) {
                // SAFETY: The region was sized for the layouts, and outlives the subflows.
                subflows.push(unsafe { Subflow::new(spec, place, [here, there], &self.region) });
            }
            let (key, report) = (endpoint.unpack_key(&peer_info.key)?, endpoint.report()?);
            self.flows.push(FlowConnection { endpoint, key, worker, report });
        }
        self.subflows = subflows.into();
        Ok(())
    }

    /// Fails, with the reason, if this thread's operations cannot run at the `uct` layer.
    pub(crate) fn check_transport(&self) -> Result<()> {
        let starts = |it: &&Subflow| it.is_initiator || it.spec.completion == Completion::Echoed;
        self.subflows.iter().filter(starts).try_for_each(|subflow| transport::check(self, subflow))
    }

    /// Both ends of each flow must make a backend for the same layer, before either starts traffic.
    pub(crate) fn backend(&self, layer: Layer) -> Result<Box<dyn Backend + '_>> {
        Ok(match layer {
            Layer::Protocol => Box::new(Protocol::new(self)?),
            Layer::Transport => Box::new(Transport::new(self)?),
        })
    }

    /// The initiators, in the order of the flows and their subflows.
    pub(crate) fn initiators(&self) -> impl Iterator<Item = Initiator<'_>> {
        self.subflows.iter().filter(|subflow| subflow.is_initiator).map(Initiator::new)
    }

    pub(crate) fn targets(&self) -> impl Iterator<Item = Target<'_>> {
        self.subflows.iter().filter(|subflow| !subflow.is_initiator).filter_map(Target::new)
    }

    pub(crate) fn routes(&self, layer: Layer) -> impl Iterator<Item = FlowRoute> {
        self.subflows.iter().filter(|subflow| subflow.is_initiator).map(move |subflow| {
            let (Path { transport, device, protocol, .. }, lanes) =
                (self.path(subflow), &self.flows[subflow.flow].report.lanes);
            match layer {
                Layer::Protocol => FlowRoute { transport, device, protocol: protocol.to_string() },
                Layer::Transport => FlowRoute {
                    transport: lanes[0].transport.clone(),
                    device: lanes[0].device.clone(),
                    protocol: format!("uct {}", subflow.spec.operation),
                },
            }
        })
    }

    pub(super) fn path(&self, subflow: &Subflow) -> Path {
        let (FlowConnection { key, report, .. }, size) =
            (&self.flows[subflow.flow], subflow.spec.size);
        match subflow.spec.operation {
            Operation::Put | Operation::PutNotify => key.put_path(size),
            Operation::Get => key.get_path(size),
            Operation::Atomic(_) => key.atomic_path(),
            _ => match report.allocated_messages.iter().find(|it| it.0.contains(&size)) {
                Some((_, path)) => path.clone(),
                None => report.message_path(size),
            },
        }
    }

    /// Fails if any connection has failed. Polling for the peer's signals would never notice that.
    pub(crate) fn health(&self) -> Result<()> {
        self.flows.iter().try_for_each(|flow| flow.endpoint.status())
    }
}

impl Drop for ThreadContext {
    fn drop(&mut self) {
        // Abort: no data is wanted after a run, and `ucp` must not send on a lane that `uct` used.
        self.flows.drain(..).for_each(|flow| flow.endpoint.abort());
    }
}
