//! A plugin that carries nothing, and reports through the log how its host serves it.

use std::convert::Infallible;
use std::io::{PipeReader, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use uct::transport::{Background, Connector, Interface, MemoryDomain, Transport, spawn};
use uct::ucs::config::{Description, Setting, Source};
use uct::ucs::event::{Interest, Task, Wait};
use uct::ucs::{self, OsContext, log_debug, log_info};
use uct::{Device, EndpointId, Events, Parcel, Result};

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

    fn open(_device: &str, _settings: &dyn Source) -> Result<ProbeDomain> {
        let (readable, mut writer) = std::io::pipe().or_cannot("make a pipe")?;
        writer.write_all(b"x").or_cannot("fill the pipe")?;
        Ok(ProbeDomain { _task: spawn(Reporter { runs: 0, readable })? })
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

/// Keeps a task on the service thread, and opens no interface.
pub struct ProbeDomain {
    _task: Background,
}

impl MemoryDomain for ProbeDomain {
    type Interface = Never;

    fn open_interface(&self, _wakeup: bool, _settings: &dyn Source) -> Result<Never> {
        Err(ucs::error!(Unsupported, "the probe has no interface"))
    }
}

/// The interface and the connector that are never made.
pub enum Never {}

impl Interface for Never {
    type Connector = Self;
    type RemoteKey = Infallible;

    fn connector(&self) -> Self {
        match *self {}
    }

    fn attach(&mut self, _: EndpointId, endpoint: Self) -> Result<()> {
        match endpoint {}
    }

    fn hang_up(&mut self, _: EndpointId) {}

    fn close(&mut self, _: EndpointId) {}

    fn progress(&mut self, _: &mut Events) {}

    fn arm(&mut self) -> Result<bool> {
        match *self {}
    }
}

impl Connector for Never {
    type Offer = Self;
    type Endpoint = Self;

    fn offer(&self, _: &[u8]) -> Result<(Self, Parcel)> {
        match *self {}
    }

    fn accept(&self, _: &[u8], _: Parcel) -> Result<(Self, Parcel)> {
        match *self {}
    }

    fn complete(&self, _: Self, _: Parcel) -> Result<Self> {
        match *self {}
    }
}
