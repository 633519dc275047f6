//! Tests each way to install that `docs/install.md` gives, as a user with no checkout.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{Running, root, target_folder};

/// Builds without optimization, since nothing is timed. The build folder is removed before anything
/// runs.
const BUILD: &str = r#"
export CARGO_TARGET_DIR=$PWD/built CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false
git clone --quiet --bare "$CHECKOUT" origin.git
"$CARGO" install --quiet --locked --git "file://$PWD/origin.git" ucx-perftest --debug --root tools

"$CARGO" new --quiet --vcs none first
mv first.rs first/src/main.rs
"$CARGO" add --quiet --manifest-path first/Cargo.toml --git "file://$PWD/origin.git" ucp
"$CARGO" build --quiet --manifest-path first/Cargo.toml
mv built/debug/first tools/bin/
rm -r built origin.git

mkdir tree
tar -xzf "$TARBALL" -C tree --strip-components=1
export PKG_CONFIG_PATH=$PWD/tree/lib/pkgconfig
cc -o requests "$CHECKOUT/tests/c/requests.c" $(pkg-config --cflags --libs ucx) \
    -pthread -Wl,-rpath,"$PWD/tree/lib"
chmod -R a+rX tools requests
"#;

/// Runs its arguments as the user nobody, with only loopback and with the checkout hidden.
const AS_NOBODY: &str = r#"
ip link set lo up
mount -t tmpfs none "$BUILT"
mount -t tmpfs none "$CHECKOUT"
exec setpriv --reuid=65534 --regid=65534 --clear-groups env -i "$@"
"#;

pub(crate) fn test() -> Result<()> {
    let (tarball, home) = (crate::install::distribute()?, tempfile::tempdir()?);
    let home = home.path();
    fs::set_permissions(home, fs::Permissions::from_mode(0o755))?;
    let page = fs::read_to_string(root().join("docs/first-program.md"))?;
    let program = page.split("```").find_map(|block| block.strip_prefix("rust\n"));
    fs::write(home.join("first.rs"), program.context("the page has no program")?)?;

    let mut build = Command::new("timeout");
    build.args(["15m", "sh", "-ec", BUILD]).current_dir(home);
    build.env("CARGO", env!("CARGO")).env("CHECKOUT", root()).env("TARBALL", tarball);
    ensure!(build.status()?.success(), "a way in does not build");

    for (line, phrase) in [
        ("tools/bin/ucx-perftest -t put_lat -n 1000", "Final:"),
        ("tools/bin/ucx-info -d", "linked into this program"),
        ("tools/bin/first", "came over shm"),
        ("UCX_TLS=tcp tools/bin/first", "came over tcp"),
        ("tree/bin/ucx-info -d", "lib/ucx-rs/libuct_shm.so"),
        ("tree/bin/ucx-perftest --plan tree/share/ucx-rs/plans/incast.toml", "Fairness"),
        ("/bin/cat tree/share/man/man1/ucx-info.1", ".SH NAME"),
        ("UCX_TLS=tcp ./requests", "all rules hold"),
        ("PATH=/usr/bin UCX_TLS=shm tree/bin/ucx-run --check ./requests", "ucx-rs was in use"),
    ] {
        start(home, line)?.expect(true, &[phrase]).context(line)?;
        println!("ok: {line}");
    }
    Ok(())
}

fn start(home: &Path, line: &str) -> Result<Running> {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "sh", "-ec", AS_NOBODY, "-"]).args(line.split(' '));
    command.env("CHECKOUT", root()).env("BUILT", target_folder()?).current_dir(home);
    Running::start(command)
}
