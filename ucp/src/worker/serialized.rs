//! The serialized thread mode: a worker, and parked handles, that can move between threads.
//!
//! The inner worker is single-threaded. It can change threads because each live handle borrows it,
//! and a parked handle can be used only by a thread that passes in the worker.

use std::any::Any;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, vec};

use parking_lot::Mutex;

use super::{Shared, Worker};
use crate::mode::Serialized;
use crate::{Endpoint, Error, HeldMessage, Listener, Request, Result};

/// A worker that any thread may use, one at a time, with no lock. It is `Send` but not `Sync`: move
/// it, or put it behind a lock of the program's own.
///
/// Its handles borrow it, so it cannot leave a thread that still has any. [Park](Parked) a handle
/// to keep it across threads.
///
/// ```
/// # fn hand_over(context: &ucp::Context) -> ucp::Result<()> {
/// let worker = context.worker_builder().serialized()?;
/// let endpoint = worker.enter().connect(worker.enter().address())?.park();
/// let receive = worker.enter().tag_receive(vec![0; 5], 7).park();
///
/// let thread = std::thread::spawn(move || -> ucp::Result<_> {
///     let worker = worker.enter();
///     endpoint.get(worker)?.tag_send(b"hello", 7).wait()?;
///     Ok(receive.unpark(worker)?.wait()?.buffer)
/// });
/// assert_eq!(thread.join().unwrap()?, b"hello");
/// # Ok(())
/// # }
/// # let mut config = ucp::Config::default();
/// # config.set("TLS", "self");
/// # hand_over(&ucp::Context::builder().config(config).build().unwrap()).unwrap();
/// ```
///
/// A live handle pins it to the thread, and two threads cannot share it:
///
/// ```compile_fail,E0505
/// fn leave_behind(worker: ucp::mode::SerializedWorker) {
///     let receive = worker.enter().tag_receive(vec![0; 5], 7);
///     std::thread::spawn(move || worker.enter().progress());
/// }
/// ```
///
/// ```compile_fail,E0277
/// fn share(worker: &ucp::mode::SerializedWorker) {
///     std::thread::scope(|threads| drop(threads.spawn(|| worker.enter().progress())));
/// }
/// ```
pub struct SerializedWorker {
    worker: ManuallyDrop<Worker<Serialized<'static>>>,
    drop_queue: Arc<DropQueue>,
}

// SAFETY: When the worker moves, nothing borrows it, so each handle to its state is parked or leaked. What
// the program gave it to keep is `Send`.
unsafe impl Send for SerializedWorker {}

impl SerializedWorker {
    pub(super) fn new(worker: Worker<Serialized<'static>>) -> Self {
        Self { drop_queue: worker.shared.drop_queue(), worker: ManuallyDrop::new(worker) }
    }

    /// Borrows the worker for the calling thread.
    pub fn enter(&self) -> &Worker<Serialized<'_>> {
        if self.drop_queue.has_abandoned.load(Ordering::Relaxed) {
            self.drop_queue.take_abandoned().for_each(drop);
        }
        // SAFETY: The lifetime only keeps handles from outliving this borrow. The worker holds
        // nothing that depends on it, since handlers are `'static`.
        unsafe { &*ptr::from_ref(&*self.worker).cast() }
    }
}

impl Drop for SerializedWorker {
    fn drop(&mut self) {
        // SAFETY: This is the last use.
        unsafe { ManuallyDrop::drop(&mut self.worker) };
        self.drop_queue.drain();
    }
}

impl fmt::Debug for SerializedWorker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.worker.fmt(f)
    }
}

/// A handle of a [`SerializedWorker`] that borrows nothing, and can go to any thread. `park` makes
/// one of an [`Endpoint`], a [`Request`], a [`HeldMessage`] or a [`Listener`].
///
/// If it is dropped, the handle is dropped when the worker is next entered.
pub struct Parked<H: Parkable> {
    /// The handle, from `Box::leak`.
    handle: NonNull<H::Live<'static>>,
    /// `None` for a request that has ended, which belongs to no worker.
    drop_queue: Option<Arc<DropQueue>>,
    kind: PhantomData<fn() -> H>,
}

// SAFETY: The handle is reached only through its worker or its drop queue, and owns only what is `Send`.
unsafe impl<H: Parkable> Send for Parked<H> {}
// SAFETY: A shared reference reaches the handle only through its worker. All that a shared reference to an ended request allows is printing its result.
unsafe impl<H: Parkable> Sync for Parked<H> {}

impl<H: Parkable> Parked<H> {
    /// Lends the handle to the thread that has its `worker`.
    pub fn get<'a, 'w>(&'a self, worker: &'a Worker<Serialized<'w>>) -> Result<&'a H::Live<'w>> {
        self.check(worker)?;
        // SAFETY: The types differ only in a lifetime, for which this thread has the worker.
        Ok(unsafe { self.handle.cast().as_ref() })
    }

    /// Gives the handle to the thread that has its `worker`.
    pub fn unpark<'w>(self, worker: &Worker<Serialized<'w>>) -> Result<H::Live<'w>> {
        self.check(worker)?;
        let mut this = ManuallyDrop::new(self);
        this.drop_queue = None;
        // SAFETY: The types differ only in that lifetime, and the box is taken once.
        Ok(*unsafe { Box::from_raw(this.handle.cast().as_ptr()) })
    }

    fn new(handle: H::Live<'_>, drop_queue: Option<Arc<DropQueue>>) -> Self {
        Self {
            handle: NonNull::from(Box::leak(Box::new(handle))).cast(),
            drop_queue,
            kind: PhantomData,
        }
    }

    fn check(&self, worker: &Worker<Serialized<'_>>) -> Result<()> {
        match (&self.drop_queue, worker.shared.drop_queue.get()) {
            (None, _) => Ok(()),
            (Some(ours), Some(theirs)) if Arc::ptr_eq(ours, theirs) => Ok(()),
            _ => Err(Error::WrongWorker),
        }
    }
}

impl<H: Parkable> Drop for Parked<H> {
    fn drop(&mut self) {
        // SAFETY: This is the last use.
        let handle: Box<dyn Any> = unsafe { Box::from_raw(self.handle.as_ptr()) };
        if let Some(drop_queue) = &self.drop_queue {
            drop_queue.abandon(Abandoned(handle));
        }
    }
}

impl<H: Parkable> fmt::Debug for Parked<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parked").finish_non_exhaustive()
    }
}

/// A kind of handle that can be [`Parked`], named without its mode.
pub trait Parkable: private::Sealed {
    /// The handle itself.
    type Live<'w>: 'w;
}

mod private {
    pub trait Sealed {}
}

macro_rules! parkable {
    ($handle:ident<$($parameter:ident: $($bound:ident)?),*>, $this:ident => $shared:expr) => {
        impl<$($parameter: $($bound +)? 'static),*> private::Sealed for $handle<$($parameter),*> {}

        impl<$($parameter: $($bound +)? 'static),*> Parkable for $handle<$($parameter),*> {
            type Live<'w> = $handle<$($parameter,)* Serialized<'w>>;
        }

        impl<$($parameter: $($bound +)? 'static),*> $handle<$($parameter,)* Serialized<'_>> {
            /// Ends the handle's borrow of the worker, so that both can move to another thread.
            pub fn park($this) -> Parked<$handle<$($parameter),*>> {
                let drop_queue = $shared.map(Shared::drop_queue);
                Parked::new($this, drop_queue)
            }
        }
    };
}

parkable!(Endpoint<>, self => Some(&self.shared));
parkable!(HeldMessage<>, self => Some(&self.shared));
parkable!(Listener<>, self => Some(&self.shared));
parkable!(Request<B: Send, T:>, self => self.worker());

impl Shared<Serialized<'_>> {
    fn drop_queue(&self) -> Arc<DropQueue> {
        Arc::clone(self.drop_queue.get_or_init(Arc::default))
    }
}

/// Holds dropped parked handles until a thread that may use the worker destroys them.
#[derive(Default)]
pub(super) struct DropQueue {
    dropped: Mutex<Dropped>,
    /// Whether the queue is non-empty. It is written under the lock, and read without it.
    has_abandoned: AtomicBool,
}

#[derive(Default)]
struct Dropped {
    abandoned: Vec<Abandoned>,
    /// Whether the worker is gone and no thread is draining, so the next thread to push must drain.
    is_orphaned: bool,
}

struct Abandoned(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Any>);

// SAFETY: The handle is dropped by the thread that has the worker or, after that, by the one that drains.
unsafe impl Send for Abandoned {}

impl DropQueue {
    fn abandon(&self, handle: Abandoned) {
        let mut dropped = self.dropped.lock();
        dropped.abandoned.push(handle);
        self.has_abandoned.store(true, Ordering::Relaxed);
        if mem::take(&mut dropped.is_orphaned) {
            drop(dropped);
            self.drain();
        }
    }

    fn take_abandoned(&self) -> vec::IntoIter<Abandoned> {
        let mut dropped = self.dropped.lock();
        self.has_abandoned.store(false, Ordering::Relaxed);
        mem::take(&mut dropped.abandoned).into_iter()
    }

    /// Drops the handles outside the lock, since a request's buffer may own another handle.
    fn drain(&self) {
        loop {
            let mut dropped = self.dropped.lock();
            let Some(handle) = dropped.abandoned.pop() else { return dropped.is_orphaned = true };
            drop(dropped);
            drop(handle);
        }
    }
}
