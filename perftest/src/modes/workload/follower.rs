//! A rank's main thread: between the leader's connection and the threads that make the traffic.

use std::collections::HashMap;
use std::net::Shutdown;
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use socket2::Socket;
use ucp::{Config, Result};
use ucs::{Error, OsContext, error};

use super::launch::Launch;
use super::messages::{Assignment, HEARTBEAT, Join, Note, Order, SeatId, SeatNote};
use super::seat::{Cue, Seat};
use super::tally::Slice;
use crate::base::host::Place;
use crate::base::{affinity, console, interrupt};
use crate::control::frames::Frames;
use crate::control::{frames, network, own_peer};
use crate::options::arguments::Arguments;
use crate::options::plan::Document;
use crate::options::selection::silence_warnings;

/// The leader may be held up by the reader of its output.
const LEADER_SILENCE: Duration = Duration::from_secs(30);

pub(super) enum Event {
    Order(Order),
    Note(Note),
    Slice(SeatId, Slice),
    Gone,
}

/// A seat's way to the main thread.
pub(super) struct Mouth {
    pub seat: SeatId,
    events: Sender<Event>,
}

/// The seats of one run.
#[derive(Default)]
struct Crew {
    cues: HashMap<SeatId, Sender<Cue>>,
    threads: Vec<JoinHandle<()>>,
    is_halted: Arc<AtomicBool>,
}

/// Takes part in the plan of the leader at `address`.
pub(super) fn join(address: &str, launch: &Launch, arguments: &Arguments) -> Result<()> {
    affinity::pin(&arguments.cpus)?;
    let patience = arguments.plan.join_timeout;
    let socket = network::await_leader(address, patience)?;
    follow(&socket, launch, patience + LEADER_SILENCE)
}

/// The same for the leader that started this process. That knows its rank, and reports its errors.
pub(crate) fn follow_parent() -> ExitCode {
    let launch = Launch { rank: 0, processes: None };
    let socket = interrupt::catch().and_then(|()| own_peer::inherited_socket()).map_err(Into::into);
    console::conclude(socket.and_then(|socket| follow(&socket, &launch, Duration::MAX)))
}

/// The leader may take `patience` to say its first word.
fn follow(socket: &Socket, launch: &Launch, mut patience: Duration) -> Result<()> {
    let gone = || error!(ConnectionReset, "the leader went away before the plan was over");
    let say = |note: &Note| frames::send(socket, note).map_err(|_| gone());
    let join = Join {
        rank: launch.rank,
        processes: launch.processes,
        pid: process::id(),
        place: Place::this()?,
    };
    frames::send(socket, &join).map_err(|_| gone())?;
    let (sender, events) = mpsc::channel();
    listen(socket.try_clone().or_cannot("share the leader's connection")?, sender.clone())?;

    let (mut crew, mut heard, mut spoke) = (Crew::default(), Instant::now(), Instant::now());
    // A write that fails leaves it to the reader to say why, which the leader may have told it.
    loop {
        match events.recv_timeout(HEARTBEAT) {
            Ok(Event::Order(Order::End(None))) => break,
            Ok(Event::Order(Order::End(Some(reason)))) => {
                let reason = reason.replace(char::is_control, "?");
                return Err(error!(Rejected, "the leader ended the plan: {reason}").into());
            }
            Ok(Event::Order(order)) => {
                (heard, patience) = (Instant::now(), LEADER_SILENCE);
                if let Err(error) = crew.obey(order, &sender) {
                    say(&Note::Failed(error.to_string()))?;
                    return Err(error);
                }
            }
            Ok(Event::Note(note)) => drop(say(&note)),
            Ok(Event::Slice(seat, slice)) => {
                let _ =
                    slice.into_notes().into_iter().try_for_each(|it| say(&Note::Seat(seat, it)));
            }
            Ok(Event::Gone) => return Err(gone().into()),
            Err(_) => {}
        }
        if heard.elapsed() > patience {
            return Err(error!(TimedOut, "the leader said nothing for {patience:?}").into());
        }
        if let Err(error) = interrupt::check() {
            let _ = say(&Note::Failed(error.to_string()));
            // While there is a run, the leader halts it and collects what was measured.
            if crew.threads.is_empty() {
                return Err(error.into());
            }
        }
        if spoke.elapsed() >= HEARTBEAT {
            spoke = Instant::now();
            let _ = say(&Note::Beat);
        }
    }
    crew.dismiss();
    let _ = socket.shutdown(Shutdown::Both);
    Ok(())
}

/// Reads on a thread of its own, so that neither side's writes can wait for the other's.
fn listen(socket: Socket, events: Sender<Event>) -> ucs::Result<()> {
    let read = move || {
        let mut frames = Frames::default();
        loop {
            match frames.next() {
                Ok(Some(order)) => drop(events.send(Event::Order(order))),
                Ok(None) if frames.fill(&socket) => {}
                _ => return drop(events.send(Event::Gone)),
            }
        }
    };
    thread::Builder::new().spawn(read).map(drop).or_cannot("start a thread")
}

impl Crew {
    fn obey(&mut self, order: Order, events: &Sender<Event>) -> Result<()> {
        match order {
            Order::Prepare(assignment) => return self.prepare(*assignment, events),
            Order::Card(seat, flow, card) => {
                let _ = self.cues.get(&seat).map(|cues| cues.send(Cue::Card(flow, card)));
            }
            Order::Start => self.cues.values().for_each(|cues| drop(cues.send(Cue::Start))),
            Order::Halt => {
                self.is_halted.store(true, Ordering::Relaxed);
                self.cues.values().for_each(|cues| drop(cues.send(Cue::Halt)));
            }
            Order::Beat | Order::End(_) => {}
        }
        Ok(())
    }

    fn prepare(&mut self, assignment: Assignment, events: &Sender<Event>) -> Result<()> {
        self.dismiss();
        let mut config = Config::from_env()?;
        // The leader has warned, and peers that end in any order are no news.
        silence_warnings(&mut config);
        let plan =
            Document::parse(&assignment.text)?.plan(assignment.point, assignment.launched)?;
        let shared = Arc::new((plan, assignment));
        for (index, pattern) in shared.0.patterns.iter().enumerate() {
            let threads =
                if pattern.ranks().contains(&shared.1.rank) { pattern.threads } else { 0 };
            for seat in (0..threads).map(|thread| SeatId { pattern: index, thread }) {
                let (sender, cues) = mpsc::channel();
                let (shared, is_halted) = (Arc::clone(&shared), Arc::clone(&self.is_halted));
                let (config, mouth) = (config.clone(), Mouth { seat, events: events.clone() });
                let run = move || {
                    let (plan, assignment) = &*shared;
                    Seat { plan, assignment, config, mouth, cues, is_halted: &is_halted }.run();
                };
                let thread = thread::Builder::new().spawn(run);
                self.threads.push(thread.map_err(|error| Error::os("start a thread", error))?);
                self.cues.insert(seat, sender);
            }
        }
        Ok(())
    }

    fn dismiss(&mut self) {
        let Self { cues, threads, is_halted } = std::mem::take(self);
        is_halted.store(true, Ordering::Relaxed);
        drop(cues);
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl Mouth {
    /// If the main thread is gone, so is the process in a moment.
    pub(super) fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    pub(super) fn say(&self, note: SeatNote) {
        self.send(Event::Note(Note::Seat(self.seat, note)));
    }

    pub(super) fn fail(&self, reason: String) {
        self.send(Event::Note(Note::Failed(reason)));
    }
}
