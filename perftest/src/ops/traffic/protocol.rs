//! The wire through `ucp`.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use ucp::raw::{self, Options, Posted, Sink, Source, Summary, Token};
use ucp::{ActiveMessage, Result, TagFilter, Worker};

use super::station::Flow;
use super::{Station, Track, Wire};
use crate::base::catalog::Operation;
use crate::options::traffic::MAX_TRACKS;

/// The id of the messages whose header is a track's index and a count.
const SIGNAL: u16 = MAX_TRACKS as u16;

type Queue = VecDeque<(u64, Token)>;

pub(super) struct Protocol<'a> {
    station: &'a Station,
    /// For each track, its pending operations and its pending flushes.
    pending: Vec<[Queue; 2]>,
}

impl<'a> Protocol<'a> {
    pub(super) fn new(station: &'a Station) -> Result<Self> {
        let shared = || (Rc::clone(&station.tracks), Rc::clone(&station.failure));
        for worker in &station.workers {
            let (tracks, _) = shared();
            worker.on_notice(move |notice| {
                if let Some(track) = tracks.get(notice.value() as usize) {
                    track.begun.update(|count| count + 1);
                }
            })?;
            let (tracks, _) = shared();
            worker.on_active_message(SIGNAL, move |message| {
                if let ([index, count], []) = message.header().as_chunks()
                    && let Some(track) = tracks.get(u64::from_le_bytes(*index) as usize)
                {
                    track.heard.set(u64::from_le_bytes(*count));
                }
            })?;
        }
        for track in
            station.tracks.iter().filter(|it| it.spec.operation == Operation::ActiveMessage)
        {
            let ((tracks, failure), index) = (shared(), track.index());
            let worker = &station.workers[station.flows[track.flow].worker];
            worker.on_active_message(track.here.index, move |message| {
                if let Err(error) = receive(&tracks[index], message) {
                    let _ = failure.set(error);
                }
            })?;
        }
        Ok(Self { station, pending: station.tracks.iter().map(|_| Default::default()).collect() })
    }

    fn worker(&self, track: &Track) -> &'a Worker {
        &self.station.workers[self.station.flows[track.flow].worker]
    }

    /// Each call of this is a loop of its own, with the operation compiled in.
    #[inline(always)]
    fn each(
        &mut self,
        track: &Track,
        numbers: Range<u64>,
        post: impl Fn(u64, *mut u8, u64) -> Result<Posted>,
    ) -> Result<u64> {
        let ([queue, _], end) = (&mut self.pending[track.index()], numbers.end);
        for number in numbers {
            let (local, offset) = track.transfer(number);
            match post(number, local, offset)? {
                Posted::Done(summary) => keep_word(track, number, summary),
                Posted::Pending(token) => queue.push_back((number, token)),
            }
        }
        Ok(end)
    }
}

impl Wire for Protocol<'_> {
    fn post(&mut self, track: &Track, numbers: Range<u64>) -> Result<u64> {
        let (Flow { endpoint, key, .. }, spec) = (&self.station.flows[track.flow], &track.spec);
        let (id, options) = (track.there.index, Options::new());
        let source = |local: *mut u8| Source::new(local, spec.size);
        // SAFETY: The region outlives the workers, and nothing writes a library.
        unsafe {
            match spec.operation {
                Operation::ActiveMessage => self.each(track, numbers, |_, local, _| {
                    raw::am_send(endpoint, id, &[], source(local), options)
                }),
                Operation::Tag => self.each(track, numbers, |_, local, _| {
                    raw::tag_send(endpoint, source(local), id.into(), options)
                }),
                Operation::SynchronousTag => self.each(track, numbers, |_, local, _| {
                    raw::tag_send_sync(endpoint, source(local), id.into(), options)
                }),
                Operation::Stream => self.each(track, numbers, |_, local, _| {
                    raw::stream_send(endpoint, source(local), options)
                }),
                Operation::Put => self.each(track, numbers, |_, local, offset| {
                    raw::put(endpoint, source(local), key, offset, options)
                }),
                Operation::PutNotify => self.each(track, numbers, |_, local, offset| {
                    raw::put_notify(endpoint, source(local), key, offset, id.into(), options)
                }),
                Operation::Get => self.each(track, numbers, |_, local, offset| {
                    raw::get(endpoint, Sink::new(local, spec.size), key, offset, options)
                }),
                Operation::Atomic(update) => self.each(track, numbers, |number, _, offset| {
                    let atomic = spec.atomic(update, number);
                    raw::atomic(endpoint, atomic, spec.fetches(), key, offset, options)
                }),
            }
        }
    }

    fn flush(&mut self, track: &Track, number: u64) -> Result<bool> {
        let endpoint = &self.station.flows[track.flow].endpoint;
        // SAFETY: It has no callback.
        if let Posted::Pending(token) = unsafe { raw::flush_endpoint(endpoint, Options::new()) }? {
            self.pending[track.index()][1].push_back((number, token));
        }
        Ok(true)
    }

    fn oldest(&mut self, track: &Track) -> Result<Option<u64>> {
        let worker = self.worker(track);
        let [operations, flushes] = &mut self.pending[track.index()];
        let operation = reap(worker, operations, |number, summary| {
            keep_word(track, number, summary);
            Ok(())
        })?;
        Ok(operation.into_iter().chain(reap(worker, flushes, |_, _| Ok(()))?).min())
    }

    fn arrived(&mut self, track: &Track, limit: u64) -> Result<u64> {
        let (worker, endpoint) = (self.worker(track), &self.station.flows[track.flow].endpoint);
        let (operation, mut queue) = (track.spec.operation, track.receives.borrow_mut());
        let is_posted = !matches!(operation, Operation::ActiveMessage | Operation::PutNotify);
        while is_posted && track.begun.get() < limit {
            let (number, options) = (track.begun.replace(track.begun.get() + 1), Options::new());
            let sink = Sink::new(track.slot(number), track.spec.size);
            let filter = TagFilter::exact(track.here.index.into());
            // SAFETY: The region outlives the workers, and a slot is read only once it is whole.
            let posted = unsafe {
                match operation {
                    Operation::Stream => raw::stream_receive(endpoint, sink, true, options),
                    _ => raw::tag_receive(worker, sink, filter, options),
                }
            };
            match posted? {
                Posted::Done(summary) => track.check_length(summary.length)?,
                Posted::Pending(token) => queue.push_back((number, token)),
            }
        }
        let oldest = reap(worker, &mut queue, |_, summary| track.check_length(summary.length))?;
        Ok(oldest.unwrap_or(track.begun.get()))
    }

    fn signal(&mut self, track: &Track, count: u64) -> Result<bool> {
        let header = [track.there.index.into(), count].map(u64::to_le_bytes);
        self.station.flows[track.flow].endpoint.try_am_send(SIGNAL, header.as_flattened(), &[])
    }

    fn poll(&mut self) -> Result<bool> {
        let events: usize = self.station.workers.iter().map(Worker::progress).sum();
        self.station.failure.get().cloned().map_or(Ok(events > 0), Err)
    }
}

#[inline(always)]
fn receive(track: &Track, message: ActiveMessage<'_>) -> Result<()> {
    let number = track.admit(message.len())?;
    if message.data().is_some() && !track.spec.checked {
        return Ok(());
    }
    let sink = Sink::new(track.slot(number), track.spec.size);
    // SAFETY: The region outlives the workers, and a slot is read only once it is whole.
    if let Posted::Pending(token) = unsafe { raw::am_receive(message, sink, Options::new()) }? {
        track.receives.borrow_mut().push_back((number, token));
    }
    Ok(())
}

/// Removes what has ended from the front of `queue`, and returns the first number that is left.
#[inline]
fn reap(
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

/// Leaves what an atomic operation fetched where a transport would have.
#[inline(always)]
fn keep_word(track: &Track, number: u64, summary: Summary) {
    if track.spec.checked && matches!(track.spec.operation, Operation::Atomic(_)) {
        // SAFETY: A slot is aligned, as long as a cache line, and at this end no peer's to write.
        unsafe { track.slot(number).cast::<u64>().write(summary.word) };
    }
}
