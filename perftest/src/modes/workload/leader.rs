//! The leader, which assigns each run of a plan to the follower processes and gathers the results.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ucp::{Config, Context};
use ucs::{Result, error};

use super::group::{Absence, Group};
use super::launch::Launch;
use super::messages::{Assignment, FollowerMessage, LeaderMessage, ThreadId, ThreadStatus};
use super::results::PlanOutput;
use super::totals::Totals;
use crate::base::{Location, affinity, console, interrupt};
use crate::control::network::Listener;
use crate::options::Arguments;
use crate::options::plan::{Document, Plan, Text, Timeline};

/// How long the followers may take to touch all buffers and make all connections.
const SET_UP_TIME: Duration = Duration::from_secs(120);
/// How long a worker thread may take to answer, beyond the time that the plan gives it.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct Leader<'a> {
    pub arguments: &'a Arguments,
    pub text: &'a Text,
    pub document: &'a Document<'a>,
    pub launch: &'a Launch,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Preparing,
    Ready,
    Drained,
    Halted,
}

struct PlanRun<'a, 'b> {
    group: &'b mut Group,
    output: &'b mut PlanOutput,
    plan: &'a Plan,
    stages: BTreeMap<(u32, ThreadId), Stage>,
    totals: Vec<Totals<'a>>,
}

impl Leader<'_> {
    pub(super) fn run(&self, processes: u32, config: &Config) -> ucp::Result<()> {
        let flags = &self.arguments.plan;
        affinity::pin(&self.arguments.cpus)?;
        // Report bad settings once, before any process starts.
        Context::builder().config(config.clone()).build()?;
        self.try_settings(config)?;
        let mut output = PlanOutput::new(self.arguments, config)?;
        let listener = flags.leader.as_deref().map(Listener::for_leader).transpose();
        let outcome = listener
            .and_then(|it| Group::gather(it, processes, flags.join_timeout, Absence::Fatal));
        let outcome = outcome.and_then(|mut group| {
            let outcome = self.run_points(&mut group, &mut output);
            group.end(outcome.clone().and_then(|it| it).err().map(|error| error.to_string()));
            outcome
        });
        let closed = output.close(outcome.is_ok());
        Ok(outcome?.and(closed)?)
    }

    /// Makes a context for each pattern that runs on this host, to show its errors and warnings.
    fn try_settings(&self, config: &Config) -> ucp::Result<()> {
        let (is_all_here, mut tried) = (self.arguments.plan.leader.is_none(), BTreeSet::new());
        for point in 0..self.document.points() {
            for pattern in self.document.plan(point, self.launch.processes)?.patterns {
                let is_here = is_all_here || pattern.ranks().contains(&0);
                if is_here && !pattern.settings.is_empty() && tried.insert(pattern.settings.clone())
                {
                    let context = Context::builder().config(pattern.apply(config)).build();
                    context.map_err(|it| error!(InvalidParam, "{}: {it}", pattern.origin))?;
                }
            }
        }
        Ok(())
    }

    /// Runs each point of the plan's parameter sweeps. The outer error aborts the plan. The inner
    /// one means that a run left operations unfinished, and later points still ran.
    fn run_points(&self, group: &mut Group, output: &mut PlanOutput) -> Result<Result<()>> {
        let (locations, mut verdict) = (group.locations(), Ok(()));
        for point in 0..self.document.points() {
            let plan = &self.document.plan(point, self.launch.processes)?;
            self.assign(group, &locations, plan, point);
            let stages = plan.patterns.iter().enumerate().flat_map(|(index, pattern)| {
                let thread_id = move |rank, thread| {
                    ((rank, ThreadId { pattern: index, thread }), Stage::Preparing)
                };
                let ranks = pattern.ranks().into_iter();
                ranks.flat_map(move |rank| (0..pattern.threads).map(move |it| thread_id(rank, it)))
            });
            let totals = plan.patterns.iter().map(|it| Totals::new(it, plan.timeline)).collect();
            let mut run = PlanRun { group, output, plan, stages: stages.collect(), totals };
            let outcome = run.measure();
            // Ctrl-C makes the followers fail too, so report the interrupt and not their errors.
            let outcome =
                run.halt().and(outcome).map_err(|it| interrupt::check().err().unwrap_or(it));
            let PlanRun { totals, .. } = run;
            let unfinished = totals.iter().find(|it| it.unfinished > 0 && !plan.allows_unfinished);
            let shortfall = unfinished.map_or(Ok(()), |Totals { pattern, unfinished, .. }| {
                Err(error!(
                    TimedOut,
                    "{}: pattern {:?} left {unfinished} operations unfinished after a drain of {:?}; \
                     lower its rate, or set allow_unfinished = true",
                    pattern.origin,
                    pattern.name,
                    plan.timeline.drain
                ))
            });
            let shown = output.add(
                plan,
                &locations,
                totals,
                outcome.as_ref().and(shortfall.as_ref()).err(),
            );
            outcome.and(shown)?;
            verdict = verdict.and(shortfall);
        }
        Ok(verdict)
    }

    fn assign(&self, group: &mut Group, locations: &[Location], plan: &Plan, point: usize) {
        let mut hosts = BTreeMap::<_, Vec<u32>>::new();
        (0..)
            .zip(locations)
            .for_each(|(rank, it)| hosts.entry(&it.host.name).or_default().push(rank));
        for (host, neighbours) in hosts {
            let [threads, cpus] = threads_and_cpus(plan, locations, &neighbours);
            if threads > cpus && (point == 0 || plan.processes as usize != locations.len()) {
                let host = host.escape_debug();
                let effect = "latencies include their waits for one";
                console::note(format_args!(
                    "warning: on {host}, {threads} threads share {cpus} CPUs; {effect}"
                ));
            }
            for &rank in &neighbours {
                let assignment = Assignment {
                    text: self.text.clone(),
                    point,
                    launched: self.launch.processes,
                    rank,
                    neighbours: neighbours.clone(),
                    is_oversubscribed: threads > cpus,
                    checked: self.arguments.flags.checked,
                    traces: self.arguments.plan.trace.is_some(),
                    corrupt: self.arguments.flags.corrupt_client,
                };
                group.send(rank, &LeaderMessage::Prepare(Box::new(assignment)));
            }
        }
    }
}

/// Counts the threads of these ranks, and the CPUs that they share.
fn threads_and_cpus(plan: &Plan, locations: &[Location], ranks: &[u32]) -> [usize; 2] {
    let (mut threads, mut cpus) = (0, BTreeSet::<usize>::new());
    for pattern in &plan.patterns {
        for rank in pattern.ranks().into_iter().filter(|rank| ranks.contains(rank)) {
            threads += pattern.threads as usize;
            cpus.extend(if pattern.cpus.is_empty() {
                &locations[rank as usize].cpus
            } else {
                &pattern.cpus
            });
        }
    }
    [threads, cpus.len()]
}

impl PlanRun<'_, '_> {
    fn measure(&mut self) -> Result<()> {
        let Timeline { warm_up, duration, cool_down, drain } = self.plan.timeline;
        self.barrier(Stage::Ready, SET_UP_TIME)?;
        self.group.broadcast(&LeaderMessage::Start);
        self.barrier(Stage::Drained, warm_up + duration + cool_down + drain + GRACE)
    }

    /// Halts the run and collects the last counts, even after a failure. Fails if any process has.
    fn halt(&mut self) -> Result<()> {
        self.group.broadcast(&LeaderMessage::Halt);
        let outcome = self.barrier(Stage::Halted, GRACE);
        self.group.health().and(outcome)
    }

    fn barrier(&mut self, stage: Stage, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        loop {
            if stage != Stage::Halted {
                interrupt::check().and(self.group.health())?;
            }
            let is_late =
                |&(&(rank, _), &at): &(&(u32, _), &Stage)| at < stage && !self.group.is_lost(rank);
            let Some((&(rank, thread_id), _)) = self.stages.iter().find(is_late) else {
                return Ok(());
            };
            if Instant::now() > deadline {
                let (name, pattern) =
                    (self.group.name(rank), &self.plan.patterns[thread_id.pattern].name);
                return Err(error!(
                    TimedOut,
                    "{name} is still busy with pattern {pattern:?} after {timeout:?}"
                ));
            }
            for (rank, report) in self.group.listen(interrupt::TICK)? {
                if self.take(rank, report).is_none() {
                    self.group.fail(rank, "it spoke of traffic that is not in the plan");
                }
            }
        }
    }

    fn take(&mut self, rank: u32, report: FollowerMessage) -> Option<()> {
        let FollowerMessage::Status(thread_id, status) = report else { return None };
        let (stage, totals) =
            (self.stages.get_mut(&(rank, thread_id))?, &mut self.totals[thread_id.pattern]);
        match status {
            ThreadStatus::PeerInfo(index, peer_info) => {
                let flow = totals.pattern.flows.get(index)?;
                let other = if flow.initiator == rank { flow.target } else { flow.initiator };
                self.group.send(other, &LeaderMessage::PeerInfo(thread_id, index, peer_info));
            }
            ThreadStatus::FlowRoute(subflow, route) => {
                totals.subflows.get_mut(subflow)?.route = Some(route)
            }
            ThreadStatus::Ready => *stage = Stage::Ready,
            ThreadStatus::Counters { subflow, completed, latencies } => {
                totals.add((rank, thread_id.thread), subflow, completed, &latencies)?;
            }
            ThreadStatus::Slice { seconds } => {
                if let Some(point) = totals.end_slice((rank, thread_id.thread), seconds) {
                    self.output.interim(&totals.pattern.name, &point);
                }
            }
            ThreadStatus::TraceSpan(span) => self.output.trace(self.plan, totals.pattern, &span)?,
            ThreadStatus::Drained { unfinished } => {
                totals.unfinished = totals.unfinished.saturating_add(unfinished);
                *stage = Stage::Drained;
            }
            ThreadStatus::Halted => *stage = Stage::Halted,
        }
        Some(())
    }
}
