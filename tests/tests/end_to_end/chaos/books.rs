//! The file in which senders and survivors note their messages, so that a lost one shows.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

/// Some messages of one session: how many, and the sum of their digests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sum(u64, u64);

impl Sum {
    pub(crate) fn add(&mut self, digest: u64) {
        *self = Self(self.0 + 1, self.1.wrapping_add(digest));
    }
}

pub(crate) struct Books(File);

impl Books {
    pub(crate) fn open(path: &Path) -> Self {
        Self(File::options().create(true).append(true).open(path).unwrap())
    }

    /// `side` is `sent` for all that a session completed before a successful close, or `got`.
    pub(crate) fn note(&self, side: &str, session: u64, Sum(count, digest): Sum) {
        (&self.0).write_all(format!("{side} {session} {count} {digest}\n").as_bytes()).unwrap();
    }
}

/// Checks that just what was sent has arrived, and says how much that was.
pub(crate) fn audit(path: &Path) -> String {
    let (mut sent, mut got) = (HashMap::new(), HashMap::new());
    for line in fs::read_to_string(path).unwrap().lines() {
        let (side, numbers) = line.split_once(' ').unwrap();
        let numbers: Vec<u64> = numbers.split(' ').map(|it| it.parse().unwrap()).collect();
        let sum: &mut Sum =
            if side == "sent" { &mut sent } else { &mut got }.entry(numbers[0]).or_default();
        *sum = Sum(sum.0 + numbers[1], sum.1.wrapping_add(numbers[2]));
    }
    for (session, sum) in &sent {
        assert_eq!(got.get(session).copied().unwrap_or_default(), *sum, "session {session}");
    }
    let messages: u64 = sent.values().map(|sum| sum.0).sum();
    assert!(messages > 1000, "only {messages} messages could be followed");
    format!("all {messages} messages of {} closed endpoints arrived once", sent.len())
}
