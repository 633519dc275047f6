//! What the two ends of a flow tell each other before they connect.

use serde::{Deserialize, Serialize};

/// What one end of a flow needs to know of the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub address: Vec<u8>,
    pub key: Vec<u8>,
    pub layouts: Vec<SubflowLayout>,
}

/// Where an end keeps a track. The offsets are into its station's region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SubflowLayout {
    /// Its place among the station's tracks.
    pub index: u16,
    /// The payloads.
    pub library: u64,
    /// Where payloads and fetched values land, and the words of atomic operations.
    pub slots: u64,
}
