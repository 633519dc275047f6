//! Quantities as people write them in plans and flags.

use std::time::Duration;

use ucs::config::{Size, time_unit};

/// Ten years, so that sums of times fit in nanoseconds.
const LONGEST: f64 = 3.2e8;

/// The offered load of an open loop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rate {
    Operations(f64),
    Bytes(f64),
}

/// Parses a time. The unit is required, because a bare `200` could mean anything.
pub(crate) fn time(text: &str) -> Result<Duration, String> {
    const SYNTAX: &str = "a time such as 200us, 1.5ms, 2s, 10min or 1h";
    let (number, unit) = split(text, SYNTAX)?;
    let length = time_unit(unit).or((unit.is_empty() && number == 0.0).then_some(Duration::ZERO));
    let seconds = length.ok_or_else(|| wrong_unit(unit, SYNTAX))?.as_secs_f64();
    match number * seconds {
        seconds if seconds > LONGEST => Err("that is over ten years".into()),
        seconds => Ok(Duration::from_secs_f64(seconds)),
    }
}

/// Parses a size in a flag or a plan. The units are those of the settings, which are powers of 1024
/// however they are spelt.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    const SYNTAX: &str = "a whole number of bytes, with an optional K, M, G or T, such as 64KiB";
    if let Ok(Size(bytes @ ..usize::MAX)) = text.parse() {
        return Ok(bytes);
    }
    let (number, unit) = split(text, SYNTAX)?;
    match number * bytes_in(unit).ok_or_else(|| wrong_unit(unit, SYNTAX))? {
        bytes if bytes > 2f64.powi(50) => Err("that is too large".into()),
        bytes if bytes.fract() != 0.0 => Err("that is not a whole number of bytes".into()),
        bytes => Ok(bytes as usize),
    }
}

/// Parses a rate. The prefixes of operations and of bits are powers of 1000.
pub(crate) fn rate(text: &str) -> Result<Rate, String> {
    const SYNTAX: &str = "a rate such as 50000, 50k/s, 2Mops, 10Gbps or 100MB/s";
    let (number, whole_unit) = split(text, SYNTAX)?;
    let unit = whole_unit.replace(' ', "");
    let unit =
        ["/s", "/sec", "/second"].iter().find_map(|it| unit.strip_suffix(it)).unwrap_or(&unit);
    // Take `mbps` for megabits, not millibits.
    let unit = if unit == "mbps" { "Mbps" } else { unit };
    let prefixes =
        [("k", 1e3), ("K", 1e3), ("M", 1e6), ("G", 1e9), ("g", 1e9), ("T", 1e12), ("", 1.0)];
    let split = prefixes.iter().find_map(|&(it, factor)| Some((unit.strip_prefix(it)?, factor)));
    let (rest, factor) = split.expect("the last prefix is empty");
    let in_bytes = unit.strip_suffix("ps").unwrap_or(unit);
    let rate = match rest.to_lowercase().as_str() {
        _ if number == 0.0 => return Err("a rate must be above zero".into()),
        "" | "op" | "ops" | "msg" | "msgs" | "pps" | "qps" | "hz" => {
            Rate::Operations(number * factor)
        }
        "b" | "bps" | "bit" | "bits" if !rest.starts_with('B') => {
            Rate::Bytes(number * factor / 8.0)
        }
        _ if in_bytes.contains('B') && bytes_in(in_bytes).is_some() => {
            Rate::Bytes(number * bytes_in(in_bytes).unwrap_or(1.0))
        }
        _ => return Err(wrong_unit(whole_unit, SYNTAX)),
    };
    let (Rate::Operations(amount) | Rate::Bytes(amount)) = rate;
    if amount > 1e13 { Err("that is too fast".into()) } else { Ok(rate) }
}

/// Parses a percentage, such as `5` or `5%`.
pub(crate) fn percent(text: &str) -> Result<f64, String> {
    const SYNTAX: &str = "a percentage such as 5 or 99.9%";
    match split(text, SYNTAX)? {
        (number, "" | "%") => Ok(number),
        (_, unit) => Err(wrong_unit(unit, SYNTAX)),
    }
}

/// Formats a number with three digits and a decimal prefix, such as `12.3M`.
pub(crate) fn brief(number: f64) -> String {
    let scales = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (scale, prefix) = scales.into_iter().find(|it| number >= it.0).unwrap_or((1.0, ""));
    let decimals = [100.0, 10.0, 1.0].iter().position(|&it| number / scale >= it).unwrap_or(3);
    let digits = format!("{:.decimals$}", number / scale);
    let digits = if decimals > 0 { digits.trim_end_matches('0') } else { &digits };
    format!("{}{prefix}", digits.trim_end_matches('.'))
}

fn bytes_in(unit: &str) -> Option<f64> {
    let unit = unit.to_lowercase();
    let mut endings = ["bytes", "byte", "ib", "b", "i"].iter();
    let prefix = endings.find_map(|it| unit.strip_suffix(it)).unwrap_or(&unit);
    let Size(bytes) = format!("1{prefix}").parse().ok().filter(|_| !prefix.ends_with('b'))?;
    prefix.chars().all(char::is_alphabetic).then_some(bytes as f64)
}

/// Splits `text` into a finite number that is not negative, and the unit after it.
fn split<'a>(text: &'a str, syntax: &str) -> Result<(f64, &'a str), String> {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && !"._eE+-".contains(c));
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    let number =
        number.replace('_', "").parse().ok().filter(|it| (0.0..f64::INFINITY).contains(it));
    Ok((number.ok_or_else(|| format!("expected {syntax}"))?, unit.trim()))
}

fn wrong_unit(unit: &str, syntax: &str) -> String {
    match unit {
        "" => format!("it has no unit; expected {syntax}"),
        _ => format!("{unit:.20?} is not a unit here; expected {syntax}"),
    }
}

pub(crate) fn count(text: &str) -> Result<u64, String> {
    // Above 2^53 a float no longer holds every whole number.
    let is_exact = |number: &f64| number.fract() == 0.0 && (0.0..=2f64.powi(53)).contains(number);
    let spelt = [("k", "e3"), ("M", "e6")]
        .iter()
        .find_map(|(prefix, power)| Some(text.strip_suffix(prefix)?.to_owned() + power));
    let scientific = || {
        spelt.as_deref().unwrap_or(text).parse().ok().filter(is_exact).map(|number| number as u64)
    };
    let count = text.parse().ok().or_else(scientific);
    count.ok_or_else(|| "expected a whole number, such as 1000 or 1e6".into())
}

/// A size in the largest binary unit that divides it, such as `4 KiB`.
pub(crate) fn bytes(count: u64) -> String {
    let power = if count == 0 { 0 } else { (count.trailing_zeros() / 10).min(3) };
    format!("{} {}", count >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_work() {
        for text in ["1500us", "1500 µs", "1.5ms", "1.5 MS", "1.5e-3s", "0.0015 seconds"] {
            assert_eq!(time(text), Ok(Duration::from_micros(1500)), "{text}");
        }
        for text in ["1536", "1_536 bytes", "1536B", "1.5K", "1.5kb", "1.5 KiB", "1.5Ki"] {
            assert_eq!(size(text), Ok(1536), "{text}");
        }
        for text in ["2000", "2e3", "2k", "2k/s", "2 kHz", "2000 ops/s", "0.002 Mops", "2k qps"] {
            assert_eq!(rate(text), Ok(Rate::Operations(2000.0)), "{text}");
        }
        for text in ["8Gbps", "8 Gb/s", "8 Gbit/s", "8gbps", "8000 mbps", "0.008Tbps", "1e9 B/s"] {
            assert_eq!(rate(text), Ok(Rate::Bytes(1e9)), "{text}");
        }
        for text in ["1MB/s", "1 MiB/s", "1MBps"] {
            assert_eq!(rate(text), Ok(Rate::Bytes(1048576.0)), "{text}");
        }
    }

    #[test]
    fn counts_may_be_scientific_but_must_be_whole() {
        assert_eq!(count("1e6"), Ok(1_000_000));
        assert_eq!([count("2.5E3"), count("2.5k")], [Ok(2500), Ok(2500)]);
        assert_eq!(count("18446744073709551615"), Ok(u64::MAX));
        for text in ["", "-1", "1.5", "1e-1", "1e30", "inf", "nan", "12abc"] {
            assert!(count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn others_are_refused() {
        for text in ["", "200", "-1s", "2K", "1e30s", "nan", "inf", "1 parsec"] {
            assert!(time(text).is_err(), "{text}");
        }
        for text in ["", "0.5", "4 ms", "-1", "1e30", "4Q"] {
            assert!(size(text).is_err(), "{text}");
        }
        for text in ["", "0", "5ms", "5/min", "1e30", "fast"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn brief_numbers_keep_three_digits() {
        assert_eq!(
            [0.0, 0.25, 100.0, 1234.0, 2e7].map(brief),
            ["0", "0.25", "100", "1.23k", "20M"]
        );
    }
}
