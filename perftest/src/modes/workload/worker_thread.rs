//! A thread that runs one pattern's flows: connecting, generating load, and reporting.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use fastrand::Rng;
use ucp::{Config, Context, Result};
use ucs::error;

use super::counters::ThreadCounters;
use super::follower::StatusSender;
use super::generator::Generator;
use super::messages::{Assignment, ThreadStatus};
use crate::base::{Layer, affinity};
use crate::control::peer_info::PeerInfo;
use crate::ops::traffic;
use crate::ops::traffic::{Backoff, FlowEnd, Stopwatch, ThreadContext};
use crate::options::Spec;
use crate::options::plan::{Flow, Pattern, Plan, Timeline};

pub(super) enum Command {
    PeerInfo(usize, PeerInfo),
    Start,
    Halt,
}

pub(super) struct WorkerThread<'a> {
    pub plan: &'a Plan,
    pub assignment: &'a Assignment,
    pub config: Config,
    pub status: StatusSender,
    pub commands: Receiver<Command>,
    /// Set before [`Command::Halt`], for the timed loop to see.
    pub is_halted: &'a AtomicBool,
}

impl WorkerThread<'_> {
    pub(super) fn run(self) {
        let mut context = None;
        if let Err(error) =
            self.prepare(&mut context).and_then(|it| it.map_or(Ok(()), |it| self.drive(it)))
        {
            let Pattern { origin, name, .. } = self.pattern();
            self.status.fail(format!("{origin}: pattern {name:?}: {error}"));
        }
        self.status.send_status(ThreadStatus::Halted);
        // Keep the connections until the next run or the end, when no peer uses them any more.
        self.commands.iter().for_each(drop);
    }

    fn pattern(&self) -> &Pattern {
        &self.plan.patterns[self.status.thread_id.pattern]
    }

    /// The flows that have an end on this thread, with their indices.
    fn flows(&self) -> impl Iterator<Item = (usize, &Flow)> {
        let (rank, thread) = (self.assignment.rank, self.status.thread_id.thread);
        let is_here =
            move |it: &Flow| it.thread == thread && [it.initiator, it.target].contains(&rank);
        self.pattern().flows.iter().enumerate().filter(move |(_, flow)| is_here(flow))
    }

    /// A random generator from the plan's seed. Each value of `uses` gives another sequence.
    fn random(&self, uses: [usize; 3]) -> Rng {
        let seed = |seed, salt: usize| Rng::with_seed(seed).u64(..) ^ salt as u64;
        Rng::with_seed(
            [self.status.thread_id.pattern].into_iter().chain(uses).fold(self.plan.seed, seed),
        )
    }

    /// Makes and connects the thread's context in `place`. `None` means that the run was halted.
    fn prepare<'s>(
        &self,
        place: &'s mut Option<ThreadContext>,
    ) -> Result<Option<&'s ThreadContext>> {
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
                // With one more payload than slots, each differs from the last in its slot.
                library: if checked { window + 1 } else { 1 },
                draws: false,
                seed: self.random([0, index, number]).u64(..),
                corrupt: *corrupt,
            });
            FlowEnd { is_initiator: flow.initiator == *rank, specs: specs.collect() }
        };
        let ends = self.flows().map(end).collect();
        let context =
            place.insert(ThreadContext::open(&self.context()?, ends, pattern.has_separate_queues)?);

        let mut peer_infos = HashMap::new();
        for ((index, _), peer_info) in self.flows().zip(context.peer_infos()) {
            self.status.send_status(ThreadStatus::PeerInfo(index, peer_info));
        }
        let mut ordered = Vec::new();
        for (index, _) in self.flows() {
            while !peer_infos.contains_key(&index) {
                let Ok(Command::PeerInfo(index, peer_info)) = self.commands.recv() else {
                    return Ok(None);
                };
                peer_infos.insert(index, peer_info);
            }
            ordered.extend(peer_infos.remove(&index));
        }
        context.connect(&ordered)?;
        if pattern.layer == Layer::Transport {
            let advice = |error| {
                error!(
                    Unsupported,
                    "{error}; use layer = \"ucp\", which does it in parts or by message"
                )
            };
            context.check_transport().map_err(advice)?;
        }
        Ok(Some(context))
    }

    /// Pins this thread. The pattern's threads on this host take its CPUs in turn.
    fn pin(&self) -> Result<()> {
        let (pattern, Assignment { rank, neighbours, .. }) = (self.pattern(), self.assignment);
        let earlier = pattern.ranks().into_iter().filter(|it| it < rank && neighbours.contains(it));
        let index =
            earlier.count() * pattern.threads as usize + self.status.thread_id.thread as usize;
        let cpu = pattern.cpus.iter().cycle().nth(index);
        Ok(affinity::pin(cpu.map_or(&[], std::slice::from_ref))?)
    }

    fn context(&self) -> Result<Context> {
        let pattern = self.pattern();
        let features = pattern.mix.iter().map(|entry| entry.operation.features());
        let features = features.fold(traffic::FEATURES, |all, it| all | it);
        let builder = Context::builder().features(features).config(pattern.apply(&self.config));
        builder.expected_endpoints(self.flows().count()).build()
    }

    fn drive(&self, context: &ThreadContext) -> Result<()> {
        let (pattern, &Assignment { rank, traces, .. }) = (self.pattern(), self.assignment);
        let entries = pattern.mix.len();
        let started = self.flows().filter(|(_, flow)| flow.initiator == rank);
        let subflows: Vec<_> =
            started.flat_map(|(it, _)| it * entries..(it + 1) * entries).collect();
        for (&subflow, route) in subflows.iter().zip(context.routes(pattern.layer)) {
            self.status.send_status(ThreadStatus::FlowRoute(subflow, route));
        }

        let Timeline { warm_up, duration, cool_down, drain } = self.plan.timeline;
        let nanos = |time: Duration| time.as_nanos() as u64;
        let (measured, stop) =
            (nanos(warm_up)..nanos(warm_up + duration), warm_up + duration + cool_down);
        let mut generator = Generator::new(
            pattern,
            (context.initiators(), &subflows),
            ThreadCounters::new(&self.status, &subflows, measured),
            self.random([1, rank as usize, self.status.thread_id.thread as usize]),
            (nanos(stop), if traces { self.plan.trace_length } else { 0 }),
        );
        let mut watch = Stopwatch::new();
        let outcome = self.run_until_halted(
            context,
            &mut generator,
            &mut watch,
            [stop, stop + drain].map(nanos),
        );
        if outcome != Ok(false) {
            generator.counters.close_slice(watch.now());
        }
        generator
            .spans
            .iter()
            .for_each(|&span| self.status.send_status(ThreadStatus::TraceSpan(span)));
        outcome.map(drop)
    }

    /// Runs the timed loop. `false` means that the run was cancelled before it started.
    fn run_until_halted(
        &self,
        context: &ThreadContext,
        generator: &mut Generator<'_>,
        watch: &mut Stopwatch,
        [stop, limit]: [u64; 2],
    ) -> Result<bool> {
        let backend = &mut *context.backend(self.pattern().layer)?;
        let mut targets: Vec<_> = context.targets().collect();
        let (mut backoff, mut now) = (Backoff::new(self.assignment.is_oversubscribed), 0);
        self.status.send_status(ThreadStatus::Ready);
        let Ok(Command::Start) = self.commands.recv() else { return Ok(false) };
        watch.start();

        let mut has_drained = false;
        while !self.is_halted.load(Ordering::Relaxed) {
            let has_posted = !has_drained && generator.issue(backend, watch, now)?;
            let (time, mut was_busy) = generator.collect(backend, watch)?;
            for target in &mut targets {
                was_busy |= target.serve(backend)?;
            }
            now = time;
            if now >= stop && !has_drained && (now >= limit || generator.unfinished() == 0) {
                has_drained = true;
                self.status
                    .send_status(ThreadStatus::Drained { unfinished: generator.unfinished() });
                generator.record_unfinished(now);
            }
            if backoff.end_iteration(was_busy || has_posted) {
                context.health()?;
                now = watch.now();
            }
        }
        Ok(true)
    }
}
