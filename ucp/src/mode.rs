//! How threads may share a worker.
//!
//! A worker and all of its handles carry their mode in their type, so the compiler rejects what
//! the mode does not allow.
//!
//! | Mode | Threads | Cost |
//! |---|---|---|
//! | [`Single`] | The one that made it | None |
//! | [`Serialized`] | Any, one at a time | None |
//! | [`Multi`] | Any, at once | A lock for each call |

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

pub use crate::worker::{Parkable, Parked, SerializedWorker};

/// [`Single`], [`Serialized`] or [`Multi`].
pub trait Mode: private::Mode {}

/// The worker and its handles stay on the thread that made them.
///
/// ```compile_fail,E0277
/// fn give_away(endpoint: ucp::Endpoint) {
///     std::thread::spawn(move || drop(endpoint));
/// }
/// ```
#[derive(Debug)]
pub enum Single {}

/// The handles of a [`SerializedWorker`], while one thread has it for `'w`.
#[derive(Debug)]
pub struct Serialized<'w>(PhantomData<*mut &'w ()>);

/// The worker and its handles are `Send` and `Sync`. Handlers run on whichever thread progresses,
/// one at a time, and other threads' calls wait meanwhile.
///
/// ```
/// # fn share(context: &ucp::Context) -> ucp::Result<()> {
/// let worker = context.worker_builder().multi()?;
/// let endpoint = worker.connect(worker.address())?;
/// std::thread::scope(|threads| {
///     threads.spawn(|| endpoint.tag_send(b"hello", 7).wait());
///     worker.tag_receive(vec![0; 5], 7).wait()
/// })?;
/// # Ok(())
/// # }
/// # let mut config = ucp::Config::default();
/// # config.set("TLS", "self");
/// # share(&ucp::Context::builder().config(config).build().unwrap()).unwrap();
/// ```
#[derive(Debug)]
pub enum Multi {}

impl Mode for Single {}
impl Mode for Serialized<'_> {}
impl Mode for Multi {}

/// What a worker in mode `M` may keep, such as a handler: anything under [`Single`], and otherwise
/// what is `Send`.
///
/// ```compile_fail,E0277
/// fn count(worker: &ucp::Worker<ucp::mode::Multi>, count: std::rc::Rc<std::cell::Cell<u32>>) {
///     worker.on_active_message(0, move |_| count.set(count.get() + 1));
/// }
/// ```
///
/// # Safety
/// The value must be safe to use and to drop on every thread that the mode allows.
pub unsafe trait Fits<M> {}

// SAFETY: The value stays on its thread.
unsafe impl<T> Fits<Single> for T {}
// SAFETY: One thread at a time uses the value.
unsafe impl<T: Send> Fits<Serialized<'_>> for T {}
// SAFETY: The worker's lock lets one thread at a time use the value.
unsafe impl<T: Send> Fits<Multi> for T {}

pub(crate) mod private {
    use std::ops::Deref;

    pub trait Mode: Sized {
        const NAME: &'static str;
        /// Whether other threads may act on the worker while this one waits.
        const IS_SHARED: bool = false;
        type Pointer<T>: Deref<Target = T> + Clone + From<T>;
        type Lock: Lock;
    }

    /// A lock must be re-entrant, since handlers run under it.
    pub trait Lock: Default + 'static {
        type Guard<'a>;

        fn acquire(&self) -> Self::Guard<'_>;
    }
}

impl private::Mode for Single {
    const NAME: &'static str = "single";
    type Pointer<T> = Rc<T>;
    type Lock = ();
}

impl private::Mode for Serialized<'_> {
    const NAME: &'static str = "serialized";
    type Pointer<T> = Rc<T>;
    type Lock = ();
}

impl private::Mode for Multi {
    const NAME: &'static str = "multi";
    const IS_SHARED: bool = true;
    type Pointer<T> = Arc<T>;
    type Lock = ReentrantMutex<()>;
}

impl private::Lock for () {
    type Guard<'a> = ();

    #[inline(always)]
    fn acquire(&self) {}
}

impl private::Lock for ReentrantMutex<()> {
    type Guard<'a> = ReentrantMutexGuard<'a, ()>;

    #[inline]
    fn acquire(&self) -> Self::Guard<'_> {
        self.lock()
    }
}
