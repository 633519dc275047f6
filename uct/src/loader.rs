//! Finds plugins and loads them.
//!
//! A plugin named `NAME` is the file `libuct_NAME.so`. The first good one wins, from the folders in
//! `UCX_PLUGIN_PATH` and then from those around the program or library. A transport that is linked
//! in is used if no file has its name. A file around the program is passed over if another user
//! could have put it there. Nothing is ever unloaded.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;
use ucs::config::{Setting, Source, Value};
use ucs::{OsContext, log_warn};

use crate::{Origin, Plugin, Result, abi};

/// Where to look for plugins first.
pub const PLUGIN_PATH: Setting<Folders> = Setting::new(
    "PLUGIN_PATH",
    "",
    "Folders to search for transport plugins (libuct_NAME.so), before the installed ones.",
)
.trusted();

/// Cargo always leaves fresh plugins in `deps`; the copies above it can be from an earlier build.
const NEARBY_FOLDERS: [&str; 5] = ["deps", "../deps", "", "ucx-rs", "../lib/ucx-rs"];

/// A list of absolute paths.
#[derive(Clone, Debug)]
pub struct Folders(Vec<PathBuf>);

impl Value for Folders {
    const SYNTAX: &'static str = "absolute paths, separated by colons";

    fn parse(text: &str) -> Result<Self, String> {
        let paths = text.split(':').filter(|path| !path.is_empty()).map(|path| {
            match Path::new(path).is_absolute() {
                true => Ok(PathBuf::from(path)),
                false => Err(format!("'{path}' is relative to the working directory")),
            }
        });
        paths.collect::<Result<_, _>>().map(Self)
    }
}

/// The plugins that are available, none of them opened yet.
#[derive(Debug)]
pub struct Catalog(BTreeMap<String, Vec<Candidate>>);

#[derive(Clone, Debug)]
enum Candidate {
    /// A file in a folder that the user has named.
    Named(PathBuf),
    Nearby(PathBuf),
    Linked(Plugin),
}

impl Catalog {
    /// Lists the plugin files, with `linked` as the fallback.
    pub fn scan(settings: &dyn Source, linked: &[Plugin]) -> Result<Self> {
        let mut catalog = Self(BTreeMap::new());
        for folder in PLUGIN_PATH.read(settings)?.0 {
            if let Err(error) = catalog.add_folder(&folder, Candidate::Named) {
                log_warn!("UCX_PLUGIN_PATH: cannot read {}: {error}", folder.display());
            }
        }
        if let Some(home) = ucs::library_folder() {
            for folder in NEARBY_FOLDERS {
                // Most of these do not exist.
                let _ = catalog.add_folder(&home.join(folder), Candidate::Nearby);
            }
        }
        for plugin in linked {
            let candidates = catalog.0.entry(plugin.name().to_owned()).or_default();
            candidates.push(Candidate::Linked(plugin.clone()));
        }
        Ok(catalog)
    }

    /// The transports' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Opens the transport called `name`. A bad file is passed over with a warning.
    pub fn load(&self, name: &str) -> Result<Plugin> {
        let mut last = Err(ucs::error!(NoDevice, "there is no plugin called '{name}'"));
        for candidate in self.0.get(name).into_iter().flatten() {
            last = match candidate {
                Candidate::Named(path) => load_once((path, true), name),
                Candidate::Nearby(path) => load_once((path, false), name),
                Candidate::Linked(plugin) => Ok(plugin.clone()),
            };
            if last.is_ok() {
                break;
            }
        }
        last
    }

    fn add_folder(
        &mut self,
        folder: &Path,
        candidate: fn(PathBuf) -> Candidate,
    ) -> std::io::Result<()> {
        let folder = folder.canonicalize()?;
        for entry in fs::read_dir(&folder)? {
            let file = entry?.file_name();
            if let Some(name) = file.to_str().and_then(plugin_name) {
                self.0.entry(name.to_owned()).or_default().push(candidate(folder.join(&file)));
            }
        }
        Ok(())
    }
}

fn plugin_name(file: &str) -> Option<&str> {
    let name = file.strip_prefix("libuct_")?.strip_suffix(".so")?;
    (!name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
        .then_some(name)
}

/// Remembers each file's result, so that a process with several contexts hears of a bad one once.
fn load_once((path, is_named): (&Path, bool), name: &str) -> Result<Plugin> {
    static LOADED: Mutex<BTreeMap<(PathBuf, bool), Result<Plugin>>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock();
    let result = loaded.entry((path.to_owned(), is_named)).or_insert_with(|| {
        let checked = if is_named { Ok(path.to_owned()) } else { ucs::trusted_path(path) };
        checked
            .and_then(|path| load_file(&path, name))
            .map_err(|error| error.context(format_args!("skipped plugin {}", path.display())))
            .inspect_err(|error| log_warn!("{error}"))
    });
    result.clone()
}

fn load_file(path: &Path, name: &str) -> Result<Plugin> {
    let symbol = format!("uct_plugin_{name}");
    inspect(path, &symbol)?;
    let refused = |error: libloading::Error| match std::error::Error::source(&error) {
        Some(cause) => ucs::error!(Io, "{cause}"),
        None => ucs::error!(Io, "{error}"),
    };
    // SAFETY: A file with our name and entry symbol, in a folder that the user chose or installed,
    // is trusted as the program itself is. `RTLD_NODELETE` keeps its code for good.
    let plugin = unsafe {
        let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
        let library = Library::open(Some(path), flags).map_err(refused)?;
        let entry = *library.get::<abi::Entry>(symbol.as_bytes()).map_err(refused)?;
        Plugin::new(entry, Origin::File(path.to_owned()))?
    };
    if plugin.name() != name {
        return Err(ucs::error!(InvalidParam, "its transport is called '{}'", plugin.name()));
    }
    Ok(plugin)
}

/// Reads the file before the dynamic linker does, which would run a foreign library's
/// constructors, and die of SIGBUS on one that is cut short.
fn inspect(path: &Path, symbol: &str) -> Result<()> {
    let metadata = fs::metadata(path).or_cannot("read it")?;
    if !metadata.is_file() {
        return Err(ucs::error!(InvalidParam, "it is not a regular file"));
    }
    let damaged = |error| ucs::error!(InvalidParam, "it is not a whole shared library ({error})");
    let file = File::open(path).or_cannot("read it")?;
    let mut elf = elf::ElfStream::<AnyEndian, _>::open_stream(file).map_err(damaged)?;
    if elf
        .segments()
        .iter()
        .any(|part| part.p_offset.saturating_add(part.p_filesz) > metadata.len())
    {
        return Err(ucs::error!(InvalidParam, "it is cut short"));
    }
    let defined = elf.dynamic_symbol_table().map_err(damaged)?.is_some_and(|(symbols, names)| {
        let mut defined = symbols.iter().filter(|entry| !entry.is_undefined());
        defined.any(|entry| names.get(entry.st_name as usize).is_ok_and(|name| name == symbol))
    });
    if !defined {
        return Err(ucs::error!(InvalidParam, "it is not a ucx-rs plugin: it lacks {symbol}"));
    }
    Ok(())
}
