//! The table of an all-to-all among more processes than processors.
//!
//! Eight processes share two processors. In each round every one sends 1 KiB to
//! every other and checks the seven messages that it gets. The table has the rounds of each second, for processes that call
//! `sched_yield` when a progress finds nothing, and for ones that spin. Spinning ones wait for the scheduler's time slices
//! on either library.

use std::path::Path;

use super::{Options, Subject};

/// Prints the table, and returns the failures.
pub(super) fn table(program: &Path, subjects: &[Subject], options: &Options) -> Vec<String> {
    println!("\n| Transport | Library | An idle process | All-to-all rounds in each second |");
    println!("|---|---|---|---|");
    let mut problems = Vec::new();
    for waiting in ["yield", "spin"] {
        for subject in subjects {
            let name = format!("{} | {waiting}s", subject.cells());
            let report = subject.run(program, [waiting.to_owned(), options.seconds.to_string()]);
            match report.and_then(|report| report.numbers("rounds", options.seconds)) {
                Ok(rounds) => {
                    let cells: Vec<_> = rounds.iter().map(f64::to_string).collect();
                    println!("| {name} | {} |", cells.join(", "));
                    if subject.is_ours && rounds.contains(&0.0) {
                        problems.push(format!("{name}: a second has passed without a round"));
                    }
                }
                Err(error) => {
                    println!("| {name} | failed |");
                    problems.push(format!("{name}: {error:#}"));
                }
            }
        }
    }
    problems
}
