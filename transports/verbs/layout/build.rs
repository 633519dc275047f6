//! Writes a comparison for every structure, field and constant in the binding's source. A new item
//! is therefore checked automatically, and does not compile if `rdma-sys` lacks it.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

use syn::{Field, Item};

const SOURCE: &str = "../src/sys";

/// Where `rdma-sys` keeps the constants with each prefix. The first match counts.
const CONSTANTS: &[(&str, &str)] = &[
    ("IBV_ACCESS_", "ibv_access_flags::{}.0"),
    ("IBV_ATOMIC_", "ibv_atomic_cap::{}"),
    ("IBV_EVENT_", "ibv_event_type::{}"),
    ("IBV_LINK_LAYER_", "nameless::{}"),
    ("IBV_MTU_", "ibv_mtu::{}"),
    ("IBV_PORT_", "ibv_port_state::{}"),
    ("IBV_QPF_GRH_REQUIRED", "nameless::GRH_REQUIRED"),
    ("IBV_QPS_", "ibv_qp_state::{}"),
    ("IBV_QPT_", "ibv_qp_type::{}"),
    ("IBV_QP_", "ibv_qp_attr_mask::{}.0"),
    ("IBV_SEND_", "ibv_send_flags::{}.0"),
    ("IBV_TRANSPORT_", "ibv_transport_type::{}"),
    ("IBV_WC_GRH", "ibv_wc_flags::{}.0"),
    ("IBV_WC_WITH_", "ibv_wc_flags::{}.0"),
    ("IBV_WC_", "completions::{}"),
    ("IBV_WR_", "ibv_wr_opcode::{}"),
];

/// The types and fields that have no name in C, with the one that `rdma-sys` gives them.
const RENAMED: &[(&str, &str)] = &[
    ("ibv_async_event_element", "ibv_async_event_element_t"),
    ("ibv_send_wr_atomic", "atomic_t"),
    ("ibv_send_wr_rdma", "rdma_t"),
    ("ibv_send_wr_ud", "ud_t"),
    ("ibv_send_wr_wr", "wr_t"),
    ("bind_mw", "bind_mw_tso_union"),
    ("imm_data", "imm_data_invalidated_rkey_union"),
];

/// The generator cannot see through the macro that is this flag.
const NAMELESS: &str = "#include <infiniband/verbs.h>
                        enum { GRH_REQUIRED = IBV_QPF_GRH_REQUIRED };";

/// Newer headers have added this field at the end, and the library may write it.
const NEWER: (&str, &str) = ("ibv_port_attr", "active_speed_ex");

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let mut facts = String::new();
    for file in fs::read_dir(SOURCE)? {
        for item in syn::parse_file(&fs::read_to_string(file?.path())?)?.items {
            match item {
                Item::Struct(it) => structure(&mut facts, &it.ident.to_string(), &it.fields)?,
                Item::Union(it) => structure(&mut facts, &it.ident.to_string(), &it.fields.named)?,
                Item::Const(it) if matches!(it.vis, syn::Visibility::Public(_)) => {
                    let name = it.ident.to_string();
                    let place = CONSTANTS.iter().find(|(prefix, _)| name.starts_with(prefix));
                    let theirs = place.map_or("{}", |(_, pattern)| pattern).replace("{}", &name);
                    writeln!(facts, "constant!(facts, {name}, theirs::{theirs});")?;
                }
                _ => {}
            }
        }
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("facts.rs"), format!("{{\n{facts}}}"))?;

    let nameless = bindgen::builder()
        .header_contents("nameless.h", NAMELESS)
        .allowlist_var("IBV_LINK_LAYER_.*|GRH_REQUIRED")
        .generate();
    Ok(nameless.map_err(|()| "cannot read verbs.h")?.write_to_file(out.join("nameless.rs"))?)
}

fn structure<'a>(
    facts: &mut String,
    name: &str,
    fields: impl IntoIterator<Item = &'a Field>,
) -> std::fmt::Result {
    let theirs = their_name(name);
    let check = if name == NEWER.0 { "growing_structure" } else { "structure" };
    writeln!(facts, "{check}!(facts, {name}, {theirs});")?;
    for field in fields.into_iter().filter_map(|field| field.ident.as_ref()) {
        // A field with an underscore is padding, which the offsets around it check.
        let field = field.to_string();
        if !field.starts_with('_') && (name, &*field) != NEWER {
            writeln!(facts, "field!(facts, {name}.{field}, {theirs}.{});", their_name(&field))?;
        }
    }
    Ok(())
}

fn their_name(ours: &str) -> &str {
    RENAMED.iter().find(|(name, _)| *name == ours).map_or(ours, |(_, theirs)| theirs)
}
