//! What the conformance suite cannot see, on the simulated adapter.

mod counts;
mod designs;
mod faults;
mod memory;
mod peer;
mod teardown;
