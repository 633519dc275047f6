//! Taking settings as UCX 1.22 does: its names, the values that it accepts, and where it fails.

mod grammar;
mod table;

use std::io;
use std::time::Duration;

use self::grammar::Grammar;
use super::{Config, Description, Entry, Source, Value};
use crate::{Error, Result, error, log_info, log_warn};

/// Families of UCX's settings for hardware and builds that have no counterpart here. Any name in
/// them is accepted.
const FOREIGN_FAMILIES: &str =
    "CUDA_ GAUDI_ GDR_COPY_ GGA_ KNEM_ RC_GDA_ ROCM_ SRD_ STATS_ UGNI_ XPMEM_ ZE_";

/// What one of UCX's settings applies to, which decides what UCX does with a bad value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Process,
    Context,
    Transport,
}

/// The scope and type of UCX's setting `name`, if they are known.
pub(super) fn ucx_setting(name: &str) -> Option<(Scope, Grammar)> {
    let find = |table: &[(&str, Grammar)], name| Some(table.iter().find(|it| it.0 == name)?.1);
    if let Some(&(_, grammar, _)) = table::CONTEXT.iter().find(|it| it.0 == name) {
        return Some((Scope::Context, grammar));
    }
    if let Some(grammar) = find(table::PROCESS, name) {
        return Some((Scope::Process, grammar));
    }
    let mut suffixes = table::TRANSPORT_PREFIXES.iter().filter_map(|it| name.strip_prefix(it));
    Some((Scope::Transport, suffixes.find_map(|suffix| find(table::TRANSPORT, suffix))?))
}

pub(super) fn alias_of(name: &str) -> Option<&'static str> {
    table::ALIASES.iter().find(|it| it.1 == name).map(|it| it.0)
}

pub(super) fn has(name: &str) -> bool {
    FOREIGN_FAMILIES.split(' ').any(|family| name.starts_with(family))
        || names().any(|(prefix, suffix)| name.strip_prefix(prefix) == Some(suffix))
}

/// The names of UCX's settings, each as a prefix and a suffix.
pub(super) fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let families = include_str!("names.txt").split('[').skip(1);
    let listed = families.filter_map(|it| it.split_once(']')).flat_map(|(prefixes, suffixes)| {
        let prefixes = prefixes.split_whitespace().map(|prefix| &prefix["UCX_".len()..]);
        prefixes.flat_map(|prefix| suffixes.split_whitespace().map(move |suffix| (prefix, suffix)))
    });
    let typed = table::CONTEXT.iter().map(|it| it.0).chain(table::PROCESS.iter().map(|it| it.0));
    typed.chain(table::ALIASES.iter().map(|it| it.0)).map(|name| ("", name)).chain(listed)
}

/// The behaviour of the C interface's `ucp_config_*` functions.
#[doc(hidden)]
impl Config {
    /// Fails if UCX would refuse to read these settings, even for one that has no effect here.
    pub fn check_as_ucx(&self) -> Result<()> {
        table::CONTEXT.iter().try_for_each(|&(name, grammar, default)| {
            let (name, entry) = without_effect(name, default).resolve(self);
            // The settings of a file must mean the same to both interfaces, and UCX lacks `2min`.
            let is_time = matches!(grammar, Grammar::Time | Grammar::Delay);
            if is_time && Duration::parse(entry.value.trim()).is_ok() {
                return Ok(());
            }
            check(name, entry, grammar)
        })
    }

    /// Like [`Config::set`], but a bad value changes nothing, and fails where it does in UCX.
    /// `is_ours` says whether a name that UCX lacks is a setting here.
    pub fn modify_as_ucx<E: From<Error>>(
        &mut self,
        name: &str,
        value: &str,
        is_ours: impl FnOnce(&Self) -> Result<bool, E>,
    ) -> Result<(), E> {
        let name = table::ALIASES.iter().find(|it| it.0 == name).map_or(name, |it| it.1);
        let entry = Entry { value, origin: "the program", trusted: true };
        match ucx_setting(name).map(|(scope, grammar)| (scope, check(name, entry, grammar))) {
            Some((Scope::Transport, Err(error))) => log_warn!("ignoring {error}"),
            Some((_, Err(error))) => return Err(error.into()),
            _ if has(name) || is_ours(self)? => _ = self.set(name, value),
            _ => log_info!("ignoring {name}={value}, which means nothing to ucx-rs"),
        }
        Ok(())
    }

    /// Like [`Config::print`], in UCX's spelling of each value. After `known` come the settings
    /// that only UCX has: all those of a context, and any other that was given.
    pub fn print_as_ucx(
        &self,
        known: &[Description],
        with_docs: bool,
        out: &mut dyn io::Write,
    ) -> io::Result<()> {
        let theirs = table::CONTEXT.iter().map(|&(name, _, default)| without_effect(name, default));
        let all: Vec<_> = known.iter().copied().chain(theirs).collect();
        let aliases = table::ALIASES.iter().filter_map(|&(alias, name)| {
            let setting = all.iter().find(|setting| setting.name == name)?;
            Some((alias, format_value(name, self.in_force(setting).value)))
        });
        let others = self.assignments.keys().filter(|it| has(it)).filter_map(|name| {
            let is_listed = all.iter().any(|setting| setting.name == name)
                || table::ALIASES.iter().any(|it| it.0 == name);
            (!is_listed).then_some((name.as_str(), format_value(name, self.lookup(name)?.value)))
        });
        let rest: Vec<_> = aliases.chain(others).collect();
        self.print_formatted(&all, with_docs, format_value, out)?;
        rest.iter().try_for_each(|(name, value)| super::print::assignment(name, value, out))
    }
}

fn without_effect(name: &'static str, default: &'static str) -> Description {
    let (doc, syntax) = ("UCX has this setting, and it has no effect here.", "as in UCX");
    Description { name, default, doc, syntax, other_names: &[], trusted: false }
}

fn check(name: &str, Entry { value, origin, .. }: Entry<'_>, grammar: Grammar) -> Result<()> {
    grammar.read(value).map(drop).ok_or_else(|| {
        let syntax = grammar.syntax();
        let cause = super::odd_space(value.trim()).map(|it| it + "; ").unwrap_or_default();
        error!(InvalidParam, "invalid UCX_{name}={value:?} from {origin}: {cause}expected {syntax}")
    })
}

/// UCX prints a list of names or folders as it was given, unless it means `all`.
fn format_value(name: &str, value: &str) -> String {
    match ucx_setting(name) {
        Some((_, Grammar::Names)) => Grammar::Names.read(value).filter(|names| names == "all"),
        None | Some((_, Grammar::Paths)) => None,
        Some((_, grammar)) => grammar.read(value),
    }
    .unwrap_or_else(|| value.trim().to_owned())
}
