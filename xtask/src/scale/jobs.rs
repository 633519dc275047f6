//! The table of what a job on one host takes to start, and what each of its ranks then holds.
//!
//! Start-up is the time until the last rank has exchanged its messages. The memory is the proportional set
//! size, with the page tables.

use std::path::Path;

use super::{Options, Subject};

/// Prints the table, and returns the failures.
pub(super) fn table(program: &Path, subjects: &[Subject], options: &Options) -> Vec<String> {
    println!(
        "\n| Transport | Library | Ranks | Peers in use | Start-up, s | MiB per rank | Descriptors per rank |"
    );
    println!("|---|---|--:|---|--:|--:|--:|");
    let mut problems = Vec::new();
    for pair in subjects.chunks(2) {
        for (ranks, pattern) in
            options.ranks.iter().flat_map(|ranks| [(ranks, "ring"), (ranks, "all")])
        {
            let mut costs = Vec::new();
            for subject in pair {
                let name = format!("{} | {ranks} | {pattern}", subject.cells());
                let cost = subject.run(program, [ranks.to_string(), pattern.to_owned()]).and_then(
                    |report| {
                        Ok([
                            report.number("start-up")?,
                            report.number("memory")? / 1048576.0,
                            report.number("descriptors")?,
                        ])
                    },
                );
                match cost {
                    Ok(cost @ [time, memory, descriptors]) => {
                        println!("| {name} | {time:.2} | {memory:.1} | {descriptors:.0} |");
                        costs.push(cost);
                    }
                    Err(error) => {
                        println!("| {name} | failed | | |");
                        problems.extend(subject.is_ours.then(|| format!("{name}: {error:#}")));
                    }
                }
            }
            if let [theirs, ours] = costs[..]
                && ours.iter().zip(theirs).any(|(&ours, theirs)| ours > theirs)
            {
                problems.push(format!(
                    "{} | {ranks} | {pattern}: a cost is above UCX's",
                    pair[1].cells()
                ));
            }
        }
    }
    problems
}
