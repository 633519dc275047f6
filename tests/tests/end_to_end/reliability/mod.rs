//! The promises of `docs/reliability.md`, under faults. `cargo xtask fault-test` runs the tests that
//! are ignored here.

mod access;
mod containers;
mod delivery;
mod encryption;
mod endings;
mod guest;
mod limits;
mod odd_buffers;
mod one_sided;
mod running_out;
mod stalls;
mod times;
