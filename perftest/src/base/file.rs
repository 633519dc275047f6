//! Reading a text file that the user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ucs::{OsContext, Result, error};

/// The decoded text of a `kind` of file, such as a plan, which may have up to `limit` bytes.
pub(crate) fn read_text(path: &Path, kind: &str, limit: u64) -> Result<String> {
    let (shown, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .or_cannot(format_args!("read the {kind} {shown}"))?;
    if bytes.len() as u64 > limit {
        let limit = super::units::bytes(limit);
        return Err(error!(InvalidParam, "{shown} is over {limit}, too large for a {kind}"));
    }
    Ok(ucs::config::decode(&bytes))
}
