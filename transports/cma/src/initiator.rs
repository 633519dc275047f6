//! The side of a put or a get that starts it.
//!
//! The kernel may copy a word byte by byte, so a small put goes through the [queue](crate::queue),
//! and the target stores it. Anything else is a system call, once the queue is empty.

use std::collections::VecDeque;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use rustix::io::Errno;
use ucs::Pages;
use uct::transport::hung_up;
use uct::{Block, Buffer, Outcome, Result};

use crate::CmaKey;
use crate::backoff::Backoff;
use crate::peer::Peer;
use crate::queue::{self, MAX_QUEUED, Queue};
use crate::share::block;
use crate::target::{InboxInfo, NEW_WRITER, Service, guard_page};

pub(crate) struct Initiator {
    pub peer: Peer,
    /// The cookie of the peer's interface, which is intact for as long as that can help.
    cookie: [u64; 2],
    target: InboxInfo,
    /// The queue is mapped at the first put or shared list.
    queue: Option<Result<Queue>>,
    /// The outcome of telling the target that this side puts.
    announcement: Option<Result<()>>,
    /// Whether a wake-up is due, for which the socket had no room.
    must_ring: bool,
    /// For each operation that answered `Later`, the count of applied bytes that completes it.
    unfinished: VecDeque<u64>,
    /// The list of which the target is still copying a chunk, with whether it is a put.
    awaited: Option<(CmaKey, bool)>,
    /// The page with which the target's share of a list begins. The first shared list maps it.
    guard: Option<Pages>,
    backoff: Backoff,
}

impl Initiator {
    pub(crate) fn new(peer: Peer, cookie: [u64; 2], target: InboxInfo) -> Self {
        let (queue, announcement, must_ring, unfinished, awaited, guard, backoff) =
            Default::default();
        Self {
            peer,
            cookie,
            target,
            queue,
            announcement,
            must_ring,
            unfinished,
            awaited,
            guard,
            backoff,
        }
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
        if source.length > MAX_QUEUED {
            // As a block of its own, the last byte lands last.
            let (start, last) = (source.pointer.expose_provenance() as u64, source.length - 1);
            let blocks = [
                block(start, address, last),
                block(start + last as u64, address.wrapping_add(last as u64), 1),
            ];
            // SAFETY: The blocks make up the source.
            return unsafe { self.transfer(service, &blocks, key, true, false) };
        }
        if self.awaited.is_some() {
            return Ok(Outcome::NoRoom);
        }
        self.announce(service)?;
        // SAFETY: The caller keeps the source readable.
        if !self.while_live(key, |queue| Ok(unsafe { queue.push(source, address) }))? {
            return Ok(Outcome::NoRoom);
        }
        let is_watched = &self.open()?.control().is_watched;
        let is_first =
            !is_watched.load(Ordering::SeqCst) && !is_watched.swap(true, Ordering::SeqCst);
        self.must_ring |= is_first;
        self.ring(service);
        Ok(if self.must_ring { self.flush() } else { Outcome::Done })
    }

    /// Puts or gets a list with system calls. If it `is_shared`, the target may copy a part.
    ///
    /// # Safety
    /// The local buffers must stay valid until the list completes, and the remote ranges be inside
    /// the key's.
    pub(crate) unsafe fn transfer(
        &mut self,
        service: &Service,
        blocks: &[Block],
        key: &CmaKey,
        is_put: bool,
        is_shared: bool,
    ) -> Result<Outcome> {
        if self.awaited.is_some() || !self.is_drained() {
            return Ok(Outcome::NoRoom);
        }
        if is_put {
            self.announce(service)?;
        }
        let is_shared = is_shared
            && self.open().is_ok_and(|queue| !queue.job().has_failed() && !queue.is_closed());
        let is_declined = is_shared && !self.backoff.shares();
        if is_declined {
            self.open()?.job().decline();
        }
        let is_shared = is_shared && !is_declined;
        if is_shared && self.guard.is_none() {
            self.guard = guard_page().ok();
        }
        let (true, Some(job), Some(guard)) = (is_shared, self.queue().map(Queue::job), &self.guard)
        else {
            // SAFETY: The caller keeps the blocks valid.
            return unsafe { self.copy(blocks.iter().copied(), key, is_put) }
                .map(|()| Outcome::Done);
        };
        job.post(blocks, key.cookie[1], is_put, guard);
        let mut copied = 0;
        while let Some(chunk) = job.claim_front() {
            copied = chunk.end;
            // SAFETY: The chunk is a part of the caller's blocks.
            if let Err(error) = unsafe { self.copy(job.blocks(chunk), key, is_put) } {
                self.abandon_list();
                return Err(error);
            }
        }
        let (length, is_in_use) = (job.length(), job.is_in_use());
        self.backoff.record(length.saturating_sub(copied), length);
        if !is_in_use {
            return self.mend(key, is_put).map(|()| Outcome::Done);
        }
        self.awaited = Some((key.duplicate(), is_put));
        Ok(self.flush())
    }

    /// # Safety
    /// The local buffers must be valid, and the remote ranges inside the key's.
    unsafe fn copy(
        &self,
        blocks: impl Iterator<Item = Block>,
        key: &CmaKey,
        is_put: bool,
    ) -> Result<()> {
        // SAFETY: The caller keeps the blocks valid.
        unsafe {
            match is_put {
                true => self.while_live(key, |_| self.peer.write(blocks, self.target.guard_words)),
                false => self.peer.read(blocks, key.cookie),
            }
        }
    }

    /// Ends the last shared list, and copies it again if the target has failed at its part.
    fn mend(&self, key: &CmaKey, is_put: bool) -> Result<()> {
        let queue = self.queue().ok_or_else(hung_up)?;
        let (job, has_failed) = (queue.job(), queue.job().has_failed());
        // A target that closes the queue frees its pages, and the zeros look like a finished list.
        if queue.is_closed() {
            return Err(hung_up());
        }
        if !has_failed {
            return Ok(());
        }
        // SAFETY: The list has not completed, so its buffers are valid.
        unsafe { self.copy(job.blocks(0..job.length()), key, is_put) }?;
        if queue.is_closed() { Err(hung_up()) } else { Ok(()) }
    }

    /// Returns once the target can no longer touch the buffers of the last list.
    fn abandon_list(&mut self) {
        if let Some(Ok(queue)) = &self.queue {
            queue.job().abandon(self.peer, self.cookie, &mut self.guard);
        }
    }

    /// Runs `write` unless the key's region is revoked. The target does not revoke it meanwhile.
    fn while_live<T>(&self, key: &CmaKey, write: impl FnOnce(&Queue) -> Result<T>) -> Result<T> {
        let queue = self.queue().ok_or_else(hung_up)?;
        queue.busy().store(key.cookie[1], Ordering::SeqCst);
        let result = check_live(queue, self.peer, key).and_then(|()| write(queue));
        queue.busy().store(0, Ordering::Release);
        result
    }

    /// Whether the target has applied every queued put, and copied its part of any list.
    pub(crate) fn is_drained(&self) -> bool {
        self.queue().is_none_or(|queue| {
            queue.applied() >= queue.pushed()
                && !(self.awaited.is_some() && queue.job().is_in_use())
        })
    }

    pub(crate) fn flush(&mut self) -> Outcome {
        let is_done = self.awaited.is_none() && self.is_drained();
        let Some(queue) = self.queue().filter(|_| !is_done) else { return Outcome::Done };
        self.unfinished.push_back(queue.pushed());
        Outcome::Later
    }

    /// Returns the number of operations that have completed. After an error, none ever does.
    pub(crate) fn progress(&mut self, service: &Service) -> Result<u64> {
        self.ring(service);
        if let Some((key, is_put)) = &self.awaited {
            if !self.is_drained() {
                return Ok(0);
            }
            self.mend(key, *is_put)?;
            self.awaited = None;
        }
        let applied = self.queue().map_or(0, Queue::applied);
        Ok(std::iter::from_fn(|| self.unfinished.pop_front_if(|end| *end <= applied)).count()
            as u64)
    }

    pub(crate) fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    fn ring(&mut self, service: &Service) {
        self.must_ring = self.must_ring && service.ring(&self.target) == Err(Errno::AGAIN);
    }

    /// Tells the target, once, that its revocations must look at this queue.
    fn announce(&mut self, service: &Service) -> Result<()> {
        let outcome = self.announcement.take().unwrap_or_else(|| self.try_announce(service));
        self.announcement.insert(outcome).clone()
    }

    fn try_announce(&mut self, service: &Service) -> Result<()> {
        if let Err(error @ Errno::CONNREFUSED) = service.ring(&self.target) {
            return Err(unsupported(self.peer, &error));
        }
        self.open()?.control().has_writer.store(true, Ordering::SeqCst);
        let words @ [guard, _] = self.target.guard_words;
        let flag = Block { local: Buffer::new(&1, 1), address: guard.wrapping_add(NEW_WRITER) };
        // SAFETY: The source is a constant.
        unsafe { self.peer.write([flag], words) }
    }

    fn open(&mut self) -> Result<&Queue> {
        let queue = self.queue.get_or_insert_with(|| map_queue(self.peer, &self.target));
        queue.as_ref().map_err(Clone::clone)
    }

    fn queue(&self) -> Option<&Queue> {
        self.queue.as_ref()?.as_ref().ok()
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        if self.awaited.is_some() {
            self.abandon_list();
        }
    }
}

/// Fails if the target has closed the queue or revoked the region. The key is checked anew only if
/// the target has revoked some region since its last use.
fn check_live(queue: &Queue, peer: Peer, key: &CmaKey) -> Result<()> {
    if queue.is_closed() {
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
fn map_queue(peer: Peer, target: &InboxInfo) -> Result<Queue> {
    let unsupported = |why: &dyn std::fmt::Display| unsupported(peer, why);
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
    Queue::map(file, target.offset).map_err(|error| unsupported(&error))
}

fn unsupported(Peer(pid): Peer, why: &dyn std::fmt::Display) -> uct::Error {
    ucs::error!(Unsupported, "cannot put to process {pid}: {why}")
}
