//! Showing a live worker's counters to another process of the same user.
//!
//! The inspector finds the workers' Unix sockets under `/proc` and connects to each. The service thread
//! passes the question on to the worker, and answers without counters if the worker does not. The answer
//! comes in a memory file, since it can outgrow a frame.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use ucs::{OsContext, Result};
use uct::Parcel;

use crate::Pending;
use crate::counters::{Inspection, WorkerCounters};
use crate::wireup::channel::Channel;
use crate::wireup::manager::{ConnectionManager, Role, Timer};
use crate::wireup::message::{Frame, Message};
use crate::wireup::target::{self, Target};
use crate::wireup::{SocketId, WireupEvent};

/// How long a worker has to answer.
const WORKER_TIME: Duration = Duration::from_secs(1);
/// How long the worker's process has to answer at all.
const PROCESS_TIME: Duration = Duration::from_secs(5);
/// The longest answer, which is enough for a million endpoints.
const MAX_ANSWER: u64 = 256 << 20;

/// Asks each worker of the live process `pid` for its counters.
///
/// That process must have been started with `UCX_INSPECT=y`, by the same user, in this network
/// namespace. A worker answers when it next progresses, and is given a second for that.
pub fn inspect(pid: u32) -> crate::Result<Vec<Inspection>> {
    let deadline = Instant::now() + PROCESS_TIME;
    let inspections = find_workers(pid).and_then(|workers| {
        // All are asked first, so that those which do not progress wait side by side.
        let channels = workers.into_iter().map(ask).collect::<Result<Vec<_>>>()?;
        channels.into_iter().map(|channel| read_answer(channel, deadline)).collect()
    });
    Ok(inspections.map_err(|error| error.context(format_args!("cannot inspect process {pid}")))?)
}

fn find_workers(pid: u32) -> Result<Vec<u64>> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).or_cannot("list its descriptors")?;
    let files: HashSet<_> = files
        .filter_map(|file| fs::read_link(file.ok()?.path()).ok()?.to_str().map(String::from))
        .collect();
    let table = fs::read(format!("/proc/{pid}/net/unix")).or_cannot("list its sockets")?;
    let table = String::from_utf8_lossy(&table);
    let workers = table.lines().filter_map(|line| {
        let [.., inode, name] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        Target::worker_of(name.strip_prefix('@')?)
            .filter(|_| files.contains(&format!("socket:[{inode}]")))
    });
    let mut workers: Vec<_> = workers.collect();
    workers.sort_unstable();
    workers.dedup();
    if workers.is_empty() {
        return Err(ucs::error!(NotConnected, "it has no ucx-rs worker"));
    }
    Ok(workers)
}

fn ask(worker: u64) -> Result<Channel> {
    let socket = Target::Unix(worker).dial();
    let mut channel = Channel::new(socket.or_cannot("reach it from this network namespace")?);
    channel.send(Message::Inspect).map(|()| channel)
}

fn read_answer(mut channel: Channel, deadline: Instant) -> Result<Inspection> {
    let Frame { message, parcels } = loop {
        if let Some(frame) = channel.receive()? {
            break frame;
        }
        let left = deadline.checked_duration_since(Instant::now());
        let left =
            left.ok_or_else(|| ucs::error!(TimedOut, "it does not answer; is it stopped?"))?;
        // Whatever ends the wait, the loop checks again.
        let mut readable = [PollFd::new(&channel.socket, PollFlags::IN)];
        let _ = poll(&mut readable, Timespec::try_from(left).ok().as_ref());
    };
    let file = parcels.into_iter().flat_map(|parcel| parcel.descriptors).next();
    let (Message::Inspected, Some(file)) = (&message, file) else {
        return Err(message.into_error());
    };
    let (mut file, mut bytes) = (File::from(file.into_owned()), Vec::new());
    let read = file.rewind().and_then(|()| file.take(MAX_ANSWER).read_to_end(&mut bytes));
    read.or_cannot("read its answer")?;
    postcard::from_bytes(&bytes).map_err(|error| ucs::error!(Rejected, "bad answer ({error})"))
}

pub(super) fn on_inspect(manager: &mut ConnectionManager, socket: SocketId) -> Result<()> {
    if !target::is_local(manager.sockets.fd(socket)) {
        return Err(ucs::error!(Rejected, "only its own user may inspect it"));
    }
    if !manager.settings().inspect {
        return Err(ucs::error!(Rejected, "it was not started with UCX_INSPECT=y"));
    }
    manager.change_role(socket, Role::Inspector);
    manager.set_timer(Timer::Socket(socket), WORKER_TIME);
    manager.mailbox.post(WireupEvent::Inspect(socket));
    Ok(())
}

/// Sends the worker's `answer`, or what the service thread knows if there is none, and hangs up.
pub(crate) fn answer(
    manager: &mut ConnectionManager,
    socket: SocketId,
    answer: Option<(WorkerCounters, Vec<Pending>)>,
) {
    if !matches!(manager.sockets.role(socket), Some(Role::Inspector)) {
        return;
    }
    let (counters, pending) = answer.unzip();
    let inspection = Inspection {
        id: manager.local.address.worker_id(),
        peers: manager.controls.iter().map(|(_, control)| control.peer.to_string()).collect(),
        counters,
        pending: pending.unwrap_or_default(),
    };
    match write_to_file(&inspection) {
        Ok(parcel) => manager
            .answer_and_close(socket, Frame { message: Message::Inspected, parcels: vec![parcel] }),
        Err(error) => manager.refuse(socket, &error),
    }
}

fn write_to_file(inspection: &Inspection) -> Result<Parcel> {
    let bytes = postcard::to_stdvec(inspection).expect("plain data always serializes");
    let file =
        memfd_create("ucx-rs counters", MemfdFlags::CLOEXEC).or_cannot("make a memory file")?;
    let mut file = File::from(file);
    file.write_all(&bytes).or_cannot("write to a memory file")?;
    Ok(Parcel { bytes: Vec::new(), descriptors: vec![std::os::fd::OwnedFd::from(file).into()] })
}
