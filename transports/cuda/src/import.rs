//! Mapping a peer's export, from the answers that its service thread gives.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;

use ucs::fork::Fd;
use ucs::{Result, Status, log_debug};
use uct::Parcel;

use crate::driver::{AccessDescription, HANDLE_TYPE_FABRIC, HANDLE_TYPE_FD, call, code};
use crate::export::{Answer, ChunkHandle};
use crate::lease::Lessee;
use crate::{Gpu, Request, Ticket, cache};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
const LOCATION_DEVICE: c_int = 1;
const READ_AND_WRITE: c_int = 3;

/// A peer's allocations, mapped into one of our contexts until this is dropped.
pub(crate) struct Mapping {
    pub gpu: &'static Gpu,
    pub lessee: Arc<Lessee>,
    /// The addresses in the owner's process.
    pub remote: Range<u64>,
    /// The first address in this process.
    pub local: u64,
    pub method: Method,
}

pub(crate) enum Method {
    /// Nothing is mapped: the memory is this process's own, or its handle has yet to be opened.
    Unmapped,
    Legacy,
    /// The range has been reserved, and chunks of these sizes are mapped at its start.
    Chunks(Vec<usize>),
}

/// The mapping of an export, while it is being made.
pub struct Import {
    ticket: Ticket,
    gpu: &'static Gpu,
    mapping: Option<Mapping>,
}

impl Import {
    /// Starts to map an export that [`find`](crate::find) does not have.
    pub fn new(ticket: Ticket, gpu: &'static Gpu) -> Self {
        Self { ticket, gpu, mapping: None }
    }

    /// Whether this is what [`Self::new`] made for these arguments.
    pub fn is_for(&self, ticket: Ticket, gpu: &Gpu) -> bool {
        self.ticket == ticket && self.gpu == gpu
    }

    /// What to ask the owner next.
    pub fn request(&self) -> Request {
        let first = match &self.mapping {
            Some(Mapping { method: Method::Chunks(sizes), .. }) => sizes.len(),
            _ => 0,
        };
        Request { export: self.ticket.export, first }
    }

    /// Takes the answer to the [request](Self::request), and returns the import if it needs another.
    /// If not, [`find`](crate::find) now has the mapping, or the reason why there can be none.
    /// This fails only if the export has been revoked, or its owner has died.
    pub fn advance(mut self, answer: Result<Parcel>) -> Result<Option<Self>> {
        let result = match answer.and_then(|answer| self.map(answer)) {
            Ok(false) => return Ok(Some(self)),
            Ok(true) => Ok(self.mapping.take().expect("an answer has been mapped")),
            Err(error) if error.status() == Status::InvalidAddress => return Err(error),
            Err(error) => {
                self.mapping.iter().try_for_each(|it| it.lessee.check(self.ticket.export))?;
                Err(error)
            }
        };
        cache::insert(self.ticket, self.gpu, result).map(|()| None)
    }

    /// Maps the chunks of an answer, and says whether they were the last.
    fn map(&mut self, Parcel { bytes, descriptors }: Parcel) -> Result<bool> {
        let damaged = || ucs::error!(InvalidParam, "the handles of GPU memory came damaged");
        let Answer { start, size, chunks } = postcard::from_bytes(&bytes).map_err(|_| damaged())?;
        let (mut descriptors, gpu) = (descriptors.into_iter(), self.gpu);
        let leases = descriptors.next().filter(|_| !chunks.is_empty()).ok_or_else(damaged)?;
        let remote = start..start.checked_add(size as u64).ok_or_else(damaged)?;
        let mapping = self.mapping.get_or_insert_with(|| {
            let lessee = cache::lessee(self.ticket, leases);
            let is_legacy = matches!(chunks[0].1, ChunkHandle::Legacy(_));
            cache::evict_stale(self.ticket, &remote, is_legacy);
            Mapping { gpu, lessee, remote, local: 0, method: Method::Unmapped }
        });
        gpu.enter(|| {
            for (size, handle) in chunks {
                match (handle, &mapping.method) {
                    (ChunkHandle::Legacy(handle), Method::Unmapped) => {
                        let flags = LAZY_ENABLE_PEER_ACCESS;
                        // SAFETY: The driver checks the handle, and stores one address.
                        unsafe { call!(cuIpcOpenMemHandle_v2(&mut mapping.local, handle, flags)) }?;
                        mapping.method = Method::Legacy;
                        return Ok(true);
                    }
                    (ChunkHandle::Legacy(_), _) => return Err(damaged()),
                    (ChunkHandle::Fabric(handle), _) => {
                        mapping.add_chunk(size, (&raw const handle).cast(), HANDLE_TYPE_FABRIC)?;
                    }
                    (ChunkHandle::Descriptor, _) => {
                        let file: Fd = descriptors.next().ok_or_else(damaged)?;
                        let number = ptr::without_provenance(file.as_raw_fd() as usize);
                        mapping.add_chunk(size, number, HANDLE_TYPE_FD)?;
                    }
                }
            }
            mapping.enable_if_whole()
        })
    }
}

impl Mapping {
    fn size(&self) -> usize {
        (self.remote.end - self.remote.start) as usize
    }

    /// Maps a chunk after the earlier ones. The context must be current.
    fn add_chunk(&mut self, size: usize, handle: *const c_void, handle_type: c_int) -> Result<()> {
        let (total, mut allocation) = (self.size(), 0);
        if let Method::Unmapped = self.method {
            // SAFETY: The call stores one address.
            unsafe { call!(cuMemAddressReserve(&mut self.local, total, 0, 0, 0)) }?;
            self.method = Method::Chunks(Vec::new());
        }
        let Method::Chunks(sizes) = &mut self.method else {
            unreachable!("a legacy mapping is whole")
        };
        let offset: usize = sizes.iter().sum();
        if size == 0 || size > total - offset {
            return Err(ucs::error!(InvalidParam, "a chunk of GPU memory leaves its range"));
        }
        // SAFETY: The handle has the form of its type, and the range is reserved and unmapped. The
        // mapping keeps the allocation.
        unsafe {
            call!(cuMemImportFromShareableHandle(&mut allocation, handle, handle_type))?;
            let mapped = call!(cuMemMap(self.local + offset as u64, size, 0, allocation, 0));
            code!(cuMemRelease(allocation));
            mapped.map(|()| sizes.push(size))
        }
    }

    /// Once every chunk is mapped, gives our device access and says so. The context must be current.
    fn enable_if_whole(&self) -> Result<bool> {
        if !matches!(&self.method, Method::Chunks(sizes) if self.size() == sizes.iter().sum()) {
            return Ok(false);
        }
        let (location_type, location) = (LOCATION_DEVICE, self.gpu.ordinal);
        let access = AccessDescription { location_type, location, flags: READ_AND_WRITE };
        // SAFETY: The whole range is mapped.
        unsafe { call!(cuMemSetAccess(self.local, self.size(), &access, 1)) }.map(|()| true)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: Each copy holds its mapping, so none is under way.
        let close = || unsafe {
            match &self.method {
                Method::Unmapped => Ok(()),
                // Destroying a context closes its handles, and the address may be in use again.
                Method::Legacy if !self.gpu.is_alive() => Ok(()),
                Method::Legacy => self.gpu.enter(|| call!(cuIpcCloseMemHandle(self.local))),
                Method::Chunks(sizes) => {
                    sizes.iter().try_fold(self.local, |start, &size| {
                        call!(cuMemUnmap(start, size)).map(|()| start + size as u64)
                    })?;
                    call!(cuMemAddressFree(self.local, self.size()))
                }
            }
        };
        close().unwrap_or_else(|error| log_debug!("{error}"));
    }
}
