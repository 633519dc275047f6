//! The library's version, and the creation and description of contexts.

use std::ffi::{c_char, c_uint};
use std::fmt::Write;

use libc::FILE;
use ucp::{Features, Result};

use crate::api::*;
use crate::config::Config;
use crate::convert::{entity_name, print, text};
use crate::entry::{Bits, borrow, borrow_mut, checked, entry, give, invalid, take};
use crate::gpu;
use crate::masked::{field, fill, masked, required};
use crate::request::{self, RequestLayout};

/// A context. Any thread may use it.
pub struct Context {
    pub(crate) inner: ucp::Context,
    pub(crate) requests: RequestLayout,
    name: String,
}

/// Gives the version of UCX's interface that this library implements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_version(
    major_version: *mut c_uint,
    minor_version: *mut c_uint,
    release_number: *mut c_uint,
) {
    entry("ucp_get_version", || {
        *borrow_mut(major_version, "major_version")? = UCP_API_MAJOR;
        *borrow_mut(minor_version, "minor_version")? = UCP_API_MINOR;
        *borrow_mut(release_number, "release_number")? = 0;
        Ok(())
    });
}

/// Returns the version of UCX's interface as text.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

/// Reports the highest thread mode that the library supports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    checked("ucp_lib_query", || {
        let attr = masked(attr, "attr")?;
        fill!(attr.max_thread_level, UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_MULTI);
        Ok(())
    })
}

/// Creates a context. Programs call this through ucp_init. If config is NULL, the settings come
/// from the environment. `UCP_FEATURE_EXPORTED_MEMH` and `UCP_FEATURE_DEVICE` are accepted, and
/// their calls then fail, as they do in UCX on a host without the hardware.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_init_version(
    api_major_version: c_uint,
    api_minor_version: c_uint,
    params: *const ucp_params_t,
    config: *const ucp_config_t,
    context_p: *mut ucp_context_h,
) -> ucs_status_t {
    checked("ucp_init", || {
        let (params, result) = (masked(params, "params")?, borrow_mut(context_p, "context_p")?);
        let features = features(required!(params.features, UCP_PARAM_FIELD_FEATURES)?)?;
        let endpoints = field!(params.estimated_num_eps, UCP_PARAM_FIELD_ESTIMATED_NUM_EPS);
        let builder = ucp::Context::builder()
            .drop_in()
            .features(features)
            .expected_endpoints(endpoints.unwrap_or(1));
        let config = match config.as_ref() {
            Some(Config(config)) => config.clone(),
            None => Config::read("")?.0,
        };
        let inner = builder.config(config).build()?;
        ucp::raw::gpu::watch(&inner);
        // Python packages are built for the UCX that they bundle, which is often newer.
        if (api_major_version, api_minor_version) > (UCP_API_MAJOR, UCP_API_MINOR) {
            ucs::log_info!(
                "the program was built for UCX {api_major_version}.{api_minor_version}, and this \
                 library has the interface of {UCP_API_MAJOR}.{UCP_API_MINOR}"
            );
        }
        let name = field!(params.name, UCP_PARAM_FIELD_NAME).map(|name| text(name, "name"));
        let name = name.transpose()?.unwrap_or_else(|| "ucx-rs".to_owned());
        *result = give(Context { inner, requests: RequestLayout::new(params)?, name });
        Ok(())
    })
}

fn features(bits: u64) -> Result<Features> {
    if bits.within(2 * UCP_FEATURE_DEVICE - 1, "features")? == 0 {
        return Err(invalid("features is empty"));
    }
    let counterparts = [
        (UCP_FEATURE_TAG, Features::TAG),
        (UCP_FEATURE_RMA, Features::RMA),
        (UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64, Features::ATOMIC),
        (UCP_FEATURE_WAKEUP, Features::WAKEUP),
        (UCP_FEATURE_STREAM, Features::STREAM),
        (UCP_FEATURE_AM, Features::AM),
    ];
    Ok(counterparts.into_iter().filter(|&(bit, _)| bits.has(bit)).map(|(_, ours)| ours).collect())
}

/// Frees a context. Its workers and memory stay usable until they are freed themselves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_cleanup(context_p: ucp_context_h) {
    entry("ucp_cleanup", || take(context_p, "context_p").map(drop));
}

/// Describes a context. The request size is the space that must precede a request which the caller
/// allocates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_query(
    context_p: ucp_context_h,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    checked("ucp_context_query", || {
        let (context, attr) = (borrow(context_p, "context_p")?, masked(attr, "attr")?);
        fill!(attr.request_size, UCP_ATTR_FIELD_REQUEST_SIZE, request::HEADER);
        fill!(attr.thread_mode, UCP_ATTR_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI);
        fill!(attr.memory_types, UCP_ATTR_FIELD_MEMORY_TYPES, gpu::types(&context.inner));
        fill!(attr.name, UCP_ATTR_FIELD_NAME, entity_name(&context.name));
        fill!(attr.device_counter_size, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, 0);
        Ok(())
    })
}

/// Prints the devices in use, in lines that Open MPI can parse, and the reason why each other
/// device is unused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_print_info(context: ucp_context_h, stream: *mut FILE) {
    entry("ucp_context_print_info", || {
        let context = &borrow(context, "context")?.inner;
        let mut text = format!("#\n# UCP context of ucx-rs {}\n#\n", env!("CARGO_PKG_VERSION"));
        let mut resources: Vec<_> = context.resources().iter().map(ToString::to_string).collect();
        if ucp::raw::gpu::is_available(context) {
            resources.push("cuda_copy/cuda".to_owned());
            resources.extend(
                ucp::raw::gpu::check_cuda_ipc(context).map(|()| "cuda_ipc/cuda".to_owned()),
            );
        }
        for (index, resource) in resources.iter().enumerate() {
            let _ = writeln!(
                text,
                "#      resource {index:<2} :  md {index:<2} dev {index:<2} flags -- {resource}"
            );
        }
        for rejection in context.rejections() {
            let _ = writeln!(text, "#      not used    :  {rejection}");
        }
        print(stream, text + "#\n")
    });
}
