//! The syntax of `ucx.conf`.
//!
//! A line is blank, a comment, `[a section]` or `NAME=value`. A line that names a property of the
//! machine is a condition: unless the property matches the pattern, the rest of the section is
//! skipped. There are no escapes, since a backslash has a meaning in `UCX_TLS`.

use super::machine::Property;
use crate::system::matches_glob;
use crate::{Result, error};

/// An assignment that applies to this machine.
#[derive(Debug, PartialEq)]
pub(super) struct Line<'a> {
    pub(super) number: usize,
    pub(super) name: &'a str,
    pub(super) value: &'a str,
}

/// The text of a file that someone has edited: UTF-8, or UTF-16 with a byte-order mark. Every line
/// ending becomes `\n`, and every undecodable byte U+FFFD, which does no harm in a comment.
///
/// ```
/// assert_eq!(ucs::config::decode(b"\xef\xbb\xbfa\r\nb\rc"), "a\nb\nc");
/// ```
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// The assignments of the file at `path` that apply to the machine that `machine` describes.
pub(super) fn parse<'a>(
    path: &str,
    text: &'a str,
    machine: impl Fn(Property) -> String,
) -> Result<Vec<Line<'a>>> {
    let mut lines = Vec::new();
    let mut applies = true;
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        let invalid = |reason| {
            let line = line.replace('\t', " ").replace(char::is_control, "?");
            error!(InvalidParam, "{path}:{number}: {reason} in {line:.80}")
        };
        if is_blank_or_comment(line) {
            continue;
        }
        if line.starts_with('[') {
            if !without_comment(line).ends_with(']') {
                return Err(invalid("expected ] after the name of the section"));
            }
            applies = true;
            continue;
        }
        let (name, value) = split_assignment(line).ok_or_else(|| invalid("expected NAME=value"))?;
        let value = unquote(value).ok_or_else(|| invalid("expected a quote to end the value"))?;
        match Property::named(name) {
            Some(property) => applies = applies && matches_glob(value, &machine(property)),
            None if applies => lines.push(Line { number, name, value }),
            None => {}
        }
    }
    Ok(lines)
}

/// What to write after `=` for [`parse`] to read `value`, if anything will do.
pub(super) fn quote(value: &str) -> Option<String> {
    ["", "\"", "'"]
        .into_iter()
        .map(|mark| format!("{mark}{value}{mark}"))
        .find(|text| !text.contains(['\n', '\r']) && unquote(text) == Some(value))
}

fn split_assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let exported = name.strip_prefix("export").filter(|rest| rest.starts_with(char::is_whitespace));
    let name = exported.unwrap_or(name).trim();
    (!name.is_empty()).then_some((name, value))
}

fn unquote(text: &str) -> Option<&str> {
    let trimmed = text.trim();
    let Some(mark @ ('"' | '\'')) = trimmed.chars().next() else {
        return Some(without_comment(text).trim_start());
    };
    let inner = &trimmed[1..];
    let mut ends = inner.match_indices(mark).map(|(end, _)| end);
    ends.find(|&end| is_blank_or_comment(inner[end + 1..].trim_start())).map(|end| &inner[..end])
}

/// A comment that follows something must have a blank before it.
fn without_comment(text: &str) -> &str {
    let mut marks = text.match_indices(['#', ';']).map(|(start, _)| &text[..start]);
    marks.find(|before| before.ends_with(char::is_whitespace)).unwrap_or(text).trim_end()
}

fn is_blank_or_comment(text: &str) -> bool {
    text.is_empty() || text.starts_with(['#', ';'])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Result<Vec<(&str, &str)>> {
        let machine = |property| match property {
            Property::CpuVendor => "AMD".into(),
            Property::CpuModel => "Milan".into(),
            Property::ProductName => "Box 12".into(),
        };
        Ok(parse("f", text, machine)?.iter().map(|line| (line.name, line.value)).collect())
    }

    #[test]
    fn what_editors_and_shells_write_is_read() {
        let text = "# note\r\n\r\n\tA\t= 1 ; note\r\n; note\nexport B=\"x # y\" # note\nC='a'\r\
                    D=a#b;c=d\nE= # nothing\nF=\\rc";
        let expected =
            [("A", "1"), ("B", "x # y"), ("C", "a"), ("D", "a#b;c=d"), ("E", ""), ("F", "\\rc")];
        assert_eq!(read(&decode(text.as_bytes())).unwrap(), expected);
    }

    #[test]
    fn byte_order_marks_are_obeyed() {
        let text = "\u{feff}A=é";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            assert_eq!(decode(bytes), "A=é");
        }
    }

    #[test]
    fn a_section_applies_if_all_its_conditions_hold() {
        let text = "[a]\nCPU vendor=Intel\nCPU model=Milan\nA=1\n\
                    [b] # note\nCPU model=M*\nProduct name=Box [0-9]?\nB=2\n\
                    [c]\nCPU model=Rome\nC=3\n[d]\nD=4";
        assert_eq!(read(text).unwrap(), [("B", "2"), ("D", "4")]);
    }

    #[test]
    fn a_syntax_error_gives_file_and_line() {
        for line in ["UCX_TLS tcp", "=1", "[open", "A=\"open", "A='a'b"] {
            let error = read(&format!("# note\n\n{line}")).unwrap_err().to_string();
            assert!(error.starts_with("f:3: expected") && error.ends_with(line), "{error}");
        }
    }

    #[test]
    fn a_syntax_error_repeats_no_control_character() {
        let error = read("UCX_TLS\ttcp\u{1b}[2J\0").unwrap_err();
        assert_eq!(error.message(), "f:1: expected NAME=value in UCX_TLS tcp?[2J?");
    }

    proptest! {
        #[test]
        fn a_quoted_value_reads_back(value in "[a #;=\"'\\\\\té\n]{0,8}") {
            match quote(&value) {
                Some(text) => {
                    let line = format!("A={text}\n");
                    prop_assert_eq!(read(&line).unwrap(), [("A", value.as_str())]);
                }
                None => {
                    let both_quotes = value.contains('"') && value.contains('\'');
                    prop_assert!(both_quotes || value.contains('\n'));
                }
            }
        }
    }
}
