//! The tests, and what each of them is made of.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::console;
use {Layer::*, Operation::*, Pattern::*};

/// One choice for `-t`. It crosses the control connection as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Test(&'static Entry);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub name: &'static str,
    pub title: &'static str,
    pub layer: Layer,
    pub operation: Operation,
    pub pattern: Pattern,
    /// The default of `-O`.
    pub window: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layer {
    /// `uct`: one transport, driven directly.
    Transport,
    /// `ucp`.
    Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Put,
    Get,
    ActiveMessage,
    Tag,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pattern {
    /// The server answers each message with one of its own.
    PingPong,
    /// The client alone starts operations, and each is a round trip.
    RoundTrip,
    /// The client alone starts operations, as fast as its window allows.
    OneWay,
}

static TESTS: [Entry; 13] = [
    entry("put_lat", "put latency", Transport, Put, PingPong, 1),
    entry("put_bw", "put bandwidth and message rate", Transport, Put, OneWay, 32),
    entry("get", "get latency", Transport, Get, RoundTrip, 1),
    entry("get_bw", "get bandwidth and message rate", Transport, Get, OneWay, 32),
    entry("am_lat", "active message latency", Transport, ActiveMessage, PingPong, 1),
    entry("am_bw", "active message bandwidth and rate", Transport, ActiveMessage, OneWay, 1),
    entry("ucp_put_lat", "put latency", Protocol, Put, PingPong, 1),
    entry("ucp_put_bw", "put bandwidth and message rate", Protocol, Put, OneWay, 32),
    entry("ucp_get", "get latency", Protocol, Get, RoundTrip, 1),
    entry("tag_lat", "tagged message latency", Protocol, Tag, PingPong, 1),
    entry("tag_bw", "tagged message bandwidth and rate", Protocol, Tag, OneWay, 32),
    entry("ucp_am_lat", "active message latency", Protocol, ActiveMessage, PingPong, 1),
    entry("ucp_am_bw", "active message bandwidth and rate", Protocol, ActiveMessage, OneWay, 32),
];

/// The tests that only UCX has.
const UNSUPPORTED: &str = "add_lat fadd swap cswap add_mr tag_sync_lat tag_sync_bw stream_lat \
                           stream_bw ucp_add ucp_fadd ucp_swap ucp_cswap";

const fn entry(
    name: &'static str,
    title: &'static str,
    layer: Layer,
    operation: Operation,
    pattern: Pattern,
    window: u64,
) -> Entry {
    Entry { name, title, layer, operation, pattern, window }
}

impl Test {
    pub(crate) fn named(name: &str) -> Result<Self, String> {
        TESTS.iter().find(|test| test.name == name).map(Self).ok_or_else(|| {
            let names: Vec<_> = TESTS.iter().map(|test| test.name).collect();
            if UNSUPPORTED.split(' ').any(|known| known == name) {
                format!("the test {name} is not supported; the choices: {}", names.join(", "))
            } else {
                format!("there is no test {name:?}; {}", console::offer(name, &names))
            }
        })
    }

    /// The list for `-h`.
    pub(crate) fn help() -> String {
        let lines = TESTS.iter().map(|test| {
            let layer = if test.layer == Transport { "uct" } else { "ucp" };
            format!("\n  {:12} {layer} {}", test.name, test.title)
        });
        format!("Tests:{}", lines.collect::<String>())
    }
}

impl Entry {
    pub(crate) fn is_one_sided(&self) -> bool {
        matches!(self.operation, Put | Get)
    }

    /// The messages in one iteration.
    pub(crate) fn legs(&self) -> u32 {
        if self.pattern == PingPong { 2 } else { 1 }
    }
}

impl std::ops::Deref for Test {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        self.0
    }
}

impl Serialize for Test {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for Test {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::named(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
