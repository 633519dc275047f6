//! GPU memory as an operation's data, and staging it through fragments in the host's memory.
//!
//! The GPU copies one fragment while a transport works on another. A worker waits for at most the
//! fragment that it needs now, which takes no longer than copying that itself would.

use std::collections::VecDeque;
use std::ops::Range;

use uct::Buffer;
use uct_cuda::{Fragment, Place};

use super::Data;

/// The most fragments that a send has lent to its transport, and that a receive leaves to the GPU.
const MAX_LENT: usize = 8;
const MAX_STORING: usize = 2;

pub(crate) struct GpuData {
    pub place: Place,
    /// The buffers, which only the GPU can reach.
    pub spans: Data,
    /// Whether a fragment may be loaded before it is asked for. That needs the memory to stay valid
    /// between calls.
    pub reads_ahead: bool,
    /// A send's present fragment and its next, each with the part of the data that it holds.
    loaded: VecDeque<(Range<usize>, Fragment)>,
    /// The fragment that a receive is filling, with the part of the data that it holds.
    filling: Option<(Range<usize>, Fragment)>,
    /// The fragments that a transport may still read, or that the GPU is storing.
    busy: VecDeque<Fragment>,
    failure: Option<ucs::Error>,
}

impl GpuData {
    pub(crate) fn new(place: Place, spans: Data) -> Self {
        let (loaded, filling, busy, failure) = Default::default();
        Self { place, spans, reads_ahead: true, loaded, filling, busy, failure }
    }

    /// Brings up to `count` bytes from `offset` to the host, and says how many. While earlier bytes
    /// are `on_loan` to a transport, that may be none.
    pub(crate) fn stage(
        &mut self,
        offset: usize,
        count: usize,
        on_loan: bool,
    ) -> ucs::Result<usize> {
        while let Some((_, sent)) = self.loaded.pop_front_if(|(range, _)| !range.contains(&offset))
        {
            self.busy.push_back(sent);
        }
        if !on_loan {
            self.busy.clear();
        }
        if self.loaded.is_empty() {
            self.load(offset)?;
        }
        let Some((range, fragment)) = self.loaded.front_mut() else { return Ok(0) };
        let end = fragment.wait().map(|()| range.end)?;
        if self.reads_ahead && self.loaded.len() == 1 {
            self.load(end)?;
        }
        Ok(count.min(end - offset))
    }

    /// Starts to load the fragment at `offset`, unless there is none or too many are on loan.
    fn load(&mut self, offset: usize) -> ucs::Result<()> {
        let range = offset..self.spans.len().min(offset + Fragment::SIZE);
        if !range.is_empty() && self.busy.len() < MAX_LENT {
            let mut fragment = Fragment::new(self.place.gpu)?;
            for (start, span) in self.spans.segments(range.clone()) {
                // SAFETY: The operation's buffer stays valid until it has settled.
                unsafe { fragment.load(start - offset, span) }?;
            }
            self.loaded.push_back((range, fragment));
        }
        Ok(())
    }

    /// The `count` bytes from `offset`, if they have been [staged](Self::stage).
    pub(crate) fn staged(&self, offset: usize, count: usize) -> Option<Buffer> {
        let (range, fragment) = self.loaded.front().filter(|(range, _)| range.contains(&offset))?;
        Some(fragment.part(offset - range.start, count))
    }

    /// Frees the fragment whose last bytes have been copied out of it, since the send may stay pending.
    pub(crate) fn unstage(&mut self) {
        self.loaded.clear();
    }

    /// Room on the host for up to `most` bytes from `offset`, which [`Self::commit`] passes on. There
    /// is none after a failure, or if a fragment that is `on_loan` to a transport must go first.
    pub(crate) fn room(&mut self, offset: usize, most: usize, on_loan: bool) -> Option<Buffer> {
        let has_room = |range: &Range<usize>| range.end == offset && range.len() < Fragment::SIZE;
        if !self.filling.as_ref().is_some_and(|(range, _)| has_room(range)) {
            if on_loan {
                return None;
            }
            let next = self.store(MAX_STORING).and_then(|()| Fragment::new(self.place.gpu));
            self.filling = Some((offset..offset, next.map_err(|it| self.failure = Some(it)).ok()?));
        }
        let (range, fragment) = self.filling.as_ref()?;
        let most = most.min(self.spans.len().saturating_sub(offset));
        Some(fragment.part(range.len(), most.min(Fragment::SIZE - range.len())))
    }

    /// Records that `count` bytes of the last [room](Self::room) are filled, or will be once its loan ends.
    pub(crate) fn commit(&mut self, count: usize) {
        self.filling.iter_mut().for_each(|(range, _)| range.end += count);
    }

    /// Passes on `bytes`, which must fit, from `offset`. A failure is kept for [`Self::settle`].
    pub(crate) fn write(&mut self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty()
            && let Some(Buffer { pointer, length, .. }) = self.room(offset, bytes.len(), false)
        {
            // SAFETY: The room is part of a fragment, and no longer than the bytes.
            unsafe { uct::copy(bytes.as_ptr(), pointer, length) };
            self.commit(length);
            (offset, bytes) = (offset + length, &bytes[length..]);
        }
    }

    /// Starts to store the fragment that was being filled, and waits until at most `most` are left.
    fn store(&mut self, most: usize) -> ucs::Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if let Some((range, mut fragment)) = self.filling.take() {
            for (start, span) in self.spans.segments(range.clone()) {
                // SAFETY: The operation's buffer stays valid until it has settled.
                unsafe { fragment.store(start - range.start, span) }?;
            }
            self.busy.push_back(fragment);
        }
        self.busy.drain(..self.busy.len().saturating_sub(most)).try_for_each(|mut it| it.wait())
    }

    /// Waits until all that was received is on the GPU. No fragment may be on loan.
    pub(crate) fn settle(&mut self) -> ucs::Result<()> {
        self.store(0).inspect_err(|error| self.failure = Some(error.clone()))
    }
}
