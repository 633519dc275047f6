//! Running on [tokio]: a task that drives a worker, and streams as `AsyncRead` and `AsyncWrite`.
//!
//! Requests are futures without any of this, but then each one that is polled progresses the
//! worker. With a driver they only wait, and each is woken when its own operation ends.
//!
//! ```
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//! use ucp::{Context, Features};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let mut config = ucp::Config::default();
//! # config.set("NET_DEVICES", "lo");
//! # let builder = Context::builder().config(config);
//! # #[cfg(any())]
//! let builder = Context::builder();
//! let worker = builder.features(Features::all()).build()?.worker_builder().multi()?;
//! tokio::spawn(ucp::tokio::drive(&worker)?);
//!
//! let listener = worker.listen("127.0.0.1:0".parse()?)?;
//! let mut client = ucp::tokio::Stream::new(worker.dial(listener.local_address())?);
//! let mut server = ucp::tokio::Stream::new(worker.accept(listener.next().await?)?);
//!
//! client.write_all(b"hello").await?;
//! client.shutdown().await?;
//! let mut text = String::new();
//! server.read_to_string(&mut text).await?;
//! assert_eq!(text, "hello");
//! # Ok(())
//! # }
//! ```

use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::{fmt, io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use scopeguard::ScopeGuard;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{ToSocketAddrs, lookup_host};
use ucs::OsContext;
use ucs::event::EventSet;

use crate::mode::{Mode, Multi};
use crate::worker::{Driver, Next};
use crate::{Endpoint, Error, Request, Result, Worker};

/// The most that a [`Stream`] copies from one write.
const MAX_WRITE: usize = 1 << 20;

/// A future that progresses `worker` whenever its descriptor or a call says that there is work,
/// until the worker is dropped. Spawn it: with `tokio::spawn` for a [`Multi`] worker, or on a
/// `LocalSet` for a single-threaded one. The context needs [`Features::WAKEUP`].
///
/// While messages come less than 100 µs apart it polls between them, and lets other tasks run meanwhile.
/// Handlers run in this future, which outlives their panics. If it is dropped, requests go back to
/// progressing by themselves.
///
/// [`Features::WAKEUP`]: crate::Features::WAKEUP
pub fn drive<M: Mode>(worker: &Worker<M>) -> Result<impl Future<Output = Result<()>> + use<M>> {
    let (mut driver, events) = Driver::new(worker)?;
    Ok(async move {
        // SAFETY: The set owns its descriptor, and never changes it.
        let events = unsafe { AsyncFd::register_with_interest(Events(events), Interest::READABLE) };
        let events = events.or_cannot("register a worker with tokio")?;
        poll_fn(|context| poll_driver(&mut driver, &events, context)).await
    })
}

/// Looks up `address`, such as `"node7:4000"`, and [dials](Worker::dial) each result in turn until one
/// has accepted. Dropping the future gives up.
pub async fn dial<M: Mode>(
    worker: &Worker<M>,
    address: impl ToSocketAddrs + fmt::Display,
) -> Result<Endpoint<M>> {
    let name = address.to_string();
    let mut failure = Error::Unreachable(format!("{name}: it has no address").into());
    let found = lookup_host(address)
        .await
        .map_err(|error| Error::Unreachable(format!("{name}: {error}").into()))?;
    for address in found {
        let endpoint = Endpoint::owner(&worker.shared, |engine| {
            engine.dial(address, Some(&name), Default::default())
        })?;
        let connected = endpoint.connected();
        // The endpoint is aborted if it is given up, since a close would wait for it to connect.
        let attempt = scopeguard::guard(endpoint, Endpoint::abort);
        match connected.await.map_err(Error::from) {
            Ok(_) => return Ok(ScopeGuard::into_inner(attempt)),
            Err(error @ Error::Rejected(_)) => return Err(error),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn poll_driver<M: Mode>(
    driver: &mut Driver<M>,
    events: &AsyncFd<Events>,
    context: &mut Context<'_>,
) -> Poll<Result<()>> {
    // Readiness is forgotten before the driver runs, so an event during that run wakes us.
    while let Poll::Ready(ready) = events.poll_read_ready(context) {
        ready.or_cannot("wait for a worker")?.clear_ready();
    }
    match driver.run(context.waker())? {
        // A task that only woke itself would keep the future of `block_on` waiting for dozens of turns.
        Next::Yield => _ = pin!(tokio::task::yield_now()).poll(context),
        // Tokio sees only edges, and a descriptor that was ready before the run makes none.
        Next::Sleep if events.get_ref().is_ready() => context.waker().wake_by_ref(),
        Next::Sleep => {}
        Next::Stop => return Poll::Ready(Ok(())),
    }
    Poll::Pending
}

struct Events(EventSet);

impl Events {
    fn is_ready(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// An endpoint's stream, for tokio's I/O traits.
///
/// Reading and writing are cancel-safe. A write is copied and goes on in the background; `flush`
/// waits for it. `shutdown` is [`Endpoint::shutdown`]: the peer reads the end of the stream, and
/// this side can still read.
pub struct Stream<M: Mode = Multi> {
    endpoint: Endpoint<M>,
    readable: Option<Request<(), (), M>>,
    writing: Option<Request<Vec<u8>, (), M>>,
    /// The buffer of the last write, kept for the next.
    spare: Vec<u8>,
    ending: Ending<M>,
}

enum Ending<M: Mode> {
    No,
    Pending(Request<(), (), M>),
    Done(Result<()>),
}

impl<M: Mode> Stream<M> {
    /// Wraps `endpoint`.
    pub fn new(endpoint: Endpoint<M>) -> Self {
        Self { endpoint, readable: None, writing: None, spare: Vec::new(), ending: Ending::No }
    }

    /// The endpoint, for its other operations.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// Gives the endpoint back. A write that is under way goes on.
    pub fn into_endpoint(self) -> Endpoint<M> {
        self.endpoint
    }

    fn poll_written(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(writing) = &mut self.writing {
            let result = ready!(Pin::new(writing).poll(context));
            self.writing = None;
            self.spare = result?.buffer;
        }
        Poll::Ready(Ok(()))
    }
}

impl<M: Mode> AsyncRead for Stream<M> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { endpoint, readable, .. } = &mut *self;
        while buffer.remaining() > 0 {
            if let Some(request) = readable {
                // If the stream has failed, the next receive says so.
                let _ = ready!(Pin::new(request).poll(context));
                *readable = None;
            }
            if let Some(count) = endpoint.try_stream_receive(buffer.initialize_unfilled())? {
                buffer.advance(count);
                break;
            }
            *readable = Some(endpoint.stream_readable());
        }
        Poll::Ready(Ok(()))
    }
}

impl<M: Mode> AsyncWrite for Stream<M> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !matches!(self.ending, Ending::No) {
            return Poll::Ready(Err(Error::Closed.into()));
        }
        ready!(self.poll_written(context))?;
        let (mut buffer, count) = (mem::take(&mut self.spare), bytes.len().min(MAX_WRITE));
        buffer.clear();
        buffer.extend_from_slice(&bytes[..count]);
        let mut request = self.endpoint.stream_send(buffer);
        if request.test() {
            self.spare = request.wait()?.buffer;
        } else {
            self.writing = Some(request);
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_written(context).map_err(io::Error::from)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_written(context))?;
        loop {
            self.ending = match &mut self.ending {
                Ending::No => Ending::Pending(self.endpoint.shutdown()),
                Ending::Pending(request) => {
                    let result = ready!(Pin::new(request).poll(context));
                    Ending::Done(result.map(drop).map_err(Error::from))
                }
                Ending::Done(result) => return Poll::Ready(result.clone().map_err(Into::into)),
            };
        }
    }
}

impl<M: Mode> Unpin for Stream<M> {}

impl<M: Mode> fmt::Debug for Stream<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.endpoint).finish()
    }
}
