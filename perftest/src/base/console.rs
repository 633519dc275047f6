//! Printing, and the exit codes of both tools.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use ucs::{Error, Result, error};

static QUIET: AtomicBool = AtomicBool::new(false);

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
    if !is_quiet() {
        // A single write keeps two processes' lines from mixing. A failure cannot be reported.
        let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
    }
}

pub(crate) fn set_quiet(is_quiet: bool) {
    QUIET.store(is_quiet, Ordering::Relaxed);
}

pub(crate) fn is_quiet() -> bool {
    QUIET.load(Ordering::Relaxed)
}

/// Prints any error, and returns the exit code. A closed pipe, as after `head`, is a success.
pub(crate) fn exit_code(outcome: ucp::Result<()>) -> ExitCode {
    match outcome {
        Err(error) if !is_closed_pipe(&error) => {
            note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Reports a bad command line, with the exit code that `clap` uses.
pub(crate) fn usage_error(error: &Error) -> ExitCode {
    note(format_args!("error: {error}"));
    ExitCode::from(2)
}

pub(crate) fn is_closed_pipe(error: &ucp::Error) -> bool {
    *error == closed_pipe().into()
}

/// Lists the `choices` for an error message, and suggests the one nearest to `word`.
pub(crate) fn suggest_choices(word: &str, choices: &[&str]) -> String {
    let list = if choices.is_empty() { "none".to_owned() } else { choices.join(", ") };
    match ucs::suggest(word, choices.iter().copied()) {
        Some(close) if close != word => format!("did you mean {close}? The choices: {list}"),
        _ => format!("the choices: {list}"),
    }
}

fn closed_pipe() -> Error {
    error!(Cancelled, "its standard output was closed")
}
