//! The entry point of `ucx-perftest`, which picks a mode from the flags.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::base::{console, interrupt};
use crate::modes::{client, compare, server, workload};
use crate::options::arguments::normalize_arguments;
use crate::options::{Arguments, Batch, Role};

/// Runs `ucx-perftest` with this process's arguments.
pub fn main() -> ExitCode {
    let words = normalize_arguments(env::args_os());
    let arguments = Arguments::try_parse_from(&words).unwrap_or_else(|error| {
        let odd = |word: &OsString| Some((ucs::config::odd_space(word.to_str()?)?, word.clone()));
        if let Some((cause, word)) = words.iter().find_map(odd).filter(|_| error.use_stderr()) {
            console::note(format_args!("note: of {word:?}: {cause}"));
        }
        error.exit()
    });
    console::set_quiet(arguments.flags.quiet);
    let program = words.first().map(PathBuf::from).unwrap_or_default();
    match arguments.role(&program).and_then(|role| arguments.check_json(&role).map(|()| role)) {
        Ok(Role::Client(host)) => match Batch::read(&arguments, words) {
            Ok(batch) => interrupt::exit_code(client::run(&arguments, host, &batch)),
            Err(error) => console::usage_error(&error),
        },
        Ok(Role::Server(ip)) => server::listen(&arguments, ip),
        Ok(Role::OwnPeer) => server::serve_parent(),
        Ok(Role::Rank) => workload::main(&arguments),
        Ok(Role::OwnRank) => workload::follow_parent(),
        Ok(Role::Compare) => compare::main(&arguments.comparison, arguments.html.as_deref()),
        Ok(Role::Manual) => {
            console::exit_code(arguments.manuals.print(Arguments::command()).map_err(Into::into))
        }
        Err(error) => console::usage_error(&error),
    }
}
