//! Replacing the lanes of an established connection: when one has failed, when a broken path has
//! come back, and when a pair that moves bulk data deserves lanes that do not scale.
//!
//! ```text
//! Rewire(Replace)  ->                         on a new socket, to any address of the peer's
//!                  <-  LaneWelcome
//! (the negotiation of lanes; then each side seals its journal)
//! Replay          <->  Replay                 in parts, each answered by ReplayTaken
//! ```
//!
//! A side that has the peer's whole replay gives its worker the new lanes. It sends on them only once
//! the peer has taken its own. So wherever a handshake breaks off, nothing is lost, and the next one
//! starts from the journals as they are. Of two crossing calls, that of the lower worker id survives.
//!
//! A journal is confirmed every 16 KiB, and a lane takes nothing more while 32 MiB are unconfirmed. Each
//! worker delivers the frames that it has not had, repeats its unconfirmed puts and gets, and goes on.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::time::{Duration, Instant};

use ucs::{Result, Status, log_info, log_warn};
use uct::keepalive::LONG_SILENCE;

use crate::Error;
use crate::journal::SharedJournal;
use crate::select::{InterfacePair, LanePlan};
use crate::wireup::manager::{ConnectionManager, Dial, DialPurpose, Timer};
use crate::wireup::message::{Credentials, Errand, Message};
use crate::wireup::negotiation::{Lanes, Negotiation, Replacement};
use crate::wireup::proto::established::{self, Outcome, keepalive_step};
use crate::wireup::proto::{self, lanes, trial};
use crate::wireup::target::Target;
use crate::wireup::{ControlEvent, ControlId, SocketId, Switch, WireupEvent};

/// The bytes of a replay in one control frame.
const PART: usize = 60 << 10;

/// How long the adapters have to finish their atomic operations before the old lanes are stopped.
const ATOMICS_TIME: Duration = Duration::from_millis(100);

/// The pause after a handshake that has broken off, and how many a watched connection survives in a row.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAX_INTERRUPTIONS: u32 = 4;

/// A broken path is tried after one keepalive step, and then ever more rarely, down to once in this many.
const MAX_TRIAL_STEPS: u32 = 8;

#[derive(Default)]
pub(crate) struct State {
    connections: HashMap<ControlId, Replaceable>,
    /// The number of those that count against the budget for lanes that do not scale.
    bulk_count: usize,
    /// The entry of the last trial that has opened an interface, which locks memory.
    last_trial: Option<ControlId>,
    /// Our interfaces whose failure has drawn a warning, and that have not been taken back since.
    warned: HashSet<usize>,
}

struct Replaceable {
    journal: SharedJournal,
    /// The lanes that the worker was given last, and how many sets it had before them.
    plan: LanePlan,
    generation: u32,
    /// The lanes that the connection started with.
    first_lanes: Vec<InterfacePair>,
    terms: Replacement,
    /// How many of the worker's connections may be bulk ones, if this could become one.
    budget: Option<usize>,
    need: Need,
    /// The entries that call, or try paths, on the connection's behalf.
    errands: Vec<ControlId>,
    trial_steps: u32,
    interruptions: u32,
}

enum Need {
    None,
    /// The present lanes work, but there are better ones.
    Improvement,
    /// The present lanes carry nothing, for this reason and since then.
    Repair(ucs::Error, Instant),
}

/// The exchange of replays.
pub(crate) struct Stage {
    lanes: Lanes,
    outcome: Outcome,
    /// Our replay, once it has been made, and how much of it has been sent.
    ours: Option<(Vec<u8>, usize)>,
    theirs: Vec<u8>,
    has_theirs: bool,
    is_taken: bool,
}

fn state(manager: &mut ConnectionManager, id: ControlId) -> &mut Replaceable {
    manager.protocols.failover.connections.get_mut(&id).expect("the connection has a journal")
}

fn is_protected(manager: &ConnectionManager, id: ControlId) -> bool {
    manager.protocols.failover.connections.contains_key(&id)
}

/// Gives a new connection a journal, if its lanes may come to be replaced. A client dials no address
/// but its listener's, so that is never so between the two.
pub(super) fn protect(
    manager: &mut ConnectionManager,
    id: ControlId,
    plan: &LanePlan,
) -> Option<SharedJournal> {
    let control = &manager.controls[id];
    let paths = manager.local.paths(&control.peer);
    let connection =
        (control.origin.addresses.is_none() && paths.may_replace(plan)).then(|| Replaceable {
            journal: SharedJournal::default(),
            plan: plan.clone(),
            generation: 0,
            first_lanes: plan.lanes.clone(),
            terms: Replacement::default(),
            budget: paths.budget(plan),
            need: Need::None,
            errands: Vec::new(),
            trial_steps: 1,
            interruptions: 0,
        })?;
    // The peer must be able to call, even if the program never gives our address away.
    manager.sockets.open_ports();
    Some(manager.protocols.failover.connections.entry(id).or_insert(connection).journal.clone())
}

/// The worker has found that `lane` of its lanes of `generation` has failed.
pub(crate) fn on_lane_failed(
    manager: &mut ConnectionManager,
    id: ControlId,
    (generation, lane): (u32, usize),
    error: ucs::Error,
) {
    if !is_protected(manager, id) || state(manager, id).generation != generation {
        return;
    }
    let Replaceable { plan, terms, trial_steps, .. } = state(manager, id);
    // A reset comes from the peer, which has left the lane or has exited.
    if error.status() != Status::ConnectionReset && !terms.broken.contains(&plan.lanes[lane]) {
        terms.broken.push(plan.lanes[lane]);
        *trial_steps = 1;
    }
    need_repair(manager, id, error);
    advance(manager, id);
}

fn need_repair(manager: &mut ConnectionManager, id: ControlId, error: ucs::Error) {
    let need = &mut state(manager, id).need;
    if !matches!(need, Need::Repair(..)) {
        *need = Need::Repair(error, Instant::now());
    }
}

/// The worker has found that the connection moves bulk data, or accesses remote memory.
pub(crate) fn on_bulk(manager: &mut ConnectionManager, id: ControlId) {
    let expected = manager.local.context.0.expected_endpoints;
    if is_protected(manager, id)
        && state(manager, id).budget.is_some_and(|budget| budget < expected)
        && !state(manager, id).terms.is_bulk
        && try_make_bulk(manager, id)
    {
        improve(manager, id);
    }
}

fn try_make_bulk(manager: &mut ConnectionManager, id: ControlId) -> bool {
    let State { connections, bulk_count, .. } = &mut manager.protocols.failover;
    let Some(Replaceable { terms, budget, .. }) = connections.get_mut(&id) else { return false };
    if !terms.is_bulk && budget.is_some_and(|budget| *bulk_count < budget) {
        (terms.is_bulk, *bulk_count) = (true, *bulk_count + 1);
    }
    terms.is_bulk
}

fn improve(manager: &mut ConnectionManager, id: ControlId) {
    if let need @ Need::None = &mut state(manager, id).need {
        *need = Need::Improvement;
    }
    advance(manager, id);
}

/// Calls the peer if the connection needs other lanes, unless a handshake or a call is under way.
fn advance(manager: &mut ConnectionManager, id: ControlId) {
    let is_idle = matches!(
        manager.controls[id].stage,
        proto::Stage::Established(_) | proto::Stage::Interrupted
    );
    if !is_idle || call_of(manager, id).is_some() {
        return;
    }
    let mut negotiation = Negotiation::new(manager.controls[id].peer.clone(), false);
    let terms = negotiation.replacement.insert(state(manager, id).terms.clone()).clone();
    let (selected, Replaceable { need, plan, .. }) =
        (negotiation.select(&manager.local), state(manager, id));
    match (selected, need) {
        (Ok(best), Need::Improvement) if best == *plan => rest(manager, id),
        (_, Need::None) | (Err(_), Need::Improvement) => rest(manager, id),
        (Ok(_), _) => {
            let broken = terms.broken.iter().map(|pair| pair.mirrored()).collect();
            let errand = Errand::Replace { broken, is_bulk: terms.is_bulk };
            start_errand(manager, id, proto::Stage::Calling(id), errand, None);
        }
        (Err(_), Need::Repair(..)) => {
            if !try_paths(manager, id, terms.broken) {
                on_no_path(manager, id);
            }
        }
    }
}

/// Leaves the lanes as they are, until it is time to try the broken paths.
fn rest(manager: &mut ConnectionManager, id: ControlId) {
    let Replaceable { need, terms, trial_steps, .. } = state(manager, id);
    let (is_whole, steps) = (terms.broken.is_empty(), *trial_steps);
    *need = Need::None;
    if !is_whole {
        manager.set_timer(Timer::Rewire(id), steps * keepalive_step(manager));
    }
}

/// Ends a connection that needs repair and has no path, unless it rides out outages.
fn on_no_path(manager: &mut ConnectionManager, id: ControlId) {
    let limit = if manager.controls[id].is_watched { Duration::ZERO } else { LONG_SILENCE };
    match state(manager, id).need {
        Need::Repair(_, since) if since.elapsed() >= limit => end(manager, id),
        Need::Repair(..) => manager.set_timer(Timer::Rewire(id), keepalive_step(manager)),
        Need::Improvement => {
            manager.set_timer(Timer::Rewire(id), MAX_TRIAL_STEPS * keepalive_step(manager))
        }
        Need::None => rest(manager, id),
    }
}

fn end(manager: &mut ConnectionManager, id: ControlId) {
    let error = match &state(manager, id).need {
        Need::Repair(error, _) => error.clone(),
        _ => uct::transport::hung_up(),
    };
    let text = format!("{}: {error}", manager.controls[id].peer);
    established::hang_up(manager, id);
    manager.end_control(id, Error::ConnectionLost(text.into()));
}

pub(super) fn on_timer(manager: &mut ConnectionManager, id: ControlId) {
    if !is_protected(manager, id)
        || matches!(manager.controls[id].stage, proto::Stage::Negotiating(_))
    {
        return;
    }
    if let proto::Stage::Replaying(stage) = &manager.controls[id].stage {
        if stage.ours.is_none()
            && let Err(error) = send_part(manager, id)
        {
            on_handshake_failed(manager, id, &error);
        }
        return;
    }
    let last = manager.protocols.failover.last_trial.and_then(|id| manager.controls.get(id));
    let must_wait =
        matches!(last.map(|it| &it.stage), Some(proto::Stage::Trying(it)) if it.has_interface());
    let Replaceable { need: Need::None, terms, trial_steps, .. } = state(manager, id) else {
        return advance(manager, id);
    };
    // The paths take turns.
    let next = terms.broken.first().copied().filter(|_| !must_wait);
    if next.is_some() {
        terms.broken.rotate_left(1);
        *trial_steps = MAX_TRIAL_STEPS.min(2 * *trial_steps);
    }
    if !try_paths(manager, id, next) {
        rest(manager, id);
    }
}

/// Starts a trial of each of `pairs`, unless some are under way. Says whether any is under way now.
fn try_paths(
    manager: &mut ConnectionManager,
    id: ControlId,
    pairs: impl IntoIterator<Item = InterfacePair>,
) -> bool {
    if state(manager, id).errands.is_empty() {
        for pair in pairs {
            let Ok((stage, errand, targets)) = trial::prepare(manager, id, pair) else { continue };
            let has_interface = stage.has_interface();
            let entry =
                start_errand(manager, id, proto::Stage::Trying(Box::new(stage)), errand, targets);
            if has_interface {
                manager.protocols.failover.last_trial = Some(entry);
            }
        }
    }
    !state(manager, id).errands.is_empty()
}

/// Dials `targets`, or else every address of the peer's. They have half a keepalive step to answer,
/// which keeps the report of a silent host within its time.
fn start_errand(
    manager: &mut ConnectionManager,
    id: ControlId,
    stage: proto::Stage,
    errand: Errand,
    targets: Option<Vec<Target>>,
) -> ControlId {
    let (local, control) = (&manager.local, &manager.controls[id]);
    let targets = targets.unwrap_or_else(|| local.targets_of(&control.peer));
    let (to, from) = (Credentials::of(&control.peer), local.address.worker_id());
    let greeting = Message::Rewire { to, from, control: control.their_id, errand };
    let mut dial = Dial::new(DialPurpose::Rewire, greeting, targets);
    dial.timeout = Some(keepalive_step(manager) / 2);
    let entry = manager.add_errand(id, stage);
    state(manager, id).errands.push(entry);
    manager.start_dial(entry, dial);
    entry
}

/// The entry that is calling the peer for new lanes.
fn call_of(manager: &ConnectionManager, id: ControlId) -> Option<ControlId> {
    let mut errands = manager.protocols.failover.connections[&id].errands.iter().copied();
    errands.find(|&entry| matches!(manager.controls[entry].stage, proto::Stage::Calling(_)))
}

/// Ends an errand, and returns its connection unless that has ended or the errand was the peer's.
fn end_errand(manager: &mut ConnectionManager, entry: ControlId) -> Option<ControlId> {
    let id = match &manager.controls[entry].stage {
        proto::Stage::Calling(id) => *id,
        proto::Stage::Trying(stage) => stage.of,
        _ => return None,
    };
    manager.release(entry);
    let errands = &mut manager.protocols.failover.connections.get_mut(&id)?.errands;
    errands.extract_if(.., |other| *other == entry).next().map(|_| id)
}

pub(super) fn on_tried(manager: &mut ConnectionManager, entry: ControlId, result: Result<()>) {
    let proto::Stage::Trying(stage) = &manager.controls[entry].stage else { return };
    let pair = stage.pair;
    if let Err(error) = result {
        return on_errand_failed(manager, entry, &error);
    }
    let Some(id) = end_errand(manager, entry) else { return };
    state(manager, id).terms.broken.retain(|&other| other != pair);
    improve(manager, id);
}

/// A call or a trial has not reached the peer, or has been refused.
pub(super) fn on_errand_failed(
    manager: &mut ConnectionManager,
    entry: ControlId,
    error: &ucs::Error,
) {
    let is_call = matches!(manager.controls[entry].stage, proto::Stage::Calling(_));
    let Some(id) = end_errand(manager, entry) else { return };
    ucs::log_debug!("looking for other lanes to {}: {error}", manager.controls[id].peer);
    let Replaceable { need, errands, .. } = state(manager, id);
    match (error.status(), &*need) {
        (Status::NotConnected, Need::Repair(..)) => end(manager, id),
        (Status::ConnectionReset, Need::Repair(..)) if is_call => retry(manager, id),
        _ if is_call || errands.is_empty() => on_no_path(manager, id),
        _ => {}
    }
}

fn retry(manager: &mut ConnectionManager, id: ControlId) {
    state(manager, id).interruptions += 1;
    match state(manager, id).interruptions {
        ..=MAX_INTERRUPTIONS => manager.set_timer(Timer::Rewire(id), RETRY_PAUSE),
        _ => on_no_path(manager, id),
    }
}

/// The peer has dialled `socket` about the lanes of the connection `id`.
pub(super) fn on_greeting(
    manager: &mut ConnectionManager,
    socket: SocketId,
    id: ControlId,
    errand: Errand,
) -> Result<()> {
    let (control, local) = (&manager.controls[id], manager.local.clone());
    // The greeting may have overtaken the end of a handshake.
    if !matches!(control.stage, proto::Stage::Established(_) | proto::Stage::Interrupted) {
        manager.evict(socket);
        return Ok(());
    }
    let (peer, is_protected) = (control.peer.clone(), is_protected(manager, id));
    let are_paths =
        |pairs: &[_]| is_protected && pairs.iter().all(|&it| local.paths(&peer).contains(it));
    let (broken, is_bulk) = match errand {
        Errand::Try { pair, offer } if are_paths(&[pair]) => {
            return trial::on_greeting(manager, socket, id, (pair, offer));
        }
        Errand::Replace { broken, is_bulk } if are_paths(&broken) => (broken, is_bulk),
        _ => return Err(ucs::error!(Rejected, "the connection has no such path")),
    };
    let has_crossed = call_of(manager, id).is_some_and(|call| manager.controls[call].has_greeted());
    if has_crossed && local.address.worker_id() < peer.worker_id() {
        manager.evict(socket);
    } else if is_bulk && !try_make_bulk(manager, id) {
        manager.answer_and_close(socket, Message::Rejection { reason: String::new() });
    } else {
        let ours = &mut state(manager, id).terms.broken;
        for pair in broken {
            ours.extend(Some(pair).filter(|pair| !ours.contains(pair)));
        }
        manager.sockets.send(socket, Message::LaneWelcome)?;
        negotiate(manager, id, socket, None);
    }
    Ok(())
}

/// The peer has answered the greeting of the errand `entry` on `socket`.
pub(super) fn on_answer(
    manager: &mut ConnectionManager,
    entry: ControlId,
    socket: SocketId,
    answer: Message,
) {
    match (&manager.controls[entry].stage, answer) {
        (_, Message::Gone) => {
            on_errand_failed(manager, entry, &ucs::error!(NotConnected, "it is gone"))
        }
        (&proto::Stage::Calling(id), Message::LaneWelcome) => {
            let route = manager.complete_dial(entry);
            negotiate(manager, id, socket, route);
        }
        // The peer's budget is spent.
        (&proto::Stage::Calling(id), Message::Rejection { .. })
            if manager.protocols.failover.connections[&id].terms.is_bulk =>
        {
            end_errand(manager, entry);
            let connection = state(manager, id);
            (connection.terms.is_bulk, connection.budget) = (false, None);
            manager.protocols.failover.bulk_count -= 1;
            advance(manager, id);
        }
        (proto::Stage::Calling(_), other) => on_errand_failed(manager, entry, &other.into_error()),
        (_, answer) => {
            manager.complete_dial(entry);
            manager.set_socket(entry, socket);
            trial::on_answer(manager, entry, answer);
        }
    }
}

/// Starts to negotiate on `socket`. The caller is the side that has dialled `route`.
fn negotiate(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    route: Option<Target>,
) {
    mem::take(&mut state(manager, id).errands).into_iter().for_each(|entry| manager.release(entry));
    manager.end_dial(id);
    manager.cancel_timer(Timer::Request(id));
    let (is_caller, mut terms) = (route.is_some(), state(manager, id).terms.clone());
    // The caller may know that a path has come back.
    terms.broken.retain(|_| is_caller);
    manager.controls[id].route = route;
    match lanes::begin_again(manager, id, socket, is_caller, terms) {
        Ok(()) if is_caller => lanes::offer(manager, id),
        Ok(()) => {}
        Err(error) => on_handshake_failed(manager, id, &error),
    }
}

/// Seals the journal of a connection that has its new lanes, and starts to send the replay.
pub(super) fn begin_replay(
    manager: &mut ConnectionManager,
    id: ControlId,
    lanes: Lanes,
    outcome: Outcome,
) {
    let earlier = state(manager, id).first_lanes.clone();
    let failed = lanes::with_negotiation(manager, id, |negotiation, _| {
        earlier.into_iter().filter(|&pair| negotiation.has_excluded(pair)).collect::<Vec<_>>()
    });
    let Replaceable { journal, terms, .. } = state(manager, id);
    terms.broken.extend(failed.into_iter().flatten());
    let has_atomics = {
        let mut journal = journal.lock();
        journal.seal();
        journal.has_atomics
    };
    let stage = Stage {
        lanes,
        outcome,
        ours: None,
        theirs: Vec::new(),
        has_theirs: false,
        is_taken: false,
    };
    manager.controls[id].stage = proto::Stage::Replaying(Box::new(stage));
    manager.set_timer(Timer::Rewire(id), if has_atomics { ATOMICS_TIME } else { Duration::ZERO });
}

fn send_part(manager: &mut ConnectionManager, id: ControlId) -> Result<()> {
    let journal = state(manager, id).journal.clone();
    let proto::Stage::Replaying(stage) = &mut manager.controls[id].stage else { return Ok(()) };
    let (replay, sent) = stage.ours.get_or_insert_with(|| (journal.lock().replay(), 0));
    let bytes = replay[*sent..replay.len().min(*sent + PART)].to_vec();
    *sent += bytes.len();
    let is_last = *sent == replay.len();
    manager.send(id, Message::Replay { bytes, is_last })
}

pub(super) fn on_frame(
    manager: &mut ConnectionManager,
    id: ControlId,
    message: Message,
) -> Result<()> {
    let limit = manager.settings().overrun_limit.0;
    let proto::Stage::Replaying(stage) = &mut manager.controls[id].stage else { return Ok(()) };
    match (message, &stage.ours) {
        (Message::Replay { bytes, is_last }, _) if !stage.has_theirs => {
            if stage.theirs.len() > limit || stage.theirs.try_reserve(bytes.len()).is_err() {
                return Err(ucs::error!(
                    ExceedsLimit,
                    "its replay fills UCX_MAX_OVERRUN, or the memory"
                ));
            }
            stage.theirs.extend(bytes);
            stage.has_theirs = is_last;
            manager.send(id, Message::ReplayTaken)?;
        }
        (Message::ReplayTaken, Some((replay, sent))) if *sent < replay.len() => {
            send_part(manager, id)?
        }
        (Message::ReplayTaken, Some(_)) => stage.is_taken = true,
        (other, _) => return Err(other.into_error()),
    }
    let stage = &mut manager.controls[id].stage;
    if matches!(stage, proto::Stage::Replaying(it) if it.has_theirs && it.is_taken)
        && let proto::Stage::Replaying(stage) = mem::replace(stage, proto::Stage::Interrupted)
    {
        let Stage { lanes, outcome, theirs, .. } = *stage;
        let plan = lanes.plan.clone();
        report_change(manager, id, &plan);
        established::begin(manager, id, &plan, outcome, |manager| {
            switch(manager, id, lanes, theirs, true)
        });
        if is_protected(manager, id) {
            state(manager, id).interruptions = 0;
            rest(manager, id);
        }
    }
    Ok(())
}

/// Gives the worker new lanes, with the peer's `replay`.
fn switch(
    manager: &mut ConnectionManager,
    id: ControlId,
    lanes: Lanes,
    replay: Vec<u8>,
    may_send: bool,
) {
    let connection = state(manager, id);
    (connection.plan, connection.generation) = (lanes.plan.clone(), connection.generation + 1);
    if may_send {
        connection.journal.lock().reopen(connection.generation);
    }
    let switch = Box::new(Switch { lanes, replay, may_send });
    manager.mailbox.post(WireupEvent::Control(id, ControlEvent::Switch(switch)));
}

/// Logs the new lanes, with a warning the first time that one of our interfaces is left for broken.
fn report_change(manager: &mut ConnectionManager, id: ControlId, plan: &LanePlan) {
    let (peer, State { connections, warned, .. }) =
        (&manager.controls[id].peer, &mut manager.protocols.failover);
    let (Some(Replaceable { terms, need, .. }), paths) =
        (connections.get_mut(&id), manager.local.paths(peer))
    else {
        return;
    };
    let is_back =
        |pair: &mut InterfacePair| plan.lanes.iter().any(|&lane| paths.overlap(lane, *pair));
    terms.broken.extract_if(.., is_back).for_each(drop);
    plan.lanes.iter().for_each(|lane| _ = warned.remove(&lane.local));
    let names = |pairs: &[InterfacePair]| {
        let names = pairs.iter().map(|pair| paths.local.interfaces[pair.local].to_string());
        let mut names: Vec<_> = names.collect();
        names.dedup();
        names.join(" and ")
    };
    if terms.broken.iter().filter(|pair| warned.insert(pair.local)).count() == 0 {
        return log_info!("the connection to {peer} goes on over {}", names(&plan.lanes));
    }
    // A reset comes from a peer that has found the fault first, and has left the lane.
    let reason = match need {
        Need::Repair(error, _) if error.status() != Status::ConnectionReset => error.to_string(),
        _ => "the peer says so".into(),
    };
    let (broken, lanes) = (names(&terms.broken), names(&plan.lanes));
    log_warn!("the path to {peer} over {broken} is broken ({reason}); going on over {lanes}");
}

/// A handshake for new lanes has broken off. The peer may have left the old ones, so another must follow.
pub(super) fn on_handshake_failed(
    manager: &mut ConnectionManager,
    id: ControlId,
    error: &ucs::Error,
) {
    manager.end_dial(id);
    manager.controls[id].socket.take().and_then(|socket| manager.remove_socket(socket));
    if let proto::Stage::Replaying(stage) =
        mem::replace(&mut manager.controls[id].stage, proto::Stage::Interrupted)
        && stage.has_theirs
    {
        switch(manager, id, stage.lanes, stage.theirs, false);
    }
    need_repair(manager, id, error.clone());
    retry(manager, id);
}

pub(super) fn on_ended(manager: &mut ConnectionManager, id: ControlId) {
    let Some(connection) = manager.protocols.failover.connections.remove(&id) else { return };
    manager.protocols.failover.bulk_count -= usize::from(connection.terms.is_bulk);
    connection.errands.into_iter().for_each(|entry| manager.release(entry));
}
