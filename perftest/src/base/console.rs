//! What both tools do at the terminal: print, and end.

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
        // One write, so that the lines of two sides on one terminal do not mix. There is nowhere
        // to report that it failed.
        let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
    }
}

/// Turns notes and error messages off, or on again.
pub(crate) fn set_quiet(is_quiet: bool) {
    QUIET.store(is_quiet, Ordering::Relaxed);
}

pub(crate) fn is_quiet() -> bool {
    QUIET.load(Ordering::Relaxed)
}

/// Reports how a tool ended. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn exit_code(outcome: ucp::Result<()>) -> ExitCode {
    match outcome {
        Err(error) if !is_closed_pipe(&error) => {
            note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Reports a bad command line, with the status that `clap` gives to those that it finds.
pub(crate) fn usage_error(error: &Error) -> ExitCode {
    note(format_args!("error: {error}"));
    ExitCode::from(2)
}

pub(crate) fn is_closed_pipe(error: &ucp::Error) -> bool {
    *error == closed_pipe().into()
}

/// The end of a message about a `word` that is not among `choices`.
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
