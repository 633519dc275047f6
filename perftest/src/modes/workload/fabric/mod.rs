//! `--fabric`: measuring every pair of hosts on every rail, and naming what is dead or slow.
//!
//! Each follower lists its `ports`, which the leader sorts into `rails`. The leader then has the
//! followers `probe` each other in `rounds`, and collects the figures in a `survey`. The `verdict`
//! depends on the survey alone, so a stored one can be judged again.

mod faults;
pub(super) mod meeting;
mod ports;
pub(super) mod probe;
mod rails;
mod rounds;
mod schedule;
mod survey;
mod transfer;
mod verdict;

use std::path::Path;

use serde::Deserialize;
use ucp::{Config, Context};
use ucs::{Result, error};

use self::meeting::Notice;
use self::rounds::Rounds;
use self::survey::Survey;
use self::verdict::Verdict;
use super::group::{Absence, Group};
use super::launch::Launch;
use crate::base::{affinity, console};
use crate::control::network::Listener;
use crate::options::Arguments;
use crate::report::{Record, record};

/// Leads a check, or judges a stored one again.
pub(super) fn lead(arguments: &Arguments, launch: &Launch) -> ucp::Result<()> {
    let config = Config::from_env()?;
    affinity::pin(&arguments.cpus)?;
    // Report bad settings once, before any process starts.
    Context::builder().config(config.clone()).build()?;
    let stored = arguments.fabric.rejudge.as_deref().map(read).transpose()?;
    let mut record = Record::create(arguments, &config)?;
    let survey = match stored.map_or_else(|| measure(arguments, launch), Ok) {
        Ok(survey) => survey,
        Err(error) => return Err(record.close(false).err().unwrap_or(error).into()),
    };

    let verdict = Verdict::new(&survey, arguments.fabric.slow_below / 100.0);
    let is_shown = !record.is_on_standard_output();
    record.add(verdict.result()).and(record.close(survey.interruption.is_none()))?;
    let shown = if is_shown { console::print(verdict.to_string()) } else { Ok(()) };
    match (&survey.interruption, verdict.findings.len()) {
        (Some(reason), _) => Err(error!(Cancelled, "the check did not finish: {reason}").into()),
        (None, 0) => Ok(shown?),
        (None, count) => Err(error!(Rejected, "findings in the fabric: {count}").into()),
    }
}

fn measure(arguments: &Arguments, launch: &Launch) -> Result<Survey> {
    let (flags, size) = (&arguments.plan, launch.processes.unwrap_or(2));
    let (listener, notice) = match &flags.leader {
        Some(address) => (Some(Listener::for_leader(address)?), None),
        None if launch.has_launcher => {
            Notice::post().map(|(it, notice)| (Some(it), Some(notice)))?
        }
        None => (None, None),
    };
    let mut group = Group::gather(listener, size, flags.join_timeout, Absence::Allowed)?;
    drop(notice);
    let survey = Rounds::new(&mut group, arguments).survey(size);
    // The followers succeed whatever is found, or a launcher would kill the leader before it reports.
    group.end(None);
    survey
}

fn read(path: &Path) -> Result<Survey> {
    let wrong = |why| error!(InvalidParam, "{} is no report of --fabric: {why}", path.display());
    let results = &record::read(path)?["results"];
    let result = results.get(0).filter(|result| result["kind"] == "fabric");
    let result = result.ok_or_else(|| wrong("it has no such result".to_owned()))?;
    let survey = Survey::deserialize(result).map_err(|error| wrong(error.to_string()))?;
    survey.validate().map(|()| survey).map_err(wrong)
}
