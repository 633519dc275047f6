//! The keys of a plan, their defaults, and the rules between them.

use std::time::Duration;

use rustix::thread::CpuSet;
use ucs::Result;

use super::table::{Item, Table};
use super::{Kind, MAX_PROCESSES, MixEntry, Pattern, Plan, Timeline, VERSION, flows};
use crate::base::{Layer, Operation, Rate, Spacing, units};
use crate::options::traffic::{Completion, MAX_WINDOW};

const MAX_PATTERNS: usize = 64;
const MAX_MIX: usize = 64;

#[rustfmt::skip]
const PLAN_KEYS: &[&str] = &[
    "version", "name", "processes", "duration", "warm_up", "cool_down", "drain", "seed", "check",
    "allow_unfinished", "trace_length", "pattern",
];
#[rustfmt::skip]
const PATTERN_KEYS: &[&str] = &[
    "name", "kind", "threads", "endpoints", "operation", "size", "mix", "window", "rate", "arrivals",
    "batch", "completion", "cpus", "layer", "transport", "device", "verbs",
];

/// `launched` is the number of processes that a launcher has started.
pub(super) fn plan(
    root: Table<'_>,
    name: &str,
    labels: Vec<String>,
    launched: Option<u32>,
) -> Result<Plan> {
    // Check the version first, since a later format may have keys that are unknown here.
    if let Some(item) = root.get("version").filter(|it| it.count(VERSION..=VERSION).is_err()) {
        return Err(item.error_at(format!("this program reads version {VERSION} of the format")));
    }
    root.allow(PLAN_KEYS)?.need("version", "1")?;
    let own = root.count("processes", 2..=MAX_PROCESSES)?.unwrap_or(2) as u32;
    let processes = match (root.get("processes").filter(|it| it.is_swept), launched) {
        (Some(item), Some(launched)) if own > launched => {
            return Err(
                item.error_at(format!("{own} is more than the {launched} that were started"))
            );
        }
        (None, Some(launched)) => launched,
        _ => own,
    };
    let time = |key, default| {
        let time = root.read(key, |item| item.parse(units::time));
        time.map(|time| time.unwrap_or(Duration::from_millis(default)))
    };
    let timeline = Timeline {
        warm_up: time("warm_up", 200)?,
        duration: time("duration", 2000)?,
        cool_down: time("cool_down", 100)?,
        drain: time("drain", 5000)?,
    };
    if timeline.duration.is_zero() {
        root.forbid("duration", "it must be above zero")?;
    }

    let checked = root.flag("check")?;
    let no_pattern = || root.0.error_at("there is no traffic; add a [[pattern]]");
    let mut patterns = Vec::<Pattern>::new();
    for item in root.get("pattern").ok_or_else(no_pattern)?.list()? {
        let is_taken = |name: &str| patterns.iter().any(|other| other.name == name);
        let mut pattern = pattern(item, processes)?;
        if is_taken(&pattern.name) {
            Table(item).forbid("name", "another pattern has this name")?;
            pattern.name = format!("{} {}", pattern.name, patterns.len() + 1);
        }
        if patterns.len() == MAX_PATTERNS {
            return Err(item.error_at(format!("a plan has at most {MAX_PATTERNS}")));
        }
        patterns.push(pattern);
    }
    Ok(Plan {
        name: root.read("name", Item::text)?.unwrap_or_else(|| name.replace(char::is_control, "?")),
        labels,
        processes,
        timeline,
        seed: root.count("seed", 0..=u64::MAX)?.unwrap_or(0),
        checked,
        allows_unfinished: root.flag("allow_unfinished")?,
        trace_length: root.count("trace_length", 1..=100_000)?.unwrap_or(1000) as usize,
        patterns,
    })
}

fn pattern(item: Item<'_>, processes: u32) -> Result<Pattern> {
    let every_key = Kind::NAMES.iter().flat_map(|it| flows::keys(it.1)).chain(PATTERN_KEYS);
    for key in PLAN_KEYS.iter().filter(|key| !PATTERN_KEYS.contains(key)) {
        Table(item).forbid(key, "it is for the whole plan; move it above the first [[pattern]]")?;
    }
    let table = item.table(&super::sorted(every_key.copied()))?;
    let kind = table.need("kind", "\"flows\"")?.choice(&Kind::NAMES)?;
    table.allow(&[flows::keys(kind), PATTERN_KEYS].concat())?;

    let layers = [("ucp", Layer::Protocol), ("uct", Layer::Transport)];
    let layer = table.read("layer", |it| it.choice(&layers))?.unwrap_or(Layer::Protocol);
    let mix = mix(table, kind, layer)?;
    let threads = table.count("threads", 1..=256)?.unwrap_or(1) as u32;
    let endpoints = table.count("endpoints", 1..=4096)?.unwrap_or(1) as u32;

    let completions = [("confirmed", Completion::Confirmed), ("local", Completion::Local)];
    let completion = table.read("completion", |item| item.choice(&completions))?;
    let arrivals = arrivals(table, &mix)?;
    let window = table.count("window", 1..=MAX_WINDOW)?;
    let (completion, window) = match kind {
        Kind::PingPong => {
            let reason = "a ping-pong has one operation under way, which its answer completes";
            for key in ["window", "rate", "batch", "completion"] {
                table.forbid(key, reason)?;
            }
            (Completion::Echoed, 1)
        }
        Kind::Bandwidth => (completion.unwrap_or(Completion::Local), window.unwrap_or(32)),
        _ => {
            let usual = if arrivals.is_some() { 256 } else { 32 };
            (completion.unwrap_or(Completion::Confirmed), window.unwrap_or(usual))
        }
    };
    let batch = table.count("batch", 1..=MAX_WINDOW)?.unwrap_or(1);
    if batch > window {
        table.forbid("batch", &format!("it exceeds the window of {window}; raise window"))?;
    }

    let no_cpu = |cpu| format!("there is no CPU {cpu}");
    let cpus = table.get("cpus").filter(|item| item.text().ok().as_deref() != Some("all"));
    let cpus = cpus.map(|item| flows::numbers(item, CpuSet::MAX_CPU as u32, no_cpu)).transpose()?;
    let (settings, has_separate_queues) = settings(table)?;
    Ok(Pattern {
        name: table.read("name", Item::text)?.unwrap_or_else(|| kind.name().into()),
        origin: item.origin(),
        kind,
        flows: flows::read(table, kind, &mix, [processes, threads, endpoints])?,
        threads,
        endpoints,
        mix,
        window,
        arrivals,
        batch,
        completion,
        cpus: cpus.into_iter().flatten().map(|cpu| cpu as usize).collect(),
        layer,
        settings,
        has_separate_queues,
    })
}

fn mix(table: Table<'_>, kind: Kind, layer: Layer) -> Result<Vec<MixEntry>> {
    let Some(list) = table.get("mix") else { return Ok(vec![entry(table, kind, layer)?]) };
    for key in ["operation", "size"] {
        table.forbid(key, "with a mix, each of its entries has its own")?;
    }
    let read = |item: Item<'_>| entry(item.table(&["operation", "size", "weight"])?, kind, layer);
    match list.list()? {
        items if items.len() > MAX_MIX => {
            Err(list.error_at(format!("it has at most {MAX_MIX} entries")))
        }
        items => items.into_iter().map(read).collect(),
    }
}

fn entry(table: Table<'_>, kind: Kind, layer: Layer) -> Result<MixEntry> {
    use Operation::*;
    // Plans have no streams, which would need a connection for each entry of the mix.
    let names = Operation::NAMES.into_iter().filter(|it| it.1 != Stream).collect::<Vec<_>>();
    let operation = table.read("operation", |item| item.choice(&names))?.unwrap_or(ActiveMessage);
    match operation {
        Tag | SynchronousTag if layer == Layer::Transport => {
            table.forbid("operation", "uct has no tags; use \"send\", or layer = \"ucp\"")?;
        }
        Get | Atomic(_) if kind == Kind::PingPong => {
            let advice = "a ping-pong sends or puts; use kind = \"flows\" with window = 1";
            table.forbid("operation", advice)?;
        }
        _ => {}
    }
    let size = table.read("size", |item| item.parse(units::size))?.unwrap_or(8);
    match (operation, size) {
        (Atomic(_), 4 | 8) => {}
        (Atomic(_), _) => {
            table.forbid("size", "an atomic operation works on a word; use 4 or 8")?
        }
        (Put, 0) if kind == Kind::PingPong => {
            table.forbid("size", "a ping-pong of puts waits on a last byte; use 1 or more")?;
        }
        _ => {}
    }
    let positive = |text: &str| {
        let weight = units::percent(text).ok().filter(|it| (1e-9..=1e9).contains(it));
        weight.ok_or_else(|| "expected a number above zero".to_owned())
    };
    let weight = table.read("weight", |item| item.parse(positive))?.unwrap_or(1.0);
    Ok(MixEntry { operation, size, weight })
}

fn arrivals(table: Table<'_>, mix: &[MixEntry]) -> Result<Option<(f64, Spacing)>> {
    let Some(item) = table.get("rate") else {
        return table.forbid("arrivals", "it is for an open loop; add a rate").map(|()| None);
    };
    let sum = |term: fn(&MixEntry) -> f64| mix.iter().map(term).sum::<f64>();
    let mean_size = sum(|it| it.weight * it.size as f64) / sum(|it| it.weight);
    let rate = match item.parse(units::rate)? {
        Rate::Operations(rate) => rate,
        Rate::Bytes(_) if mean_size == 0.0 => {
            return Err(item.error_at("the operations are empty; give their number a second"));
        }
        Rate::Bytes(rate) => rate / mean_size,
    };
    let names = [Spacing::Fixed, Spacing::Uniform, Spacing::Poisson].map(|it| (it.name(), it));
    let spacing = table.read("arrivals", |item| item.choice(&names))?;
    Ok(Some((rate, spacing.unwrap_or(Spacing::Poisson))))
}

/// The pattern's settings, and whether each endpoint has completion queues of its own.
fn settings(table: Table<'_>) -> Result<(Vec<(&'static str, String)>, bool)> {
    const COUNTS: [(&str, u64, u64, &[&str]); 5] = [
        ("send_queue_depth", 16, 32768, &["RC_VERBS_TX_QUEUE_LEN", "UD_VERBS_TX_QUEUE_LEN"]),
        ("receive_queue_depth", 16, 32768, &["RC_VERBS_FC_WND_SIZE", "UD_VERBS_RX_QUEUE_LEN"]),
        ("inline_size", 0, 256, &["RC_VERBS_TX_MIN_INLINE"]),
        ("signal_every", 1, 32768, &["RC_VERBS_TX_CQ_MODERATION"]),
        ("traffic_class", 0, 255, &["IB_TRAFFIC_CLASS"]),
    ];
    let mut settings = Vec::new();
    for (key, setting) in [("transport", "TLS"), ("device", "NET_DEVICES")] {
        settings.extend(table.read(key, Item::text)?.map(|text| (setting, text)));
    }
    let keys: Vec<_> = COUNTS.iter().map(|it| it.0).chain(["completion_queues"]).collect();
    let Some(verbs) = table.read("verbs", |item| item.table(&keys))? else {
        return Ok((settings, false));
    };
    for (key, least, most, names) in COUNTS {
        if let Some(count) = verbs.count(key, least..=most)? {
            settings.extend(names.iter().map(|&name| (name, count.to_string())));
        }
    }
    let sharing = [("shared", false), ("separate", true)];
    Ok((settings, verbs.read("completion_queues", |item| item.choice(&sharing))? == Some(true)))
}
