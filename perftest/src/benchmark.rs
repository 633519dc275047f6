//! `ucx-perftest`: becoming a client, a server, or both.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use ucp::{Config, Context, Result};

use crate::arguments::{Arguments, Role, UNSUPPORTED};
use crate::catalog::Layer;
use crate::control::network::{self, Listener};
use crate::control::own_peer::{self, OwnPeer};
use crate::control::{Control, Message};
use crate::driver::Part;
use crate::parameters::Parameters;
use crate::selection::silence_warnings;
use crate::session::Session;
use crate::{affinity, console};

/// Runs `ucx-perftest` with this process's arguments.
pub fn main() -> ExitCode {
    let arguments: Arguments = console::parse(UNSUPPORTED);
    if arguments.quiet {
        console::be_quiet();
    }
    console::conclude(run(&arguments))
}

/// Each role pins itself before it makes a context, so that its memory is near its CPU. A client
/// opens its session first, so that a fault on its own side does not use up a server.
fn run(arguments: &Arguments) -> Result<()> {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let config = Config::from_env()?;
    match arguments.role(&program)? {
        Role::Alone(test) => {
            let [ours, theirs] = affinity::pair(&arguments.cpus)?;
            // Trying the peer's CPU here reports a bad one before there is a peer to stop.
            affinity::pin(&[ours, theirs])?;
            affinity::pin(&[ours])?;
            let session = Session::open(arguments.parameters(test), config)?;
            lead(session, &mut OwnPeer::start(theirs)?.control, arguments)
        }
        Role::Client(test, host) => {
            affinity::pin(&arguments.cpus)?;
            let session = Session::open(arguments.parameters(test), config)?;
            let mut control = network::connect(host, arguments.port(), arguments.ipv6_only)?;
            lead(session, &mut control, arguments)
        }
        Role::Server(ip) => {
            affinity::pin(&arguments.cpus)?;
            let (control, parameters) = await_client(ip, arguments, &config)?;
            follow(control, parameters, config)
        }
        Role::OwnPeer => {
            affinity::pin(&arguments.cpus)?;
            let (control, parameters) = own_peer::accept()?;
            follow(control, parameters, config)
        }
    }
}

fn lead(session: Session, control: &mut Control, arguments: &Arguments) -> Result<()> {
    control.send(&Message::Request(session.parameters().clone()))?;
    session.run(control, Part::Lead(arguments.schedule(), arguments.style()))
}

fn await_client(
    ip: Option<IpAddr>,
    arguments: &Arguments,
    config: &Config,
) -> Result<(Control, Parameters)> {
    // Bad settings show now, and not when a client has come.
    Context::builder().config(config.clone()).build()?;
    let listener = Listener::bind(ip, arguments.port(), arguments.ipv6_only)?;
    console::note(format_args!("Waiting for a client on port {}", listener.port()?));
    let (control, mut parameters) = listener.accept()?;
    // Two hosts need not have the same name for their ends of a link.
    if parameters.test.layer == Layer::Transport && arguments.device.is_some() {
        parameters.device.clone_from(&arguments.device);
    }
    Ok((control, parameters))
}

fn follow(mut control: Control, parameters: Parameters, mut config: Config) -> Result<()> {
    // A server has warned before it listened, and an own peer has its parent's settings.
    silence_warnings(&mut config);
    let session = Session::open(parameters, config).map_err(|error| control.fail(error))?;
    session.run(&mut control, Part::Follow)
}
