//! What the two ends of a flow tell each other before they connect.

use serde::{Deserialize, Serialize};

/// What one end of a flow needs to know of the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub address: Vec<u8>,
    pub key: Vec<u8>,
    pub layouts: Vec<SubflowLayout>,
}

/// Where one end of a subflow lies in its thread's region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SubflowLayout {
    /// The subflow's index among those of its thread.
    pub index: u16,
    /// The offset of the payloads that are sent.
    pub library: u64,
    /// The offset of the slots, which take payloads, fetched values and atomic operations.
    pub slots: u64,
}
