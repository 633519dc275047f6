//! Receiving the body of a call or a reply, into a buffer that is used again.
//!
//! An allocator returns freed buffers of these sizes to the system, and the page faults of the next
//! ones then take longer than their transfer.

use std::collections::VecDeque;
use std::mem;
use std::ops::RangeInclusive;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{MAX_EAGER, check_length};
use crate::mode::Multi;
use crate::{ActiveMessage, HeldMessage, Result, Status};

/// The lengths of the bodies whose buffers are used again.
const REUSED: RangeInclusive<usize> = 8 << 10..=8 << 20;

/// The most spare buffers that the process keeps, and the most bytes in them.
const MAX_SPARES: usize = 256;
const MAX_SPARE_BYTES: usize = 32 << 20;

/// Nobody waits for this lock, so that a forked child cannot hang on it.
static SPARES: Mutex<Spares> = Mutex::new(Spares::NONE);

/// A body that has arrived, or can be asked for.
pub(super) enum Body {
    Here(Bytes),
    Held(Box<HeldMessage<Multi>>),
}

impl Body {
    pub(super) fn of(message: ActiveMessage<'_, Multi>) -> Result<Self> {
        Ok(match message.data().filter(|data| data.len() <= MAX_EAGER) {
            Some(data) if REUSED.contains(&data.len()) => {
                let mut buffer = take_buffer(data.len())?;
                buffer[..data.len()].copy_from_slice(data);
                Self::Here(Bytes::from_owner(Reused(buffer, data.len())))
            }
            Some(data) => Self::Here(Bytes::copy_from_slice(data)),
            None => Self::Held(Box::new(message.keep()?)),
        })
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Here(bytes) => bytes.len(),
            Self::Held(message) => message.info().length,
        }
    }

    pub(super) async fn receive(self) -> Result<Bytes> {
        match self {
            Self::Here(bytes) => Ok(bytes),
            // The box keeps the future of a small body small.
            Self::Held(message) => Box::pin(fetch(*message)).await,
        }
    }
}

async fn fetch(message: HeldMessage<Multi>) -> Result<Bytes> {
    let length = message.info().length;
    if let Err(error) = check_length(length) {
        message.refuse(Status::ExceedsLimit);
        return Err(error);
    }
    if !REUSED.contains(&length) {
        return message.into_vec().await.map(Bytes::from);
    }
    let received = match take_buffer(length) {
        Ok(buffer) => message.receive(buffer).await?,
        Err(error) => {
            message.refuse(Status::NoMemory);
            return Err(error);
        }
    };
    Ok(Bytes::from_owner(Reused(received.buffer, length)))
}

/// A buffer of at least `length` bytes, and at most an eighth more.
fn take_buffer(length: usize) -> Result<Vec<u8>> {
    let size = length.next_multiple_of(1 << (length.ilog2() - 3));
    let spare = SPARES.try_lock().and_then(|mut spares| spares.take(size));
    let mut buffer = spare.map_or_else(|| ucs::mpool::allocate(size), Ok)?;
    buffer.resize(size, 0);
    Ok(buffer)
}

/// A buffer, and the length of the body in it.
struct Reused(Vec<u8>, usize);

impl AsRef<[u8]> for Reused {
    fn as_ref(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

impl Drop for Reused {
    fn drop(&mut self) {
        SPARES.try_lock().into_iter().for_each(|mut spares| spares.give(mem::take(&mut self.0)));
    }
}

struct Spares {
    /// The oldest is first.
    buffers: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    const NONE: Self = Self { buffers: VecDeque::new(), bytes: 0 };

    fn take(&mut self, size: usize) -> Option<Vec<u8>> {
        let index = self.buffers.iter().rposition(|buffer| buffer.len() == size)?;
        self.bytes -= size;
        self.buffers.remove(index)
    }

    fn give(&mut self, buffer: Vec<u8>) {
        self.bytes += buffer.len();
        self.buffers.push_back(buffer);
        while self.bytes > MAX_SPARE_BYTES || self.buffers.len() > MAX_SPARES {
            self.bytes -= self.buffers.pop_front().map_or(0, |oldest| oldest.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spares_are_bounded_and_the_newest_of_a_size_is_used_first() {
        let mut spares = Spares::NONE;
        (0..=u8::MAX).chain(0..9).for_each(|byte| spares.give(vec![byte; 16]));
        assert_eq!((spares.buffers.len(), spares.take(17)), (MAX_SPARES, None));
        assert_eq!(spares.take(16), Some(vec![8; 16]));
        (0..9).for_each(|_| spares.give(vec![0; MAX_SPARE_BYTES / 4]));
        assert_eq!((spares.bytes, spares.buffers.len()), (MAX_SPARE_BYTES, 4));
    }
}
