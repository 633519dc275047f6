//! Reading a text file that the user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{OsContext, Result, error};

/// The decoded text of a `kind` of file, such as a plan, which may have up to `limit` bytes.
pub fn read_text(path: &Path, kind: &str, limit: u64) -> Result<String> {
    let (shown, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .or_cannot(format_args!("read the {kind} {shown}"))?;
    if bytes.len() as u64 > limit {
        let (count, unit) =
            if limit < 1 << 20 { (limit >> 10, "KiB") } else { (limit >> 20, "MiB") };
        return Err(error!(InvalidParam, "{shown} is over {count} {unit}, too large for a {kind}"));
    }
    Ok(crate::config::decode(&bytes))
}
