//! Rules for an interface with many endpoints.

use super::Subject;
use super::host::{MANY_ENDPOINTS, Rig, SendKind};
use crate::Flags;

/// Each message comes out of the endpoint that it was sent to.
pub fn endpoints_are_kept_apart(subject: &Subject) {
    let Some((mut rig, ..)) = Rig::with_messages(subject, false) else { return };
    let pairs = rig.connect_many(MANY_ENDPOINTS);
    for &kind in rig.kinds() {
        for (index, &(a, b)) in pairs.iter().enumerate() {
            rig.send(a, kind, index * 500, Flags::MAY_WAIT);
            rig.send(a, kind, 3, Flags::MAY_WAIT);
            rig.send(b, kind, index, Flags::empty());
        }
    }
    for (a, b) in pairs {
        rig.deliver(a, b);
        rig.deliver(b, a);
    }
}

/// Endpoints that have long been silent still deliver, alone or all at once.
pub fn idle_endpoints_are_heard(subject: &Subject) {
    for wakeup in [false, true] {
        let Some((mut rig, ..)) = Rig::with_messages(subject, wakeup) else { return };
        let pairs = rig.connect_many(MANY_ENDPOINTS);
        rig.idle();
        for &(a, b) in &pairs {
            rig.ping(a);
            rig.receive_unaided(b, 1);
        }
        rig.idle();
        for &(a, b) in &pairs {
            rig.ping(a);
            rig.ping(b);
        }
        for (a, b) in pairs {
            rig.deliver(a, b);
            rig.deliver(b, a);
        }
    }
}

/// Every endpoint is served, although each could fill every batch of events alone.
pub fn no_endpoint_is_starved(subject: &Subject) {
    const BACKLOG: usize = 100;
    for others in [1, MANY_ENDPOINTS] {
        let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
        let mut pairs = rig.connect_many(others);
        pairs.push((a, b));
        rig.wait("a turn for every endpoint", |rig| {
            for &(a, b) in &pairs {
                while rig[a].sent.len() < rig[b].received.len() + BACKLOG
                    && rig.try_send(a, SendKind::Packed, 8, Flags::MAY_WAIT)
                {}
            }
            pairs.iter().all(|&(_, b)| rig[b].received.len() >= BACKLOG)
        });
    }
}

/// After most endpoints close, the rest keep working, and the freed ids can be used again.
pub fn the_crowd_may_shrink_and_grow(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    let mut pairs = vec![(a, b)];
    for _ in 0..2 {
        for _ in 0..5 {
            pairs.push(rig.connect());
            pairs.iter().for_each(|&(a, b)| rig.exchange(a, b));
        }
        while pairs.len() > 1 {
            rig.idle();
            let (a, b) = pairs.remove(pairs.len() / 3);
            rig.close_both(a, b);
            for &(a, b) in &pairs {
                rig.ping(a);
                rig.receive_unaided(b, rig[a].sent.len());
            }
        }
    }
}
