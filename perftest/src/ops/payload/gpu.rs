//! A buffer on a GPU. Its slots are made and checked in a mirror in the host's memory.

use std::ops::Range;

use ucp::GpuBuffer;
use ucp::raw::gpu::{self, Place};
use ucs::{Error, Result};

use super::Slots;
use crate::ops::post::LocalBuffer;

#[derive(Clone)]
pub(crate) struct Mirrored {
    buffer: GpuBuffer,
    place: Option<Place>,
}

impl Mirrored {
    pub(crate) fn new(buffer: &GpuBuffer) -> Self {
        Self { buffer: buffer.clone(), place: gpu::detect(buffer.as_ptr()) }
    }

    /// The part of any `gpu` buffer that corresponds to `local` in the mirror `slots`.
    #[inline(always)]
    pub(crate) fn locate<'a>(
        gpu: Option<&Self>,
        slots: Slots,
        local: LocalBuffer<'a>,
    ) -> LocalBuffer<'a> {
        let Some(Self { buffer, place }) = gpu else { return local };
        let pointer = buffer.as_ptr().wrapping_add(local.pointer.addr() - slots.base.addr());
        LocalBuffer { pointer, place: *place, ..local }
    }

    /// Copies `part` of a slot to the GPU.
    ///
    /// # Safety
    /// No operation may be using the slot.
    pub(super) unsafe fn upload(
        &self,
        slots: Slots,
        number: u64,
        part: Range<usize>,
    ) -> Result<()> {
        // SAFETY: The caller ensures that no operation uses the slot.
        let (start, bytes) =
            (slots.offset(number) + part.start, unsafe { &slots.slot(number)[part] });
        self.buffer.write(start, bytes).map_err(simplify)
    }

    /// Copies `part` of a slot from the GPU. Operations never use the mirror.
    pub(super) fn download(&self, slots: Slots, number: u64, part: Range<usize>) -> Result<()> {
        // SAFETY: Only this thread touches the mirror.
        let (start, room) =
            (slots.offset(number) + part.start, unsafe { &mut slots.slot(number)[part] });
        self.buffer.read(start, room).map_err(simplify)
    }
}

fn simplify(error: ucp::Error) -> Error {
    Error::new(error.status(), error.to_string())
}
