//! The host's TLS session for one socket, as a plugin calls it.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Bytes, Callback, Handle, Object};
use crate::{Error, Result, Status};

/// The record layer of an encrypted stream. It does no I/O, and passes its output on in pieces.
pub trait Records: Send + 'static {
    /// Encrypts `plain`. Everything that `records` is given must reach the socket, in order.
    fn seal(&mut self, plain: &[u8], records: &mut dyn FnMut(&[u8])) -> Result<()>;

    /// Takes the next bytes from the socket, which may be cut anywhere, and decrypts the records that
    /// they complete. After an error the stream cannot go on.
    fn open(&mut self, records: &[u8], plain: &mut dyn FnMut(&[u8])) -> Result<()>;
}

/// [`Records`] of the host's, which a transport with [`Features::ENCRYPT`](crate::Features::ENCRYPT)
/// is given for each endpoint. So no transport has cryptography, or keys, of its own.
#[repr(C)]
pub struct Cipher {
    session: Object,
    apply: unsafe extern "C" fn(Handle, bool, Bytes, Callback<Bytes>, Callback<Bytes>) -> i32,
}

impl Cipher {
    /// Wraps a session whose handshake is over.
    pub fn new<R: Records>(session: R) -> Self {
        Self { session: Object::new(session), apply: apply::<R> }
    }

    fn call(&mut self, seals: bool, input: &[u8], output: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut reason = String::new();
        // SAFETY: `new` paired the function with the session, which lends bytes for each callback.
        let code = unsafe {
            let mut pass = |bytes: &Bytes| output(bytes.get());
            let mut keep = |text: &Bytes| reason = text.get_text().to_owned();
            let (pass, keep) = (Callback::new(&mut pass), Callback::new(&mut keep));
            (self.apply)(self.session.handle, seals, Bytes::new(input), pass, keep)
        };
        if code == 0 { Ok(()) } else { Err(Error::new(Status::from_code(code), reason)) }
    }
}

impl Records for Cipher {
    fn seal(&mut self, plain: &[u8], records: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.call(true, plain, records)
    }

    fn open(&mut self, records: &[u8], plain: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.call(false, records, plain)
    }
}

impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cipher")
    }
}

unsafe extern "C" fn apply<R: Records>(
    session: Handle,
    seals: bool,
    input: Bytes,
    output: Callback<Bytes>,
    reason: Callback<Bytes>,
) -> i32 {
    // SAFETY: The caller has the only reference to the session, and lends the rest for this call.
    let body = || unsafe {
        let step = if seals { R::seal } else { R::open };
        step(&mut *session.cast(), input.get(), &mut |bytes| output.call(&Bytes::new(bytes)))
            .inspect_err(|error| reason.call(&Bytes::text(error.message())))
            .map_or_else(|error| error.status().code(), |()| 0)
    };
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Status::Io.code())
}
