//! What every other layer uses: the list of tests, the host, the terminal, units and statistics.

pub(crate) mod affinity;
pub(crate) mod arrivals;
pub(crate) mod catalog;
pub(crate) mod console;
pub(crate) mod distribution;
pub(crate) mod file;
pub(crate) mod host;
pub(crate) mod interrupt;
pub(crate) mod meter;
pub(crate) mod stopping;
pub(crate) mod units;
