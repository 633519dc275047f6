//! Typed, self-documenting `UCX_*` settings.
//!
//! A [`Setting`] is a constant beside the code that uses it. It is read from a [`Source`], usually
//! a [`Config`], which holds the text found in `ucx.conf` files and the environment.
//!
//! ```
//! use ucs::config::{Config, Setting, Size};
//!
//! const SEGMENT: Setting<Size> =
//!     Setting::new("POSIX_SEG_SIZE", "8K", "The size of a segment.").or_named(&["MM_SEG_SIZE"]);
//!
//! let mut config = Config::default();
//! assert_eq!(SEGMENT.read(&config)?, Size(8192));
//! config.set("UCX_MM_SEG_SIZE", "1m");
//! assert_eq!(SEGMENT.read(&config)?, Size(1 << 20));
//! # Ok::<(), ucs::Error>(())
//! ```

#![forbid(unsafe_code)]

mod file;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod load;
mod machine;
mod print;
mod setting;
mod ucx;
mod units;
mod unused;
mod value;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use file::{decode, odd_space};
pub use machine::machine;
pub use setting::{Description, Entry, Setting, Source};
pub use units::{Size, time_unit};
pub use value::{Auto, Keyed, PortRange, Value};

#[doc(inline)]
pub use crate::config_choices as choices;
use crate::logging::{self, Level};

/// The settings that this module itself reads.
pub const SETTINGS: &[Description] = &[WARN_UNUSED.description(), CONFIG_DIR.description()];

const MOST_WARNINGS: usize = 20;

const WARN_UNUSED: Setting<bool> =
    Setting::new("WARN_UNUSED_ENV_VARS", "y", "Warn of UCX_* names that are not settings.");
const CONFIG_DIR: Setting<String> = Setting::new(
    "CONFIG_DIR",
    "",
    "One more folder in which to look for ucx.conf. Only the environment can name it.",
);

/// The text of the settings that were given. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The assignments to each name without `UCX_`, lowest precedence first. Overridden ones are
    /// kept for the settings that ignore the working directory's file.
    assignments: BTreeMap<String, Vec<Assignment>>,
    /// Warnings about files, which are kept until the log is configured.
    warnings: Vec<String>,
}

#[derive(Clone, Debug)]
struct Assignment {
    value: String,
    origin: String,
    trusted: bool,
}

impl Config {
    /// Gives a setting, named with or without `UCX_`, a value that overrides the environment and
    /// the files. The value is checked when the setting is read.
    pub fn set(&mut self, name: impl AsRef<str>, value: impl ToString) -> &mut Self {
        let name = name.as_ref();
        let assignment =
            Assignment { value: value.to_string(), origin: "the program".into(), trusted: true };
        self.assignments.insert(name.strip_prefix("UCX_").unwrap_or(name).into(), vec![assignment]);
        self
    }

    /// The text that `setting` has: what was given under one of its names, or else its default.
    pub fn in_force(&self, setting: &Description) -> Entry<'_> {
        setting.resolve(self).1
    }
}

impl Source for Config {
    fn lookup(&self, name: &str) -> Option<Entry<'_>> {
        self.assignments.get(name)?.last().map(Assignment::entry)
    }

    fn lookup_trusted(&self, name: &str) -> Option<Entry<'_>> {
        self.assignments.get(name)?.iter().map(Assignment::entry).rfind(|entry| entry.trusted)
    }
}

impl Assignment {
    fn entry(&self) -> Entry<'_> {
        Entry { value: &self.value, origin: &self.origin, trusted: self.trusted }
    }
}

/// Logs a warning once. Their number is limited, since every line of a wrong file causes one.
fn warn_once(text: &str) {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let text = match COUNT.load(Ordering::Relaxed) {
        ..MOST_WARNINGS => text,
        _ => "further warnings about the values and files of settings are left out",
    };
    let is_new = logging::write_once(Level::Warn, "ucs::config", text, text);
    COUNT.fetch_add(is_new.into(), Ordering::Relaxed);
}
