//! Lending GPU memory to the other processes on this host.
//!
//! An export costs no handle. Its peer gets a small [`Ticket`], and only if it has not mapped that
//! memory yet does it send a [`Request`], which the owner's service thread [serves](serve).

use std::collections::HashMap;
use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use ucs::Result;
use ucs::fork::{Fd, PerProcess, Process};
use uct::{Access, Buffer, Mapping, Parcel};

use crate::driver::{HANDLE_TYPE_FABRIC, HANDLE_TYPE_FD, SharedHandle, attribute, call, code};
use crate::lease::Lessor;
use crate::memory::{adopt, attributes};
use crate::{Gpu, Place};

/// The most chunks in one answer. Each may bring a descriptor.
const CHUNKS_PER_ANSWER: usize = 24;

static EXPORTS: PerProcess<Mutex<Option<Exports>>> = PerProcess::new();

struct Exports {
    /// A random name for this process.
    process: u64,
    lessor: Arc<Lessor>,
    last: u64,
    live: HashMap<u64, Arc<Layout>>,
}

/// The allocations that hold an export: one from `cudaMalloc`, or adjacent chunks from `cuMemMap`.
struct Layout {
    gpu: &'static Gpu,
    /// How chunks are shared. This is `None` for an allocation from `cudaMalloc`.
    handle_type: Option<c_int>,
    chunks: Vec<Chunk>,
}

#[derive(Clone, Copy, Hash)]
struct Chunk {
    start: u64,
    size: usize,
    /// The driver never gives this number to another allocation of the process.
    buffer_id: u64,
}

/// What a peer needs in order to find an export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// A random name for the owner.
    pub process: u64,
    /// The export's id, which is never used again.
    pub export: u64,
    /// A hash of the allocations that hold the export. Memory that was freed and allocated again has
    /// another, so a peer never mistakes its old mapping for the new memory.
    pub layout: u64,
}

/// Asks for the handles of an export, from one of its chunks on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub(crate) export: u64,
    pub(crate) first: usize,
}

/// The bytes of the answer. Its descriptors are the file of leases, and then those of the chunks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    /// The owner's address of the first allocation, and the size of them all.
    pub start: u64,
    pub size: usize,
    pub chunks: Vec<(usize, ChunkHandle)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ChunkHandle {
    Legacy(SharedHandle),
    Descriptor,
    Fabric(SharedHandle),
}

/// Memory that peers may copy. Dropping this revokes it, and waits for their writes.
pub struct Export {
    ticket: Ticket,
    lessor: Arc<Lessor>,
    is_writable: bool,
    process: Process,
}

impl Export {
    /// Exports `memory`, which is at `place`, or says why that kind of memory cannot be.
    pub fn new(place: Place, memory: Buffer, access: Access) -> Result<Self> {
        if place.is_managed {
            let reason = "managed memory, and that from cudaMallocAsync, cannot be shared";
            return Err(ucs::error!(Unsupported, "{reason}"));
        }
        let (layout, mut hasher) = (Layout::of(place.gpu, memory)?, DefaultHasher::new());
        layout.chunks.hash(&mut hasher);
        let mut exports = EXPORTS.get().lock();
        let exports = match &mut *exports {
            Some(exports) => exports,
            none => {
                let (process, lessor) = (ucs::random_u64(), Arc::new(Lessor::new()?));
                none.insert(Exports { process, lessor, last: 0, live: HashMap::new() })
            }
        };
        exports.last += 1;
        exports.lessor.grant(exports.last)?;
        exports.live.insert(exports.last, Arc::new(layout));
        Ok(Self {
            ticket: Ticket {
                process: exports.process,
                export: exports.last,
                layout: hasher.finish(),
            },
            lessor: Arc::clone(&exports.lessor),
            is_writable: access.contains(Access::WRITE),
            process: Process::current(),
        })
    }

    /// What to give the peers.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.process.is_current() {
            EXPORTS.get().lock().as_mut().and_then(|it| it.live.remove(&self.ticket.export));
            self.lessor.revoke(self.ticket.export, self.is_writable);
        }
    }
}

/// The file of leases, if the ticket is this process's own.
pub(crate) fn own_leases(ticket: Ticket) -> Option<Result<Fd>> {
    let exports = EXPORTS.get().lock();
    exports.as_ref().filter(|it| it.process == ticket.process).map(|it| it.lessor.share())
}

/// Answers a peer, which must be a process of our own user: the handles reach whole allocations.
pub fn serve(Request { export, first }: Request) -> Result<Parcel> {
    let find = |it: &Exports| Some((Arc::clone(it.live.get(&export)?), Arc::clone(&it.lessor)));
    let (layout, lessor) =
        EXPORTS.get().lock().as_ref().and_then(find).ok_or_else(Mapping::revoked)?;
    let mut descriptors = vec![lessor.share()?];
    let chunks = layout.gpu.enter(|| {
        let chunks = layout.chunks.iter().skip(first).take(CHUNKS_PER_ANSWER);
        chunks.map(|chunk| Ok((chunk.size, layout.share(chunk, &mut descriptors)?))).collect()
    });
    // The program may have freed the memory meanwhile, and allocated other memory in its place.
    EXPORTS.get().lock().as_ref().and_then(find).ok_or_else(Mapping::revoked)?;
    let size = layout.chunks.iter().map(|chunk| chunk.size).sum();
    let answer = Answer { start: layout.chunks[0].start, size, chunks: chunks? };
    Ok(Parcel { bytes: postcard::to_stdvec(&answer).expect("plain data serializes"), descriptors })
}

impl Layout {
    fn of(gpu: &'static Gpu, memory: Buffer) -> Result<Self> {
        let mut next = memory.pointer.addr() as u64;
        let (end, mut chunks) = (next.saturating_add(memory.length as u64), Vec::new());
        let [context, mut handle_types] =
            attributes(next, [attribute::CONTEXT, attribute::ALLOWED_HANDLE_TYPES]);
        gpu.enter(|| {
            while next < end || chunks.is_empty() {
                let (mut start, mut size) = (0, 0);
                // SAFETY: The driver checks the address, and stores two numbers.
                unsafe { call!(cuMemGetAddressRange_v2(&mut start, &mut size, next)) }?;
                let [buffer_id, allowed] =
                    attributes(next, [attribute::BUFFER_ID, attribute::ALLOWED_HANDLE_TYPES]);
                chunks.push(Chunk { start, size, buffer_id });
                (next, handle_types) = (start + size as u64, handle_types & allowed);
            }
            Ok(())
        })?;
        let handle_type = [HANDLE_TYPE_FD, HANDLE_TYPE_FABRIC]
            .into_iter()
            .find(|&handle_type| handle_types & handle_type as u64 != 0);
        // Memory from `cuMemMap` belongs to no context.
        match (context, handle_type) {
            (0, Some(_)) => Ok(Self { gpu, handle_type, chunks }),
            (0, None) => {
                Err(ucs::error!(Unsupported, "cuMemCreate was asked for no shareable handle"))
            }
            _ if chunks.len() > 1 => {
                Err(ucs::error!(Unsupported, "a buffer spans two allocations"))
            }
            _ => Ok(Self { gpu, handle_type: None, chunks }),
        }
    }

    /// Makes the handle of a chunk. The context must be current.
    fn share(&self, chunk: &Chunk, descriptors: &mut Vec<Fd>) -> Result<ChunkHandle> {
        let (mut handle, mut allocation, mut descriptor) = (SharedHandle::default(), 0, -1);
        // SAFETY: The driver checks the address, and each call stores a value of the type that it is given.
        unsafe {
            let Some(handle_type) = self.handle_type else {
                call!(cuIpcGetMemHandle(&mut handle, chunk.start))?;
                return Ok(ChunkHandle::Legacy(handle));
            };
            call!(cuMemRetainAllocationHandle(&mut allocation, chunk.start))?;
            let is_file = handle_type == HANDLE_TYPE_FD;
            let place =
                if is_file { (&raw mut descriptor).cast() } else { (&raw mut handle).cast() };
            let exported = call!(cuMemExportToShareableHandle(place, allocation, handle_type, 0));
            code!(cuMemRelease(allocation));
            exported?;
            descriptors.extend(is_file.then(|| adopt(descriptor).into()));
            Ok(if is_file { ChunkHandle::Descriptor } else { ChunkHandle::Fabric(handle) })
        }
    }
}
