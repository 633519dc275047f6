//! The operations that the timed loops run: one type for each kind of operation at each layer.
//!
//! | | `uct` | `ucp` |
//! |---|---|---|
//! | put and get | [`transport::Rma`] | [`rma::Rma`] |
//! | atomics | [`atomic::Transport`] | [`atomic::Protocol`] |
//! | active messages | [`transport_message::Messages`] | [`active::Active`] |
//! | tagged messages | | [`tag::Tagged`], [`safe_tag::SafeTagged`] |
//! | streams | | [`stream::Stream`] |

pub(crate) mod active;
pub(crate) mod atomic;
pub(crate) mod requests;
pub(crate) mod rma;
pub(crate) mod safe_tag;
pub(crate) mod stream;
pub(crate) mod tag;
pub(crate) mod transport;
pub(crate) mod transport_message;

use std::os::fd::BorrowedFd;

use ucp::Result;

use crate::ops::waiter::Waiter;

/// The receives that a ping-pong keeps posted. With two, each is posted before the send that it
/// answers, and yet not between an arrival and the reply.
pub(crate) const PING_PONG_DEPTH: u64 = 2;

/// One kind of operation on a connection. Operations are identified by consecutive numbers.
pub(crate) trait TimedOps: Sized {
    /// Each implementation is compiled twice. The
    /// [plain](crate::options::parameters::Parameters::is_plain) copy, and the loops around it,
    /// test no option.
    const PLAIN: bool;

    /// Whether the operations are puts, whose arrival shows in their last byte.
    const PUTS: bool = false;

    fn completions(&self) -> &impl Completions;

    /// Starts an operation, once there is room for it.
    fn start(&mut self, number: u64, waiter: &mut Waiter<'_>) -> Result<()>;

    /// Whether an operation within the window has released its buffer.
    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.completions().is_complete(number)
    }

    /// The value that a completed atomic operation fetched, if it fetches one.
    fn fetched(&self, _number: u64) -> Option<u64> {
        None
    }

    /// Posts the receive for one of the peer's messages, if it needs one.
    #[inline(always)]
    fn expect(&mut self, _number: u64) -> Result<()> {
        Ok(())
    }

    /// Whether an expected message has arrived in full.
    fn has_arrived(&self, number: u64) -> bool;

    /// Tells the peer that its messages before `end` have arrived. Only messages need this.
    fn confirm(&mut self, _end: u64, _waiter: &mut Waiter<'_>) -> Result<()> {
        Ok(())
    }

    /// Waits until the operations before `end` have taken effect at the peer.
    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()>;

    fn progress(&mut self) -> Result<()>;

    /// Fails if any operation has failed. A failed one never completes, so only a long wait checks.
    fn health(&self) -> Result<()> {
        self.completions().health()
    }
}

/// The tracking of completions, which the operations of one layer share.
pub(crate) trait Completions {
    fn is_complete(&self, number: u64) -> bool;

    fn health(&self) -> Result<()> {
        Ok(())
    }

    /// Arms the worker, and returns a descriptor to sleep on, or `None` if there is work now.
    fn arm(&self) -> Result<Option<BorrowedFd<'_>>> {
        Ok(None)
    }
}
