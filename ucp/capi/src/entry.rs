//! What every exported function does on entry and exit: it checks arguments, and turns errors and
//! panics into statuses.

use std::ffi::{c_int, c_uint, c_void};
use std::fmt::LowerHex;
use std::ops::{BitAnd, Not};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use ucp::{Error, Result};
use ucs::{Status, log_debug, log_error};

use crate::api::*;
use crate::config::Config;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::listener::{ConnectionRequest, Listener};
use crate::memory::{Region, RemoteKey};
use crate::worker::Worker;

/// Runs the body of the exported function `name`, and turns an error or a panic into its return
/// value.
#[inline(always)]
pub(crate) fn entry<T: ReturnValue>(name: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => T::failed(report(name, error)),
        Err(_) => T::failed(report(name, ucs::error!(Io, "the library panicked").into())),
    }
}

/// Runs the body of an exported function that returns only a status.
#[inline(always)]
pub(crate) fn checked(name: &str, body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    entry(name, || body().map(|()| UCS_OK))
}

/// Logs an error and returns its status. Errors that occur in a normal run are logged at debug
/// level.
#[cold]
fn report(name: &str, error: Error) -> ucs_status_t {
    use Status::{Cancelled, ConnectionReset, NotConnected, Truncated};
    match error.status() {
        Cancelled | ConnectionReset | NotConnected | Truncated => log_debug!("{name}: {error}"),
        _ => log_error!("{name}: {error}"),
    }
    status_of(&error)
}

pub(crate) fn status_of(error: &Error) -> ucs_status_t {
    error.status().code() as ucs_status_t
}

#[inline(always)]
pub(crate) fn as_pointer(status: ucs_status_t) -> ucs_status_ptr_t {
    ptr::without_provenance_mut(status as usize)
}

/// Returns the status that `pointer` encodes, or `None` if it points to a request.
#[inline(always)]
pub(crate) fn as_status(pointer: ucs_status_ptr_t) -> Option<ucs_status_t> {
    let number = pointer.addr() as isize;
    (isize::from(UCS_ERR_LAST)..=0).contains(&number).then_some(number as ucs_status_t)
}

/// A return type of exported functions, with the value that reports a failure.
pub(crate) trait ReturnValue {
    fn failed(status: ucs_status_t) -> Self;
}

macro_rules! return_values {
    ($($type:ty: $status:pat => $value:expr;)*) => {$(
        impl ReturnValue for $type {
            fn failed($status: ucs_status_t) -> Self {
                $value
            }
        }
    )*};
}

return_values! {
    (): _ => {};
    ucs_status_t: status => status;
    isize: status => status.into();
    *mut c_void: status => as_pointer(status);
    c_uint: _ => 0;
    ucp_tag_message_h: _ => ptr::null_mut();
}

#[cold]
pub(crate) fn invalid(why: impl Into<String>) -> Error {
    ucs::Error::new(Status::InvalidParam, why).into()
}

#[cold]
pub(crate) fn unsupported(what: &str) -> Error {
    ucs::error!(Unsupported, "{what} is not supported").into()
}

#[cold]
pub(crate) fn null(name: &str) -> Error {
    invalid(format!("{name} is NULL"))
}

/// A type that the program always passes whole, so that a reference to it is sound. The structures
/// that start with a mask are not whole: see [`Masked`](crate::masked::Masked).
pub(crate) trait Whole {}

macro_rules! whole {
    ($($type:ty),*) => { $(impl Whole for $type {})* };
}

whole!(Config, ConnectionRequest, Context, Endpoint, Listener, Region, RemoteKey, Worker);
whole!(c_int, c_uint, u64, usize, ucp_generic_dt_ops_t);
impl<T> Whole for *mut T {}

/// Checks that the argument `name` is not null.
#[inline(always)]
pub(crate) fn non_null<T>(pointer: *const T, name: &str) -> Result<()> {
    if pointer.is_null() { Err(null(name)) } else { Ok(()) }
}

/// Borrows the argument `name` for reading.
#[inline(always)]
pub(crate) unsafe fn borrow<'a, T: Whole>(pointer: *const T, name: &str) -> Result<&'a T> {
    pointer.as_ref().ok_or_else(|| null(name))
}

/// Borrows the argument `name` for writing.
#[inline(always)]
pub(crate) unsafe fn borrow_mut<'a, T: Whole>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    pointer.as_mut().ok_or_else(|| null(name))
}

/// Takes back ownership of the handle `name`, which came from [`give`].
pub(crate) unsafe fn take<T>(handle: *mut T, name: &str) -> Result<Box<T>> {
    non_null(handle, name).map(|()| Box::from_raw(handle))
}

/// Moves `value` to the heap, and returns the handle that the program will hold.
pub(crate) fn give<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// A mask of fields, or a set of flags.
pub(crate) trait Bits:
    Copy + Default + PartialEq + BitAnd<Output = Self> + Not<Output = Self> + LowerHex
{
    /// Returns whether any of `bits` is set.
    #[inline(always)]
    fn has(self, bits: Self) -> bool {
        self & bits != Self::default()
    }

    /// Fails if the argument `name` has flags beyond the `known` ones.
    #[inline(always)]
    fn within(self, known: Self, name: &str) -> Result<Self> {
        if self.has(!known) {
            return Err(invalid(format!("{name} has the unknown flags {:#x}", self & !known)));
        }
        Ok(self)
    }
}

impl Bits for u32 {}
impl Bits for u64 {}
