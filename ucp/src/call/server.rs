//! The side that serves calls.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::{Header, MAX_OPEN, check_length, expel, receive, start_worker};
use crate::mode::Multi;
use crate::{
    ActiveMessage, ConnectionRequest, Context, Endpoint, Error, HeldMessage, Listener, Result,
    Worker,
};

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
/// may call the worker while it is held.
type Clients = Arc<Mutex<HashMap<u64, Entry>>>;

struct Entry {
    queue: mpsc::UnboundedSender<Arrived>,
    /// The open calls. Dropping a sender cancels its call.
    open: HashMap<u64, Option<oneshot::Sender<()>>>,
    message_count: usize,
}

struct Arrived {
    number: u64,
    method: u32,
    body: Option<HeldMessage<Multi>>,
    /// This is `None` once the call is known to be cancelled.
    cancellation: Option<oneshot::Receiver<()>>,
}

/// One client's calls. A client that has [`MAX_OPEN`] calls open waits for an answer, so a slow server
/// holds its clients back. Dropping this fails the calls that have not been taken, and all later ones.
pub struct Calls {
    queue: mpsc::UnboundedReceiver<Arrived>,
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
        let worker = start_worker(context, move |message| {
            if let Ok(sender) = message.reply_endpoint()
                && on_message(&shared, message, &sender).is_none()
            {
                expel(sender);
            }
        })?;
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
        let (sender, queue) = mpsc::unbounded_channel();
        self.clients
            .lock()
            .insert(id, Entry { queue: sender, open: HashMap::default(), message_count: 0 });
        let departure = RemoveOnDrop(Arc::clone(&self.clients), id);
        let endpoint = self.worker.accept(request)?;
        // The handler is called or dropped when the connection ends.
        endpoint.on_failure(move |_| drop(departure))?;
        let (clients, _worker) = (Arc::clone(&self.clients), Arc::clone(&self.worker));
        Ok(Calls {
            queue,
            connection: Arc::new(Connection { endpoint, clients, _worker }),
            address,
        })
    }
}

struct RemoveOnDrop(Clients, u64);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let _entry = self.0.lock().remove(&self.1);
    }
}

/// Returns `None` if the sender has broken the protocol.
fn on_message(
    clients: &Clients,
    message: ActiveMessage<'_, Multi>,
    sender: &Endpoint<Multi>,
) -> Option<()> {
    let (number, method) = match Header::of(&message)? {
        Header::Call { number, method } => (number, Some(method)),
        Header::Cancel { number } => (number, None),
        Header::Reply { .. } | Header::Failure { .. } => return None,
    };
    let mut all = clients.lock();
    let Some(entry) = all.get_mut(&sender.id()) else {
        drop(all);
        message.discard();
        return refuse(sender, number, "the server takes no more calls");
    };
    let Some(method) = method else {
        let is_open = entry.open.get_mut(&number).map(Option::take);
        drop(all);
        // The client may have withdrawn the call before it went, and still waits for an answer.
        return if is_open.is_some() { Some(()) } else { refuse(sender, number, "") };
    };
    let (cancel, cancellation) = oneshot::channel();
    if entry.open.insert(number, Some(cancel)).is_some() || entry.open.len() > MAX_OPEN {
        return None;
    }
    entry.message_count += 1;
    let (queue, is_check_due) = (entry.queue.clone(), entry.message_count % MAX_OPEN == 0);
    drop(all);
    let arrived =
        |body| Arrived { number, method, body: Some(body), cancellation: Some(cancellation) };
    let reason = match message.keep().map(|body| queue.send(arrived(body))) {
        Ok(Ok(())) => return if is_check_due { check_unread(sender) } else { Some(()) },
        Ok(Err(_)) => "the server takes no more calls".to_owned(),
        Err(error) => error.to_string(),
    };
    end_call(clients, sender, number);
    refuse(sender, number, &reason)
}

fn refuse(endpoint: &Endpoint<Multi>, number: u64, reason: &str) -> Option<()> {
    drop(Header::Failure { number }.send(endpoint, Bytes::copy_from_slice(reason.as_bytes())));
    check_unread(endpoint)
}

fn check_unread(endpoint: &Endpoint<Multi>) -> Option<()> {
    (endpoint.counters().ok()?.pending <= MAX_UNREAD).then_some(())
}

fn end_call(clients: &Clients, endpoint: &Endpoint<Multi>, number: u64) {
    let _cancel = clients.lock().get_mut(&endpoint.id()).map(|entry| entry.open.remove(&number));
}

impl Calls {
    /// The next call that has not been cancelled, or `None` once the client has gone. Dropping the future
    /// loses none.
    pub async fn next(&mut self) -> Option<Call> {
        loop {
            let arrived = self.queue.recv().await?;
            let mut call = self.open(arrived);
            if !call.is_cancelled() {
                return Some(call);
            }
        }
    }

    /// Where the client connects from.
    pub fn client_address(&self) -> SocketAddr {
        self.address
    }

    fn open(&self, arrived: Arrived) -> Call {
        let length = arrived.body.as_ref().map_or(0, |body| body.info().length);
        Call { arrived, length, connection: Some(Arc::clone(&self.connection)) }
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.queue.close();
        while let Ok(arrived) = self.queue.try_recv() {
            drop(self.open(arrived));
        }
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

    /// Takes the body. A large one stays with the client until now, and then moves with no further copy.
    /// Dropping the future discards it.
    pub async fn body(&mut self) -> Result<Bytes> {
        receive(self.arrived.body.take().ok_or(Error::Closed)?).await
    }

    /// Whether the client has given up, or has gone.
    pub fn is_cancelled(&mut self) -> bool {
        let is_over = |it: &mut oneshot::Receiver<()>| {
            it.try_recv() != Err(oneshot::error::TryRecvError::Empty)
        };
        self.arrived.cancellation.take_if(is_over);
        self.arrived.cancellation.is_none()
    }

    /// Waits until the client has given up, or has gone. Dropping the future changes nothing.
    pub async fn cancelled(&mut self) {
        if let Some(cancellation) = &mut self.arrived.cancellation {
            let _ = cancellation.await;
            self.arrived.cancellation = None;
        }
    }

    /// Answers with `body`, which goes in the background.
    pub fn reply(mut self, body: impl Into<Bytes>) {
        let (body, number) = (body.into(), self.arrived.number);
        match check_length(body.len()) {
            Ok(()) if self.is_cancelled() => {}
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
        self.arrived.body = None;
        // The client may make its next call as soon as it has the answer.
        end_call(&connection.clients, &connection.endpoint, self.arrived.number);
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
