//! The shell completions and the manual page of either tool.

use clap::builder::Resettable::Reset;
use clap::{Arg, ArgAction, Args, Command};
use clap_complete::Shell;
use ucs::{OsContext, Result};

use crate::base::{Test, console};

#[derive(Debug, Args)]
#[command(next_help_heading = "Help")]
pub(crate) struct ManualFlags {
    /// Print the script that completes these flags in a shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<Shell>,
    /// Print the manual page, for man -l -
    #[arg(long, exclusive = true)]
    manual: bool,
}

impl ManualFlags {
    pub(crate) fn is_given(&self) -> bool {
        self.manual || self.completions.is_some()
    }

    pub(crate) fn print(&self, command: Command) -> Result<()> {
        let (name, mut text) = (command.get_name().to_owned(), Vec::new());
        match self.completions {
            Some(shell) => clap_complete::generate(shell, &mut offered(&command), name, &mut text),
            None => clap_mangen::Man::new(command).render(&mut text).or_cannot("make the page")?,
        }
        console::print(text)
    }
}

/// The command as completions should see it: without hidden flags, and with the names of the tests.
fn offered(command: &Command) -> Command {
    let flags = command.get_arguments().filter(|flag| !flag.is_hide_set()).map(|flag| {
        let flag = flag.clone().conflicts_with(Reset).requires(Reset);
        if flag.get_id() == "test" { flag.value_parser(Test::names()) } else { flag }
    });
    Command::new("").version(env!("CARGO_PKG_VERSION")).disable_version_flag(true).args(flags)
}

/// The flag `--version`. It has no short form, since `-v` and `-V` have other meanings.
pub(crate) fn version_flag() -> Arg {
    let flag = Arg::new("print_version").long("version").action(ArgAction::Version);
    flag.help("Print the version").help_heading("Help")
}
