//! Declaring a setting and reading its value.

use std::iter;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use super::ucx::{self, Scope};
use super::{Value, warn_once};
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

    /// Like [`Source::lookup`], but for trusted entries only. If an untrusted entry overrode a
    /// trusted one, a source that still has the trusted one should return it.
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
    ///
    /// If UCX has a setting of this name, no value fails that UCX would accept or ignore. Such a
    /// value is read as UCX reads it, or else the default is used, with a warning.
    pub fn read(&self, source: &(impl Source + ?Sized)) -> Result<T> {
        let (name, Entry { value, origin, .. }) = self.description.resolve(source);
        let reason = match parse::<T>(value) {
            Ok(value) => return Ok(value),
            Err(reason) => explain::<T>(value, &reason),
        };
        let given = format!("UCX_{name}={value:?} from {origin}");
        let Some((text, parsed)) = self.read_as_ucx(value) else {
            return Err(error!(InvalidParam, "invalid {given}: {reason}"));
        };
        // Do not warn of `auto` and `-1`, UCX's usual ways to say "the default" and "no limit".
        if !value.split([',', ':']).any(|word| word == "-1" || word.eq_ignore_ascii_case("auto")) {
            warn_once(&format!("using {text:?} for {given}: {reason}"));
        }
        Ok(parsed)
    }

    /// The number in `range` that is nearest to this setting's `value`, with a warning if that is
    /// another number. UCX's transports take values that ours cannot.
    #[doc(hidden)]
    pub fn nearest(&self, value: usize, range: RangeInclusive<usize>) -> usize {
        let (name, nearest) = (self.description.name, value.clamp(*range.start(), *range.end()));
        if nearest != value {
            let limit = if value < nearest { "least" } else { "most" };
            warn_once(&format!(
                "using {nearest} for UCX_{name}={value}: that is the {limit} it can be"
            ));
        }
        nearest
    }

    /// The text to use in place of `value`, and its parsed form. `None` means that UCX would fail.
    fn read_as_ucx(&self, value: &str) -> Option<(String, T)> {
        let (scope, grammar) = ucx::ucx_setting(self.description.name)?;
        let meant = grammar.read(value);
        let default =
            (meant.is_some() || scope == Scope::Process).then_some(self.description.default);
        let mut texts = meant.into_iter().chain(default.map(String::from));
        texts.find_map(|text| parse(&text).ok().map(|parsed| (text, parsed)))
    }
}

fn parse<T: Value>(text: &str) -> Result<T, String> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err("it is not UTF-8".to_owned());
    }
    T::parse(text.trim())
}

impl Description {
    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        iter::once(self.name)
            .chain(ucx::alias_of(self.name))
            .chain(self.other_names.iter().copied())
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
            // Do not warn of a default value, as in a file that `ucx-info -c` has printed.
            if entry.value != self.default {
                let rule = "a file in the working directory cannot set it; use the environment";
                warn_once(&format!("ignoring UCX_{name} from {}: {rule}", entry.origin));
            }
            Some((name, source.lookup_trusted(name)?))
        });
        let default = Entry { value: self.default, origin: "its default", trusted: true };
        given.unwrap_or((self.name, default))
    }
}

/// Explains why `text` is not a `T`, and gives the syntax.
pub(super) fn explain<T: Value>(text: &str, reason: &str) -> String {
    let odd_space = super::odd_space(text.trim());
    match if text.trim().is_empty() {
        "it is empty"
    } else {
        odd_space.as_deref().unwrap_or(reason)
    } {
        "" => format!("expected {}", T::SYNTAX),
        reason => format!("{reason}; expected {}", T::SYNTAX),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Status;
    use crate::config::{Auto, Config, Keyed, PortRange, Size};

    const SEGMENT: Setting<Size> = Setting::new("POSIX_X", "1K", "").or_named(&["MM_X", "X"]);

    #[test]
    fn the_most_specific_name_wins() {
        let mut config = Config::default();
        assert_eq!(SEGMENT.read(&config), Ok(Size(1024)));
        assert_eq!(SEGMENT.read(config.set("MM_X", " 2\t")), Ok(Size(2)));
        assert_eq!(SEGMENT.read(config.set("X", 3)), Ok(Size(2)));
        assert_eq!(SEGMENT.read(config.set("UCX_POSIX_X", "4")), Ok(Size(4)));
    }

    fn read<T: Value>(name: &'static str, default: &'static str, value: &str) -> Result<T> {
        Setting::new(name, default, "").read(Config::default().set(name, value))
    }

    #[test]
    fn a_setting_that_ucx_has_takes_what_ucx_takes() {
        let [inf, four, auto] = [Auto::Set(Size(usize::MAX)), Auto::Set(Size(4096)), Auto::Auto];
        for (value, intra, inter) in [
            ("-1", inf, inf),
            ("4kbytes", four, four),
            ("intra:1,intra:4k,-1", four, inf),
            ("intra:99999999999T", inf, auto),
        ] {
            assert_eq!(read("RNDV_THRESH", "auto", value), Ok(Keyed { intra, inter }), "{value}");
        }
        for (value, millis) in [("auto", 20_000), ("1500msec", 1500)] {
            assert_eq!(read("KEEPALIVE_INTERVAL", "20s", value), Ok(Duration::from_millis(millis)));
        }
        assert_eq!(read("KEEPALIVE_INTERVAL", "20s", "-1"), Ok(Duration::MAX));
        assert_eq!(read("MAX_RNDV_RAILS", "2", "3.7"), Ok(3usize));
        assert_eq!(read("MAX_RNDV_RAILS", "2", "-1"), Ok(usize::MAX));
        assert_eq!(read("TCP_PORT_RANGE", "0", "5-6,9"), Ok(PortRange { first: 5, last: 6 }));
        assert_eq!(read("WARN_UNUSED_ENV_VARS", "y", "never"), Ok(true));
    }

    #[test]
    fn a_setting_that_ucx_has_fails_where_ucx_does() {
        for value in ["", "1.3k", "4kk", "host:4k", "k"] {
            assert!(read::<Keyed<Auto<Size>>>("RNDV_THRESH", "auto", value).is_err(), "{value}");
        }
        for value in ["5days", "soon"] {
            assert!(read::<Duration>("KEEPALIVE_INTERVAL", "20s", value).is_err(), "{value}");
        }
    }

    #[test]
    fn an_older_name_of_ucx_is_read() {
        let rails = Setting::<usize>::new("MAX_RNDV_RAILS", "2", "");
        assert_eq!(rails.read(Config::default().set("MAX_RNDV_LANES", 4)), Ok(4));
    }

    #[test]
    fn an_error_names_variable_value_origin_and_syntax() {
        for (value, reason) in [
            ("12abc", "\"abc\" is not a unit"),
            ("-1", "it is negative"),
            ("99999999999T", "it is too large"),
            ("", "it is empty"),
            ("1\u{a0}000", "it holds a no-break space (U+00A0), which has to be retyped"),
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
