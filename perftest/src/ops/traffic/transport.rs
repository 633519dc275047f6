//! The backend for the `uct` layer, which drives the lanes that `ucp` has connected.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::ptr::NonNull;

use ucp::{RemoteKey, Result, raw};
use ucs::error;
use uct::transport::Target;
use uct::{EndpointId, Envelope, Event, Events, Features, Flags, Message, Outcome};

use super::thread_context::FlowConnection;
use super::{Backend, Subflow, ThreadContext};
use crate::base::Operation;
use crate::ops::post::LocalBuffer;
use crate::ops::post::transport::{DATA, Post, SIGNAL, post, read_body, signal};

pub(super) struct Transport<'a> {
    context: &'a ThreadContext,
    interfaces: Vec<Interface<'a>>,
    lanes: Vec<Lane>,
    /// For each subflow, the numbers of its unfinished operations and of its unfinished flushes.
    unfinished: Vec<[VecDeque<u64>; 2]>,
    events: Events,
}

struct Interface<'a> {
    /// Any flow on this interface. `ucp` lends an interface only through an endpoint.
    flow: &'a FlowConnection,
    flows: HashMap<EndpointId, usize>,
    /// The messages whose bodies are still to be read, with the bytes that each lacks.
    bodies: Vec<(EndpointId, &'a Subflow, usize)>,
}

struct Lane {
    local_key: u64,
    /// The subflow and the queue of each unfinished operation, in the order in which they complete.
    order: VecDeque<(usize, usize)>,
}

/// Fails unless the flow's first lane supports the subflow's operations natively.
pub(super) fn check(context: &ThreadContext, subflow: &Subflow) -> Result<()> {
    let (flow, operation, size) =
        (&context.flows[subflow.flow], subflow.spec.operation, subflow.spec.size);
    let (it, lane) = (with_transport(flow, None, |it| it.capabilities)?, &flow.report.lanes[0]);
    let is_native = [context.path(subflow), flow.key.put_path(size)].iter().all(|path| {
        !path.protocol.is_emulated()
            && (&path.transport, &path.device) == (&lane.transport, &lane.device)
    });
    let gathered = if it.features.contains(Features::GATHER) { it.max_gathered } else { 0 };
    let limit = match operation {
        Operation::ActiveMessage => Some(it.max_short.max(it.max_packed).max(gathered)),
        Operation::Tag | Operation::SynchronousTag | Operation::Stream => None,
        Operation::PutNotify if !it.features.contains(Features::PUT_NOTIFY) => None,
        _ => is_native.then_some(it.max_transfer),
    };
    let name = &lane.transport;
    match limit {
        None => Err(error!(Unsupported, "{name} has no {operation} of its own").into()),
        Some(limit) if size > limit => {
            Err(error!(ExceedsLimit, "{name} can {operation} {limit} bytes at once, not {size}")
                .into())
        }
        Some(_) => Ok(()),
    }
}

impl<'a> Transport<'a> {
    pub(super) fn new(context: &'a ThreadContext) -> Result<Self> {
        let (mut interfaces, mut lanes) = (Vec::<Interface<'_>>::new(), Vec::new());
        let mut indices = HashMap::new();
        for (index, flow) in context.flows.iter().enumerate() {
            let (id, key) =
                with_transport(flow, None, |it| (it.endpoint, it.local_key(&context.region)))?;
            lanes.push(Lane { local_key: key.unwrap_or(0), order: VecDeque::new() });
            let lane = &flow.report.lanes[0];
            let position = indices.entry((flow.worker, &lane.transport, &lane.device));
            let position = *position.or_insert_with(|| {
                interfaces.push(Interface { flow, flows: HashMap::new(), bodies: Vec::new() });
                interfaces.len() - 1
            });
            interfaces[position].flows.insert(id, index);
        }
        let unfinished = context.subflows.iter().map(|_| Default::default()).collect();
        Ok(Self { context, interfaces, lanes, unfinished, events: Events::default() })
    }

    /// Records an operation's outcome in one of a subflow's queues. Says whether it was accepted.
    #[inline(always)]
    fn note(&mut self, subflow: &Subflow, queue: usize, number: u64, outcome: Outcome) -> bool {
        if outcome == Outcome::Later {
            self.unfinished[subflow.index()][queue].push_back(number);
            self.lanes[subflow.flow].order.push_back((subflow.index(), queue));
        }
        outcome != Outcome::NoRoom
    }

    /// Calls `post` for each of `numbers`. Each call compiles to a loop for one operation.
    #[inline(always)]
    fn each(
        &mut self,
        subflow: &Subflow,
        numbers: Range<u64>,
        mut post: impl FnMut(u64, LocalBuffer<'_>, u64, Flags) -> ucs::Result<Outcome>,
    ) -> Result<u64> {
        let (spec, local_key, end) =
            (&subflow.spec, self.lanes[subflow.flow].local_key, numbers.end);
        let base = self.context.flows[subflow.flow].key.address();
        // The transport may delay an operation to batch it only if another can follow.
        let last = if spec.window > 1 { Flags::MAY_WAIT } else { Flags::empty() };
        for number in numbers {
            let has_more = spec.batch > 1 && (end - 1 - number) % spec.batch != 0;
            let (local, offset) = subflow.transfer(number);
            let local = LocalBuffer { local_key, ..local };
            let flags = if has_more { Flags::MORE | last } else { last };
            let outcome = post(number, local, base.wrapping_add(offset), flags)?;
            if !self.note(subflow, 0, number, outcome) {
                return Ok(number);
            }
        }
        Ok(end)
    }

    fn send(
        &mut self,
        it: raw::Transport<'_>,
        subflow: &Subflow,
        numbers: Range<u64>,
    ) -> Result<u64> {
        let raw::Transport { interface, endpoint, capabilities, .. } = it;
        let (size, word) = (subflow.spec.size, subflow.there.index.into());
        self.each(subflow, numbers, |_, local, _, flags| {
            let envelope = Envelope { word, id: DATA, flags };
            let parts = &mut Vec::new();
            // SAFETY: The region outlives the endpoint, and the payloads are never written again.
            unsafe {
                if size <= capabilities.max_short {
                    post(interface, endpoint, Post::Short(envelope), local)
                } else if size <= capabilities.max_packed {
                    post(interface, endpoint, Post::Packed(envelope), local)
                } else {
                    post(interface, endpoint, Post::Gathered { envelope, header: 0, parts }, local)
                }
            }
        })
    }

    fn access(
        &mut self,
        it: raw::Transport<'_>,
        subflow: &Subflow,
        numbers: Range<u64>,
    ) -> Result<u64> {
        let (raw::Transport { interface, endpoint, key, .. }, spec) = (it, &subflow.spec);
        let key = key.expect("it was borrowed with a key");
        let target = |address, flags| Target { key, address, flags };
        let notice = (spec.operation == Operation::PutNotify).then_some(subflow.there.index.into());
        // SAFETY: The key came with the interface, and the region outlives the endpoint.
        unsafe {
            match spec.operation {
                Operation::Get => self.each(subflow, numbers, |_, local, address, flags| {
                    post(interface, endpoint, Post::Get(target(address, flags)), local)
                }),
                Operation::Atomic(update) => {
                    self.each(subflow, numbers, |number, local, address, flags| {
                        let result =
                            NonNull::new(subflow.slot(number).cast()).filter(|_| spec.fetches());
                        let atomic = spec.atomic(update, number);
                        let operation = Post::Atomic(target(address, flags), &atomic, result);
                        post(interface, endpoint, operation, local)
                    })
                }
                _ => self.each(subflow, numbers, |_, local, address, flags| {
                    post(interface, endpoint, Post::Put(target(address, flags), notice), local)
                }),
            }
        }
    }

    fn poll_one(&mut self, index: usize, interface: &mut uct::Interface) -> Result<bool> {
        let (Interface { flows, bodies, .. }, subflows) =
            (&mut self.interfaces[index], &*self.context.subflows);
        interface.progress(&mut self.events)?;
        let mut count = 0;
        // SAFETY: No payload is kept, and the interface is not called meanwhile.
        while let Some((source, event)) = unsafe { self.events.get(count) } {
            count += 1;
            match event {
                Event::Message(message) => {
                    if let Some(subflow) = subflows.get(message.word as usize)
                        && receive(subflow, message)?
                    {
                        bodies.push((source, subflow, message.remaining));
                    }
                }
                Event::Notified(index) => {
                    subflows.get(index as usize).inspect(|it| it.started.update(|count| count + 1));
                }
                Event::Completed(count) => {
                    let Some(&flow) = flows.get(&source) else { continue };
                    let order = &mut self.lanes[flow].order;
                    for (subflow, queue) in order.drain(..order.len().min(count as usize)) {
                        self.unfinished[subflow][queue].pop_front();
                    }
                }
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
        }
        for (source, subflow, remaining) in bodies.iter_mut() {
            let local = subflow.buffer(subflow.started.get());
            // SAFETY: The slot is read only once its message is whole.
            *remaining -= unsafe { read_body(interface, *source, local, *remaining) }?;
            subflow.started.update(|count| count + u64::from(*remaining == 0));
        }
        bodies.retain(|&(.., remaining)| remaining > 0);
        Ok(count > 0)
    }
}

impl Backend for Transport<'_> {
    fn post(&mut self, subflow: &Subflow, numbers: Range<u64>) -> Result<u64> {
        let flow = &self.context.flows[subflow.flow];
        match subflow.spec.operation {
            Operation::ActiveMessage => {
                with_transport(flow, None, |it| self.send(it, subflow, numbers))?
            }
            _ => with_transport(flow, Some(&flow.key), |it| self.access(it, subflow, numbers))?,
        }
    }

    fn flush(&mut self, subflow: &Subflow, number: u64) -> Result<bool> {
        let flow = &self.context.flows[subflow.flow];
        let outcome = with_transport(flow, None, |it| it.interface.flush(it.endpoint))??;
        Ok(self.note(subflow, 1, number, outcome))
    }

    fn oldest(&mut self, subflow: &Subflow) -> Result<Option<u64>> {
        Ok(self.unfinished[subflow.index()].iter().filter_map(VecDeque::front).min().copied())
    }

    fn arrived(&mut self, subflow: &Subflow, _limit: u64) -> Result<u64> {
        Ok(subflow.started.get())
    }

    fn signal(&mut self, subflow: &Subflow, count: u64) -> Result<bool> {
        let (flow, word) = (&self.context.flows[subflow.flow], subflow.there.index.into());
        let payload = count.to_le_bytes();
        Ok(with_transport(flow, None, |it| signal(it.interface, it.endpoint, word, &payload))??)
    }

    fn poll(&mut self) -> Result<bool> {
        (0..self.interfaces.len()).try_fold(false, |was_busy, index| {
            let flow = self.interfaces[index].flow;
            Ok(with_transport(flow, None, |it| self.poll_one(index, it.interface))?? || was_busy)
        })
    }
}

/// Takes a message in, and says whether its body is still to be read.
#[inline(always)]
fn receive(subflow: &Subflow, message: Message<'_>) -> Result<bool> {
    let Message { id, payload, remaining, .. } = message;
    match (id, payload.first_chunk()) {
        (DATA, _) => {
            subflow.check_length(payload.len() + remaining)?;
            if subflow.spec.checked {
                // SAFETY: The payload is no longer than the slot.
                unsafe { subflow.buffer(subflow.started.get()).write(0, payload) };
            }
            subflow.started.update(|count| count + u64::from(remaining == 0));
        }
        (SIGNAL, Some(&count)) => subflow.signalled_count.set(u64::from_le_bytes(count)),
        _ => {}
    }
    Ok(id == DATA && remaining > 0)
}

#[inline(always)]
fn with_transport<R>(
    flow: &FlowConnection,
    key: Option<&RemoteKey>,
    action: impl FnOnce(raw::Transport<'_>) -> R,
) -> Result<R> {
    // SAFETY: Neither end starts anything in `ucp`. Once a lane has been used directly, its worker
    // never progresses again and its endpoints are aborted, so `ucp` sees no unfinished operation.
    unsafe { raw::with_transport(&flow.endpoint, key, action) }
}
