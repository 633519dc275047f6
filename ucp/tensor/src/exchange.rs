//! The exchange: a worker that serves offers and makes requests.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use ucp::mode::Multi;
use ucp::{Address, ConnectionRequest, Context, Endpoint, Worker};

use crate::completion::Completion;
use crate::consumer::{Cache, OpenRequest};
use crate::late::LateAnswers;
use crate::producer::{Key, Offer, Value};
use crate::state::{Handle, Shared, State};
use crate::transfer::TransferId;
use crate::wire::clip;
use crate::{Counters, Error, MESSAGE_ID, Peer, Pool, Result, Tensor, Transfer};

/// Offers tensors to any peer, and requests them from many.
///
/// Any thread may use it. Every wait for a [`Transfer`] progresses its [worker](Self::worker), and while
/// the program computes, a [thread](Worker::progress_in_background) of the exchange's does.
///
/// Dropping an exchange ends its transfers and closes its connections by force. To be sure that
/// what was sent arrives, [close](Self::close) it.
pub struct Exchange {
    /// The only lasting reference to the state.
    pub(crate) shared: Arc<Shared>,
    pool: Pool,
}

impl Exchange {
    /// An exchange with the default limits. The context needs the features `AM` and `RMA`, which
    /// it has by default.
    pub fn new(context: &Context) -> Result<Self> {
        Self::builder(context).build()
    }

    /// A builder for an exchange with other limits, or with checksums.
    pub fn builder(context: &Context) -> ExchangeBuilder {
        ExchangeBuilder {
            context: context.clone(),
            max_tensor_bytes: 1 << 30,
            max_pool_bytes: usize::try_from(8u64 << 30).unwrap_or(usize::MAX),
            max_cached_names: 4096,
            checksums: false,
            background_thread: true,
        }
    }

    /// The exchange's worker, for its address, for listening and progress, and for other traffic.
    ///
    /// Do not replace the handlers that the exchange has set: the one for notices, the one for
    /// [`MESSAGE_ID`], and the failure handler of each connection that carries tensors.
    #[inline]
    pub fn worker(&self) -> &Worker<Multi> {
        &self.shared.worker
    }

    /// The pool that tensors are allocated from.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Counts what the exchange has done, and what is waiting in it.
    pub fn counters(&self) -> Result<Counters> {
        self.shared.with(|state| state.counters())
    }

    #[inline]
    fn handle(&self) -> Handle {
        Handle(Arc::downgrade(&self.shared))
    }
}

/// Peers. Only a consumer needs one: a producer serves whoever has connected.
impl Exchange {
    /// Connects to a worker's address, like [`Worker::connect`].
    pub fn connect(&self, address: &Address) -> Result<Peer> {
        self.add(self.worker().connect(address)?)
    }

    /// Connects to a listener, like [`Worker::dial`].
    pub fn dial(&self, address: SocketAddr) -> Result<Peer> {
        self.add(self.worker().dial(address)?)
    }

    /// Accepts a connection request, like [`Worker::accept`].
    pub fn accept(&self, request: ConnectionRequest) -> Result<Peer> {
        self.add(self.worker().accept(request)?)
    }

    /// Closes the connection by force, which fails its transfers on both sides. Their buffers are
    /// never reused, and are freed with their slabs. Use this for a peer that has stopped
    /// answering.
    pub fn disconnect(&self, peer: &Peer) -> Result<()> {
        self.shared.with(|state| state.drop_connection(peer.id(), Error::Disconnected))
    }

    fn add(&self, endpoint: Endpoint<Multi>) -> Result<Peer> {
        self.shared.with(|state| state.add_connection(endpoint))?
    }
}

/// Transfers. Bad input ends the transfer at once, with its error.
impl Exchange {
    /// Offers `tensor` to one request for this step and name, from any peer. For several consumers,
    /// offer clones under several names.
    ///
    /// The offer completes when its data has been sent. Until a request comes the offer belongs to
    /// no peer, so no peer's failure ends it.
    #[inline]
    pub fn offer(&self, step: u64, name: &str, tensor: Tensor) -> Transfer<()> {
        self.offer_value(step, name, Value::Tensor(tensor))
    }

    /// Offers [`Error::Offered`] in place of a tensor, with the first 4,096 bytes of `message`.
    pub fn offer_error(&self, step: u64, name: &str, code: u32, message: &str) -> Transfer<()> {
        self.offer_value(step, name, Value::Error { code, text: clip(message).into() })
    }

    /// Asks `peer` for the tensor that it offers, or will offer, under this step and name.
    #[inline]
    pub fn request(&self, peer: &Peer, step: u64, name: &str) -> Transfer<Tensor> {
        self.request_into(peer, (step, name), None)
    }

    /// Asks as [`Self::request`] does, for a tensor [on the GPU](Tensor::gpu_buffer) with the ordinal
    /// `device`. The offered one may be anywhere.
    pub fn request_on_gpu(
        &self,
        peer: &Peer,
        step: u64,
        name: &str,
        device: u32,
    ) -> Transfer<Tensor> {
        self.request_into(peer, (step, name), Some(device))
    }

    #[inline]
    fn request_into(&self, peer: &Peer, key: (u64, &str), gpu: Option<u32>) -> Transfer<Tensor> {
        let completion = Completion::new();
        let wish = (peer.id(), Key::new(key.0, key.1), gpu);
        let index = self
            .shared
            .with(|state| state.request(peer, key.1, wish.clone(), &completion))
            .flatten();
        let id = index.map(|index| TransferId::Request { wish, index });
        Transfer::new(self.handle(), completion, id, |tensor| tensor)
    }

    /// Ends this side's offers and requests of `step`, and the peers' requests for it, with
    /// [`Error::Aborted`]. Later ones end in the same way, for the last 4,096 aborted steps. An
    /// offer whose data is already being sent runs to its end, and the peers' own offers stay.
    ///
    /// The result completes when each producer has confirmed or is gone. A confirmation frees the
    /// buffers of the step's requests; without one, they are freed only with their slabs.
    pub fn abort_step(&self, step: u64) -> Transfer<()> {
        let completion = Completion::new();
        let aborted = self.shared.with(|state| state.abort_step(step, Arc::clone(&completion)));
        Transfer::new(self.handle(), completion, aborted.map(|()| TransferId::None), |_| Some(()))
    }

    fn offer_value(&self, step: u64, name: &str, value: Value) -> Transfer<()> {
        let completion = Completion::new();
        let offer = Offer { completion: Arc::clone(&completion), value };
        let key = self.shared.with(|state| state.offer(step, name, offer)).flatten();
        Transfer::new(self.handle(), completion, key.map(TransferId::Offer), |_| Some(()))
    }
}

/// Closing.
impl Exchange {
    /// Ends the transfers that wait with [`Error::Closed`], and waits until each peer holds what was
    /// sent to it, or is gone. After that this process may exit. A peer that takes longer than
    /// any `UCX_CLOSE_TIMEOUT` is cut off, which is an error.
    ///
    /// Dropping the future drops the exchange.
    pub async fn close(self) -> Result<()> {
        let ((closes, _granted), mut outcome) = (self.begin_close()?, Ok(()));
        for close in closes {
            outcome = outcome.and(ignore_peer_exit(close.await));
        }
        outcome
    }

    /// The blocking form of [`Self::close`]. At the deadline it closes by force.
    pub fn close_blocking(self, deadline: Option<Instant>) -> Result<()> {
        let ((closes, _granted), mut outcome) = (self.begin_close()?, Ok(()));
        for mut close in closes {
            if deadline.is_some_and(|deadline| !close.wait_until(deadline)) {
                return Err(Error::DeadlinePassed);
            }
            outcome = outcome.and(ignore_peer_exit(close.wait()));
        }
        outcome
    }

    fn begin_close(&self) -> Result<(Vec<Close>, Vec<OpenRequest>)> {
        let (endpoints, granted) = self.shared.with(State::close)?;
        Ok((endpoints.into_iter().map(Endpoint::close_connection).collect(), granted))
    }
}

type Close = ucp::Request<(), (), Multi>;

/// A peer that has what it wanted may leave before it has answered our flush.
fn ignore_peer_exit<T>(closed: Result<T, ucp::Failure<()>>) -> Result<()> {
    use ucp::Error::{Cancelled, Closed, ConnectionLost, Rejected, Unreachable};
    match closed.map_err(ucp::Error::from) {
        Ok(_) | Err(Cancelled | Closed | ConnectionLost(_) | Rejected(_) | Unreachable(_)) => {
            Ok(())
        }
        Err(error) => Err(error.into()),
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Ok((endpoints, _granted)) = self.shared.with(State::close) {
            endpoints.into_iter().for_each(Endpoint::abort);
        }
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exchange({})", self.worker().address())
    }
}

/// The choices for a new [`Exchange`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ExchangeBuilder {
    context: Context,
    max_tensor_bytes: usize,
    max_pool_bytes: usize,
    max_cached_names: usize,
    checksums: bool,
    background_thread: bool,
}

impl ExchangeBuilder {
    /// The largest tensor that the exchange makes or receives. The default is 1 GiB.
    pub fn max_tensor_bytes(self, max_tensor_bytes: usize) -> Self {
        Self { max_tensor_bytes, ..self }
    }

    /// The most memory that the exchange's pool holds. The default is 8 GiB.
    pub fn max_pool_bytes(self, max_pool_bytes: usize) -> Self {
        Self { max_pool_bytes, ..self }
    }

    /// The entries in the cache of metadata, one for each name of each peer. The least recently
    /// used is evicted first. The default is 4,096.
    pub fn max_cached_names(self, max_cached_names: usize) -> Self {
        Self { max_cached_names, ..self }
    }

    /// Whether to ask producers for a CRC-32 of each tensor, and check it. The default is no.
    pub fn checksums(self, checksums: bool) -> Self {
        Self { checksums, ..self }
    }

    /// Whether a thread serves the peers while the program does not progress. The default is yes.
    pub fn background_thread(self, background_thread: bool) -> Self {
        Self { background_thread, ..self }
    }

    /// Makes the exchange, with a worker and a pool of its own.
    pub fn build(self) -> Result<Exchange> {
        let worker = self.context.worker_builder().multi()?;
        let pool = Pool::new(&self.context, self.max_tensor_bytes, self.max_pool_bytes);
        let cache = Cache::with_hasher(self.max_cached_names, Default::default());
        let shared = Arc::new_cyclic(|shared| {
            let handle = Handle(Weak::clone(shared));
            let late = LateAnswers::new(self.max_pool_bytes / 8);
            let state = State::new(handle, pool.clone(), (cache, late), self.checksums);
            Shared { state: Mutex::new(state), deferred: Mutex::default(), worker }
        });
        let exchange = Exchange { shared, pool };
        let worker = exchange.worker();

        // The handlers fail only once the exchange is gone, or in a forked child.
        let (for_messages, for_notices) = (exchange.handle(), exchange.handle());
        worker.on_active_message(MESSAGE_ID, move |message| {
            let _ = for_messages.on_message(&message);
        })?;
        worker.on_notice(move |notice| {
            if let Ok(peer) = notice.endpoint_id() {
                let (index, length) = (notice.value(), notice.put_length());
                let _ = for_notices.post(move |state| state.on_notice(peer, index, length));
            }
        })?;
        if self.background_thread {
            worker.progress_in_background()?;
        }
        Ok(exchange)
    }
}
