//! The public items of the crates that programs use, from rustdoc's JSON.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Listing;
use crate::process::{root, target_folder};

const CRATES: [&str; 4] = ["ucs", "uct", "ucp", "ucp-tensor"];
const FEATURES: &str = "uct/conformance,ucp/tokio,ucp-tensor/ndarray";
/// Traits that the compiler implements, and that we do not promise.
const INCIDENTAL: [&str; 6] =
    ["Freeze", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe", "RefUnwindSafe"];

pub(super) fn listings() -> Result<Vec<(&'static str, Listing)>> {
    let folder = target_folder()?.join("surface");
    let mut rustdoc = Command::new(env!("CARGO"));
    rustdoc.args(["doc", "--quiet", "--locked", "--no-deps", "--lib", "--features", FEATURES]);
    rustdoc.args(CRATES.map(|name| format!("--package={name}"))).arg("--target-dir").arg(&folder);
    // The format is unstable, and so the listing needs the toolchain of `rust-version`.
    rustdoc.env("RUSTC_BOOTSTRAP", "1");
    rustdoc.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json");
    ensure!(rustdoc.current_dir(root()).status()?.success(), "rustdoc failed");

    let read = |name: &'static str| {
        let path = folder.join(format!("doc/{}.json", name.replace('-', "_")));
        let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build();
        let api = api.context(concat!("use Rust ", env!("CARGO_PKG_RUST_VERSION")))?;
        let lines = api.items().map(|item| without_modules(&item.to_string()));
        Ok((name, lines.filter(|line| is_promised(line)).collect()))
    };
    CRATES.into_iter().map(read).collect()
}

/// A trait that a type lacks may come later.
fn is_promised(line: &str) -> bool {
    let is_of = |name: &&str| line.contains(&format!(" {name} for "));
    !(line.starts_with("impl") && (line.contains(" !") || INCIDENTAL.iter().any(is_of)))
}

/// Shortens each path of the standard library to its last name, since its modules are private and
/// move.
fn without_modules(line: &str) -> String {
    let is_path = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    let words = line.split_inclusive(|c| !is_path(c)).map(|word| {
        let is_standard = ["core::", "alloc::", "std::"].iter().any(|it| word.starts_with(it));
        if is_standard { word.rsplit("::").next().unwrap_or(word) } else { word }
    });
    words.collect()
}
