//! Reading a text file that the user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{OsContext, Result, error};

/// The decoded text of a `kind` of file, such as a plan, which may have up to `mebibytes`.
pub fn read_text(path: &Path, kind: &str, mebibytes: u64) -> Result<String> {
    let (shown, limit, mut bytes) = (path.display(), mebibytes << 20, Vec::new());
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .or_cannot(format_args!("read the {kind} {shown}"))?;
    if bytes.len() as u64 > limit {
        return Err(error!(
            InvalidParam,
            "{shown} is over {mebibytes} MiB, too large for a {kind}"
        ));
    }
    Ok(crate::config::decode(&bytes))
}
