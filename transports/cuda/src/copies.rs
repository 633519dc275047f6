//! Copies to and from one peer's memory. Each is a list of blocks, which the GPU finishes by itself.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::Result;
use uct::Block;

use crate::driver::{Code, CopyAttributes, Handle, NOT_READY, NOT_SUPPORTED, call, check, code};
use crate::gpu::Pooled;
use crate::lease::Writer;
use crate::{Gpu, View, cache};

const SOURCE_IN_STREAM_ORDER: i32 = 1;

/// The copies that are under way, which end in order. Dropping this waits for them.
pub struct Copies {
    streams: Vec<(&'static Gpu, Pooled)>,
    flights: Arc<Flights>,
}

#[derive(Default)]
pub(crate) struct Flights(Mutex<VecDeque<Flight>>);

struct Flight {
    view: View,
    event: Pooled,
    is_put: bool,
    /// A put's lease, until it is known to have landed.
    writer: Option<Writer>,
    /// Whether a callback follows the copy on its stream.
    is_armed: bool,
}

impl Default for Copies {
    fn default() -> Self {
        let flights = Arc::default();
        cache::watch(&flights);
        Self { streams: Vec::new(), flights }
    }
}

impl Copies {
    /// Starts to copy `blocks` to the memory of `view` if this `is_put`, and otherwise from it.
    /// After an error no block is in use.
    ///
    /// # Safety
    /// The local buffers must stay valid until [`Self::poll`] has reported the copy, or this is dropped.
    pub unsafe fn start(&mut self, view: View, blocks: &[Block], is_put: bool) -> Result<()> {
        let (gpu, lessee) = (view.mapping.gpu, &view.mapping.lessee);
        let writer = match is_put {
            true => Some(lessee.write(view.export)?),
            false => lessee.check(view.export).map(|()| None)?,
        };
        let (list, event) = (List::new(&view, blocks, is_put)?, gpu.event()?);
        let stream = self.stream(gpu)?;
        // SAFETY: The caller keeps the local buffers, and the flight keeps the mapping.
        let started = gpu.enter(|| unsafe {
            list.copy(stream.handle)?;
            call!(cuEventRecord(event.handle, stream.handle))
        });
        if let Err(error) = started {
            return gpu.wait(stream).and(Err(error));
        }
        self.flights.0.lock().push_back(Flight { view, event, is_put, writer, is_armed: false });
        Ok(())
    }

    fn stream(&mut self, gpu: &'static Gpu) -> Result<&Pooled> {
        let index = self.streams.iter().position(|(other, _)| *other == gpu);
        if index.is_none() {
            self.streams.push((gpu, gpu.stream()?));
        }
        Ok(&self.streams[index.unwrap_or(self.streams.len() - 1)].1)
    }

    /// The result of the oldest copy, if that has ended.
    pub fn poll(&mut self) -> Option<Result<()>> {
        let result = self.flights.0.lock().front()?.result()?;
        let Flight { view, is_put, .. } = self.flights.0.lock().pop_front()?;
        // What was read is valid only if the owner has not taken the memory back meanwhile.
        Some(
            result.and_then(
                |()| if is_put { Ok(()) } else { view.mapping.lessee.check(view.export) },
            ),
        )
    }

    /// Has `wake` called on the driver's thread after the oldest copy has ended, unless an earlier
    /// call has seen to that. `wake` must not use CUDA.
    pub fn arm<F: FnOnce() + Send + 'static>(&mut self, wake: F) -> Result<()> {
        unsafe extern "C" fn run<F: FnOnce()>(_: Handle, _: Code, wake: *mut c_void) {
            // SAFETY: `arm` made the box, and the driver calls this once.
            ucs::catch_panic(unsafe { *Box::from_raw(wake.cast::<F>()) });
        }
        let flights = Arc::clone(&self.flights);
        let mut flights = flights.0.lock();
        let Some(oldest) = flights.front().filter(|flight| !flight.is_armed) else { return Ok(()) };
        let gpu = oldest.view.mapping.gpu;
        let (stream, wake) = (self.stream(gpu)?.handle, Box::into_raw(Box::new(wake)));
        // Unlike `cuLaunchHostFunc`, this calls back after a fault in the context too.
        // SAFETY: The stream belongs to the context. The box is the callback's, unless that is refused.
        unsafe {
            let added = gpu.enter(|| call!(cuStreamAddCallback(stream, run::<F>, wake.cast(), 0)));
            added.inspect_err(|_| drop(Box::from_raw(wake)))?;
        }
        flights.iter_mut().for_each(|flight| flight.is_armed |= flight.view.mapping.gpu == gpu);
        Ok(())
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        if !self.flights.0.lock().is_empty() {
            // A wait fails only in a context that has stopped all of its work.
            self.streams.iter().for_each(|(gpu, stream)| _ = gpu.wait(stream));
        }
    }
}

impl Flights {
    /// Lets the owners have their memory back from the puts that have landed.
    pub(crate) fn end_leases(&self) {
        for flight in self.0.lock().iter_mut() {
            if flight.writer.is_some() && flight.result().is_some() {
                flight.writer = None;
            }
        }
    }
}

impl Flight {
    fn result(&self) -> Option<Result<()>> {
        // SAFETY: The event belongs to the context.
        match self.view.mapping.gpu.enter(|| Ok(unsafe { code!(cuEventQuery(self.event.handle)) }))
        {
            Ok(NOT_READY) => None,
            code => Some(code.and_then(|code| check("a copy on the GPU", code))),
        }
    }
}

/// The arrays that a batch takes.
#[derive(Default)]
struct List {
    to: Vec<u64>,
    from: Vec<u64>,
    sizes: Vec<usize>,
}

impl List {
    fn new(View { mapping, .. }: &View, blocks: &[Block], is_put: bool) -> Result<Self> {
        let mut list = Self::default();
        for &Block { local, address } in blocks.iter().filter(|block| block.local.length > 0) {
            let room = mapping.remote.end.saturating_sub(address);
            if address < mapping.remote.start || local.length as u64 > room {
                return Err(ucs::error!(OutOfRange, "a block leaves the peer's GPU memory"));
            }
            let ours = local.pointer.expose_provenance() as u64;
            let theirs = mapping.local + (address - mapping.remote.start);
            list.to.push(if is_put { theirs } else { ours });
            list.from.push(if is_put { ours } else { theirs });
            list.sizes.push(local.length);
        }
        Ok(list)
    }

    /// Queues the copies as one batch or, before CUDA 12.8, one by one.
    ///
    /// # Safety
    /// The stream's context must be current, and the ranges stay valid until the stream has run.
    unsafe fn copy(&self, stream: Handle) -> Result<()> {
        let Self { to, from, sizes } = self;
        let attributes = CopyAttributes {
            source_access_order: SOURCE_IN_STREAM_ORDER,
            location_hints: [0; 4],
            flags: 0,
        };
        // SAFETY: The arrays have one length, and the caller answers for the rest.
        unsafe {
            let code = match sizes.len() {
                ..=1 => NOT_SUPPORTED,
                count => code!(cuMemcpyBatchAsync(
                    to.as_ptr(),
                    from.as_ptr(),
                    sizes.as_ptr(),
                    count,
                    &attributes,
                    &0,
                    1,
                    &mut 0,
                    stream
                )),
            };
            if code != NOT_SUPPORTED {
                return check("cuMemcpyBatchAsync", code);
            }
            (0..sizes.len())
                .try_for_each(|it| call!(cuMemcpyAsync(to[it], from[it], sizes[it], stream)))
        }
    }
}
