//! The host's side of the ABI: safe owners of a plugin's objects.
//!
//! Each method calls its namesake in the traits of [`transport`](crate::transport).

mod connector;
mod domain;
mod interface;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use parking_lot::Mutex;
use ucs::config::{Description, Source};

pub use self::connector::{Connector, Endpoint, Offer};
pub use self::domain::{Domain, Registration, RemoteKey};
pub use self::interface::Interface;
use crate::abi::{
    self, Bytes, Callback, Header, Object, RawDescription, RawDevice, RawParcel, RawSource, Table,
};
use crate::{Device, Error, Outcome, Parcel, Result, Status};

/// A transport, loaded from a file or linked in.
#[derive(Clone, Debug)]
pub struct Plugin {
    table: &'static Table,
    name: &'static str,
    origin: Origin,
    settings: Vec<Description>,
}

/// Where a plugin's code came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A shared library.
    File(PathBuf),
    /// The program itself.
    Linked,
}

impl Plugin {
    /// A transport that is linked into the program.
    ///
    /// # Safety
    /// `entry` must come from [`export_plugin!`](crate::export_plugin), for a transport that keeps
    /// the contracts of its [traits](crate::transport): the host relies on its allocations.
    pub unsafe fn linked(entry: abi::Entry) -> Result<Self> {
        // SAFETY: The caller passes an entry point that `export_plugin!` made.
        unsafe { Self::new(entry, Origin::Linked) }
    }

    /// # Safety
    /// `entry` must give null or the address of a header, in code that is never unloaded. If the
    /// header is ours, a table must follow.
    pub(crate) unsafe fn new(entry: abi::Entry, origin: Origin) -> Result<Self> {
        let table = entry();
        // SAFETY: The entry point returns null or the address of a header.
        let header = unsafe { table.cast::<Header>().as_ref() };
        let Some(&Header { magic: abi::MAGIC, version, size }) = header else {
            return Err(ucs::error!(InvalidParam, "its entry point gives no ucx-rs plugin table"));
        };
        if version != abi::VERSION || (size as usize) < abi::MIN_TABLE_SIZE {
            return Err(ucs::error!(
                Unsupported,
                "it has plugin ABI version {version} ({size} bytes), and this library needs \
                 version {} ({} bytes); rebuild it against this release",
                abi::VERSION,
                abi::MIN_TABLE_SIZE
            ));
        }

        let mut settings = Vec::new();
        // SAFETY: The header was checked, and the plugin's names and descriptions are static.
        unsafe {
            let table = extend(table, size as usize);
            (table.initialize)(&abi::host::OWN);
            (table.settings)(Callback::new(&mut |raw: &RawDescription| {
                let other_names = raw.other_names.get().iter().map(|name| name.get_text());
                settings.push(Description {
                    name: raw.name.get_text(),
                    default: raw.default.get_text(),
                    doc: raw.doc.get_text(),
                    syntax: raw.syntax.get_text(),
                    other_names: intern(other_names.collect()),
                    trusted: raw.trusted,
                });
            }));
            Ok(Self { table, name: table.name.get_text(), origin, settings })
        }
    }

    /// Returns the transport's name in `UCX_TLS`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Returns where the plugin was loaded from.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Returns the settings that the transport reads.
    pub fn settings(&self) -> &[Description] {
        &self.settings
    }

    /// Lists the transport's devices on this host.
    pub fn devices(&self, settings: &dyn Source) -> Result<Vec<Device>> {
        let mut devices = Vec::new();
        let mut add = |raw: &RawDevice| {
            // SAFETY: The plugin lends both strings for this call.
            let (name, reason) = unsafe { (raw.name.get_text(), raw.reason.get_text()) };
            let capabilities = match raw.status {
                0 => Ok(raw.capabilities),
                code => Err(Error::new(Status::from_code(code), reason)),
            };
            devices.push(Device { name: name.to_owned(), capabilities });
        };
        // SAFETY: The arguments outlive the call.
        self.table.check(RawSource::lend(settings, |settings| unsafe {
            (self.table.devices)(settings, Callback::new(&mut add))
        }))?;
        Ok(devices)
    }

    /// Opens one of the transport's devices.
    pub fn open(&self, device: &str, settings: &dyn Source) -> Result<Domain> {
        let mut object = Object::default();
        // SAFETY: The arguments outlive the call.
        self.table.check(RawSource::lend(settings, |settings| unsafe {
            (self.table.open)(Bytes::text(device), settings, &mut object)
        }))?;
        Ok(Domain { table: self.table, object })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Linked => f.write_str("(linked in)"),
        }
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: The name is static.
        f.write_str(unsafe { self.name.get_text() })
    }
}

impl Table {
    #[inline(always)]
    fn outcome(&self, code: i32) -> Result<Outcome> {
        match code {
            0 => Ok(Outcome::Done),
            1 => Ok(Outcome::Later),
            2 => Ok(Outcome::NoRoom),
            _ => Err(self.error(code)),
        }
    }

    #[inline(always)]
    fn check(&self, code: i32) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(code)) }
    }

    fn parcel(&self, call: impl FnOnce(Callback<RawParcel>) -> i32) -> Result<Parcel> {
        let mut parcel = Parcel::default();
        // SAFETY: The plugin passes each parcel once.
        self.check(call(Callback::new(&mut |raw: &RawParcel| parcel = unsafe { raw.take() })))?;
        Ok(parcel)
    }

    #[cold]
    fn error(&self, code: i32) -> Error {
        let status = Status::from_code(code);
        let mut text = status.to_string();
        // SAFETY: The plugin lends the text for the callback.
        unsafe {
            (self.last_error)(Callback::new(&mut |raw: &Bytes| text = raw.get_text().into()))
        };
        Error::new(status, text)
    }

    /// Refuses an object that another plugin made: this one would take it for a type of its own.
    fn owns(&self, maker: &Self) -> Result<()> {
        if std::ptr::eq(self, maker) {
            return Ok(());
        }
        Err(ucs::error!(InvalidParam, "{self:?} was given an object of {maker:?}"))
    }
}

/// Gives a table of `size` bytes the functions that were added since, as `None`. Tables are compared
/// by address, so each has one extended copy.
///
/// # Safety
/// `table` must be static, and have `size` bytes, which are at least [`abi::MIN_TABLE_SIZE`].
unsafe fn extend(table: *const Table, size: usize) -> &'static Table {
    static TABLES: Mutex<BTreeMap<usize, &Table>> = Mutex::new(BTreeMap::new());
    let mut tables = TABLES.lock();
    tables.entry(table.addr()).or_insert_with(|| {
        let mut copy = Box::<Table>::new_zeroed();
        // SAFETY: The table has `size` bytes, and zeros are `None` in every field beyond those.
        Box::leak(unsafe {
            copy.as_mut_ptr().cast::<u8>().copy_from(table.cast(), size.min(size_of::<Table>()));
            copy.assume_init()
        })
    })
}

/// Keeps one copy of each list for the life of the process, however often a plugin is loaded.
fn intern(names: Vec<&'static str>) -> &'static [&'static str] {
    static LISTS: Mutex<BTreeSet<&[&str]>> = Mutex::new(BTreeSet::new());
    let mut lists = LISTS.lock();
    let list = lists.get(names.as_slice()).copied().unwrap_or_else(|| names.leak());
    lists.insert(list);
    list
}
