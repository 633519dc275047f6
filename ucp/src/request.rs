//! An operation that owns its buffer.

use std::any::Any;
use std::hint::cold_path;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;
use std::{fmt, io};

use crate::engine::owner::OnDrop;
use crate::engine::proto::tag::RingStatus;
use crate::engine::{OperationId, owner};
use crate::mode::{Mode, Single};
use crate::raw::{Posted, Summary, Token};
use crate::worker::Shared;
use crate::{Error, Result};

/// A posted operation. It owns the buffer `B` until it ends, and its result includes a `T`.
///
/// It is also a future, on any executor. Polling one progresses its worker, and it asks to be
/// polled again until the worker has been idle for a millisecond; then it sleeps. With many at
/// once, give the worker a driver (the `tokio` feature), and they only wait.
///
/// Dropping a request never blocks, as a future or otherwise. A send goes on, unless it is
/// [`cancel_on_drop`](Self::cancel_on_drop). A receive of a tag or a stream leaves what it has got to
/// the next one, in order, unless the program has seen it end. The buffer is dropped once no transport or
/// peer can touch it.
///
/// Its buffer cannot be borrowed, since a request may be forgotten:
///
/// ```compile_fail,E0597
/// fn lend(endpoint: &ucp::Endpoint) {
///     let bytes = vec![0; 1 << 20];
///     std::mem::forget(endpoint.tag_send(&bytes[..], 7));
/// }
/// ```
///
/// Nor can it be touched while the operation has it:
///
/// ```compile_fail,E0382
/// fn peep(worker: &ucp::Worker, buffer: Vec<u8>) -> u8 {
///     let _receive = worker.tag_receive(buffer, 7);
///     buffer[0]
/// }
/// ```
#[must_use = "a request that is dropped reports nothing, and a receive is withdrawn"]
pub struct Request<B: Send + 'static = (), T = (), M: Mode = Single> {
    state: ManuallyDrop<State<M>>,
    /// `None` once the result has been given out.
    buffer: Option<InUse<B>>,
    info: fn(Summary) -> T,
}

/// A buffer whose bytes an operation may be using. Moving a `Box` asserts that no other pointer to
/// its bytes is in use, and moving this wrapper does not.
struct InUse<B>(MaybeUninit<B>);

impl<B> InUse<B> {
    #[inline(always)]
    fn into_inner(self) -> B {
        // SAFETY: The value is initialized, and the wrapper is not dropped.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for InUse<B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: The value is initialized, and this is its last use.
        unsafe { self.0.assume_init_drop() }
    }
}

/// The state is a few words, and no call takes its address. That keeps a request in registers when
/// it moves: copying it from memory would have to wait for the stores of its send.
enum State<M: Mode> {
    Pending(Shared<M>, OperationId, OnDrop),
    Succeeded(Summary),
    Failed(Box<Error>),
}

impl<M: Mode> State<M> {
    const TAKEN: Self = Self::Succeeded(Summary { word: 0, length: 0 });

    #[inline(never)]
    fn collect(shared: &Shared<M>, op: OperationId) -> Option<Self> {
        match shared.peek() {
            Ok(mut engine) => owner::collect(&mut engine, op).map(Self::ended),
            Err(Error::Reentered) => None,
            Err(forked) => Some(Self::ended(Err(forked))),
        }
    }

    #[inline(always)]
    fn take_error(&mut self) -> Option<Box<Error>> {
        cold_path();
        let Self::Failed(_) = self else { return None };
        let Self::Failed(error) = mem::replace(self, Self::TAKEN) else { return None };
        Some(error)
    }

    #[inline(always)]
    fn ended(result: Result<Summary>) -> Self {
        match result {
            Ok(summary) => Self::Succeeded(summary),
            Err(error) => Self::Failed(Box::new(error)),
        }
    }
}

/// What a request gives back when it succeeds.
#[derive(Debug)]
pub struct Completed<B, T> {
    /// The buffer that it was given.
    pub buffer: B,
    /// The operation's result, such as a receive's tag and length.
    pub info: T,
}

/// What a request gives back when it fails. `?` turns it into an [`Error`].
pub struct Failure<B> {
    /// Why it failed.
    pub error: Error,
    /// The buffer that it was given. It is missing if it has been given out already, and after
    /// [`Error::Reentered`]: the operation then goes on as if its request had been dropped.
    pub buffer: Option<B>,
}

impl<B: Send + 'static, T, M: Mode> Request<B, T, M> {
    /// Posts an operation on `buffer` with `post`. The request keeps the buffer until that ends.
    #[inline(always)]
    pub(crate) fn post(
        shared: &Shared<M>,
        buffer: B,
        info: fn(Summary) -> T,
        post: impl FnOnce(&mut B) -> Result<Posted>,
    ) -> Self {
        let mut buffer = InUse(MaybeUninit::new(buffer));
        // SAFETY: The value has just been initialized.
        let state = match post(unsafe { buffer.0.assume_init_mut() }) {
            Ok(Posted::Pending(Token(op))) => State::Pending(shared.clone(), op, OnDrop::Detach),
            Ok(Posted::Done(summary)) => State::Succeeded(summary),
            Err(error) => State::ended(Err(error)),
        };
        Self { state: ManuallyDrop::new(state), buffer: Some(buffer), info }
    }

    #[inline(always)]
    pub(crate) fn on_drop(mut self, action: OnDrop) -> Self {
        if let State::Pending(.., earlier @ OnDrop::Detach) = &mut *self.state {
            *earlier = action;
        }
        self
    }

    pub(crate) fn worker(&self) -> Option<&Shared<M>> {
        let State::Pending(shared, ..) = &*self.state else { return None };
        Some(shared)
    }

    /// Whether it has ended, so that [`Self::wait`] returns at once. This does not progress.
    #[inline(always)]
    pub fn test(&mut self) -> bool {
        let State::Pending(shared, op, _) = &*self.state else { return true };
        let ended = match shared.try_complete(*op) {
            RingStatus::Waiting => return false,
            RingStatus::Collected(summary) => State::Succeeded(summary),
            RingStatus::Unknown => match State::collect(shared, *op) {
                Some(ended) => ended,
                None => return false,
            },
        };
        if let State::Pending(shared, ..) = mem::replace(&mut *self.state, ended) {
            drop(shared);
        }
        true
    }

    /// Takes its result if it has ended, and leaves the request where it is. This does not progress.
    /// A result is given out once: after that there is only [`Error::Closed`].
    ///
    /// ```
    /// # let mut config = ucp::Config::default();
    /// # config.set("NET_DEVICES", "lo");
    /// # let worker = ucp::Context::builder().config(config).build()?.worker()?;
    /// # let endpoint = worker.connect(worker.address())?;
    /// let mut receive = worker.tag_receive(vec![0u8; 2], 7);
    /// assert!(receive.take_result().is_none());
    /// endpoint.tag_send_blocking(b"hi", 7, None)?;
    /// while !receive.test() {
    ///     worker.progress();
    /// }
    /// assert_eq!(receive.take_result().unwrap()?.buffer, b"hi");
    /// assert_eq!(receive.take_result().unwrap().unwrap_err().error, ucp::Error::Closed);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    #[inline(always)]
    pub fn take_result(&mut self) -> Option<Result<Completed<B, T>, Failure<B>>> {
        if self.test() { Some(self.take()) } else { None }
    }

    /// Progresses the worker until the operation ends.
    #[inline(always)]
    pub fn wait(mut self) -> Result<Completed<B, T>, Failure<B>> {
        self.wait_for(None);
        self.take()
    }

    /// Progresses the worker until the operation ends or `deadline` passes, and says whether it has
    /// ended. If not, it goes on.
    pub fn wait_until(&mut self, deadline: Instant) -> bool {
        self.wait_for(Some(deadline))
    }

    /// Asks for the operation to end with [`Error::Cancelled`].
    ///
    /// That is prompt for a send that is still queued, a receive that has matched nothing, and a
    /// rendezvous whose data has not been asked for. (If the receiver can read the data over RDMA,
    /// with `cuda_ipc` or with `UCX_RNDV_SCHEME=get_zcopy`, its worker must first confirm that.) A
    /// stream's receive that has some bytes succeeds with those. Anything else runs to its end. The handler
    /// of a cancelled active message may have had its header, and then fails to receive the data.
    pub fn cancel(&mut self) {
        if let State::Pending(shared, op, _) = &*self.state
            && let Ok(mut engine) = shared.engine()
        {
            owner::cancel(&mut engine, *op);
        }
    }

    /// Makes dropping the request [cancel](Self::cancel) it, so that a time-out withdraws a send whose
    /// data has not begun to go.
    pub fn cancel_on_drop(self) -> Self {
        self.on_drop(OnDrop::Cancel)
    }

    #[inline(always)]
    fn wait_for(&mut self, deadline: Option<Instant>) -> bool {
        let State::Pending(shared, op, _) = &*self.state else { return true };
        shared.clone().wait(*op, deadline);
        self.test()
    }

    #[inline(always)]
    fn take(&mut self) -> Result<Completed<B, T>, Failure<B>> {
        let State::Succeeded(Summary { word, length }) = *self.state else {
            let error = self.state.take_error();
            let buffer =
                if error.is_some() { self.buffer.take().map(InUse::into_inner) } else { None };
            return Err(Failure { error: error.map_or(Error::Reentered, |error| *error), buffer });
        };
        let info = (self.info)(Summary { word, length });
        match self.buffer.take() {
            Some(buffer) => Ok(Completed { buffer: buffer.into_inner(), info }),
            None => Err(Failure { error: Error::Closed, buffer: None }),
        }
    }
}

impl<M: Mode> Request<(), (), M> {
    pub(crate) fn new(shared: &Shared<M>, posted: Result<Posted>) -> Self {
        Self::post(shared, (), drop, |()| posted)
    }
}

impl<B: Send + 'static, T, M: Mode> Drop for Request<B, T, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if let State::Succeeded(_) = *self.state {
            return;
        }
        match mem::replace(&mut *self.state, State::TAKEN) {
            State::Pending(shared, op, action) => abandon(shared, op, self.buffer.take(), action),
            State::Succeeded(_) => {}
            State::Failed(error) => drop(error),
        }
    }
}

#[cold]
#[inline(never)]
fn abandon<B: 'static, M: Mode>(
    shared: Shared<M>,
    op: OperationId,
    buffer: Option<B>,
    action: OnDrop,
) {
    let buffer: Box<dyn Any> = Box::new(buffer);
    // A buffer that is free is dropped after the engine is released.
    let _free = match shared.engine() {
        Ok(mut engine) => owner::abandon(&mut engine, op, buffer, action),
        // The engine is borrowed, so the operation cannot be detached and may still use the buffer.
        Err(Error::Reentered) => return mem::forget(buffer),
        Err(_) => None,
    };
}

/// The bytes that an operation uses are never inside the request.
impl<B: Send + 'static, T, M: Mode> Unpin for Request<B, T, M> {}

impl<B: Send + 'static, T, M: Mode> Future for Request<B, T, M> {
    type Output = Result<Completed<B, T>, Failure<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let State::Pending(shared, op, _) = &*self.state {
            shared.poll(*op, context.waker());
        }
        self.take_result().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B: Send + 'static, T, M: Mode> fmt::Debug for Request<B, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.state {
            State::Pending(..) => f.write_str("Request(pending)"),
            State::Succeeded(summary) => write!(f, "Request(Ok({summary:?}))"),
            State::Failed(error) => write!(f, "Request(Err({error:?}))"),
        }
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

impl<B> From<Failure<B>> for io::Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error.into()
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failure<B> {}
