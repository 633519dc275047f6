//! A worker that threads take turns with, and the handles that travel with it.
//!
//! Inside it is a single-threaded worker. That can change threads because each live handle borrows
//! it, and a parked one is touched only by a thread that shows the worker.

use std::any::Any;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, vec};

use parking_lot::Mutex;

use super::{Shared, Worker};
use crate::mode::Serialized;
use crate::{Endpoint, Error, HeldMessage, Listener, Request, Result};

/// A worker that any thread may use, one at a time, with no lock. It is `Send` but not `Sync`: move
/// it, or put it behind a lock of the program's own.
///
/// Its handles borrow it, so it cannot leave a thread that still has any. Those that are to last
/// are [parked](Parked).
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
    lot: Arc<Lot>,
}

// SAFETY: When it moves, nothing borrows it, so each handle to its state is parked or leaked. What
// the program gave it to keep is `Send`.
unsafe impl Send for SerializedWorker {}

impl SerializedWorker {
    pub(super) fn new(worker: Worker<Serialized<'static>>) -> Self {
        Self { lot: worker.shared.lot(), worker: ManuallyDrop::new(worker) }
    }

    /// The worker, for this thread's turn.
    pub fn enter(&self) -> &Worker<Serialized<'_>> {
        self.lot.take_abandoned().for_each(drop);
        // SAFETY: The lifetime only keeps handles from outliving this borrow. The worker holds
        // nothing that depends on it, since handlers are `'static`.
        unsafe { &*ptr::from_ref(&*self.worker).cast() }
    }
}

impl Drop for SerializedWorker {
    fn drop(&mut self) {
        // SAFETY: This is the last use.
        unsafe { ManuallyDrop::drop(&mut self.worker) };
        self.lot.sweep();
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
    /// From `Box::leak`.
    handle: NonNull<H::Live<'static>>,
    /// `None` for a request that has ended, which belongs to no worker.
    lot: Option<Arc<Lot>>,
    kind: PhantomData<fn() -> H>,
}

// SAFETY: The handle is reached only through its worker or its lot, and owns only what is `Send`.
unsafe impl<H: Parkable> Send for Parked<H> {}
// SAFETY: As above. All that a shared reference to an ended request allows is printing its result.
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
        this.lot = None;
        // SAFETY: As above, and the box is taken once.
        Ok(*unsafe { Box::from_raw(this.handle.cast().as_ptr()) })
    }

    fn new(handle: H::Live<'_>, lot: Option<Arc<Lot>>) -> Self {
        Self { handle: NonNull::from(Box::leak(Box::new(handle))).cast(), lot, kind: PhantomData }
    }

    fn check(&self, worker: &Worker<Serialized<'_>>) -> Result<()> {
        match (&self.lot, worker.shared.lot.get()) {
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
        if let Some(lot) = &self.lot {
            lot.abandon(Abandoned(handle));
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
            /// Frees it from the present thread's turn with the worker.
            pub fn park($this) -> Parked<$handle<$($parameter),*>> {
                let lot = $shared.map(Shared::lot);
                Parked::new($this, lot)
            }
        }
    };
}

parkable!(Endpoint<>, self => Some(&self.shared));
parkable!(HeldMessage<>, self => Some(&self.shared));
parkable!(Listener<>, self => Some(&self.shared));
parkable!(Request<B: Send, T:>, self => self.worker());

impl Shared<Serialized<'_>> {
    fn lot(&self) -> Arc<Lot> {
        Arc::clone(self.lot.get_or_init(Arc::default))
    }
}

/// Where parked handles that were dropped wait for a thread that may touch them.
#[derive(Default)]
pub(super) struct Lot(Mutex<Yard>);

#[derive(Default)]
struct Yard {
    abandoned: Vec<Abandoned>,
    /// Whether the worker is gone and nobody is sweeping, so that the next to come must.
    is_unattended: bool,
}

struct Abandoned(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Any>);

// SAFETY: It is dropped by the thread that has the worker or, after that, by the one that sweeps.
unsafe impl Send for Abandoned {}

impl Lot {
    fn abandon(&self, handle: Abandoned) {
        let mut yard = self.0.lock();
        yard.abandoned.push(handle);
        if mem::take(&mut yard.is_unattended) {
            drop(yard);
            self.sweep();
        }
    }

    fn take_abandoned(&self) -> vec::IntoIter<Abandoned> {
        mem::take(&mut self.0.lock().abandoned).into_iter()
    }

    /// Drops them outside the lock, since a request's buffer may own another.
    fn sweep(&self) {
        loop {
            let mut yard = self.0.lock();
            let Some(handle) = yard.abandoned.pop() else { return yard.is_unattended = true };
            drop(yard);
            drop(handle);
        }
    }
}
