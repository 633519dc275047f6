//! The values that flags take.

use std::time::Duration;

use clap::ValueEnum;

use crate::base::console;
use crate::base::units::{count, size, time};
use crate::options::parameters::{Layout, MAX_SEGMENTS, MemoryType};

/// What UCX calls the kinds of memory.
const MEMORY_TYPES: [&str; 10] = [
    "host",
    "cuda",
    "cuda-managed",
    "rocm",
    "rocm-managed",
    "rdma",
    "ze-host",
    "ze-device",
    "ze-managed",
    "gaudi",
];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Sizes(pub Vec<usize>);

/// A value of `-s`.
#[derive(Clone, Debug)]
pub(super) struct MessageSize {
    pub segments: Sizes,
    /// The text, if it could also be one number with commas between its thousands.
    pub ambiguous: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DataLayout {
    Transport(Layout),
    List,
    Protocol { gathers: bool, scatters: bool },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Threads {
    pub count: u64,
    pub has_blocks: bool,
}

/// A value of `-m`: the sender's and the receiver's type, or the name of one that only UCX has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory(pub Result<[MemoryType; 2], &'static str>);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Background {
    ThreadSpinlock,
    ThreadMutex,
    #[value(hide = true)]
    Signal,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum ErrorHandling {
    None,
    Peer,
    Failover,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum StreamReceive {
    Recv,
    RecvData,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Wait {
    Poll,
    Sleep,
}

pub(super) fn message_size(text: &str) -> Result<MessageSize, String> {
    let is_thousands = |it: &str| it.len() == 3 && it.bytes().all(|byte| byte.is_ascii_digit());
    let digits = text.trim_end_matches(char::is_alphabetic).split_once(',');
    let is_ambiguous = digits.is_some_and(|(first, rest)| {
        first.len() <= 3 && first.parse::<u16>().is_ok() && rest.split(',').all(is_thousands)
    });
    Ok(MessageSize { segments: segments(text)?, ambiguous: is_ambiguous.then(|| text.into()) })
}

/// Parses lengths such as `16,1K:3`, which is 16 and three times 1024.
fn segments(text: &str) -> Result<Sizes, String> {
    let mut lengths = Vec::new();
    for item in text.split(',') {
        let (length, repeats) = item.split_once(':').unwrap_or((item, "1"));
        let length = size(length)?;
        let room = (MAX_SEGMENTS - lengths.len()) as u64;
        let Some(repeats) = count(repeats).ok().filter(|it| (1..=room).contains(it)) else {
            return Err(format!(
                "a message has from 1 to {MAX_SEGMENTS} segments, each SIZE or SIZE:COUNT; \
                 --sweep runs a range of sizes"
            ));
        };
        lengths.extend((0..repeats).map(|_| length));
    }
    Ok(Sizes(lengths))
}

/// The powers of two in a range such as `8:4M`.
pub(super) fn sweep(text: &str) -> Result<Sizes, String> {
    let (first, last) = text.split_once(':').ok_or("expected FROM:TO, such as 8:4M")?;
    let (first, last) = (size(first)?, size(last)?);
    let powers = (0..usize::BITS).map(|exponent| 1 << exponent);
    match powers.filter(|power| (first..=last).contains(power)).collect::<Vec<_>>() {
        none if none.is_empty() => Err(format!("no power of two lies from {first} up to {last}")),
        sizes => Ok(Sizes(sizes)),
    }
}

pub(super) fn positive_time(text: &str) -> Result<Duration, String> {
    Some(time(text)?).filter(|it| !it.is_zero()).ok_or_else(|| "expected a time above zero".into())
}

pub(super) fn rank(text: &str) -> Result<f64, String> {
    let rank = text.parse().ok().filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or_else(|| "expected a percentile from 0 to 100".into())
}

pub(super) fn threads(text: &str) -> Result<Threads, String> {
    let (threads, blocks) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
    Ok(Threads { count: count(threads)?, has_blocks: blocks.map(count).transpose()?.is_some() })
}

/// Parses one memory type, or the sender's and the receiver's.
pub(crate) fn memory(text: &str) -> Result<Memory, String> {
    let known = |name| {
        MEMORY_TYPES.into_iter().find(|&known| known == name).ok_or_else(|| {
            format!(
                "there is no memory type {name:?}; {}",
                console::suggest_choices(name, &MEMORY_TYPES[..3])
            )
        })
    };
    let (sender, receiver) = text.split_once(',').unwrap_or((text, text));
    let [sender, receiver] = [known(sender)?, known(receiver)?].map(|name| match name {
        "host" => Ok(MemoryType::Host),
        "cuda" => Ok(MemoryType::Cuda),
        "cuda-managed" => Ok(MemoryType::CudaManaged),
        other => Err(other),
    });
    Ok(Memory(sender.and_then(|sender| Ok([sender, receiver?]))))
}

pub(super) fn data_layout(text: &str) -> Result<DataLayout, String> {
    if text == "list" {
        return Ok(DataLayout::List);
    }
    if let Some(layout) = Layout::ALL.into_iter().find(|layout| layout.to_string() == text) {
        return Ok(DataLayout::Transport(layout));
    }
    match text.split_once(',').unwrap_or((text, "contig")) {
        (sender @ ("contig" | "iov"), receiver @ ("contig" | "iov")) => {
            Ok(DataLayout::Protocol { gathers: sender == "iov", scatters: receiver == "iov" })
        }
        _ => {
            Err("expected short, shortiov, bcopy or zcopy; list; or SENDER[,RECEIVER] of contig and iov"
                .into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_repeat() {
        assert_eq!(segments("16,1K:3,0"), Ok(Sizes(vec![16, 1024, 1024, 1024, 0])));
        for text in ["", "8,", "8:0", "8:", "8:4M", "8:1:1", "1:1e15", "1:1024,1:1e6"] {
            assert!(segments(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_sweep_takes_the_powers_of_two_in_its_range() {
        assert_eq!(sweep("8:32"), Ok(Sizes(vec![8, 16, 32])));
        assert_eq!(sweep("0:3"), Ok(Sizes(vec![1, 2])));
        assert_eq!(sweep("1000:2K"), Ok(Sizes(vec![1024, 2048])));
        for text in ["8", "32:8", "5:7", "8:inf", ":8"] {
            assert!(sweep(text).is_err(), "{text}");
        }
    }
}
