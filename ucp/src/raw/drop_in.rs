//! What the C library needs in order to behave as UCX does, where the Rust API behaves otherwise.

use std::net::SocketAddr;

use super::{Options, Posted, Summary};
use crate::engine::connection::UNUSED;
use crate::engine::proto::close::ClosePolicy;
use crate::engine::proto::rma::{self, Wait};
use crate::engine::proto::stream;
use crate::memory::PackedKey;
use crate::report::EndpointReport;
pub use crate::wireup::EndpointOptions;
use crate::{
    Access, Address, ConnectionRequest, Context, Endpoint, Error, Region, RemoteKey, Result, Worker,
};

/// The length of the worker's address. Unlike taking the address, this opens no port.
pub fn address_length(worker: &Worker) -> usize {
    worker.address.as_bytes().len()
}

/// See [`Worker::connect`].
pub fn connect(worker: &Worker, peer: &Address, options: EndpointOptions) -> Result<Endpoint> {
    Endpoint::owner(&worker.shared, |engine| engine.connect(peer, options))
}

/// Sets a handler as [`Endpoint::on_failure`] does, but leaves an unused endpoint without a connection.
pub fn on_failure_once_used(
    endpoint: &Endpoint,
    handler: impl FnOnce(Error) + 'static,
) -> Result<()> {
    let mut engine = endpoint.shared.engine()?;
    let id = endpoint.update_id(&mut engine);
    engine.set_failure_handler(id, Box::new(handler));
    Ok(())
}

/// Has an unused endpoint start to connect, and does not wait.
pub fn connect_now(endpoint: &Endpoint) -> Result<()> {
    endpoint.shared.engine().map(|mut engine| endpoint.start_connecting(&mut engine))
}

/// See [`Worker::dial`].
pub fn dial(worker: &Worker, server: SocketAddr, options: EndpointOptions) -> Result<Endpoint> {
    Endpoint::owner(&worker.shared, |engine| engine.dial(server, None, options))
}

/// See [`Worker::accept`].
pub fn accept(
    worker: &Worker,
    request: ConnectionRequest,
    options: EndpointOptions,
) -> Result<Endpoint> {
    Endpoint::owner(&worker.shared, |engine| engine.accept((request.0, request.1), options))
}

/// Closes as [`Endpoint::close`] does, but does not wait for a send to be matched. The peer can
/// still receive such a send, for as long as this worker progresses.
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn close(mut endpoint: Endpoint, options: Options) -> Result<Posted> {
    if endpoint.discard_if_unused(false) {
        return Ok(Posted::Done(Summary::default()));
    }
    endpoint.begin_close(ClosePolicy::LeaveUnmatched, options)
}

/// Unpacks a key as [`Endpoint::unpack_key`] does, but waits only briefly for the peer. If the peer
/// has yet to answer, the operations that use the key wait for it.
pub fn unpack_key(endpoint: &Endpoint, packed: &[u8]) -> Result<RemoteKey> {
    let (packed, mut engine) = (PackedKey::from_bytes(packed)?, endpoint.shared.engine()?);
    // OpenSHMEM unpacks a key of every rank at its start.
    let id = endpoint.update_id(&mut engine);
    if engine.is_unused_and_remote(id) {
        return rma::unpack_key(&mut engine, id, packed);
    }
    drop(engine);
    endpoint.unpack_key_briefly(packed)
}

/// Waits briefly for the owner of an unresolved key to answer.
pub fn resolve(endpoint: &Endpoint, key: &RemoteKey) -> Result<()> {
    let mut engine = endpoint.shared.engine()?;
    // Nothing of another host can be mapped.
    if endpoint.update_id(&mut engine) < UNUSED {
        rma::await_briefly(&mut engine, endpoint.connection(), Wait::Key(&key.0));
    }
    Ok(())
}

/// Whether the key's lanes, and any mapping, are known.
pub fn is_resolved(key: &RemoteKey) -> bool {
    key.0.routes.get().is_some()
}

/// The ids of the key's connection and region, by which two keys can be compared.
pub fn identity(key: &RemoteKey) -> (u64, u64) {
    (key.0.connection, key.0.region)
}

/// The [report](Endpoint::report) of an endpoint or, until that has connected, of the lanes that it
/// will ask for. A client has none until it is accepted.
pub fn report(endpoint: &Endpoint) -> Result<Option<EndpointReport>> {
    let mut engine = endpoint.engine()?;
    rma::await_briefly(&mut engine, endpoint.connection(), Wait::Connection);
    engine.expected_report(endpoint.connection())
}

/// Calls the callback of `options` with `summary` in the next progress.
///
/// # Safety
/// The callback must be safe to call.
pub unsafe fn complete_later(
    worker: &Worker,
    summary: Result<Summary>,
    options: Options,
) -> Result<()> {
    worker.shared.engine().map(|mut engine| engine.call_back_later(options, summary))
}

/// Whether the connection has ended without losing anything that the program sent.
pub fn has_failed_idle(endpoint: &Endpoint) -> bool {
    endpoint.shared.peek().is_ok_and(|mut engine| {
        let id = endpoint.update_id(&mut engine);
        engine.has_ended_without_loss(id)
    })
}

/// The [id](Endpoint::id) of the next endpoint whose stream has unread bytes, some of which have
/// arrived since it was last returned.
pub fn next_stream_arrival(worker: &Worker) -> Result<Option<u64>> {
    stream::next_arrival(&mut *worker.shared.peek()?)
}

/// Allocates as [`Context::allocate_at`] does, in place of whatever is mapped there.
///
/// # Safety
/// Nothing may still use what is mapped in that range.
pub unsafe fn allocate_over(
    context: &Context,
    address: std::ptr::NonNull<u8>,
    length: usize,
    access: Access,
) -> Result<Region> {
    let context = &context.in_this_process()?;
    // SAFETY: The caller keeps this function's contract.
    unsafe { Region::allocate_over(context, length, access, address) }
}
