//! A follower's main thread, which relays between the leader and the worker threads.

use std::collections::HashMap;
use std::net::Shutdown;
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ucp::{Config, Result};
use ucs::{Error, OsContext, error};

use super::counters::Slice;
use super::fabric::{meeting, probe};
use super::launch::Launch;
use super::messages::{
    Assignment, FollowerMessage, HEARTBEAT, Join, LeaderMessage, ThreadId, ThreadStatus,
};
use super::worker_thread::{Command, WorkerThread};
use crate::base::{Location, affinity, console, interrupt};
use crate::control::Link;
use crate::control::frames::Frames;
use crate::control::{frames, network, own_peer};
use crate::options::Arguments;
use crate::options::plan::Document;
use crate::options::selection::silence_warnings;

/// The leader's time-out is long, because a slow reader of its output can block it.
const LEADER_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) enum Event {
    LeaderMessage(LeaderMessage),
    FollowerMessage(FollowerMessage),
    Slice(ThreadId, Slice),
    Gone,
}

/// A worker thread's channel to the main thread.
pub(super) struct StatusSender {
    pub thread_id: ThreadId,
    events: Sender<Event>,
}

#[derive(Default)]
struct ThreadGroup {
    commands: HashMap<ThreadId, Sender<Command>>,
    threads: Vec<JoinHandle<()>>,
    is_halted: Arc<AtomicBool>,
    prober: Option<Sender<(u64, probe::Order)>>,
}

pub(super) fn join(launch: &Launch, arguments: &Arguments) -> Result<()> {
    affinity::pin(&arguments.cpus)?;
    let timeout = arguments.plan.join_timeout;
    let socket = match &arguments.plan.leader {
        Some(address) => network::await_leader(address, timeout)?,
        None => meeting::find_leader(timeout, |it| network::await_leader(it, Duration::ZERO))?,
    };
    follow(&socket, launch, timeout + LEADER_TIMEOUT)
}

/// Takes part in the plan of the parent process, which knows this rank and reports its errors.
pub(crate) fn follow_parent() -> ExitCode {
    let launch = Launch { rank: 0, processes: None, has_launcher: false };
    let socket = interrupt::catch().and_then(|()| own_peer::inherited_socket()).map_err(Into::into);
    console::exit_code(socket.and_then(|socket| follow(&socket, &launch, Duration::MAX)))
}

/// Runs the leader's commands. The first may take `timeout` to come.
fn follow(socket: &Link, launch: &Launch, mut timeout: Duration) -> Result<()> {
    let gone = || error!(ConnectionReset, "the leader went away before the plan was over");
    let send_status = |status: &FollowerMessage| frames::send(socket, status).map_err(|_| gone());
    let join = Join {
        rank: launch.rank,
        processes: launch.processes,
        pid: process::id(),
        location: Location::this()?,
    };
    frames::send(socket, &join).map_err(|_| gone())?;
    let (sender, events) = mpsc::channel();
    listen(socket.try_clone().or_cannot("share the leader's connection")?, sender.clone())?;

    let (mut group, mut last_received, mut last_sent) =
        (ThreadGroup::default(), Instant::now(), Instant::now());
    // Failed writes are mostly ignored: the reading thread gets the leader's reason, if any.
    loop {
        match events.recv_timeout(HEARTBEAT) {
            Ok(Event::LeaderMessage(LeaderMessage::End(None))) => break,
            Ok(Event::LeaderMessage(LeaderMessage::End(Some(reason)))) => {
                let reason = reason.replace(char::is_control, "?");
                return Err(error!(Rejected, "the leader ended the plan: {reason}").into());
            }
            Ok(Event::LeaderMessage(message)) => {
                (last_received, timeout) = (Instant::now(), LEADER_TIMEOUT);
                if let Err(error) = group.handle(message, &sender) {
                    send_status(&FollowerMessage::Failed(error.to_string()))?;
                    return Err(error);
                }
            }
            Ok(Event::FollowerMessage(status)) => drop(send_status(&status)),
            Ok(Event::Slice(thread_id, slice)) => {
                let _ = slice
                    .into_statuses()
                    .into_iter()
                    .try_for_each(|it| send_status(&FollowerMessage::Status(thread_id, it)));
            }
            Ok(Event::Gone) => return Err(gone().into()),
            Err(_) => {}
        }
        if last_received.elapsed() > timeout {
            return Err(error!(TimedOut, "the leader said nothing for {timeout:?}").into());
        }
        if let Err(error) = interrupt::check() {
            let _ = send_status(&FollowerMessage::Failed(error.to_string()));
            // During a run, wait for the leader to halt it and collect the measurements.
            if group.threads.is_empty() {
                return Err(error.into());
            }
        }
        if last_sent.elapsed() >= HEARTBEAT {
            last_sent = Instant::now();
            let _ = send_status(&FollowerMessage::Heartbeat);
        }
    }
    group.stop();
    let _ = socket.shutdown(Shutdown::Both);
    Ok(())
}

/// Reads on a separate thread, so that the two sides cannot block each other by writing.
fn listen(socket: Link, events: Sender<Event>) -> ucs::Result<()> {
    let read = move || {
        let mut frames = Frames::default();
        loop {
            match frames.next() {
                Ok(Some(message)) => drop(events.send(Event::LeaderMessage(message))),
                Ok(None) if frames.fill(&socket) => {}
                _ => return drop(events.send(Event::Gone)),
            }
        }
    };
    thread::Builder::new().spawn(read).map(drop).or_cannot("start a thread")
}

impl ThreadGroup {
    fn handle(&mut self, message: LeaderMessage, events: &Sender<Event>) -> Result<()> {
        match message {
            LeaderMessage::Prepare(assignment) => return self.prepare(*assignment, events),
            LeaderMessage::PeerInfo(thread_id, flow, peer_info) => {
                let _ = self
                    .commands
                    .get(&thread_id)
                    .map(|commands| commands.send(Command::PeerInfo(flow, peer_info)));
            }
            LeaderMessage::Start => {
                self.commands.values().for_each(|commands| drop(commands.send(Command::Start)))
            }
            LeaderMessage::Halt => {
                self.is_halted.store(true, Ordering::Relaxed);
                self.commands.values().for_each(|commands| drop(commands.send(Command::Halt)));
            }
            LeaderMessage::Fabric(number, order) => {
                let events = events.clone();
                let reply = move |number, answer| {
                    drop(
                        events
                            .send(Event::FollowerMessage(FollowerMessage::Fabric(number, answer))),
                    )
                };
                let prober = self.prober.take().map_or_else(|| probe::start(reply), Ok)?;
                let _ = self.prober.insert(prober).send((number, order));
            }
            LeaderMessage::Heartbeat | LeaderMessage::End(_) => {}
        }
        Ok(())
    }

    fn prepare(&mut self, assignment: Assignment, events: &Sender<Event>) -> Result<()> {
        self.stop();
        let mut config = Config::from_env()?;
        // The leader has shown the warnings, and peers are expected to disconnect in any order.
        silence_warnings(&mut config);
        let plan =
            Document::parse(&assignment.text)?.plan(assignment.point, assignment.launched)?;
        let shared = Arc::new((plan, assignment));
        for (index, pattern) in shared.0.patterns.iter().enumerate() {
            let threads =
                if pattern.ranks().contains(&shared.1.rank) { pattern.threads } else { 0 };
            for thread_id in (0..threads).map(|thread| ThreadId { pattern: index, thread }) {
                let (sender, commands) = mpsc::channel();
                let (shared, is_halted) = (Arc::clone(&shared), Arc::clone(&self.is_halted));
                let (config, status) =
                    (config.clone(), StatusSender { thread_id, events: events.clone() });
                let run = move || {
                    let (plan, assignment) = &*shared;
                    WorkerThread {
                        plan,
                        assignment,
                        config,
                        status,
                        commands,
                        is_halted: &is_halted,
                    }
                    .run();
                };
                let thread = thread::Builder::new().spawn(run);
                self.threads.push(thread.map_err(|error| Error::os("start a thread", error))?);
                self.commands.insert(thread_id, sender);
            }
        }
        Ok(())
    }

    fn stop(&mut self) {
        let Self { commands, threads, is_halted, .. } = std::mem::take(self);
        is_halted.store(true, Ordering::Relaxed);
        drop(commands);
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl StatusSender {
    /// Ignores an error, since the process is about to exit if the main thread has gone.
    pub(super) fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    pub(super) fn send_status(&self, status: ThreadStatus) {
        self.send(Event::FollowerMessage(FollowerMessage::Status(self.thread_id, status)));
    }

    pub(super) fn fail(&self, reason: String) {
        self.send(Event::FollowerMessage(FollowerMessage::Failed(reason)));
    }
}
