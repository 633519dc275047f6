//! The side of a put that owns the memory: applying what is queued, and revoking regions.
//!
//! A writer wakes the service thread with a datagram, unless its queue is watched. A queue is watched
//! while puts keep coming and a worker keeps progressing. The worker then applies them, and the
//! service thread looks only every [`PERIOD`], in case the worker has stopped.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use ucs::event::{Interest, Task, Wait};
use ucs::fork::{Fd, Process};
use ucs::{OsContext, Pages};
use uct::Result;
use uct::transport::{Background, spawn};

use crate::peer::Peer;
use crate::queue::{self, Queue};
use crate::share::Job;

const PERIOD: Duration = Duration::from_millis(1);

/// The offset in the guard page of the byte that a writer sets before its first put.
pub(crate) const NEW_WRITER: u64 = 8;

/// The queues of all peers that put to one context.
pub(crate) struct Inboxes {
    guard: Pages,
    lists: Mutex<Lists>,
    has_watched: AtomicBool,
    has_progressed: AtomicBool,
}

#[derive(Default)]
struct Lists {
    /// The open inboxes, by session.
    open: HashMap<u64, Arc<Inbox>>,
    /// Those of them whose writers have ever put. Revoking a region concerns no others.
    written: HashMap<u64, Arc<Inbox>>,
    /// The closed inboxes whose writers were still busy.
    closing: Vec<Arc<Inbox>>,
    /// The polled inboxes, each with its count of pushed bytes at the service thread's last run.
    watched: Vec<(Arc<Inbox>, u64)>,
}

struct Inbox {
    queue: Queue,
    file: Arc<Fd>,
    offset: u64,
    session: u64,
    /// The writer and its cookie, once the handshake has brought them.
    writer: std::sync::OnceLock<(Peer, [u64; 2])>,
    process: Process,
}

impl Inboxes {
    pub(crate) fn new() -> Result<Self> {
        let (lists, has_watched, has_progressed) = Default::default();
        Ok(Self { guard: guard_page()?, lists, has_watched, has_progressed })
    }

    /// Applies the puts of the watched queues, on a worker's thread.
    #[inline]
    pub(crate) fn progress(&self) {
        if !self.has_progressed.load(Ordering::Relaxed) {
            self.has_progressed.store(true, Ordering::Relaxed);
        }
        if self.has_watched.load(Ordering::Relaxed)
            && let Some(lists) = self.lists.try_lock()
        {
            lists.watched.iter().for_each(|(inbox, _)| lists.apply(inbox));
        }
    }

    /// Returns once no put can reach `region`, whose cookie has been cleared.
    pub(crate) fn revoke(&self, region: u64) {
        for inbox in self.written() {
            inbox.queue.control().epoch.fetch_add(1, Ordering::SeqCst);
            while inbox.queue.busy().load(Ordering::SeqCst) == region && inbox.has_live_writer() {
                std::thread::sleep(PERIOD / 10);
            }
            self.lists.lock().apply(&inbox);
        }
    }

    /// The inboxes that a put may be using. A writer that is missed here has yet to check its region.
    fn written(&self) -> Vec<Arc<Inbox>> {
        // SAFETY: The byte is inside the guard page.
        let has_new = unsafe { AtomicU8::from_ptr(self.guard.start().add(NEW_WRITER as usize)) };
        let Lists { open, written, closing, .. } = &mut *self.lists.lock();
        if has_new.swap(0, Ordering::SeqCst) != 0 {
            let new =
                open.iter().filter(|(_, it)| it.queue.control().has_writer.load(Ordering::SeqCst));
            written.extend(new.map(|(&session, inbox)| (session, Arc::clone(inbox))));
        }
        written.values().chain(&*closing).cloned().collect()
    }

    /// Applies queued puts on the service thread, and says whether any queue stays watched. The writers
    /// of the `woken` sessions have asked for that.
    fn serve(&self, woken: impl Iterator<Item = u64>) -> bool {
        let mut lists = self.lists.lock();
        for session in woken {
            let is_new = lists.watched.iter().all(|(other, _)| other.session != session);
            let inbox = lists.open.get(&session).filter(|_| is_new).cloned();
            lists.watched.extend(inbox.map(|inbox| (inbox, 0)));
        }
        let has_progressed = self.has_progressed.swap(false, Ordering::Relaxed);
        for (inbox, seen) in std::mem::take(&mut lists.watched) {
            let pushed = inbox.queue.pushed();
            if has_progressed && pushed != seen {
                lists.watched.push((Arc::clone(&inbox), pushed));
            } else {
                inbox.queue.control().is_watched.store(false, Ordering::SeqCst);
            }
            lists.apply(&inbox);
        }
        self.has_watched.store(!lists.watched.is_empty(), Ordering::Relaxed);
        !lists.watched.is_empty()
    }
}

impl Lists {
    /// Applies queued puts. Taking `self` ensures that the caller holds the lock.
    fn apply(&self, inbox: &Inbox) {
        // SAFETY: A writer pushes only while its region is live, and revoking a region applies what
        // waits before the memory is given back.
        unsafe { inbox.queue.apply() }
    }
}

impl Inbox {
    fn has_live_writer(&self) -> bool {
        self.writer.get().is_some_and(|&(peer, cookie)| !peer.has_exited(cookie))
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        if self.process.is_current() {
            // If this fails, the pages are freed when the file is closed.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(&*self.file, flags, self.offset, queue::SIZE as u64);
        }
    }
}

/// An endpoint's reference to its inbox. Dropping it closes the inbox to its writer.
pub(crate) struct OpenInbox {
    inbox: Arc<Inbox>,
    inboxes: Arc<Inboxes>,
}

impl OpenInbox {
    pub(crate) fn job(&self) -> &Job {
        self.inbox.queue.job()
    }

    pub(crate) fn set_writer(&self, peer: Peer, cookie: [u64; 2]) {
        self.inbox.writer.get_or_init(|| (peer, cookie));
    }
}

impl Drop for OpenInbox {
    fn drop(&mut self) {
        if !self.inbox.process.is_current() {
            return;
        }
        self.inbox.queue.control().session.store(0, Ordering::SeqCst);
        let mut lists = self.inboxes.lists.lock();
        lists.open.remove(&self.inbox.session);
        lists.written.remove(&self.inbox.session);
        lists.closing.push(Arc::clone(&self.inbox));
        let is_over = |inbox: &mut Arc<Inbox>| {
            inbox.queue.busy().load(Ordering::SeqCst) == 0 || !inbox.has_live_writer()
        };
        let over: Vec<_> = lists.closing.extract_if(.., is_over).collect();
        over.iter().for_each(|inbox| lists.apply(inbox));
    }
}

/// What a writer needs in order to find its queue at the target.
#[derive(Clone, Copy)]
pub(crate) struct InboxInfo {
    /// The target's descriptor for the file of queues, and this queue's offset in the file.
    pub file: u64,
    pub offset: u64,
    pub session: u64,
    /// The name of the socket that wakes the service thread.
    pub doorbell: u64,
    /// The target's addresses of the guard word and of the queue's busy word.
    pub guard_words: [u64; 2],
}

/// The resources with which a context receives puts. They live while it has a worker.
pub(crate) struct Service {
    pub inboxes: Arc<Inboxes>,
    /// One sparse file holds every queue. An offset in it is never reused.
    file: Arc<Fd>,
    length: Mutex<u64>,
    socket: Arc<Fd>,
    doorbell: u64,
    _task: Background,
}

impl Service {
    pub(crate) fn start(inboxes: &Arc<Inboxes>) -> Result<Self> {
        let file =
            fs::memfd_create("ucx-puts", MemfdFlags::CLOEXEC).or_cannot("make a memory file")?;
        let (file, doorbell) = (Arc::new(Fd::from(file)), ucs::random_u64());
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None);
        let socket = Arc::new(Fd::from(socket.or_cannot("make a Unix socket")?));
        net::bind(&*socket, &socket_address(doorbell)).or_cannot("bind a Unix socket")?;
        let inboxes = Arc::clone(inboxes);
        let task = spawn(ApplyTask { inboxes: Arc::clone(&inboxes), socket: Arc::clone(&socket) })?;
        Ok(Self { inboxes, file, length: Mutex::new(0), socket, doorbell, _task: task })
    }

    pub(crate) fn open_inbox(&self) -> Result<(OpenInbox, InboxInfo)> {
        let mut length = self.length.lock();
        let offset = *length;
        fs::ftruncate(&*self.file, offset + queue::SIZE as u64).or_cannot("grow a memory file")?;
        *length += queue::SIZE as u64;
        let (queue, session) = (Queue::map(&*self.file, offset)?, ucs::random_u64() | 1);
        queue.control().session.store(session, Ordering::SeqCst);
        queue.control().epoch.store(session, Ordering::SeqCst);
        let guard_words = [
            self.inboxes.guard.start().expose_provenance() as u64,
            queue.busy().as_ptr().expose_provenance() as u64,
        ];
        let (file, process) = (Arc::clone(&self.file), Process::current());
        let info = InboxInfo {
            file: file.as_raw_fd() as u64,
            offset,
            session,
            doorbell: self.doorbell,
            guard_words,
        };
        let inbox =
            Arc::new(Inbox { queue, file, offset, session, writer: Default::default(), process });
        self.inboxes.lists.lock().open.insert(session, Arc::clone(&inbox));
        Ok((OpenInbox { inbox, inboxes: Arc::clone(&self.inboxes) }, info))
    }

    /// Wakes the target's service thread to look at `inbox`.
    pub(crate) fn ring(&self, inbox: &InboxInfo) -> rustix::io::Result<()> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::sendto(
            &*self.socket,
            &inbox.session.to_ne_bytes(),
            flags,
            &socket_address(inbox.doorbell),
        )
        .map(drop)
    }
}

fn socket_address(doorbell: u64) -> SocketAddrUnix {
    let name = format!("ucx-rs-cma/{doorbell:016x}");
    SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short")
}

/// Maps a page that no other process has: its address is random, and no forked child inherits it.
pub(crate) fn guard_page() -> Result<Pages> {
    // The stack is at the top of the address space, whose size differs between kernels.
    let top = 1usize << std::ptr::from_ref(&ucs::random_u64()).addr().ilog2();
    let attempt = |_| {
        let address = (top / 2 + ucs::random_u64() as usize % top) & !(queue::SIZE - 1);
        Pages::new(1, NonNull::new(std::ptr::without_provenance_mut(address)))
    };
    let page = (1..8).map(attempt).find(Result::is_ok).unwrap_or_else(|| attempt(0))?;
    // Open MPI's OpenSHMEM takes each private, writable mapping below the program's end for
    // symmetric data, and crashes if its ranks have different numbers of those.
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: The page is ours, and holds nothing yet.
    unsafe { mm::mmap_anonymous(page.start().cast(), 1, access, flags) }
        .or_cannot("share a page")?;
    // SAFETY: The page is ours, and the advice changes nothing in this process.
    unsafe { mm::madvise(page.start().cast(), 1, Advice::LinuxDontFork) }
        .or_cannot("keep a page from children")?;
    Ok(page)
}

struct ApplyTask {
    inboxes: Arc<Inboxes>,
    socket: Arc<Fd>,
}

impl Task for ApplyTask {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        let receive = |_| {
            let mut session = [0; 8];
            net::recv(&*self.socket, &mut session, RecvFlags::DONTWAIT).ok()?;
            Some(u64::from_ne_bytes(session))
        };
        let deadline = self.inboxes.serve((0..64).map_while(receive)).then(|| now + PERIOD);
        Some(Wait { descriptor: Some((self.socket.as_raw_fd(), Interest::READ)), deadline })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_guard_page_does_not_look_like_a_programs_static_data() {
        let page = super::guard_page().unwrap();
        let start = format!("{:x}-", page.start().addr());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let line = maps.lines().find(|line| line.starts_with(&start)).unwrap();
        assert!(line.contains(" rw-s "), "{line}");
    }
}
