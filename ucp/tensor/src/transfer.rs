//! The handle of an offer, a request or an abort: waiting for it, and giving up.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use ucp::mode::Multi;

use crate::completion::Completion;
use crate::late::Wish;
use crate::producer::Key;
use crate::state::{Handle, Shared, State};
use crate::wire::Index;
use crate::{Error, Result, Tensor};

/// How often a blocking wait progresses before it makes a trigger, which short waits then avoid.
const EAGER_ROUNDS: usize = 64;

/// A request, which gives a [`Tensor`], or an offer or an abort, which give `()`.
/// It was posted by the call that made it, and ends exactly once.
///
/// A transfer is also a future, on any executor, and waits as a [`ucp::Request`] does.
///
/// Dropping a transfer never blocks, as a future or otherwise. A request is then cancelled, and
/// a tensor that it has got is kept for a retry. An offer stays, with any deadline that it has.
#[must_use = "a transfer that is dropped reports nothing, and a request is cancelled"]
pub struct Transfer<T: 'static> {
    completion: Arc<Completion>,
    state: Handle,
    id: TransferId,
    /// A request to wait on, which ends when the transfer does.
    signal: Option<ucp::Request<(), (), Multi>>,
    output: fn(Option<Tensor>) -> Option<T>,
}

/// Identifies a transfer in the exchange's tables.
#[derive(Clone)]
pub(crate) enum TransferId {
    /// There is no index if an answer was here already.
    Request {
        wish: Wish,
        index: Option<Index>,
    },
    Offer(Key),
    /// There is nothing to withdraw.
    None,
}

impl<T> Transfer<T> {
    /// If `posted` is an error, the transfer ends at once with that error.
    #[inline]
    pub(crate) fn new(
        state: Handle,
        completion: Arc<Completion>,
        posted: Result<TransferId>,
        output: fn(Option<Tensor>) -> Option<T>,
    ) -> Self {
        let id = posted.unwrap_or_else(|error| {
            completion.end(Err(error));
            TransferId::None
        });
        Self { completion, state, id, signal: None, output }
    }

    /// Makes the first progress after `deadline` end the transfer with [`Error::DeadlinePassed`].
    /// This replaces any earlier deadline. An offer whose data is already being sent ends too, but
    /// that data may still arrive.
    pub fn with_deadline(self, deadline: Instant) -> Self {
        if self.test() {
            return self;
        }
        let (state, id) = (self.state.clone(), self.id.clone());
        let completion = Arc::downgrade(&self.completion);
        let expire = move || {
            if let Some(completion) =
                completion.upgrade().filter(|it| it.deadline() == Some(deadline))
            {
                stop(&state, &id, &completion, Error::DeadlinePassed);
                completion.end(Err(Error::DeadlinePassed));
            }
        };
        let set = |shared: Arc<Shared>| {
            let start = || {
                shared
                    .worker
                    .call_at(deadline, expire)
                    .map(|it| self.completion.set_timer(it, deadline))
            };
            Ok(shared.worker.exclusively(start)??)
        };
        if let Err(error) = self.state.get().and_then(set) {
            stop(&self.state, &self.id, &self.completion, error);
        }
        self
    }

    /// Whether the transfer has ended, so that [`Self::wait`] returns at once. Does not progress.
    #[inline]
    pub fn test(&self) -> bool {
        self.completion.has_ended()
    }

    /// Progresses the exchange until the transfer ends. A handler cannot progress, so there this
    /// fails with [`ucp::Error::Reentered`] unless the transfer has ended.
    pub fn wait(mut self) -> Result<T> {
        if !self.spin() {
            self.signal()?;
            self.signal.take().map(ucp::Request::wait).transpose().map_err(ucp::Error::from)?;
        }
        self.take_result()
    }

    /// Progresses the exchange until the transfer ends or `time` passes, and says whether it has
    /// ended. If not, the transfer stays pending.
    pub fn wait_until(&mut self, time: Instant) -> bool {
        if !self.spin()
            && let Ok(signal) = self.signal()
        {
            signal.wait_until(time);
        }
        self.test()
    }

    /// Ends the transfer with [`Error::Cancelled`], unless it has ended or is an offer whose data
    /// is already being sent.
    ///
    /// A request's buffer stays out of use until the producer has confirmed. If the tensor was on
    /// its way it is kept here for a retry; otherwise the offer stays for a later request.
    pub fn cancel(&mut self) {
        stop(&self.state, &self.id, &self.completion, Error::Cancelled);
    }

    #[inline]
    fn spin(&self) -> bool {
        if !self.test()
            && let Ok(shared) = self.state.get()
        {
            for _ in (0..EAGER_ROUNDS).take_while(|_| !self.test()) {
                shared.worker.progress();
            }
        }
        self.test()
    }

    fn signal(&mut self) -> Result<&mut ucp::Request<(), (), Multi>> {
        let signal = match self.signal.take() {
            Some(signal) => signal,
            None => {
                let (trigger, signal) = self.state.get()?.worker.trigger()?;
                self.completion.set_trigger(trigger);
                signal
            }
        };
        Ok(self.signal.insert(signal))
    }

    fn take_result(&mut self) -> Result<T> {
        self.id = TransferId::None;
        self.completion.take_result().transpose()?.and_then(self.output).ok_or(Error::Closed)
    }
}

/// Ends a pending transfer with `error`, if it can be taken out of the exchange.
fn stop(state: &Handle, id: &TransferId, completion: &Arc<Completion>, error: Error) {
    let stop = |state: &mut State| {
        let is_withdrawn = !completion.has_ended()
            && match id {
                &TransferId::Request { wish: (peer, ..), index } => {
                    index.is_some_and(|index| state.cancel_request(peer, index))
                }
                TransferId::Offer(key) => state.withdraw_offer(key, completion),
                TransferId::None => true,
            };
        if is_withdrawn {
            completion.end(Err(error));
        }
    };
    let _ = state.get().and_then(|shared| shared.with(stop));
}

impl<T> Drop for Transfer<T> {
    #[inline]
    fn drop(&mut self) {
        let TransferId::Request { wish, .. } = &self.id else { return };
        stop(&self.state, &self.id, &self.completion, Error::Cancelled);
        let (wish, completion) = (wish.clone(), Arc::clone(&self.completion));
        let _ = self.state.post(move |state| match completion.take_result() {
            Some(Ok(Some(tensor))) => state.take_back(wish, Ok(tensor)),
            Some(Err(error @ Error::Offered { .. })) => state.take_back(wish, Err(error)),
            _ => {}
        });
    }
}

impl<T> Future for Transfer<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.test() {
            let signalled = ready!(Pin::new(self.signal()?).poll(context));
            if !self.test() {
                signalled.map_err(ucp::Error::from)?;
            }
        }
        Poll::Ready(self.take_result())
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.test() { "Transfer(ended)" } else { "Transfer(pending)" })
    }
}
