//! One thread's load: when operations are due, which they are, and how long they take.
//!
//! Latency counts from the time that an operation is due. In an open loop that is its scheduled
//! time, however late it is posted. In a closed loop it is when the window has room. The clock is
//! read once in each iteration, so operations that are posted together share one due time.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use fastrand::Rng;
use ucp::Result;

use super::counters::ThreadCounters;
use super::messages::TraceSpan;
use crate::base::Arrivals;
use crate::ops::traffic::{Backend, Initiator, Stopwatch};
use crate::options::plan::{Kind, Pattern};

pub(super) struct Generator<'a> {
    pattern: &'a Pattern,
    /// The running sums of the mix's weights.
    weights: Vec<f64>,
    sources: Vec<TrafficSource>,
    /// One queue for each entry of the mix, in each flow that this thread initiates.
    queues: Vec<Queue<'a>>,
    pub counters: ThreadCounters<'a>,
    /// The trace, which is full when this reaches its capacity.
    pub spans: Vec<TraceSpan>,
    open_spans: usize,
    /// When the last operation may be due.
    stop: u64,
}

/// A source of load, with its own window and schedule.
struct TrafficSource {
    /// The source's flows, as indices among those of the thread.
    flows: Range<usize>,
    arrivals: Option<Arrivals>,
    random: Rng,
    /// The incomplete operations, including those in `held`.
    outstanding: u64,
    /// Operations that are due, but for which the transport had no room.
    held: Option<Burst>,
}

#[derive(Clone, Copy)]
struct Burst {
    queue: usize,
    due: u64,
    count: u64,
}

struct Queue<'a> {
    initiator: Initiator<'a>,
    subflow: usize,
    source: usize,
    pending: VecDeque<PendingBurst>,
    retired: u64,
}

/// Posted operations that were due together. Their numbers are below `end`.
struct PendingBurst {
    due: u64,
    end: u64,
    span: Option<usize>,
}

impl<'a> Generator<'a> {
    /// `subflows` has the index in the pattern of each of `initiators`.
    pub(super) fn new(
        pattern: &'a Pattern,
        (initiators, subflows): (impl Iterator<Item = Initiator<'a>>, &[usize]),
        counters: ThreadCounters<'a>,
        mut random: Rng,
        (stop, trace_length): (u64, usize),
    ) -> Self {
        let flows = subflows.len() / pattern.mix.len();
        let width = if pattern.kind == Kind::Uniform { flows.max(1) } else { 1 };
        let source = |first| TrafficSource {
            flows: first..first + width,
            arrivals: pattern.arrivals.map(|(rate, spacing)| {
                Arrivals::new(spacing, rate / pattern.batch as f64, random.u64(..))
            }),
            random: random.fork(),
            outstanding: 0,
            held: None,
        };
        let queues = initiators.zip(subflows).enumerate().map(|(index, (initiator, &subflow))| {
            let (source, pending) = (index / pattern.mix.len() / width, VecDeque::new());
            Queue { initiator, subflow, source, pending, retired: 0 }
        });
        let weights = pattern.mix.iter().scan(0.0, |sum, entry| {
            *sum += entry.weight;
            Some(*sum)
        });
        Self {
            pattern,
            weights: weights.collect(),
            sources: (0..flows).step_by(width).map(source).collect(),
            queues: queues.collect(),
            counters,
            spans: Vec::with_capacity(trace_length),
            open_spans: 0,
            stop,
        }
    }

    /// Posts what is due, and says whether there was anything.
    #[inline]
    pub(super) fn issue(
        &mut self,
        backend: &mut dyn Backend,
        watch: &Stopwatch,
        now: u64,
    ) -> Result<bool> {
        let mut has_posted = false;
        for index in 0..self.sources.len() {
            while let Some(burst) =
                self.sources[index].held.take().or_else(|| self.draw(index, now))
            {
                let count = self.post(backend, watch, burst)?;
                has_posted |= count > 0;
                if count < burst.count {
                    self.sources[index].held = Some(Burst { count: burst.count - count, ..burst });
                    break;
                }
            }
        }
        Ok(has_posted)
    }

    /// Polls, and records what is complete. Returns the time, and whether anything happened.
    #[inline]
    pub(super) fn collect(
        &mut self,
        backend: &mut dyn Backend,
        watch: &Stopwatch,
    ) -> Result<(u64, bool)> {
        let before = if self.open_spans > 0 { watch.now() } else { 0 };
        let was_busy = backend.poll()?;
        self.queues.iter_mut().try_for_each(|queue| queue.initiator.update_completions(backend))?;
        let (now, legs) = (watch.now(), self.pattern.legs());
        self.counters.advance(now);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let complete = queue.initiator.complete();
            while queue.retired < complete
                && let Some(&PendingBurst { due, end, span }) = queue.pending.front()
            {
                let count = end.min(complete) - queue.retired;
                self.counters.record(index, [due, now], count, legs);
                self.sources[queue.source].outstanding -= count;
                queue.retired += count;
                queue.pending.pop_front_if(|_| end <= complete);
                if let Some(span) = span.filter(|_| end <= complete) {
                    self.spans[span].poll = Some([before, now]);
                    self.open_spans -= 1;
                }
            }
        }
        Ok((now, was_busy))
    }

    /// The operations that are incomplete, or that an open loop has yet to post.
    pub(super) fn unfinished(&self) -> u64 {
        let behind =
            |it: &Arrivals| it.expected_before(self.stop).saturating_mul(self.pattern.batch);
        let each =
            self.sources.iter().map(|it| (it.outstanding, it.arrivals.as_ref().map_or(0, behind)));
        each.fold(0, |sum, (outstanding, behind)| {
            sum.saturating_add(outstanding).saturating_add(behind)
        })
    }

    /// Records each unfinished operation with its latency so far, since omitting the slowest would
    /// understate the tail. Operations that were never posted are spread evenly over their time.
    #[cold]
    pub(super) fn record_unfinished(&mut self, now: u64) {
        const STEPS: u64 = 1000;
        let (legs, batch) = (self.pattern.legs(), self.pattern.batch);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let mut first = queue.retired;
            for PendingBurst { due, end, .. } in &mut queue.pending {
                let count = *end - mem::replace(&mut first, *end);
                self.counters.record(index, [mem::replace(due, u64::MAX), now], count, legs);
            }
        }
        for source in &mut self.sources {
            if let Some(Burst { queue, due, count }) = source.held {
                self.counters.record(queue, [due, now], count, legs);
            }
            let Some(arrivals) = source.arrivals.take() else { continue };
            let (first, mut before) = (arrivals.peek(), 0);
            let stride = (self.stop.saturating_sub(first) / STEPS).max(1);
            for due in (first..self.stop).step_by(stride as usize) {
                let after = arrivals.expected_before(self.stop.min(due + stride));
                let count = (after - mem::replace(&mut before, after)).saturating_mul(batch);
                if count > 0 {
                    self.counters.record(source.choose(&self.weights), [due, now], count, legs);
                }
            }
        }
    }

    #[inline]
    fn draw(&mut self, index: usize, now: u64) -> Option<Burst> {
        let (&Pattern { window, batch, .. }, is_tracing) = (self.pattern, self.is_tracing(now));
        let (source, entries) = (&mut self.sources[index], self.weights.len());
        let room = window - source.outstanding;
        let due = source.arrivals.as_ref().map_or(now, Arrivals::peek);
        if room < batch || due > now || due >= self.stop {
            return None;
        }
        let is_closed = source.arrivals.as_mut().map(Arrivals::take).is_none();
        let (mut queue, mut count) = (source.flows.start, batch);
        if source.flows.len() * entries > 1 {
            queue = source.choose(&self.weights);
        } else if is_closed && !is_tracing {
            // With only one queue, post everything that the window allows as one burst.
            count = if batch == 1 { room } else { room - room % batch };
        }
        source.outstanding += count;
        Some(Burst { queue, due, count })
    }

    #[inline]
    fn post(&mut self, backend: &mut dyn Backend, watch: &Stopwatch, burst: Burst) -> Result<u64> {
        let (Burst { due, .. }, before) = (burst, self.is_tracing(burst.due).then(|| watch.now()));
        let queue = &mut self.queues[burst.queue];
        let (first, count) =
            (queue.initiator.posted(), queue.initiator.start(backend, burst.count)?);
        if count > 0 {
            let span = before.map(|before| {
                let post = [before, watch.now()];
                self.spans.push(TraceSpan {
                    subflow: queue.subflow,
                    first,
                    count,
                    due,
                    post,
                    poll: None,
                });
                self.open_spans += 1;
                self.spans.len() - 1
            });
            queue.pending.push_back(PendingBurst { due, end: first + count, span });
        }
        Ok(count)
    }

    #[inline]
    fn is_tracing(&self, time: u64) -> bool {
        self.spans.len() < self.spans.capacity() && self.counters.measures(time)
    }
}

impl TrafficSource {
    /// Picks one of the source's queues at random, by the weights of the mix.
    #[inline]
    fn choose(&mut self, weights: &[f64]) -> usize {
        let (entries, fraction) = (weights.len(), self.random.f64());
        let point = fraction * weights[entries - 1];
        let entry = weights[..entries - 1].partition_point(|&sum| sum <= point);
        self.random.usize(self.flows.clone()) * entries + entry
    }
}
