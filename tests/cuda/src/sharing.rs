//! Handles for other processes, and for adapters.

use std::ffi::c_void;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;

use crate::memory::{Kind, Physical};
use crate::*;

const HANDLE_TYPE_FD: i32 = 1;
const HANDLE_TYPE_FABRIC: i32 = 8;

/// A `CUipcMemHandle` or a `CUmemFabricHandle`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Handle {
    process: u64,
    descriptor: u64,
    inode: u64,
    _rest: [u64; 5],
}

impl Handle {
    fn of(Physical { file, .. }: &Physical) -> Self {
        let (process, inode) = (std::process::id().into(), file.metadata().unwrap().ino());
        Self { process, descriptor: file.as_raw_fd() as u64, inode, _rest: [0; 5] }
    }

    unsafe fn open(self) -> Result<Physical> {
        let physical = Physical::open(&format!("/proc/{}/fd/{}", self.process, self.descriptor))?;
        require(Self::of(&physical).inode == self.inode, INVALID_HANDLE).map(|()| physical)
    }
}

pub(crate) fn check_peers(ours: i32, theirs: i32) -> Result {
    require(ours == theirs || ![ours, theirs].contains(&ISOLATED), PEER_ACCESS_UNSUPPORTED)
}

/// Opens a file anew, so that it has a position of its own.
fn reopen(physical: &Physical) -> Result<File> {
    let path = format!("/proc/self/fd/{}", physical.file.as_raw_fd());
    File::options().read(true).write(true).open(path).map_err(|_| OUT_OF_MEMORY)
}

export! {
    fn cuIpcGetMemHandle(driver, handle: *mut Handle, address: u64) {
        driver.current()?;
        let range = driver.ranges.get(&address).filter(|range| range.kind == Kind::Plain);
        handle.write_unaligned(Handle::of(&range.ok_or(INVALID_VALUE)?.physical));
    }

    fn cuIpcOpenMemHandle_v2(driver, address: *mut u64, handle: Handle, flags: u32) {
        require(flags == 1, INVALID_VALUE)?;
        require(handle.process != std::process::id().into(), INVALID_CONTEXT)?;
        let (context, physical) = (driver.current()?, handle.open()?);
        check_peers(driver.context(context)?.device, physical.device)?;
        for (start, range) in driver.ranges.iter_mut().filter(|(_, range)| range.context == context) {
            if let Kind::Opened(count) = &mut range.kind
                && Handle::of(&range.physical).inode == handle.inode
            {
                (*address, *count) = (*start, *count + 1);
                return Ok(());
            }
        }
        *address = driver.add_range(physical, Kind::Opened(1))?;
    }

    fn cuIpcCloseMemHandle(driver, address: u64) {
        let context = driver.current()?;
        let range = driver.ranges.get_mut(&address).filter(|range| range.context == context);
        match &mut range.ok_or(INVALID_VALUE)?.kind {
            Kind::Opened(1) => drop(driver.ranges.remove(&address)),
            Kind::Opened(count) => *count -= 1,
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuMemExportToShareableHandle(driver, shared: *mut c_void, handle: u64, kind: i32, _flags: u64) {
        let physical = driver.handles.get(&handle).filter(|it| it.handle_types & kind != 0);
        match (physical.ok_or(INVALID_VALUE)?, kind) {
            (physical, HANDLE_TYPE_FD) => *shared.cast() = reopen(physical)?.into_raw_fd(),
            (physical, HANDLE_TYPE_FABRIC) => shared.cast::<Handle>().write_unaligned(Handle::of(physical)),
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuMemImportFromShareableHandle(driver, handle: *mut u64, shared: *const c_void, kind: i32) {
        let physical = match kind {
            HANDLE_TYPE_FD => Physical::open(&format!("/proc/self/fd/{}", shared.addr()))?,
            HANDLE_TYPE_FABRIC => shared.cast::<Handle>().read_unaligned().open()?,
            _ => return Err(INVALID_VALUE),
        };
        *handle = driver.add_handle(Arc::new(physical));
    }

    // The file's position marks the start of the range, which must lie in one chunk.
    fn cuMemGetHandleForAddressRange(driver, file: *mut i32, start: u64, size: usize, kind: i32, _flags: u64) {
        require(driver.current_context()?.device != ISOLATED, NOT_SUPPORTED)?;
        let ((range, offset), page) = (driver.range(start)?, libc::sysconf(libc::_SC_PAGESIZE) as usize);
        let is_inside = offset + size <= range.physical.size.next_multiple_of(page);
        let is_aligned = (start as usize | size).is_multiple_of(page);
        require(kind == 1 && is_inside && is_aligned && range.kind != Kind::Managed, INVALID_VALUE)?;
        let mut dmabuf = reopen(&range.physical)?;
        dmabuf.seek(SeekFrom::Start(offset as u64)).unwrap();
        *file = dmabuf.into_raw_fd();
    }
}
