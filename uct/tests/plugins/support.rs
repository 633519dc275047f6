//! Folders of plugin files, and a record of the log.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, Once};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{env, fs};

use log::{Level, LevelFilter, Log, Metadata};
use tempfile::TempDir;
use ucs::config::Config;
use uct::loader::Catalog;
use uct::{Plugin, Result};

/// A folder with room for one plugin.
pub(crate) struct Folder {
    _guard: TempDir,
    pub path: PathBuf,
    /// Where that plugin goes.
    pub file: PathBuf,
}

impl Folder {
    pub(crate) fn new(plugin: &str) -> Self {
        // The usual temporary folder may be mounted `noexec`.
        let guard = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = guard.path().canonicalize().unwrap();
        Self { _guard: guard, file: path.join(format!("libuct_{plugin}.so")), path }
    }

    pub(crate) fn with(plugin: &str, contents: &[u8]) -> Self {
        let folder = Self::new(plugin);
        fs::write(&folder.file, contents).unwrap();
        folder
    }

    pub(crate) fn compiled(plugin: &str, source: &str) -> Self {
        let folder = Self::new(plugin);
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .args(["-", "--edition=2024", "--crate-type=cdylib", "-Cstrip=debuginfo", "-o"])
            .arg(&folder.file)
            .stdin(Stdio::piped())
            .spawn()
            .expect("running rustc");
        rustc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        eventually("rustc", || rustc.try_wait().unwrap().is_some());
        assert!(rustc.wait().unwrap().success());
        folder
    }
}

/// The file of the crate in `tests/probe`, which Cargo leaves beside the tests.
pub(crate) fn probe() -> Vec<u8> {
    fs::read(env::current_exe().unwrap().with_file_name("libprobe_plugin.so")).unwrap()
}

pub(crate) fn scan(folders: &[&Path], linked: &[Plugin]) -> Result<Catalog> {
    static START_LOG: Once = Once::new();
    START_LOG.call_once(|| {
        log::set_logger(&Recorder).unwrap();
        log::set_max_level(LevelFilter::Info);
    });
    let path = env::join_paths(folders).unwrap();
    Catalog::scan(Config::default().set("UCX_PLUGIN_PATH", path.display()), linked)
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub level: Level,
    pub target: String,
    pub text: String,
    pub thread: ThreadId,
}

/// What has been logged with `subject` in its text. All the tests of a process share the log.
pub(crate) fn logged(subject: &str) -> Vec<Record> {
    let records = RECORDS.lock().unwrap();
    records.iter().filter(|record| record.text.contains(subject)).cloned().collect()
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

static RECORDS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

struct Recorder;

impl Log for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        RECORDS.lock().unwrap().push(Record {
            level: record.level(),
            target: record.target().to_owned(),
            text: record.args().to_string(),
            thread: thread::current().id(),
        });
    }

    fn flush(&self) {}
}
