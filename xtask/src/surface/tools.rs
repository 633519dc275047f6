//! The flags and settings, as the tools themselves give them.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::Listing;
use crate::process::output;

/// Lists each flag and its values. They are read from the fish completions, which are the easiest
/// to parse.
pub(super) fn flags(tool: &Path) -> Result<Listing> {
    // Unlike a POSIX shell, fish escapes a quote within quotes.
    let script = ask(tool, "--completions=fish")?.replace("\\'", "");
    let mut words = shlex::split(&script).context("the completions are not quoted")?.into_iter();
    let (mut listing, mut flag) = (Listing::new(), String::new());
    while let Some(word) = words.next() {
        match &*word {
            "-s" | "-l" => {
                let dashes = if word == "-s" { "-" } else { "--" };
                flag = dashes.to_owned() + &words.next().unwrap_or_default();
                listing.insert(flag.clone());
            }
            "-a" => {
                let values = words.next().unwrap_or_default();
                let values = values.lines().filter_map(|line| line.split("\\t").next());
                listing.extend(values.map(|value| format!("{flag} {value}")));
            }
            "-d" => drop(words.next()),
            _ => {}
        }
    }
    Ok(listing)
}

pub(super) fn settings(tools: &Path) -> Result<Listing> {
    let text = ask(&tools.join("ucx-info"), "-c")?;
    let names = text.lines().filter_map(|line| Some(line.split_once('=')?.0));
    Ok(names.filter(|name| name.starts_with("UCX_")).map(String::from).collect())
}

fn ask(tool: &Path, flag: &str) -> Result<String> {
    let mut command = Command::new(tool);
    command.arg(flag).env_clear();
    output(command)
}
