//! The server, which runs a client's tests until that client says goodbye.
#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::process::ExitCode;

use ucp::{Config, Context, Result};

use crate::base::{Layer, affinity, console};
use crate::control::network::Listener;
use crate::control::{Control, Request, own_peer};
use crate::modes::scenario;
use crate::modes::session::Setup;
use crate::options::Arguments;
use crate::options::selection::silence_warnings;

/// Serves the first client to come, on `ip` or on every address, or else one client after another.
pub(crate) fn listen(arguments: &Arguments, ip: Option<IpAddr>) -> ExitCode {
    let mut port = arguments.port();
    loop {
        let mut has_client = false;
        let await_client = |config: &Config| {
            affinity::pin(&arguments.cpus)?;
            // Report bad settings now, before a client connects.
            Context::builder().config(config.clone()).build()?;
            // The port is closed while a client is served, since a second would disturb its figures.
            let listener = Listener::bind(ip, port, arguments.ipv6_only);
            let listener = listener.map_err(|error| error.context("-p"))?;
            port = listener.port()?;
            console::note(format_args!("Waiting for a client on port {port}"));
            Ok(listener.accept().inspect(|_| has_client = true)?)
        };
        let status = serve(await_client, |Request { parameters, cpus }| {
            cpus.clone_from(&arguments.cpus);
            // The two hosts may have different names for their devices.
            if parameters.test.layer == Layer::Transport && arguments.flags.device.is_some() {
                parameters.device.clone_from(&arguments.flags.device);
            }
        });
        if !(arguments.keep_listening && has_client) {
            return status;
        }
    }
}

pub(crate) fn serve_parent() -> ExitCode {
    serve(|_| Ok(own_peer::accept()?), |_| {})
}

/// `amend` puts this side's own flags into each request.
fn serve(
    await_client: impl FnOnce(&Config) -> Result<(Control, Request)>,
    amend: impl Fn(&mut Request),
) -> ExitCode {
    let accepted =
        Config::from_env().map_err(Into::into).and_then(|it| Ok((await_client(&it)?, it)));
    let ((mut control, mut request), mut config) = match accepted {
        Ok(accepted) => accepted,
        Err(error) => return console::exit_code(Err(error)),
    };
    // The warnings were shown already: by this server before it listened, or by the parent.
    silence_warnings(&mut config);

    let mut status = ExitCode::SUCCESS;
    loop {
        amend(&mut request);
        let outcome = run_test(&mut control, request, &config);
        let has_failed = outcome.is_err();
        if has_failed {
            status = console::exit_code(outcome);
        }
        request = match control.next_request() {
            Ok(Some(request)) => request,
            Err(error) if !has_failed => return console::exit_code(Err(error.into())),
            // An error here is the cause or the result of the failure that was just reported.
            Ok(None) | Err(_) => return status,
        };
    }
}

fn run_test(control: &mut Control, request: Request, config: &Config) -> Result<()> {
    let Request { parameters, cpus } = request;
    let prepare = |control: &mut Control| {
        affinity::pin(&cpus)?;
        let setup = Setup::open(parameters, config.clone())?;
        Ok((setup.exchange_locations(control)?, setup))
    };
    let (placement, setup) = prepare(control).map_err(|error| control.fail(error))?;
    if setup.parameters.in_scenario {
        return scenario::respond(&setup, control, &placement).map_err(|error| control.fail(error));
    }
    setup.run(control, &placement, &cpus, None)
}
