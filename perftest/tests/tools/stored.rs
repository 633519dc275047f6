//! The files in `surface/stored`, which stand for those that users have kept. They never change:
//! a new version of a format gets a new sample.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Folder, info, items};

macro_rules! stored {
    ($($name:literal),*) => {
        Folder::with(&[$(($name, include_str!(concat!("../../../surface/stored/", $name)))),*])
    };
}

#[test]
fn a_plan_runs_as_it_did() {
    let folder = stored!("plan.toml", "plan.json");
    let results = repeat(&folder, "plan.json");
    let names: Vec<_> = results.iter().map(|result| &result["names"][0]).collect();
    assert_eq!(names, ["mixed", "gather", "mixed", "gather"]);
}

#[test]
fn a_batch_file_runs_as_it_did() {
    let results = repeat(&stored!("batch", "tests.json"), "tests.json");
    let sizes: Vec<_> = results.iter().map(|result| &result["size"]).collect();
    assert_eq!(json!(sizes), json!([8, 65536, 64]));
}

#[test]
fn a_scenario_runs_as_it_did() {
    assert_eq!(repeat(&stored!("scenario.json"), "scenario.json")[0]["verdict"], "VALID");
}

#[test]
fn a_file_of_settings_means_what_it_did() {
    let ended = stored!("ucx.conf").start(info("-c")).end().succeeded();
    assert_eq!(ended.stderr, "");
    ended.printed(&["UCX_TLS=sm,tcp", "UCX_RNDV_THRESH=32K", "UCX_CLOSE_TIMEOUT=7s"]);
}

/// Runs the command that wrote a stored report, and returns the results. The new report must have
/// each field of the old one and its parameters, and pair with it in a comparison.
fn repeat(folder: &Folder, report: &str) -> Vec<Value> {
    let old = folder.json(report);
    let words: Vec<_> = items(&old["command"])[1..].iter().flat_map(Value::as_str).collect();
    folder.run(&words.join(" ").replace(report, "new.json")).succeeded();
    let new = folder.json("new.json");
    assert_eq!(new["version"], old["version"]);
    let (old_fields, new_fields) = (fields(&old, ""), fields(&new, ""));
    assert_eq!(Vec::from_iter(old_fields.difference(&new_fields)), [""; 0]);
    for (old, new) in items(&old["results"]).iter().zip(items(&new["results"])) {
        for (name, value) in old["parameters"].as_object().unwrap() {
            assert_eq!(&new["parameters"][name], value, "{name}");
        }
    }
    let ended = folder.run(&format!("--compare {report} new.json")).succeeded().printed(&["p99"]);
    assert!(!ended.stdout.contains("absent"), "{ended:#?}");
    items(&new["results"]).to_vec()
}

/// The path of every field.
fn fields(value: &Value, path: &str) -> BTreeSet<String> {
    let within = match value {
        Value::Array(items) => items.iter().flat_map(|item| fields(item, path)).collect(),
        Value::Object(members) => {
            members.iter().flat_map(|(name, it)| fields(it, &format!("{path}.{name}"))).collect()
        }
        _ => Vec::new(),
    };
    within.into_iter().chain([path.to_owned()]).collect()
}
