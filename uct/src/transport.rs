//! The traits that a transport implements. `examples/plugin` has a whole one.
//!
//! | Trait | One for each | Called from |
//! |---|---|---|
//! | [`Transport`] | plugin | any thread |
//! | [`MemoryDomain`] | device and context | any thread |
//! | [`Interface`] | device and worker | one thread at a time |
//! | [`Connector`] | interface | any thread, mostly the service thread |
//!
//! A transport offers what it does well, and answers [`Outcome::NoRoom`] instead of blocking.
//! `ucp` queues, retries, and emulates the rest over messages.
//!
//! Settings are read from the `Source` that the host passes, never from the environment. An `InvalidParam`
//! error from `devices` stops the program, and any other only rules the transport out. A parcel comes from
//! the wire, so check all of it. The log and the service thread are the host's: use `ucs::log_warn!` and
//! [`spawn`].
//!
//! # The contract
//!
//! | Subject | Rule |
//! |---|---|
//! | Blocking | Nothing blocks. Without room, answer `NoRoom` and do nothing. |
//! | Order | An endpoint's messages and notices arrive once each, in order, with their id and word. |
//! | `Done` | The buffers are free, and the message arrives with no further call by the sender. |
//! | `Later` | Such operations complete in order, and `Event::Completed` counts them. A short or packed send with `UNTRACKED` never answers this. |
//! | Holding back | A send with `MAY_WAIT` or `MORE` may wait until the next `progress`, `arm` or `flush`. |
//! | Caching | Optional. The host registers an operation's own buffer with `register_cached`, whose key may outlive the registration. It defaults to `register`. |
//! | GPU memory | Optional. `register_device` registers memory that the processor cannot reach, by a dmabuf or by its address. The host stages what a domain refuses, and gives no other transport such an address. |
//! | Lists | Optional, with `LISTS`. `put_list` and `get_list` move up to 1,000 blocks in any order, with one completion. After an error no buffer is in use, and the host tries the blocks one by one. With `SHARED_COPY`, the owner's host calls `help` when it is idle; a list must complete without that. |
//! | Fail-over | Optional, with `PROBE`. `probe` tests the path with no help from the peer's program, and the completion of a get or an atomic operation shows that all before it has arrived. |
//! | Encryption | Optional, with `SOCKET` and `ENCRYPT`. After `encrypt`, every byte on the socket passes through the host's cipher. Without it, a transport with sockets is left out when the host encrypts. |
//! | `flush` | Once it is complete, the peer's side holds everything, and this process may exit. |
//! | Limits | A send over a limit is `ExceedsLimit`, and the endpoint stays usable. |
//! | Gathered sends | Without `GATHER`, copy the parts and answer as for a packed send. The trait's own method does that. |
//! | `pack` | It may panic. Commit nothing until it has returned. |
//! | Loans | A delivered payload stays unchanged until the next `progress` or `arm`, or its endpoint's `close`. The host sends in the meantime. |
//! | Large messages | Show at least 64 bytes, and let the host fetch the rest with `read_body`. No later message is reported until it has. The host copies what `read_body` gives, unless `READ_BODY_IN_PLACE` is set. |
//! | Events | Check `Events::is_full` before adding one, and give every endpoint its turn. |
//! | Answers | Optional. The word given to `Events::expect_answer` stays writable until the next `close`, and only this end stores to it. The host stores its value back, to take the line. |
//! | Silence | A transport that cannot tell a broken path from a stopped peer reports `Silent` each second, and the host finds out. One with sockets reads `uct::socket::Keepalive`, and watches those that have bytes under way; the host has the kernel probe the idle ones. |
//! | `hang_up` | Deliver what has arrived, then report `Failed` once, with `hung_up()`, even if the peer's end stays open. |
//! | The peer's end | A transport with `SOCKET` or `REPORTS_CLOSE` reports `Failed` by itself once the peer has dropped its endpoint, and may tell it sooner through `is_connected`. For others the host finds that out, and calls `hang_up`. |
//! | `close` | On return no buffer is in use, and the endpoint has no further event. |
//! | `arm` | After `true`, the descriptor turns readable for an event or for room, and is quiet otherwise. |
//! | Remote memory | A bad range is `OutOfRange`, a missing permission `Rejected`, a revoked key `InvalidAddress`. Each fails that operation alone, except that with `KEY_FAULTS_ARE_FATAL` a revoked key fails the endpoint. `Extent` and `Mapping` make these checks. |
//! | Allocations | `Registration::memory` stays mapped, and is the host's to write, until the registration is dropped. The host refuses a range that is unmapped, unaligned, misplaced or of another length. |
//! | Descriptors | Make them close-on-exec, and hold them as `ucs::fork::Fd`, so that a forked child does not keep a connection alive. |

use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use ucs::config::{Description, Source};

pub use crate::abi::cipher::{Cipher, Records};
pub use crate::abi::host::{Background, spawn};
pub use crate::endpoints::Endpoints;
use crate::{
    Access, Atomic, Block, Buffer, Device, DmaBuffer, EndpointId, Envelope, Error, Events, Flags,
    Mapping, Message, Outcome, Parcel, Result,
};

/// A kind of transport: the root of a plugin.
pub trait Transport: 'static {
    /// The transport's name in `UCX_TLS`, in its file name and in its entry symbol.
    const NAME: &'static str;
    /// The transport's `UCX_*` settings. By custom their names start with its own.
    const SETTINGS: &'static [Description] = &[];

    /// What [`Self::open`] makes.
    type Domain: MemoryDomain;

    /// The devices on this host, as they would be under `settings`. An error says why there are
    /// none. An error with [`Status::InvalidParam`](crate::Status::InvalidParam) means a bad
    /// setting, and stops the program; after any other, the remaining transports go on.
    fn devices(settings: &dyn Source) -> Result<Vec<Device>>;

    /// Opens one of the [devices](Self::devices).
    fn open(device: &str, settings: &dyn Source) -> Result<Self::Domain>;
}

/// An open device: it makes interfaces, and opens memory to peers.
pub trait MemoryDomain: Send + Sync + 'static {
    /// What [`Self::open_interface`] makes.
    type Interface: Interface;

    /// Makes an interface. With `wakeup`, its owner may sleep without a time-out, so no wake-up
    /// may be lost. Without it, a rare one may be, if that makes the fast path faster.
    fn open_interface(&self, wakeup: bool, settings: &dyn Source) -> Result<Self::Interface>;

    /// Allocates zeroed, page-aligned memory that peers can reach, at `fixed` if that is given. The
    /// memory must stay mapped and writable until the registration is dropped.
    fn allocate(
        &self,
        length: usize,
        access: Access,
        fixed: Option<NonNull<u8>>,
    ) -> Result<Box<dyn Registration>> {
        let _ = (length, access, fixed);
        Err(unsupported("allocate memory"))
    }

    /// Allocates as [`Self::allocate`] does, in place of whatever is mapped at `address`. The range
    /// must be mapped at every moment, or another thread's `mmap` could take it.
    ///
    /// # Safety
    /// Nothing may still use what is mapped in that range.
    unsafe fn allocate_over(
        &self,
        length: usize,
        access: Access,
        address: NonNull<u8>,
    ) -> Result<Box<dyn Registration>> {
        let _ = (length, access, address);
        Err(unsupported("replace a mapping"))
    }

    /// Registers `memory` for access by peers.
    ///
    /// # Safety
    /// The memory must stay valid for `access` until the registration is dropped.
    unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Box<dyn Registration>> {
        let _ = (memory, access);
        Err(unsupported("register memory"))
    }

    /// Registers one operation's `memory`, for local use or for a peer to read. Unlike with
    /// [`Self::register`], the key may outlive the registration, so that a transport can cache it.
    ///
    /// # Safety
    /// As for [`Self::register`].
    unsafe fn register_cached(
        &self,
        memory: Buffer,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: The caller keeps the memory valid.
        unsafe { self.register(memory, access) }
    }

    /// Registers a GPU's `memory`, through `dmabuf` if that is given. The processor cannot reach such
    /// memory, so only the device may touch a buffer that has the registration's local key.
    ///
    /// # Safety
    /// As for [`Self::register`].
    unsafe fn register_device(
        &self,
        memory: Buffer,
        dmabuf: Option<DmaBuffer<'_>>,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        let _ = (memory, dmabuf, access);
        Err(unsupported("register GPU memory"))
    }

    /// Unpacks a remote key from [`Registration::pack_key`].
    fn unpack_key(&self, key: Parcel) -> Result<<Self::Interface as Interface>::RemoteKey> {
        let _ = key;
        Err(unsupported("reach remote memory"))
    }
}

/// Memory that peers can reach. Once it is dropped, their keys to it fail.
pub trait Registration: Send + Sync + 'static {
    /// The memory, with its local key if the device needs one.
    fn memory(&self) -> Buffer;

    /// Packs the remote key that gives a peer access.
    fn pack_key(&self) -> Result<Parcel>;
}

/// A peer's key. A transport with no remote memory uses [`Infallible`].
pub trait RemoteKey: Send + Sync + 'static {
    /// The memory, if it is mapped here. The host then reaches it with no call to the transport.
    fn mapping(&self) -> Option<&Mapping> {
        None
    }
}

impl RemoteKey for Infallible {}

/// The part of an interface that makes endpoints.
///
/// A connector is separate from the [`Interface`] so that a worker which is busy computing can be
/// connected to. The host carries the parcels: `offer` on one side, `accept` on the other, then
/// `complete` on the first. A transport that connects by interface address alone leaves them empty.
/// No step may block, and if one fails the host tries another transport.
pub trait Connector: Send + Sync + 'static {
    /// What the first side keeps while it waits for the answer.
    type Offer: Send + 'static;
    /// A connected endpoint, ready for [`Interface::attach`]. Messages may reach it before that.
    type Endpoint: Send + 'static;

    /// The interface's address, which peers learn before they connect.
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Fails, with the reason, if the interface at `address` is out of reach in a way that
    /// [`Reach`](crate::Reach) does not express.
    fn reaches(&self, address: &[u8]) -> Result<()> {
        let _ = address;
        Ok(())
    }

    /// Starts to connect to the interface at `address`.
    fn offer(&self, address: &[u8]) -> Result<(Self::Offer, Parcel)>;

    /// Answers an offer from the interface at `address`.
    fn accept(&self, address: &[u8], offer: Parcel) -> Result<(Self::Endpoint, Parcel)>;

    /// Finishes what [`Self::offer`] started.
    fn complete(&self, offer: Self::Offer, answer: Parcel) -> Result<Self::Endpoint>;

    /// Makes every byte on the socket of a new `endpoint` pass through `cipher`. Only a transport with
    /// [`Features::ENCRYPT`](crate::Features::ENCRYPT) is asked, and before [`Interface::attach`].
    fn encrypt(&self, endpoint: &mut Self::Endpoint, cipher: Cipher) -> Result<()> {
        let _ = (endpoint, cipher);
        Err(unsupported("encrypt"))
    }
}

/// One worker's use of a device: its endpoints, and the operations on them.
///
/// An error from a send means that the endpoint is broken, or that a limit in the capabilities was
/// passed. An error from `put`, `get` or `atomic` concerns that operation alone.
pub trait Interface: Send + 'static {
    /// What [`Self::connector`] makes.
    type Connector: Connector;
    /// What [`MemoryDomain::unpack_key`] makes.
    type RemoteKey: RemoteKey;

    /// A zero-copy replacement for [`Self::read_body`], whose bytes the host copies once more.
    const READ_BODY_IN_PLACE: Option<InPlaceRead<Self>> = None;

    /// Returns the part of this interface that makes endpoints. The host calls this once.
    fn connector(&self) -> Self::Connector;

    /// Puts `endpoint` into service under `id`.
    fn attach(
        &mut self,
        id: EndpointId,
        endpoint: <Self::Connector as Connector>::Endpoint,
    ) -> Result<()>;

    /// The peer is gone: deliver what has arrived, then report
    /// [`Event::Failed`](crate::Event::Failed), within a second or so of the last byte.
    #[doc(alias = "disconnect")]
    fn hang_up(&mut self, id: EndpointId);

    /// Whether the peer has not closed its endpoint, as far as can be told without a progress. The
    /// host asks before it gives a connection that the peer has made to a new endpoint.
    fn is_connected(&mut self, id: EndpointId) -> bool {
        let _ = id;
        true
    }

    /// Destroys the endpoint. On return, no buffer that it was given is in use.
    fn close(&mut self, id: EndpointId);

    /// Sends a copy of `payload`.
    #[inline]
    fn send_short(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<Outcome> {
        self.send_packed(id, envelope, payload.len(), |room| room.copy_from_slice(payload))
    }

    /// Sends `length` bytes that `pack` writes into the transport's own memory. If the answer is
    /// [`Outcome::NoRoom`], `pack` may or may not have run.
    #[doc(alias = "am_bcopy")]
    fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        let _ = (id, envelope, length, pack);
        Err(unsupported("send messages"))
    }

    /// Sends a copy of `header`, followed by `parts` from where they are. Without
    /// [`Features::GATHER`](crate::Features::GATHER) they are copied at once, as one packed send.
    ///
    /// # Safety
    /// The parts must stay readable until the send completes or the endpoint is closed.
    #[doc(alias = "am_zcopy")]
    unsafe fn send_gathered(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        header: &[u8],
        parts: &[Buffer],
    ) -> Result<Outcome> {
        self.send_packed(id, envelope, gathered_length(header, parts)?, |mut room| {
            for part in [Buffer::new(header.as_ptr(), header.len())].iter().chain(parts) {
                let place;
                (place, room) = room.split_at_mut(part.length);
                // SAFETY: The caller keeps the parts readable.
                unsafe { crate::copy(part.pointer, place.as_mut_ptr(), part.length) };
            }
        })
    }

    /// Moves what has arrived of a message's [remaining](crate::Message::remaining) bytes to the
    /// start of `into`, which is no longer than they are, and returns the count. If the endpoint
    /// has broken, that is 0, and `progress` reports the failure.
    fn read_body(&mut self, id: EndpointId, into: &mut [MaybeUninit<u8>]) -> Result<usize> {
        let _ = (id, into);
        Err(unsupported("deliver messages in parts"))
    }

    /// Writes `source` to the peer's `address`. A `notice` then reaches the peer as
    /// [`Event::Notified`](crate::Event::Notified), in order with messages.
    ///
    /// # Safety
    /// `source` must stay readable until the put completes or the endpoint is closed.
    unsafe fn put(
        &mut self,
        id: EndpointId,
        source: Buffer,
        target: Target<'_, Self::RemoteKey>,
        notice: Option<u32>,
    ) -> Result<Outcome> {
        let _ = (id, source, target, notice);
        Err(unsupported("put"))
    }

    /// Fills `destination` from the peer's memory.
    ///
    /// # Safety
    /// `destination` must stay writable until the get completes or the endpoint is closed.
    unsafe fn get(
        &mut self,
        id: EndpointId,
        destination: Buffer,
        target: Target<'_, Self::RemoteKey>,
    ) -> Result<Outcome> {
        let _ = (id, destination, target);
        Err(unsupported("get"))
    }

    /// Puts `blocks` as one operation, with one completion. Their bytes land in any order. After an
    /// error some may have landed, and no buffer is in use. [`check_list`] has the limits.
    ///
    /// # Safety
    /// The buffers must stay readable until the put completes or the endpoint is closed.
    unsafe fn put_list(
        &mut self,
        id: EndpointId,
        blocks: &[Block],
        key: &Self::RemoteKey,
        flags: Flags,
    ) -> Result<Outcome> {
        let _ = (id, blocks, key, flags);
        Err(unsupported("put lists"))
    }

    /// Gets `blocks`, as [`Self::put_list`] puts them.
    ///
    /// # Safety
    /// The buffers must stay writable until the get completes or the endpoint is closed.
    unsafe fn get_list(
        &mut self,
        id: EndpointId,
        blocks: &[Block],
        key: &Self::RemoteKey,
        flags: Flags,
    ) -> Result<Outcome> {
        let _ = (id, blocks, key, flags);
        Err(unsupported("get lists"))
    }

    /// Copies a part of the [shared](Flags::SHARED) list that the peer is putting or getting now, if
    /// there is one. The list completes without this call too.
    fn help(&mut self, id: EndpointId) {
        let _ = id;
    }

    /// Applies `atomic` to the peer's memory, and stores the word's earlier value in `fetched`.
    ///
    /// # Safety
    /// `fetched` must stay writable until the operation completes or the endpoint is closed.
    unsafe fn atomic(
        &mut self,
        id: EndpointId,
        atomic: &Atomic,
        target: Target<'_, Self::RemoteKey>,
        fetched: Option<NonNull<u64>>,
    ) -> Result<Outcome> {
        let _ = (id, atomic, target, fetched);
        Err(unsupported("do atomic operations"))
    }

    /// Makes the endpoint's earlier operations take effect before its later ones. The default
    /// suits a transport that never reorders them.
    fn fence(&mut self, id: EndpointId) -> Result<()> {
        let _ = id;
        Ok(())
    }

    /// An operation that completes once the peer's kernel, ring or adapter holds all that went
    /// before it, so that this process may exit. The default suits a transport where that is true
    /// of whatever it has accepted.
    fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        let _ = id;
        Ok(Outcome::Done)
    }

    /// Tests the path with no help from the peer's program: if that is broken, the endpoint fails or
    /// reports its silence. Unless it is [untracked](Flags::UNTRACKED), the probe is an operation that
    /// completes once the peer's side has answered.
    fn probe(&mut self, id: EndpointId, flags: Flags) -> Result<Outcome> {
        let _ = (id, flags);
        Err(unsupported("probe"))
    }

    /// Takes back the payloads that the last call lent, does the work that is due without
    /// blocking, and adds what has happened to `events`.
    fn progress(&mut self, events: &mut Events);

    /// The descriptor that the host sleeps on, if events can come by themselves. It never changes.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares for sleep. After `true`, the descriptor turns readable when there is an event, or
    /// room where there was none. `false` means that `progress` has work now.
    fn arm(&mut self) -> Result<bool>;
}

/// A function that does the work of [`Interface::read_body`] directly in the host's memory.
pub struct InPlaceRead<I: ?Sized>(pub(crate) ReadFunction<I>);

type ReadFunction<I> = unsafe fn(&mut I, EndpointId, Buffer) -> Result<usize>;

impl<I> InPlaceRead<I> {
    /// Wraps `read`, which the host calls with a writable buffer.
    ///
    /// # Safety
    /// `read` must initialise as many leading bytes as it returns, and write no others. A peer may
    /// write the buffer too, so `read` must make no reference to it.
    pub const unsafe fn new(read: ReadFunction<I>) -> Self {
        Self(read)
    }
}

/// The remote end of a put, get or atomic operation.
#[repr(C)]
#[derive(Debug)]
pub struct Target<'a, K> {
    /// The key to the memory. It may be dropped as soon as the call returns.
    pub key: &'a K,
    /// An address in the owner's address space.
    pub address: u64,
    /// How to carry the operation out.
    pub flags: Flags,
}

/// The error to report after [`Interface::hang_up`].
pub fn hung_up() -> Error {
    ucs::error!(ConnectionReset, "the peer closed the connection")
}

/// The error for a payload above the `limit` in the capabilities.
#[cold]
pub fn too_long(length: usize, limit: usize) -> Error {
    ucs::error!(ExceedsLimit, "a message of {length} bytes is above the limit of {limit}")
}

/// The payload's length of a gathered send, unless its header is too long.
#[inline]
pub fn gathered_length(header: &[u8], parts: &[Buffer]) -> Result<usize> {
    if header.len() > Message::MIN_START {
        return Err(too_long(header.len(), Message::MIN_START).context("the header"));
    }
    Ok(parts.iter().fold(header.len(), |sum, part| sum.saturating_add(part.length)))
}

/// Fails if a list has more than [`Block::MAX_LIST`] blocks, or more than `max_transfer` bytes.
pub fn check_list(blocks: &[Block], max_transfer: usize) -> Result<()> {
    let (count, lengths) = (blocks.len(), blocks.iter().map(|block| block.local.length));
    let length = lengths.fold(0, usize::saturating_add);
    if count > Block::MAX_LIST || length > max_transfer {
        return Err(ucs::error!(
            ExceedsLimit,
            "a list of {length} bytes in {count} blocks is too long"
        ));
    }
    Ok(())
}

/// The error for an operation that a transport lacks: "this transport cannot `what`".
pub fn unsupported(what: &str) -> Error {
    ucs::error!(Unsupported, "this transport cannot {what}")
}
