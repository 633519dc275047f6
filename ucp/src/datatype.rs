//! The shapes that an operation's data can have: one buffer, several, or bytes that callbacks make
//! and take. The two sides of a transfer need not agree.

use std::fmt;
use std::ptr::NonNull;

use crate::raw::{Sink, Source};
use crate::{Buffer, BufferMut};

/// What a request can own and send: a [`Buffer`], a [`GpuBuffer`](crate::GpuBuffer), [`Gathered`] buffers,
/// or [`Packed`] data.
///
/// # Safety
/// What the source refers to must stay valid for as long as the value lives, also when it is moved.
pub unsafe trait Datatype: Send + 'static {
    /// Where its bytes are.
    fn source(&mut self) -> Source;

    /// Whether the bytes are [volatile](Buffer::is_volatile).
    #[inline(always)]
    fn has_volatile_bytes(&self) -> bool {
        false
    }
}

/// What a request can own and fill: a [`BufferMut`], a [`GpuBuffer`](crate::GpuBuffer), [`Gathered`]
/// buffers, or [`Packed`] data.
///
/// # Safety
/// As for [`Datatype`].
pub unsafe trait DatatypeMut: Send + 'static {
    /// Where its bytes go.
    fn sink(&mut self) -> Sink;
}

// SAFETY: A buffer makes the same promise.
unsafe impl<B: Buffer> Datatype for B {
    #[inline(always)]
    fn source(&mut self) -> Source {
        self.bytes().into()
    }

    #[inline(always)]
    fn has_volatile_bytes(&self) -> bool {
        self.is_volatile()
    }
}

// SAFETY: A mutable buffer makes the same promise.
unsafe impl<B: BufferMut> DatatypeMut for B {
    #[inline(always)]
    fn sink(&mut self) -> Sink {
        self.bytes_mut().into()
    }
}

/// An array moves with its request, so a copy of it is sent. To fill one, put it in a `Box`.
// SAFETY: The source owns its bytes.
unsafe impl<const N: usize> Datatype for [u8; N] {
    fn source(&mut self) -> Source {
        struct Copied<const N: usize>([u8; N]);

        impl<const N: usize> Pack for Copied<N> {
            fn size(&self) -> usize {
                N
            }

            fn pack(&mut self, offset: usize, room: &mut [u8]) {
                room.copy_from_slice(&self.0[offset..][..room.len()]);
            }
        }
        Source::packed(Copied(*self))
    }
}

/// Buffers that are sent, or filled, as if they were one. Where they are large, transports use them
/// in place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gathered<B>(pub Vec<B>);

// SAFETY: Each buffer makes the promise.
unsafe impl<B: Buffer> Datatype for Gathered<B> {
    fn source(&mut self) -> Source {
        Source::gathered(self.0.iter().map(B::bytes))
    }

    fn has_volatile_bytes(&self) -> bool {
        self.0.iter().any(B::is_volatile)
    }
}

// SAFETY: Each buffer makes the promise.
unsafe impl<B: BufferMut> DatatypeMut for Gathered<B> {
    fn sink(&mut self) -> Sink {
        Sink::scattered(self.0.iter_mut().map(B::bytes_mut))
    }
}

/// Data that is made piece by piece as it is sent.
///
/// It runs inside the worker, so its calls on that worker fail. If it panics, its operation fails
/// with [`Error::CallbackPanicked`](crate::Error::CallbackPanicked), and so does the endpoint if
/// the peer is already expecting the rest.
pub trait Pack {
    /// The number of bytes. It is asked once.
    fn size(&self) -> usize;

    /// Fills `room` with the bytes from `offset`. A piece may be asked for twice.
    fn pack(&mut self, offset: usize, room: &mut [u8]);

    /// Packs at most what fits into `room`, and returns the count. Implement this for a type that
    /// cannot split its elements. [`Unpack::unpack`] then gets these pieces whole, except on a
    /// stream or if a piece is longer than a transport's frame. After a count of zero, `room` is
    /// larger.
    fn pack_some(&mut self, offset: usize, room: &mut [u8]) -> usize {
        self.pack(offset, room);
        room.len()
    }
}

/// A destination that takes data piece by piece.
///
/// It runs inside the worker, so its calls on that worker fail. If it panics, its operation fails
/// with [`Error::CallbackPanicked`](crate::Error::CallbackPanicked).
pub trait Unpack {
    /// The most bytes that it takes. It is asked once.
    fn size(&self) -> usize;

    /// Takes the `bytes` at `offset`. Over several rails, pieces come in any order.
    fn unpack(&mut self, offset: usize, bytes: &[u8]);

    /// Unpacks, or gives the error with which the operation is to fail.
    #[doc(hidden)]
    fn try_unpack(&mut self, offset: usize, bytes: &[u8]) -> crate::Result<()> {
        self.unpack(offset, bytes);
        Ok(())
    }
}

/// A value that is sent with its [`Pack`], or filled with its [`Unpack`].
///
/// ```
/// /// Every other byte of a vector.
/// struct Strided(Vec<u8>);
///
/// impl ucp::Pack for Strided {
///     fn size(&self) -> usize {
///         self.0.len() / 2
///     }
///
///     fn pack(&mut self, offset: usize, room: &mut [u8]) {
///         let bytes = self.0[2 * offset..].iter().step_by(2);
///         room.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
///     }
/// }
///
/// # fn main() -> ucp::Result<()> {
/// # let mut config = ucp::Config::default();
/// # config.set("TLS", "self");
/// # let worker = ucp::Context::builder().config(config).build()?.worker()?;
/// # let endpoint = worker.connect(worker.address())?;
/// let receive = worker.tag_receive(ucp::Gathered(vec![vec![0; 1], vec![0; 2]]), 7);
/// endpoint.tag_send(ucp::Packed::new(Strided(b"a-b-c-".to_vec())), 7).wait()?;
/// assert_eq!(receive.wait()?.buffer.0, [&b"a"[..], b"bc"]);
/// # Ok(())
/// # }
/// ```
pub struct Packed<T>(NonNull<T>);

// SAFETY: The wrapper owns its value as a `Box<T>` does.
unsafe impl<T: Send> Send for Packed<T> {}

impl<T> Packed<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self(Box::leak(Box::new(value)).into())
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: The pointer came from `Box::leak`, and is taken once.
        *unsafe { Box::from_raw(this.0.as_ptr()) }
    }
}

impl<T> Drop for Packed<T> {
    fn drop(&mut self) {
        // SAFETY: The pointer came from `Box::leak`, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T> fmt::Debug for Packed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Packed").finish_non_exhaustive()
    }
}

// SAFETY: The value is on the heap, and nothing else uses it while an operation has this.
unsafe impl<T: Pack + Send + 'static> Datatype for Packed<T> {
    fn source(&mut self) -> Source {
        Source::packed(PackedRef(self.0))
    }
}

// SAFETY: The value is on the heap, and nothing else uses it while an operation has this.
unsafe impl<T: Unpack + Send + 'static> DatatypeMut for Packed<T> {
    fn sink(&mut self) -> Sink {
        Sink::unpacked(PackedRef(self.0)).keeping_copy()
    }
}

/// A pointer to the value of a [`Packed`], for an operation. Whoever posts the operation keeps the
/// value alive and untouched until that ends.
struct PackedRef<T>(NonNull<T>);

impl<T: Pack> Pack for PackedRef<T> {
    fn size(&self) -> usize {
        // SAFETY: The `Packed` is alive, and only this uses its value.
        unsafe { self.0.as_ref() }.size()
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        // SAFETY: The `Packed` is alive, and only this uses its value.
        unsafe { self.0.as_mut() }.pack(offset, room);
    }

    fn pack_some(&mut self, offset: usize, room: &mut [u8]) -> usize {
        // SAFETY: The `Packed` is alive, and only this uses its value.
        unsafe { self.0.as_mut() }.pack_some(offset, room)
    }
}

impl<T: Unpack> Unpack for PackedRef<T> {
    fn size(&self) -> usize {
        // SAFETY: The `Packed` is alive, and only this uses its value.
        unsafe { self.0.as_ref() }.size()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: The `Packed` is alive, and only this uses its value.
        unsafe { self.0.as_mut() }.unpack(offset, bytes);
    }
}
