//! `ucx-info`: the build, the machine, the devices, the settings, the library's objects, and what
//! another process is doing with them.

mod advice;
mod arguments;
mod build;
mod devices;
mod gpus;
mod key;
mod objects;
mod rdma;
mod system;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde_json::json;
use ucp::{Config, Context, Result};
use ucs::{OsContext, error};

use self::arguments::Arguments;

use crate::base::{Host, console};

/// The version of the output of `--json`. Fields may be added without changing it.
const JSON_VERSION: u32 = 1;

/// Runs `ucx-info` with this process's arguments.
pub fn main() -> ExitCode {
    console::exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    if arguments.manuals.is_given() {
        return Ok(arguments.manuals.print(Arguments::command())?);
    }
    if let Some(path) = &arguments.make_key {
        console::print(key::make(path)?)?;
    }
    if arguments.json {
        return print_json(arguments);
    }
    if arguments.version {
        console::print(build::version())?;
    }
    if arguments.build {
        console::print(build::configuration())?;
    }
    if arguments.types {
        console::print(build::type_sizes())?;
    }
    if arguments.system {
        console::print(system::describe()?)?;
    }
    if arguments.topology {
        console::print(system::topology(Path::new("/sys")))?;
    }
    if arguments.copying {
        system::print_copy_bandwidth()?;
    }
    if arguments.devices {
        let context = Context::new()?;
        console::print(devices::list(&context, arguments.transport.as_deref())?.text())?;
        console::print(advice::describe(&advice::for_this_host(Ok(&context))))?;
    }
    let Arguments { settings, documented, comments_defaults, all_settings, .. } = *arguments;
    if settings || documented || comments_defaults || all_settings {
        print_settings(arguments)?;
    }
    objects::print(&arguments.objects)?;
    arguments.pid.map_or(Ok(()), |pid| print_process(pid, arguments.prometheus))?;
    arguments.check_rdma.as_deref().map_or(Ok(()), rdma::run)?;
    if arguments.check { check() } else { Ok(()) }
}

fn check() -> Result<()> {
    let findings = advice::for_this_host(Context::new().as_ref());
    match &findings[..] {
        [] => console::print("# Nothing was found that will hurt on this host\n")?,
        findings => console::print(advice::describe(findings))?,
    }
    refuse_any(&findings)
}

fn refuse_any(findings: &[advice::Finding]) -> Result<()> {
    match findings.len() {
        0 => Ok(()),
        count => Err(error!(Rejected, "problems on this host: {count}").into()),
    }
}

fn print_json(arguments: &Arguments) -> Result<()> {
    let mut document = json!({ "format": "ucx-info", "version": JSON_VERSION });
    let mut findings = Vec::new();
    if let Some(pid) = arguments.pid {
        document["pid"] = pid.into();
        document["workers"] = json!(ucp::counters::inspect(pid)?);
    }
    if arguments.devices || arguments.check {
        let context = Context::new();
        findings = advice::for_this_host(context.as_ref());
        document["host"] = json!(Host::this());
        document["problems"] = json!(findings);
        if arguments.devices {
            devices::list(&context?, arguments.transport.as_deref())?.add_to(&mut document);
        }
    }
    console::print(format!("{document:#}\n"))?;
    if arguments.check { refuse_any(&findings) } else { Ok(()) }
}

fn print_settings(arguments: &Arguments) -> Result<()> {
    let config = Config::from_env()?;
    let (mut settings, mut seen) = (ucp::settings(&config)?, HashSet::new());
    settings.retain(|setting| seen.insert(setting.name));
    if let Some(text) = &arguments.filter {
        settings.retain(|setting| format!("UCX_{}", setting.name).contains(&text.to_uppercase()));
        if settings.is_empty() {
            return Err(
                error!(InvalidParam, "no setting's name holds {text:?}; -c lists them").into()
            );
        }
    }
    for setting in settings {
        let mut bytes = Vec::new();
        config.print(&[setting], arguments.documented, &mut bytes).or_cannot("print a setting")?;
        let is_default = config.in_force(&setting).value.trim() == setting.default;
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let is_muted = arguments.comments_defaults && is_default && line.starts_with(b"UCX_");
            console::print([if is_muted { &b"# "[..] } else { b"" }, line].concat())?;
        }
    }

    // The values were printed unchecked, to show a wrong one too. Making a context checks them.
    match Context::builder().config(config).build() {
        Err(error) if error.status() == ucs::Status::InvalidParam => Err(error),
        _ => Ok(()),
    }
}

fn print_process(pid: u32, as_metrics: bool) -> Result<()> {
    let workers = ucp::counters::inspect(pid)?;
    let text = if as_metrics {
        let counters: Vec<_> = workers.iter().filter_map(|it| it.counters.clone()).collect();
        if counters.len() < workers.len() {
            console::note("warning: a worker that is not progressing has been left out");
        }
        ucp::counters::prometheus(&counters)
    } else {
        workers.iter().map(ToString::to_string).collect()
    };
    Ok(console::print(text)?)
}

/// Formats a title with labelled values under it.
fn section<L: AsRef<str>, V: Display>(
    title: &str,
    lines: impl IntoIterator<Item = (L, V)>,
) -> String {
    let lines: Vec<_> = lines.into_iter().collect();
    let width = lines.iter().map(|(label, _)| label.as_ref().len()).max().unwrap_or(0) + 2;
    let lines = lines.iter().map(|(label, value)| line(label.as_ref(), value, width));
    format!("#\n# {title}\n#\n{}", lines.collect::<String>())
}

fn line(label: impl Display, value: impl Display, width: usize) -> String {
    format!("# {label:>width$}: {value}\n")
}
