//! Fuzzing of plan files.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use ucx_fuzzing::{Input, assert_printable};

use super::{Document, Text};

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "from", "to", "sinks", "degree", "flows", "threads", "endpoints", "operation", "size", "mix",
    "window", "rate", "batch", "cpus", "verbs.inline_size", "name", "bidirectional",
];
#[rustfmt::skip]
const VALUES: &[&str] = &[
    "0", "1", "2", "8", "-1", "1e99", "true", "'all'", "'1-2'", "'get'", "'add'", "'4K'", "'1Gbps'",
    "[]", "[0, 2]", "[{ from = 0, to = 2 }]", "[{ size = 0 }, { operation = 'get' }]",
    "{ sweep = [1, 2] }", "{ sweep = [] }", "\"\\u001b\"",
];

/// The body of the target `benchmark_plan`.
pub fn fuzz_plan(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let kind = input.pick(&super::Kind::NAMES).0;
    let mut text = format!("version = 1\nprocesses = 3\n[[pattern]]\nkind = '{kind}'\n");
    for _ in 0..input.below(4) {
        text += &format!("{} = {}\n", input.pick(KEYS), input.pick(VALUES));
    }
    let file = Text { path: "p".into(), text: ucs::config::decode(&input.mutate(text.as_bytes())) };
    let plan = Document::parse(&file).and_then(|it| it.plan(it.points() - 1, None));
    let plan = plan.inspect_err(|error| {
        assert_printable(error);
        assert!(error.message().starts_with("p:"), "no line in {error}");
    });
    let Ok(plan) = plan else { return };
    for pattern in &plan.patterns {
        assert_printable(&pattern.name);
        assert!(!pattern.flows.is_empty() && (1..=pattern.window).contains(&pattern.batch));
        assert!(pattern.flows.iter().all(|flow| flow.initiator != flow.target));
        assert!(pattern.ranks().iter().all(|&rank| rank < plan.processes));
    }
}

#[test]
fn any_plan_is_refused_with_its_line_or_can_run() {
    ucx_fuzzing::check(3000, 60, fuzz_plan);
}
