//! The top-level modules of this crate import in one direction.

use std::fs;
use std::path::Path;

/// A module may import those that come after it.
const LAYERS: [&str; 7] = ["cli", "modes", "ops", "report", "control", "options", "base"];

#[test]
fn no_module_imports_from_a_layer_above_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for entry in fs::read_dir(&source).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        match LAYERS.iter().position(|&layer| layer == name) {
            Some(position) => check(&source.join(name), 1, &LAYERS[position..]),
            None => assert!(["lib.rs", "bin"].contains(&&*name), "add {name} to LAYERS"),
        }
    }
}

/// Checks the module at `path`, which is `depth` levels below the crate's root.
fn check(path: &Path, depth: usize, allowed: &[&str]) {
    if path.is_dir() {
        for child in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
            check(&child, depth + usize::from(!child.ends_with("mod.rs")), allowed);
        }
        return;
    }
    let text = fs::read_to_string(path).unwrap();
    for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
        // An indented `use super::*` is in a module of tests, and names the file itself.
        let line = line.replace("    use super::*", "");
        for root in ["crate::".to_owned(), "super::".repeat(depth)] {
            for rest in line.split(&root).skip(1) {
                let is_allowed = allowed.iter().any(|layer| rest.starts_with(layer));
                assert!(is_allowed, "{} may import only {allowed:?}: {line}", path.display());
            }
        }
    }
}
