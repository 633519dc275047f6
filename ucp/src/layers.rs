//! The test that imports point one way.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

/// The modules from the top down. A module may import those on later lines, and those on its own.
/// Anything that is not listed is the API, which is above them all.
const LAYERS: &[&str] = &[
    "engine::progress engine::owner",
    "engine::proto",
    "engine::stats",
    "engine::proto::failover",
    "engine::proto::close",
    "engine::proto::stream",
    "engine::proto::eager",
    "engine::proto::am",
    "engine::proto::tag",
    "engine::proto::rma",
    "engine::proto::rndv",
    "engine::proto::help",
    "engine::proto::flow",
    "engine::proto::listener",
    "engine::proto::watch",
    "engine::connection",
    "engine::operation",
    "engine::frame",
    "engine",
    "wireup::proto",
    "wireup::proto::peer",
    "wireup::proto::client",
    "wireup::proto::server",
    "wireup::proto::failover",
    "wireup::proto::trial",
    "wireup::proto::lanes",
    "wireup::proto::established",
    "wireup::proto::inspection",
    "wireup::proto::watchdog",
    "wireup::manager",
    "wireup::negotiation",
    "wireup::channel wireup::message",
    "wireup::listen wireup::folder",
    "wireup::target",
    "wireup",
    "context memory discovery builtin",
    "select address report counters settings sealed journal topology",
    "error tag atomic pending tls",
];

/// These files assemble the layers under them, so they may import any of those.
const ROOTS: [&str; 2] = ["engine", "wireup"];

/// The tables are the only way up.
const TABLES: [&str; 2] = ["engine::proto", "wireup::proto"];

/// Public types that any layer may name, since they call nothing.
const VOCABULARY: [&str; 5] = ["Features", "Pack", "Unpack", "Access", "inspect"];

/// The only folders that may add methods to these types. A method can be called with no import.
const METHODS: [(&str, &str); 2] =
    [("Engine", "engine::connection"), ("ConnectionManager", "wireup::manager")];

#[test]
fn imports_point_down() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let types = paths(&lib, "").into_iter().filter(|it| last(it).starts_with(char::is_uppercase));
    let exports: HashMap<_, _> = types.map(|path| (last(&path).to_owned(), path)).collect();
    let (mut faults, mut checked) = (Vec::new(), 0);
    for (module, text) in modules(&source, "") {
        let Some((level, home)) = layer_of(&module) else { continue };
        for path in paths(&text, &module)
            .iter()
            .filter(|it| !it.split("::").any(|it| VOCABULARY.contains(&it)))
        {
            let target = layer_of(exports.get(path.split("::").next().unwrap()).unwrap_or(path));
            let is_allowed = target.is_some_and(|(other, name)| {
                let (is_same_part, is_root) =
                    (name.split("::").next() == home.split("::").next(), ROOTS.contains(&&*module));
                other >= level || is_same_part && (is_root || TABLES.contains(&name))
            });
            faults.extend((!is_allowed).then(|| format!("{module} imports {path}")));
            checked += 1;
        }
        for (name, folder) in METHODS {
            let is_allowed = home == folder || ROOTS.contains(&&*module);
            faults.extend(
                (!is_allowed && text.contains(&format!("impl {name} ")))
                    .then(|| format!("{module} extends {name}")),
            );
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
    assert!(faults.is_empty(), "{faults:#?}");
}

fn last(path: &str) -> &str {
    path.rsplit("::").next().unwrap()
}

/// The line and the name of the innermost listed module that holds `path`.
fn layer_of(path: &str) -> Option<(usize, &'static str)> {
    let names = LAYERS
        .iter()
        .enumerate()
        .flat_map(|(level, line)| line.split(' ').map(move |it| (level, it)));
    names
        .filter(|(_, name)| format!("{path}::").starts_with(&format!("{name}::")))
        .max_by_key(|(_, name)| name.len())
}

/// The path and the code of each module under `folder`, without tests and comments.
fn modules(folder: &Path, parent: &str) -> Vec<(String, String)> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let modules = files.flat_map(|file| {
        let module = match file.file_stem().unwrap().to_str().unwrap() {
            "tests" | "testing" | "fuzz" | "fixtures" => return Vec::new(),
            "mod" => parent.to_owned(),
            name => join(parent, name),
        };
        if file.is_dir() {
            return modules(&file, &module);
        }
        let text = fs::read_to_string(file).unwrap();
        let code = text
            .lines()
            .take_while(|line| *line != "mod tests {")
            .filter(|line| !line.trim().starts_with("//"));
        vec![(module, code.collect::<Vec<_>>().join("\n"))]
    });
    modules.collect()
}

fn join(parent: &str, name: &str) -> String {
    format!("{parent}::{name}").trim_start_matches("::").to_owned()
}

/// Every path in `code` that starts with `crate` or `super`, made absolute, with its braces expanded.
fn paths(code: &str, module: &str) -> Vec<String> {
    let mut found = Vec::new();
    let starts = code.match_indices("crate::").chain(code.match_indices("super::"));
    for (start, _) in starts.filter(|(start, _)| !code[..*start].ends_with("::")) {
        let (mut prefixes, mut path) = (Vec::new(), module.to_owned());
        for token in code[start..].split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
            let (word, end) = token.split_at(token.floor_char_boundary(token.len() - 1));
            match word {
                "" | "self" => {}
                "crate" => path.clear(),
                "super" => path.truncate(path.rfind("::").unwrap_or(0)),
                _ => path = join(&path, word),
            }
            if !word.is_empty() && end != ":" {
                found.push(path.clone());
            }
            match end {
                "{" => prefixes.push(path.clone()),
                "}" => drop(prefixes.pop()),
                "," => path = prefixes.last().cloned().unwrap_or_default(),
                _ => {}
            }
            if prefixes.is_empty() && end != ":" {
                break;
            }
        }
    }
    found
}
