//! One side of a test: its context, and the threads that run it.

use ucp::{Config, Context, Features, Result};

use super::Session;
use crate::base::affinity;
use crate::base::host::Place;
use crate::control::{Control, Message, relay};
use crate::modes::driver::Lead;
use crate::ops::traffic;
use crate::options::parameters::{Parameters, Side};
use crate::options::selection::Selection;

/// A test that this host can run, as far as can be known without the peer.
pub(crate) struct Setup {
    pub parameters: Parameters,
    pub context: Context,
    pub selection: Option<Selection>,
    /// The length of each of a thread's two buffers.
    pub(super) length: usize,
}

/// Where the two sides run.
pub(crate) struct Venue {
    /// The client's and the server's.
    pub places: [Place; 2],
    /// Whether the threads on this host outnumber their CPUs.
    pub is_crowded: bool,
}

/// One of a side's threads.
#[derive(Clone, Copy)]
pub(super) struct Seat<'a> {
    pub thread: usize,
    pub is_crowded: bool,
    pub lead: Option<&'a Lead<'a>>,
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

    /// Tells the peer where this side runs, and learns the same.
    pub(crate) fn meet(&self, control: &mut Control) -> Result<Venue> {
        let ours = Place::this()?;
        let Message::Place(theirs) = control.exchange(&Message::Place(ours.clone()))? else {
            return Err(control.out_of_turn().into());
        };
        let (threads, cpus) = (self.parameters.threads as usize, ours.cpus.len());
        let has_neighbour = control.is_local() && !self.parameters.loopback;
        let more = theirs.cpus.iter().filter(|cpu| !ours.cpus.contains(cpu)).count();
        let is_crowded = cpus < threads || has_neighbour && cpus + more < 2 * threads;
        let places = if control.side() == Side::Client { [ours, theirs] } else { [theirs, ours] };
        Ok(Venue { places, is_crowded })
    }

    /// Runs the test, with one of `cpus` for each thread if there are enough. If either side
    /// fails, both learn why.
    pub(crate) fn run(
        &self,
        control: &mut Control,
        venue: &Venue,
        cpus: &[usize],
        lead: Option<&Lead<'_>>,
    ) -> Result<()> {
        let threads = self.parameters.threads as usize;
        let seat = |thread| Seat { thread, is_crowded: venue.is_crowded, lead };
        if threads == 1 {
            return Session::run(self, seat(0), control);
        }
        let outcome = relay::run_threads(control, threads, |thread, control| {
            if cpus.len() >= threads {
                affinity::pin(&cpus[thread..=thread])?;
            }
            Session::run(self, seat(thread), control)
        });
        outcome.map_err(|error| control.fail(error))
    }
}
