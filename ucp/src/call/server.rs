//! The side that serves calls.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::{fmt, mem};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Body, EAGER_WINDOW, Header, MAX_OPEN, check_length, expel, start_worker};
use crate::mode::Multi;
use crate::{ActiveMessage, ConnectionRequest, Context, Endpoint, Error, Listener, Result, Worker};

/// A client that keeps to [`MAX_OPEN`] never leaves this many answers unread.
const MAX_UNREAD: usize = 8 * MAX_OPEN;

/// The most characters of a failure's reason that are sent.
const MAX_REASON: usize = 1000;

/// Listens for [clients](super::Client). Its worker lasts until it, and every [`Calls`] and [`Call`] that
/// came from it, has been dropped. Replies that have not gone by then are lost.
pub struct Server {
    listener: Listener<Multi>,
    clients: Clients,
    worker: Arc<Worker<Multi>>,
}

/// The clients, by the ids of their endpoints. The handler takes this lock under the worker's, so nothing
/// else may call the worker while it is held.
type Clients = Arc<Mutex<HashMap<u64, Entry>>>;

#[derive(Default)]
struct Entry {
    /// The calls that [`Calls::next`] has yet to take, and its task.
    queue: VecDeque<Arrived>,
    reader: WakeOnDrop,
    /// Whether the [`Calls`] has been dropped.
    is_refusing: bool,
    open: HashMap<u64, Open>,
    /// The sum over the open calls.
    eager_bytes: usize,
    message_count: usize,
}

#[derive(Default)]
struct Open {
    is_cancelled: bool,
    /// The task that waits in [`Call::cancelled`].
    watcher: WakeOnDrop,
    /// The length of the body, if that came with the header.
    eager_bytes: usize,
}

/// A waiting task. It is taken out under the lock, and dropped after that.
#[derive(Default)]
struct WakeOnDrop(Option<Waker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

struct Arrived {
    number: u64,
    method: u32,
    body: Result<Body>,
}

/// One client's calls. A client that has [`MAX_OPEN`] calls open waits for an answer, so a slow server
/// holds its clients back. Dropping this fails the calls that have not been taken, and all later ones.
pub struct Calls {
    connection: Arc<Connection>,
    address: SocketAddr,
}

struct Connection {
    endpoint: Endpoint<Multi>,
    clients: Clients,
    _worker: Arc<Worker<Multi>>,
}

/// A call that waits for its answer. Dropping it fails it.
pub struct Call {
    arrived: Arrived,
    length: usize,
    /// This is `None` once the call has been answered.
    connection: Option<Arc<Connection>>,
}

impl Server {
    /// Listens at `address`, as [`Worker::listen`] does. It must be called on a tokio runtime.
    pub fn bind(context: &Context, address: SocketAddr) -> Result<Self> {
        let clients = Clients::default();
        let shared = Arc::clone(&clients);
        let worker = start_worker(context, move |message| on_message(&shared, message))?;
        Ok(Self { listener: worker.listen(address)?, clients, worker: Arc::new(worker) })
    }

    /// Where it listens, with the port that the system chose if it was asked for port 0.
    pub fn local_address(&self) -> SocketAddr {
        self.listener.local_address()
    }

    /// The server's worker, for its counters.
    pub fn worker(&self) -> &Worker<Multi> {
        &self.worker
    }

    /// Waits for a client that can be served. Dropping the future loses none.
    pub async fn accept(&self) -> Result<Calls> {
        loop {
            match self.admit(self.listener.next().await?) {
                Ok(calls) => return Ok(calls),
                Err(error) => ucs::log_warn!("cannot serve a client: {error}"),
            }
        }
    }

    fn admit(&self, request: ConnectionRequest) -> Result<Calls> {
        let (id, address) = (request.endpoint_id(), request.client_address());
        self.clients.lock().insert(id, Entry::default());
        let departure = RemoveOnDrop(Arc::clone(&self.clients), id);
        let endpoint = self.worker.accept(request)?;
        // The handler is called or dropped when the connection ends.
        endpoint.on_failure(move |_| drop(departure))?;
        let (clients, _worker) = (Arc::clone(&self.clients), Arc::clone(&self.worker));
        Ok(Calls { connection: Arc::new(Connection { endpoint, clients, _worker }), address })
    }
}

struct RemoveOnDrop(Clients, u64);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let _entry = self.0.lock().remove(&self.1);
    }
}

fn on_message(clients: &Clients, message: ActiveMessage<'_, Multi>) {
    let Ok(id) = message.endpoint_id() else { return };
    let mut all = clients.lock();
    let refusal = match (Header::of(&message), all.get_mut(&id)) {
        (Some(Header::Call { number, method }), Some(entry)) if !entry.is_refusing => {
            if entry.open(number, message.data().map_or(0, <[u8]>::len)) {
                let is_check_due = entry.message_count.is_multiple_of(MAX_OPEN);
                let sender = is_check_due.then(|| message.reply_endpoint().ok()).flatten();
                entry.queue.push_back(Arrived { number, method, body: Body::of(message) });
                let _reader = mem::take(&mut entry.reader);
                drop(all);
                return sender.into_iter().for_each(check_unread);
            }
            None
        }
        (Some(Header::Call { number, .. }), _) => Some((number, "the server takes no more calls")),
        (Some(Header::Cancel { number }), entry) => {
            if let Some(call) = entry.and_then(|entry| entry.open.get_mut(&number)) {
                call.is_cancelled = true;
                let _watcher = mem::take(&mut call.watcher);
                return drop(all);
            }
            // The client may have withdrawn the call before it went, and still waits for an answer.
            Some((number, ""))
        }
        _ => None,
    };
    drop(all);
    let Ok(sender) = message.reply_endpoint() else { return };
    let Some((number, reason)) = refusal else { return expel(sender) };
    message.discard();
    drop(Header::Failure { number }.send(&sender, reason.into()));
    check_unread(sender);
}

fn check_unread(client: Endpoint<Multi>) {
    if client.counters().is_ok_and(|counters| counters.pending > MAX_UNREAD) {
        expel(client);
    }
}

impl Entry {
    /// Records a call, and says whether the client has kept to the limits.
    fn open(&mut self, number: u64, eager_bytes: usize) -> bool {
        self.message_count += 1;
        self.eager_bytes += eager_bytes;
        self.open.insert(number, Open { eager_bytes, ..Open::default() }).is_none()
            && self.open.len() <= MAX_OPEN
            && self.eager_bytes <= EAGER_WINDOW
    }

    fn close(&mut self, number: u64) -> Option<Open> {
        self.open.remove(&number).inspect(|call| self.eager_bytes -= call.eager_bytes)
    }

    /// The call, if its client still waits for it.
    fn wanted(&mut self, number: u64) -> Option<&mut Open> {
        self.open.get_mut(&number).filter(|call| !call.is_cancelled)
    }
}

impl Connection {
    /// Runs `action` under the lock, unless the client has gone.
    fn with_entry<T>(&self, action: impl FnOnce(&mut Entry) -> Option<T>) -> Option<T> {
        self.clients.lock().get_mut(&self.endpoint.id()).and_then(action)
    }
}

impl Calls {
    /// The next call that has not been cancelled, or `None` once the client has gone. Dropping the future
    /// loses none.
    pub async fn next(&mut self) -> Option<Call> {
        loop {
            tokio::task::coop::consume_budget().await;
            let next = poll_fn(|context| {
                let found = self.connection.with_entry(|entry| {
                    let Some(arrived) = entry.queue.pop_front() else {
                        entry.reader.0 = Some(context.waker().clone());
                        return Some(Poll::Pending);
                    };
                    Some(Poll::Ready(Some((entry.wanted(arrived.number).is_some(), arrived))))
                });
                found.unwrap_or(Poll::Ready(None))
            });
            let (is_wanted, arrived) = next.await?;
            let call = self.open(arrived);
            if is_wanted {
                return Some(call);
            }
        }
    }

    /// Where the client connects from.
    pub fn client_address(&self) -> SocketAddr {
        self.address
    }

    fn open(&self, arrived: Arrived) -> Call {
        let length = arrived.body.as_ref().map_or(0, Body::len);
        Call { arrived, length, connection: Some(Arc::clone(&self.connection)) }
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        let queue = self.connection.with_entry(|entry| {
            entry.is_refusing = true;
            Some(mem::take(&mut entry.queue))
        });
        queue.into_iter().flatten().for_each(|arrived| drop(self.open(arrived)));
    }
}

impl Call {
    /// The number that the client gave.
    pub fn method(&self) -> u32 {
        self.arrived.method
    }

    /// The length of the body, which is known before that is received.
    pub fn body_length(&self) -> usize {
        self.length
    }

    /// Takes the body. A large one, or one of many, stays with the client until now, and then moves with
    /// no further copy. Dropping the future discards it.
    pub async fn body(&mut self) -> Result<Bytes> {
        mem::replace(&mut self.arrived.body, Err(Error::Closed))?.receive().await
    }

    /// Whether the client has given up, or has gone.
    pub fn is_cancelled(&self) -> bool {
        self.with_open(|_| {}).is_none()
    }

    /// Waits until the client has given up, or has gone. Dropping the future changes nothing.
    pub async fn cancelled(&mut self) {
        poll_fn(|context| {
            let is_open = self.with_open(|call| call.watcher.0 = Some(context.waker().clone()));
            is_open.map_or(Poll::Ready(()), |()| Poll::Pending)
        })
        .await;
    }

    /// Runs `action` under the lock, unless the call is cancelled.
    fn with_open(&self, action: impl FnOnce(&mut Open)) -> Option<()> {
        self.connection.as_ref()?.with_entry(|entry| entry.wanted(self.arrived.number).map(action))
    }

    /// Answers with `body`, which goes in the background.
    pub fn reply(mut self, body: impl Into<Bytes>) {
        let (body, number) = (body.into(), self.arrived.number);
        match check_length(body.len()) {
            Ok(()) => self.answer(Header::Reply { number }, body),
            Err(error) => self.fail(error),
        }
    }

    /// Answers with [`Error::Failed`](super::Error::Failed), and the first 1,000 characters of `reason`.
    pub fn fail(mut self, reason: impl fmt::Display) {
        let reason: String = reason.to_string().chars().take(MAX_REASON).collect();
        self.answer(Header::Failure { number: self.arrived.number }, reason.into());
    }

    fn answer(&mut self, header: Header, body: Bytes) {
        let Some(connection) = self.connection.take() else { return };
        self.arrived.body = Err(Error::Closed);
        // The client may make its next call as soon as it has the answer.
        let number = self.arrived.number;
        let Some(mut call) = connection.with_entry(|entry| entry.close(number)) else { return };
        call.watcher.0 = None;
        let (header, body) = match call.is_cancelled {
            true => (Header::Failure { number }, Bytes::new()),
            false => (header, body),
        };
        drop(header.send(&connection.endpoint, body));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.answer(
            Header::Failure { number: self.arrived.number },
            "it was dropped with no reply".into(),
        );
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({})", self.local_address())
    }
}

impl fmt::Debug for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Calls({})", self.address)
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call(method {}, {} bytes)", self.method(), self.length)
    }
}
