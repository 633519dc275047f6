//! The interface, and which request each of its operations becomes.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use ucs::event::{EventSet, Interest, Mailbox};
use uct::transport::{Interface, Target, gathered_length, hung_up, too_long};
use uct::{
    Access, Atomic, AtomicOperation, Buffer, Capabilities, EndpointId, Envelope, Error, Events,
    Features, Flags, Outcome, Result, Width,
};
use uct_verbs::sys::{ibv_send_wr_atomic, ibv_send_wr_rdma, ibv_wc};
use uct_verbs::{
    CompletionChannel, CompletionQueue, Port, RemoteKey, SharedReceiveQueue, Subscription,
    is_on_gpu, lkey,
};

use crate::atomic::Emulation;
use crate::connection::{Cause, Finish};
use crate::connector::{Endpoint, RcConnector, Shared};
use crate::flow::Class;
use crate::receiver::{BATCH, Receiver};
use crate::sender::Sender;
use crate::settings::Settings;
use crate::table::Table;
use crate::wire::WORD;
use crate::work_request::{Verb, WorkRequestBuilder};

/// The fields are dropped in order: the queue pairs are destroyed before their buffers.
pub(crate) struct RcInterface {
    pub table: Table,
    pub sender: Sender,
    pub receiver: Receiver,
    pub scratch: [ibv_wc; BATCH],
    /// Whether room was made outside a progress, so that the host must try again before it sleeps.
    pub has_new_room: bool,
    pub fatal: Option<Error>,
    descriptors: EventSet,
    pub channel: Arc<CompletionChannel>,
    pub device_events: Subscription,
    pub shared: Arc<Shared>,
    capabilities: Capabilities,
}

/// Unwraps an option that is `None` when there is no room.
macro_rules! or_no_room {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(Outcome::NoRoom),
        }
    };
}

impl RcInterface {
    pub(crate) fn new(port: &Arc<Port>, settings: Settings, limits: Capabilities) -> Result<Self> {
        let (channel, device_events) =
            (CompletionChannel::new(port)?, port.subscribe(settings.retry_time())?);
        let descriptors = EventSet::new()?;
        descriptors.add(&channel, 0, Interest::READ)?;
        descriptors.add(&device_events, 1, Interest::READ)?;
        let depth =
            if settings.shares_receives { settings.receive_buffers } else { settings.window };
        let receives =
            settings.shares_receives.then(|| SharedReceiveQueue::new(port, depth as u32));
        let shared = Arc::new(Shared {
            port: port.clone(),
            settings,
            send_completions: CompletionQueue::new(
                port,
                settings.send_completions,
                Some(&channel),
            )?,
            receive_completions: CompletionQueue::new(port, depth, Some(&channel))?,
            receives: receives.transpose()?,
            unattached: Default::default(),
            abandoned: Mailbox::new()?,
            ref_count: Arc::default(),
        });
        Ok(Self {
            table: Table::default(),
            sender: Sender::new(port, &settings)?,
            receiver: Receiver::new(&shared)?,
            scratch: Default::default(),
            has_new_room: false,
            fatal: None,
            descriptors,
            channel,
            device_events,
            shared,
            capabilities: limits,
        })
    }

    /// Starts a work request on the endpoint, or returns `None` if there is no room for one.
    #[inline]
    fn begin(&mut self, id: EndpointId, class: Class) -> Result<Option<WorkRequestBuilder<'_>>> {
        if self.sender.owner != Some(id) {
            self.post_chain();
        }
        let (sender, connection) = (&mut self.sender, self.table.get(id)?);
        if let Some(failure) = &connection.failure {
            return Err(failure.error.clone());
        }
        let has_room = connection.flow.admits(class)
            && connection.emulation.is_none()
            && sender.admits_operation(connection);
        Ok(has_room.then(|| WorkRequestBuilder::new(sender, connection, class)))
    }

    /// Checks the length of a message, and starts its work request.
    #[inline]
    fn begin_message(
        &mut self,
        id: EndpointId,
        length: usize,
    ) -> Result<Option<WorkRequestBuilder<'_>>> {
        match self.table.get(id)?.max_payload {
            limit if length > limit => Err(too_long(length, limit)),
            _ => self.begin(id, Class::Message),
        }
    }

    /// Checks a put or a get, and gives its remote end and its flags.
    #[inline]
    fn transfer(
        &self,
        local: &Buffer,
        target: &Target<'_, RemoteKey>,
        need: Access,
    ) -> Result<(ibv_send_wr_rdma, Flags)> {
        let rkey = target.key.rkey(target.address, local.length, need)?;
        let Capabilities { max_packed, max_transfer, .. } = self.capabilities;
        let (limit, kind) = match lkey(local) {
            Some(_) => (max_transfer, "a transfer"),
            None => (max_packed, "a transfer with unregistered memory"),
        };
        if local.length > limit {
            return Err(too_long(local.length, limit).context(kind));
        }
        // A doorbell is cheap next to a long transfer, and holding it back would idle the link.
        let flags = if local.length > max_packed { Flags::empty() } else { target.flags };
        Ok((ibv_send_wr_rdma { remote_addr: target.address, rkey }, flags))
    }

    #[inline]
    fn require(&self, feature: Features, what: &str) -> Result<()> {
        match self.capabilities.features.contains(feature) {
            true => Ok(()),
            false => Err(ucs::error!(Unsupported, "{} has no {what}", self.shared.port.name())),
        }
    }
}

impl Interface for RcInterface {
    type Connector = RcConnector;
    type RemoteKey = RemoteKey;

    fn connector(&self) -> RcConnector {
        RcConnector(self.shared.clone())
    }

    fn attach(&mut self, id: EndpointId, endpoint: Endpoint) -> Result<()> {
        // Handle older device events first, so that they cannot fail the new endpoint.
        self.poll_async_events();
        if let Some(error) = &self.fatal {
            return Err(error.clone());
        }
        let connection = endpoint.into_connection(&self.shared)?;
        let number = connection.pair.number();
        self.table.insert(id, *connection);
        let adopted = self.receiver.adopt(number);
        self.fail_on_error(adopted);
        Ok(())
    }

    fn hang_up(&mut self, id: EndpointId) {
        self.post_chain();
        if let Ok(connection) = self.table.get(id) {
            connection.fail(hung_up(), Cause::Known, &mut self.sender.pending);
            // Requests that have not arrived now fail. The completion of one more shows whether the
            // unsignalled ones arrived, so that a flush can succeed after the peer's close.
            let has_room =
                connection.flow.admits(Class::OneSided) && self.sender.admits_operation(connection);
            if has_room
                && connection.will_flush
                && !connection.records.is_empty()
                && connection.drain_wr_id.is_none()
            {
                connection.drain_wr_id =
                    Some(connection.oldest.wrapping_add(connection.records.len() as u64));
                let _ = WorkRequestBuilder::new(&mut self.sender, connection, Class::OneSided)
                    .post_marker(Flags::empty());
            }
        }
    }

    fn close(&mut self, id: EndpointId) {
        self.post_chain();
        if let Some(connection) = self.table.remove(id) {
            self.start_teardown(connection);
        }
    }

    #[inline]
    fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        let mut builder = or_no_room!(self.begin_message(id, length)?);
        let (word, payload) = or_no_room!(builder.room(WORD + length)).split_at_mut(WORD);
        word.copy_from_slice(&envelope.word.to_le_bytes());
        pack(payload);
        builder.submit(Verb::Send { id: envelope.id }, envelope.flags)
    }

    unsafe fn send_gathered(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        header: &[u8],
        parts: &[Buffer],
    ) -> Result<Outcome> {
        let length = gathered_length(header, parts)?;
        let parts = parts.iter().filter(|part| part.length > 0);
        let keyed = parts.clone().filter_map(|part| Some((*part, lkey(part)?)));
        let count = parts.clone().count();

        // A message fits in a buffer, so what the device cannot gather is copied.
        if count >= self.shared.settings.parts
            || keyed.clone().count() < count
            || length <= self.table.get(id)?.max_inline.saturating_sub(WORD)
        {
            return self.send_packed(id, envelope, length, |room| {
                room[..header.len()].copy_from_slice(header);
                parts.fold(header.len(), |offset, part| {
                    // SAFETY: The caller keeps the parts readable, and the room fits all of them.
                    unsafe { uct::copy(part.pointer, room[offset..].as_mut_ptr(), part.length) };
                    offset + part.length
                });
            });
        }
        let mut builder = or_no_room!(self.begin_message(id, length)?);
        let (word, rest) = or_no_room!(builder.pooled_room(WORD + header.len())).split_at_mut(WORD);
        word.copy_from_slice(&envelope.word.to_le_bytes());
        rest.copy_from_slice(header);
        keyed.for_each(|(part, lkey)| builder.add_zero_copy(part, lkey));
        builder.submit(Verb::Send { id: envelope.id }, envelope.flags)
    }

    #[inline]
    unsafe fn put(
        &mut self,
        id: EndpointId,
        source: Buffer,
        target: Target<'_, RemoteKey>,
        notice: Option<u32>,
    ) -> Result<Outcome> {
        let (target, flags) = self.transfer(&source, &target, Access::WRITE)?;
        let class = if notice.is_some() { Class::Notice } else { Class::OneSided };
        let mut builder = or_no_room!(self.begin(id, class)?);
        let is_inline = source.length <= builder.connection.max_inline && !is_on_gpu(&source);
        match lkey(&source).filter(|_| !is_inline) {
            Some(lkey) => builder.add_zero_copy(source, lkey),
            None => {
                let room = or_no_room!(builder.room(source.length));
                // SAFETY: The caller keeps the source readable, and the room has its length.
                unsafe { uct::copy(source.pointer, room.as_mut_ptr(), room.len()) };
            }
        }
        builder.submit(Verb::Write { target, notice }, flags)
    }

    unsafe fn get(
        &mut self,
        id: EndpointId,
        destination: Buffer,
        target: Target<'_, RemoteKey>,
    ) -> Result<Outcome> {
        self.require(Features::GET, "RDMA reads")?;
        let (target, flags) = self.transfer(&destination, &target, Access::READ)?;
        let mut builder = or_no_room!(self.begin(id, Class::OneSided)?);
        let Buffer { pointer, length, .. } = destination;
        let Some(start) = NonNull::new(pointer).filter(|_| length > 0) else {
            return Ok(Outcome::Done);
        };
        match lkey(&destination) {
            Some(lkey) => builder.add_zero_copy(destination, lkey),
            None => or_no_room!(builder.fetch(length, Finish::CopyOut(start, length as u32))),
        }
        builder.submit(Verb::Read(target), flags)
    }

    unsafe fn atomic(
        &mut self,
        id: EndpointId,
        atomic: &Atomic,
        Target { key, address, flags }: Target<'_, RemoteKey>,
        fetched: Option<NonNull<u64>>,
    ) -> Result<Outcome> {
        match atomic.width {
            Width::U32 => self.require(Features::ATOMIC32, "32-bit atomic operations")?,
            Width::U64 => self.require(Features::ATOMIC64, "atomic operations")?,
        }
        let size = atomic.width as usize;
        let rkey = key.rkey(address, size, Access::all())?;
        if !address.is_multiple_of(size as u64) {
            return Err(ucs::error!(InvalidParam, "{address:#x} is not aligned to {size} bytes"));
        }
        let mut builder = or_no_room!(self.begin(id, Class::OneSided)?);
        let word = |compare_add, swap| ibv_send_wr_atomic {
            remote_addr: address,
            compare_add,
            swap,
            rkey,
        };
        let verb = match atomic.operation {
            AtomicOperation::Add => Verb::Add(word(atomic.value, 0)),
            AtomicOperation::CompareSwap => Verb::CompareSwap(word(atomic.compare, atomic.value)),
            _ => {
                let (last_address, last_value) = builder.connection.last_word;
                let guess = if last_address == address { last_value } else { 0 };
                return builder.emulate(Emulation::new(*atomic, address, rkey, guess), fetched);
            }
        };
        or_no_room!(
            builder.fetch(8, fetched.map_or(Finish::Nothing, |to| Finish::CopyOut(to.cast(), 8)))
        );
        builder.submit(verb, flags)
    }

    /// A connection keeps its order, except that a read or an atomic may be overtaken.
    fn fence(&mut self, id: EndpointId) -> Result<()> {
        let connection = self.table.get(id)?;
        connection.is_fenced = connection.awaited > 0;
        Ok(())
    }

    fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        // If requests are held back, the last one can still be signalled for the flush.
        self.sender.must_signal |= self.sender.owner == Some(id) && self.sender.chained > 0;
        self.post_chain();
        if self.table.get(id)?.failure.is_some() {
            self.poll_sends();
        }
        let connection = self.table.get(id)?;
        if !connection.lost_operation && connection.emulation.is_none() {
            match connection.records.iter_mut().rfind(|it| it.class != Class::Acknowledgement) {
                None => return Ok(Outcome::Done),
                Some(last) if connection.failure.is_none() && connection.flow.ends_in_signal() => {
                    last.operations += 1;
                    connection.awaited += 1;
                    return Ok(Outcome::Later);
                }
                Some(_) => {}
            }
        }
        or_no_room!(self.begin(id, Class::OneSided)?).post_marker(Flags::empty())
    }

    fn probe(&mut self, id: EndpointId, flags: Flags) -> Result<Outcome> {
        or_no_room!(self.begin(id, Class::OneSided)?).post_marker(flags & Flags::UNTRACKED)
    }

    #[inline]
    fn progress(&mut self, events: &mut Events) {
        self.advance(events);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptors.as_fd())
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.prepare_to_sleep())
    }
}
