//! Which rings are polled, and the polling itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uct::{EndpointId, Events};

use super::ShmInterface;
use crate::endpoint::{Endpoint, PollState, State};
use crate::ring::{KIB, PollSlot};

/// Calls of `progress` between two reviews of which rings to poll.
pub(super) const REVIEW_PERIOD: u32 = 1024;

/// The most rings that are polled. The writers of the others use the doorbell for each record.
const MAX_POLLED: usize = 16;

/// A batch stops taking from a ring at this many bytes, so that space goes back to the writer while
/// there is still more to read, and both sides copy at once.
const BATCH_BYTES: usize = 16 * KIB as usize;

/// How long `arm` waits for more on a busy ring: less than a sleep and a wake-up cost the two sides.
const SPIN_TIME: Duration = Duration::from_micros(3);

impl ShmInterface {
    #[inline(always)]
    pub(super) fn poll(&mut self, events: &mut Events) {
        self.countdown -= 1;
        if self.countdown == 0 || self.shared.doorbell.is_rung() {
            return self.poll_slow(events);
        }
        if self.poll_slots.is_empty()
            && !(self.expects_one && self.is_behind && self.renew_poll_slots())
        {
            return self.receive(events);
        }
        // SAFETY: Closing an endpoint clears the poll slots, so their rings are still mapped.
        match self.poll_slots.iter().position(|(poll_slot, _)| unsafe { poll_slot.has_record() }) {
            None => (self.expects_one, self.is_behind) = (true, false),
            Some(index) if self.expects_one => self.receive_first(index, events),
            Some(_) => self.receive(events),
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_slow(&mut self, events: &mut Events) {
        let calls = self.calls();
        if calls.is_multiple_of(REVIEW_PERIOD) {
            self.review();
        }
        self.poll_doorbell();
        // The two kinds take turns to go first, so that neither can keep the other out of the batch.
        if calls.is_multiple_of(2) {
            self.receive_polled(events);
            self.receive_rung(events);
        } else {
            self.receive_rung(events);
            self.receive_polled(events);
        }
        self.restart_countdown();
    }

    /// The calls of `progress` so far.
    fn calls(&self) -> u32 {
        self.due_at.wrapping_sub(self.countdown)
    }

    /// Has the slow poll run at the next review, or at once if a bell has rung.
    fn restart_countdown(&mut self) {
        let calls = self.calls();
        self.countdown =
            if self.rung.is_empty() { REVIEW_PERIOD - calls % REVIEW_PERIOD } else { 1 };
        self.due_at = calls.wrapping_add(self.countdown);
    }

    fn receive_polled(&mut self, events: &mut Events) {
        // SAFETY: Closing an endpoint clears the poll slots, so their rings are still mapped.
        let has_record = |(poll_slot, _): &(PollSlot, _)| unsafe { poll_slot.has_record() };
        if !events.is_full()
            && (self.poll_slots.is_empty() || self.poll_slots.iter().any(has_record))
        {
            self.receive(events);
        }
    }

    /// Visits the rings that are not polled, but whose bells have rung. One that has lent records is
    /// visited again in the next progress, which returns their space.
    fn receive_rung(&mut self, events: &mut Events) {
        for _ in 0..self.rung.len() {
            let Some(id) = self.rung.pop_front_if(|_| !events.is_full()) else { return };
            let Some(endpoint) = self.endpoints.find(id) else { continue };
            let earlier = events.len();
            endpoint.return_space();
            endpoint.receive(id, events, BATCH_BYTES);
            if events.len() > earlier && !matches!(endpoint.state, State::Failed(_)) {
                self.rung.push_back(id);
                continue;
            }
            // The reader may have followed the writer into a new lap.
            if events.len() == earlier {
                endpoint.return_space();
            }
            endpoint.poll_state = PollState::Idle;
        }
    }

    /// Visits every polled ring. If all are empty, later polls check only the poll slots.
    #[inline(never)]
    fn receive(&mut self, events: &mut Events) {
        self.poll_slots.clear();
        for (index, &id) in self.polled.iter().enumerate() {
            let Some(endpoint) = self.endpoints.find(id) else { continue };
            if matches!(endpoint.state, State::Failed(_)) {
                continue;
            }
            endpoint.return_space();
            endpoint.receive(id, events, BATCH_BYTES);
            if events.is_full() {
                // The rings that were passed over go first next time.
                return self.polled.rotate_left(index + 1);
            }
        }
        self.is_behind = !events.is_empty();
        if events.is_empty() {
            self.build_poll_slots();
        }
    }

    /// Takes the first record after an idle poll or a send, and looks for no more, which would be a
    /// cache miss. The program is probably waiting for just that record, and will probably reply to it.
    #[inline(always)]
    fn receive_first(&mut self, index: usize, events: &mut Events) {
        let (poll_slot, id) = &mut self.poll_slots[index];
        let Some(endpoint) = self.endpoints.find(*id) else { return };
        self.expects_one = false;
        if !endpoint.receive_short::<false>(*id, events) {
            return self.receive_first_record(index, events);
        }
        endpoint.reply_prefetch.expect(&endpoint.writer, events, false);
        *poll_slot = endpoint.reader.poll_slot();
        if endpoint.reader.owes_space() {
            self.poll_slots.clear();
        }
    }

    /// Takes a first record of any size. No reply to a long one is prefetched: that would lose its
    /// first cache line to the poller again while the others are written.
    #[inline(never)]
    fn receive_first_record(&mut self, index: usize, events: &mut Events) {
        let (poll_slot, id) = &mut self.poll_slots[index];
        let Some(endpoint) = self.endpoints.find(*id) else { return };
        if !endpoint.receive_short::<true>(*id, events) {
            endpoint.receive(*id, events, 0);
        }
        if endpoint.reader.read_pair {
            endpoint.reply_prefetch.expect(&endpoint.writer, events, true);
            endpoint.send_prefetch.on_pair_prefetched();
        }
        *poll_slot = endpoint.reader.poll_slot();
        if endpoint.reader.owes_space() || !matches!(endpoint.state, State::Connected) {
            self.poll_slots.clear();
        }
    }

    /// Builds the poll slots without waiting for an idle poll, which the slower side of an exchange never
    /// has. Returns `false` if a ring needs a visit.
    #[inline(never)]
    fn renew_poll_slots(&mut self) -> bool {
        for &id in &self.polled {
            match self.endpoints.find(id) {
                Some(endpoint @ Endpoint { state: State::Connected, .. }) => {
                    endpoint.return_space()
                }
                _ => return false,
            }
        }
        // The first slot with a record is served, so the rings take turns in that place.
        if self.polled.len() > 1 {
            self.polled.rotate_left(1);
        }
        self.build_poll_slots();
        true
    }

    #[inline(never)]
    fn build_poll_slots(&mut self) {
        self.expects_one = true;
        for &id in &self.polled {
            if let Some(endpoint @ Endpoint { state: State::Connected, .. }) =
                self.endpoints.find(id)
            {
                endpoint.on_idle();
                self.poll_slots.push((endpoint.reader.poll_slot(), id));
            }
        }
    }

    /// Spins briefly on the busy rings, and says whether a record has come.
    pub(super) fn spin_before_sleep(&mut self) -> bool {
        self.poll_slots.clear();
        for &id in &self.polled {
            if let Some(
                endpoint @ Endpoint { poll_state: PollState::Busy, state: State::Connected, .. },
            ) = self.endpoints.find(id)
            {
                endpoint.return_space();
                self.poll_slots.push((endpoint.reader.poll_slot(), id));
            }
        }
        let (start, mut has_record) = (Instant::now(), false);
        while !has_record && !self.poll_slots.is_empty() && start.elapsed() < SPIN_TIME {
            // SAFETY: The poll slots were just made from open endpoints.
            has_record =
                self.poll_slots.iter().any(|(poll_slot, _)| unsafe { poll_slot.has_record() });
        }
        self.poll_slots.clear();
        has_record
    }

    /// Has the next progress visit the endpoint, and polls it from now on if there is room for that.
    pub(super) fn answer_bell(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.find(id) else { return };
        if endpoint.has_peer_closed() {
            endpoint.hang_up();
        }
        match endpoint.poll_state {
            _ if matches!(endpoint.state, State::Failed(_)) => return,
            PollState::Rung => return,
            PollState::Idle if self.polled.len() == MAX_POLLED => {
                endpoint.poll_state = PollState::Rung;
                self.rung.push_back(id);
                return self.restart_countdown();
            }
            PollState::Idle => self.polled.push(id),
            PollState::Busy | PollState::Quiet | PollState::Stopping => {}
        }
        endpoint.watch();
        self.poll_slots.clear();
    }

    fn poll_doorbell(&mut self) {
        if !self.shared.doorbell.is_rung() {
            return;
        }
        let shared = Arc::clone(&self.shared);
        for bell in shared.doorbell.take_rung() {
            let mut from = 0;
            while let Some(&(_, id)) = self.bells.range((bell, from)..(bell + 1, 0)).next() {
                self.answer_bell(EndpointId(id));
                from = id + 1;
            }
        }
    }

    /// Stops polling the rings that stay quiet, and looks at one of those that are not polled.
    fn review(&mut self) {
        // A lone ring costs no more to poll than the doorbell, and has lower latency.
        let has_several = self.polled.len() > 1;
        self.poll_slots.clear();
        self.polled.retain(|&id| {
            let Some(endpoint) = self.endpoints.find(id) else { return false };
            match endpoint.poll_state {
                _ if !has_several || matches!(endpoint.state, State::Draining) => {}
                PollState::Busy => endpoint.poll_state = PollState::Quiet,
                PollState::Quiet => endpoint.request_doorbell(),
                PollState::Stopping if endpoint.reader.is_empty() => {
                    endpoint.poll_state = PollState::Idle
                }
                PollState::Stopping | PollState::Idle | PollState::Rung => {}
            }
            endpoint.poll_state != PollState::Idle
        });

        let next = self.bells.range(self.next_swept..).next().or(self.bells.first());
        let Some(&(bell, id)) = next else { return };
        self.next_swept = (bell, id + 1);
        let is_missed =
            |it: &mut Endpoint| it.poll_state == PollState::Idle && !it.reader.is_empty();
        if self.endpoints.find(EndpointId(id)).is_some_and(is_missed) {
            self.answer_bell(EndpointId(id));
        }
    }
}
