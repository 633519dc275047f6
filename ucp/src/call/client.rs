//! The side that makes calls.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::net::ToSocketAddrs;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::{Error, Header, MAX_OPEN, check_length, expel, receive, start_worker};
use crate::mode::Multi;
use crate::{ActiveMessage, Context, Endpoint, HeldMessage, Worker};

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
    open: HashMap<u64, (oneshot::Sender<Answer>, OwnedSemaphorePermit)>,
    count: u64,
}

/// A call keeps its slot until its reply's body has come.
type Answer = (Result<HeldMessage<Multi>, Error>, OwnedSemaphorePermit);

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
        let number = {
            let Table { open, count } = &mut *self.table.lock();
            *count += 1;
            open.insert(*count, (waiter, slot));
            *count
        };
        // The send is dropped first, so that the cancellation follows whatever is left of it.
        let unanswered = CancelOnDrop(self, number);
        let mut send = Header::Call { number, method }.send(&self.endpoint, body).cancel_on_drop();
        if let Some(Err(failure)) = send.take_result() {
            self.table.lock().open.remove(&number);
            return Err(failure.error.into());
        }
        let (reply, _slot) = answer.await.map_err(|_| crate::Error::Closed)?;
        mem::forget(unanswered);
        // The send has ended, and collecting it is cheaper than dropping it.
        send.test();
        Ok(receive(reply?).await?)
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
        for (waiter, slot) in open.into_values() {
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
    let open = table.lock().open.remove(&number);
    match (open.filter(|(waiter, _)| !waiter.is_closed()), failure) {
        (None, _) => message.discard(),
        (Some((waiter, slot)), Some(text)) => {
            drop(waiter.send((Err(Error::Failed(text.into())), slot)))
        }
        (Some((waiter, slot)), None) => {
            drop(waiter.send((message.keep().map_err(Error::from), slot)))
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.endpoint).finish()
    }
}
