//! The buffers that a request can own.

use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};

use crate::{Region, RegionSlice};

/// Bytes that a request can own and send.
///
/// # Safety
/// The bytes must stay in place, and readable, for as long as the value lives: also when it is
/// moved, and for ever if it is forgotten.
pub unsafe trait Buffer: Send + 'static {
    /// The bytes.
    fn bytes(&self) -> *const [u8];

    /// Whether a peer or another thread may write the bytes while they are being sent, as they may
    /// write a [`Region`]. The library then makes no reference to them.
    #[inline(always)]
    fn is_volatile(&self) -> bool {
        false
    }
}

/// Bytes that a request can own and fill. A vector or a `BytesMut` is filled up to its length, not its
/// capacity, and an array needs a `Box`.
///
/// # Safety
/// As for [`Buffer`], and the bytes must be writable, with no reference to them elsewhere.
pub unsafe trait BufferMut: Send + 'static {
    /// The bytes.
    fn bytes_mut(&mut self) -> *mut [u8];
}

macro_rules! buffers {
    ($($type:ty),*) => {$(
        // SAFETY: The bytes are on the heap or static, and nothing changes them while it is held.
        unsafe impl Buffer for $type {
            fn bytes(&self) -> *const [u8] {
                AsRef::<[u8]>::as_ref(self)
            }
        }
    )*};
}

buffers!(Vec<u8>, Box<[u8]>, Arc<[u8]>, String, &'static [u8], &'static str, Bytes, BytesMut);

// SAFETY: The bytes are on the heap, and nothing changes a vector that is shared.
unsafe impl Buffer for Arc<Vec<u8>> {
    fn bytes(&self) -> *const [u8] {
        self.as_slice()
    }
}

// SAFETY: The bytes are on the heap, and the box is their only owner.
unsafe impl<const N: usize> Buffer for Box<[u8; N]> {
    fn bytes(&self) -> *const [u8] {
        self.as_slice()
    }
}

// SAFETY: The bytes are on the heap, and the box is their only owner.
unsafe impl<const N: usize> BufferMut for Box<[u8; N]> {
    fn bytes_mut(&mut self) -> *mut [u8] {
        &raw mut **self
    }
}

// SAFETY: The bytes are on the heap, and no other handle has this part of them.
unsafe impl BufferMut for BytesMut {
    fn bytes_mut(&mut self) -> *mut [u8] {
        &raw mut **self
    }
}

// SAFETY: The bytes are static.
unsafe impl<const N: usize> Buffer for &'static [u8; N] {
    fn bytes(&self) -> *const [u8] {
        self.as_slice()
    }
}

// SAFETY: The bytes are on the heap, and the vector is their only owner.
unsafe impl BufferMut for Vec<u8> {
    fn bytes_mut(&mut self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.as_mut_ptr(), self.len())
    }
}

// SAFETY: The bytes are on the heap, and the box is their only owner.
unsafe impl BufferMut for Box<[u8]> {
    fn bytes_mut(&mut self) -> *mut [u8] {
        &raw mut **self
    }
}

/// A vector of numbers, or of other [plain data](Pod), as a buffer. It is sent in this host's byte
/// order, and a request reports its length in bytes.
///
/// A bare `Vec` is a buffer only of `u8`, so that `vec![0; 64]` needs no type.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Elements<T>(pub Vec<T>);

// SAFETY: The bytes are on the heap, and plain data has no padding.
unsafe impl<T: Pod + Send> Buffer for Elements<T> {
    fn bytes(&self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.0.as_ptr().cast(), size_of_val(&self.0[..]))
    }
}

// SAFETY: The vector is the only owner of the bytes, and any bytes are valid plain data.
unsafe impl<T: Pod + Send> BufferMut for Elements<T> {
    fn bytes_mut(&mut self) -> *mut [u8] {
        let length = size_of_val(&self.0[..]);
        ptr::slice_from_raw_parts_mut(self.0.as_mut_ptr().cast(), length)
    }
}

macro_rules! regions {
    ($($type:ty),*) => {$(
        // SAFETY: A region's memory lives as long as it does, and is never lent as a reference.
        unsafe impl Buffer for $type {
            fn bytes(&self) -> *const [u8] {
                ptr::slice_from_raw_parts(self.as_ptr(), self.len())
            }

            fn is_volatile(&self) -> bool {
                true
            }
        }

        // SAFETY: The memory is always writable, and no reference to it exists.
        unsafe impl BufferMut for $type {
            fn bytes_mut(&mut self) -> *mut [u8] {
                self.bytes().cast_mut()
            }
        }
    )*};
}

regions!(Region, Arc<Region>, RegionSlice);
