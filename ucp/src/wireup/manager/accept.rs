//! Accepting sockets, so that neither silent callers nor a lack of descriptors keep a good one waiting.

use std::mem;
use std::time::Duration;

use ucs::{Error, Result, log_warn};

use super::{ConnectionManager, Role, Timer};
use crate::wireup::message::Message;
use crate::wireup::target::is_unix;
use crate::wireup::{ListenerId, SocketId};

/// How long an accepted socket has to send its first message.
const GREETING_TIME: Duration = Duration::from_secs(10);

/// The most accepted sockets that have not sent their first message. The oldest makes way for a new one.
const MAX_PENDING: usize = 128;

/// Accepting pauses while this many handshakes are under way. Each takes up to three descriptors.
const MAX_HANDSHAKES: usize = 192;

/// The most sockets that are accepted, or made to give way, before others are served.
const BATCH: usize = 16;

const PAUSE: Duration = Duration::from_millis(10);

impl ConnectionManager {
    pub(super) fn accept(&mut self, listener: ListenerId) {
        for count in 0..BATCH {
            if self.sockets.temporary_count() >= MAX_HANDSHAKES {
                return self.pause_accepting();
            }
            match self.sockets.accept(listener) {
                Ok(Some(socket)) => {
                    self.is_out_of_descriptors = false;
                    self.set_timer(Timer::Socket(socket), GREETING_TIME);
                    match self.answer_with_tls(socket) {
                        Ok(()) => self.serve(socket),
                        Err(error) => self.refuse(socket, &error),
                    }
                    self.sockets
                        .oldest_pending(MAX_PENDING)
                        .into_iter()
                        .for_each(|it| self.evict(it));
                }
                // Without a descriptor, `accept` fails even if nobody is waiting.
                Err(error) if count == 0 => return self.on_accept_failed(listener, &error),
                Ok(None) | Err(_) => return,
            }
        }
    }

    /// Gives an accepted TCP socket its session, if the context encrypts.
    fn answer_with_tls(&mut self, socket: SocketId) -> Result<()> {
        let encryption = self.local.context.0.settings.encryption.as_ref();
        let Some(encryption) = encryption.filter(|_| !is_unix(self.sockets.fd(socket))) else {
            return Ok(());
        };
        let session = match self.sockets.role(socket) {
            Some(Role::PendingAccept(Some(_))) => encryption.as_listener(),
            _ => encryption.as_worker(),
        };
        session.map(|session| *self.sockets.session(socket) = Some(session))
    }

    fn on_accept_failed(&mut self, listener: ListenerId, error: &Error) {
        if self.sockets.oldest_pending(0).is_some() {
            for _ in 0..BATCH {
                self.sockets.oldest_pending(0).into_iter().for_each(|socket| self.evict(socket));
            }
            return;
        }
        if self.sockets.temporary_count() > 0 {
            return self.pause_accepting();
        }
        if !mem::replace(&mut self.is_out_of_descriptors, true) {
            log_warn!("{error}");
        }
        if !self.sockets.turn_away(listener, error) {
            self.pause_accepting();
        }
    }

    /// Closes a socket that has not sent its first message. A peer that is only slow then dials again.
    pub(crate) fn evict(&mut self, socket: SocketId) {
        self.answer_and_close(socket, Message::Busy);
    }

    pub(super) fn pause_accepting(&mut self) {
        self.sockets.pause_accepting();
        self.set_timer(Timer::ResumeAccepting, PAUSE);
    }
}
