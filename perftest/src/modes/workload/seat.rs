//! One thread's part in a pattern, from its context to its last count.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use fastrand::Rng;
use ucp::{Config, Context, Result};
use ucs::error;

use super::follower::Mouth;
use super::generator::Generator;
use super::messages::{Assignment, SeatNote};
use super::tally::Tallies;
use crate::base::affinity;
use crate::base::catalog::Layer;
use crate::control::peer_info::Card;
use crate::ops::traffic;
use crate::ops::traffic::{End, Idler, Station, Stopwatch};
use crate::options::plan::{Flow, Pattern, Plan, Timeline};
use crate::options::traffic::Spec;

/// What the follower's main thread passes on from the leader.
pub(super) enum Cue {
    Card(usize, Card),
    Start,
    Halt,
}

pub(super) struct Seat<'a> {
    pub plan: &'a Plan,
    pub assignment: &'a Assignment,
    pub config: Config,
    pub mouth: Mouth,
    pub cues: Receiver<Cue>,
    /// Set before [`Cue::Halt`], for the timed loop to see.
    pub is_halted: &'a AtomicBool,
}

impl Seat<'_> {
    pub(super) fn run(self) {
        let mut station = None;
        if let Err(error) =
            self.prepare(&mut station).and_then(|it| it.map_or(Ok(()), |it| self.drive(it)))
        {
            let Pattern { origin, name, .. } = self.pattern();
            self.mouth.fail(format!("{origin}: pattern {name:?}: {error}"));
        }
        self.mouth.say(SeatNote::Halted);
        // The connections last until no peer is looking.
        self.cues.iter().for_each(drop);
    }

    fn pattern(&self) -> &Pattern {
        &self.plan.patterns[self.mouth.seat.pattern]
    }

    /// The flows that end here, with their indices.
    fn flows(&self) -> impl Iterator<Item = (usize, &Flow)> {
        let (rank, thread) = (self.assignment.rank, self.mouth.seat.thread);
        let is_here =
            move |it: &Flow| it.thread == thread && [it.initiator, it.target].contains(&rank);
        self.pattern().flows.iter().enumerate().filter(move |(_, flow)| is_here(flow))
    }

    /// A generator for one use of the plan's seed.
    fn random(&self, uses: [usize; 3]) -> Rng {
        let seed = |seed, salt: usize| Rng::with_seed(seed).u64(..) ^ salt as u64;
        Rng::with_seed([self.mouth.seat.pattern].into_iter().chain(uses).fold(self.plan.seed, seed))
    }

    /// Makes the station in `place`, and connects it. `None` means that the run was called off.
    fn prepare<'s>(&self, place: &'s mut Option<Station>) -> Result<Option<&'s Station>> {
        self.pin()?;
        let (pattern, Assignment { rank, corrupt, checked, .. }) =
            (self.pattern(), self.assignment);
        let Pattern { window, batch, completion, .. } = *pattern;
        let checked = self.plan.checked || *checked;
        let end = |(index, flow): (usize, &Flow)| {
            let specs = pattern.mix.iter().enumerate().map(|(number, entry)| Spec {
                operation: entry.operation,
                size: entry.size,
                window,
                batch,
                completion,
                checked,
                // So that no payload is like the last one in its slot.
                library: if checked { window + 1 } else { 1 },
                draws: false,
                seed: self.random([0, index, number]).u64(..),
                corrupt: *corrupt,
            });
            End { is_initiator: flow.initiator == *rank, specs: specs.collect() }
        };
        let ends = self.flows().map(end).collect();
        let station =
            place.insert(Station::open(&self.context()?, ends, pattern.has_separate_queues)?);

        let mut cards = HashMap::new();
        for ((index, _), card) in self.flows().zip(station.cards()) {
            self.mouth.say(SeatNote::Card(index, card));
        }
        let mut ordered = Vec::new();
        for (index, _) in self.flows() {
            while !cards.contains_key(&index) {
                let Ok(Cue::Card(index, card)) = self.cues.recv() else { return Ok(None) };
                cards.insert(index, card);
            }
            ordered.extend(cards.remove(&index));
        }
        station.connect(&ordered)?;
        if pattern.layer == Layer::Transport {
            let advice = |error| {
                error!(
                    Unsupported,
                    "{error}; use layer = \"ucp\", which does it in parts or by message"
                )
            };
            station.check_transport().map_err(advice)?;
        }
        Ok(Some(station))
    }

    /// The pattern's threads on this host take its CPUs in turn.
    fn pin(&self) -> Result<()> {
        let (pattern, Assignment { rank, neighbours, .. }) = (self.pattern(), self.assignment);
        let earlier = pattern.ranks().into_iter().filter(|it| it < rank && neighbours.contains(it));
        let turn = earlier.count() * pattern.threads as usize + self.mouth.seat.thread as usize;
        let cpu = pattern.cpus.iter().cycle().nth(turn);
        Ok(affinity::pin(cpu.map_or(&[], std::slice::from_ref))?)
    }

    fn context(&self) -> Result<Context> {
        let pattern = self.pattern();
        let features = pattern.mix.iter().map(|entry| entry.operation.features());
        let features = features.fold(traffic::FEATURES, |all, it| all | it);
        let builder = Context::builder().features(features).config(pattern.apply(&self.config));
        builder.expected_endpoints(self.flows().count()).build()
    }

    fn drive(&self, station: &Station) -> Result<()> {
        let (pattern, &Assignment { rank, traces, .. }) = (self.pattern(), self.assignment);
        let entries = pattern.mix.len();
        let started = self.flows().filter(|(_, flow)| flow.initiator == rank);
        let tracks: Vec<_> = started.flat_map(|(it, _)| it * entries..(it + 1) * entries).collect();
        for (&track, way) in tracks.iter().zip(station.ways(pattern.layer)) {
            self.mouth.say(SeatNote::Way(track, way));
        }

        let Timeline { warm_up, duration, cool_down, drain } = self.plan.timeline;
        let nanos = |time: Duration| time.as_nanos() as u64;
        let (measured, stop) =
            (nanos(warm_up)..nanos(warm_up + duration), warm_up + duration + cool_down);
        let mut generator = Generator::new(
            pattern,
            (station.initiators(), &tracks),
            Tallies::new(&self.mouth, &tracks, measured),
            self.random([1, rank as usize, self.mouth.seat.thread as usize]),
            (nanos(stop), if traces { self.plan.trace_length } else { 0 }),
        );
        let mut watch = Stopwatch::new();
        let outcome = self.turn_until_halted(
            station,
            &mut generator,
            &mut watch,
            [stop, stop + drain].map(nanos),
        );
        if outcome != Ok(false) {
            generator.tallies.cut(watch.now());
        }
        generator.spans.iter().for_each(|&span| self.mouth.say(SeatNote::Span(span)));
        outcome.map(drop)
    }

    /// The timed loop. `false` means that it never started.
    fn turn_until_halted(
        &self,
        station: &Station,
        generator: &mut Generator<'_>,
        watch: &mut Stopwatch,
        [stop, limit]: [u64; 2],
    ) -> Result<bool> {
        let wire = &mut *station.wire(self.pattern().layer)?;
        let mut targets: Vec<_> = station.targets().collect();
        let (mut idler, mut now) = (Idler::new(self.assignment.is_crowded), 0);
        self.mouth.say(SeatNote::Ready);
        let Ok(Cue::Start) = self.cues.recv() else { return Ok(false) };
        watch.start();

        let mut has_drained = false;
        while !self.is_halted.load(Ordering::Relaxed) {
            let has_posted = !has_drained && generator.issue(wire, watch, now)?;
            let (time, mut was_busy) = generator.collect(wire, watch)?;
            for target in &mut targets {
                was_busy |= target.serve(wire)?;
            }
            now = time;
            if now >= stop && !has_drained && (now >= limit || generator.unfinished() == 0) {
                has_drained = true;
                self.mouth.say(SeatNote::Drained { unfinished: generator.unfinished() });
                generator.give_up(now);
            }
            if idler.turn(was_busy || has_posted) {
                station.health()?;
                now = watch.now();
            }
        }
        Ok(true)
    }
}
