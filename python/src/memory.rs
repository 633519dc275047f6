//! Bytes that Python and the library share with no copy, on the host or on a GPU.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::sync::Arc;
use std::{ptr, slice};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use ucp::raw::{Sink, Source};
use ucp::{Bytes, Datatype, DatatypeMut, GpuBuffer};
use ucs::fork::Process;

use crate::error::{Error, Result};
use crate::gil::{self, Owner};

/// Contiguous bytes, and what keeps them in place. `ucx_rs._memory` has checked that they are
/// writable before it passes them to an operation that writes.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Memory {
    #[pyo3(get)]
    pub address: usize,
    #[pyo3(get)]
    pub length: usize,
    pub gpu: Option<GpuBuffer>,
    process: Process,
    _owner: Arc<dyn Send + Sync>,
}

/// A forked child leaks its parent's owners, since a pool's lock may be held there for ever.
impl Drop for Memory {
    fn drop(&mut self) {
        if !self.process.is_current() {
            mem::forget(self.clone());
        }
    }
}

#[pymethods]
impl Memory {
    /// The bytes of a contiguous view, which nothing else may release.
    #[staticmethod]
    fn of_view(view: Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let mut buffer = MaybeUninit::uninit();
        // SAFETY: The structure is read only if it has been filled. The view keeps the bytes
        // exported after it is released.
        unsafe {
            if ffi::PyObject_GetBuffer(view.as_ptr(), buffer.as_mut_ptr(), ffi::PyBUF_SIMPLE) != 0 {
                return Err(PyErr::fetch(view.py()));
            }
            let ffi::Py_buffer { buf, len, .. } = *buffer.assume_init_ref();
            ffi::PyBuffer_Release(buffer.as_mut_ptr());
            Ok(Self::on_host(buf.cast(), len as usize, Owner::from(view.into_any().unbind())))
        }
    }

    /// The bytes that `owner` has described through DLPack or the CUDA array interface.
    #[staticmethod]
    fn at(
        py: Python<'_>,
        address: usize,
        length: usize,
        is_on_gpu: bool,
        owner: Py<PyAny>,
    ) -> Result<Self> {
        let owner = Owner::from(owner);
        gil::without(py, || {
            let start = ptr::with_exposed_provenance_mut(address);
            // SAFETY: Both protocols promise that the bytes last as long as their owner.
            unsafe {
                Ok(match length {
                    1.. if address == 0 => return Err(Error::invalid("the buffer's address is 0")),
                    1.. if is_on_gpu => GpuBuffer::from_raw(start, length, owner)?.into(),
                    _ => Self::on_host(start, length, owner),
                })
            }
        })
    }

    /// The ordinal of the GPU that holds the bytes, if one does.
    #[getter]
    pub fn device(&self) -> Option<u32> {
        self.gpu.as_ref().map(GpuBuffer::device)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = this.get();
        if memory.gpu.is_some() {
            return Err(PyBufferError::new_err("the data is on a GPU; use DLPack"));
        }
        let (start, length) = (memory.start().cast(), memory.length as isize);
        // SAFETY: Python passes a structure to fill. That then refers to the object, which keeps the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl Memory {
    /// # Safety
    /// The bytes must stay in place for as long as `owner` lives, and no reference to them may be live.
    pub unsafe fn on_host(
        start: *mut u8,
        length: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let start = if length == 0 { ptr::dangling_mut::<u128>().cast() } else { start };
        let (address, process) = (start.expose_provenance(), Process::current());
        Self { address, length, gpu: None, process, _owner: Arc::new(owner) }
    }

    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The host's bytes as a body, which keeps `companion` until the library lets go of it.
    pub fn into_body(self, companion: impl Send + 'static) -> Result<Bytes> {
        if self.gpu.is_some() {
            return Err(Error::invalid("the body of a call or a reply cannot be on a GPU"));
        }
        Ok(Bytes::from_owner(Body { memory: self, _companion: companion }))
    }
}

struct Body<T> {
    memory: Memory,
    _companion: T,
}

impl<T> AsRef<[u8]> for Body<T> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: The bytes are on the host, and the program must not change what it is sending.
        unsafe { slice::from_raw_parts(self.memory.start(), self.memory.length) }
    }
}

impl From<Vec<u8>> for Memory {
    fn from(mut bytes: Vec<u8>) -> Self {
        // SAFETY: The bytes are on the heap, and the vector is never used again.
        unsafe { Self::on_host(bytes.as_mut_ptr(), bytes.len(), bytes) }
    }
}

impl From<Arc<ucp::Region>> for Memory {
    fn from(region: Arc<ucp::Region>) -> Self {
        // SAFETY: A region keeps its bytes, and makes no reference to them.
        unsafe { Self::on_host(region.as_ptr(), region.len(), region) }
    }
}

impl From<GpuBuffer> for Memory {
    fn from(buffer: GpuBuffer) -> Self {
        let (address, length) = (buffer.as_ptr().expose_provenance(), buffer.len());
        Self {
            address,
            length,
            gpu: Some(buffer),
            process: Process::current(),
            _owner: Arc::new(()),
        }
    }
}

impl TryFrom<ucp_tensor::Tensor> for Memory {
    type Error = Error;

    fn try_from(mut tensor: ucp_tensor::Tensor) -> Result<Self> {
        if let Some(buffer) = tensor.gpu_buffer() {
            return Ok(buffer.clone().into());
        }
        let bytes = &raw mut *tensor.bytes_mut()?;
        // SAFETY: The tensor now has a buffer of its own in the pool, and is never used again.
        Ok(unsafe { Self::on_host(bytes.cast(), bytes.len(), tensor) })
    }
}

// SAFETY: The owner keeps the bytes in place.
unsafe impl Datatype for Memory {
    fn source(&mut self) -> Source {
        let host = Source::new(self.start(), self.length);
        self.gpu.as_mut().map_or(host, GpuBuffer::source)
    }
}

// SAFETY: The owner keeps the bytes in place, and they have been checked to be writable.
unsafe impl DatatypeMut for Memory {
    fn sink(&mut self) -> Sink {
        let host = Sink::new(self.start(), self.length);
        self.gpu.as_mut().map_or(host, GpuBuffer::sink)
    }
}
