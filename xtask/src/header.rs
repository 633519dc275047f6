//! The C header, which is generated from the source of `ucp/capi`, and what can be read from it.

use std::fs;

use anyhow::{Result, anyhow};

use crate::process::root;

/// The other headers of UCX that programs include. Each of ours only includes `ucp.h`.
pub(crate) const OTHER_NAMES: [&str; 9] = [
    "ucp/api/ucp_compat.h",
    "ucp/api/ucp_def.h",
    "ucp/api/ucp_version.h",
    "ucs/config/types.h",
    "ucs/memory/memory_type.h",
    "ucs/sys/compiler_def.h",
    "ucs/type/cpu_set.h",
    "ucs/type/status.h",
    "ucs/type/thread_mode.h",
];

pub(crate) struct Header {
    generated: String,
    macros: String,
}

pub(crate) struct Function<'a> {
    pub name: &'a str,
    pub prototype: &'a str,
    /// The text after "Difference:" in the function's comment.
    pub difference: Option<String>,
}

impl Header {
    pub(crate) fn generate() -> Result<Self> {
        let folder = root().join("ucp/capi");
        let config = cbindgen::Config::from_file(folder.join("cbindgen.toml"));
        let builder = cbindgen::Builder::new().with_config(config.map_err(|why| anyhow!(why))?);
        let mut text = Vec::new();
        builder.with_src(folder.join("src/lib.rs")).generate()?.write(&mut text);
        let macros = fs::read_to_string(folder.join("macros.h"))?;
        Ok(Self { generated: String::from_utf8(text)?, macros })
    }

    pub(crate) fn text(&self) -> String {
        let Self { generated, macros } = self;
        format!("#ifndef UCX_RS_UCP_H\n#define UCX_RS_UCP_H\n\n{generated}\n{macros}\n#endif\n")
    }

    /// The names of the macros without arguments.
    pub(crate) fn constants(&self) -> impl Iterator<Item = &str> {
        let lines = self.generated.lines().chain(self.macros.lines());
        let names = lines.filter_map(|line| line.strip_prefix("#define ")?.split(' ').next());
        names.filter(|name| !name.contains('('))
    }

    /// Each structure's type, with its fields.
    pub(crate) fn structures(&self) -> impl Iterator<Item = (String, Vec<&str>)> {
        self.declarations().filter_map(|(_, text)| {
            let (name, body) = text.strip_prefix("struct ")?.split_once(" {")?;
            Some((format!("{name}_t"), body.split(';').filter_map(declared_name).collect()))
        })
    }

    /// The names of the types that are numbers or pointers.
    pub(crate) fn scalars(&self) -> impl Iterator<Item = &str> {
        let aliases = self.declarations().filter_map(|(_, text)| text.strip_prefix("typedef "));
        aliases
            .filter(|text| !text.starts_with("struct ") || text.contains('*'))
            .filter_map(declared_name)
    }

    pub(crate) fn functions(&self) -> impl Iterator<Item = Function<'_>> {
        self.declarations().filter_map(|(comment, prototype)| {
            let is_other =
                ["#", "struct ", "typedef ", "union "].map(|it| prototype.starts_with(it));
            let (start, _) = prototype.split_once('(').filter(|_| !is_other.contains(&true))?;
            let difference = comment.split_once("Difference:").map(|(_, text)| {
                text.split_whitespace().filter(|word| *word != "*").collect::<Vec<_>>().join(" ")
            });
            Some(Function { name: declared_name(start)?, prototype, difference })
        })
    }

    /// Yields each declaration with its comment. The generator separates them with empty lines.
    fn declarations(&self) -> impl Iterator<Item = (&str, &str)> {
        let paragraphs = self.generated.split("\n\n");
        paragraphs.map(|text| text.split_once("*/\n").unwrap_or(("", text)))
    }
}

/// The name in `int name`, `char name[8]` or `void (*name)(int)`.
fn declared_name(declaration: &str) -> Option<&str> {
    let end = declaration.find([')', '[']).unwrap_or(declaration.len());
    let mut words = declaration[..end].split(|c: char| !c.is_alphanumeric() && c != '_');
    words.rfind(|word| !word.is_empty())
}
