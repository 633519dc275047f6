//! Tests of the services that affect a whole process.

mod fork;
mod logging;
mod service;
mod support;
