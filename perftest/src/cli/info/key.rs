//! `--make-key`: the file that a listener and its clients share.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use ucs::{OsContext, Result, error};

/// Writes a new private key and a self-signed certificate to a new file that only its owner can read.
pub(super) fn make(path: &Path) -> Result<String> {
    let made = rcgen::generate_simple_self_signed(["ucx-rs".to_owned()]);
    let made = made.map_err(|error| error!(Io, "cannot make a key: {error}"))?;
    let (text, shown) = (made.signing_key.serialize_pem() + &made.cert.pem(), path.display());
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .or_cannot(format_args!("create {shown}"))?;
    Ok(format!("Copy {shown} to each host, keep it secret, and set UCX_ENCRYPT_KEY to its path.\n"))
}
