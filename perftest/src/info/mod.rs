//! `ucx-info`: the version, the devices, the settings, and what an endpoint would use.
#![forbid(unsafe_code)]

mod devices;

use std::process::ExitCode;

use clap::{ArgGroup, Parser, ValueEnum};
use ucp::{Config, Context, Features, Result};
use ucs::{OsContext, error};
use uct::Reach;

pub(crate) use self::devices::features;
use crate::{console, selection};

/// The flags that only UCX's `ucx_info` has.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("-b", "build configuration"),
    ("-y", "sizes of types"),
    ("-s", "system information"),
    ("-T", "topology"),
    ("-M", "memory copy bandwidth"),
    ("-a", "hidden settings"),
    ("-C", "commenting out defaults"),
    ("-p", "context information"),
    ("-w", "worker information"),
    ("-m", "allocation information"),
    ("-N", "endpoints per node"),
    ("-D", "device types"),
    ("-A", "endpoints by socket address"),
    ("-6", "endpoints by socket address"),
];

/// Shows the transports, the settings, and what an endpoint would use.
#[derive(Debug, Parser)]
#[command(name = "ucx-info", arg_required_else_help = true, args_override_self = true)]
#[command(group = ArgGroup::new("topic").required(true).multiple(true))]
#[command(group = ArgGroup::new("config").args(["settings", "documented"]).multiple(true))]
struct Arguments {
    /// Show the version
    #[arg(short = 'v', group = "topic")]
    version: bool,
    /// Show each device, its capabilities and its plugin file, and why the others are not used
    #[arg(short = 'd', group = "topic")]
    devices: bool,
    /// Show the settings in force, in the form of ucx.conf
    #[arg(short = 'c', group = "topic")]
    settings: bool,
    /// Show the settings with their documentation
    #[arg(short = 'f', group = "topic")]
    documented: bool,
    /// Show an endpoint's lanes and thresholds, and why the other transports are not used
    #[arg(short = 'e', group = "topic")]
    endpoint: bool,

    /// With -d, show this transport only
    #[arg(short = 't', value_name = "NAME", requires = "devices")]
    transport: Option<String>,
    /// With -c, show the settings whose names hold this text
    #[arg(short = 'F', value_name = "TEXT", requires = "config")]
    filter: Option<String>,
    /// With -e, where the peer is
    #[arg(short = 'P', default_value = "self")]
    peer: Placement,
    /// With -e, the features: t tags, m active messages, r put and get, a atomics, w wake-up
    #[arg(short = 'u', value_name = "LETTERS", default_value = "tmra", value_parser = letters)]
    features: Features,
    /// With -e, the expected number of endpoints
    #[arg(short = 'n', value_name = "COUNT", default_value = "1")]
    endpoints: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Placement {
    /// The worker itself
    #[value(name = "self")]
    Itself,
    /// Another worker on this host
    Intra,
    /// A worker that only the network reaches
    Inter,
}

/// Runs `ucx-info` with this process's arguments.
pub fn main() -> ExitCode {
    console::conclude(run(&console::parse(UNSUPPORTED)))
}

fn run(arguments: &Arguments) -> Result<()> {
    if arguments.version {
        let (version, abi) = (env!("CARGO_PKG_VERSION"), uct::abi::VERSION);
        console::print(format!(
            "# Library version: {version} (ucx-rs)\n# Plugin ABI version: {abi}\n"
        ))?;
    }
    if arguments.devices {
        console::print(devices::describe(Config::from_env()?, arguments.transport.as_deref())?)?;
    }
    if arguments.settings || arguments.documented {
        print_settings(arguments)?;
    }
    if arguments.endpoint {
        print_endpoint(arguments)?;
    }
    Ok(())
}

fn print_settings(arguments: &Arguments) -> Result<()> {
    let config = Config::from_env()?;
    let mut settings = ucp::settings(&config)?;
    if let Some(text) = &arguments.filter {
        settings.retain(|setting| format!("UCX_{}", setting.name).contains(&text.to_uppercase()));
        if settings.is_empty() {
            return Err(
                error!(InvalidParam, "no setting's name holds {text:?}; -c lists them").into()
            );
        }
    }
    let mut text = Vec::new();
    config.print(&settings, arguments.documented, &mut text).or_cannot("print the settings")?;
    console::print(text)?;

    // The values are shown as they were given, which is most needed when one is wrong. Making a
    // context is what checks them.
    match Context::builder().config(config).build() {
        Err(error) if error.status() == ucs::Status::InvalidParam => Err(error),
        _ => Ok(()),
    }
}

fn print_endpoint(arguments: &Arguments) -> Result<()> {
    let mut config = Config::from_env()?;
    let builder =
        Context::builder().features(arguments.features).expected_endpoints(arguments.endpoints);
    let context = builder.clone().config(config.clone()).build()?;
    let worker = context.worker()?;
    let peer = match arguments.peer {
        Placement::Itself => None,
        Placement::Intra => Some(context.worker()?),
        Placement::Inter => {
            let network =
                context.resources().iter().filter(|it| it.capabilities.reach == Reach::Network);
            if network.clone().next().is_none() {
                let advice = "-d says why each is left out";
                return Err(error!(NoDevice, "-P inter needs a network device; {advice}").into());
            }
            selection::restrict(&mut config, network);
            Some(builder.config(config).build()?.worker()?)
        }
    };
    let endpoint = worker.connect(peer.as_ref().unwrap_or(&worker).address())?;
    let report = endpoint.report()?;
    endpoint.abort();
    Ok(console::print(report.to_string())?)
}

fn letters(text: &str) -> Result<Features, String> {
    let feature = |letter| match letter {
        't' => Ok(Features::TAG),
        'm' => Ok(Features::AM),
        'r' => Ok(Features::RMA),
        'a' => Ok(Features::ATOMIC),
        'w' => Ok(Features::WAKEUP),
        // Error handling, which is always on.
        'e' => Ok(Features::empty()),
        _ => Err(format!("the feature '{letter}' is not supported; the choices: t, m, r, a, w, e")),
    };
    text.chars().map(feature).collect()
}
