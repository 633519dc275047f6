//! Checks that code which was written for the released commit still works: its examples, the
//! samples in its docs, and its example plugin, both recompiled and as a binary of that time.
//!
//! The released sources are compiled with `rustc` against the workspace's own build, because a
//! separate cargo project would build every crate again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::sched_getcpu;

use crate::plugin::{self, LIBRARY};
use crate::process::{BUILD_TOOLS, artifacts, cargo, output, root, target_folder};

pub(crate) const COMMIT: &str = "2627ff231ddceb04daf87caba2690139a81390ea";

/// The crates that the released sources may name.
const CRATES: [&str; 8] =
    ["ucs", "uct", "ucp", "ucp_tensor", "fastrand", "ndarray", "rustix", "tokio"];

const EXAMPLES: [&str; 8] = [
    "ucp/examples/all_reduce.rs",
    "ucp/examples/copy_file.rs",
    "ucp/examples/counter.rs",
    "ucp/examples/echo.rs",
    "ucp/examples/hello_world.rs",
    "ucp/examples/remote_calls.rs",
    "ucp/tensor/examples/parameter_server/main.rs",
    "ucp/tensor/examples/tensor_speed.rs",
];

/// The pages that have whole programs, and the crates whose API docs have samples.
const DOCS: [&str; 5] =
    ["README.md", "docs/first-program.md", "docs/tensors.md", "ucp/src", "ucp/tensor/src"];

pub(crate) fn test() -> Result<()> {
    let release = Release::extract()?;
    release.run_examples().context("the released examples")?;
    release.run_samples().context("the samples in the released docs")?;
    let recompiled = release.recompile_plugin().context("the released plugin's source")?;
    let binary = release.build_plugin_as_released().context("the released plugin's binary")?;

    let [old, new] = [table_size(&binary)?, table_size(&recompiled)?];
    ensure!(old < new, "the released table has {old} bytes, which is not less than today's {new}");
    println!("the released plugin's table has {old} bytes, and today's has {new}");
    plugin::check(&recompiled).and_then(|()| plugin::check(&binary))
}

struct Release {
    /// The files of the released commit.
    sources: PathBuf,
    /// The folder for what is built from them.
    built: PathBuf,
    /// The flags that make `rustc` and `rustdoc` use today's crates.
    flags: Vec<String>,
}

impl Release {
    fn extract() -> Result<Self> {
        let folder = target_folder()?.join("released");
        let _ = fs::remove_dir_all(&folder);
        let [sources, built, archive] = ["sources", "built", "all.tar"].map(|it| folder.join(it));
        fs::create_dir_all(&sources).and_then(|()| fs::create_dir(&built))?;
        let mut git = Command::new("git");
        git.current_dir(root()).args(["archive", COMMIT, "--output"]).arg(&archive);
        output(git).with_context(|| {
            format!(
                "cannot read the released commit {COMMIT}. This test needs a clone with its \
                 history; in a shallow one, run `git fetch --unshallow`"
            )
        })?;
        let mut tar = Command::new("tar");
        tar.arg("-xf").arg(archive).current_dir(&sources);
        output(tar)?;

        let mut libraries = BTreeMap::new();
        for artifact in artifacts(&BUILD_TOOLS)? {
            let name = CRATES.into_iter().find(|&name| artifact["target"]["name"] == name);
            let mut files = artifact["filenames"].as_array().into_iter().flatten();
            let rlib = files.find_map(|it| it.as_str().filter(|it| it.ends_with(".rlib")));
            libraries.extend(name.zip(rlib.map(str::to_owned)));
        }
        let search = format!("-Ldependency={}", target_folder()?.join("debug/deps").display());
        let mut flags = vec!["--edition=2024".to_owned(), search];
        flags.extend(libraries.iter().map(|(name, rlib)| format!("--extern={name}={rlib}")));
        Ok(Self { sources, built, flags })
    }

    fn run_examples(&self) -> Result<()> {
        for source in EXAMPLES {
            let name = source.trim_end_matches("/main.rs").trim_end_matches(".rs");
            self.compile(source, &[], name.rsplit('/').next().unwrap_or(name))?;
        }
        crate::examples::run_all(&self.built)?;
        let (mut speed, cpu) = (command(self.built.join("tensor_speed")), sched_getcpu());
        speed.args(format!("1024 100 1 read {cpu} {cpu}").split(' '));
        output(speed).map(drop)
    }

    /// Joins the docs into one Markdown page, and has `rustdoc` run its samples.
    fn run_samples(&self) -> Result<()> {
        let mut page = String::new();
        DOCS.iter().try_for_each(|place| collect_docs(&self.sources.join(place), &mut page))?;
        fs::write(self.built.join("samples.md"), page)?;
        let mut rustdoc = command(toolchain_program("rustdoc"));
        rustdoc.args(&self.flags).arg("--test").arg(self.built.join("samples.md"));
        let printed = output(rustdoc)?;
        print!("{printed}");
        ensure!(!printed.contains("ok. 0 passed"), "no sample ran");
        Ok(())
    }

    /// Builds the plugin against today's crates, runs its conformance suite, and returns its folder.
    fn recompile_plugin(&self) -> Result<PathBuf> {
        let source = "examples/plugin/src/lib.rs";
        let rlib = self.compile(source, &["--crate-type=rlib"], "libuct_unix.rlib")?;
        let flags = ["--test", &format!("--extern=uct_unix={}", rlib.display())];
        let suite = self.compile("examples/plugin/tests/conformance.rs", &flags, "conformance")?;
        output(command(suite))?;

        fs::create_dir(self.built.join("recompiled"))?;
        self.compile(source, &["--crate-type=cdylib"], &format!("recompiled/{LIBRARY}"))?;
        Ok(self.built.join("recompiled"))
    }

    /// Builds the plugin against the released `ucs` and `uct`, and returns its folder.
    fn build_plugin_as_released(&self) -> Result<PathBuf> {
        // The target folder is shared with today's example plugin, so the file needs another name.
        let manifest = self.sources.join("examples/plugin/Cargo.toml");
        let text = fs::read_to_string(&manifest)?;
        fs::write(&manifest, text.replace("[lib]", "[lib]\nname = 'released'"))?;
        let manifest = format!("--manifest-path={}", manifest.display());
        cargo(&["build", "--locked", &manifest, "--target-dir", plugin::TARGET])?;

        let folder = self.built.join("as-released");
        fs::create_dir(&folder)?;
        fs::copy(root().join(plugin::TARGET).join("debug/libreleased.so"), folder.join(LIBRARY))?;
        Ok(folder)
    }

    /// Compiles a released source file against today's crates, and returns the result's path.
    fn compile(&self, source: &str, flags: &[&str], result: &str) -> Result<PathBuf> {
        let (mut rustc, result) = (command(toolchain_program("rustc")), self.built.join(result));
        let name = result.file_stem().unwrap_or_default().to_string_lossy();
        rustc.arg(format!("--crate-name={}", name.trim_start_matches("lib")));
        rustc.args(&self.flags).args(flags).arg(self.sources.join(source)).arg("-o").arg(&result);
        output(rustc).map(|_| result)
    }
}

/// Appends a Markdown file, or the doc comments of a Rust file, or those of a whole folder.
fn collect_docs(path: &Path, page: &mut String) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| collect_docs(&entry?.path(), page));
    }
    let is_markdown = path.extension().is_some_and(|it| it == "md");
    for line in fs::read_to_string(path)?.lines() {
        let comment = ["///", "//!"].iter().find_map(|it| line.trim_start().strip_prefix(it));
        let comment = comment.map(|text| text.strip_prefix(' ').unwrap_or(text));
        page.extend([if is_markdown { line } else { comment.unwrap_or_default() }, "\n"]);
    }
    Ok(())
}

/// Reads the size that the plugin in `folder` declares for its table of functions.
fn table_size(folder: &Path) -> Result<u32> {
    // SAFETY: The file is the example plugin. Its entry point returns a static table, which starts
    // with a 64-bit magic number, a 32-bit version and a 32-bit size.
    unsafe {
        let library = libloading::Library::new(folder.join(LIBRARY))?;
        let entry = library.get::<extern "C" fn() -> *const [u32; 4]>("uct_plugin_unix")?;
        Ok((*entry())[3])
    }
}

/// The program `name` of the toolchain that built the workspace.
fn toolchain_program(name: &str) -> PathBuf {
    Path::new(env!("CARGO")).with_file_name(name)
}

fn command(program: PathBuf) -> Command {
    let mut command = Command::new(program);
    command.env("UCX_NET_DEVICES", "lo");
    command
}
