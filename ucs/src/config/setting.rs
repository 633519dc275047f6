//! Declaring a setting and reading its value.

use std::iter;
use std::marker::PhantomData;

use super::Value;
use crate::logging::{self, Level};
use crate::{Result, error};

/// A setting whose values have the type `T`.
#[derive(Clone, Copy, Debug)]
pub struct Setting<T> {
    description: Description,
    value: PhantomData<fn() -> T>,
}

/// A setting without its type, for listing and documenting it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// The name without `UCX_`.
    pub name: &'static str,
    /// The value when none is given.
    pub default: &'static str,
    /// What the setting does.
    pub doc: &'static str,
    /// The values that it takes.
    pub syntax: &'static str,
    /// More general names, tried in order after `name`.
    pub other_names: &'static [&'static str],
    /// Whether only a trusted [`Entry`] can set it.
    pub trusted: bool,
}

/// Where settings are looked up.
pub trait Source {
    /// What was given for `name`, which has no `UCX_` in front.
    fn lookup(&self, name: &str) -> Option<Entry<'_>>;

    /// The same among trusted entries. A source that knows which entry an untrusted one overrode
    /// should return that.
    fn lookup_trusted(&self, name: &str) -> Option<Entry<'_>> {
        self.lookup(name).filter(|entry| entry.trusted)
    }
}

/// The text given for one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// The text. Bytes that were not UTF-8 appear as U+FFFD, which [`Setting::read`] refuses.
    pub value: &'a str,
    /// "the environment", "the program", or a file and line.
    pub origin: &'a str,
    /// False for the `ucx.conf` in the working directory, which anyone may have left there.
    pub trusted: bool,
}

impl<T: Value> Setting<T> {
    /// Declares the setting `UCX_{name}`.
    pub const fn new(name: &'static str, default: &'static str, doc: &'static str) -> Self {
        let description =
            Description { name, default, doc, syntax: T::SYNTAX, other_names: &[], trusted: false };
        Self { description, value: PhantomData }
    }

    /// Adds more general names, which are tried in order when the setting's own is not given.
    pub const fn or_named(mut self, names: &'static [&'static str]) -> Self {
        self.description.other_names = names;
        self
    }

    /// Makes the setting ignore, with a warning, the `ucx.conf` in the working directory. This is
    /// for settings that load code or write files.
    pub const fn trusted(mut self) -> Self {
        self.description.trusted = true;
        self
    }

    /// The setting without its type.
    pub const fn description(&self) -> Description {
        self.description
    }

    /// The value in `source`, or the default. Blanks around the value are ignored.
    pub fn read(&self, source: &(impl Source + ?Sized)) -> Result<T> {
        let (name, Entry { value, origin, .. }) = self.description.resolve(source);
        let parsed = if value.contains(char::REPLACEMENT_CHARACTER) {
            Err("it is not UTF-8".to_owned())
        } else {
            T::parse(value.trim())
        };
        parsed.map_err(|reason| {
            let explanation = explain::<T>(value, &reason);
            error!(InvalidParam, "invalid UCX_{name}={value:?} from {origin}: {explanation}")
        })
    }
}

impl Description {
    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        iter::once(self.name).chain(self.other_names.iter().copied())
    }

    /// The entry in force, and the name that it was given under.
    pub(super) fn resolve<'a>(
        &self,
        source: &'a (impl Source + ?Sized),
    ) -> (&'static str, Entry<'a>) {
        let given = self.names().find_map(|name| {
            let entry = source.lookup(name)?;
            if entry.trusted || !self.trusted {
                return Some((name, entry));
            }
            // A file of printed defaults asks for nothing.
            if entry.value != self.default {
                let rule = "a file in the working directory cannot set it; use the environment";
                let text = format!("ignoring UCX_{name} from {}: {rule}", entry.origin);
                logging::write_once(Level::Warn, "ucs::config", &text, &text);
            }
            Some((name, source.lookup_trusted(name)?))
        });
        let default = Entry { value: self.default, origin: "its default", trusted: true };
        given.unwrap_or((self.name, default))
    }
}

/// Why `text` is not a `T`, and what would be.
pub(super) fn explain<T: Value>(text: &str, reason: &str) -> String {
    match if text.trim().is_empty() { "it is empty" } else { reason } {
        "" => format!("expected {}", T::SYNTAX),
        reason => format!("{reason}; expected {}", T::SYNTAX),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Status;
    use crate::config::{Config, Size};

    const SEGMENT: Setting<Size> = Setting::new("POSIX_X", "1K", "").or_named(&["MM_X", "X"]);

    #[test]
    fn the_most_specific_name_wins() {
        let mut config = Config::default();
        assert_eq!(SEGMENT.read(&config), Ok(Size(1024)));
        assert_eq!(SEGMENT.read(config.set("MM_X", " 2\t")), Ok(Size(2)));
        assert_eq!(SEGMENT.read(config.set("X", 3)), Ok(Size(2)));
        assert_eq!(SEGMENT.read(config.set("UCX_POSIX_X", "4")), Ok(Size(4)));
    }

    #[test]
    fn an_error_names_variable_value_origin_and_syntax() {
        for (value, reason) in [
            ("12abc", "\"abc\" is not a unit"),
            ("-1", "it is negative"),
            ("99999999999T", "it is too large"),
            ("", "it is empty"),
        ] {
            let error = SEGMENT.read(Config::default().set("MM_X", value)).unwrap_err();
            let syntax = Size::SYNTAX;
            assert_eq!(error.status(), Status::InvalidParam);
            assert_eq!(
                error.message(),
                format!("invalid UCX_MM_X={value:?} from the program: {reason}; expected {syntax}")
            );
        }
    }
}
