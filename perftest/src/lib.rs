//! The tools of ucx-rs: [`benchmark`] is `ucx-perftest`, and [`info`] is `ucx-info`.
//! `docs/benchmark.md` is their manual.
//!
//! A benchmark has two sides, a `client` and a `server`, which agree on each test's `parameters`
//! over a `control` connection and then open a `session` on each thread. The `driver` runs the
//! test's pattern of traffic over a `link`, which is one kind of operation at one layer. The
//! client's `meter` times it, and `report` prints the result.
//!
//! A `scenario` between the same two sides, and a `workload` among the many of a `plan`, must never
//! wait for one operation while another is due. They run on `traffic`; see `docs/workloads.md`.

pub mod benchmark;
pub mod info;

mod affinity;
mod arguments;
mod catalog;
mod client;
mod compare;
mod console;
mod control;
mod distribution;
mod driver;
mod histogram;
mod host;
mod interrupt;
mod link;
mod manuals;
mod meter;
mod parameters;
mod payload;
mod plan;
mod report;
mod scenario;
mod selection;
mod server;
mod session;
mod traffic;
mod units;
mod workload;

#[cfg(fuzzing)]
pub use crate::{arguments::fuzz::fuzz_batch, control::fuzz::fuzz_control, plan::fuzz::fuzz_plan};
