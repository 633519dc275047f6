//! Posting operations directly on a transport's interface, which `ucp` has connected.

use std::ptr::NonNull;
use std::slice;

use ucs::Result;
use uct::transport::Target;
use uct::{Atomic, Buffer, EndpointId, Envelope, Flags, Interface, Outcome, RemoteKey};

use super::LocalBuffer;

// These message ids are far from those that `ucp` used on the same lanes.
pub(crate) const DATA: u8 = 0xf0;
/// A message that carries only a count, such as an acknowledgement.
pub(crate) const SIGNAL: u8 = 0xf1;

/// An operation on a transport's endpoint.
pub(crate) enum Post<'a> {
    Short(Envelope),
    Packed(Envelope),
    /// A zero-copy send, whose first `header` bytes are copied. A message in segments needs
    /// `parts`, as room for their list.
    Gathered {
        envelope: Envelope,
        header: usize,
        parts: &'a mut Vec<Buffer>,
    },
    /// A put, with the value of its notice if it has one.
    Put(Target<'a, RemoteKey>, Option<u32>),
    Get(Target<'a, RemoteKey>),
    /// An atomic operation, with the destination of the earlier value if it fetches that.
    Atomic(Target<'a, RemoteKey>, &'a Atomic, Option<NonNull<u64>>),
}

/// # Safety
/// `local` and an atomic's destination must be valid until the operation completes, and nothing may
/// write a message meanwhile. A target's key must belong to `interface`.
#[inline(always)]
pub(crate) unsafe fn post(
    interface: &mut Interface,
    endpoint: EndpointId,
    operation: Post<'_>,
    local: LocalBuffer<'_>,
) -> Result<Outcome> {
    let LocalBuffer { pointer, length, segments, local_key, .. } = local;
    let part = |bytes: &[u8]| Buffer { local_key, ..Buffer::new(bytes.as_ptr(), bytes.len()) };
    let whole = Buffer { pointer, length, local_key };
    // SAFETY: The caller vouches for the memory and the key.
    unsafe {
        let bytes = || slice::from_raw_parts(pointer.cast_const(), length);
        match (operation, segments) {
            (Post::Short(envelope), _) => interface.send_short(endpoint, envelope, bytes()),
            (Post::Packed(envelope), None) => {
                interface
                    .send_packed(endpoint, envelope, length, |room| room.copy_from_slice(bytes()))
            }
            (Post::Packed(envelope), Some(segments)) => {
                interface.send_packed(endpoint, envelope, length, |room| {
                    segments.pieces(pointer).fold(0, |start, piece| {
                        room[start..][..piece.len()].copy_from_slice(&*piece);
                        start + piece.len()
                    });
                })
            }
            (Post::Gathered { envelope, header, .. }, None) => {
                let (header, rest) = bytes().split_at(header);
                interface.send_gathered(endpoint, envelope, header, &[part(rest)])
            }
            (Post::Gathered { envelope, header, parts }, Some(segments)) => {
                let mut pieces = segments.pieces(pointer).map(|piece| &*piece);
                let (header, rest) = pieces.next().unwrap_or_default().split_at(header);
                parts.clear();
                parts.extend([rest].into_iter().chain(pieces).map(part));
                interface.send_gathered(endpoint, envelope, header, parts)
            }
            (Post::Put(target, notice), _) => interface.put(endpoint, whole, target, notice),
            (Post::Get(target), _) => interface.get(endpoint, whole, target),
            (Post::Atomic(target, atomic, result), _) => {
                interface.atomic(endpoint, atomic, target, result)
            }
        }
    }
}

/// Sends a [`SIGNAL`], and says whether there was room for it.
#[inline(always)]
pub(crate) fn signal(
    interface: &mut Interface,
    endpoint: EndpointId,
    word: u64,
    payload: &[u8],
) -> Result<bool> {
    let envelope = Envelope { word, id: SIGNAL, flags: Flags::UNTRACKED };
    Ok(interface.send_short(endpoint, envelope, payload)? != Outcome::NoRoom)
}

/// Reads what has arrived of a large message's last `remaining` bytes, and returns how much that is.
///
/// # Safety
/// `local` must hold the whole message, and nothing else may use it until all of that is read.
#[inline(always)]
pub(crate) unsafe fn read_body(
    interface: &mut Interface,
    source: EndpointId,
    local: LocalBuffer<'_>,
    remaining: usize,
) -> Result<usize> {
    let start = local.pointer.wrapping_add(local.length - remaining);
    // SAFETY: The caller vouches for the buffer, and these are its last bytes.
    interface.read_body(source, unsafe { slice::from_raw_parts_mut(start.cast(), remaining) })
}
