//! Eager messages: a header and data that are sent without waiting for the receiver.
//!
//! ```text
//! one frame:   TAG or AM  ->          fragments:   TAG or AM, with FIRST  ->
//!                                                  MIDDLE ...             ->
//! ```
//!
//! Every tagged or active message starts here, where its protocol is looked up. If that is a
//! rendezvous, an RTS takes the place of the data and is sent in the same way.

mod assembly;
mod send;
#[cfg(test)]
mod tests;

use self::assembly::Assembly;
pub(crate) use self::assembly::end_delivery;
pub(super) use self::assembly::{
    clear, is_assembling, on_filled, on_fragment, on_fragment_stored, on_message, read_fragment,
    store_fragment,
};
pub(super) use self::send::advance;
pub(crate) use self::send::{
    EagerSend, am_header, send, send_in_mode, send_with_manner, tag_header, try_send,
    try_send_am_short, try_send_tag_short,
};

#[derive(Default)]
pub(crate) struct WorkerState {
    /// A reassembled active message, for as long as its handler runs.
    delivered: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct ConnectionState {
    /// The message whose fragments are arriving. A peer sends one such message at a time.
    assembly: Option<Assembly>,
}
