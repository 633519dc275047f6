//! The envelope of the addresses and keys that programs carry between processes.
//!
//! It holds four bytes of magic, a version, the body's length, a checksum, and the body. The length
//! is there because C programs pass addresses and keys without one.
#![forbid(unsafe_code)]

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version of everything that this layer puts on the wire.
pub(crate) const VERSION: u16 = 2;

const HEADER: usize = 12;

pub(crate) fn seal(magic: [u8; 4], value: &impl Serialize) -> ucs::Result<Vec<u8>> {
    let body = postcard::to_stdvec(value).expect("plain data always serializes");
    let length = u16::try_from(body.len())
        .map_err(|_| ucs::error!(ExceedsLimit, "an address or key of {} bytes", body.len()))?;
    let checksum = crc32fast::hash(&body).to_le_bytes();
    Ok([&magic[..], &VERSION.to_le_bytes(), &length.to_le_bytes(), &checksum, &body].concat())
}

/// The length of the envelope that starts with `header`, or of the header if the magic is wrong.
pub(crate) fn whole_length(header: [u8; HEADER]) -> usize {
    match header {
        [b'U', b'C', b'R', _, _, _, l0, l1, ..] => {
            HEADER + usize::from(u16::from_le_bytes([l0, l1]))
        }
        _ => HEADER,
    }
}

/// Returns the value, and the part of `bytes` that held it. Padding may follow that part.
pub(crate) fn unseal<T: DeserializeOwned>(
    magic: [u8; 4],
    bytes: &[u8],
) -> Result<(T, &[u8]), String> {
    let Some((&[found @ .., v0, v1, l0, l1, c0, c1, c2, c3], rest)) =
        bytes.split_first_chunk::<HEADER>()
    else {
        return Err(format!("{} bytes are too few", bytes.len()));
    };
    if found != magic {
        return Err("it is something else, or was not made by the same library (ucx-rs)".into());
    }
    check_version(u16::from_le_bytes([v0, v1]))?;
    let length = usize::from(u16::from_le_bytes([l0, l1]));
    let Some(body) = rest.get(..length) else {
        return Err(format!("it is cut short at {} of {} bytes", bytes.len(), HEADER + length));
    };
    if crc32fast::hash(body) != u32::from_le_bytes([c0, c1, c2, c3]) {
        return Err("it was damaged on the way (wrong checksum)".into());
    }
    let value = postcard::from_bytes(body).map_err(|error| format!("it is malformed ({error})"))?;
    Ok((value, &bytes[..HEADER + length]))
}

pub(crate) fn check_version(version: u16) -> Result<(), String> {
    if version == VERSION {
        return Ok(());
    }
    Err(format!("its wire format is version {version} and ours is {VERSION}; use one release"))
}
