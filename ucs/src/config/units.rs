//! Values with units: sizes and times.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::Value;
use super::setting::explain;
use super::value::{is_infinite, whole_number};

/// The units of a size. Each is 1024 times the one before.
const SIZE_UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

/// A number of bytes. Units are powers of 1024 however they are spelt, and `inf` is `usize::MAX`.
///
/// ```
/// use ucs::config::Size;
///
/// assert_eq!("8kb".parse(), Ok(Size(8192)));
/// assert_eq!("1.5K".parse(), Ok(Size(1536)));
/// assert_eq!(Size(8192).to_string(), "8K");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub usize);

impl Value for Size {
    const SYNTAX: &'static str = "a whole number of bytes with an optional K, M, G or T, or inf";

    fn parse(text: &str) -> Result<Self, String> {
        if is_infinite(text) {
            return Ok(Self(usize::MAX));
        }
        let (number, unit) = split_unit(text);
        let upper = unit.to_ascii_uppercase();
        let letter = upper.strip_suffix("IB").filter(|letter| !letter.is_empty());
        let letter = letter.or(upper.strip_suffix('B')).unwrap_or(&upper);
        let power = SIZE_UNITS.iter().position(|&known| known == letter);
        let no_unit =
            || if number.is_empty() { String::new() } else { format!("{unit:?} is not a unit") };
        let power = power.ok_or_else(no_unit)?;
        // A fraction is read as its digits, which are then divided by a power of ten.
        let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
        let is_fraction = power > 0 && !whole.is_empty() && (1..=18).contains(&decimals.len());
        let (digits, places) = if is_fraction {
            (&*format!("{whole}{decimals}"), decimals.len())
        } else {
            (number, 0)
        };
        let scaled = u128::from(whole_number::<u64>(digits)?) << (10 * power);
        let divisor = 10u128.pow(places as u32);
        if !scaled.is_multiple_of(divisor) {
            return Err("it is not a whole number of bytes".into());
        }
        usize::try_from(scaled / divisor).map(Self).map_err(|_| "it is too large".into())
    }
}

/// The error includes the syntax, for use on a command line.
impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text.trim()).map_err(|reason| explain::<Self>(text, &reason))
    }
}

/// Uses the largest unit that loses nothing.
impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = match self.0 {
            usize::MAX => return formatter.pad("inf"),
            0 => 0,
            bytes => (bytes.trailing_zeros() as usize / 10).min(SIZE_UNITS.len() - 1),
        };
        formatter.pad(&format!("{}{}", self.0 >> (10 * power), SIZE_UNITS[power]))
    }
}

/// `inf` is [`Duration::MAX`], which overflows when added to an instant: use `checked_add`.
impl Value for Duration {
    const SYNTAX: &'static str = "a time in h, min, s (the default), ms, us or ns, or inf";

    fn parse(text: &str) -> Result<Self, String> {
        if is_infinite(text) {
            return Ok(Self::MAX);
        }
        let (number, unit) = split_unit(text);
        let number = f64::parse(number)?;
        let length = if unit.is_empty() { Some(Self::from_secs(1)) } else { time_unit(unit) };
        let length = length.ok_or_else(|| format!("{unit:?} is not a unit"))?;
        let seconds = number * length.as_nanos() as f64 / 1e9;
        Self::try_from_secs_f64(seconds)
            .map_err(|_| if seconds < 0.0 { "it is negative" } else { "it is too large" }.into())
    }
}

/// The length of a unit of time, such as `ms` or `minutes`, in any case.
pub fn time_unit(name: &str) -> Option<Duration> {
    Some(match name.to_lowercase().as_str() {
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => Duration::from_nanos(1),
        "us" | "µs" | "μs" | "usec" | "microsecond" | "microseconds" => Duration::from_micros(1),
        "ms" | "msec" | "millisecond" | "milliseconds" => Duration::from_millis(1),
        "s" | "sec" | "secs" | "second" | "seconds" => Duration::from_secs(1),
        "m" | "min" | "mins" | "minute" | "minutes" => Duration::from_secs(60),
        "h" | "hr" | "hour" | "hours" => Duration::from_secs(3600),
        _ => return None,
    })
}

/// The unit is the letters at the end, so the `e` of an exponent stays with the number.
fn split_unit(text: &str) -> (&str, &str) {
    let number = text.trim_end_matches(char::is_alphabetic);
    (number.trim_end(), &text[number.len()..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_have_binary_units() {
        for (text, bytes) in [
            ("0", 0),
            ("12b", 12),
            ("8k", 8 << 10),
            ("8 KiB", 8 << 10),
            ("3MB", 3 << 20),
            ("1.5M", 3 << 19),
            ("0.25 KiB", 256),
            ("4294967297", (1 << 32) + 1),
            ("2t", 2 << 40),
            ("INF", usize::MAX),
        ] {
            assert_eq!(Size::parse(text), Ok(Size(bytes)), "{text}");
        }
        for text in [
            "",
            "k",
            "1.5",
            "1.3k",
            "1.k",
            "1.-5k",
            "1ib",
            "1kk",
            "-0",
            "16777216T",
            "18446744073709551616",
        ] {
            assert!(Size::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_default_to_seconds() {
        for (text, nanos) in [
            ("2", 2_000_000_000),
            ("0.5m", 30_000_000_000),
            ("2min", 120_000_000_000),
            ("1 Hour", 3_600_000_000_000),
            ("20 ms", 20_000_000),
            ("2.5us", 2500),
            ("30ns", 30),
            ("1.65e-6", 1650),
        ] {
            assert_eq!(Duration::parse(text), Ok(Duration::from_nanos(nanos)), "{text}");
        }
        assert_eq!(Duration::parse("inf"), Ok(Duration::MAX));
        for text in ["", "s", "-1s", "1day", "nan", "1e30"] {
            assert!(Duration::parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_printed_size_reads_back(bits: usize, shift in 0..usize::BITS) {
            let size = Size(bits << shift);
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }
    }
}
