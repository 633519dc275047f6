//! The program's handlers for active messages and notices.

use std::cell::RefCell;
use std::collections::HashSet;
use std::mem;

use ucs::log_warn;

use super::shared::{Panic, Shared, caught};
use crate::engine::ConnectionId;
use crate::engine::operation::Arrival;
use crate::mode::Mode;
use crate::{ActiveMessage, Notice};

type MessageHandler<M> = Box<dyn FnMut(ActiveMessage<'_, M>)>;
type NoticeHandler<M> = Box<dyn FnMut(Notice<'_, M>)>;

pub(crate) enum Change<M: Mode> {
    Messages(u16, MessageHandler<M>),
    Notices(NoticeHandler<M>),
    Clear,
}

pub(super) struct Handlers<M: Mode> {
    table: RefCell<Table<M>>,
    /// Changes that a handler has asked for, to be made when it returns.
    changes: RefCell<Vec<Change<M>>>,
    /// The unhandled message ids that have been logged. `None` stands for notices.
    unhandled: RefCell<HashSet<Option<u16>>>,
}

struct Table<M: Mode> {
    messages: Vec<Option<MessageHandler<M>>>,
    notices: Option<NoticeHandler<M>>,
}

impl<M: Mode> Handlers<M> {
    pub(super) fn change(&self, change: Change<M>) {
        let Ok(mut table) = self.table.try_borrow_mut() else {
            return self.changes.borrow_mut().push(change);
        };
        let mut earlier = Table::default();
        match change {
            Change::Messages(id, handler) => {
                let (index, length) = (usize::from(id), table.messages.len());
                table.messages.resize_with(length.max(index + 1), || None);
                earlier.messages.push(table.messages[index].replace(handler));
            }
            Change::Notices(handler) => earlier.notices = table.notices.replace(handler),
            Change::Clear => mem::swap(&mut earlier, &mut table),
        }
        // The earlier handlers are dropped after this, since what they own may call the worker.
        drop(table);
    }

    #[inline(always)]
    pub(super) fn on_message(&self, shared: &Shared<M>, arrival: &Arrival) -> Panic {
        // SAFETY: The round goes on only after this returns, and the handler cannot keep the message.
        let message = unsafe { ActiveMessage::new(shared, arrival) };
        let panic = match self.table.borrow_mut().messages.get_mut(usize::from(arrival.id)) {
            Some(Some(handler)) => caught(|| handler(message)),
            _ => caught(|| self.drop_unhandled(arrival.id, message)),
        };
        if self.changes.borrow().is_empty() { panic } else { self.apply_changes_after(panic) }
    }

    #[inline(never)]
    pub(super) fn on_notice(
        &self,
        shared: &Shared<M>,
        connection: ConnectionId,
        value: u32,
        length: Option<usize>,
    ) -> Panic {
        self.apply_changes_after(caught(|| match &mut self.table.borrow_mut().notices {
            Some(handler) => handler(Notice { shared, connection, value, length }),
            None => self.warn_unhandled(None),
        }))
    }

    /// Dropping a replaced handler may panic too. This returns the first panic.
    #[cold]
    fn apply_changes_after(&self, panic: Panic) -> Panic {
        if panic.is_none() {
            return caught(|| self.apply_changes());
        }
        ucs::catch_panic(|| self.apply_changes());
        panic
    }

    #[cold]
    #[inline(never)]
    fn drop_unhandled(&self, id: u16, mut message: ActiveMessage<'_, M>) {
        let (body, is_rts) = message.take_body();
        ActiveMessage::drop_untaken(message.shared, message.connection, is_rts.then_some(body));
        self.warn_unhandled(Some(id));
    }

    fn apply_changes(&self) {
        self.changes.take().into_iter().for_each(|change| self.change(change));
    }

    #[cold]
    fn warn_unhandled(&self, id: Option<u16>) {
        if self.unhandled.borrow_mut().insert(id) {
            match id {
                Some(id) => {
                    log_warn!("dropping active messages with id {id}, which has no handler")
                }
                None => log_warn!("dropping the notices of puts, since they have no handler"),
            }
        }
    }
}

impl<M: Mode> Default for Handlers<M> {
    fn default() -> Self {
        let (table, changes, unhandled) = Default::default();
        Self { table, changes, unhandled }
    }
}

impl<M: Mode> Default for Table<M> {
    fn default() -> Self {
        Self { messages: Vec::new(), notices: None }
    }
}
