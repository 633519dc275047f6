//! The bytes of an operation, whatever their shape.

use std::ops::Range;
use std::{mem, ptr};

use smallvec::SmallVec;
use uct::{Block, Buffer};
use uct_cuda::{Fragment, Place};

use super::{GpuData, Summary};
use crate::select::DatatypeClass;
use crate::{Error, Pack, Result, Unpack};

/// Gathered buffers of this mean size are worth a frame or a transfer each.
const IN_PLACE_SEGMENT: usize = 16 << 10;

/// An operation's buffer. Whoever posts the operation keeps that valid until it ends.
pub(crate) enum Data {
    Contiguous { pointer: *mut u8, length: usize },
    Gathered(Box<Segments>),
    Pack(Box<Callbacks<dyn Pack>>),
    Unpack(Box<Callbacks<dyn Unpack>>),
    Gpu(Box<GpuData>),
}

/// At least two spans, none empty, each with the offset of its end.
pub(crate) struct Segments(SmallVec<[(usize, *mut [u8]); 4]>);

pub(crate) struct Callbacks<T: ?Sized> {
    length: usize,
    /// Why unpacking has failed.
    failure: Option<Error>,
    /// The packed bytes that `buffer` starts with. They are packed before a transport is asked for
    /// room, since a frame that it has begun cannot be taken back after a panic.
    staged: Range<usize>,
    buffer: Vec<u8>,
    /// Whether `buffer` has a copy of what has been unpacked, for the next receive if this one is dropped.
    pub keeps_copy: bool,
    program: T,
}

impl<T> Callbacks<T> {
    pub(crate) fn new(length: usize, program: T) -> Box<Self> {
        Box::new(Self {
            length,
            failure: None,
            staged: 0..0,
            buffer: Vec::new(),
            keeps_copy: false,
            program,
        })
    }
}

impl Callbacks<dyn Unpack> {
    /// Adds `bytes` to the copy. Without memory for that, the receive can no longer be given back.
    fn keep(&mut self, offset: usize, bytes: &[u8]) {
        let (buffer, end) = (&mut self.buffer, offset + bytes.len());
        self.keeps_copy &= buffer.try_reserve(end.saturating_sub(buffer.len())).is_ok();
        if self.keeps_copy {
            buffer.resize(buffer.len().max(end), 0);
            buffer[offset..end].copy_from_slice(bytes);
        }
    }
}

impl Callbacks<dyn Pack> {
    /// An element that does not fit into `count` bytes is packed into more room, and kept for the
    /// next call.
    #[inline(never)]
    fn stage(&mut self, offset: usize, count: usize, must_fill: bool) -> Result<usize> {
        let Self { length, staged, buffer, program, .. } = self;
        let mut ready = if staged.contains(&offset) { staged.end - offset } else { 0 };
        if ready > 0 {
            buffer.copy_within(offset - staged.start..staged.len(), 0);
        }
        let mut room = count;
        while ready < count && (must_fill || ready == 0) {
            buffer.resize(buffer.len().max(room), 0);
            let mut packed = 0;
            if !ucs::catch_panic(|| {
                packed = program.pack_some(offset + ready, &mut buffer[ready..room])
            }) {
                *staged = 0..0;
                return Err(Error::CallbackPanicked);
            }
            match packed {
                0 if room >= *length - offset => {
                    return Err(ucs::error!(Io, "a datatype's pack gave no bytes").into());
                }
                0 => room = room.saturating_mul(2).min(*length - offset),
                _ => ready = room.min(ready.saturating_add(packed)),
            }
        }
        *staged = offset..offset + ready;
        Ok(ready.min(count))
    }
}

impl Data {
    pub(crate) const NONE: Self = Self::Contiguous { pointer: ptr::dangling_mut(), length: 0 };

    pub(crate) fn gathered(spans: impl Iterator<Item = *mut [u8]>) -> Self {
        let ends = spans.filter(|span| !span.is_empty()).scan(0usize, |end, span| {
            *end = end.saturating_add(span.len());
            Some((*end, span))
        });
        let segments: SmallVec<[_; 4]> = ends.collect();
        match segments[..] {
            [] => Self::NONE,
            [(_, span)] => span.into(),
            _ => Self::Gathered(Box::new(Segments(segments))),
        }
    }

    /// Marks buffers as being at `place` on a GPU, if that is given.
    #[inline]
    pub(crate) fn at(self, place: Option<Place>) -> Self {
        match place {
            Some(place) if self.is_addressable() && self.len() > 0 => {
                Self::Gpu(Box::new(GpuData::new(place, self)))
            }
            _ => self,
        }
    }

    /// Where the data is, if it is on a GPU.
    #[inline]
    pub(crate) fn place(&self) -> Option<Place> {
        if let Self::Gpu(data) = self { Some(data.place) } else { None }
    }

    /// The buffers as a GPU or an adapter is given them. The processor may not be able to reach them.
    #[inline]
    pub(crate) fn spans(&self) -> &Self {
        if let Self::Gpu(data) = self { &data.spans } else { self }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        if let Self::Contiguous { length, .. } = self { *length } else { self.other_len() }
    }

    #[inline(never)]
    fn other_len(&self) -> usize {
        match self {
            Self::Contiguous { length, .. } => *length,
            Self::Gathered(segments) => segments.len(),
            Self::Pack(callbacks) => callbacks.length,
            Self::Unpack(callbacks) => callbacks.length,
            Self::Gpu(data) => data.spans.len(),
        }
    }

    /// Converts contiguous data to a span. A span has nothing to drop, so a fast path keeps it in
    /// registers.
    #[inline(always)]
    pub(crate) fn into_span(self) -> Result<*mut [u8], Self> {
        let Self::Contiguous { pointer, length } = self else { return Err(self) };
        mem::forget(self);
        Ok(ptr::slice_from_raw_parts_mut(pointer, length))
    }

    /// The buffer, if the data is contiguous.
    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<Buffer> {
        let &Self::Contiguous { pointer, length } = self else { return None };
        Some(Buffer::new(pointer, length))
    }

    /// Whether the bytes lie in the host's memory, so that [`Self::segment`] finds them.
    pub(crate) fn is_addressable(&self) -> bool {
        matches!(self, Self::Contiguous { .. } | Self::Gathered(_))
    }

    /// Whether the buffers are large enough that using them in place beats copying them.
    pub(crate) fn suits_in_place(&self) -> bool {
        match self {
            Self::Contiguous { .. } => true,
            Self::Gathered(segments) => segments.len() / segments.0.len() >= IN_PLACE_SEGMENT,
            Self::Pack(_) | Self::Unpack(_) | Self::Gpu(_) => false,
        }
    }

    pub(crate) fn class(&self) -> DatatypeClass {
        match self {
            _ if self.suits_in_place() => DatatypeClass::Contiguous,
            Self::Gpu(data) if data.spans.contiguous().is_some() => DatatypeClass::Contiguous,
            Self::Pack(_) | Self::Unpack(_) => DatatypeClass::Generic,
            _ => DatatypeClass::Iov,
        }
    }

    /// The bytes from `offset`, as far as they are contiguous, and up to `most` of them.
    #[inline]
    pub(crate) fn segment(&self, offset: usize, most: usize) -> Option<Buffer> {
        let span = match self {
            &Self::Contiguous { pointer, length } => {
                tail(ptr::slice_from_raw_parts_mut(pointer, length), length - offset.min(length))
            }
            Self::Gathered(segments) => segments.from(offset).next().unwrap_or(&mut []),
            Self::Pack(_) | Self::Unpack(_) | Self::Gpu(_) => return None,
        };
        Some(Buffer::new(span.cast(), span.len().min(most)))
    }

    /// The [segments](Self::segment) that hold `range`, each with its offset.
    pub(crate) fn segments(
        &self,
        mut range: Range<usize>,
    ) -> impl Iterator<Item = (usize, Buffer)> {
        std::iter::from_fn(move || {
            let segment = self.segment(range.start, range.len()).filter(|it| it.length > 0)?;
            range.start += segment.length;
            Some((range.start - segment.length, segment))
        })
    }

    /// The [spans](Self::spans) up to `end`, each paired with its place in a peer's memory from `address`.
    pub(crate) fn blocks(&self, end: usize, address: u64) -> impl Iterator<Item = Block> {
        self.spans().segments(0..end).map(move |(offset, local)| Block {
            local,
            address: address.wrapping_add(offset as u64),
        })
    }

    /// Whether [`Self::stage`] can make all of the data ready at once.
    pub(crate) fn stages_whole(&self) -> bool {
        self.place().is_none() || self.len() <= Fragment::SIZE
    }

    /// Makes up to `count` bytes from `offset` ready for [`Self::read`], and says how many. Unless it
    /// `must_fill` the count, they are what one call of a pack callback gives. A GPU may give none
    /// while earlier bytes are `on_loan` to a transport.
    #[inline]
    pub(crate) fn stage(
        &mut self,
        offset: usize,
        count: usize,
        must_fill: bool,
        on_loan: bool,
    ) -> Result<usize> {
        match self {
            Self::Pack(callbacks) if count > 0 => callbacks.stage(offset, count, must_fill),
            Self::Gpu(data) if count > 0 => Ok(data.stage(offset, count, on_loan)?),
            _ => Ok(count),
        }
    }

    /// The `count` bytes from `offset` that a pack callback or a GPU has [staged](Self::stage).
    #[inline]
    pub(crate) fn staged(&self, offset: usize, count: usize) -> Option<Buffer> {
        match self {
            Self::Pack(it) => {
                it.buffer.get(..count).map(|bytes| Buffer::new(bytes.as_ptr(), count))
            }
            Self::Gpu(data) => data.staged(offset, count),
            _ => None,
        }
    }

    /// Fills `room` with the bytes from `offset`, which have been [staged](Self::stage).
    #[inline]
    pub(crate) fn read(&self, offset: usize, mut room: &mut [u8]) {
        match self {
            _ if room.is_empty() => {}
            &Self::Contiguous { pointer, length } => {
                assert!(offset <= length && room.len() <= length - offset);
                // SAFETY: The range is inside the buffer, which its owner keeps valid.
                unsafe { uct::copy(pointer.add(offset), room.as_mut_ptr(), room.len()) }
            }
            Self::Gathered(segments) => {
                for span in segments.from(offset) {
                    let count = span.len().min(room.len());
                    // SAFETY: The count is inside the span, which its owner keeps valid.
                    unsafe { uct::copy(span.cast(), room.as_mut_ptr(), count) };
                    room = &mut room[count..];
                    if room.is_empty() {
                        break;
                    }
                }
            }
            Self::Pack(_) | Self::Gpu(_) => {
                let staged = self.staged(offset, room.len()).expect("the bytes have been staged");
                // SAFETY: The staged bytes are as many as the room takes.
                unsafe { uct::copy(staged.pointer, room.as_mut_ptr(), room.len()) }
            }
            Self::Unpack(_) => unreachable!("a sink is never sent"),
        }
    }

    /// Whether [`Self::read_back`] finds what a receive stores.
    #[inline]
    pub(crate) fn can_be_read_back(&self) -> bool {
        if let Self::Unpack(callbacks) = self {
            callbacks.keeps_copy
        } else {
            self.spans().is_addressable()
        }
    }

    /// Copies out the first `length` bytes that a receive has stored, if they are all there to be read.
    pub(crate) fn read_back(&mut self, length: usize) -> Option<Vec<u8>> {
        if let Self::Unpack(callbacks) = self {
            let is_whole = callbacks.keeps_copy && callbacks.buffer.len() == length;
            return is_whole.then(|| mem::take(&mut callbacks.buffer));
        }
        let mut bytes = Vec::new();
        (self.spans().is_addressable() && length <= self.len()).then_some(())?;
        self.settle().ok().and(bytes.try_reserve_exact(length).ok())?;
        while let start = bytes.len()
            && start < length
        {
            bytes.resize(start + self.stage(start, length - start, true, false).ok()?, 0);
            self.read(start, &mut bytes[start..]);
        }
        if let Self::Gpu(data) = self {
            data.unstage();
        }
        Some(bytes)
    }

    /// Stores as many of `bytes` from `offset` as fit.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        let Some(room @ 1..) = self.len().checked_sub(offset) else { return };
        let bytes = &bytes[..bytes.len().min(room)];
        match self {
            // SAFETY: The range is inside the buffer, which its owner keeps valid.
            Self::Contiguous { pointer, .. } => unsafe {
                uct::copy(bytes.as_ptr(), pointer.add(offset), bytes.len());
            },
            _ => self.write_scattered(offset, bytes),
        }
    }

    #[inline(never)]
    fn write_scattered(&mut self, offset: usize, mut bytes: &[u8]) {
        match self {
            _ if bytes.is_empty() => {}
            Self::Gathered(segments) => {
                for span in segments.from(offset) {
                    let count = span.len().min(bytes.len());
                    // SAFETY: The range is inside the span, which its owner keeps valid.
                    unsafe { uct::copy(bytes.as_ptr(), span.cast(), count) };
                    bytes = &bytes[count..];
                    if bytes.is_empty() {
                        break;
                    }
                }
            }
            Self::Unpack(callbacks) if callbacks.failure.is_none() => {
                if callbacks.keeps_copy {
                    callbacks.keep(offset, bytes);
                }
                let mut result = Err(Error::CallbackPanicked);
                ucs::catch_panic(|| result = callbacks.program.try_unpack(offset, bytes));
                callbacks.failure = result.err();
            }
            Self::Gpu(data) => data.write(offset, bytes),
            _ => {}
        }
    }

    /// Stores a whole message, or as much of it as fits.
    #[inline(always)]
    pub(crate) fn receive(&mut self, word: u64, bytes: &[u8]) -> Result<Summary> {
        self.write(0, bytes);
        self.check_received(Summary { word, length: bytes.len() })
    }

    /// [Settles](Self::settle) the message of `summary`, and fails if that was truncated.
    #[inline(always)]
    pub(crate) fn check_received(&mut self, summary: Summary) -> Result<Summary> {
        let (Summary { word: tag, length }, capacity) = (summary, self.len());
        self.settle()?;
        if length > capacity {
            return Err(Error::Truncated { tag, length, capacity });
        }
        Ok(summary)
    }

    /// Waits until a GPU has what was written. Fails if that, or an unpack callback, has failed.
    #[inline(always)]
    pub(crate) fn settle(&mut self) -> Result<()> {
        if let Self::Contiguous { .. } = self { Ok(()) } else { self.settle_other() }
    }

    #[inline(never)]
    fn settle_other(&mut self) -> Result<()> {
        match self {
            Self::Unpack(callbacks) => callbacks.failure.clone().map_or(Ok(()), Err),
            Self::Gpu(data) => Ok(data.settle()?),
            _ => Ok(()),
        }
    }
}

impl From<*mut [u8]> for Data {
    #[inline(always)]
    fn from(span: *mut [u8]) -> Self {
        Self::Contiguous { pointer: span.cast(), length: span.len() }
    }
}

impl Segments {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |&(end, _)| end)
    }

    /// The spans that hold the bytes from `offset` on.
    fn from(&self, offset: usize) -> impl Iterator<Item = *mut [u8]> {
        let later = &self.0[self.0.partition_point(|&(end, _)| end <= offset)..];
        later.iter().map(move |&(end, span)| tail(span, span.len().min(end - offset)))
    }
}

/// The last `count` bytes of `span`.
#[inline(always)]
fn tail(span: *mut [u8], count: usize) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(span.cast::<u8>().wrapping_add(span.len() - count), count)
}
