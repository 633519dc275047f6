//! Tests that run `ucx-perftest` and `ucx-info` as a user would.

mod bad_input;
mod bad_plans;
mod batch;
mod comparing;
mod encryption;
mod fabric;
mod flags;
mod gpu;
mod imports;
mod info;
mod launching;
mod manuals;
mod output;
mod plans;
mod runs;
mod scenarios;
mod server;
mod stored;
mod support;
mod threads;
