//! The types that settings have, and their syntax.

use std::num::{IntErrorKind, ParseIntError};
use std::str::FromStr;

/// A type that a setting can have.
pub trait Value: Sized {
    /// The values that are accepted, in words that can follow "expected".
    const SYNTAX: &'static str;

    /// Parses text with no blanks around it. The error says what is wrong, and is empty when
    /// [`Value::SYNTAX`] says it all.
    fn parse(text: &str) -> Result<Self, String>;
}

/// Declares an enum whose variants are spelt as words, in any case, and implements [`Value`].
///
/// ```
/// use ucs::config::Value;
///
/// ucs::config::choices! {
///     /// How a large message is moved.
///     pub enum Scheme { Auto = "auto", Get = "get_zcopy" | "get_ppln" }
/// }
///
/// assert_eq!(Scheme::parse("GET_PPLN"), Ok(Scheme::Get));
/// assert_eq!(Scheme::parse("get_zcpy"), Err("did you mean get_zcopy?".into()));
/// assert_eq!(Scheme::SYNTAX, "one of: auto get_zcopy get_ppln");
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! config_choices {
    (
        $(#[$attribute:meta])*
        $visibility:vis enum $name:ident {
            $($(#[$variant_attribute:meta])* $variant:ident = $($word:literal)|+),+ $(,)?
        }
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $(#[$attribute])*
        $visibility enum $name {
            $(
                $(#[$variant_attribute])*
                #[doc = concat!("Spelt" $(, " `", $word, "`")+, ".")]
                $variant,
            )+
        }

        impl $crate::config::Value for $name {
            const SYNTAX: &'static str = concat!("one of:" $($(, " ", $word)+)+);

            fn parse(text: &str) -> ::std::result::Result<Self, ::std::string::String> {
                $(if [$($word),+].iter().any(|word| word.eq_ignore_ascii_case(text)) {
                    return Ok(Self::$variant);
                })+
                let nearest = $crate::suggest(text, [$($($word),+),+]);
                Err(nearest.map(|word| ::std::format!("did you mean {word}?")).unwrap_or_default())
            }
        }
    };
}

impl Value for bool {
    const SYNTAX: &'static str = "y or n (also yes/no, on/off, true/false, 1/0)";

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "y" | "yes" | "on" | "true" | "1" => Ok(true),
            "n" | "no" | "off" | "false" | "0" => Ok(false),
            _ => Err(String::new()),
        }
    }
}

impl Value for u32 {
    const SYNTAX: &'static str = "a whole number below 2^32, or inf";

    fn parse(text: &str) -> Result<Self, String> {
        if is_infinite(text) { Ok(Self::MAX) } else { whole_number(text) }
    }
}

impl Value for usize {
    const SYNTAX: &'static str = "a whole number, or inf";

    fn parse(text: &str) -> Result<Self, String> {
        if is_infinite(text) { Ok(Self::MAX) } else { whole_number(text) }
    }
}

impl Value for f64 {
    const SYNTAX: &'static str = "a decimal number";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().ok().filter(|number: &Self| number.is_finite()).ok_or_else(String::new)
    }
}

impl Value for String {
    const SYNTAX: &'static str = "text";

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
}

/// A value, or `auto` to let the library choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Auto<T> {
    /// The library chooses.
    #[default]
    Auto,
    /// The user chose.
    Set(T),
}

impl<T> Auto<T> {
    /// The user's choice.
    pub fn get(self) -> Option<T> {
        match self {
            Self::Auto => None,
            Self::Set(value) => Some(value),
        }
    }
}

impl<T: Value> Value for Auto<T> {
    const SYNTAX: &'static str = const { &Joined::new("auto, or ", T::SYNTAX) }.as_str();

    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            Ok(Self::Auto)
        } else {
            T::parse(text).map(Self::Set)
        }
    }
}

/// One value for peers on this node and one for the others.
///
/// A value without a key stands for the keys that are left out; failing that, they take `T`'s
/// default.
///
/// ```
/// use ucs::config::{Auto, Keyed, Size, Value};
///
/// let threshold = Keyed::<Auto<Size>>::parse("inter:64k").unwrap();
/// assert_eq!(threshold, Keyed { intra: Auto::Auto, inter: Auto::Set(Size(65536)) });
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keyed<T> {
    /// The value for peers on this node.
    pub intra: T,
    /// The value for peers on other nodes.
    pub inter: T,
}

impl<T: Value + Clone + Default> Value for Keyed<T> {
    const SYNTAX: &'static str =
        const { &Joined::new("VALUE or intra:VALUE,inter:VALUE, where VALUE is ", T::SYNTAX) }
            .as_str();

    fn parse(text: &str) -> Result<Self, String> {
        let (mut intra, mut inter, mut rest) = (None, None, None);
        for item in text.split(',') {
            let (slot, value) = match item.split_once(':').map(|(key, value)| (key.trim(), value)) {
                None => (&mut rest, item),
                Some((key, value)) if key.eq_ignore_ascii_case("intra") => (&mut intra, value),
                Some((key, value)) if key.eq_ignore_ascii_case("inter") => (&mut inter, value),
                Some((key, _)) => return Err(format!("{key:?} is not a key")),
            };
            if slot.replace(T::parse(value.trim())?).is_some() {
                return Err(format!("{item:?} is a second value for the same peers"));
            }
        }
        let rest = rest.unwrap_or_default();
        Ok(Self { intra: intra.unwrap_or_else(|| rest.clone()), inter: inter.unwrap_or(rest) })
    }
}

/// The ports from `first` to `last`, both included. Port 0 lets the kernel choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortRange {
    /// The lowest port.
    pub first: u16,
    /// The highest port.
    pub last: u16,
}

impl Value for PortRange {
    const SYNTAX: &'static str = "a port up to 65535, a range such as 5000-5100, or 0 for any port";

    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (whole_number(first.trim())?, whole_number(last.trim())?);
        if first > last {
            return Err("the range runs backwards".into());
        }
        Ok(Self { first, last })
    }
}

pub(super) fn is_infinite(text: &str) -> bool {
    text.eq_ignore_ascii_case("inf")
}

pub(super) fn whole_number<T: FromStr<Err = ParseIntError>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: ParseIntError| match error.kind() {
        IntErrorKind::PosOverflow => "it is too large".into(),
        _ if text.starts_with('-') => "it is negative".into(),
        _ => String::new(),
    })
}

/// Two strings joined at compile time. `concat!` takes only literals, not `T::SYNTAX`.
struct Joined {
    bytes: [u8; 512],
    len: usize,
}

impl Joined {
    const fn new(first: &str, second: &str) -> Self {
        let mut bytes = [0; 512];
        let (head, tail) = bytes.split_at_mut(first.len());
        head.copy_from_slice(first.as_bytes());
        tail.split_at_mut(second.len()).0.copy_from_slice(second.as_bytes());
        Self { bytes, len: first.len() + second.len() }
    }

    const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.len).0) {
            Ok(text) => text,
            Err(_) => unreachable!(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn booleans_have_all_the_ordinary_spellings() {
        for (yes, no) in [("y", "N"), ("Yes", "no"), ("ON", "off"), ("true", "FALSE"), ("1", "0")] {
            assert_eq!((bool::parse(yes), bool::parse(no)), (Ok(true), Ok(false)));
        }
        assert!(bool::parse("2").is_err());
    }

    #[test]
    fn numbers_are_checked() {
        assert_eq!(u32::parse("inf"), Ok(u32::MAX));
        assert_eq!(u32::parse("4294967296"), Err("it is too large".into()));
        assert_eq!(usize::parse("-1"), Err("it is negative".into()));
        assert!(usize::parse("12abc").is_err());
        assert_eq!(f64::parse("1e-3"), Ok(0.001));
        assert!(f64::parse("nan").is_err());
    }

    #[test]
    fn keys_override_the_plain_value() {
        for (text, intra, inter) in
            [("5", 5, 5), ("intra:1, INTER: 2", 1, 2), ("inter:2,7", 7, 2), ("intra:1", 1, 0)]
        {
            assert_eq!(Keyed::<u32>::parse(text), Ok(Keyed { intra, inter }));
        }
        for text in ["", "1,2", "intra:1,intra:2", "host:1", "intra:", "1,"] {
            assert!(Keyed::<u32>::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_wrapper_includes_the_syntax_of_its_content() {
        assert!(Keyed::<Auto<f64>>::SYNTAX.ends_with("VALUE is auto, or a decimal number"));
    }

    #[test]
    fn port_ranges_are_ordered_and_in_bounds() {
        for (text, first, last) in [("0", 0, 0), ("80", 80, 80), ("1-65535", 1, 65535)] {
            assert_eq!(PortRange::parse(text), Ok(PortRange { first, last }));
        }
        for text in ["65536", "9-8", "-1", "1-", "1-2-3"] {
            assert!(PortRange::parse(text).is_err(), "{text}");
        }
    }
}
