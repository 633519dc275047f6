//! The suite's host: it connects endpoints, drives them, and checks every event.

mod handshake;
mod history;
mod node;
mod remote;
mod rig;

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

pub(super) use self::handshake::{Handshake, Step};
pub(super) use self::history::{Item, pattern};
pub(super) use self::node::{Node, SendKind};
pub(super) use self::remote::{Region, RmaRig};
pub(super) use self::rig::{End, Rig};
use crate::{Parcel, Result, Status};

/// How long anything may take. It only has to tell "slow" from "never".
pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

/// How long to watch for something that must not happen.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(30);

/// More endpoints than a batch has events.
pub(super) const MANY_ENDPOINTS: usize = 40;

#[track_caller]
pub(super) fn eventually(what: &str, mut attempt: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !attempt() {
        assert!(Instant::now() < deadline, "waited {TIMEOUT:?} in vain for {what}");
        thread::yield_now();
    }
}

#[track_caller]
pub(super) fn assert_fails<T: Debug>(result: Result<T>, status: Status, what: &str) {
    match result {
        Ok(value) => panic!("{what} gave {value:?} instead of {status:?}"),
        Err(error) => assert_eq!(error.status(), status, "{what} gave: {error}"),
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Damage {
    Cut(usize),
    Extended,
    DescriptorLost,
    DescriptorsReplaced,
    ByteInverted(usize),
}

impl Damage {
    /// Every damage that applies to a parcel of this shape.
    pub(super) fn all_for(parcel: &Parcel) -> Vec<Self> {
        let bytes = 0..parcel.bytes.len();
        let mut all: Vec<_> = bytes.flat_map(|n| [Self::Cut(n), Self::ByteInverted(n)]).collect();
        if !parcel.bytes.is_empty() {
            all.push(Self::Extended);
        }
        if !parcel.descriptors.is_empty() {
            all.extend([Self::DescriptorLost, Self::DescriptorsReplaced]);
        }
        all
    }

    pub(super) fn apply(self, parcel: &mut Parcel) {
        match self {
            Self::Cut(length) => parcel.bytes.truncate(length),
            Self::Extended => parcel.bytes.push(0),
            Self::DescriptorLost => drop(parcel.descriptors.pop()),
            Self::DescriptorsReplaced => parcel.descriptors.fill_with(|| {
                let (pipe, _) = std::io::pipe().unwrap();
                std::os::fd::OwnedFd::from(pipe).into()
            }),
            Self::ByteInverted(index) => parcel.bytes[index] ^= 0xff,
        }
    }

    /// Checks what the transport made of the damaged parcel.
    #[track_caller]
    pub(super) fn check<T>(self, result: Result<T>) {
        match result {
            // A changed byte may leave a field valid.
            Ok(_) => assert!(matches!(self, Self::ByteInverted(_)), "{self:?} went unnoticed"),
            Err(error) => assert!(!error.message().contains("panicked"), "{self:?}: {error}"),
        }
    }
}

/// Every small size, those around each power of two, and those at `limit`, if that is affordable.
pub(super) fn sizes(limit: usize) -> impl Iterator<Item = usize> {
    let limit = limit.min(8 << 20);
    let powers = (9..20).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 65]);
    (0..300).chain(powers).filter(move |&size| size < limit).chain([limit.saturating_sub(1), limit])
}
