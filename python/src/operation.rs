//! What a request waits for: an operation of `ucp`, a future, or a task on another thread.
#![forbid(unsafe_code)]

use std::pin::Pin;
use std::task::{Context, Poll};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::sync::oneshot;
use ucp::mode::Multi;

use crate::error::Result;

/// Makes a result into a Python object, once the GIL is held.
pub type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub fn value<T: for<'py> IntoPyObject<'py>>(make: impl FnOnce() -> T + Send + 'static) -> Value {
    Box::new(|py| make().into_py_any(py))
}

pub fn none() -> Value {
    Box::new(|py| Ok(py.None()))
}

pub trait Operation: Send {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Value>>;

    /// Withdraws the operation. It returns the outcome if that has come first, and would be lost.
    fn cancel(&mut self) -> Option<Result<Value>> {
        None
    }
}

/// A send, an access, a flush or a close. It goes on when it is dropped.
impl<B: Send> Operation for ucp::Request<B, (), Multi> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Value>> {
        Pin::new(self).poll(context).map(|outcome| Ok(outcome.map(|_| none())?))
    }

    fn cancel(&mut self) -> Option<Result<Value>> {
        ucp::Request::cancel(self);
        self.take_result()?.ok().map(|_| Ok(none()))
    }
}

/// A future that loses nothing when it is dropped.
pub struct Lazy(Pin<Box<dyn Future<Output = Result<Value>> + Send>>);

impl Lazy {
    pub fn new(future: impl Future<Output = Result<Value>> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }
}

impl Operation for Lazy {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Value>> {
        self.0.as_mut().poll(context)
    }
}

/// Work on a background thread, which has the matching [`Reporter`].
pub struct Task {
    outcome: Option<oneshot::Receiver<Result<Value>>>,
    cancellation: Option<oneshot::Sender<()>>,
}

pub struct Reporter {
    outcome: oneshot::Sender<Result<Value>>,
    cancellation: oneshot::Receiver<()>,
}

impl Task {
    pub fn new() -> (Self, Reporter) {
        let ((sender, outcome), (cancel, cancellation)) = (oneshot::channel(), oneshot::channel());
        let task = Self { outcome: Some(outcome), cancellation: Some(cancel) };
        (task, Reporter { outcome: sender, cancellation })
    }
}

impl Operation for Task {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Value>> {
        let outcome = self.outcome.as_mut().expect("a cancelled task is dropped");
        Pin::new(outcome).poll(context).map(|it| it.unwrap_or(Err(ucp::Error::Closed.into())))
    }

    fn cancel(&mut self) -> Option<Result<Value>> {
        self.cancellation.take()?.send(()).unwrap_or_default();
        self.outcome.take()?.blocking_recv().ok().filter(Result::is_ok)
    }
}

impl Reporter {
    /// Reports the outcome of `work`, or drops that once the request is cancelled or dropped.
    pub async fn run(self, work: impl Future<Output = Result<Value>>) {
        self.run_with(Box::pin(work), |outcome| outcome, |_, _| None).await;
    }

    /// Reports the outcome of `work`. If the request ends first, `stop` learns whether that was
    /// cancelled or only dropped, and may still give an outcome.
    pub async fn run_with<F: Future + Unpin>(
        self,
        mut work: F,
        convert: impl FnOnce(F::Output) -> Result<Value>,
        stop: impl FnOnce(F, bool) -> Option<F::Output>,
    ) {
        let outcome = tokio::select! {
            biased;
            outcome = &mut work => Some(outcome),
            cancelled = self.cancellation => stop(work, cancelled.is_ok()),
        };
        if let Some(outcome) = outcome {
            drop(self.outcome.send(convert(outcome)));
        }
    }

    pub fn fail(self, error: crate::error::Error) {
        drop(self.outcome.send(Err(error)));
    }
}
