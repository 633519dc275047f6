//! The side of a put that has the data.
//!
//! The kernel may copy a word byte by byte, so a small put goes through the [queue](crate::queue),
//! and the target stores it. A larger one is written directly, once the queue is empty.

use std::collections::VecDeque;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use rustix::io::Errno;
use uct::transport::hung_up;
use uct::{Buffer, Outcome, Result};

use crate::CmaKey;
use crate::peer::Peer;
use crate::queue::{self, MAX_QUEUED, Queue};
use crate::target::{InboxInfo, NEW_WRITER, Service};

pub(crate) struct Writer {
    pub peer: Peer,
    target: InboxInfo,
    /// The queue is mapped at the first put.
    queue: Option<Result<Queue>>,
    /// Whether a wake-up is due, for which the socket had no room.
    must_ring: bool,
    /// For each operation that answered `Later`, the count of applied bytes that completes it.
    unfinished: VecDeque<u64>,
}

impl Writer {
    pub(crate) fn new(peer: Peer, target: InboxInfo) -> Self {
        Self { peer, target, queue: None, must_ring: false, unfinished: VecDeque::new() }
    }

    /// # Safety
    /// `source` must be readable, and its range inside the key's.
    pub(crate) unsafe fn put(
        &mut self,
        service: &Service,
        source: Buffer,
        key: &CmaKey,
        address: u64,
    ) -> Result<Outcome> {
        let is_queued = source.length <= MAX_QUEUED;
        if !is_queued && !self.is_drained() {
            return Ok(Outcome::NoRoom);
        }
        let (peer, target) = (self.peer, self.target);
        let queue = self.queue.get_or_insert_with(|| open(peer, &target, service));
        let queue = queue.as_ref().map_err(Clone::clone)?;

        queue.busy().store(key.cookie[1], Ordering::SeqCst);
        // SAFETY: The caller keeps the source readable.
        let had_room = check_live(queue, peer, key).and_then(|()| unsafe {
            match is_queued {
                true => Ok(queue.push(source, address)),
                false => peer.write(source, address, target.guard_words).map(|()| true),
            }
        });
        queue.busy().store(0, Ordering::Release);
        if !had_room? {
            return Ok(Outcome::NoRoom);
        }

        let is_watched = &queue.control().is_watched;
        if is_queued && !is_watched.load(Ordering::SeqCst) {
            self.must_ring |= !is_watched.swap(true, Ordering::SeqCst);
        }
        self.ring(service);
        Ok(if self.must_ring { self.flush() } else { Outcome::Done })
    }

    /// Whether every queued put has landed.
    pub(crate) fn is_drained(&self) -> bool {
        self.queue().is_none_or(|queue| queue.applied() >= queue.pushed())
    }

    pub(crate) fn flush(&mut self) -> Outcome {
        let Some(queue) = self.queue().filter(|_| !self.is_drained()) else { return Outcome::Done };
        self.unfinished.push_back(queue.pushed());
        Outcome::Later
    }

    /// Returns the number of operations that have completed.
    pub(crate) fn progress(&mut self, service: &Service) -> u64 {
        self.ring(service);
        let applied = self.queue().map_or(0, Queue::applied);
        std::iter::from_fn(|| self.unfinished.pop_front_if(|end| *end <= applied)).count() as u64
    }

    pub(crate) fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    fn ring(&mut self, service: &Service) {
        self.must_ring = self.must_ring && service.ring(&self.target) == Err(Errno::AGAIN);
    }

    fn queue(&self) -> Option<&Queue> {
        self.queue.as_ref()?.as_ref().ok()
    }
}

/// Fails if the target has closed the queue or revoked the region. The key is checked anew only if
/// the target has revoked some region since its last use.
fn check_live(queue: &Queue, peer: Peer, key: &CmaKey) -> Result<()> {
    if queue.control().session.load(Ordering::SeqCst) == 0 {
        return Err(hung_up());
    }
    let epoch = queue.control().epoch.load(Ordering::SeqCst);
    if key.checked_at.load(Ordering::Relaxed) != epoch {
        Peer::probe(peer.0 as u64, key.cookie)?;
        key.checked_at.store(epoch, Ordering::Relaxed);
    }
    Ok(())
}

/// Opens the target's file through `/proc`, so that a peer which never puts costs no descriptor.
fn open(peer: Peer, target: &InboxInfo, service: &Service) -> Result<Queue> {
    let unsupported = |why: &dyn std::fmt::Display| {
        ucs::error!(Unsupported, "cannot put to process {}: {why}", peer.0)
    };
    if let Err(error @ Errno::CONNREFUSED) = service.ring(target) {
        return Err(unsupported(&error));
    }
    let path = format!("/proc/{}/fd/{}", peer.0, target.file);
    // Opening any other kind of file, in a process that has taken over the PID, could have an effect.
    if !std::fs::read_link(&path)
        .is_ok_and(|name| name.to_string_lossy().starts_with("/memfd:ucx-puts"))
    {
        return Err(unsupported(&"its queue is not in /proc"));
    }
    let file = std::fs::File::options()
        .read(true)
        .write(true)
        .open(path)
        .map_err(|error| unsupported(&error))?;
    let (mut session, mut last) = ([0; 8], [0]);
    let read = file.read_exact_at(&mut session, target.offset).and_then(|()| {
        file.read_exact_at(&mut last, target.offset.saturating_add(queue::SIZE as u64 - 1))
    });
    if read.is_err() || u64::from_ne_bytes(session) != target.session {
        return Err(hung_up());
    }
    let queue = Queue::map(file, target.offset).map_err(|error| unsupported(&error))?;
    queue.control().has_writer.store(true, Ordering::SeqCst);
    let flag = target.guard_words[0].wrapping_add(NEW_WRITER);
    // SAFETY: The source is a constant.
    unsafe { peer.write(Buffer::new(&1, 1), flag, target.guard_words) }.map(|()| queue)
}
