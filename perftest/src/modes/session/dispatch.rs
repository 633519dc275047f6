//! Picking the [`TimedOps`] for a test. Each match arm is one compiled copy of the timed loops.

use std::rc::Rc;

use ucp::mode::Mode;
use ucp::{RemoteKey, Result, raw};
use ucs::error;

use super::{Peer, Session};
use crate::base::{Layer, Operation};
use crate::modes::driver::Driver;
use crate::ops::timed::active::{Active, ReceiveState};
use crate::ops::timed::atomic::Updates;
use crate::ops::timed::requests::Connection;
use crate::ops::timed::rma::Rma;
use crate::ops::timed::safe_tag::SafeTagged;
use crate::ops::timed::stream::Stream;
use crate::ops::timed::tag::Tagged;
use crate::ops::timed::transport::Lane;
use crate::ops::timed::transport_message::{GATHERED, Messages, PACKED, SHORT, choose_layout};
use crate::ops::timed::{TimedOps, atomic, transport};
use crate::options::Layout;

pub(super) fn drive<const PLAIN: bool>(
    mut driver: Driver<'_>,
    peer: &Peer<'_, impl Mode>,
    session: &Session<'_>,
    receive_state: &Rc<ReceiveState>,
) -> Result<()> {
    let (Driver { parameters, payloads, .. }, Peer { worker, endpoint, key }) = (&driver, peer);
    let (parameters, payloads) = (*parameters, *payloads);
    let (buffers, requests) = (payloads.buffers, &session.requests);
    let connection = Connection::<_, PLAIN> { worker, endpoint, requests, buffers, payloads };
    if parameters.test.layer == Layer::Transport && !driver.test_run.route.is_emulated {
        if parameters.loopback && key.is_none() {
            // Exchange one message, since the other end starts only when ucp progresses.
            let mut ops = Active::new(connection, receive_state)?;
            ops.confirm(0, &mut driver.waiter)?;
            ops.await_confirmation(0, &mut driver.waiter)?;
        }
        let address = key.as_ref().map_or(0, RemoteKey::address);
        // SAFETY: Neither side has anything under way in ucp. A run finishes its operations and
        // reads every message, unless it fails, and the endpoint is aborted straight after.
        return unsafe {
            raw::with_transport(endpoint, key.as_ref(), |transport| {
                drive_transport::<PLAIN>(driver, transport, address, session)
            })?
        };
    }

    match (key, parameters.test.operation) {
        (Some(key), Operation::Atomic(update)) => driver.run(atomic::Protocol {
            connection,
            key,
            updates: Updates::new(update, payloads),
        }),
        (Some(key), Operation::Get) => {
            driver.run(Rma::<_, true, PLAIN> { connection, key, lists: parameters.lists })
        }
        (Some(key), _) => {
            driver.run(Rma::<_, false, PLAIN> { connection, key, lists: parameters.lists })
        }
        (None, Operation::ActiveMessage) => driver.run(Active::new(connection, receive_state)?),
        (None, Operation::Stream) => driver.run(Stream::new(connection, parameters)),
        (None, _) if parameters.safe_api => driver.run(SafeTagged::new(connection, parameters)),
        (None, _) => driver.run(Tagged::new(connection, parameters)),
    }
}

/// Runs a test directly on the transport. The control messages before each round ensure that the
/// peer has left ucp before any frame is sent. `address` is where the peer's buffer starts.
fn drive_transport<const PLAIN: bool>(
    mut driver: Driver<'_>,
    transport: raw::Transport<'_>,
    address: u64,
    session: &Session<'_>,
) -> Result<()> {
    let (parameters, payloads, size) = (driver.parameters, driver.payloads, driver.test_run.size);
    // Use 0 for a missing key. A device that needs one then reports an error.
    let local_keys = [&session.outgoing, &session.incoming]
        .map(|it| it.region().and_then(|it| transport.local_key(it)).unwrap_or(0));
    let raw::Transport { interface, endpoint, key, capabilities, .. } = transport;
    let lane = Lane::new(interface, endpoint, payloads.buffers, local_keys, parameters.window);
    let route = &mut driver.test_run.route;
    if let Some(key) = key {
        let (limit, name) = (capabilities.max_transfer, &route.transport);
        return match parameters.test.operation {
            Operation::Atomic(update) => {
                let (updates, results) = (Updates::new(update, payloads), &session.requests.sends);
                driver.run(atomic::Transport::<PLAIN> { lane, key, address, updates, results })
            }
            _ if size > limit => {
                Err(error!(ExceedsLimit, "{name} moves up to {limit} bytes at once, not {size}")
                    .into())
            }
            Operation::Get => driver.run(transport::Rma::<true, PLAIN> { lane, key, address }),
            _ => driver.run(transport::Rma::<false, PLAIN> { lane, key, address }),
        };
    }

    let layout = choose_layout(parameters, size, &capabilities, &route.transport)?;
    route.protocol = format!("{layout} active message");
    match layout {
        Layout::Short => driver.run(Messages::<SHORT, PLAIN>::new(lane, parameters, payloads)),
        Layout::Packed | Layout::ShortSegments => {
            driver.run(Messages::<PACKED, PLAIN>::new(lane, parameters, payloads))
        }
        Layout::Gathered => {
            driver.run(Messages::<GATHERED, PLAIN>::new(lane, parameters, payloads))
        }
    }
}
