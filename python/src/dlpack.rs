//! Reading and making the capsules of DLPack, with and without a version.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::Error;
use crate::memory::Memory;

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";
const READ_ONLY: u64 = 1 << 0;
const IS_COPIED: u64 = 1 << 1;

/// `DLTensor`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// The address, the type's code, bits and lanes, the shape, any strides, and whether it is writable.
type Description = (usize, (u8, u8, u16), Vec<i64>, Option<Vec<i64>>, bool);

/// Describes a capsule's tensor. The capsule stays unconsumed, so it goes on owning that.
#[pyfunction]
pub fn import_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Description> {
    // SAFETY: A capsule with one of these names holds that structure. Only the version is read
    // until it is known to have this layout.
    let (tensor, flags) = unsafe {
        if capsule.is_valid_checked(Some(VERSIONED)) {
            let managed = capsule.pointer_checked(Some(VERSIONED))?.cast::<Versioned>().as_ptr();
            match (*managed).version {
                [1, _] => ((*managed).tensor, (*managed).flags),
                [major, _] => Err(Error::invalid(format!("DLPack {major} is not supported")))?,
            }
        } else {
            (capsule.pointer_checked(Some(UNVERSIONED))?.cast::<Unversioned>().as_ref().tensor, 0)
        }
    };
    let read = |list: *const i64| {
        let rank = usize::try_from(tensor.rank).ok().filter(|_| !list.is_null())?;
        // SAFETY: The shape, and the strides if there are any, have an entry for each dimension.
        Some(unsafe { slice::from_raw_parts(list, rank) }.to_vec())
    };
    Ok((
        tensor.data.expose_provenance().wrapping_add(tensor.offset as usize),
        (tensor.code, tensor.bits, tensor.lanes),
        read(tensor.shape).unwrap_or_default(),
        read(tensor.strides),
        flags & (READ_ONLY | IS_COPIED) == 0,
    ))
}

/// A managed tensor, followed by what it points to.
#[repr(C)]
struct Export<T> {
    managed: T,
    keep: (Memory, Vec<i64>, Vec<i64>),
}

/// Makes a capsule for the row-major array in `memory`.
#[pyfunction]
pub fn export_dlpack(
    py: Python<'_>,
    memory: Memory,
    layout: (u8, u8, Vec<i64>, Vec<i64>),
    device: [i32; 2],
    is_versioned: bool,
) -> PyResult<Bound<'_, PyCapsule>> {
    let (code, bits, shape, strides) = layout;
    let tensor = Tensor {
        data: memory.start(),
        device,
        rank: shape.len().min(strides.len()) as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        offset: 0,
    };
    let (keep, context) = ((memory, shape, strides), ptr::null_mut());
    let (pointer, name) = if is_versioned {
        let managed =
            Versioned { version: [1, 0], context, deleter: Some(delete), flags: 0, tensor };
        (NonNull::from(Box::leak(Box::new(Export { managed, keep }))).cast(), VERSIONED)
    } else {
        let managed = Unversioned { tensor, context, deleter: Some(delete) };
        (NonNull::from(Box::leak(Box::new(Export { managed, keep }))).cast(), UNVERSIONED)
    };
    // SAFETY: The pointer is that of the structure which the name stands for.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, pointer, name, Some(destroy)) }
}

unsafe extern "C" fn delete<T>(managed: *mut T) {
    // SAFETY: The tensor is the first field of a boxed export, and its consumer deletes it once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<T>>()) });
}

/// Deletes the tensor, unless a consumer has taken it by renaming the capsule.
unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a capsule of `export_dlpack`, whose name tells the type.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            delete::<Versioned>(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, UNVERSIONED.as_ptr()) == 1 {
            delete::<Unversioned>(ffi::PyCapsule_GetPointer(capsule, UNVERSIONED.as_ptr()).cast());
        }
    }
}
