//! One side of a test: its context, and the threads that run it.

use ucp::{Config, Context, Features, Result};

use super::Session;
use crate::base::{Location, affinity};
use crate::control::{Control, Message, relay};
use crate::modes::driver::ClientShared;
use crate::ops::traffic;
use crate::options::{Parameters, Selection, Side};

/// A test that this host can run, as far as can be known without the peer.
pub(crate) struct Setup {
    pub parameters: Parameters,
    pub context: Context,
    pub selection: Option<Selection>,
    pub(super) length: usize,
}

pub(crate) struct Placement {
    /// The client's location, and then the server's.
    pub locations: [Location; 2],
    /// Whether the threads on this host outnumber their CPUs.
    pub is_oversubscribed: bool,
}

#[derive(Clone, Copy)]
pub(super) struct ThreadInfo<'a> {
    pub thread: usize,
    pub is_oversubscribed: bool,
    pub shared: Option<&'a ClientShared<'a>>,
}

impl Setup {
    pub(crate) fn open(parameters: Parameters, mut config: Config) -> Result<Self> {
        let length = parameters.validate()?;
        let mut features = parameters.test.operation.features();
        if parameters.in_scenario {
            features |= traffic::FEATURES;
        }
        features.set(Features::WAKEUP, parameters.wake_up || parameters.sleeps);
        let builder = Context::builder().features(features).expected_endpoints(1);
        let mut context = builder.clone().config(config.clone()).build()?;
        let selection = Selection::new(&context, &parameters)?;
        if let Some(selection) = &selection {
            selection.apply(&mut config);
            context = builder.config(config).build()?;
        }
        Ok(Self { parameters, context, selection, length })
    }

    /// Tells the peer where this side runs, and learns where the peer does.
    pub(crate) fn exchange_locations(&self, control: &mut Control) -> Result<Placement> {
        let ours = Location::this()?;
        let Message::Location(theirs) = control.exchange(&Message::Location(ours.clone()))? else {
            return Err(control.unexpected_message().into());
        };
        let (threads, cpus) = (self.parameters.threads as usize, ours.cpus.len());
        let has_neighbour = control.is_local() && !self.parameters.loopback;
        let more = theirs.cpus.iter().filter(|cpu| !ours.cpus.contains(cpu)).count();
        let is_oversubscribed = cpus < threads || has_neighbour && cpus + more < 2 * threads;
        let locations =
            if control.side() == Side::Client { [ours, theirs] } else { [theirs, ours] };
        Ok(Placement { locations, is_oversubscribed })
    }

    /// Runs the test, with one of `cpus` for each thread if there are enough. If either side
    /// fails, both learn why.
    pub(crate) fn run(
        &self,
        control: &mut Control,
        placement: &Placement,
        cpus: &[usize],
        shared: Option<&ClientShared<'_>>,
    ) -> Result<()> {
        let threads = self.parameters.threads as usize;
        let info =
            |thread| ThreadInfo { thread, is_oversubscribed: placement.is_oversubscribed, shared };
        if threads == 1 {
            return Session::run(self, info(0), control);
        }
        let outcome = relay::run_threads(control, threads, |thread, control| {
            if cpus.len() >= threads {
                affinity::pin(&cpus[thread..=thread])?;
            }
            Session::run(self, info(thread), control)
        });
        outcome.map_err(|error| control.fail(error))
    }
}
