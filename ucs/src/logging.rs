//! The library's log.
//!
//! If the application has installed a logger for the `log` crate, records go there. Otherwise
//! they go to standard error or `UCX_LOG_FILE`, filtered by `UCX_LOG_LEVEL`. The `log` crate's
//! one logger slot belongs to the application and is never taken.
//!
//! ```
//! use ucs::logging::{self, Level};
//!
//! logging::configure(ucs::config::Config::default().set("LOG_LEVEL", "info"))?;
//! assert!(logging::enabled(Level::Info) && !logging::enabled(Level::Debug));
//! ucs::log_info!("listening on port {}", 13337);
//! # Ok::<(), ucs::Error>(())
//! ```

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;
use std::{env, fmt, io, process};

pub use log::Level;
use log::LevelFilter;

use crate::config::{Config, Description, Setting, choices};
use crate::fork::PerProcess;
use crate::{OsContext, Result, lock};

/// Logs a failure that no caller can be told of.
#[macro_export]
macro_rules! log_error {
    ($($message:tt)+) => { $crate::log_at!(Error, $($message)+) };
}

/// Logs something that the user should put right.
#[macro_export]
macro_rules! log_warn {
    ($($message:tt)+) => { $crate::log_at!(Warn, $($message)+) };
}

/// Logs a choice that the library made.
#[macro_export]
macro_rules! log_info {
    ($($message:tt)+) => { $crate::log_at!(Info, $($message)+) };
}

/// Logs a detail for those who work on the library.
#[macro_export]
macro_rules! log_debug {
    ($($message:tt)+) => { $crate::log_at!(Debug, $($message)+) };
}

#[doc(hidden)]
#[macro_export]
macro_rules! log_at {
    ($level:ident, $($message:tt)+) => {{
        let level = $crate::logging::Level::$level;
        if $crate::logging::enabled(level) {
            $crate::logging::write(level, ::std::module_path!(), ::std::format_args!($($message)+));
        }
    }};
}

/// The settings that [`configure`] reads.
pub const SETTINGS: &[Description] = &[LOG_LEVEL.description(), LOG_FILE.description()];

const LOG_LEVEL: Setting<Verbosity> =
    Setting::new("LOG_LEVEL", "warn", "The least severe messages that are logged.");
const LOG_FILE: Setting<String> = Setting::new(
    "LOG_FILE",
    "",
    "The file that the log is appended to; %p stands for the process id, %h for the host name,\n\
     %e for the program, %u for $USER and %i for the user id.\n\
     If it is empty, stderr or stdout, or cannot be opened, the log goes to standard error.",
)
.trusted();

choices! {
    enum Verbosity {
        Fatal = "fatal",
        Error = "error",
        Warn = "warn" | "diag",
        Info = "info",
        Debug = "debug",
        Trace = "trace" | "req" | "data" | "async" | "func" | "poll",
    }
}

static FILTER: AtomicUsize = AtomicUsize::new(LevelFilter::Warn as usize);
/// Each process opens its own file, since the name may hold the process id.
static FILE: PerProcess<Mutex<Option<File>>> = PerProcess::new();
static HOST: OnceLock<Host> = OnceLock::new();

struct Host {
    enabled: fn(Level) -> bool,
    write: fn(Level, &str, &str),
}

/// Applies `UCX_LOG_LEVEL` and `UCX_LOG_FILE` to the whole process. Until then, warnings and
/// errors go to standard error.
pub fn configure(config: &Config) -> Result<()> {
    let filter = match LOG_LEVEL.read(config)? {
        Verbosity::Fatal => LevelFilter::Off,
        Verbosity::Error => LevelFilter::Error,
        Verbosity::Warn => LevelFilter::Warn,
        Verbosity::Info => LevelFilter::Info,
        Verbosity::Debug => LevelFilter::Debug,
        Verbosity::Trace => LevelFilter::Trace,
    };
    FILTER.store(filter as usize, Ordering::Relaxed);
    let file = match LOG_FILE.read(config)?.as_str() {
        "" | "stderr" | "stdout" => None,
        template => open(template)
            .inspect_err(|error| {
                let text = format!("logging to standard error: {error}");
                write_once(Level::Warn, module_path!(), &text, &text);
            })
            .ok(),
    };
    *lock(FILE.get()) = file;
    Ok(())
}

/// Sends this copy's records to the host's log. A plugin calls it when it is loaded; later calls
/// change nothing. `write` takes the level, the target and the text.
pub fn forward_to(enabled: fn(Level) -> bool, write: fn(Level, &str, &str)) {
    HOST.get_or_init(|| Host { enabled, write });
}

/// Whether a record of this level would be kept.
#[inline]
pub fn enabled(level: Level) -> bool {
    if let Some(host) = HOST.get() {
        return (host.enabled)(level);
    }
    match log::max_level() {
        LevelFilter::Off => level as usize <= FILTER.load(Ordering::Relaxed),
        filter => level <= filter,
    }
}

/// Logs one record, if its level is enabled. `target` is the module that it comes from.
#[cold]
pub fn write(level: Level, target: &str, message: fmt::Arguments<'_>) {
    if enabled(level) {
        write_unfiltered(level, target, &message.to_string());
    }
}

/// Logs one record whatever `UCX_LOG_LEVEL` says, for a caller that has a level of its own.
#[doc(hidden)]
pub fn write_unfiltered(level: Level, target: &str, message: &str) {
    let text = escape(message);
    if let Some(host) = HOST.get() {
        (host.write)(level, target, &text);
    } else if log::max_level() != LevelFilter::Off {
        // The caller may be halfway through lending a buffer, which its owner would free.
        crate::catch_panic(|| log::log!(target: target, level, "{text}"));
    } else {
        write_line(level, &escape(target), &text);
    }
}

/// Logs `text` once in this process for each `subject`, and says whether it did.
pub(crate) fn write_once(level: Level, target: &str, subject: &str, text: &str) -> bool {
    static LOGGED: PerProcess<Mutex<BTreeSet<String>>> = PerProcess::new();
    let is_new = enabled(level) && lock(LOGGED.get()).insert(subject.to_owned());
    if is_new {
        write_unfiltered(level, target, text);
    }
    is_new
}

fn write_line(level: Level, target: &str, text: &str) {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let (seconds, micros) = (time.as_secs(), time.subsec_micros());
    let (host, id) = (crate::host_name(), process::id());
    let line = format!("[{seconds}.{micros:06}] [{host}:{id}] UCX {level:<5} {target}: {text}\n");
    // One write keeps the lines of several processes apart. Its failure cannot be logged.
    let _ = match &*lock(FILE.get()) {
        Some(file) => rustix::io::write(file, line.as_bytes()),
        None => rustix::io::write(io::stderr(), line.as_bytes()),
    };
}

fn open(template: &str) -> Result<File> {
    let path = template.strip_prefix("file:").unwrap_or(template);
    let program = env::current_exe().unwrap_or_default();
    let fields = [
        ("%p", process::id().to_string()),
        ("%h", crate::host_name()),
        ("%e", program.file_name().unwrap_or_default().display().to_string()),
        ("%i", rustix::process::geteuid().as_raw().to_string()),
        ("%u", env::var("USER").unwrap_or_default()),
    ];
    let path = fields.iter().fold(path.to_owned(), |path, (mark, text)| path.replace(mark, text));
    // The file is non-blocking, or a pipe that nobody reads would hang us.
    let file =
        OpenOptions::new().append(true).create(true).custom_flags(libc::O_NONBLOCK).open(&path);
    file.or_cannot(format_args!("open {path:?}, which UCX_LOG_FILE names"))
}

/// Escapes control characters, so that a peer's text cannot forge a line or drive a terminal.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
