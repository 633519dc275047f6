//! A stand-in for a transport, for the unit tests of protocols. It carries nothing anywhere: it only
//! records what is sent, in the thread that sends it.

use std::cell::RefCell;

use ucs::config::{Config, Source};
use uct::transport::{self, Target};
use uct::{
    Access, Buffer, Capabilities, Device, EndpointId, Envelope, Events, Features, Outcome, Parcel,
    Reach, Result,
};

use crate::Context;
use crate::discovery::Inventory;
use crate::report::Resource;

/// The most bytes in one frame.
pub(crate) const FRAME: usize = 256;

thread_local! {
    pub(crate) static WIRE: RefCell<Wire> = RefCell::default();
}

/// What the recorder has been given, and how it answers.
#[derive(Default)]
pub(crate) struct Wire {
    /// The id, the word and the payload of each frame.
    pub frames: Vec<(u8, u64, Vec<u8>)>,
    pub is_full: bool,
    pub is_broken: bool,
    /// The error with which gets fail. Otherwise they read this process's memory.
    pub get_error: Option<ucs::Error>,
    /// The number of upcoming calls of `accept` that fail.
    pub refusals: usize,
}

/// A context with `devices` recorders, and no settings but these.
pub(crate) fn context(devices: usize, settings: &[(&str, &str)]) -> Context {
    let mut config = Config::default();
    config.set("LOG_LEVEL", "error");
    settings.iter().for_each(|(name, value)| _ = config.set(name, value));
    let discover = |config: &Config, _: &_| {
        // SAFETY: The entry comes from `export_plugin!`.
        let plugin = unsafe { uct::Plugin::linked(uct_plugin_recorder) }?;
        let mut inventory = Inventory::default();
        for device in (0..devices).map(|index| index.to_string()) {
            inventory.domains.push(plugin.open(&device, config)?);
            let (transport, origin) = (plugin.name().to_owned(), plugin.origin().clone());
            inventory.resources.push(Resource {
                transport,
                device,
                origin,
                capabilities: capabilities(),
            });
        }
        Ok(inventory)
    };
    Context::builder().config(config).build_with(discover).unwrap()
}

fn capabilities() -> Capabilities {
    Capabilities {
        features: Features::MESSAGES | Features::GET | Features::REGISTER,
        reach: Reach::Host,
        max_short: 16,
        max_packed: FRAME,
        max_transfer: 1000,
        bandwidth: 1e9,
        overhead: 1e-8,
        ..Capabilities::default()
    }
}

#[allow(unreachable_pub)]
mod entry {
    uct::export_plugin!(uct_plugin_recorder, super::Recorder);
}
use self::entry::uct_plugin_recorder;

/// One type plays every part of the transport, since none has any state.
struct Recorder;

impl transport::Transport for Recorder {
    const NAME: &'static str = "recorder";
    type Domain = Self;

    fn devices(_: &dyn Source) -> Result<Vec<Device>> {
        Ok(Vec::new())
    }

    fn open(_: &str, _: &dyn Source) -> Result<Self> {
        Ok(Self)
    }
}

impl transport::MemoryDomain for Recorder {
    type Interface = Self;

    fn open_interface(&self, _: bool, _: &dyn Source) -> Result<Self> {
        Ok(Self)
    }

    unsafe fn register(&self, _: Buffer, _: Access) -> Result<Box<dyn transport::Registration>> {
        Ok(Box::new(Self))
    }

    fn unpack_key(&self, _: Parcel) -> Result<Self> {
        Ok(Self)
    }
}

impl transport::Registration for Recorder {
    fn memory(&self) -> Buffer {
        Buffer::new(std::ptr::null(), 0)
    }

    fn pack_key(&self) -> Result<Parcel> {
        Ok(Parcel::from_words(&[1]))
    }
}

impl transport::RemoteKey for Recorder {}

impl transport::Connector for Recorder {
    type Offer = ();
    type Endpoint = ();

    fn offer(&self, _: &[u8]) -> Result<((), Parcel)> {
        Ok(Default::default())
    }

    fn accept(&self, _: &[u8], _: Parcel) -> Result<((), Parcel)> {
        WIRE.with_borrow_mut(|wire| match wire.refusals.checked_sub(1) {
            Some(left) => {
                wire.refusals = left;
                Err(ucs::error!(Unreachable, "the recorder refuses"))
            }
            None => Ok(Default::default()),
        })
    }

    fn complete(&self, (): (), _: Parcel) -> Result<()> {
        Ok(())
    }
}

impl transport::Interface for Recorder {
    type Connector = Self;
    type RemoteKey = Self;

    fn connector(&self) -> Self {
        Self
    }

    fn attach(&mut self, _: EndpointId, (): ()) -> Result<()> {
        Ok(())
    }

    fn hang_up(&mut self, _: EndpointId) {}

    fn close(&mut self, _: EndpointId) {}

    fn send_packed(
        &mut self,
        _: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        WIRE.with_borrow_mut(|wire| match wire {
            Wire { is_broken: true, .. } => Err(transport::hung_up()),
            Wire { is_full: true, .. } => Ok(Outcome::NoRoom),
            _ => {
                let mut payload = vec![0; length];
                pack(&mut payload);
                wire.frames.push((envelope.id, envelope.word, payload));
                Ok(Outcome::Done)
            }
        })
    }

    unsafe fn get(
        &mut self,
        _: EndpointId,
        into: Buffer,
        target: Target<'_, Self>,
    ) -> Result<Outcome> {
        WIRE.with_borrow(|wire| wire.get_error.clone()).map_or(Ok(()), Err)?;
        let from = std::ptr::with_exposed_provenance(target.address as usize);
        // SAFETY: The tests give the addresses of their own buffers.
        unsafe { uct::copy(from, into.pointer, into.length) };
        Ok(Outcome::Done)
    }

    fn progress(&mut self, _: &mut Events) {}

    fn arm(&mut self) -> Result<bool> {
        Ok(true)
    }
}
