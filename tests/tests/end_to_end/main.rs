//! The tests of `ucp` through its public API, in one program so that they are linked once.
//!
//! A test that changes or measures its whole process does so in a [`ucx_tests::Child`].

mod active_messages;
mod adapters;
mod back_pressure;
mod buffers;
mod building_blocks;
mod callbacks;
mod calls;
mod cancel_safety;
mod chaos;
mod connections;
mod counters;
mod datatypes;
mod fallback;
mod futures;
mod hostile_peer;
mod huge_pages;
mod idle_peers;
mod listeners;
mod lists;
mod mapped;
mod model;
mod pinned_memory;
mod processes;
mod random_use;
mod reliability;
mod remote_memory;
mod requests;
mod scale;
mod settings;
mod sleeping;
mod streams;
mod tags;
mod threads;
mod wakers;
