//! The leader's connections to its followers: joining, heartbeats, and detecting failures.

use std::os::fd::AsFd;
use std::process::Child;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Status, error};

use super::messages::{FollowerMessage, HEARTBEAT, Join, LeaderMessage};
use crate::base::interrupt::TICK;
use crate::base::{Location, affinity, console, interrupt};
use crate::control;
use crate::control::Link;
use crate::control::frames::Frames;
use crate::control::{frames, network, own_peer};

/// A follower that sends nothing for this long is taken to be lost.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

/// What becomes of ranks that have not joined in time.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Absence {
    Fatal,
    /// The group goes on without them. Its methods then take an index into [`Group::ranks`].
    Allowed,
}

pub(super) struct Group {
    members: Vec<Member>,
    /// The followers that this process started. They are killed when the group is dropped.
    children: Vec<Child>,
    last_sent: Instant,
    /// A loss is reported before a failure, since a lost process usually makes the others fail.
    loss: Option<Error>,
    failure: Option<Error>,
}

struct Member {
    socket: Link,
    frames: Frames,
    join: Join,
    last_received: Instant,
    /// How the follower was lost, if it was.
    loss: Option<String>,
    /// Whether the follower has reported a failure, so that its exit is expected.
    has_failed: bool,
}

impl Group {
    /// Starts rank 0 and waits at `listener` for the others. With no listener, starts every rank.
    pub(super) fn gather(
        mut listener: Option<network::Listener>,
        size: u32,
        timeout: Duration,
        absence: Absence,
    ) -> Result<Self> {
        let (members, children, last_sent) = (Vec::new(), Vec::new(), Instant::now());
        let mut group = Self { members, children, last_sent, loss: None, failure: None };
        let mut sockets = Vec::new();
        for _ in 0..if listener.is_some() { 1 } else { size } {
            let (child, socket) = own_peer::spawn("--own-rank", true)?;
            group.children.push(child);
            sockets.push(socket);
        }
        for (rank, socket) in (0..).zip(sockets) {
            let mut member = Member::await_join(socket, 12 * HEARTBEAT_TIMEOUT)
                .map_err(|it| it.context(format!("rank {rank}")))?;
            member.join.rank = rank;
            group.members.push(member);
        }
        if let Some(listener) = &mut listener {
            console::note(format_args!(
                "Waiting for {} ranks on port {}",
                size - 1,
                listener.port()?
            ));
            match group.accept_next(listener, size, timeout) {
                Err(error) if absence == Absence::Allowed && error.status() == Status::TimedOut => {
                    console::note(format_args!("warning: {error}"));
                }
                Err(error) => {
                    group.end(Some(error.to_string()));
                    return Err(error);
                }
                Ok(()) => {}
            }
        }
        group.members.sort_by_key(|member| member.join.rank);
        Ok(group)
    }

    fn accept_next(
        &mut self,
        listener: &mut network::Listener,
        size: u32,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Instant::now() + timeout;
        while self.members.len() < size as usize {
            interrupt::check()?;
            let handshake = listener.accept_next(Some(Instant::now() + TICK))?;
            // Send heartbeats to the waiting ranks, and free the rank of any that has exited.
            self.listen(Duration::ZERO)?;
            self.members.retain(|member| member.loss.is_none());
            (self.loss, self.failure) = (None, None);
            let is_absent = |rank: &u32| self.members.iter().all(|it| it.join.rank != *rank);
            if Instant::now() > deadline {
                let absent: Vec<_> = (0..size).filter(is_absent).map(|it| it as usize).collect();
                let absent = affinity::describe(&absent);
                return Err(error!(
                    TimedOut,
                    "after {timeout:?} these ranks have not come: {absent}"
                ));
            }
            let Some((socket, address)) = handshake else { continue };
            let refusal = match Member::await_join(socket, HEARTBEAT) {
                Err(error) => error.to_string(),
                Ok(member) => {
                    let Join { rank, processes, .. } = member.join;
                    let refusal = match processes.filter(|&it| it != size) {
                        Some(theirs) => {
                            format!("rank {rank} expects {theirs} processes, not {size}")
                        }
                        None if rank >= size => format!("there is no rank {rank} of {size}"),
                        None if !is_absent(&rank) => format!("rank {rank} is taken"),
                        None => {
                            self.members.push(member);
                            continue;
                        }
                    };
                    let _ =
                        frames::send(&member.socket, &LeaderMessage::End(Some(refusal.clone())));
                    refusal
                }
            };
            console::note(format_args!("Dropped {address}: {refusal}"));
        }
        Ok(())
    }

    pub(super) fn locations(&self) -> Vec<Location> {
        self.members.iter().map(|member| member.join.location.clone()).collect()
    }

    pub(super) fn ranks(&self) -> Vec<u32> {
        self.members.iter().map(|member| member.join.rank).collect()
    }

    pub(super) fn name(&self, rank: u32) -> String {
        let Join { rank, pid, location, .. } = &self.members[rank as usize].join;
        format!(
            "rank {rank} (process {pid} on {})",
            location.host.name.replace(char::is_control, "?")
        )
    }

    pub(super) fn is_lost(&self, rank: u32) -> bool {
        self.members[rank as usize].loss.is_some()
    }

    pub(super) fn loss_of(&self, rank: u32) -> Option<String> {
        self.members[rank as usize].loss.clone()
    }

    pub(super) fn health(&self) -> Result<()> {
        self.loss.as_ref().or(self.failure.as_ref()).cloned().map_or(Ok(()), Err)
    }

    pub(super) fn fail(&mut self, rank: u32, reason: &str) {
        let reason = reason.replace(char::is_control, " ");
        self.failure.get_or_insert(error!(Rejected, "{} failed: {reason}", self.name(rank)));
    }

    pub(super) fn send(&mut self, rank: u32, message: &LeaderMessage) {
        let member = &self.members[rank as usize];
        // Leave the diagnosis to `listen`, which first reads what the follower has sent.
        if member.loss.is_none() && frames::send(&member.socket, message).is_err() {
            let _ = member.socket.shutdown(std::net::Shutdown::Read);
        }
    }

    pub(super) fn broadcast(&mut self, message: &LeaderMessage) {
        (0..self.members.len() as u32).for_each(|rank| self.send(rank, message));
    }

    /// Waits up to `timeout`, and returns the followers' reports, with their ranks.
    pub(super) fn listen(&mut self, timeout: Duration) -> Result<Vec<(u32, FollowerMessage)>> {
        if self.last_sent.elapsed() >= HEARTBEAT {
            self.last_sent = Instant::now();
            self.broadcast(&LeaderMessage::Heartbeat);
        }
        let live: Vec<_> = (0..self.members.len() as u32).filter(|&it| !self.is_lost(it)).collect();
        let sockets = live.iter().map(|&rank| self.members[rank as usize].socket.as_fd());
        let (now, mut statuses) = (Instant::now(), Vec::new());
        let ready = control::with_input(sockets, Some(now + timeout))?;
        for (rank, is_ready) in live.into_iter().zip(ready) {
            let member = &mut self.members[rank as usize];
            let mut loss_reason = match is_ready {
                true if !member.frames.fill(&member.socket) => Some("went away".to_owned()),
                false if now > member.last_received + HEARTBEAT_TIMEOUT => {
                    Some(format!("said nothing for {HEARTBEAT_TIMEOUT:?}"))
                }
                _ => None,
            };
            member.last_received = if is_ready { now } else { member.last_received };
            let mut has_failed = false;
            while loss_reason.is_none() {
                match self.members[rank as usize].frames.next() {
                    Ok(Some(FollowerMessage::Failed(reason))) => {
                        has_failed = true;
                        self.fail(rank, &reason);
                    }
                    Ok(Some(FollowerMessage::Heartbeat)) => {}
                    Ok(Some(report)) => statuses.push((rank, report)),
                    Ok(None) => break,
                    Err(flaw) => loss_reason = Some(flaw),
                }
            }
            self.members[rank as usize].has_failed |= has_failed;
            if let Some(loss_reason) = loss_reason {
                let loss = error!(ConnectionReset, "{} {loss_reason}", self.name(rank));
                let member = &mut self.members[rank as usize];
                member.loss = Some(loss.to_string());
                self.loss = self.loss.take().or((!member.has_failed).then_some(loss));
            }
        }
        Ok(statuses)
    }

    /// Tells the followers to exit, with the reason if the plan has failed.
    pub(super) fn end(mut self, reason: Option<String>) {
        for member in &self.members {
            let _ = frames::send(&member.socket, &LeaderMessage::End(reason.clone()));
        }
        // Keep reading: closing with unread bytes resets a connection, and could lose the message.
        let deadline = Instant::now() + 2 * HEARTBEAT;
        while self.members.iter().any(|it| it.loss.is_none()) && Instant::now() < deadline {
            self.last_sent = Instant::now();
            let _ = self.listen(TICK);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| drop(child.kill()));
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}

impl Member {
    fn await_join(socket: Link, timeout: Duration) -> Result<Self> {
        let (mut frames, deadline) = (Frames::default(), Instant::now() + timeout);
        let _ = socket.set_write_timeout(Some(HEARTBEAT_TIMEOUT));
        loop {
            if let Some(join) = frames.next().map_err(|flaw| error!(Io, "it {flaw}"))? {
                let last_received = Instant::now();
                return Ok(Self {
                    socket,
                    frames,
                    join,
                    last_received,
                    loss: None,
                    has_failed: false,
                });
            }
            if !control::await_input([&socket], Some(deadline))? || !frames.fill(&socket) {
                return Err(error!(Rejected, "it did not join the plan"));
            }
        }
    }
}
