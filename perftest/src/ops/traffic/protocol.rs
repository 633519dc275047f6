//! The backend for the `ucp` layer.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use ucp::raw::{self, Options, Posted, Summary, Token};
use ucp::{ActiveMessage, Result, TagFilter, Worker};

use super::{Backend, Subflow, ThreadContext};
use crate::base::Operation;
use crate::ops::post::protocol::{Post, post, receive_active, receive_tagged};
use crate::options::MAX_SUBFLOWS;

/// The id of the messages whose header is a subflow's index and a count.
const SIGNAL: u16 = MAX_SUBFLOWS as u16;

type Queue = VecDeque<(u64, Token)>;

pub(super) struct Protocol<'a> {
    context: &'a ThreadContext,
    /// For each subflow, its pending operations and its pending flushes.
    pending: Vec<[Queue; 2]>,
}

impl<'a> Protocol<'a> {
    pub(super) fn new(context: &'a ThreadContext) -> Result<Self> {
        let shared = || (Rc::clone(&context.subflows), Rc::clone(&context.failure));
        for worker in &context.workers {
            let (subflows, _) = shared();
            worker.on_notice(move |notice| {
                if let Some(subflow) = subflows.get(notice.value() as usize) {
                    subflow.started.update(|count| count + 1);
                }
            })?;
            let (subflows, _) = shared();
            worker.on_active_message(SIGNAL, move |message| {
                if let ([index, count], []) = message.header().as_chunks()
                    && let Some(subflow) = subflows.get(u64::from_le_bytes(*index) as usize)
                {
                    subflow.signalled_count.set(u64::from_le_bytes(*count));
                }
            })?;
        }
        for subflow in
            context.subflows.iter().filter(|it| it.spec.operation == Operation::ActiveMessage)
        {
            let ((subflows, failure), index) = (shared(), subflow.index());
            let worker = &context.workers[context.flows[subflow.flow].worker];
            worker.on_active_message(subflow.here.index, move |message| {
                if let Err(error) = receive(&subflows[index], message) {
                    let _ = failure.set(error);
                }
            })?;
        }
        Ok(Self { context, pending: context.subflows.iter().map(|_| Default::default()).collect() })
    }

    fn worker(&self, subflow: &Subflow) -> &'a Worker {
        &self.context.workers[self.context.flows[subflow.flow].worker]
    }

    /// Posts `operation` for each of `numbers`. Each call compiles to a loop for one operation.
    #[inline(always)]
    fn each<'p>(
        &mut self,
        subflow: &Subflow,
        numbers: Range<u64>,
        operation: impl Fn(u64, u64) -> Post<'p>,
    ) -> Result<u64> {
        let endpoint = &self.context.flows[subflow.flow].endpoint;
        let ([queue, _], end) = (&mut self.pending[subflow.index()], numbers.end);
        for number in numbers {
            let (local, offset) = subflow.transfer(number);
            // SAFETY: The region outlives the workers, and the payloads are never written again.
            match unsafe { post(endpoint, operation(number, offset), local, Options::new()) }? {
                Posted::Done(summary) => keep_word(subflow, number, summary),
                Posted::Pending(token) => queue.push_back((number, token)),
            }
        }
        Ok(end)
    }
}

impl Backend for Protocol<'_> {
    fn post(&mut self, subflow: &Subflow, numbers: Range<u64>) -> Result<u64> {
        let (key, spec) = (&self.context.flows[subflow.flow].key, &subflow.spec);
        let id = subflow.there.index;
        match spec.operation {
            Operation::ActiveMessage => {
                self.each(subflow, numbers, |_, _| Post::ActiveMessage(id, &[]))
            }
            Operation::Tag => self.each(subflow, numbers, |_, _| Post::Tag(id.into())),
            Operation::SynchronousTag => {
                self.each(subflow, numbers, |_, _| Post::SynchronousTag(id.into()))
            }
            Operation::Stream => self.each(subflow, numbers, |_, _| Post::Stream),
            Operation::Put => self.each(subflow, numbers, |_, offset| Post::Put(key, offset)),
            Operation::PutNotify => {
                self.each(subflow, numbers, |_, offset| Post::PutNotify(key, offset, id.into()))
            }
            Operation::Get => self.each(subflow, numbers, |_, offset| Post::Get(key, offset)),
            Operation::Atomic(update) => self.each(subflow, numbers, |number, offset| {
                let (atomic, fetches) = (spec.atomic(update, number), spec.fetches());
                Post::Atomic(key, offset, atomic, fetches)
            }),
        }
    }

    fn flush(&mut self, subflow: &Subflow, number: u64) -> Result<bool> {
        let endpoint = &self.context.flows[subflow.flow].endpoint;
        // SAFETY: The flush has no callback.
        if let Posted::Pending(token) = unsafe { raw::flush_endpoint(endpoint, Options::new()) }? {
            self.pending[subflow.index()][1].push_back((number, token));
        }
        Ok(true)
    }

    fn oldest(&mut self, subflow: &Subflow) -> Result<Option<u64>> {
        let worker = self.worker(subflow);
        let [operations, flushes] = &mut self.pending[subflow.index()];
        let operation = take_completed(worker, operations, |number, summary| {
            keep_word(subflow, number, summary);
            Ok(())
        })?;
        Ok(operation.into_iter().chain(take_completed(worker, flushes, |_, _| Ok(()))?).min())
    }

    fn arrived(&mut self, subflow: &Subflow, limit: u64) -> Result<u64> {
        let (worker, endpoint) = (self.worker(subflow), &self.context.flows[subflow.flow].endpoint);
        let (operation, mut queue) = (subflow.spec.operation, subflow.receives.borrow_mut());
        let is_posted = !matches!(operation, Operation::ActiveMessage | Operation::PutNotify);
        while is_posted && subflow.started.get() < limit {
            let (number, options) =
                (subflow.started.replace(subflow.started.get() + 1), Options::new());
            let local = subflow.buffer(number);
            let filter = TagFilter::exact(subflow.here.index.into());
            // SAFETY: The region outlives the workers, and a slot is read only once it is whole.
            let posted = unsafe {
                match operation {
                    Operation::Stream => post(endpoint, Post::StreamReceive, local, options),
                    _ => receive_tagged(worker, filter, local, options),
                }
            };
            match posted? {
                Posted::Done(summary) => subflow.check_length(summary.length)?,
                Posted::Pending(token) => queue.push_back((number, token)),
            }
        }
        let oldest =
            take_completed(worker, &mut queue, |_, summary| subflow.check_length(summary.length))?;
        Ok(oldest.unwrap_or(subflow.started.get()))
    }

    fn signal(&mut self, subflow: &Subflow, count: u64) -> Result<bool> {
        let header = [subflow.there.index.into(), count].map(u64::to_le_bytes);
        self.context.flows[subflow.flow].endpoint.try_am_send(SIGNAL, header.as_flattened(), &[])
    }

    fn poll(&mut self) -> Result<bool> {
        let events: usize = self.context.workers.iter().map(Worker::progress).sum();
        self.context.failure.get().cloned().map_or(Ok(events > 0), Err)
    }
}

#[inline(always)]
fn receive(subflow: &Subflow, message: ActiveMessage<'_>) -> Result<()> {
    let number = subflow.admit(message.len())?;
    if message.data().is_some() && !subflow.spec.checked {
        return Ok(());
    }
    let local = subflow.buffer(number);
    // SAFETY: The region outlives the workers, and a slot is read only once it is whole.
    if let Posted::Pending(token) = unsafe { receive_active(message, local, Options::new()) }? {
        subflow.receives.borrow_mut().push_back((number, token));
    }
    Ok(())
}

/// Removes the completed requests at the front of `queue`, and returns the first number left.
#[inline]
fn take_completed(
    worker: &Worker,
    queue: &mut Queue,
    on_end: impl Fn(u64, Summary) -> Result<()>,
) -> Result<Option<u64>> {
    while let Some(&(number, token)) = queue.front() {
        let Some(result) = raw::test(worker, token) else { return Ok(Some(number)) };
        queue.pop_front();
        on_end(number, result?)?;
    }
    Ok(None)
}

/// Stores a fetched value in the operation's slot, where a transport would have written it.
#[inline(always)]
fn keep_word(subflow: &Subflow, number: u64, summary: Summary) {
    if subflow.spec.checked && matches!(subflow.spec.operation, Operation::Atomic(_)) {
        // SAFETY: A slot is aligned and as long as a cache line. No peer writes the initiator's.
        unsafe { subflow.slot(number).cast::<u64>().write(summary.word) };
    }
}
