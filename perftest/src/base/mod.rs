//! What every other layer uses: the list of tests, the host, the terminal, units and statistics.
#![forbid(unsafe_code)]

pub(crate) mod affinity;
pub(crate) mod arrivals;
pub(crate) mod catalog;
pub(crate) mod console;
pub(crate) mod distribution;
pub(crate) mod host;
pub(crate) mod interrupt;
pub(crate) mod meter;
pub(crate) mod stopping;
pub(crate) mod units;

pub(crate) use self::arrivals::{Arrivals, Spacing};
pub(crate) use self::catalog::{Layer, Operation, Pattern, Test, Update};
pub(crate) use self::distribution::{Distribution, RANKS, Recorder};
pub(crate) use self::host::{Host, Location};
pub(crate) use self::meter::{Interval, Laps, Meter, Reading};
pub(crate) use self::units::Rate;
