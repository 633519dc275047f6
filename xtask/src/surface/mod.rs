//! Compares the C names, flags and settings with the lists that are recorded in `surface/`.
//!
//! Each line is one promise: removing a line breaks programs, and adding one does not.

mod tools;

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};

use crate::header::Header;
use crate::process::{build_tools, root};

type Listing = BTreeSet<String>;

/// The choices for a run.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Add what is new to the lists. Nothing is removed.
    #[arg(long)]
    record: bool,
}

pub(crate) fn test(options: &Options) -> Result<()> {
    let tools = build_tools()?;
    let listings = [
        ("libucp", c_listing()?),
        ("settings", tools::settings(&tools)?),
        ("ucx-info", tools::flags(&tools.join("ucx-info"))?),
        ("ucx-perftest", tools::flags(&tools.join("ucx-perftest"))?),
    ];

    let (mut gone, mut new) = (0, 0);
    for (name, current) in listings {
        let path = root().join(format!("surface/{name}.txt"));
        let text = fs::read_to_string(&path).with_context(|| format!("no {}", path.display()))?;
        let recorded: Listing = text.lines().map(String::from).collect();
        println!("{name}: {} lines", current.len());
        gone += recorded.difference(&current).inspect(|line| println!("  - {line}")).count();
        if options.record {
            let lines = recorded.union(&current).map(|line| format!("{line}\n"));
            fs::write(&path, lines.collect::<String>())?;
        } else {
            new += current.difference(&recorded).inspect(|line| println!("  + {line}")).count();
        }
    }
    ensure!(
        gone == 0,
        "lines that have gone or changed: {gone}. Restore them. If no program can tell the \
         difference, delete them from surface/ and say why in the commit"
    );
    ensure!(new == 0, "lines that are new: {new}. Hide them, or promise them with --record");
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
