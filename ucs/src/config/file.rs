//! The syntax of `ucx.conf`.
//!
//! A line is blank, a comment, `[a section]`, `NAME=value` or `NAME: value`. A line that names a
//! property of the machine is a condition: unless the property matches the pattern, the rest of the
//! section is skipped. An unknown property never matches. There are no escapes, since a backslash has
//! a meaning in `UCX_TLS`.
//!
//! As in UCX, any other line is skipped, unless it is indented: it then replaces the value above.

use encoding_rs::UTF_8;

use super::machine::Property;
use crate::system::matches_glob;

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
    let (text, encoding, _) = UTF_8.decode(bytes);
    // A shell that appends a newline to a UTF-16 file leaves half a code unit, which is dropped.
    let has_odd_byte = encoding != UTF_8 && bytes.len() % 2 == 1;
    let text = text.strip_suffix('\u{fffd}').filter(|_| has_odd_byte).unwrap_or(&text);
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Names the first character of `text` that looks like a blank, or like nothing, but is neither.
/// Text that was copied from a web page often has one.
///
/// ```
/// assert!(ucs::config::odd_space("-t\u{a0}get").unwrap().contains("no-break space"));
/// ```
pub fn odd_space(text: &str) -> Option<String> {
    text.chars().find_map(|character| {
        let name = match character {
            '\u{a0}' | '\u{2007}' | '\u{202f}' => "a no-break space",
            '\u{200b}' | '\u{2060}' | '\u{feff}' => "a zero-width space",
            _ if character.is_whitespace() && !character.is_ascii() => "an unusual space",
            _ => return None,
        };
        Some(format!("it holds {name} (U+{:04X}), which has to be retyped", character as u32))
    })
}

/// The assignments of the file at `path` that apply to the machine that `machine` describes. Each
/// line that makes no sense adds to `warnings`.
pub(super) fn parse<'a>(
    path: &str,
    text: &'a str,
    machine: impl Fn(Property) -> String,
    warnings: &mut Vec<String>,
) -> Vec<Line<'a>> {
    let (mut lines, mut applies, mut above) = (Vec::new(), true, None);
    let mut is_in_section = false;
    for (number, whole) in (1..).zip(text.lines()) {
        let line = whole.trim();
        let mut warn = |remark: &str| {
            let cause = odd_space(whole).map(|it| format!(" ({it})")).unwrap_or_default();
            warnings.push(format!("{path}:{number}: {remark}: {line:.80}{cause}"));
        };
        if is_blank_or_comment(line) {
            continue;
        }
        if line.starts_with('[') && line.contains(']') {
            (applies, above, is_in_section) = (true, None, true);
            continue;
        }
        let assignment = split_assignment(line);
        let is_known = |name| is_setting(name) || Property::named(name).is_some();
        let continues = above.is_some() && whole.starts_with(char::is_whitespace);
        let (name, value) = match (assignment, above) {
            (Some((name, value)), _) if is_known(name) => (name, value),
            (Some((name, _)), _)
                if is_in_section && is_condition(name) && (!continues || line.contains('=')) =>
            {
                if applies {
                    let known = Property::names();
                    warn(&format!(
                        "skipping the rest of the section, since this condition is none of {known}"
                    ));
                }
                (applies, above) = (false, None);
                continue;
            }
            (_, Some(name)) if continues => {
                warn(&format!("this indented line replaces the value of {name}"));
                (name, line)
            }
            _ => {
                above = None;
                if applies || line.starts_with('[') {
                    warn("ignoring a line that is neither UCX_NAME=value nor [a section]");
                }
                continue;
            }
        };
        above = Some(name);
        let value = unquote(value).unwrap_or_else(|| without_comment(value).trim_start());
        match Property::named(name) {
            Some(property) => applies = applies && matches_glob(value, &machine(property)),
            None if applies => lines.push(Line { number, name, value }),
            None => {}
        }
    }
    lines
}

/// Quotes `value` so that [`parse`] reads it back. Returns `None` if no quoting can do that.
pub(super) fn quote(value: &str) -> Option<String> {
    ["", "\"", "'"]
        .into_iter()
        .map(|mark| format!("{mark}{value}{mark}"))
        .find(|text| !text.contains(['\n', '\r']) && unquote(text) == Some(value))
}

fn split_assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once(['=', ':'])?;
    let exported = name.strip_prefix("export").filter(|rest| rest.starts_with(char::is_whitespace));
    Some((exported.unwrap_or(name).trim(), value))
}

/// An application's prefix may stand before `UCX_`.
fn is_setting(name: &str) -> bool {
    name.starts_with("UCX_") || name.contains("_UCX_")
}

/// Whether an unknown name is meant as a property, and is not a setting with a faulty prefix.
fn is_condition(name: &str) -> bool {
    let upper = name.to_uppercase();
    name.starts_with(char::is_alphabetic) && !upper.contains("UCX") && !super::ucx::has(&upper)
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

    fn read(text: &str) -> Vec<(&str, &str)> {
        let (pairs, warnings) = read_with_warnings(text);
        assert_eq!(warnings, [""; 0]);
        pairs
    }

    fn read_with_warnings(text: &str) -> (Vec<(&str, &str)>, Vec<String>) {
        let machine = |property| match property {
            Property::CpuVendor => "AMD".into(),
            Property::CpuModel => "Milan".into(),
            Property::ProductName => "Box 12".into(),
        };
        let mut warnings = Vec::new();
        let lines = parse("f", text, machine, &mut warnings);
        (lines.iter().map(|line| (&line.name["UCX_".len()..], line.value)).collect(), warnings)
    }

    #[test]
    fn what_editors_and_shells_write_is_read() {
        let text = "# note\r\n\r\n\tUCX_A\t= 1 ; note\r\n; note\nexport UCX_B=\"x # y\" # note\n\
                    UCX_C='a'\rUCX_D=a#b;c=d\n  UCX_E= # nothing\nUCX_F=\\rc";
        let expected =
            [("A", "1"), ("B", "x # y"), ("C", "a"), ("D", "a#b;c=d"), ("E", ""), ("F", "\\rc")];
        assert_eq!(read(&decode(text.as_bytes())), expected);
    }

    #[test]
    fn byte_order_marks_are_obeyed() {
        let text = "\u{feff}A=é";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            assert_eq!(decode(bytes), "A=é");
        }
        assert_eq!(decode(&[&little[..], b"\n"].concat()), "A=é");
        assert_eq!(decode(b"# caf\xe9\nA=1"), "# caf\u{fffd}\nA=1");
    }

    #[test]
    fn a_section_applies_if_all_its_conditions_hold() {
        let text = "[a]\nCPU vendor=Intel\nCPU model=Milan\nUCX_A=1\n\
                    [b] # note\nCPU model=m*\nProduct name=Box [0-9]?\nUCX_B=2\n\
                    [c]\nCPU model=Rome\nUCX_C=3\n[d]\nUCX_D=4";
        assert_eq!(read(text), [("B", "2"), ("D", "4")]);
    }

    #[test]
    fn a_condition_is_read_in_any_case_and_with_any_space() {
        assert_eq!(read("[a]\ncpu\u{a0}VENDOR\u{a0}=\u{a0}amd\nUCX_A=1"), [("A", "1")]);
    }

    #[test]
    fn an_unknown_condition_never_holds() {
        for condition in ["Architecture=aarch64", "ARCH: arm", "CPU vendor=AMD\n  Kernel=6.*"] {
            let text = format!("[a]\n{condition}\nUCX_A=1\n[b]\nTLS=tcp\nUCX_B=2");
            let (pairs, warnings) = read_with_warnings(&text);
            assert_eq!(pairs, [("B", "2")]);
            assert!(warnings[0].contains("skipping the rest") && warnings[0].contains("CPU model"));
        }
    }

    #[test]
    fn a_warning_names_a_space_that_cannot_be_seen() {
        let (_, warnings) = read_with_warnings("\u{200b}UCX_A=1");
        assert!(warnings[0].contains("zero-width space (U+200B)"), "{warnings:?}");
    }

    #[test]
    fn what_ucx_reads_means_the_same() {
        let text = "[a] remark\nUCX_A: intra:1\nUCX_B=\"open\nUCX_C='a'b ; note";
        assert_eq!(read(text), [("A", "intra:1"), ("B", "\"open"), ("C", "'a'b")]);
        let (pairs, warnings) = read_with_warnings("UCX_A=\n\n  intra:1");
        assert_eq!(pairs, [("A", ""), ("A", "intra:1")]);
        assert_eq!(warnings, ["f:3: this indented line replaces the value of UCX_A: intra:1"]);
    }

    #[test]
    fn a_stray_line_is_skipped_with_its_file_and_number() {
        for line in ["UCX_TLS tcp", "=1", "[open", "TLS=tcp", "Settings of our cluster"] {
            let text = format!("UCX_A=1\n\n{line}\nUCX_B=2");
            let (pairs, warnings) = read_with_warnings(&text);
            assert_eq!(pairs, [("A", "1"), ("B", "2")]);
            let [only] = &warnings[..] else { panic!("{warnings:?}") };
            assert!(only.starts_with("f:3: ignoring") && only.ends_with(line), "{only}");
        }
    }

    proptest! {
        #[test]
        fn a_quoted_value_reads_back(value in "[a #;=\"'\\\\\té\n]{0,8}") {
            match quote(&value) {
                Some(text) => {
                    let line = format!("UCX_A={text}\n");
                    prop_assert_eq!(read(&line), [("A", value.as_str())]);
                }
                None => {
                    let both_quotes = value.contains('"') && value.contains('\'');
                    prop_assert!(both_quotes || value.contains('\n'));
                }
            }
        }
    }
}
