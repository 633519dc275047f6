//! A worker's interfaces, one for each of the context's resources, and which of them are polled.
#![forbid(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::os::fd::BorrowedFd;

use uct::{Connector, Interface};

use crate::{Context, Features, Result};

pub(crate) struct Interfaces {
    slots: Vec<Slot>,
    /// The interfaces from which something can come. A round of progress may be walking this list,
    /// so it shrinks only in [`Self::prune`].
    polled: Vec<usize>,
    must_prune: bool,
}

struct Slot {
    /// `None` for an adapter that had no room for this worker. No lane is ever on that.
    interface: Option<Interface>,
    /// The number of reasons to poll: lanes that carry messages, or that wait for completions.
    users: usize,
}

impl Interfaces {
    /// Opens the interfaces. Also returns the connector of each, or why it could not be opened.
    pub(crate) fn open(context: &Context) -> Result<(Self, Vec<ucs::Result<Connector>>)> {
        let wakeup = context.0.features.contains(Features::WAKEUP);
        let (mut slots, mut connectors) = (Vec::new(), Vec::new());
        for (domain, resource) in context.0.inventory.domains.iter().zip(context.resources()) {
            let (interface, connector) = match domain.open_interface(wakeup, &context.0.config) {
                Ok((interface, connector)) => (Some(interface), Ok(connector)),
                Err(error) if resource.is_adapter() => (None, Err(error)),
                Err(error) => return Err(error.context(resource).into()),
            };
            slots.push(Slot { interface, users: 0 });
            connectors.push(connector);
        }
        Ok((Self { slots, polled: Vec::new(), must_prune: false }, connectors))
    }

    pub(crate) fn close(&mut self) {
        self.polled.clear();
        self.slots.clear();
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, index: usize) -> Option<&mut Interface> {
        self.slots.get_mut(index)?.interface.as_mut()
    }

    #[inline(always)]
    pub(crate) fn polled(&self) -> &[usize] {
        &self.polled
    }

    /// Adds a reason to poll an interface.
    pub(crate) fn add_user(&mut self, index: usize) {
        self.slots[index].users += 1;
        if !self.polled.contains(&index) {
            self.polled.push(index);
        }
    }

    pub(crate) fn remove_user(&mut self, index: usize) {
        self.slots[index].users -= 1;
        self.must_prune |= self.slots[index].users == 0;
    }

    #[inline(always)]
    pub(crate) fn must_prune(&self) -> bool {
        self.must_prune
    }

    /// Stops polling the interfaces that have no users.
    pub(crate) fn prune(&mut self) {
        self.must_prune = false;
        self.polled.retain(|&index| self.slots[index].users > 0);
    }

    /// The descriptors that turn readable, after [`Self::arm`], when there is work.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.slots.iter().filter_map(|slot| slot.interface.as_ref()?.descriptor())
    }

    /// Says whether it is safe to sleep. Every interface is armed, since one that is no longer
    /// polled may have left its descriptor readable.
    pub(crate) fn arm(&mut self) -> ucs::Result<bool> {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let Some(interface) = &mut slot.interface else { continue };
            let is_idle = interface.arm()?;
            // Only polling clears the events that a closed lane has left behind.
            match (slot.users, self.polled.contains(&index)) {
                (0, false) if !is_idle => self.polled.push(index),
                (0, true) => self.must_prune |= is_idle,
                _ => {}
            }
            if !is_idle {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Index<usize> for Interfaces {
    type Output = Interface;

    #[inline(always)]
    fn index(&self, index: usize) -> &Interface {
        self.slots[index].interface.as_ref().expect("a lane's interface is open")
    }
}

impl IndexMut<usize> for Interfaces {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Interface {
        self.slots[index].interface.as_mut().expect("a lane's interface is open")
    }
}
