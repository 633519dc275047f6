//! Two state machines joined by queues, with every delay that a network and an adapter can add.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug)]
enum Step {
    Post(Class),
    /// The oldest request on the wire reaches the peer's adapter.
    Arrive,
    PollSend,
    PollReceive,
    Repost,
}

struct Side {
    flow: Flow,
    send_depth: usize,
    receive_depth: usize,
    /// Every request whose slot is taken, and whether it is signalled.
    queue: VecDeque<(Class, bool)>,
    /// The requests that have not reached the peer yet, with the credits that they carry.
    wire: VecDeque<(Class, u16)>,
    arrived: VecDeque<(Class, u16)>,
    lent: Vec<Class>,
}

impl Side {
    fn new(send_depth: usize, receive_depth: usize, peer_depth: usize) -> Self {
        let (queue, wire, arrived, lent) = Default::default();
        let flow = Flow::new(send_depth, receive_depth, peer_depth);
        Self { flow, send_depth, receive_depth, queue, wire, arrived, lent }
    }

    /// Returns `None` if the step was not possible.
    fn step(&mut self, peer: &mut Self, step: Step) -> Option<()> {
        match step {
            Step::Post(class) => {
                self.flow.admits(class).then_some(())?;
                self.wire.push_back((class, self.flow.on_posted(class)));
                let is_signalled = self.flow.needs_signal(class);
                if is_signalled {
                    self.flow.on_signalled();
                }
                self.queue.push_back((class, is_signalled));
                assert!(self.queue.len() <= self.send_depth, "the send queue overflowed");
            }
            Step::Arrive => {
                peer.arrived
                    .extend(Some(self.wire.pop_front()?).filter(|it| it.0 != Class::OneSided));
                let taken = peer.arrived.len() + peer.lent.len();
                assert!(taken <= peer.receive_depth, "there was no receive buffer");
            }
            Step::PollSend => {
                let done = self.queue.len() - self.wire.len();
                let last =
                    self.queue.iter().take(done).position(|&(_, is_signalled)| is_signalled)?;
                self.queue.drain(..=last).for_each(|(class, _)| self.flow.on_retired(class));
            }
            // As in a progress, the last batch is reposted before the next is polled.
            Step::PollReceive => {
                (!self.arrived.is_empty()).then_some(())?;
                self.step(peer, Step::Repost);
                for (class, credits) in self.arrived.drain(..self.arrived.len().min(5)) {
                    self.flow.on_credits(credits).unwrap();
                    self.lent.push(class);
                }
            }
            Step::Repost => {
                (!self.lent.is_empty()).then_some(())?;
                let earning = self.lent.drain(..).filter(|&class| class != Class::Acknowledgement);
                earning.for_each(|_| self.flow.on_reposted());
            }
        }
        Some(())
    }

    /// Checks that every credit that this side has spent is accounted for.
    fn assert_no_credit_is_lost(&self, peer: &Self) {
        let outward = self.wire.iter().chain(&peer.arrived).map(|(class, _)| class);
        let in_use =
            outward.chain(&peer.lent).filter(|it| matches!(it, Class::Message | Class::Notice));
        let returning = peer.wire.iter().chain(&self.arrived).map(|&(_, credits)| credits as usize);
        assert_eq!(self.flow.spent, in_use.count() + peer.flow.owed + returning.sum::<usize>());
    }
}

const PROGRESS_STEPS: [Step; 5] = [
    Step::Arrive,
    Step::PollSend,
    Step::PollReceive,
    Step::Repost,
    Step::Post(Class::Acknowledgement),
];

fn steps() -> impl Strategy<Value = Vec<(bool, Step, usize)>> {
    let posts = [Class::Message, Class::Notice, Class::OneSided].map(Step::Post);
    let step = prop::sample::select([&PROGRESS_STEPS[..], &posts].concat());
    prop::collection::vec((any::<bool>(), step, 1..40usize), 0..600)
}

proptest! {
    #[test]
    fn nothing_overflows_nothing_is_lost_and_room_comes_back(
        depths in prop::array::uniform4(16..40usize),
        steps in steps(),
    ) {
        let mut a = Side::new(depths[0], depths[1], depths[3]);
        let mut b = Side::new(depths[2], depths[3], depths[1]);
        for (is_first, step, times) in steps {
            let (side, peer) = if is_first { (&mut a, &mut b) } else { (&mut b, &mut a) };
            (0..times).for_each(|_| _ = side.step(peer, step));
            a.assert_no_credit_is_lost(&b);
            b.assert_no_credit_is_lost(&a);
        }
        let mut either_does = |step| a.step(&mut b, step).or_else(|| b.step(&mut a, step));
        while PROGRESS_STEPS.into_iter().find_map(&mut either_does).is_some() {}
        prop_assert!(a.flow.admits(Class::Message) && b.flow.admits(Class::Message));
    }
}

#[test]
fn a_peer_cannot_return_what_was_not_spent() {
    let mut flow = Flow::new(16, 16, 16);
    flow.on_posted(Class::Message);
    assert_eq!(flow.on_credits(2), Err(TooManyCredits));
    assert_eq!(flow.on_credits(1), Ok(()));
}

#[test]
fn signals_can_be_made_more_frequent_but_not_rarer() {
    for (asked, gap) in [(1, 1), (5, 5), (1000, 31)] {
        let mut flow = Flow::new(128, 128, 128).signalling_every(asked);
        let posted = (1..).find(|_| {
            flow.on_posted(Class::OneSided);
            flow.needs_signal(Class::OneSided)
        });
        assert_eq!(posted, Some(gap));
    }
}
