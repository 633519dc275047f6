//! The values that UCX 1.22 accepts, by type.
//!
//! UCX scans with `sscanf`, so a negative count wraps around and text after a number is dropped.
//! Each grammar here also takes the spellings that [`Value`] adds, such as `true` and `8 KiB`.

use std::path::Path;
use std::time::Duration;

use crate::config::{PortRange, Size, Value};

/// The type of one of UCX's settings.
#[derive(Clone, Copy, Debug)]
pub(in crate::config) enum Grammar {
    Text,
    /// `all`, or a list of names that may start with `^`.
    Names,
    Paths,
    Flag,
    /// A flag, or `try`.
    Ternary,
    /// `on`, `off` or `auto`.
    Switch,
    Integer,
    /// An unsigned 32-bit number, or `inf`.
    Unsigned,
    /// An unsigned 64-bit number, `inf` or `auto`.
    Count,
    /// A count that makes UCX fail later unless it is below this bound.
    Below(u64),
    Hexadecimal,
    Real,
    /// A positive real number, or `auto`.
    Ratio,
    Bytes,
    /// A delay, or `auto`.
    Time,
    Delay,
    Bandwidth,
    Ports,
    /// One of these words, which blanks separate.
    OneOf(&'static str),
    ListOf(&'static Grammar),
    /// A value for each of these keys, which blanks separate.
    Keyed(&'static str, &'static Grammar),
}

/// The prefixes of sizes and bandwidths. Each is 1024 times the one before.
const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

impl Grammar {
    /// What `text` means to UCX, in the spelling that UCX prints, or `None` if UCX refuses it.
    pub(in crate::config) fn read(self, text: &str) -> Option<String> {
        let text = text.trim();
        let word = |words: &'static str| {
            words.split(' ').find(|word| word.eq_ignore_ascii_case(text)).map(String::from)
        };
        let flag =
            |[no, yes]: [&str; 2]| Some(if bool::parse(text).ok()? { yes } else { no }.into());
        let or_inf = |number, inf| if number == inf { "inf".into() } else { format!("{number}") };
        match self {
            Self::Text => Some(text.into()),
            Self::Names => names(text),
            Self::Paths => {
                // Code is never loaded from a folder that depends on the working directory.
                let absolute = text.split(':').filter(|path| Path::new(path).is_absolute());
                Some(absolute.collect::<Vec<_>>().join(":"))
            }
            Self::Flag => flag(["n", "y"]),
            Self::Ternary => word("try maybe").map(|_| "try".into()).or_else(|| flag(["n", "y"])),
            Self::Switch => {
                word("auto try maybe").map(|_| "auto".into()).or_else(|| flag(["off", "on"]))
            }
            Self::Integer => Some((integer(text)?.0 as i32).to_string()),
            Self::Unsigned => word("inf")
                .or_else(|| Some(or_inf((integer(text)?.0 as u32).into(), u32::MAX.into()))),
            Self::Count => word("inf auto").or_else(|| Some(or_inf(integer(text)?.0, u64::MAX))),
            Self::Below(bound) => word("auto")
                .or_else(|| Some(integer(text).filter(|it| it.0 < bound)?.0.to_string())),
            Self::Hexadecimal => word("auto").or_else(|| {
                let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"))?;
                let digits = digits.split(|it: char| !it.is_ascii_hexdigit()).next()?;
                Some(format!("{:#x}", u32::from_str_radix(digits, 16).ok()?))
            }),
            Self::Real => Some(format!("{:.3}", real(text)?.0)),
            Self::Ratio => word("auto")
                .or_else(|| Some(format!("{:.3}", real(text).filter(|it| it.0 > 0.0)?.0))),
            Self::Bytes => word("inf auto").or_else(|| Some(bytes(text)?.to_string())),
            // UCX keeps these times unsigned, so a negative one is endless.
            Self::Time if seconds(text).is_some_and(|it| it < 0.0) => Some("inf".into()),
            Self::Time => word("inf auto").or_else(|| Self::Delay.read(text)),
            Self::Delay => Some(format!("{:.2}us", seconds(text)? * 1e6)),
            Self::Bandwidth => word("auto").or_else(|| bandwidth(text)),
            Self::Ports => {
                let (first, last) = text.split_once('-').unwrap_or((text, text));
                let (first, last) = (integer(first.trim())?.0, integer(last.trim())?.0);
                Some(if first == last { first.to_string() } else { format!("{first}-{last}") })
            }
            Self::OneOf(words) => word(words),
            Self::ListOf(grammar) => {
                let items: Option<Vec<_>> = items(text).map(|item| grammar.read(item)).collect();
                Some(items?.join(","))
            }
            Self::Keyed(keys, grammar) => keyed(text, keys, grammar),
        }
    }

    /// The values that are accepted, in words that can follow "expected".
    pub(in crate::config) fn syntax(self) -> String {
        match self {
            Self::Text | Self::Paths => String::SYNTAX.into(),
            Self::Names => "'all' alone, a list of names, or ^ and those to leave out".into(),
            Self::Flag => bool::SYNTAX.into(),
            Self::Ternary => "y, n or try".into(),
            Self::Switch => "on, off or auto".into(),
            Self::Integer => "a whole number".into(),
            Self::Unsigned => usize::SYNTAX.into(),
            Self::Count => format!("auto, or {}", usize::SYNTAX),
            Self::Below(bound) => format!("auto, or a whole number below {bound}"),
            Self::Hexadecimal => "auto, or a hexadecimal number such as 0x8001".into(),
            Self::Real => f64::SYNTAX.into(),
            Self::Ratio => "auto, or a positive decimal number".into(),
            Self::Bytes => format!("auto, or {}", Size::SYNTAX),
            Self::Time => format!("auto, or {}", Duration::SYNTAX),
            Self::Delay => Duration::SYNTAX.into(),
            Self::Bandwidth => "auto, or a bandwidth such as 100Gbps or 12GB/s".into(),
            Self::Ports => PortRange::SYNTAX.into(),
            Self::OneOf(words) => format!("one of: {words}"),
            Self::ListOf(grammar) => format!("a list, of which each item is {}", grammar.syntax()),
            Self::Keyed(keys, grammar) => {
                format!(
                    "VALUE or KEY:VALUE,... with the keys {keys}, where VALUE is {}",
                    grammar.syntax()
                )
            }
        }
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// UCX takes a misplaced `^` or `all` for part of a name, which then matches nothing.
fn names(text: &str) -> Option<String> {
    let (sign, list) = text.split_at(usize::from(text.starts_with('^')));
    if items(list).next() == Some("all") {
        return (items(list).count() == 1).then(|| "all".into());
    }
    let can_match = |item: &&str| {
        !item.starts_with('^')
            && !item.eq_ignore_ascii_case("all")
            && !item.contains(char::is_control)
    };
    Some(sign.to_owned() + &items(list).filter(can_match).collect::<Vec<_>>().join(","))
}

/// The last value for a key wins, and one without a key serves the keys that have none.
fn keyed(text: &str, keys: &str, grammar: &Grammar) -> Option<String> {
    let pairs: Vec<_> = text.split(',').map(|it| it.split_once(':').unwrap_or(("", it))).collect();
    let is = |given: &str, key: &str| given.trim().eq_ignore_ascii_case(key);
    let is_known = |given| keys.split(' ').chain([""]).any(|key| is(given, key));
    let last = |key| pairs.iter().rfind(|pair| is(pair.0, key)).map(|pair| pair.1);
    let read =
        |key| Some(format!("{key}:{}", grammar.read(last(key).or(last("")).unwrap_or("auto"))?));
    let values: Option<Vec<_>> = keys.split(' ').map(read).collect();
    values.filter(|_| pairs.iter().all(|pair| is_known(pair.0))).map(|values| values.join(","))
}

/// Splits off the whole number at the start of `text`. A number that is too large saturates.
fn integer(text: &str) -> Option<(u64, &str)> {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    let rest = digits.trim_start_matches(|it: char| it.is_ascii_digit());
    let digits = Some(&digits[..digits.len() - rest.len()]).filter(|it| !it.is_empty())?;
    let signed = |number: u64| if text.starts_with('-') { number.wrapping_neg() } else { number };
    Some((digits.parse().map_or(u64::MAX, signed), rest))
}

/// The longest real number at the start of `text`, and what follows it.
fn real(text: &str) -> Option<(f64, &str)> {
    let mut splits = (1..=text.len().min(64)).rev().filter_map(|end| text.split_at_checked(end));
    splits.find_map(|(number, rest)| Some((number.parse().ok()?, rest)))
}

/// Parses a size as UCX does, which looks at only two characters of the unit.
fn bytes(text: &str) -> Option<Size> {
    Size::parse(text).ok().or_else(|| {
        let (number, unit) = integer(text)?;
        let unit = unit.chars().take(2).collect::<String>().to_ascii_uppercase();
        let power = PREFIXES.iter().position(|&prefix| prefix == unit.trim_end_matches('B'))?;
        Some(Size((number as usize).saturating_mul(1 << (10 * power))))
    })
}

/// Parses a time as UCX does, which looks at only two characters of the unit.
fn seconds(text: &str) -> Option<f64> {
    let (number, unit) = real(text)?;
    let unit: String = unit.trim_start().chars().take(2).collect();
    let length = Duration::parse(&format!("1{unit}")).ok()?;
    unit.chars().all(char::is_alphabetic).then_some(number * length.as_secs_f64())
}

fn bandwidth(text: &str) -> Option<String> {
    let (number, unit) = real(text)?;
    let unit = ["ps", "/s", "s"].iter().find_map(|second| unit.trim().strip_suffix(second))?;
    let prefix = unit.strip_suffix(['B', 'b'])?;
    let power = PREFIXES.iter().position(|&known| known == prefix)?;
    let rate = number * 1024f64.powi(power as i32) / if unit.ends_with('b') { 8.0 } else { 1.0 };
    let scaled = |power| rate / 1024f64.powi(power);
    let power = (0..4).find(|&power| scaled(power) <= 50_000.0).unwrap_or(4);
    Some(format!("{:.2}{}Bps", scaled(power), PREFIXES[power as usize]))
}
