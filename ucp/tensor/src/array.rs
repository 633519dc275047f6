//! Tensors as the arrays of [`ndarray`].

use ndarray::{ArrayRef, ArrayViewD, ArrayViewMutD, Dimension, IxDyn};

use crate::metadata::Metadata;
use crate::tensor::bad_value;
use crate::{Element, Pool, Result, Tensor};

impl Pool {
    /// A copy of `array`, whatever its layout in memory.
    pub fn tensor_of_array<T: Element, D: Dimension>(
        &self,
        array: &ArrayRef<T, D>,
    ) -> Result<Tensor> {
        if let Some(values) = array.as_slice() {
            return self.tensor(array.shape(), values);
        }
        self.make(Metadata::new(T::TYPE, array.shape(), None)?, |room| {
            for (place, value) in room.chunks_exact_mut(size_of::<T>()).zip(array.iter()) {
                place.copy_from_slice(bytemuck::bytes_of(value));
            }
        })
    }
}

impl Tensor {
    /// The tensor's [values](Self::values), as an array of its shape.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.values()?).map_err(bad_value)
    }

    /// The tensor's values as a mutable array. A shared buffer is copied, as in
    /// [`Self::bytes_mut`].
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = IxDyn(self.shape());
        ArrayViewMutD::from_shape(shape, self.values_mut()?).map_err(bad_value)
    }
}
