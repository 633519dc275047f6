//! Batch files, and the tests that they and the command line make together.
//!
//! A line is a name and then flags, which come after the command line's and so override them. Each
//! test takes one line from every file.

use std::ffi::OsString;
use std::iter;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser};
use ucs::{Result, error};

use super::{Arguments, TestFlags, normalize_arguments};

const LARGEST_FILE: u64 = 1 << 20;

/// The tests of one invocation. With no batch files, the command line gives the only test.
pub(crate) struct Batch {
    command_line: Vec<OsString>,
    files: Vec<BatchFile>,
}

pub(super) struct BatchFile {
    title: String,
    lines: Vec<Line>,
}

struct Line {
    origin: String,
    name: String,
    words: Vec<OsString>,
    flags: TestFlags,
}

pub(crate) struct Job {
    /// The test's index, and the number of tests.
    pub position: (usize, usize),
    /// The name of the test's line in each file.
    pub names: Vec<String>,
    pub origins: Vec<String>,
    pub flags: TestFlags,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true, args_override_self = true)]
struct LineSyntax {
    #[command(flatten)]
    flags: TestFlags,
}

impl Batch {
    /// Reads the files, and fails on any error of syntax. `arguments` came from `command_line`.
    pub(crate) fn read(arguments: &Arguments, command_line: Vec<OsString>) -> Result<Self> {
        let files = arguments.batch_files.iter().map(PathBuf::as_path).map(BatchFile::read);
        Self::new(arguments, command_line, files.collect::<Result<_>>()?)
    }

    pub(super) fn new(
        arguments: &Arguments,
        mut command_line: Vec<OsString>,
        files: Vec<BatchFile>,
    ) -> Result<Self> {
        let lacking = files.iter().map(|file| file.lines.iter().find(|it| it.flags.test.is_none()));
        if let (None, Some(lines)) = (arguments.flags.test, lacking.collect::<Option<Vec<_>>>()) {
            let origins: Vec<_> = lines.iter().map(|line| line.origin.as_str()).collect();
            let advice = "give -t in a batch line or on the command line";
            return Err(error!(InvalidParam, "{}: no test is named; {advice}", origins.join(", ")));
        }
        // Drop `--`, after which a line's flags would be taken for hosts.
        if let Some(end) = command_line.iter().position(|word| word == "--") {
            command_line.truncate(end);
        }
        Ok(Self { command_line, files })
    }

    pub(crate) fn has_files(&self) -> bool {
        !self.files.is_empty()
    }

    pub(crate) fn titles(&self) -> Vec<String> {
        self.files.iter().map(|file| file.title.clone()).collect()
    }

    /// The width of the longest label that a test's names make, with a separator between each two.
    pub(crate) fn widest_name(&self) -> usize {
        let widest = |file: &BatchFile| file.lines.iter().map(|it| it.name.chars().count()).max();
        self.files.iter().filter_map(widest).sum::<usize>() + self.files.len().saturating_sub(1)
    }

    pub(crate) fn any_line(&self, test: impl Fn(&TestFlags) -> bool) -> bool {
        self.files.iter().flat_map(|file| &file.lines).any(|line| test(&line.flags))
    }

    pub(crate) fn len(&self) -> usize {
        self.files.iter().fold(1, |count, file| count.saturating_mul(file.lines.len()))
    }

    /// The tests in order, the last file's line changing fastest.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = Job> {
        (0..self.len()).map(|index| {
            let mut rest = index;
            let pick = |file: &'_ BatchFile| {
                let line = rest % file.lines.len();
                rest /= file.lines.len();
                line
            };
            let picks: Vec<_> = self.files.iter().rev().map(pick).collect();
            let lines = iter::zip(&self.files, picks.iter().rev());
            let lines = lines.map(|(file, &pick)| &file.lines[pick]);
            let words = self.command_line.iter().chain(lines.clone().flat_map(|it| &it.words));
            Job {
                position: (index, self.len()),
                names: lines.clone().map(|line| line.name.clone()).collect(),
                origins: lines.map(|line| line.origin.clone()).collect(),
                // This cannot fail: each part has parsed alone, and no test flags conflict.
                flags: Arguments::parse_from(words).flags,
            }
        })
    }
}

impl BatchFile {
    fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &ucs::read_text(path, "batch file", LARGEST_FILE)?)
    }

    pub(super) fn parse(path: &Path, text: &str) -> Result<Self> {
        let shown = path.display();
        let lines = (1..).zip(text.lines());
        let lines = lines.filter_map(|(at, text)| Line::parse(format!("{shown}:{at}"), text));
        let lines = lines.collect::<Result<Vec<_>>>()?;
        if lines.is_empty() {
            return Err(error!(InvalidParam, "{shown} has only blank lines and comments"));
        }
        Ok(Self { title: path.file_name().unwrap_or_default().to_string_lossy().into(), lines })
    }
}

impl Line {
    /// Returns `None` for a blank line or a comment.
    fn parse(origin: String, text: &str) -> Option<Result<Self>> {
        // Concatenated files have a byte-order mark at the start of each part.
        let words = text.trim_start_matches('\u{feff}').split_whitespace();
        let mut words = words.take_while(|word| !word.starts_with('#'));
        let (name, words) = (words.next()?.to_owned(), normalize_arguments(words));
        let flags = match words.iter().any(|word| word == "--") {
            _ if name.starts_with('-') => Err(format!("expected a name before {name}")),
            _ if name.contains(char::is_control) => Err(format!("{name:.40?} is not text")),
            true => Err("unexpected argument '--' found".to_owned()),
            false => LineSyntax::try_parse_from(&words).map_err(|error| explain(&error)),
        };
        Some(match flags {
            Ok(LineSyntax { flags }) => Ok(Self { origin, name, words, flags }),
            Err(reason) => {
                Err(error!(InvalidParam, "{origin}: {}", reason.replace(char::is_control, "?")))
            }
        })
    }
}

/// `clap`'s message as one line, without its advice about the command line.
fn explain(error: &clap::Error) -> String {
    let word = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_word = |flag: &clap::Arg| {
        flag.get_short().is_some_and(|short| word == format!("-{short}"))
            || flag.get_long().is_some_and(|long| word == format!("--{long}"))
    };
    if error.kind() == ErrorKind::UnknownArgument
        && Arguments::command().get_arguments().any(is_word)
    {
        return format!("{word} applies to the whole run; give it on the command line");
    }
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}
