//! Host memory through which GPU data is staged.

use std::sync::atomic::Ordering;

use ucs::{Pages, Result, log_debug};
use uct::Buffer;

use crate::Gpu;
use crate::driver::call;
use crate::gpu::Pooled;

/// The most fragments that are pinned in one context. Further ones are pageable, and slower.
const MAX_PINNED: usize = 128;

/// A buffer in the host's memory with a stream of its own while it is being copied. Dropping it waits for its copies.
pub struct Fragment {
    gpu: &'static Gpu,
    /// This is `None` only while the fragment is being dropped.
    pages: Option<Pages>,
    is_pinned: bool,
    stream: Option<Pooled>,
}

impl Fragment {
    /// The number of bytes. A GPU copies them in less time than a processor would, so a worker may
    /// wait for one fragment.
    pub const SIZE: usize = 256 << 10;

    /// Takes a free fragment of `gpu`, or makes one.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let free = gpu.fragments.lock().pop();
        let (is_pinned, pages) = match free {
            Some(pages) => (true, pages),
            None => Pages::new(Self::SIZE, None).map(|pages| (pin(gpu, &pages), pages))?,
        };
        Ok(Self { gpu, pages: Some(pages), is_pinned, stream: None })
    }

    /// The `length` bytes from `offset`, which must lie inside.
    pub fn part(&self, offset: usize, length: usize) -> Buffer {
        assert!(offset <= Self::SIZE && length <= Self::SIZE - offset);
        let start = self.pages.as_ref().expect("a live fragment has its pages").start();
        Buffer::new(start.wrapping_add(offset), length)
    }

    /// Starts to copy the GPU's `source` to `offset` in the fragment.
    ///
    /// # Safety
    /// `source` must stay valid until [`Self::wait`] returns.
    pub unsafe fn load(&mut self, offset: usize, source: Buffer) -> Result<()> {
        // SAFETY: The caller keeps the source valid, and the part is inside the fragment.
        unsafe { self.copy(self.part(offset, source.length).pointer, source) }
    }

    /// Starts to fill the GPU's `destination` from `offset` in the fragment.
    ///
    /// # Safety
    /// `destination` must stay valid until [`Self::wait`] returns.
    pub unsafe fn store(&mut self, offset: usize, destination: Buffer) -> Result<()> {
        // SAFETY: The caller keeps the destination valid, and the part is inside the fragment.
        unsafe { self.copy(destination.pointer, self.part(offset, destination.length)) }
    }

    unsafe fn copy(&mut self, to: *mut u8, from: Buffer) -> Result<()> {
        let [to, start] = [to, from.pointer].map(|pointer| pointer.expose_provenance() as u64);
        let stream = self.stream.take().map_or_else(|| self.gpu.stream(), Ok)?;
        let stream = self.stream.insert(stream).handle;
        // SAFETY: The caller keeps both ranges valid, and the stream belongs to the context.
        self.gpu.enter(|| unsafe { call!(cuMemcpyAsync(to, start, from.length, stream)) })
    }

    /// Blocks until the fragment's copies have finished.
    pub fn wait(&mut self) -> Result<()> {
        self.stream.take().map_or(Ok(()), |stream| self.gpu.wait(&stream))
    }
}

impl Drop for Fragment {
    fn drop(&mut self) {
        // A wait fails only in a context that has stopped all of its work.
        let _ = self.wait();
        self.gpu.fragments.lock().extend(self.pages.take_if(|_| self.is_pinned));
    }
}

/// Says whether the pages could be pinned. They are ours, so they stay valid if the context is destroyed.
fn pin(gpu: &Gpu, pages: &Pages) -> bool {
    // SAFETY: Pinned pages are unmapped only after their context has been destroyed.
    let register = || unsafe { call!(cuMemHostRegister_v2(pages.start(), Fragment::SIZE, 0)) };
    gpu.pinned.fetch_add(1, Ordering::Relaxed) < MAX_PINNED
        && gpu.enter(register).inspect_err(|error| log_debug!("{error}")).is_ok()
}
