//! The program's listeners, and the clients that wait at each for its answer.
#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use crate::engine::Engine;
use crate::engine::operation::{Options, Posted, Summary};
use crate::engine::proto::watch::{self, Subject};
use crate::wireup::{ListenerId, WaitingClient};
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct WorkerState {
    waiting: HashMap<ListenerId, VecDeque<WaitingClient>>,
}

pub(crate) fn open(engine: &mut Engine, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
    let (listener, address) = engine.live_wireup()?.open_listener(address)?;
    engine.protocols.listener.waiting.insert(listener, VecDeque::new());
    Ok((listener, address))
}

/// Closes a listener, which rejects the clients that still wait there.
pub(crate) fn close(engine: &mut Engine, listener: ListenerId) {
    engine.live_wireup().into_iter().for_each(|wireup| wireup.close_listener(listener));
    engine.protocols.listener.waiting.remove(&listener);
    watch::notify(engine, Subject::Client(listener), &Err(Error::Cancelled));
}

/// Rejects every waiting client, for a worker that is dropped.
pub(crate) fn reject_all(engine: &mut Engine) {
    engine.protocols.listener.waiting.clear();
}

pub(crate) fn next_client(
    engine: &mut Engine,
    listener: ListenerId,
) -> Result<Option<WaitingClient>> {
    engine.poll_wireup();
    Ok(engine.protocols.listener.waiting.get_mut(&listener).ok_or(Error::Closed)?.pop_front())
}

/// Posts an operation that ends when [`next_client`] has one.
pub(crate) fn await_client(
    engine: &mut Engine,
    listener: ListenerId,
    options: Options,
) -> Result<Posted> {
    Ok(match engine.protocols.listener.waiting.get(&listener).ok_or(Error::Closed)?.is_empty() {
        true => watch::post(engine, Subject::Client(listener), options),
        false => Posted::Done(Summary::default()),
    })
}

pub(super) fn on_client(engine: &mut Engine, listener: ListenerId, client: WaitingClient) {
    if let Some(clients) = engine.protocols.listener.waiting.get_mut(&listener) {
        clients.push_back(client);
        watch::notify(engine, Subject::Client(listener), &Ok(()));
    }
}
