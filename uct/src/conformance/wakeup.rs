//! Rules for sleeping on an interface's descriptor.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use super::Subject;
use super::host::{End, MANY_ENDPOINTS, Node, Rig, SHORT_WAIT, SendKind, TIMEOUT, eventually};
use crate::{EndpointId, Flags, Outcome, Reach};

/// With nothing to do, `arm` agrees and the descriptor stays quiet: with no endpoint, with one or
/// many, and after a flood.
pub fn an_idle_descriptor_is_quiet(subject: &Subject) {
    let mut rig = Rig::new(subject, true);
    rig.nodes.iter_mut().for_each(fall_asleep);
    for more in [1, 5] {
        let (a, b) = rig.connect_many(more)[0];
        if rig.offers(a, SendKind::Packed) {
            for flags in [Flags::empty(), Flags::UNTRACKED] {
                rig.flood(a, SendKind::Packed, flags);
                rig.node(a).arm();
                rig.deliver(a, b);
            }
        }
        rig.flush(a);
        rig.nodes.iter_mut().for_each(fall_asleep);
    }
}

/// An endpoint that has failed, and is not yet closed, keeps nobody awake.
pub fn a_failed_endpoint_is_quiet(subject: &Subject) {
    for count in [1, 5] {
        let mut rig = Rig::new(subject, true);
        let (a, b) = rig.connect_many(count)[0];
        fall_asleep(rig.node(b));
        rig.close(a, b);
        rig.hang_up(b);
        rig.wait("the failure", |rig| rig[b].failure.is_some());
        fall_asleep(rig.node(b));
    }
}

/// A message makes the descriptor of a sleeper readable, on a busy endpoint or an idle one.
pub fn a_message_wakes_the_receiver(subject: &Subject) {
    for others in [0, MANY_ENDPOINTS] {
        let Some((mut rig, a, b)) = Rig::with_messages(subject, true) else { return };
        let mut pairs = rig.connect_many(others);
        pairs.push((b, a));
        for &(from, to) in pairs.iter().rev().take(2) {
            rig.idle();
            for _ in 0..2 {
                fall_asleep(rig.node(to));
                rig.ping(from);
                expect_wakeup(&mut rig, to, "a message");
                let count = rig[from].sent.len();
                rig.node(to).sleep_until("a message", |node| node[to.id].received.len() == count);
            }
        }
    }
}

/// The host is not left asleep with messages that came before `arm` or did not fit into the last
/// batch, or with the rest of a body.
pub fn waiting_messages_prevent_sleep(subject: &Subject) {
    for others in [0, 5] {
        let Some((mut rig, a, b)) = Rig::with_messages(subject, true) else { return };
        rig.connect_many(others);
        rig.idle();
        rig.node(b).pieces = &[31];
        for &kind in rig.kinds() {
            let before = rig[b].received.len();
            // The room that the last kind of send took may come back only with further progress.
            rig.send(a, kind, 0, Flags::empty());
            for length in (1..100).chain([70_000]) {
                rig.try_send(a, kind, length, Flags::empty());
            }
            rig.progress_briefly(a, |history| history.is_settled());
            let count = rig[a].promised;
            assert!(count > before, "no send was completed");
            let node = rig.node(b);
            if node[b.id].received.len() < count {
                assert!(!node.arm() || node.is_woken(TIMEOUT), "slept on waiting messages");
            }
            node.sleep_until("waiting messages", |node| node[b.id].received.len() >= count);
            rig.deliver(a, b);
        }
    }
}

/// A host that sleeps after `hang_up` still hears of the failure, although the peer is silent.
pub fn a_hang_up_wakes_the_host(subject: &Subject) {
    let mut rig = Rig::new(subject, true);
    let (a, b) = rig.connect();
    fall_asleep(rig.node(b));
    rig[a].may_fail = true;
    rig.hang_up(b);
    let node = rig.node(b);
    assert!(!node.arm() || node.is_woken(TIMEOUT), "slept through a hang-up");
    node.sleep_until("the failure", |node| node[b.id].failure.is_some());
}

/// A sender that was refused, and sleeps, is woken when the receiver makes room.
pub fn room_wakes_the_sender(subject: &Subject) {
    for (others, flags) in [(0, Flags::empty()), (0, Flags::UNTRACKED), (5, Flags::empty())] {
        let Some((mut rig, a, b)) = Rig::with_messages(subject, true) else { return };
        rig.connect_many(others);
        rig.flood(a, SendKind::Packed, flags);
        if subject.capabilities.reach == Reach::Worker {
            expect_wakeup(&mut rig, a, "its own messages");
        } else {
            eventually("a refused sender to be allowed to sleep", || {
                rig.node(a).progress();
                rig.flood(a, SendKind::Packed, flags);
                rig.node(a).arm()
            });
            rig.receive_unaided(b, rig[a].promised);
            rig.node(b).progress();
            expect_wakeup(&mut rig, a, "room");
        }
        rig.node(a).sleep_until("room", |node| try_send(node, a.id, 8, flags));
        rig.deliver(a, b);
    }
}

/// A send that coincides with the receiver's `arm` is seen by one of the two. A missing memory
/// fence shows here, if both threads have a processor.
pub fn a_send_may_race_with_arm(subject: &Subject) {
    const STOP: usize = usize::MAX;
    let Some((mut rig, a, b)) = Rig::with_messages(subject, true) else { return };
    let [sender, receiver] = &mut rig.nodes[..] else {
        // A worker does one thing at a time.
        rig.ping(a);
        return expect_wakeup(&mut rig, b, "a message");
    };
    let wanted = AtomicUsize::new(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            for sent in 0.. {
                let is_asked = |_| wanted.load(Ordering::Relaxed) > sent;
                eventually("the next round", || (0..10_000).any(is_asked));
                if wanted.load(Ordering::Relaxed) == STOP {
                    return;
                }
                reply(sender, a.id, sent);
            }
        });
        // On a busy machine the rounds are slow and cannot race, so a deadline limits them.
        let deadline = Instant::now() + 20 * SHORT_WAIT;
        for round in (1..50_000).take_while(|&round| round == 1 || Instant::now() < deadline) {
            wanted.store(round, Ordering::Relaxed);
            spin(round % 7 * 50);
            assert!(!receiver.arm() || receiver.is_woken(TIMEOUT), "slept through round {round}");
            receive(receiver, b.id, round);
        }
        wanted.store(STOP, Ordering::Relaxed);
    });
    rig.deliver(a, b);
}

/// Two threads that sleep whenever they may get through a ping-pong, and through a stream in which
/// the sender waits for room and for flushes. A worker that talks to itself does so in one thread.
pub fn no_wakeup_is_lost_between_threads(subject: &Subject) {
    const ROUNDS: usize = 3000;
    const STREAM: usize = 3000;
    for others in [0, 3] {
        let Some((mut rig, a, b)) = Rig::with_messages(subject, true) else { return };
        rig.connect_many(others);
        let length = rig.limit(SendKind::Packed).min(8000);
        let stream = |node: &mut Node| {
            for round in 0..STREAM {
                let flags = [Flags::MAY_WAIT, Flags::UNTRACKED, Flags::empty()][round * 3 / STREAM];
                node.sleep_until("room", |node| try_send(node, a.id, length, flags));
            }
            node.sleep_until("room for a flush", |node| node.flush(a.id));
            node.sleep_until("a flush", |node| node[a.id].is_settled());
        };
        match &mut rig.nodes[..] {
            [first, second] => thread::scope(|scope| {
                scope.spawn(|| {
                    for round in 1..=ROUNDS {
                        receive(second, b.id, round);
                        reply(second, b.id, round);
                    }
                    for count in (ROUNDS..=ROUNDS + STREAM).step_by(STREAM / 3) {
                        // The pause lets the sender run out of room.
                        thread::sleep(SHORT_WAIT);
                        receive(second, b.id, count);
                    }
                });
                for round in 1..=ROUNDS {
                    reply(first, a.id, round);
                    receive(first, a.id, round);
                }
                stream(first);
            }),
            nodes => stream(&mut nodes[0]),
        }
        rig.deliver(a, b);
    }
}

fn receive(node: &mut Node, id: EndpointId, count: usize) {
    node.sleep_until("a message", |node| node[id].received.len() >= count);
}

/// Sends after a delay that varies, to meet the other thread at each step of its falling asleep.
fn reply(node: &mut Node, id: EndpointId, round: usize) {
    spin(round % 1500);
    if !try_send(node, id, 8, Flags::UNTRACKED) {
        node.sleep_until("room", |node| try_send(node, id, 8, Flags::UNTRACKED));
    }
}

fn spin(steps: usize) {
    (0..steps).for_each(|step| _ = black_box(step));
}

fn try_send(node: &mut Node, id: EndpointId, length: usize, flags: Flags) -> bool {
    node.send(id, SendKind::Packed, length, flags).expect("a send") != Outcome::NoRoom
}

/// Leaves the interface armed, with a descriptor that has stayed quiet for a moment.
fn fall_asleep(node: &mut Node) {
    eventually("a quiet descriptor", || {
        node.progress();
        node.arm() && !node.is_woken(SHORT_WAIT)
    });
}

#[track_caller]
fn expect_wakeup(rig: &mut Rig<'_>, sleeper: End, what: &str) {
    // A worker that sends to itself is awake, so it arms again.
    let is_awake = rig.subject.capabilities.reach == Reach::Worker && !rig.node(sleeper).arm();
    assert!(is_awake || rig.node(sleeper).is_woken(TIMEOUT), "slept through {what}");
}
