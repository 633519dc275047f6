//! What the conformance suite cannot see, on the simulated adapter.

mod counts;
mod faults;
mod flow_control;
mod memory;
mod peer;
mod teardown;
