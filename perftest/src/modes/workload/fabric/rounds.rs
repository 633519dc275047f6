//! The leader's part in a check: having every pair measured, and the suspects measured again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use ucs::{Result, error};

use super::faults::Faults;
use super::ports::Inventory;
use super::probe::{Answer, Order};
use super::rails::{self, Members};
use super::schedule;
use super::survey::{Failure, Fault, Figures, Host, Pair, Rail, Survey};
use super::transfer::Settings;
use crate::base::{console, interrupt};
use crate::modes::workload::group::Group;
use crate::modes::workload::messages::{FollowerMessage, LeaderMessage};
use crate::options::Arguments;

const USUAL_DURATION: Duration = Duration::from_millis(100);
/// How long a follower may take to answer, beyond the time that its order gives it.
const GRACE: Duration = Duration::from_secs(30);
/// The first measurement of a pair waits for this part of the time-out, since a dead device holds
/// up every round.
const FIRST_TIMEOUT_DIVISOR: u32 = 5;
/// How many of the pairs that one cause explains are measured again.
const SAMPLE: usize = 3;

type Outcome = std::result::Result<Figures, Failure>;

pub(super) struct Rounds<'a> {
    group: &'a mut Group,
    arguments: &'a Arguments,
    hosts: Vec<Host>,
    /// Each host's index in the group. The hosts that never joined come last, and have none.
    followers: Vec<u32>,
    /// The number of the latest orders. Answers to earlier ones are dropped.
    number: u64,
    last_note: Instant,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(group: &'a mut Group, arguments: &'a Arguments) -> Self {
        let (hosts, followers) = Default::default();
        Self { group, arguments, hosts, followers, number: 0, last_note: Instant::now() }
    }

    /// Checks the hosts of `size` ranks. After an interruption the survey has what was measured.
    pub(super) fn survey(mut self, size: u32) -> Result<Survey> {
        let (inventories, is_one_host) = self.meet(size)?;
        let mut survey = Survey::default();
        for members in rails::sort(&inventories, is_one_host) {
            let mut rail = rails::describe(&members, &inventories);
            let outcome = self.measure_all(&mut rail, &members);
            let outcome = outcome.and_then(|()| self.confirm(&mut rail, &members));
            survey.rails.push(rail);
            if let Err(error) = outcome {
                survey.interruption = Some(error.to_string());
                break;
            }
        }
        Ok(Survey { hosts: self.hosts, ..survey })
    }

    /// Picks one rank of each host, or every rank if all are on one, and returns their inventories.
    fn meet(&mut self, size: u32) -> Result<(Vec<Inventory>, bool)> {
        let (ranks, locations) = (self.group.ranks(), self.group.locations());
        if ranks.len() < 2 {
            let timeout = self.arguments.plan.join_timeout;
            return Err(error!(TimedOut, "no other rank has reached the leader in {timeout:?}"));
        }
        self.followers = (0..ranks.len() as u32).collect();
        let orders = (0..ranks.len()).map(|index| (index, Order::Describe)).collect();
        let mut answers = self.ask(orders, Duration::ZERO)?;
        let mut all = Vec::new();
        for (index, (&rank, location)) in ranks.iter().zip(locations).enumerate() {
            let (inventory, lost) = match answers.remove(&index) {
                Some(Answer::Inventory(inventory)) => (inventory, None),
                other => (Inventory::default(), Some(self.failure(index, other).reason)),
            };
            all.push((index as u32, Host { name: location.host.name, rank, lost }, inventory));
        }
        let place =
            |(_, host, it): &(u32, Host, Inventory)| (host.name.clone(), it.identity.clone());
        let is_one_host = all.iter().all(|it| it.1.lost.is_some() || place(it) == place(&all[0]));
        if is_one_host {
            console::note("warning: all processes are on one host, so no traffic leaves it");
        } else {
            let mut seen = HashSet::new();
            all.retain(|it| seen.insert(place(it)));
        }

        let mut names = HashMap::<_, usize>::new();
        all.iter().for_each(|it| *names.entry(it.1.name.clone()).or_default() += 1);
        let mut inventories = Vec::new();
        self.followers.clear();
        for (follower, mut host, inventory) in all {
            if names[&host.name] > 1 {
                host.name += &format!("#{}", host.rank);
            }
            self.followers.push(follower);
            self.hosts.push(host);
            inventories.push(inventory);
        }
        for rank in (0..size).filter(|rank| ranks.binary_search(rank).is_err()) {
            let lost = Some(format!("rank {rank} never joined"));
            self.hosts.push(Host { name: format!("#{rank}"), rank, lost });
            inventories.push(Inventory::default());
        }
        Ok((inventories, is_one_host))
    }

    fn measure_all(&mut self, rail: &mut Rail, members: &Members<'_>) -> Result<()> {
        let hosts: Vec<_> = members.iter().filter(|(_, it)| it.is_up).map(|(&it, _)| it).collect();
        let (rounds, mut settings) = (schedule::all_pairs(&hosts), self.settings(1));
        settings.timeout /= FIRST_TIMEOUT_DIVISOR;
        let count = rounds.len();
        for (index, pairs) in rounds.enumerate() {
            self.show_progress(rail, index == 0, format!("round {} of {count}", index + 1));
            self.round(pairs, rail, members, settings)?;
        }
        Ok(())
    }

    /// Measures suspects again, for longer each time, until they are cleared or have had their turns.
    fn confirm(&mut self, rail: &mut Rail, members: &Members<'_>) -> Result<()> {
        let share = self.arguments.fabric.slow_below / 100.0;
        for pass in 1.. {
            let faults = Faults::find(rail, &self.hosts, share);
            let mut suspects = suspects(rail, &faults);
            if suspects.is_empty() {
                break;
            }
            let count = suspects.len();
            self.show_progress(rail, pass == 1, format!("pairs to measure again: {count}"));
            // Alone, a pair shares no switch port or processor with another.
            let at_once = count.div_ceil(members.len());
            let settings = self.settings(1 + pass.min(3));
            while !suspects.is_empty() {
                let pairs = schedule::take_round(&mut suspects, at_once);
                pairs.iter().for_each(|&pair| rail.remark(pair).repeats += 1);
                self.round(pairs, rail, members, settings)?;
            }
        }
        Ok(())
    }

    /// Measures disjoint pairs at once, apart from those with a lost host.
    fn round(
        &mut self,
        mut pairs: Vec<Pair>,
        rail: &mut Rail,
        members: &Members<'_>,
        settings: Settings,
    ) -> Result<()> {
        pairs.retain(|pair| pair.iter().all(|&host| self.hosts[host].lost.is_none()));
        let connect_timeout = self.arguments.fabric.pair_timeout;
        let open =
            |&host: &usize| (host, Order::Open { port: members[&host].clone(), connect_timeout });
        let mut answers = self.ask(pairs.iter().flatten().map(open).collect(), Duration::ZERO)?;

        let (mut orders, corrupt) = (Vec::new(), self.arguments.flags.corrupt_client);
        for &[a, b] in &pairs {
            let [Some(Answer::Opened(first)), Some(Answer::Opened(second))] =
                [a, b].map(|it| answers.get(&it))
            else {
                continue;
            };
            for (host, peer) in [(a, second.clone()), (b, first.clone())] {
                let corrupts = corrupt == Some(self.hosts[host].rank.into());
                let settings = Settings { corrupts, ..settings };
                orders.push((host, Order::Measure { peer, goes_first: host == a, settings }));
            }
        }
        answers.retain(|_, answer| matches!(answer, Answer::Failed(_)));
        answers.extend(self.ask(orders, 12 * settings.timeout + 4 * settings.duration)?);
        pairs.into_iter().for_each(|pair| rail.add(pair, &self.outcome(pair, &mut answers)));
        Ok(())
    }

    fn outcome(&self, pair: Pair, answers: &mut BTreeMap<usize, Answer>) -> Outcome {
        let sides = pair.map(|host| match answers.remove(&host) {
            Some(Answer::Measured { latency_us, bytes_per_second, path, cpu_wait }) => {
                Ok((latency_us, bytes_per_second, path, cpu_wait))
            }
            other => Err((other.is_none(), self.failure(host, other))),
        });
        match sides {
            [Ok(a), Ok(b)] => Ok(Figures {
                latency_us: a.0.min(b.0),
                bytes_per_second: [a.1, b.1],
                paths: [a.2, b.2],
                cpu_wait: a.3 + b.3,
            }),
            // One side's failure makes the other fail too, so the more telling one is kept.
            [Err(a), Err(b)] => {
                Err(std::cmp::min_by_key(a, b, |(is_silent, it)| (it.fault, *is_silent)).1)
            }
            [Err((_, failure)), _] | [_, Err((_, failure))] => Err(failure),
        }
    }

    fn failure(&self, host: usize, answer: Option<Answer>) -> Failure {
        if let Some(Answer::Failed(failure)) = answer {
            return failure;
        }
        let follower = self.followers[host];
        let silence = || format!("{} did not carry out its order", self.group.name(follower));
        Failure { fault: Fault::Dead, reason: self.group.loss_of(follower).unwrap_or_else(silence) }
    }

    /// Sends each host its order, and returns the answers of those that give one in time.
    fn ask(
        &mut self,
        orders: Vec<(usize, Order)>,
        time: Duration,
    ) -> Result<BTreeMap<usize, Answer>> {
        self.number += 1;
        let (mut awaited, mut answers) = (HashMap::new(), BTreeMap::new());
        for (host, order) in orders {
            self.group.send(self.followers[host], &LeaderMessage::Fabric(self.number, order));
            awaited.insert(self.followers[host], host);
        }
        let deadline = Instant::now() + time + GRACE;
        while !awaited.is_empty() && Instant::now() < deadline {
            for (follower, message) in self.group.listen(interrupt::TICK)? {
                if let FollowerMessage::Fabric(number, answer) = message
                    && number == self.number
                {
                    answers.extend(awaited.remove(&follower).map(|host| (host, answer)));
                }
            }
            interrupt::check()?;
            awaited.retain(|&follower, _| !self.group.is_lost(follower));
        }
        for (host, &follower) in self.hosts.iter_mut().zip(&self.followers) {
            // A process that is stuck would hold up each of its later rounds as well.
            let stuck = || format!("{} stopped answering", self.group.name(follower));
            let stuck = awaited.contains_key(&follower).then(stuck);
            host.lost = host.lost.take().or(self.group.loss_of(follower)).or(stuck);
        }
        Ok(answers)
    }

    fn settings(&self, durations: u32) -> Settings {
        let duration = durations * self.arguments.flags.duration.unwrap_or(USUAL_DURATION);
        Settings { duration, timeout: self.arguments.fabric.pair_timeout, corrupts: false }
    }

    /// Prints a line each second. A launcher gives the leader no terminal on which to draw a bar.
    fn show_progress(&mut self, rail: &Rail, is_new_stage: bool, text: String) {
        if !self.arguments.final_only && (is_new_stage || self.last_note.elapsed().as_secs() > 0) {
            self.last_note = Instant::now();
            console::note(format_args!("{}: {text}", rail.name.escape_debug()));
        }
    }
}

/// The pairs to measure again. A sample confirms a cause that explains many, so that a dead device
/// does not cost a time-out for each host. The sample grows with each suspect that is cleared.
fn suspects(rail: &Rail, faults: &Faults) -> Vec<Pair> {
    let is_cleared = |pair: &&Pair| rail.repeats(**pair) > 0 && !faults.bad.contains_key(*pair);
    let sample = SAMPLE + rail.remarks.keys().filter(is_cleared).count();
    let mut suspects = Vec::new();
    for mut cause in faults.causes() {
        let turns = match cause.fault {
            Fault::Corrupt => 0,
            Fault::Dead | Fault::Stalled => 2,
            Fault::OtherPath | Fault::Slow | Fault::HighLatency => 3,
        };
        cause.pairs.sort_by_cached_key(|&pair| std::cmp::Reverse(rail.repeats(pair)));
        suspects
            .extend(cause.pairs.into_iter().take(sample).filter(|&it| rail.repeats(it) < turns));
    }
    suspects
}
