//! The handle of an offer, a request or an abort: waiting for it, and giving up.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use crate::completion::Completion;
use crate::producer::Key;
use crate::state::Handle;
use crate::wire::Index;
use crate::{Error, Result};

/// How often a blocking wait progresses before it makes a trigger, which short waits then avoid.
const EAGER_ROUNDS: usize = 64;

/// A request, which gives a [`Tensor`](crate::Tensor), or an offer or an abort, which give `()`.
/// It was posted by the call that made it, and ends exactly once.
///
/// A transfer is also a future, on any executor, and waits as a [`ucp::Request`] does.
///
/// Dropping a transfer never blocks, as a future or otherwise. A request is then cancelled. An
/// offer stays, with any deadline that it has.
#[must_use = "a transfer that is dropped reports nothing, and a request is cancelled"]
pub struct Transfer<T: 'static> {
    completion: Rc<Completion<T>>,
    state: Handle,
    id: TransferId,
    /// A request to wait on, which ends when the transfer does.
    signal: Option<ucp::Request>,
}

/// Identifies a transfer in the exchange's tables.
#[derive(Clone)]
pub(crate) enum TransferId {
    Request {
        peer: u64,
        index: Index,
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
        completion: Rc<Completion<T>>,
        posted: Result<TransferId>,
    ) -> Self {
        let id = posted.unwrap_or_else(|error| {
            completion.end(Err(error));
            TransferId::None
        });
        Self { completion, state, id, signal: None }
    }

    /// Makes the first progress after `deadline` end the transfer with [`Error::DeadlinePassed`].
    /// This replaces any earlier deadline. An offer whose data is already being sent ends too, but
    /// that data may still arrive.
    pub fn with_deadline(self, deadline: Instant) -> Self {
        if self.test() {
            return self;
        }
        let (state, id) = (self.state.clone(), self.id.clone());
        let completion = Rc::downgrade(&self.completion);
        self.completion.deadline.set(Some(deadline));
        let expire = move || {
            if let Some(completion) =
                completion.upgrade().filter(|it| it.deadline.get() == Some(deadline))
            {
                withdraw(&state, &id, &completion);
                completion.end(Err(Error::DeadlinePassed));
            }
        };
        match self.state.worker().and_then(|worker| Ok(worker.call_at(deadline, expire)?)) {
            Ok(timer) => self.completion.timer.set(Some(timer)),
            Err(error) => self.stop(error),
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
        self.stop(Error::Cancelled);
    }

    fn stop(&self, error: Error) {
        if withdraw(&self.state, &self.id, &self.completion) {
            self.completion.end(Err(error));
        }
    }

    #[inline]
    fn spin(&self) -> bool {
        if !self.test()
            && let Ok(worker) = self.state.worker()
        {
            for _ in (0..EAGER_ROUNDS).take_while(|_| !self.test()) {
                worker.progress();
            }
        }
        self.test()
    }

    fn signal(&mut self) -> Result<&mut ucp::Request> {
        let signal = match self.signal.take() {
            Some(signal) => signal,
            None => {
                let (trigger, signal) = self.state.worker()?.trigger()?;
                self.completion.trigger.set(Some(trigger));
                signal
            }
        };
        Ok(self.signal.insert(signal))
    }

    fn take_result(&self) -> Result<T> {
        self.completion.take_result().unwrap_or(Err(Error::Closed))
    }
}

/// Removes a pending transfer from the exchange, and says whether it could. The caller must then
/// end its completion.
fn withdraw<T>(state: &Handle, id: &TransferId, completion: &Rc<Completion<T>>) -> bool {
    let outcome = match id {
        _ if completion.has_ended() => Ok(false),
        &TransferId::Request { peer, index } => {
            state.with(|state| state.cancel_request(peer, index))
        }
        TransferId::Offer(key) => state.with(|state| state.withdraw_offer(key, completion)),
        TransferId::None => Ok(true),
    };
    outcome == Ok(true)
}

impl<T> Drop for Transfer<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.test() && matches!(self.id, TransferId::Request { .. }) {
            self.cancel();
        }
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
