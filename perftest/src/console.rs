//! What both tools do at the terminal: read flags, print, and end.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};
use ucs::{Error, Result, error};

static QUIET: AtomicBool = AtomicBool::new(false);

/// Reads the command line, or exits. `unsupported` lists flags of UCX's tool, with their purposes.
pub(crate) fn parse<A: Parser>(unsupported: &[(&str, &str)]) -> A {
    A::try_parse().unwrap_or_else(|error| {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string);
        match unsupported.iter().find(|(known, _)| Some(*known) == flag.as_deref()) {
            Some((flag, purpose)) if error.kind() == ErrorKind::UnknownArgument => {
                let text = format!("{flag} ({purpose}) is not supported; -h lists what is\n");
                clap::Error::raw(ErrorKind::UnknownArgument, text).exit()
            }
            _ => error.exit(),
        }
    })
}

/// Writes results to standard output, at once.
pub(crate) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(text.as_ref()).and_then(|()| output.flush()).map_err(|error| {
        match error.kind() {
            io::ErrorKind::BrokenPipe => closed_pipe(),
            _ => Error::os("write to standard output", error),
        }
    })
}

/// Writes a line that is not a result to standard error.
pub(crate) fn note(text: impl Display) {
    if !QUIET.load(Ordering::Relaxed) {
        // One write, so that the lines of two sides on one terminal do not mix. There is nowhere
        // to report that it failed.
        let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
    }
}

/// Turns notes and error messages off.
pub(crate) fn be_quiet() {
    QUIET.store(true, Ordering::Relaxed);
}

/// Reports how a tool ended. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn conclude(outcome: ucp::Result<()>) -> ExitCode {
    match outcome {
        Err(error) if error != closed_pipe().into() => {
            note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// The end of a message about a `word` that is not among `choices`.
pub(crate) fn offer(word: &str, choices: &[&str]) -> String {
    let list = if choices.is_empty() { "none".to_owned() } else { choices.join(", ") };
    match ucs::suggest(word, choices.iter().copied()) {
        Some(close) if close != word => format!("did you mean {close}? The choices: {list}"),
        _ => format!("the choices: {list}"),
    }
}

fn closed_pipe() -> Error {
    error!(Cancelled, "its standard output was closed")
}
