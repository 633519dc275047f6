//! A plugin that carries nothing, and reports through the log how its host serves it. It
//! also breaks, in safe Rust, the contracts that the host must not rely on.

use std::convert::Infallible;
use std::io::{PipeReader, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use uct::transport::{
    Background, Connector, Interface, MemoryDomain, Registration, Transport, hung_up, spawn,
};
use uct::ucs::config::{Description, Setting, Source};
use uct::ucs::event::{Interest, Task, Wait};
use uct::ucs::{self, OsContext, log_debug, log_info};
use uct::{Access, Buffer, Device, EndpointId, Events, Parcel, Result};

uct::export_plugin!(uct_plugin_probe, Probe);
// A copy of this file that is named after this symbol disagrees with its table.
uct::export_plugin!(uct_plugin_misnamed, Probe);

const GREETING: Setting<String> = Setting::new("PROBE_GREETING", "hello", "What to log.");

struct Probe;

impl Transport for Probe {
    const NAME: &'static str = "probe";
    const SETTINGS: &'static [Description] = &[GREETING.description()];

    type Domain = ProbeDomain;

    fn devices(settings: &dyn Source) -> Result<Vec<Device>> {
        let greeting = GREETING.read(settings)?;
        log_debug!("{greeting}, in detail");
        log_info!("{greeting}");
        panic!("{greeting} is all that I can say");
    }

    fn open(device: &str, _settings: &dyn Source) -> Result<ProbeDomain> {
        let (readable, mut writer) = std::io::pipe().or_cannot("make a pipe")?;
        writer.write_all(b"x").or_cannot("fill the pipe")?;
        let task = (device == "task").then(|| spawn(Reporter { runs: 0, readable }));
        Ok(ProbeDomain { _task: task.transpose()? })
    }
}

/// Runs three times: when spawned, after a deadline, and for a descriptor.
struct Reporter {
    runs: u32,
    readable: PipeReader,
}

impl Task for Reporter {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        self.runs += 1;
        log_info!("task run {}", self.runs);
        let deadline = (self.runs == 1).then(|| now + Duration::from_millis(1));
        let descriptor = (self.runs == 2).then(|| (self.readable.as_raw_fd(), Interest::READ));
        Some(Wait { descriptor, deadline })
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        log_info!("task dropped");
    }
}

/// Keeps a task on the service thread, and allocates badly.
pub struct ProbeDomain {
    _task: Option<Background>,
}

impl MemoryDomain for ProbeDomain {
    type Interface = Faulty;

    fn open_interface(&self, _wakeup: bool, _settings: &dyn Source) -> Result<Faulty> {
        Ok(Faulty)
    }

    /// Gives one page, whatever the length and address, or with no access an unmapped page.
    fn allocate(
        &self,
        _: usize,
        access: Access,
        _: Option<NonNull<u8>>,
    ) -> Result<Box<dyn Registration>> {
        Ok(Box::new(Page(ucs::Pages::new(4096, None)?, access)))
    }
}

struct Page(ucs::Pages, Access);

impl Registration for Page {
    fn memory(&self) -> Buffer {
        Buffer::new(if self.1.is_empty() { (1 << 16) as _ } else { self.0.start() }, 4096)
    }

    fn pack_key(&self) -> Result<Parcel> {
        Ok(Parcel::default())
    }
}

/// An interface and connector that make no endpoint, and miscount bodies.
pub struct Faulty;

impl Interface for Faulty {
    type Connector = Self;
    type RemoteKey = Infallible;

    fn connector(&self) -> Self {
        Self
    }

    fn attach(&mut self, _: EndpointId, endpoint: Infallible) -> Result<()> {
        match endpoint {}
    }

    fn hang_up(&mut self, _: EndpointId) {}

    fn close(&mut self, _: EndpointId) {}

    /// Writes nothing, and counts all of `into` and as many more bytes as the id says.
    fn read_body(&mut self, id: EndpointId, into: &mut [MaybeUninit<u8>]) -> Result<usize> {
        Ok(into.len() + id.0 as usize)
    }

    fn progress(&mut self, _: &mut Events) {}

    fn arm(&mut self) -> Result<bool> {
        Ok(true)
    }
}

impl Connector for Faulty {
    type Offer = Infallible;
    type Endpoint = Infallible;

    fn offer(&self, _: &[u8]) -> Result<(Infallible, Parcel)> {
        Err(hung_up())
    }

    fn accept(&self, _: &[u8], _: Parcel) -> Result<(Infallible, Parcel)> {
        Err(hung_up())
    }

    fn complete(&self, offer: Infallible, _: Parcel) -> Result<Infallible> {
        Ok(offer)
    }
}
