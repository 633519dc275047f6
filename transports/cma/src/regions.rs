//! The live regions of a context, in which its workers may [help](crate::share) a peer to copy.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::fork::Process;
use uct::Extent;

/// The regions, by the values of their cookies.
#[derive(Default)]
pub(crate) struct Regions(Mutex<BTreeMap<u64, Arc<Extent>>>);

impl Regions {
    pub(crate) fn open(self: &Arc<Self>, region: u64, extent: Extent) -> OpenRegion {
        self.0.lock().insert(region, Arc::new(extent));
        OpenRegion { regions: Arc::clone(self), region, process: Process::current() }
    }

    /// Keeps a region live for as long as the result is held.
    pub(crate) fn hold(&self, region: u64) -> Option<Arc<Extent>> {
        self.0.lock().get(&region).cloned()
    }
}

/// Dropping this waits for the threads that hold the region, each of which is copying one chunk.
pub(crate) struct OpenRegion {
    regions: Arc<Regions>,
    region: u64,
    process: Process,
}

impl Drop for OpenRegion {
    fn drop(&mut self) {
        let mut extent =
            self.process.is_current().then(|| self.regions.0.lock().remove(&self.region));
        while let Some(Some(held)) = &mut extent
            && Arc::get_mut(held).is_none()
        {
            std::thread::yield_now();
        }
    }
}
