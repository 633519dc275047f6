//! Memory that peers can reach, and lists of its blocks.

use std::sync::Arc;

use pyo3::prelude::*;
use ucp::{Access, Block, Context};

use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::memory::Memory;

#[pyclass(frozen)]
pub struct Region {
    #[pyo3(get)]
    key: Vec<u8>,
    /// The registration, and then the memory that must outlast it.
    held: Handle<Box<dyn Send>>,
}

#[pymethods]
impl Region {
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.held.consume(py, drop)
    }
}

impl Region {
    pub fn register(context: &Context, memory: Memory, is_writable: bool) -> Result<Self> {
        let access = access(is_writable);
        if let Some(buffer) = &memory.gpu {
            let region = context.register_gpu(buffer, access)?;
            return Ok(Self::new(region.packed_key().into(), region));
        }
        // SAFETY: The memory is writable, and is dropped after the region. An operation with a
        // buffer inside it holds the object that has the bytes.
        let region = unsafe { ucp::raw::register(context, memory.start(), memory.length, access) }?;
        Ok(Self::new(region.packed_key().into(), (region, memory)))
    }

    pub fn allocate(context: &Context, length: usize, is_writable: bool) -> Result<(Self, Memory)> {
        let region = Arc::new(context.allocate(length, access(is_writable))?);
        Ok((Self::new(region.packed_key().into(), Arc::clone(&region)), region.into()))
    }

    fn new(key: Vec<u8>, held: impl Send + 'static) -> Self {
        Self { key, held: Handle::new(Box::new(held)) }
    }
}

fn access(is_writable: bool) -> Access {
    if is_writable { Access::READ | Access::WRITE } else { Access::READ }
}

#[pyclass(frozen)]
pub struct Blocks(pub Vec<Block>);

#[pymethods]
impl Blocks {
    #[new]
    fn new(local: Vec<i64>, remote: Vec<i64>, size: usize) -> Result<Self> {
        let offset = |index: i64| {
            let offset = usize::try_from(index).ok().and_then(|index| index.checked_mul(size));
            offset.ok_or_else(|| Error::invalid(format!("{index} is not the index of a block")))
        };
        let blocks = local.into_iter().zip(remote).map(|(local, remote)| {
            Ok(Block { local: offset(local)?, remote: offset(remote)? as u64, length: size })
        });
        blocks.collect::<Result<_>>().map(Self)
    }
}
