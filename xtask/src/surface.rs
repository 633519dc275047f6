//! Checks that every C name, flag and setting of the release still exists. The released commit has
//! the lists, in its `surface/`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::header::Header;
use crate::process::{build_tools, output, root};
use crate::released::COMMIT;

type Listing = BTreeSet<String>;

pub(crate) fn test() -> Result<()> {
    let tools = build_tools()?;
    let listings = [
        ("libucp", c_listing()?),
        ("settings", settings(&tools)?),
        ("ucx-info", flags(&tools.join("ucx-info"))?),
        ("ucx-perftest", flags(&tools.join("ucx-perftest"))?),
    ];

    for (name, current) in listings {
        let mut git = Command::new("git");
        git.current_dir(root()).args(["show", &format!("{COMMIT}:surface/{name}.txt")]);
        let released = output(git)?;
        let gone: Vec<_> = released.lines().filter(|line| !current.contains(*line)).collect();
        ensure!(gone.is_empty(), "{name} has lost what the release promised: {gone:?}");
        println!("{name}: all {} names of the release are there", released.lines().count());
    }
    Ok(())
}

/// Lists the header's names. `client-test` compares their values and layouts with UCX's.
fn c_listing() -> Result<Listing> {
    let header = Header::generate()?;
    let functions = header.functions().map(|function| format!("{}()", function.name));
    let names = header.constants().chain(header.scalars()).map(String::from);
    let fields = header
        .structures()
        .flat_map(|(name, fields)| fields.into_iter().map(move |field| format!("{name}.{field}")));
    Ok(functions.chain(names).chain(fields).collect())
}

/// Lists each flag and its values. They are read from the fish completions, which are the easiest
/// to parse.
fn flags(tool: &Path) -> Result<Listing> {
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

fn settings(tools: &Path) -> Result<Listing> {
    let text = ask(&tools.join("ucx-info"), "-c")?;
    let names = text.lines().filter_map(|line| Some(line.split_once('=')?.0));
    Ok(names.filter(|name| name.starts_with("UCX_")).map(String::from).collect())
}

fn ask(tool: &Path, flag: &str) -> Result<String> {
    let mut command = Command::new(tool);
    command.arg(flag).env_clear();
    output(command)
}
