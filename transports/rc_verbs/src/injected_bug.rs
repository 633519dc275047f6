//! Plausible bugs that the tests switch on, to show that they would be caught.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InjectedBug {
    /// Credits alone guard the send queue, which is made twice as deep to be safe.
    OneWindow,
    /// No acknowledgement is sent while a signalled request is outstanding.
    WithheldCredits,
    /// Acknowledgements have slots in reserve, and are not counted against them.
    UncountedAcknowledgements,
    /// After both completion queues are armed, the send queue's is not polled again.
    SendsNotPolledAgain,
    /// After both completion queues are armed, the receive queue's is not polled again.
    ReceivesNotPolledAgain,
}

#[cfg(test)]
thread_local! {
    pub(crate) static PRESENT: std::cell::Cell<Option<InjectedBug>> = const { std::cell::Cell::new(None) };
}

impl InjectedBug {
    #[cfg(test)]
    pub(crate) fn is_present(self) -> bool {
        PRESENT.get() == Some(self)
    }

    #[cfg(not(test))]
    pub(crate) const fn is_present(self) -> bool {
        false
    }
}
