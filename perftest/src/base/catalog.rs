//! The tests, and what each of them is made of.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use ucp::Features;

use crate::base::console;
use {Layer::*, Operation::*, Pattern::*, Update::*};

/// A value of `-t`. A test is serialized as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Test(&'static TestInfo);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TestInfo {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Operation {
    Put,
    /// Only plans use this operation.
    PutNotify,
    Get,
    Atomic(Update),
    ActiveMessage,
    Tag,
    SynchronousTag,
    Stream,
}

/// What an atomic test does to the peer's word. All but `Add` fetch its earlier value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Update {
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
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

static TESTS: [TestInfo; 26] = [
    entry("put_lat", "put latency", Transport, Put, PingPong, 1),
    entry("put_bw", "put bandwidth and message rate", Transport, Put, OneWay, 32),
    entry("get", "get latency", Transport, Get, RoundTrip, 1),
    entry("get_bw", "get bandwidth and message rate", Transport, Get, OneWay, 32),
    entry("add_lat", "atomic add latency", Transport, Atomic(Add), PingPong, 1),
    entry("add_mr", "atomic add rate", Transport, Atomic(Add), OneWay, 1),
    entry("fadd", "atomic fetch-and-add latency", Transport, Atomic(FetchAdd), RoundTrip, 1),
    entry("swap", "atomic swap latency", Transport, Atomic(Swap), RoundTrip, 1),
    entry("cswap", "compare-and-swap latency", Transport, Atomic(CompareSwap), RoundTrip, 1),
    entry("am_lat", "active message latency", Transport, ActiveMessage, PingPong, 1),
    entry("am_bw", "active message bandwidth and rate", Transport, ActiveMessage, OneWay, 1),
    entry("ucp_put_lat", "put latency", Protocol, Put, PingPong, 1),
    entry("ucp_put_bw", "put bandwidth and message rate", Protocol, Put, OneWay, 32),
    entry("ucp_get", "get latency", Protocol, Get, RoundTrip, 1),
    entry("ucp_add", "atomic add rate", Protocol, Atomic(Add), OneWay, 1),
    entry("ucp_fadd", "atomic fetch-and-add latency", Protocol, Atomic(FetchAdd), RoundTrip, 1),
    entry("ucp_swap", "atomic swap latency", Protocol, Atomic(Swap), RoundTrip, 1),
    entry("ucp_cswap", "compare-and-swap latency", Protocol, Atomic(CompareSwap), RoundTrip, 1),
    entry("tag_lat", "tagged message latency", Protocol, Tag, PingPong, 1),
    entry("tag_bw", "tagged message bandwidth and rate", Protocol, Tag, OneWay, 32),
    entry("tag_sync_lat", "synchronous send latency", Protocol, SynchronousTag, PingPong, 1),
    entry("tag_sync_bw", "synchronous send bandwidth", Protocol, SynchronousTag, OneWay, 32),
    entry("stream_lat", "stream latency", Protocol, Stream, PingPong, 1),
    entry("stream_bw", "stream bandwidth", Protocol, Stream, OneWay, 1),
    entry("ucp_am_lat", "active message latency", Protocol, ActiveMessage, PingPong, 1),
    entry("ucp_am_bw", "active message bandwidth and rate", Protocol, ActiveMessage, OneWay, 32),
];

const fn entry(
    name: &'static str,
    title: &'static str,
    layer: Layer,
    operation: Operation,
    pattern: Pattern,
    window: u64,
) -> TestInfo {
    TestInfo { name, title, layer, operation, pattern, window }
}

impl Test {
    pub(crate) fn named(name: &str) -> Result<Self, String> {
        TESTS.iter().find(|test| test.name == name).map(Self).ok_or_else(|| {
            format!("there is no test {name:?}; {}", console::suggest_choices(name, &Self::names()))
        })
    }

    pub(crate) fn names() -> Vec<&'static str> {
        TESTS.iter().map(|test| test.name).collect()
    }

    pub(crate) fn help() -> String {
        let lines = TESTS.iter().map(|it| format!("\n  {:12} {} {}", it.name, it.layer, it.title));
        format!("Tests:{}", lines.collect::<String>())
    }
}

impl TestInfo {
    pub(crate) fn is_one_sided(&self) -> bool {
        matches!(self.operation, Put | Get | Atomic(_))
    }

    pub(crate) fn is_atomic(&self) -> bool {
        matches!(self.operation, Atomic(_))
    }

    pub(crate) fn is_tagged(&self) -> bool {
        matches!(self.operation, Tag | SynchronousTag)
    }

    /// Whether the peer waits for each operation to arrive.
    pub(crate) fn is_awaited(&self) -> bool {
        self.pattern == PingPong || !self.is_one_sided()
    }
}

impl Operation {
    /// The name of each operation in plans and reports.
    pub(crate) const NAMES: [(&str, Self); 11] = [
        ("send", ActiveMessage),
        ("tag", Tag),
        ("sync-tag", SynchronousTag),
        ("stream", Stream),
        ("put", Put),
        ("put-notify", PutNotify),
        ("get", Get),
        ("add", Atomic(Add)),
        ("fetch-add", Atomic(FetchAdd)),
        ("swap", Atomic(Swap)),
        ("compare-swap", Atomic(CompareSwap)),
    ];

    pub(crate) fn features(self) -> Features {
        match self {
            Put | PutNotify | Get => Features::RMA,
            Atomic(_) => Features::ATOMIC,
            ActiveMessage => Features::AM,
            Tag | SynchronousTag => Features::TAG,
            Stream => Features::STREAM,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(Self::NAMES.iter().find(|it| it.1 == *self).map_or("", |it| it.0))
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Transport { "uct" } else { "ucp" })
    }
}

impl std::ops::Deref for Test {
    type Target = TestInfo;

    fn deref(&self) -> &TestInfo {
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
