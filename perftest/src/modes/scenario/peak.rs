//! The search for the highest load that is valid.

use ucp::Result;

use super::results::Run;
use crate::options::Mode;

/// The search ends when a load that failed is this close to one that passed.
const PRECISION: f64 = 1.02;
/// The highest load that is tried. No clock could tell faster queries apart.
const CEILING: f64 = 1e10;

/// Doubles the load until it fails, and then bisects. If `start` fails, nothing more is tried.
pub(super) fn search(start: f64, mut is_valid: impl FnMut(f64) -> Result<bool>) -> Result<()> {
    let (mut passed, mut failed, mut load) = (0.0, f64::INFINITY, start);
    loop {
        if is_valid(load)? {
            passed = load
        } else {
            failed = load
        }
        if passed == 0.0 || failed <= passed * PRECISION || passed >= CEILING {
            return Ok(());
        }
        load = (2.0 * passed).min(passed.midpoint(failed));
    }
}

/// The runs to report, each with its probes. A search reports its peak, with every run as a probe.
pub(super) fn reported(runs: &[Run]) -> Vec<(&Run, &[Run])> {
    match runs {
        [first, ..] if first.settings.mode == Mode::FindPeak => {
            vec![(runs.iter().rfind(|run| run.is_valid()).unwrap_or(first), runs)]
        }
        _ => runs.iter().map(|run| (run, &[][..])).collect(),
    }
}

#[test]
fn the_last_load_that_passes_is_the_highest_and_close_to_the_limit() {
    for limit in [999.0, 1000.0, 1001.0, 123_456.0] {
        let mut loads = Vec::new();
        search(1000.0, |load| Ok(*loads.push_mut(load) <= limit)).unwrap();
        match loads.iter().rfind(|&&load| load <= limit) {
            Some(peak) => assert!(peak * PRECISION >= limit && loads.len() < 16, "{loads:?}"),
            None => assert_eq!((limit, loads), (999.0, vec![1000.0])),
        }
    }
}
