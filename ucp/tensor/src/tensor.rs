//! A tensor: making one, and typed views of its data.

use std::fmt;
use std::sync::Arc;

use bytemuck::checked::{try_cast_slice, try_cast_slice_mut};
use serde::{Deserialize, Serialize};
use ucp::raw::Source;
use ucp::{Datatype, GpuBuffer};

use crate::metadata::Metadata;
use crate::pool::PoolBuffer;
use crate::{Element, ElementType, Error, Pool, Result};

/// An element type, a shape, and data in row-major order, in a buffer of a [`Pool`].
///
/// Clones share the buffer, and may go to any thread. Writing to one first gives it a copy of its
/// own if the buffer is shared, so a tensor that has been offered never changes.
///
/// The data may instead be [on a GPU](Self::gpu_buffer), where it has no slices and is never copied.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) metadata: Metadata,
    storage: Storage,
}

#[derive(Clone)]
pub(crate) enum Storage {
    Empty,
    Host(Arc<PoolBuffer>),
    Gpu(GpuBuffer),
}

/// Making tensors.
impl Pool {
    /// A copy of `values`.
    pub fn tensor<T: Element>(&self, shape: &[usize], values: &[T]) -> Result<Tensor> {
        self.tensor_of_bytes(T::TYPE, shape, bytemuck::cast_slice(values))
    }

    /// A tensor with no dimensions, and one value.
    pub fn scalar<T: Element>(&self, value: T) -> Result<Tensor> {
        self.tensor(&[], &[value])
    }

    /// A tensor of zeros, to be [filled](Tensor::values_mut) in place.
    pub fn zeros(&self, element: ElementType, shape: &[usize]) -> Result<Tensor> {
        self.make(Metadata::new(element, shape, None)?, |room| room.fill(0))
    }

    /// A copy of `bytes`, for a type that is known only at run time, or data that the program has
    /// [serialized](ElementType::Serialized) itself.
    pub fn tensor_of_bytes(
        &self,
        element: ElementType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Tensor> {
        let metadata = Metadata::new(element, shape, Some(bytes.len()))?;
        self.make(metadata, |room| room.copy_from_slice(bytes))
    }

    /// Serializes `value` with [`postcard`], for [`Tensor::deserialize`].
    pub fn serialize<T: Serialize + ?Sized>(&self, value: &T) -> Result<Tensor> {
        let bytes = postcard::to_stdvec(value).map_err(bad_value)?;
        self.tensor_of_bytes(ElementType::Serialized, &[], &bytes)
    }

    /// Allocates a tensor. `fill` must write every byte, or an earlier tensor's data would remain.
    pub(crate) fn make(&self, metadata: Metadata, fill: impl FnOnce(&mut [u8])) -> Result<Tensor> {
        let Some(mut buffer) = self.allocate(metadata.length, None)? else {
            return Ok(Tensor::new(metadata, Storage::Empty));
        };
        fill(buffer.bytes_mut());
        Ok(Tensor::new(metadata, buffer.into_storage()?))
    }
}

impl Tensor {
    pub(crate) fn new(metadata: Metadata, storage: Storage) -> Self {
        Self { metadata, storage }
    }

    /// A tensor whose data is `buffer`, with no copy. That must not change while an offer has it.
    pub fn on_gpu(element: ElementType, shape: &[usize], buffer: GpuBuffer) -> Result<Self> {
        Ok(Self::new(Metadata::new(element, shape, Some(buffer.len()))?, Storage::Gpu(buffer)))
    }

    /// The tensor's data, if that is on a GPU. A received tensor with no bytes never is.
    pub fn gpu_buffer(&self) -> Option<&GpuBuffer> {
        if let Storage::Gpu(buffer) = &self.storage { Some(buffer) } else { None }
    }

    #[inline]
    pub(crate) fn source(&self) -> Source {
        match self.gpu_buffer() {
            Some(buffer) => buffer.clone().source(),
            None => std::ptr::from_ref(self.bytes()).into(),
        }
    }

    pub(crate) fn checksum(&self) -> Result<u32> {
        const PIECE: usize = 4 << 20;
        let Some(buffer) = self.gpu_buffer() else { return Ok(crc32fast::hash(self.bytes())) };
        let (mut hasher, mut room) = (crc32fast::Hasher::new(), vec![0; buffer.len().min(PIECE)]);
        for offset in (0..buffer.len()).step_by(PIECE) {
            let piece = &mut room[..PIECE.min(buffer.len() - offset)];
            buffer.read(offset, piece)?;
            hasher.update(piece);
        }
        Ok(hasher.finalize())
    }

    /// A dead tensor, which stands for the output of a branch that was not taken. Unlike an empty
    /// tensor, it has no value.
    pub fn dead() -> Self {
        Self::new(Metadata::dead(), Storage::Empty)
    }

    /// Whether the tensor is [dead](Self::dead).
    pub fn is_dead(&self) -> bool {
        self.metadata.is_dead
    }

    /// The type of the tensor's elements.
    pub fn element_type(&self) -> ElementType {
        self.metadata.element
    }

    /// The extent of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.metadata.shape
    }

    /// The tensor's data, aligned to 64 bytes if there is any. This is empty for a tensor on a GPU.
    pub fn bytes(&self) -> &[u8] {
        if let Storage::Host(buffer) = &self.storage { buffer.bytes() } else { &[] }
    }

    /// The tensor's data, to write. A shared buffer is copied first, which fails if the pool is
    /// full.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if let Storage::Host(buffer) = &self.storage {
            buffer.pool().check_process()?;
            if Arc::strong_count(buffer) > 1 {
                let copy = |room: &mut [u8]| room.copy_from_slice(buffer.bytes());
                *self = buffer.pool().make(self.metadata.clone(), copy)?;
            }
        }
        match &mut self.storage {
            Storage::Empty => Ok(&mut []),
            Storage::Host(it) => {
                Ok(Arc::get_mut(it).expect("no other handle is left to clone").bytes_mut())
            }
            Storage::Gpu(_) => Err(Error::OnGpu),
        }
    }

    /// The tensor's elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        self.expect(T::TYPE)?;
        match self.bytes() {
            [] => Ok(&[]),
            bytes => try_cast_slice(bytes).map_err(|_| no_element(T::TYPE)),
        }
    }

    /// The tensor's elements, to write. A shared buffer is copied, as in [`Self::bytes_mut`].
    pub fn values_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect(T::TYPE)?;
        match self.bytes_mut()? {
            [] => Ok(&mut []),
            bytes => try_cast_slice_mut(bytes).map_err(|_| no_element(T::TYPE)),
        }
    }

    /// The only element of a scalar.
    pub fn scalar<T: Element>(&self) -> Result<T> {
        match self.values()? {
            [value] => Ok(*value),
            _ => Err(bad_value(format_args!("shape {:?} is not that of a scalar", self.shape()))),
        }
    }

    /// The value that [`Pool::serialize`] was given.
    pub fn deserialize<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        self.expect(ElementType::Serialized)?;
        match postcard::take_from_bytes(self.bytes()).map_err(bad_value)? {
            (value, []) => Ok(value),
            (_, rest) => Err(bad_value(format_args!("{} bytes follow its end", rest.len()))),
        }
    }

    fn expect(&self, expected: ElementType) -> Result<()> {
        match self.element_type() {
            _ if self.is_dead() => Err(Error::Dead),
            _ if self.gpu_buffer().is_some() => Err(Error::OnGpu),
            found if found != expected => Err(Error::WrongType { expected, found }),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Metadata { element, shape, length, is_dead } = &self.metadata;
        match is_dead {
            true => f.write_str("Tensor(dead)"),
            false => write!(f, "Tensor({element}, {shape:?}, {length} bytes)"),
        }
    }
}

pub(crate) fn bad_value(why: impl fmt::Display) -> Error {
    Error::BadValue(why.to_string().into())
}

fn no_element(element: ElementType) -> Error {
    bad_value(format_args!("an element is no valid {element}"))
}
