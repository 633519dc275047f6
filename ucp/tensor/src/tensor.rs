//! A tensor: making one, and typed views of its data.

use std::fmt;
use std::sync::Arc;

use bytemuck::checked::{try_cast_slice, try_cast_slice_mut};
use serde::{Deserialize, Serialize};

use crate::metadata::Metadata;
use crate::pool::PoolBuffer;
use crate::{Element, ElementType, Error, Pool, Result};

/// An element type, a shape, and data in row-major order, in a buffer of a [`Pool`].
///
/// Clones share the buffer, and may go to any thread. Writing to one first gives it a copy of its
/// own if the buffer is shared, so a tensor that has been offered never changes.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) metadata: Metadata,
    buffer: Option<Arc<PoolBuffer>>,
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
        let mut buffer = self.allocate(metadata.length)?;
        if let Some(buffer) = &mut buffer {
            fill(buffer.bytes_mut());
        }
        Ok(Tensor::new(metadata, buffer))
    }
}

impl Tensor {
    pub(crate) fn new(metadata: Metadata, buffer: Option<PoolBuffer>) -> Self {
        Self { metadata, buffer: buffer.map(Arc::new) }
    }

    /// A dead tensor, which stands for the output of a branch that was not taken. Unlike an empty
    /// tensor, it has no value.
    pub fn dead() -> Self {
        Self::new(Metadata::dead(), None)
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

    /// The tensor's data, aligned to 64 bytes if there is any.
    pub fn bytes(&self) -> &[u8] {
        self.buffer.as_deref().map_or(&[], PoolBuffer::bytes)
    }

    /// The tensor's data, to write. A shared buffer is copied first, which fails if the pool is
    /// full.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.buffer.iter().try_for_each(|buffer| buffer.pool().check_process())?;
        if let Some(buffer) = &self.buffer
            && Arc::strong_count(buffer) > 1
        {
            let copy = |room: &mut [u8]| room.copy_from_slice(buffer.bytes());
            *self = buffer.pool().make(self.metadata.clone(), copy)?;
        }
        let only = |buffer| Arc::get_mut(buffer).expect("no other handle is left to clone");
        Ok(self.buffer.as_mut().map(only).map_or(&mut [], PoolBuffer::bytes_mut))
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
