//! Streams, events and copies.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::*;

const DELAY: Duration = Duration::from_micros(200);

type Callback = unsafe extern "C" fn(usize, i32, usize);

pub(crate) struct Stream {
    context: usize,
    context_id: u64,
    work: VecDeque<(Instant, Work)>,
}

pub(crate) struct Event {
    context_id: u64,
    /// The number of its recordings that no stream has reached yet.
    pending: u32,
}

enum Work {
    /// The ids are those of the allocations when the copy was queued, or zero for the host's memory.
    Copy {
        to: u64,
        from: u64,
        size: usize,
        ids: [u64; 2],
    },
    Set {
        to: u64,
        value: u8,
        size: usize,
    },
    Record(usize),
    Call(Callback, usize),
}

impl Driver {
    /// The index of a stream of the current context. The library has no use for the default one.
    fn stream(&mut self, handle: usize) -> Result<usize> {
        let (id, index) = (self.current_context()?.id, handle.wrapping_sub(16));
        require(self.streams.get(index).is_some_and(|it| it.context_id == id), INVALID_HANDLE)?;
        Ok(index)
    }

    fn event(&mut self, handle: usize) -> Result<&mut Event> {
        let id = self.current_context()?.id;
        self.events
            .get_mut(handle.wrapping_sub(1))
            .filter(|it| it.context_id == id)
            .ok_or(INVALID_HANDLE)
    }

    fn queue(&mut self, stream: usize, work: Work) -> Result {
        let stream = self.stream(stream)?;
        self.streams[stream].work.push_back((Instant::now() + DELAY, work));
        HAS_WORK.notify_all();
        Ok(())
    }

    fn ids(&self, addresses: [u64; 2]) -> [u64; 2] {
        addresses.map(|address| self.range(address).map_or(0, |(range, _)| range.id))
    }

    unsafe fn queue_copy(&mut self, to: u64, from: u64, size: usize, stream: usize) -> Result {
        require(!self.has_faulted, ILLEGAL_ADDRESS)?;
        self.current().and_then(|context| self.copy(context, to, from, size, false))?;
        self.queue(stream, Work::Copy { to, from, size, ids: self.ids([to, from]) })
    }

    /// Checks a copy and, if it `is_due`, carries it out.
    unsafe fn copy(&self, context: usize, to: u64, from: u64, size: usize, is_due: bool) -> Result {
        let mut done = 0;
        while done < size {
            let (destination, room) = self.resolve(context, to + done as u64, size - done)?;
            let (source, count) = self.resolve(context, from + done as u64, room)?;
            if is_due {
                destination.copy_from(source, count);
            }
            done += count;
        }
        Ok(())
    }

    /// Runs the work of a stream that is due by `now`.
    fn run(&mut self, index: usize, now: Instant) {
        let context = self.streams[index].context;
        while let Some((_, work)) = self.streams[index].work.pop_front_if(|(due, _)| *due <= now) {
            // SAFETY: The program keeps what it has queued valid.
            unsafe {
                match work {
                    Work::Copy { .. } | Work::Set { .. } if self.has_faulted => {}
                    Work::Copy { to, from, size, ids } => {
                        assert_eq!(self.ids([to, from]), ids, "memory was freed during a copy");
                        self.copy(context, to, from, size, true)
                            .expect("a chunk was unmapped during a copy");
                    }
                    Work::Set { to, value, size } => {
                        self.resolve(context, to, size).unwrap().0.write_bytes(value, size);
                    }
                    Work::Record(event) => self.events[event - 1].pending -= 1,
                    Work::Call(function, data) => {
                        function(index + 16, self.status().err().unwrap_or(0), data)
                    }
                }
            }
        }
    }

    fn status(&self) -> Result {
        require(!self.has_faulted, ILLEGAL_ADDRESS)
    }
}

/// The simulated GPU, which runs what nobody waits for once its delay has passed.
pub(crate) fn run_late() {
    let is_idle = |driver: &mut Option<Driver>| {
        driver
            .as_ref()
            .is_none_or(|it| it.is_held || it.streams.iter().all(|it| it.work.is_empty()))
    };
    loop {
        std::thread::sleep(DELAY);
        let mut driver = HAS_WORK.wait_while(DRIVER.lock().unwrap(), is_idle).unwrap();
        let (driver, now) = (driver.as_mut().unwrap(), Instant::now());
        (0..driver.streams.len()).for_each(|stream| driver.run(stream, now));
    }
}

export! {
    fn cuStreamCreate(driver, stream: *mut usize, flags: u32) {
        assert_eq!(flags, 1, "a blocking stream would wait for the program's kernels");
        let (context, context_id) = (driver.current()?, driver.current_context()?.id);
        *stream = driver.streams.len() + 16;
        driver.streams.push(Stream { context, context_id, work: VecDeque::new() });
    }

    fn cuStreamSynchronize(driver, stream: usize) {
        if stream != 0 {
            driver.stream(stream).map(|stream| driver.run(stream, Instant::now() + DELAY))?;
        }
        driver.status()?;
    }

    fn cuStreamAddCallback(driver, stream: usize, function: Callback, data: usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        driver.queue(stream, Work::Call(function, data))?;
    }

    fn cuEventCreate(driver, event: *mut usize, _flags: u32) {
        let context_id = driver.current_context()?.id;
        driver.events.push(Event { context_id, pending: 0 });
        *event = driver.events.len();
    }

    fn cuEventRecord(driver, event: usize, stream: usize) {
        driver.stream(stream)?;
        driver.event(event)?.pending += 1;
        driver.queue(stream, Work::Record(event))?;
    }

    fn cuEventQuery(driver, event: usize) {
        require(driver.event(event)?.pending == 0, NOT_READY).and(driver.status())?;
    }

    fn cuMemsetD8Async(driver, to: u64, value: u8, size: usize, stream: usize) {
        driver.range(to)?;
        driver.queue(stream, Work::Set { to, value, size })?;
    }

    fn cuMemcpy(driver, to: u64, from: u64, size: usize) {
        driver.current().and_then(|context| driver.copy(context, to, from, size, true))?;
    }

    fn cuMemcpyAsync(driver, to: u64, from: u64, size: usize, stream: usize) {
        driver.queue_copy(to, from, size, stream)?;
    }

    // The copies of a batch have no order, so they run backwards.
    fn cuMemcpyBatchAsync(
        driver,
        to: *const u64,
        from: *const u64,
        sizes: *const usize,
        count: usize,
        attributes: &[i32; 6],
        first: &usize,
        attribute_count: usize,
        _failed: &mut usize,
        stream: usize,
    ) {
        require(!driver.lacks_batches, NOT_SUPPORTED)?;
        require((1..=3).contains(&attributes[0]) && (*first, attribute_count) == (0, 1), INVALID_VALUE)?;
        for index in (0..count).rev() {
            require(*sizes.add(index) > 0, INVALID_VALUE)?;
            driver.queue_copy(*to.add(index), *from.add(index), *sizes.add(index), stream)?;
        }
    }
}
