//! Datatypes: contiguous elements, vectors of buffers, and generic ones with callbacks.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr;

use ucp::raw::gpu::{Place, may_be_loaded, sink_at, source_at};
use ucp::raw::{Posted, Sink, Source};
use ucp::{Pack, Result, Unpack};

use crate::api::*;
use crate::convert::items;
use crate::entry::{borrow, borrow_mut, checked, entry, give, invalid, null, take, unsupported};
use crate::gpu;
use crate::masked::{field, fill, masked, required};
use crate::request_param::{RequestParam, no_options, request_param};

const BYTES: ucp_datatype_t = 1 << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG;

/// An operation's buffer, count and datatype, as the program passed them.
#[derive(Clone, Copy)]
pub(crate) struct Data {
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    param: RequestParam,
}

impl Data {
    #[inline(always)]
    pub(crate) fn new(buffer: *const c_void, count: usize, param: RequestParam) -> Self {
        let datatype = param.datatype().unwrap_or(BYTES);
        Self { buffer: buffer.cast_mut(), count, datatype, param }
    }

    /// The size of a contiguous element, or one for any other datatype.
    pub(crate) fn element_size(self) -> NonZeroUsize {
        let is_contiguous = self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG;
        let size = NonZeroUsize::new((self.datatype >> UCP_DATATYPE_SHIFT) as usize);
        size.filter(|_| is_contiguous).unwrap_or(NonZeroUsize::MIN)
    }

    /// Returns the data as one slice, or `None` if the datatype is not contiguous.
    #[inline(always)]
    pub(crate) fn span(self) -> Result<Option<*mut [u8]>> {
        if self.datatype & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_CONTIG {
            return Ok(None);
        }
        match self.count.checked_mul((self.datatype >> UCP_DATATYPE_SHIFT) as usize) {
            Some(0) => Ok(Some(&mut [])),
            Some(_) if self.buffer.is_null() => Err(null("buffer")),
            Some(length) => Ok(Some(ptr::slice_from_raw_parts_mut(self.buffer.cast(), length))),
            None => Err(invalid("count times the element's size overflows")),
        }
    }

    /// Returns the data as one slice, if it is contiguous and in the host's memory.
    #[inline(always)]
    pub(crate) unsafe fn host_span(self) -> Result<Option<*mut [u8]>> {
        Ok(self.span()?.filter(|_| !may_be_loaded() || matches!(self.place(), Ok(None))))
    }

    /// Returns the data as one slice, if it is contiguous and this process has no CUDA.
    #[inline(always)]
    fn plain_span(self) -> Result<Option<*mut [u8]>> {
        if may_be_loaded() { Ok(None) } else { self.span() }
    }

    #[inline(never)]
    unsafe fn place(self) -> Result<Option<Place>> {
        Ok(match self.span()? {
            Some(span) => gpu::locate(self.param, [span].into_iter()),
            None => gpu::locate(self.param, self.spans()?),
        })
    }

    #[inline(always)]
    pub(crate) unsafe fn source(self) -> Result<Source> {
        self.plain_span()?.map_or_else(|| self.other_source(), |span| Ok(span.cast_const().into()))
    }

    #[inline(always)]
    pub(crate) unsafe fn sink(self) -> Result<Sink> {
        self.plain_span()?.map_or_else(|| self.other_sink(), |span| Ok(span.into()))
    }

    /// Calls `operation` with the data's source. The contiguous case is inlined separately, so that
    /// its source stays in registers.
    #[inline(always)]
    pub(crate) unsafe fn send(
        self,
        operation: impl FnOnce(Source) -> Result<Posted>,
    ) -> Result<Posted> {
        match self.plain_span()? {
            Some(span) => operation(span.cast_const().into()),
            None => out_of_line(move || operation(self.other_source()?)),
        }
    }

    /// Calls `operation` with the data's sink, inlined as in [`Self::send`].
    #[inline(always)]
    pub(crate) unsafe fn fill(
        self,
        operation: impl FnOnce(Sink) -> Result<Posted>,
    ) -> Result<Posted> {
        match self.plain_span()? {
            Some(span) => operation(span.into()),
            None => out_of_line(move || operation(self.other_sink()?)),
        }
    }

    #[inline(never)]
    unsafe fn other_source(self) -> Result<Source> {
        match self.generic() {
            Some(generic) => Ok(Source::packed(generic.start((generic.start_pack)(
                generic.context,
                self.buffer,
                self.count,
            )))),
            None => {
                let source = match self.span()? {
                    Some(span) => span.cast_const().into(),
                    None => Source::gathered(self.spans()?.map(|span| span.cast_const())),
                };
                Ok(source_at(source, self.place()?))
            }
        }
    }

    #[inline(never)]
    unsafe fn other_sink(self) -> Result<Sink> {
        match self.generic() {
            Some(generic) => Ok(Sink::unpacked(generic.start((generic.start_unpack)(
                generic.context,
                self.buffer,
                self.count,
            )))),
            None => {
                let sink = match self.span()? {
                    Some(span) => span.into(),
                    None => Sink::scattered(self.spans()?),
                };
                Ok(sink_at(sink, self.place()?))
            }
        }
    }

    unsafe fn generic<'a>(self) -> Option<&'a Generic> {
        Generic::of(self.datatype).and_then(|generic| generic.as_ref())
    }

    unsafe fn spans(self) -> Result<impl Iterator<Item = *mut [u8]>> {
        match self.datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_IOV => {}
            UCP_DATATYPE_SGL | UCP_DATATYPE_STRIDED => {
                return Err(unsupported("a strided datatype, or an SGL outside a put or a get,"));
            }
            _ => return Err(invalid(format!("{:#x} is not a datatype", self.datatype))),
        }
        let vector = items(self.buffer.cast::<ucp_dt_iov_t>(), self.count, "buffer")?;
        if vector.iter().any(|part| part.length > 0 && part.buffer.is_null()) {
            return Err(null("a buffer of the vector"));
        }
        Ok(vector.iter().map(|part| ptr::slice_from_raw_parts_mut(part.buffer.cast(), part.length)))
    }
}

#[cold]
#[inline(never)]
fn out_of_line(operation: impl FnOnce() -> Result<Posted>) -> Result<Posted> {
    operation()
}

/// The callbacks of a generic datatype. The datatype's value is this structure's address, whose
/// alignment leaves the low bits free for the class.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Generic {
    context: *mut c_void,
    start_pack: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void,
    start_unpack: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void,
    packed_size: unsafe extern "C" fn(*mut c_void) -> usize,
    pack: unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> usize,
    unpack: unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> ucs_status_t,
    finish: unsafe extern "C" fn(*mut c_void),
}

impl Generic {
    fn new(ops: &ucp_generic_dt_ops_t, context: *mut c_void) -> Option<Self> {
        Some(Self {
            context,
            start_pack: ops.start_pack?,
            start_unpack: ops.start_unpack?,
            packed_size: ops.packed_size?,
            pack: ops.pack?,
            unpack: ops.unpack?,
            finish: ops.finish?,
        })
    }

    fn of(datatype: ucp_datatype_t) -> Option<*mut Self> {
        (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC).then(|| {
            ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
        })
    }

    fn start(self, state: *mut c_void) -> Transfer {
        Transfer { generic: self, state }
    }
}

/// One transfer with a generic datatype. The callbacks are copied, because the program may destroy
/// the datatype during the transfer.
struct Transfer {
    generic: Generic,
    state: *mut c_void,
}

impl Transfer {
    fn size(&self) -> usize {
        // SAFETY: The state is the one that the datatype's start gave.
        unsafe { (self.generic.packed_size)(self.state) }
    }
}

/// The library calls only `pack_some` and `try_unpack`, which can stop short or fail.
impl Pack for Transfer {
    fn size(&self) -> usize {
        Self::size(self)
    }

    fn pack(&mut self, _offset: usize, _room: &mut [u8]) {
        unreachable!("the library calls pack_some");
    }

    fn pack_some(&mut self, offset: usize, room: &mut [u8]) -> usize {
        // SAFETY: The state is the one that the datatype's start gave.
        unsafe { (self.generic.pack)(self.state, offset, room.as_mut_ptr().cast(), room.len()) }
    }
}

impl Unpack for Transfer {
    fn size(&self) -> usize {
        Self::size(self)
    }

    fn unpack(&mut self, _offset: usize, _bytes: &[u8]) {
        unreachable!("the library calls try_unpack");
    }

    fn try_unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: The state is the one that the datatype's start gave.
        let status = unsafe {
            (self.generic.unpack)(self.state, offset, bytes.as_ptr().cast(), bytes.len())
        };
        if status < UCS_OK {
            let why = format!("a generic datatype's unpack failed with status {status}");
            return Err(ucs::Error::new(ucs::Status::from_code(status.into()), why).into());
        }
        Ok(())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // SAFETY: The state is the one that the datatype's start gave, and this is its last use.
        unsafe { (self.generic.finish)(self.state) }
    }
}

/// Creates a datatype from callbacks. Each call of unpack gets whole pieces as pack made them.
///
/// Difference: No callback may use the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    checked("ucp_dt_create_generic", || {
        let result = borrow_mut(datatype_p, "datatype_p")?;
        let generic =
            Generic::new(borrow(ops, "ops")?, context).ok_or_else(|| null("a callback of ops"))?;
        *result = give(generic).expose_provenance() as u64 | UCP_DATATYPE_GENERIC;
        Ok(())
    })
}

/// Frees a generic datatype, and leaves any other alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    entry("ucp_dt_destroy", || {
        Generic::of(datatype).map_or(Ok(()), |it| take(it, "datatype").map(drop))
    });
}

/// Reports the packed size of some data, in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    checked("ucp_dt_query", || {
        let attr = masked(attr, "attr")?;
        let buffer = match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => ptr::dangling(),
            _ => required!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER)?,
        };
        let count = field!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let options = no_options();
        let size =
            Data { datatype, ..Data::new(buffer, count, request_param(&options)?) }.source()?.len();
        fill!(attr.packed_size, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, size);
        Ok(())
    })
}
