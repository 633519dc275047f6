//! Test data that can be laid out in each kind of datatype.

use std::sync::{Arc, Mutex};

use ucp::raw::{Sink, Source};
use ucp::{Datatype, DatatypeMut, Gathered, Pack, Packed, Unpack};

/// How some bytes are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The bytes are in one buffer.
    Contiguous,
    /// The bytes are in many small buffers, some of them empty.
    Fine,
    /// The bytes are in a few buffers, which are large enough for zero-copy if the whole is.
    Coarse,
    /// The bytes are stored in reverse, behind pack and unpack callbacks.
    Callbacks,
}

impl Shape {
    /// Every shape.
    pub const ALL: [Self; 4] = [Self::Contiguous, Self::Fine, Self::Coarse, Self::Callbacks];

    /// Lays `bytes` out in this shape.
    pub fn of(self, mut bytes: Vec<u8>) -> Shaped {
        let length = bytes.len();
        let split = |sizes: &[usize]| {
            let (mut rest, mut parts) = (&bytes[..], Vec::new());
            for &size in sizes.iter().cycle() {
                let Some(part) = rest.split_off(..size) else { break };
                parts.push(part.to_vec());
            }
            parts.push(rest.to_vec());
            Shaped(Layout::Gathered(Gathered(parts)))
        };
        match self {
            Self::Contiguous => Shaped(Layout::Contiguous(bytes)),
            Self::Fine => split(&[1, 0, 5, 700, 3001]),
            Self::Coarse => split(&[length / 3 + 1, 3]),
            Self::Callbacks => {
                bytes.reverse();
                let bytes = Arc::new(Mutex::new(bytes));
                Shaped(Layout::Callbacks(Packed::new(Reversed(Arc::clone(&bytes))), bytes))
            }
        }
    }

    /// Makes a zeroed buffer of `length` bytes in this shape.
    pub fn room(self, length: usize) -> Shaped {
        self.of(vec![0; length])
    }
}

/// Bytes in any [`Shape`], to send or to fill.
#[derive(Debug)]
pub struct Shaped(Layout);

#[derive(Debug)]
enum Layout {
    Contiguous(Vec<u8>),
    Gathered(Gathered<Vec<u8>>),
    Callbacks(Packed<Reversed>, Arc<Mutex<Vec<u8>>>),
}

impl Shaped {
    /// The bytes, in order.
    pub fn to_vec(&self) -> Vec<u8> {
        match &self.0 {
            Layout::Contiguous(bytes) => bytes.clone(),
            Layout::Gathered(parts) => parts.0.concat(),
            Layout::Callbacks(_, bytes) => bytes.lock().unwrap().iter().rev().copied().collect(),
        }
    }
}

// SAFETY: Each layout implements `Datatype`, and this only delegates to it.
unsafe impl Datatype for Shaped {
    fn source(&mut self) -> Source {
        match &mut self.0 {
            Layout::Contiguous(data) => data.source(),
            Layout::Gathered(data) => data.source(),
            Layout::Callbacks(data, _) => data.source(),
        }
    }
}

// SAFETY: Each layout implements `DatatypeMut`, and this only delegates to it.
unsafe impl DatatypeMut for Shaped {
    fn sink(&mut self) -> Sink {
        match &mut self.0 {
            Layout::Contiguous(data) => data.sink(),
            Layout::Gathered(data) => data.sink(),
            Layout::Callbacks(data, _) => data.sink(),
        }
    }
}

struct Reversed(Arc<Mutex<Vec<u8>>>);

impl Pack for Reversed {
    fn size(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        let end = Pack::size(self) - offset;
        room.copy_from_slice(&self.0.lock().unwrap()[end - room.len()..end]);
        room.reverse();
    }
}

impl Unpack for Reversed {
    fn size(&self) -> usize {
        Pack::size(self)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        let (end, mut all) = (Pack::size(self) - offset, self.0.lock().unwrap());
        let room = &mut all[end - bytes.len()..end];
        room.copy_from_slice(bytes);
        room.reverse();
    }
}
