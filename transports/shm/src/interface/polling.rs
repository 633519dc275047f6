//! Which rings are polled, and how closely.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uct::{EndpointId, Events};

use super::ShmInterface;
use crate::endpoint::{Attention, Endpoint, Health};
use crate::ring::KIB;

/// Calls of `progress` between two reviews of which rings to poll.
pub(super) const REVIEW_PERIOD: u32 = 1024;

/// A batch stops taking from a ring at this many bytes, so that space goes back to the writer while
/// there is still more to read, and both sides copy at once.
const BATCH_BYTES: usize = 16 * KIB as usize;

/// How long `arm` waits for more on a busy ring: less than a sleep and a wake-up cost the two sides.
const LINGER: Duration = Duration::from_micros(3);

impl ShmInterface {
    #[inline(always)]
    pub(super) fn poll(&mut self, events: &mut Events) {
        self.calls = self.calls.wrapping_add(1);
        let is_due = self.calls.is_multiple_of(REVIEW_PERIOD) || self.shared.doorbell.is_rung();
        if is_due {
            return self.attend(events);
        }
        if self.lookouts.is_empty() {
            return self.receive(events);
        }
        // SAFETY: Closing an endpoint clears the lookouts.
        match self.lookouts.iter().position(|(lookout, _)| unsafe { lookout.has_news() }) {
            None => self.is_silent = true,
            Some(index) if self.is_silent => self.receive_first(index, events),
            Some(_) => self.receive(events),
        }
    }

    #[cold]
    #[inline(never)]
    fn attend(&mut self, events: &mut Events) {
        if self.calls.is_multiple_of(REVIEW_PERIOD) {
            self.review();
        }
        self.answer_doorbell();
        self.receive(events);
    }

    /// Visits every polled ring. If none has anything, lookouts take over.
    #[inline(never)]
    fn receive(&mut self, events: &mut Events) {
        self.lookouts.clear();
        for (index, &id) in self.polled.iter().enumerate() {
            let Some(endpoint) = self.endpoints.find(id) else { continue };
            if matches!(endpoint.health, Health::Failed(_)) {
                continue;
            }
            endpoint.return_space();
            endpoint.receive(id, events, BATCH_BYTES);
            if events.is_full() {
                // The rings that were passed over go first next time.
                return self.polled.rotate_left(index + 1);
            }
        }
        if events.is_empty() {
            self.post_lookouts();
        }
    }

    /// Takes the one record that ends a silence. Somebody is probably waiting for just that, and
    /// should not wait for us to look for more. They will probably answer it, too.
    #[inline(always)]
    fn receive_first(&mut self, index: usize, events: &mut Events) {
        let (lookout, id) = &mut self.lookouts[index];
        let Some(endpoint) = self.endpoints.find(*id) else { return };
        self.is_silent = false;
        if !endpoint.receive_line(*id, events) {
            return self.receive_first_record(index, events);
        }
        endpoint.answers.expect(&endpoint.writer, events);
        *lookout = endpoint.reader.lookout();
        if endpoint.reader.owes_space() {
            self.lookouts.clear();
        }
    }

    /// The same for any kind of record. An answer of several lines would lose its first one again
    /// while the others are written, so none is expected.
    #[inline(never)]
    fn receive_first_record(&mut self, index: usize, events: &mut Events) {
        let (lookout, id) = &mut self.lookouts[index];
        let Some(endpoint) = self.endpoints.find(*id) else { return };
        endpoint.receive(*id, events, 0);
        *lookout = endpoint.reader.lookout();
        if endpoint.reader.owes_space() || !matches!(endpoint.health, Health::Connected) {
            self.lookouts.clear();
        }
    }

    #[inline(never)]
    fn post_lookouts(&mut self) {
        self.is_silent = true;
        for &id in &self.polled {
            if let Some(endpoint @ Endpoint { health: Health::Connected, .. }) =
                self.endpoints.find(id)
            {
                endpoint.pause();
                self.lookouts.push((endpoint.reader.lookout(), id));
            }
        }
    }

    /// Watches the rings that have had traffic since the last sleep, and says whether more has come.
    pub(super) fn linger(&mut self) -> bool {
        self.lookouts.clear();
        for &id in &self.polled {
            if let Some(
                endpoint @ Endpoint {
                    attention: Attention::Busy, health: Health::Connected, ..
                },
            ) = self.endpoints.find(id)
            {
                endpoint.return_space();
                self.lookouts.push((endpoint.reader.lookout(), id));
            }
        }
        let (start, mut has_news) = (Instant::now(), false);
        while !has_news && !self.lookouts.is_empty() && start.elapsed() < LINGER {
            // SAFETY: They were just made.
            has_news = self.lookouts.iter().any(|(lookout, _)| unsafe { lookout.has_news() });
        }
        self.lookouts.clear();
        has_news
    }

    /// Polls the endpoint from now on.
    pub(super) fn watch(&mut self, id: EndpointId) {
        self.lookouts.clear();
        let Some(endpoint) = self.endpoints.find(id) else { return };
        if endpoint.attention == Attention::Idle {
            self.idle.retain(|&other| other != id);
            self.polled.push(id);
        }
        endpoint.watch();
    }

    fn answer_doorbell(&mut self) {
        if !self.shared.doorbell.is_rung() {
            return;
        }
        let shared = Arc::clone(&self.shared);
        for bell in shared.doorbell.answer() {
            let mut from = 0;
            while let Some(&(_, id)) = self.bells.range((bell, from)..(bell + 1, 0)).next() {
                self.watch(EndpointId(id));
                from = id + 1;
            }
        }
    }

    /// Stops polling the rings that stay quiet, and looks at one of those that are not polled.
    fn review(&mut self) {
        // A lone ring costs no more to poll than the doorbell, and answers sooner.
        let crowded = self.polled.len() > 1;
        self.polled.retain(|&id| {
            let Some(endpoint) = self.endpoints.find(id) else { return false };
            match endpoint.attention {
                _ if !crowded || matches!(endpoint.health, Health::Draining) => {}
                Attention::Busy => endpoint.attention = Attention::Quiet,
                Attention::Quiet => endpoint.fade(),
                Attention::Fading | Attention::Idle if endpoint.reader.is_empty() => {
                    endpoint.attention = Attention::Idle;
                    self.idle.push_back(id);
                }
                Attention::Fading | Attention::Idle => {}
            }
            endpoint.attention != Attention::Idle
        });

        let Some(id) = self.idle.pop_front() else { return };
        self.idle.push_back(id);
        if self.endpoints.find(id).is_some_and(|endpoint| !endpoint.reader.is_empty()) {
            self.watch(id);
        }
    }
}
