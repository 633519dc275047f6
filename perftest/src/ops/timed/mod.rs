//! One kind of operation at one layer, in the shape that the timed loops need.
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

/// A connection to the peer. Operations go by the numbers of their messages, which rise by one.
pub(crate) trait TimedOps: Sized {
    /// Each link is compiled twice. The [plain](crate::options::parameters::Parameters::is_plain) one, and
    /// the loops around it, look at no option.
    const PLAIN: bool;

    /// Whether its operations are puts, whose arrival shows in their last byte.
    const PUTS: bool = false;

    fn completions(&self) -> &impl Completions;

    /// Starts an operation, once there is room for it.
    fn start(&mut self, number: u64, waiter: &mut Waiter<'_>) -> Result<()>;

    /// Whether an operation within the window has let go of its buffer.
    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.completions().is_complete(number)
    }

    /// What a complete operation found in the peer's word, if it is of a kind that fetches that.
    fn fetched(&self, _number: u64) -> Option<u64> {
        None
    }

    /// Posts the receive for one of the peer's messages, if it needs one.
    #[inline(always)]
    fn expect(&mut self, _number: u64) -> Result<()> {
        Ok(())
    }

    /// Whether an expected message is here, all of it.
    fn has_arrived(&self, number: u64) -> bool;

    /// Tells the peer that its messages before `end` have arrived. Only messages need this.
    fn confirm(&mut self, _end: u64, _waiter: &mut Waiter<'_>) -> Result<()> {
        Ok(())
    }

    /// Waits until the operations before `end` have taken effect at the peer.
    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()>;

    fn progress(&mut self) -> Result<()>;

    /// Fails if an operation has. A failed one never completes, so only a long wait need ask.
    fn health(&self) -> Result<()> {
        self.completions().health()
    }
}

/// What the links of one layer have in common.
pub(crate) trait Completions {
    /// See [`TimedOps::is_complete`].
    fn is_complete(&self, number: u64) -> bool;

    /// See [`TimedOps::health`].
    fn health(&self) -> Result<()> {
        Ok(())
    }

    /// What to sleep on until there is progress to make. `None` means that it must not sleep now.
    fn arm(&self) -> Result<Option<BorrowedFd<'_>>> {
        Ok(None)
    }
}
