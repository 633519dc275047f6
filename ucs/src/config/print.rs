//! Writing the settings in force as a `ucx.conf`.

use std::io;

use super::{Config, Description, file};

impl Config {
    /// Writes a `UCX_NAME=value` line for each of `known`, with the value in force. With
    /// `with_docs`, comments give its purpose, syntax, default and origin.
    ///
    /// ```
    /// use ucs::config::{Config, SETTINGS};
    ///
    /// let mut text = Vec::new();
    /// Config::default().set("CONFIG_DIR", "/run #2").print(SETTINGS, false, &mut text)?;
    /// assert_eq!(text, b"UCX_WARN_UNUSED_ENV_VARS=y\nUCX_CONFIG_DIR=\"/run #2\"\n");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn print(
        &self,
        known: &[Description],
        with_docs: bool,
        out: &mut dyn io::Write,
    ) -> io::Result<()> {
        self.print_formatted(known, with_docs, |_, value| value.trim().to_owned(), out)
    }

    /// Like [`Config::print`], with each value written as `format_value(name, value)`.
    pub(super) fn print_formatted(
        &self,
        known: &[Description],
        with_docs: bool,
        format_value: fn(&str, &str) -> String,
        out: &mut dyn io::Write,
    ) -> io::Result<()> {
        for (position, setting) in known.iter().enumerate() {
            // Several transports may declare the same setting.
            if known[..position].iter().any(|earlier| earlier.name == setting.name) {
                continue;
            }
            let (_, entry) = setting.resolve(self);
            if with_docs {
                for line in documentation(setting, entry.origin).lines() {
                    writeln!(out, "# {line}")?;
                }
            }
            assignment(setting.name, &format_value(setting.name, entry.value), out)?;
            if with_docs {
                writeln!(out)?;
            }
        }
        Ok(())
    }
}

pub(super) fn assignment(name: &str, value: &str, out: &mut dyn io::Write) -> io::Result<()> {
    match file::quote(value) {
        Some(text) => writeln!(out, "UCX_{name}={text}"),
        None => writeln!(out, "# UCX_{name} is {value:?}, which a file cannot hold"),
    }
}

fn documentation(setting: &Description, origin: &str) -> String {
    let Description { doc, syntax, default, other_names, .. } = setting;
    let default = if default.is_empty() { "(empty)" } else { default };
    let mut text = format!("{doc}\n  syntax:  {syntax}\n  default: {default}\n");
    if !other_names.is_empty() {
        text += &format!("  also:    UCX_{}\n", other_names.join(", UCX_"));
    }
    text + "  from:    " + origin
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Setting;

    #[test]
    fn printed_settings_read_back() {
        let known = [
            Setting::<u32>::new("A", "1", "Two\nlines.").or_named(&["GENERAL"]).description(),
            Setting::<String>::new("B", "", "").description(),
            Setting::<String>::new("B", "", "").description(),
            Setting::<String>::new("C", "", "").description(),
            Setting::<String>::new("D", "", "").description(),
        ];
        let mut config = Config::default();
        config.set("GENERAL", "2").set("C", "\"x\" ; y").set("D", "a\nUCX_E=b");
        for with_docs in [false, true] {
            let mut bytes = Vec::new();
            config.print(&known, with_docs, &mut bytes).unwrap();
            let text = file::decode(&bytes);
            let lines = file::parse("f", &text, |_| unreachable!(), &mut Vec::new());
            let pairs: Vec<_> = lines.iter().map(|line| (line.name, line.value)).collect();
            assert_eq!(pairs, [("UCX_A", "2"), ("UCX_B", ""), ("UCX_C", "\"x\" ; y")]);
            assert_eq!(text.contains("# Two\n# lines.\n"), with_docs);
        }
    }
}
