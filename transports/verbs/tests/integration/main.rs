//! Tests of the binding, on the simulated adapter.

mod memory;
mod ports;
mod simulated;
