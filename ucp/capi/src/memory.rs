//! Mapped memory and remote keys.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use libc::FILE;
use ucp::raw::{self, drop_in};
use ucp::{Access, Result};
use ucs::config::{Size, Value};

use crate::api::*;
use crate::convert::{duplicate, print, text};
use crate::endpoint::Endpoint;
use crate::entry::{
    Bits, borrow, borrow_mut, checked, entry, give, invalid, non_null, take, unsupported,
};
use crate::gpu;
use crate::masked::{Masked, field, fill, masked, required};

/// Mapped memory. Any thread may use it.
pub struct Region(pub(crate) ucp::Region);

/// A key to a peer's memory, for the endpoint that unpacked it.
pub struct RemoteKey(pub(crate) ucp::RemoteKey, ucp_ep_h);

impl RemoteKey {
    /// Converts an address to an offset in the region. An address below the region wraps to an
    /// offset beyond its end.
    #[inline(always)]
    pub(crate) fn offset(&self, remote_address: u64) -> u64 {
        remote_address.wrapping_sub(self.0.address())
    }
}

/// Allocates memory that peers can access, or registers the program's own. Peers on this host map
/// allocated memory directly. They can also put to and get from registered memory while its owner
/// does not progress. CUDA memory is detected, and is allocated on the GPU that the program uses.
///
/// Difference: Only the host's memory and CUDA's, and no exported handles. `UCP_MEM_MAP_NONBLOCK`,
/// `UCP_MEM_MAP_SYMMETRIC_RKEY` and `UCP_MEM_MAP_LOCK` are hints that are not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memh_p: *mut ucp_mem_h,
) -> ucs_status_t {
    checked("ucp_mem_map", || {
        let (context, result) = (borrow(context, "context")?, borrow_mut(memh_p, "memh_p")?);
        *result = give(Region(map(&context.inner, masked(params, "params")?)?));
        Ok(())
    })
}

unsafe fn map(context: &ucp::Context, params: Masked<ucp_mem_map_params_t>) -> Result<ucp::Region> {
    let memory_type = field!(params.memory_type, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
    let memory_type = memory_type.unwrap_or(UCS_MEMORY_TYPE_UNKNOWN);
    if params.mask().has(UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER) {
        return Err(unsupported("exported_memh_buffer"));
    }
    let length = required!(params.length, UCP_MEM_MAP_PARAM_FIELD_LENGTH)?;
    let address = field!(params.address, UCP_MEM_MAP_PARAM_FIELD_ADDRESS).and_then(NonNull::new);
    let flags = field!(params.flags, UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
    let mut access = Access::all();
    if let Some(protection) = field!(params.prot, UCP_MEM_MAP_PARAM_FIELD_PROT) {
        access.set(Access::READ, protection.has(UCP_MEM_MAP_PROT_REMOTE_READ));
        access.set(Access::WRITE, protection.has(UCP_MEM_MAP_PROT_REMOTE_WRITE));
    }
    match (flags.has(UCP_MEM_MAP_ALLOCATE), flags.has(UCP_MEM_MAP_FIXED), address) {
        _ if length == 0 => context.register(Box::default(), access),
        (true, true, _)
            if !matches!(memory_type, UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN) =>
        {
            Err(unsupported("UCP_MEM_MAP_FIXED for memory other than the host's"))
        }
        (true, true, Some(address))
            if address.addr().get().is_multiple_of(rustix::param::page_size()) =>
        {
            // The program may have reserved the range, and gives it up by passing this flag.
            drop_in::allocate_over(context, address.cast(), length, access)
        }
        (_, true, _) => {
            Err(invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and a page-aligned address"))
        }
        (true, false, _) => allocate(context, memory_type, length, access),
        (false, false, Some(address)) => {
            gpu::check_type(memory_type)?;
            let memory = ptr::slice_from_raw_parts_mut(address.as_ptr().cast::<u8>(), length);
            let may_be_on_gpu = memory_type != UCS_MEMORY_TYPE_HOST && raw::gpu::may_be_loaded();
            match may_be_on_gpu.then(|| raw::gpu::detect(memory.cast())).flatten() {
                Some(place) => raw::gpu::register(context, (memory, place), access),
                None => raw::register(context, memory.cast(), length, access),
            }
        }
        (false, false, None) => {
            Err(invalid("without UCP_MEM_MAP_ALLOCATE, the field address is required"))
        }
    }
}

unsafe fn allocate(
    context: &ucp::Context,
    memory_type: ucs_memory_type_t,
    length: usize,
    access: Access,
) -> Result<ucp::Region> {
    match gpu::place_for(context, memory_type)? {
        Some(place) => raw::gpu::allocate(context, place, length, access),
        None => context.allocate(length, access),
    }
}

/// Revokes the keys to some memory, and frees it if it was allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_unmap(_context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    checked("ucp_mem_unmap", || take(memh, "memh").map(drop))
}

/// Reports the address, length and type of mapped memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    checked("ucp_mem_query", || {
        let (Region(region), attr) = (borrow(memh, "memh")?, masked(attr, "attr")?);
        // Open MPI and MPICH pass the address of an empty mapping to `free`.
        let address = if region.is_empty() { ptr::null_mut() } else { region.as_ptr().cast() };
        fill!(attr.address, UCP_MEM_ATTR_FIELD_ADDRESS, address);
        fill!(attr.length, UCP_MEM_ATTR_FIELD_LENGTH, region.len());
        fill!(attr.mem_type, UCP_MEM_ATTR_FIELD_MEM_TYPE, gpu::type_of(raw::gpu::place_of(region)));
        Ok(())
    })
}

/// Takes advice on part of some mapped memory. All of it is registered already, so this only checks
/// the arguments.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_advise(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    checked("ucp_mem_advise", || {
        let (Region(region), params) = (borrow(memh, "memh")?, masked(params, "params")?);
        let address = required!(params.address, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS)?;
        let length = required!(params.length, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH)?;
        let advice = required!(params.advice, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE)?;
        let room = region.len().checked_sub(address.addr().wrapping_sub(region.as_ptr().addr()));
        match advice {
            _ if length > 0 && room.is_none_or(|room| room < length) => {
                Err(invalid("the range leaves memh"))
            }
            UCP_MADV_NORMAL | UCP_MADV_WILLNEED => Ok(()),
            _ => Err(invalid(format!("advice is {advice}"))),
        }
    })
}

/// Allocates memory of a size such as "1M", prints its address and key size, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_print_info(
    mem_spec: *const c_char,
    context: ucp_context_h,
    stream: *mut FILE,
) {
    entry("ucp_mem_print_info", || {
        let specification = text(mem_spec, "mem_spec")?;
        let (size, memory_type) = match specification.split_once(',') {
            None => (&specification[..], UCS_MEMORY_TYPE_HOST),
            Some((size, "host")) => (size, UCS_MEMORY_TYPE_HOST),
            Some((size, "cuda")) => (size, UCS_MEMORY_TYPE_CUDA),
            Some((size, "cuda-managed")) => (size, UCS_MEMORY_TYPE_CUDA_MANAGED),
            Some(_) => return Err(unsupported("memory other than the host's and CUDA's")),
        };
        let size = Size::parse(size).map_err(|why| invalid(format!("mem_spec: {why}")))?;
        let region =
            allocate(&borrow(context, "context")?.inner, memory_type, size.0, Access::all())?;
        let (start, key) = (region.as_ptr(), region.packed_key().len());
        print(
            stream,
            format!("#\n# UCP memory: {size} at {start:p}, with a key of {key} bytes\n#\n"),
        )
    });
}

/// Packs the remote key that a peer passes to ucp_ep_rkey_unpack.
///
/// Difference: `UCP_MEMH_PACK_FLAG_EXPORT` is not supported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_pack(
    memh: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer_p: *mut *mut c_void,
    buffer_size_p: *mut usize,
) -> ucs_status_t {
    checked("ucp_memh_pack", || {
        let (key, params) = (borrow(memh, "memh")?.0.packed_key(), masked(params, "params")?);
        let (buffer, size) =
            (borrow_mut(buffer_p, "buffer_p")?, borrow_mut(buffer_size_p, "buffer_size_p")?);
        let flags = field!(params.flags, UCP_MEMH_PACK_PARAM_FIELD_FLAGS);
        if flags.unwrap_or(0).has(UCP_MEMH_PACK_FLAG_EXPORT) {
            return Err(unsupported("UCP_MEMH_PACK_FLAG_EXPORT"));
        }
        (*buffer, *size) = (duplicate(key)?, key.len());
        Ok(())
    })
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _params: *const ucp_memh_buffer_release_params_t,
) {
    libc::free(buffer);
}

/// Unpacks a peer's remote key. If the endpoint is still connecting, operations with the key wait
/// until it has connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    checked("ucp_ep_rkey_unpack", || {
        let ((endpoint, _worker), result) = (Endpoint::enter(ep)?, borrow_mut(rkey_p, "rkey_p")?);
        non_null(rkey_buffer, "rkey_buffer")?;
        let packed = raw::packed_bytes(rkey_buffer.cast());
        *result = give(RemoteKey(drop_in::unpack_key(&endpoint.inner, packed)?, ep));
        Ok(())
    })
}

/// Gives the local address of a peer's byte, or UCS_ERR_UNREACHABLE if it is not mapped here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_ptr(
    rkey: ucp_rkey_h,
    raddr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    entry("ucp_rkey_ptr", || {
        let (key, result) = (borrow(rkey, "rkey")?, borrow_mut(addr_p, "addr_p")?);
        if !drop_in::is_resolved(&key.0) {
            // As in UCX, a key is destroyed before its endpoint is.
            let (endpoint, _worker) = Endpoint::enter(key.1)?;
            drop_in::resolve(&endpoint.inner, &key.0)?;
        }
        let Some(start) = key.0.pointer()? else { return Ok(UCS_ERR_UNREACHABLE) };
        if key.offset(raddr) >= key.0.len() as u64 {
            return Ok(UCS_ERR_INVALID_ADDR);
        }
        *result = start.add(key.offset(raddr) as usize).cast();
        Ok(UCS_OK)
    })
}

/// Orders two keys.
///
/// Difference: A key is for one endpoint, so it never equals one of another endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_compare(
    _worker: ucp_worker_h,
    rkey1: ucp_rkey_h,
    rkey2: ucp_rkey_h,
    params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    checked("ucp_rkey_compare", || {
        let [first, second] =
            [borrow(rkey1, "rkey1")?, borrow(rkey2, "rkey2")?].map(|key| drop_in::identity(&key.0));
        masked(params, "params")?.mask().within(0, "field_mask")?;
        *borrow_mut(result, "result")? = first.cmp(&second) as c_int;
        Ok(())
    })
}

/// Frees a remote key. Pending operations that use it are not affected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    entry("ucp_rkey_destroy", || take(rkey, "rkey").map(drop));
}
