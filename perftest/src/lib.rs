//! The tools of ucx-rs: [`benchmark`] is `ucx-perftest`, and [`info`] is `ucx-info`.
//! `docs/benchmark.md` and `docs/workloads.md` are their manuals.
//!
//! Each module imports only from those below it in this table, which a test checks.
//!
//! | Module | Holds |
//! |---|---|
//! | `cli` | The entry points, and all of `ucx-info` |
//! | `modes` | The client and the server of a test, scenarios, plans and comparisons |
//! | `ops` | Posting operations, tracking their completion, and checking their payloads |
//! | `report` | Tables, CSV, JSON and HTML |
//! | `control` | The connection over which processes agree on a test and keep in step |
//! | `options` | Flags, batch files and plan files, and the parameters made from them |
//! | `base` | The list of tests, the host, the terminal, units and statistics |

mod base;
mod cli;
mod control;
mod modes;
mod ops;
mod options;
mod report;

pub use crate::cli::{benchmark, info};
#[cfg(fuzzing)]
pub use crate::{
    control::fuzz::fuzz_control, options::arguments::fuzz::fuzz_batch,
    options::plan::fuzz::fuzz_plan,
};
