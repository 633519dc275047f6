//! Threads that each talk to their counterpart, over the one control connection.
//!
//! Each thread gets its own [`Control`] on a socket pair, and runs as if it were the only one. The
//! thread that started them relays their bytes over the real connection.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::panic::resume_unwind;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use socket2::Socket;
use ucp::{Error, Result};
use ucs::{OsContext, Status};

use super::{Control, Message, socket_pair, with_input};

struct Member<'scope> {
    index: usize,
    socket: Socket,
    thread: ScopedJoinHandle<'scope, Result<()>>,
}

/// Runs `work` on each of `count` threads, until all have ended. If one fails, so do the others.
pub(crate) fn run_threads(
    control: &mut Control,
    count: usize,
    work: impl Fn(usize, &mut Control) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let (peer, work) = (control.peer, &work);
        let start = |index| {
            let (socket, theirs) = socket_pair()?;
            let thread = thread::Builder::new()
                .name(format!("perftest-{index}"))
                .spawn_scoped(scope, move || work(index, &mut Control::new(theirs, peer)))
                .or_cannot(format_args!("start thread {index} of {count} (-T)"))?;
            Ok(Member { index, socket, thread })
        };
        let mut members = (0..count).map(start).collect::<Result<Vec<_>>>()?;
        let outcome = relay(control, &mut members);
        members.iter().for_each(|member| drop(member.socket.shutdown(Shutdown::Both)));
        let outcomes: Vec<_> = members.into_iter().map(Member::join).collect();
        let errors = [outcome].into_iter().chain(outcomes).filter_map(Result::err);
        errors.min_by_key(distance_from_cause).map_or(Ok(()), Err)
    })
}

/// Relays bytes until every thread has ended, or one has failed.
fn relay(control: &mut Control, members: &mut Vec<Member<'_>>) -> Result<()> {
    let mut is_listening = true;
    while !members.is_empty() {
        while is_listening && let Some(message) = control.take(Duration::ZERO)? {
            if let Message::Relayed { thread, bytes } = message {
                // Bytes for a thread that has ended are dropped.
                let member = members.iter_mut().find(|member| member.index == thread);
                let _ = member.map(|member| member.socket.write_all(&bytes));
            } else {
                // The peer has moved on to the next test, so nothing more comes for this one.
                control.early.push_front(message);
                members.iter().for_each(|member| drop(member.socket.shutdown(Shutdown::Write)));
                is_listening = false;
            }
        }
        let sockets = members.iter().map(|member| &member.socket);
        let sockets = sockets.chain(is_listening.then_some(&control.socket.socket));
        let position = with_input(sockets.map(Socket::as_fd), None)?.iter().position(|&has| has);
        let Some(position) = position.filter(|&it| it < members.len()) else { continue };
        let (member, mut bytes) = (&mut members[position], [0; 4096]);
        match member.socket.read(&mut bytes) {
            Ok(0) | Err(_) => members.swap_remove(position).join()?,
            Ok(count) => control
                .send(&Message::Relayed { thread: member.index, bytes: bytes[..count].into() })?,
        }
    }
    Ok(())
}

impl Member<'_> {
    fn join(self) -> Result<()> {
        self.thread.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// Ranks errors from cause to symptom: a local error, the peer's reported error, a disconnection.
fn distance_from_cause(error: &Error) -> u8 {
    match error.status() {
        Status::ConnectionReset | Status::NotConnected => 2,
        Status::Rejected => 1,
        _ => 0,
    }
}
