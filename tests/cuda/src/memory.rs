//! Allocations. Each is a file, mapped once for the simulated GPU and, unless it is managed, not at
//! all at the address that the program sees.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;

use crate::*;

pub(crate) const GRANULARITY: usize = 2 << 20;
const DEVICE_MEMORY: usize = 16 << 30;

pub(crate) struct Physical {
    pub file: File,
    pub size: usize,
    /// Where the simulated GPU reaches the bytes.
    bytes: usize,
    pub device: i32,
    pub handle_types: i32,
    pub is_imported: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Managed,
    Pooled,
    /// A handle of another process, with the number of times that it has been opened.
    Opened(u32),
    /// A chunk from `cuMemMap`, with a bit for each device that has access.
    Mapped(u32),
}

pub(crate) struct Range {
    start: u64,
    pub physical: Arc<Physical>,
    pub kind: Kind,
    /// This is zero for memory that belongs to no context.
    pub context: usize,
    pub id: u64,
}

unsafe fn map(size: usize, file: Option<&File>) -> Result<usize> {
    let (access, flags) = match file {
        Some(_) => (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED),
        None => (libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE),
    };
    let start =
        libc::mmap(ptr::null_mut(), size, access, flags, file.map_or(-1, File::as_raw_fd), 0);
    require(start != libc::MAP_FAILED, OUT_OF_MEMORY).map(|()| start.expose_provenance())
}

fn unmap(start: usize, size: usize) {
    // SAFETY: The caller owns the mapping.
    unsafe { libc::munmap(ptr::with_exposed_provenance_mut(start), size) };
}

impl Physical {
    /// New memory is not zeroed.
    unsafe fn new(size: usize, device: i32, handle_types: i32) -> Result<Self> {
        require(size > 0, INVALID_VALUE).and(require(size <= DEVICE_MEMORY, OUT_OF_MEMORY))?;
        let file = libc::memfd_create(format!("gpu{device}\0").as_ptr().cast(), libc::MFD_CLOEXEC);
        let file = require(file >= 0, OUT_OF_MEMORY).map(|()| File::from_raw_fd(file))?;
        file.set_len(size as u64).map_err(|_| OUT_OF_MEMORY)?;
        let bytes = map(size, Some(&file))?;
        ptr::with_exposed_provenance_mut::<u8>(bytes).write_bytes(0xa5, size.min(4096));
        Ok(Self { file, size, bytes, device, handle_types, is_imported: false })
    }

    /// Opens the memory that `path` names under `/proc`. The file's name has its device.
    pub(crate) unsafe fn open(path: &str) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_HANDLE)?;
        let name = std::fs::read_link(path).map_err(|_| INVALID_HANDLE)?;
        let device = name.to_str().and_then(|it| it.strip_prefix("/memfd:gpu")?[..1].parse().ok());
        let (device, size) =
            (device.ok_or(INVALID_HANDLE)?, file.metadata().unwrap().len() as usize);
        Ok(Self {
            bytes: map(size, Some(&file))?,
            file,
            size,
            device,
            handle_types: 0,
            is_imported: true,
        })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        unmap(self.bytes, self.size);
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        if !matches!(self.kind, Kind::Mapped(_)) {
            unmap(self.start as usize, self.physical.size);
        }
    }
}

impl Driver {
    /// The range that has `address`, with the offset in it.
    pub(crate) fn range(&self, address: u64) -> Result<(&Range, usize)> {
        let (start, range) = self.ranges.range(..=address).next_back().ok_or(NOT_FOUND)?;
        let offset = (address - start) as usize;
        require(offset < range.physical.size, NOT_FOUND).map(|()| (range, offset))
    }

    pub(crate) fn is_reserved(&self, address: u64, size: usize) -> bool {
        let around = self.reservations.range(..=address).next_back();
        around.is_some_and(|(start, length)| address + size as u64 <= start + *length as u64)
    }

    /// Where `context` reaches up to `size` bytes at `address`, and how many lie together.
    pub(crate) fn resolve(
        &self,
        context: usize,
        address: u64,
        size: usize,
    ) -> Result<(*mut u8, usize)> {
        let Ok((range, offset)) = self.range(address) else {
            require(!self.is_reserved(address, 1), INVALID_VALUE)?;
            return Ok((ptr::with_exposed_provenance_mut(address as usize), size));
        };
        let room = range.physical.size - offset;
        let is_allowed = match range.kind {
            Kind::Mapped(devices) => devices & 1 << self.contexts[context - 1].device != 0,
            Kind::Opened(_) => size <= room && range.context == context,
            _ => size <= room,
        };
        require(is_allowed, INVALID_VALUE)?;
        Ok((ptr::with_exposed_provenance_mut(range.physical.bytes + offset), room.min(size)))
    }

    pub(crate) unsafe fn add_range(&mut self, physical: Physical, kind: Kind) -> Result<u64> {
        let context = if kind == Kind::Pooled { 0 } else { self.current()? };
        let start = map(physical.size, (kind == Kind::Managed).then_some(&physical.file))? as u64;
        let range = Range { start, physical: Arc::new(physical), kind, context, id: self.new_id() };
        self.ranges.insert(start, range);
        Ok(start)
    }

    unsafe fn allocate(&mut self, size: usize, kind: Kind) -> Result<u64> {
        let physical = Physical::new(size, self.current_context()?.device, 0)?;
        self.add_range(physical, kind)
    }

    pub(crate) fn add_handle(&mut self, physical: Arc<Physical>) -> u64 {
        let handle = self.new_id();
        self.handles.insert(handle, physical);
        handle
    }
}

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    _kind: i32,
    handle_types: i32,
    location: [i32; 2],
}

export! {
    fn cuMemAlloc_v2(driver, address: *mut u64, size: usize) {
        *address = driver.allocate(size, Kind::Plain)?;
    }

    fn cuMemAllocManaged(driver, address: *mut u64, size: usize, flags: u32) {
        require(flags == 1, INVALID_VALUE)?;
        *address = driver.allocate(size, Kind::Managed)?;
    }

    fn cuMemAllocAsync(driver, address: *mut u64, size: usize, _stream: usize) {
        *address = driver.allocate(size, Kind::Pooled)?;
    }

    fn cuMemFree_v2(driver, address: u64) {
        driver.current()?;
        let kind = driver.ranges.remove(&address).ok_or(INVALID_VALUE)?.kind;
        assert!(matches!(kind, Kind::Plain | Kind::Managed | Kind::Pooled), "freeing a mapping");
    }

    fn cuMemHostRegister_v2(driver, start: *mut u8, size: usize, flags: u32) {
        driver.current().and(require(!start.is_null() && size > 0 && flags < 16, INVALID_VALUE))?;
    }

    fn cuMemGetAddressRange_v2(driver, start: *mut u64, size: *mut usize, address: u64) {
        driver.current()?;
        let (range, _) = driver.range(address)?;
        (*start, *size) = (range.start, range.physical.size);
    }

    fn cuPointerGetAttributes(driver, count: u32, names: *const i32, places: *const *mut u8, address: u64) {
        let range = driver.range(address).ok().map(|(range, _)| range);
        for index in 0..count as usize {
            let (size, value): (usize, fn(&Range) -> u64) = match *names.add(index) {
                1 => (8, |it| it.context as u64),
                2 => (4, |_| 2),
                7 => (8, |it| it.id),
                8 => (4, |it| (it.kind == Kind::Managed).into()),
                9 => (4, |it| it.physical.device as u64),
                14 => (8, |it| it.physical.handle_types as u64),
                17 => (8, |it| (it.kind == Kind::Pooled).into()),
                _ => return Err(INVALID_VALUE),
            };
            (*places.add(index)).copy_from(range.map_or(0, value).to_le_bytes().as_ptr(), size);
        }
    }

    fn cuMemCreate(driver, handle: *mut u64, size: usize, properties: &Properties, _flags: u64) {
        require(size.is_multiple_of(GRANULARITY), INVALID_VALUE)?;
        let physical = Physical::new(size, properties.location[1], properties.handle_types)?;
        *handle = driver.add_handle(Arc::new(physical));
    }

    fn cuMemRetainAllocationHandle(driver, handle: *mut u64, address: u64) {
        let range = driver.range(address).ok().filter(|(it, _)| matches!(it.kind, Kind::Mapped(_)));
        *handle = driver.add_handle(Arc::clone(&range.ok_or(INVALID_VALUE)?.0.physical));
    }

    fn cuMemRelease(driver, handle: u64) {
        driver.handles.remove(&handle).ok_or(INVALID_VALUE)?;
    }

    fn cuMemAddressReserve(driver, start: *mut u64, size: usize, _align: usize, _hint: u64, _flags: u64) {
        require(size > 0 && size.is_multiple_of(GRANULARITY), INVALID_VALUE)?;
        *start = map(size, None)? as u64;
        driver.reservations.insert(*start, size);
    }

    fn cuMemAddressFree(driver, start: u64, size: usize) {
        let is_unmapped = driver.ranges.range(start..start + size as u64).next().is_none();
        require(is_unmapped && driver.reservations.get(&start) == Some(&size), INVALID_VALUE)?;
        driver.reservations.remove(&start);
        unmap(start as usize, size);
    }

    fn cuMemMap(driver, start: u64, size: usize, offset: usize, handle: u64, _flags: u64) {
        let physical = Arc::clone(driver.handles.get(&handle).ok_or(INVALID_VALUE)?);
        let is_free = driver.is_reserved(start, size) && driver.range(start).is_err();
        require(is_free && offset == 0 && size == physical.size, INVALID_VALUE)?;
        let range = Range { start, physical, kind: Kind::Mapped(0), context: 0, id: driver.new_id() };
        driver.ranges.insert(start, range);
    }

    fn cuMemUnmap(driver, start: u64, size: usize) {
        require(driver.ranges.get(&start).is_some_and(|it| it.physical.size == size), INVALID_VALUE)?;
        driver.ranges.remove(&start);
    }

    fn cuMemSetAccess(driver, start: u64, size: usize, access: &[i32; 3], count: usize) {
        let (&[1, device, 3], 1) = (access, count) else { return Err(INVALID_VALUE) };
        let mut covered = 0;
        for (_, range) in driver.ranges.range_mut(start..start + size as u64) {
            let Kind::Mapped(devices) = &mut range.kind else { return Err(INVALID_VALUE) };
            sharing::check_peers(device, range.physical.device)?;
            (*devices, covered) = (*devices | 1 << device, covered + range.physical.size);
        }
        require(covered == size, INVALID_VALUE)?;
    }
}
