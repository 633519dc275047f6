//! Traffic among many processes: the concurrent patterns of `--plan`, and the `fabric` check.
//!
//! The `leader` sends no traffic. It takes the `follower`s through each run in step, and merges
//! their measurements into `totals`. A follower has a `worker_thread` for each of its parts in a
//! pattern, on which a `generator` makes the load.
#![forbid(unsafe_code)]

mod counters;
mod fabric;
mod follower;
mod generator;
mod group;
mod launch;
mod leader;
mod messages;
mod results;
mod totals;
mod worker_thread;

use std::path::Path;
use std::process::ExitCode;

use ucp::Config;

pub(crate) use self::follower::follow_parent;
use self::launch::Launch;
use crate::base::{console, interrupt};
use crate::options::Arguments;
use crate::options::plan::{Document, Text};

pub(crate) fn main(arguments: &Arguments) -> ExitCode {
    let flags = &arguments.plan;
    let run = || {
        let launch = Launch::find(flags, arguments.fabric.is_given)?;
        interrupt::catch()?;
        if launch.rank > 0 {
            return Ok(follower::join(&launch, arguments));
        }
        if arguments.fabric.is_given {
            if flags.leader.is_some() && launch.processes.is_none() {
                return Err(ucs::error!(InvalidParam, "rank 0 of --fabric needs --processes"));
            }
            return Ok(fabric::lead(arguments, &launch));
        }
        let no_plan = || ucs::error!(InvalidParam, "rank 0 needs --plan FILE or --fabric");
        let text = Text::read(flags.plan.as_deref().map(Path::new).ok_or_else(no_plan)?)?;
        let document = Document::parse(&text)?;
        // Every point is checked before the first one runs.
        let mut points = (0..document.points()).map(|it| document.plan(it, launch.processes));
        let needed = points.try_fold(0, |most, plan| plan.map(|it| it.processes.max(most)))?;
        let leader =
            leader::Leader { arguments, text: &text, document: &document, launch: &launch };
        let config = Config::from_env().map_err(Into::into);
        Ok(config.and_then(|config| leader.run(launch.processes.unwrap_or(needed), &config)))
    };
    run().map_or_else(|error| console::usage_error(&error), interrupt::exit_code)
}
