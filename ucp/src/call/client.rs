//! The side that makes calls.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::net::ToSocketAddrs;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::{
    Body, EAGER_WINDOW, Error, Header, MAX_EAGER, MAX_OPEN, check_length, expel, start_worker,
};
use crate::mode::Multi;
use crate::{ActiveMessage, Context, Endpoint, Worker};

/// A connection to a [`Server`](super::Server). Clones share it, and dropping the last one ends it.
#[derive(Clone)]
pub struct Client(Arc<Connection>);

struct Connection {
    endpoint: Endpoint<Multi>,
    table: Arc<Mutex<Table>>,
    slots: Arc<Semaphore>,
    _worker: Worker<Multi>,
}

/// The handler takes this lock under the worker's, so nothing may call the worker while it is held.
#[derive(Default)]
struct Table {
    open: HashMap<u64, Open>,
    count: u64,
    /// The sum over the open calls.
    eager_bytes: usize,
}

struct Open {
    waiter: oneshot::Sender<Answer>,
    slot: OwnedSemaphorePermit,
    /// The length of the body, if that went with the header.
    eager_bytes: usize,
}

impl Table {
    /// Returns the call's number, and whether its body of `length` bytes may go with the header.
    fn open(
        &mut self,
        waiter: oneshot::Sender<Answer>,
        slot: OwnedSemaphorePermit,
        length: usize,
    ) -> (u64, bool) {
        let is_eager = length <= MAX_EAGER.min(EAGER_WINDOW - self.eager_bytes);
        let eager_bytes = if is_eager { length } else { 0 };
        (self.count, self.eager_bytes) = (self.count + 1, self.eager_bytes + eager_bytes);
        self.open.insert(self.count, Open { waiter, slot, eager_bytes });
        (self.count, is_eager)
    }

    fn close(&mut self, number: u64) -> Option<Open> {
        self.open.remove(&number).inspect(|call| self.eager_bytes -= call.eager_bytes)
    }
}

/// A call keeps its slot until its reply's body has come.
type Answer = (Result<Body, Error>, OwnedSemaphorePermit);

impl Client {
    /// Connects to the server at `address`, such as `"node7:4000"`. Dropping the future gives up.
    pub async fn connect(
        context: &Context,
        address: impl ToSocketAddrs + fmt::Display,
    ) -> crate::Result<Self> {
        let (table, slots) = (Arc::<Mutex<Table>>::default(), Arc::new(Semaphore::new(MAX_OPEN)));
        let for_answers = Arc::clone(&table);
        let worker = start_worker(context, move |message| on_answer(&for_answers, message))?;
        let endpoint = crate::tokio::dial(&worker, address).await?;
        // The handler is dropped uncalled if the program aborts the endpoint.
        let mut ending = FailOnDrop(Arc::clone(&table), crate::Error::Closed);
        endpoint.on_failure(move |error| ending.set_error(error))?;
        Ok(Self(Arc::new(Connection { endpoint, table, slots, _worker: worker })))
    }

    /// Calls `method`, and waits up to `limit` for its reply.
    ///
    /// Passing the limit, or dropping the future, cancels the call: a body that has not begun to go is
    /// withdrawn, the server [hears of it](super::Call::cancelled), and a late reply is dropped.
    pub async fn call(
        &self,
        method: u32,
        body: impl Into<Bytes>,
        limit: Duration,
    ) -> Result<Bytes, Error> {
        let reply = tokio::time::timeout(limit, self.0.call(method, body.into())).await;
        reply.unwrap_or(Err(crate::Error::DeadlinePassed.into()))
    }

    /// The connection's endpoint, for its status, its report and its counters.
    pub fn endpoint(&self) -> &Endpoint<Multi> {
        &self.0.endpoint
    }
}

impl Connection {
    async fn call(&self, method: u32, body: Bytes) -> Result<Bytes, Error> {
        check_length(body.len())?;
        let slot =
            Arc::clone(&self.slots).acquire_owned().await.expect("nothing closes the semaphore");
        let (waiter, answer) = oneshot::channel();
        let (number, is_eager) = self.table.lock().open(waiter, slot, body.len());
        // The send is dropped first, so that the cancellation follows whatever is left of it.
        let unanswered = CancelOnDrop(self, number);
        let post = if is_eager { Header::send } else { Header::offer };
        let mut send = post(Header::Call { number, method }, &self.endpoint, body).cancel_on_drop();
        if let Some(Err(failure)) = send.take_result() {
            self.table.lock().close(number);
            return Err(failure.error.into());
        }
        let (reply, _slot) = answer.await.map_err(|_| crate::Error::Closed)?;
        mem::forget(unanswered);
        // The send has ended, and collecting it is cheaper than dropping it.
        send.test();
        Ok(reply?.receive().await?)
    }
}

/// Fails the open calls when the connection ends.
struct FailOnDrop(Arc<Mutex<Table>>, crate::Error);

impl FailOnDrop {
    fn set_error(&mut self, error: crate::Error) {
        self.1 = error;
    }
}

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        let open = mem::take(&mut self.0.lock().open);
        for Open { waiter, slot, .. } in open.into_values() {
            drop(waiter.send((Err(self.1.clone().into()), slot)));
        }
    }
}

struct CancelOnDrop<'a>(&'a Connection, u64);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        drop(Header::Cancel { number: self.1 }.send(&self.0.endpoint, Bytes::new()));
    }
}

fn on_answer(table: &Mutex<Table>, message: ActiveMessage<'_, Multi>) {
    let (number, failure) = match (Header::of(&message), message.data()) {
        (Some(Header::Reply { number }), _) => (number, None),
        (Some(Header::Failure { number }), Some(text)) => {
            (number, Some(String::from_utf8_lossy(text)))
        }
        _ => return message.reply_endpoint().into_iter().for_each(expel),
    };
    let call = table.lock().close(number);
    let Some(Open { waiter, slot, .. }) = call.filter(|call| !call.waiter.is_closed()) else {
        return message.discard();
    };
    let reply = match failure {
        Some(text) => Err(Error::Failed(text.into())),
        None => Body::of(message).map_err(Error::from),
    };
    drop(waiter.send((reply, slot)));
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.endpoint).finish()
    }
}
