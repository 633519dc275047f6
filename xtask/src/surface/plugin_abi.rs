//! What a compiled plugin relies on: each field of a C structure with its position, and the value
//! of each flag and status.

use std::fs;
use std::path::Path;

use anyhow::Result;
use quote::ToTokens;
use syn::{Attribute, Item};

use super::Listing;
use crate::process::root;

pub(super) fn listing() -> Result<Listing> {
    let mut listing = Listing::new();
    for place in ["uct/src", "ucs/src/error.rs"] {
        add(&root().join(place), &mut listing)?;
    }
    Ok(listing)
}

fn add(path: &Path, listing: &mut Listing) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| add(&entry?.path(), listing));
    }
    let file = path.strip_prefix(root())?.with_extension("");
    for item in syn::parse_file(&fs::read_to_string(path)?)?.items {
        listing.extend(lines(&item).into_iter().map(|line| format!("{}: {line}", file.display())));
    }
    Ok(())
}

fn lines(item: &Item) -> Vec<String> {
    let has_layout = |all: &[Attribute]| all.iter().any(|it| it.path().is_ident("repr"));
    match item {
        Item::Struct(item) if has_layout(&item.attrs) => {
            let fields = item.fields.iter().enumerate().map(|(position, field)| {
                let (name, kind) = (text(&field.ident), text(&field.ty));
                format!("{}.{position:02} {name}: {kind}", item.ident)
            });
            fields.collect()
        }
        Item::Enum(item) if has_layout(&item.attrs) => {
            let variants = item.variants.iter().enumerate().map(|(position, variant)| {
                let value = variant.discriminant.as_ref().map(|(_, value)| text(value));
                let value = value.unwrap_or_else(|| format!("variant {position}"));
                format!("{}::{} = {value}", item.ident, variant.ident)
            });
            variants.collect()
        }
        Item::Macro(item) if text(&item.mac.path).ends_with("bitflags") => {
            let body = text(&item.mac.tokens);
            let flags = body.split("const ").skip(1).filter_map(|rest| rest.split_once(';'));
            flags.map(|(flag, _)| flag.trim_end().to_owned()).collect()
        }
        _ => Vec::new(),
    }
}

/// The source, with spaces only where people write them.
fn text(tokens: &impl ToTokens) -> String {
    let text = tokens.to_token_stream().to_string().replace('\n', " ");
    let tight = [("& ", "&"), ("* ", "*"), (" < ", "<"), (" >", ">"), (" ,", ","), (" :: ", "::")];
    tight.iter().fold(text, |text, (loose, tight)| text.replace(loose, tight))
}
