//! Who talks to whom in each kind of pattern.

use std::collections::HashMap;

use ucs::Result;

use super::table::{Item, Table};
use super::{Flow, Kind, MixEntry, sorted};
use crate::base::Operation;
use crate::options::traffic::MAX_SUBFLOWS;

/// The most subflows in a pattern. The leader keeps a histogram for each.
const MAX_TOTAL: usize = 1 << 18;

pub(super) fn keys(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Flows => &["flows", "from", "to", "bidirectional"],
        Kind::Uniform | Kind::PingPong => &["from", "to"],
        Kind::Bandwidth => &["from", "to", "bidirectional"],
        Kind::Incast => &["sinks", "sources", "degree"],
    }
}

/// Each pair of processes has a flow for each of its `threads` and `endpoints`.
pub(super) fn read(
    table: Table<'_>,
    kind: Kind,
    mix: &[MixEntry],
    [processes, threads, endpoints]: [u32; 3],
) -> Result<Vec<Flow>> {
    let mut pairs = Vec::new();
    let room = MAX_TOTAL / mix.len() / threads as usize / endpoints as usize;
    let too_many = || {
        let reason = format!("its flows times the entries of its mix are more than {MAX_TOTAL}");
        table.0.error_at(reason + "; use fewer processes, threads or endpoints")
    };
    let mut add = |more: &mut dyn Iterator<Item = (u32, u32)>| {
        pairs.extend(more.take(room + 1 - pairs.len()));
        if pairs.len() > room { Err(too_many()) } else { Ok(()) }
    };
    match (kind, table.get("flows")) {
        (Kind::Incast, _) => add(&mut incast(table, mix, processes)?)?,
        (_, Some(list)) => {
            for key in ["from", "to"] {
                table.forbid(key, "with a list of flows, each has its own")?;
            }
            for item in list.list()? {
                let flow = item.table(&["from", "to"])?;
                flow.need("from", "0").and(flow.need("to", "1"))?;
                add(&mut product(flow, ["0", "1"], processes)?)?;
            }
        }
        (Kind::Uniform, None) => add(&mut product(table, ["all", "all"], processes)?)?,
        (_, None) => add(&mut product(table, ["0", "1"], processes)?)?,
    }
    if table.flag("bidirectional")? {
        pairs.extend(pairs.clone().into_iter().map(|(from, to)| (to, from)));
    }
    if pairs.len() > room {
        return Err(too_many());
    }

    let (mut flows, mut ends, mut seen) = (Vec::new(), HashMap::new(), HashMap::new());
    for (initiator, target) in pairs {
        for rank in [initiator, target] {
            let subflows = ends.entry(rank).or_insert(0);
            *subflows += endpoints as usize * mix.len();
            if *subflows > MAX_SUBFLOWS {
                let reason = format!("a thread of rank {rank} has more than {MAX_SUBFLOWS}");
                return Err(table.0.error_at(reason + " flows times entries of the mix"));
            }
        }
        // A pair that is listed again has further endpoints.
        let end =
            *seen.entry((initiator, target)).and_modify(|it| *it += endpoints).or_insert(endpoints);
        for thread in 0..threads {
            let flow = |endpoint| Flow { initiator, target, thread, endpoint };
            flows.extend((end - endpoints..end).map(flow));
        }
    }
    Ok(flows)
}

/// Pairs each rank in `from` with each other rank in `to`.
fn product(
    table: Table<'_>,
    [from, to]: [&str; 2],
    processes: u32,
) -> Result<impl Iterator<Item = (u32, u32)>> {
    let (from, to) = (ranks(table, "from", from, processes)?, ranks(table, "to", to, processes)?);
    if from.len() == 1 && from == to {
        let reason = format!("rank {} cannot talk to itself; name another process", from[0]);
        return Err(table.get("to").or(table.get("from")).unwrap_or(table.0).error_at(reason));
    }
    let pairs =
        from.into_iter().flat_map(move |from| to.clone().into_iter().map(move |to| (from, to)));
    Ok(pairs.filter(|(from, to)| from != to))
}

/// The flows of an incast. Data goes to the sinks, so sinks initiate gets and sources all else.
fn incast(
    table: Table<'_>,
    mix: &[MixEntry],
    processes: u32,
) -> Result<impl Iterator<Item = (u32, u32)>> {
    let sinks = ranks(table, "sinks", "0", processes)?;
    let mut sources = ranks(table, "sources", "all", processes)?;
    sources.retain(|rank| sinks.binary_search(rank).is_err());
    if sources.is_empty() {
        let reason = "no source is left that is not a sink; name another process";
        return Err(table
            .get("sources")
            .or(table.get("sinks"))
            .unwrap_or(table.0)
            .error_at(reason));
    }
    let degree =
        table.count("degree", 1..=sources.len() as u64)?.map_or(sources.len(), |it| it as _);
    let reads = mix[0].operation == Operation::Get;
    if mix.iter().any(|entry| (entry.operation == Operation::Get) != reads) {
        let reason = "an incast reads or writes, not both; give the gets a pattern of their own";
        return Err(table.get("mix").unwrap_or(table.0).error_at(reason));
    }
    Ok((0..sinks.len() * degree).map(move |index| {
        let (sink, source) = (sinks[index / degree], sources[index % sources.len()]);
        if reads { (sink, source) } else { (source, sink) }
    }))
}

fn ranks(table: Table<'_>, key: &str, default: &str, processes: u32) -> Result<Vec<u32>> {
    let absent = |rank| {
        let last = processes - 1;
        format!(
            "there is no rank {rank} among {processes} processes; use 0 to {last}, or more processes"
        )
    };
    match table.get(key) {
        Some(item) => numbers(item, processes, absent),
        None => {
            parse_numbers(default, processes, &absent).map_err(|reason| table.0.error_at(reason))
        }
    }
}

/// Parses numbers below `end`, such as `3`, `[1, 2]`, `"0-3,8"` or `"all"`, and sorts them.
pub(super) fn numbers(
    item: Item<'_>,
    end: u32,
    absent: impl Fn(u32) -> String,
) -> Result<Vec<u32>> {
    item.list()?.into_iter().try_fold(Vec::new(), |all, item| {
        let more = item.parse(|text| parse_numbers(text, end, &absent))?;
        Ok(sorted(all.into_iter().chain(more)))
    })
}

fn parse_numbers(text: &str, end: u32, absent: &dyn Fn(u32) -> String) -> Result<Vec<u32>, String> {
    let mut is_named = vec![text == "all"; end as usize];
    for part in text.split(',').filter(|_| text != "all") {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match [first, last].map(|number| number.trim().parse::<u32>()) {
            [Ok(_), Ok(last)] if last >= end => return Err(absent(last)),
            [Ok(first), Ok(last)] if first <= last => {
                is_named[first as usize..=last as usize].fill(true)
            }
            _ => {
                return Err("expected a number, a list, a range such as \"1-3\", or \"all\"".into());
            }
        }
    }
    Ok((0..end).filter(|&number| is_named[number as usize]).collect())
}
