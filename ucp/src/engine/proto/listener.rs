//! Listeners, and the calls that wait at each for the program's answer.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::Engine;
use super::posting::{Options, Posted, Summary};
use super::watch::Subject;
use crate::wireup::{Caller, DoorId};
use crate::{Error, Result};

impl Engine {
    pub(crate) fn open_listener(&mut self, address: SocketAddr) -> Result<(DoorId, SocketAddr)> {
        let (door, address) = self.live_control()?.open_door(address)?;
        self.callers.insert(door, VecDeque::new());
        Ok((door, address))
    }

    /// Those who still wait are rejected.
    pub(crate) fn close_listener(&mut self, door: DoorId) {
        self.live_control().into_iter().for_each(|control| control.close_door(door));
        self.callers.remove(&door);
        self.tell_watchers(Subject::Caller(door), &Err(Error::Cancelled));
    }

    pub(crate) fn next_caller(&mut self, door: DoorId) -> Result<Option<Caller>> {
        self.check_mail();
        Ok(self.callers.get_mut(&door).ok_or(Error::Closed)?.pop_front())
    }

    pub(crate) fn watch_listener(&mut self, door: DoorId, options: Options) -> Result<Posted> {
        Ok(match self.callers.get(&door).ok_or(Error::Closed)?.is_empty() {
            true => self.watch(Subject::Caller(door), options),
            false => Posted::Done(Summary::default()),
        })
    }

    pub(super) fn on_caller(&mut self, door: DoorId, caller: Caller) {
        if let Some(callers) = self.callers.get_mut(&door) {
            callers.push_back(caller);
            self.tell_watchers(Subject::Caller(door), &Ok(()));
        }
    }
}
