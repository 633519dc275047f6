//! `ucx-perftest`: becoming a client or a server.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::arguments::batch::Batch;
use crate::arguments::{Arguments, Role, respell};
use crate::{client, console, server};

/// Runs `ucx-perftest` with this process's arguments.
pub fn main() -> ExitCode {
    let words = respell(env::args_os());
    let arguments = Arguments::parse_from(&words);
    console::set_quiet(arguments.flags.quiet);
    let program = words.first().map(PathBuf::from).unwrap_or_default();
    match arguments.role(&program) {
        Ok(Role::Client(host)) => match Batch::read(&arguments, words) {
            Ok(batch) => console::conclude(client::run(&arguments, host, &batch)),
            Err(error) => console::refuse(&error),
        },
        Ok(Role::Server(ip)) => server::listen(&arguments, ip),
        Ok(Role::OwnPeer) => server::serve_parent(),
        Err(error) => console::refuse(&error),
    }
}
