//! Emulated guests with Soft-RoCE: Debian's kernel under QEMU.
//!
//! A guest sees the host's `/usr` and `/etc`, the workspace and the target folder, all read-only.
//! The guest's device `rxe0` is on `eth0`, which is linked to the other guest if there is one. So is
//! `eth1`, which is down.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::machine::{Machine, quoted};
use super::packages::{Packages, output};
use crate::process::{root, target_folder};

const KERNEL: &str = "linux-image-amd64";
const PROGRAMS: &[&str] = &[
    "busybox-static",
    "ibverbs-providers",
    "ibverbs-utils",
    "iproute2",
    "kmod",
    "libibverbs1",
    "qemu-system-common",
    "qemu-system-data",
    "qemu-system-x86",
    "seabios",
];

/// Soft-RoCE asks for its checksum by name, so that module is not among its dependencies.
const MODULES: &str = "virtio_pci virtio_net virtio_console 9pnet_virtio 9p sch_netem sch_prio \
                       cls_u32 xfrm_user crc32_generic ib_uverbs rdma_ucm rdma_rxe";

/// QEMU emulates `rep movsb` byte by byte, so the guest's processor must not advertise that as fast.
/// With every feature, large transfers take twice as long.
const PROCESSOR: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16";

/// The address of the first guest. The second's ends in 2.
pub(super) const FIRST_ADDRESS: &str = "10.77.0.1";

pub(super) const DEVICE: &str = "rxe0:1";

/// Where things run: on this host, or in one or two guests.
pub(super) struct Site {
    pub machines: Vec<Machine>,
    files: Option<TempDir>,
}

impl Site {
    pub(super) fn here() -> Result<Self> {
        Ok(Self { machines: vec![Machine::here()?], files: None })
    }

    pub(super) fn guests(count: usize) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the guest runs this host's programs, on x86-64");
        let image = Image::new()?;
        // Two guests have a processor each, so that together they need no more than one does.
        let start = |number| Machine::start(image.emulator(number, 2 / count)?);
        let machines = (1..=count).map(start).collect::<Result<Vec<_>>>()?;
        let site = Self { machines, files: Some(image.files) };
        site.check().map(|()| site)
    }

    /// Waits for each machine to answer. If a guest does not, the error has its console.
    pub(super) fn check(&self) -> Result<()> {
        for (number, machine) in (1..).zip(&self.machines) {
            machine.shell("true").with_context(|| {
                let console =
                    self.files.as_ref().map(|it| it.path().join(format!("console{number}")));
                let console = console.and_then(|file| fs::read(file).ok()).unwrap_or_default();
                format!("machine {number} does not answer:\n{}", String::from_utf8_lossy(&console))
            })?;
        }
        Ok(())
    }
}

/// What a guest boots from.
struct Image {
    packages: Packages,
    release: String,
    shares: Vec<PathBuf>,
    files: TempDir,
}

impl Image {
    fn new() -> Result<Self> {
        let packages = packages()?;
        let mut shares = vec![PathBuf::from("/usr"), root().canonicalize()?];
        let target = target_folder()?;
        if !shares.iter().any(|share| target.starts_with(share)) {
            shares.push(target);
        }
        shares.push("/etc".into());
        let image = Self {
            release: release(&packages)?,
            packages,
            shares,
            files: tempfile::tempdir_in(target_folder()?)?,
        };
        image.write_initramfs().map(|()| image)
    }

    fn write_initramfs(&self) -> Result<()> {
        let tree = self.files.path().join("initramfs");
        fs::create_dir_all(tree.join("boot/modules"))?;
        let busybox = self.packages.program("busybox")?;
        fs::copy(&busybox, tree.join("boot/busybox"))?;

        let mut modprobe = kmod(&self.packages, "modprobe")?;
        modprobe.arg("-d").arg(self.packages.root()).args(["-S", &self.release]);
        modprobe.args(["--config", "/dev/null", "--show-depends", "--all"]);
        let steps = output(modprobe.args(MODULES.split_whitespace()))?;
        let mut modules = Vec::new();
        for module in steps.lines().filter_map(|step| step.trim().strip_prefix("insmod ")) {
            if !modules.contains(&module) {
                let name = Path::new(module).file_name().context("a module has a name")?;
                let numbered = format!("boot/modules/{:03}-{}", modules.len(), name.display());
                fs::copy(module, tree.join(numbered))?;
                modules.push(module);
            }
        }

        let shares: Vec<_> = self.shares.iter().map(quoted).collect();
        let settings = [
            format!("set -- {}", shares.join(" ")),
            format!("packages={}", quoted(self.packages.root())),
            format!("programs={}", quoted(self.packages.programs())),
            format!("libraries={}", quoted(self.packages.libraries())),
            format!("workspace={}", quoted(&self.shares[1])),
        ];
        fs::write(tree.join("boot/settings"), settings.join("\n"))?;
        fs::write(tree.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;

        let mut archive = Command::new("sh");
        archive.args(["-c", r#"find . | "$0" cpio -o -H newc >../initramfs.cpio"#]).arg(busybox);
        output(archive.current_dir(tree)).map(drop)
    }

    /// QEMU, with the guest's shell on its standard input and output.
    fn emulator(&self, number: usize, processors: usize) -> Result<Command> {
        let (packages, files) = (self.packages.root(), self.files.path());
        let mut qemu = Command::new(self.packages.program("qemu-system-x86_64")?);
        qemu.env("LD_LIBRARY_PATH", self.packages.libraries());
        qemu.env("QEMU_MODULE_DIR", packages.join("usr/lib/x86_64-linux-gnu/qemu"));
        qemu.current_dir(files);
        for firmware in ["usr/share/seabios", "usr/share/qemu"] {
            qemu.arg("-L").arg(packages.join(firmware));
        }
        qemu.arg("-kernel").arg(packages.join(format!("boot/vmlinuz-{}", self.release)));
        let kernel = "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off";
        qemu.args(["-append", &format!("{kernel} GUEST={number}")]);
        let options = format!(
            "-nodefaults -no-user-config -display none -no-reboot -initrd initramfs.cpio \
             -accel tcg,thread=multi -cpu {PROCESSOR} -smp {processors} -m 3G -serial file:console{number} \
             -chardev stdio,id=shell,signal=off \
             -device virtio-serial-pci -device virtserialport,chardev=shell"
        );
        let cable = |link| {
            format!(
                " -netdev dgram,id=cable{link},local.type=unix,local.path=plug{link}{number},\
                 remote.type=unix,remote.path=plug{link}{other} \
                 -device virtio-net-pci,netdev=cable{link},romfile=,mac=52:54:00:77:0{link}:0{number}",
                other = 3 - number
            )
        };
        qemu.args((options + &cable(0) + &cable(1)).split_whitespace());
        for (index, share) in self.shares.iter().enumerate() {
            qemu.arg("-virtfs").arg(share_option(index, share.as_os_str()));
        }
        Ok(qemu)
    }
}

fn share_option(index: usize, folder: &OsStr) -> OsString {
    let folder = folder.to_string_lossy().replace(',', ",,");
    let access = "security_model=none,readonly=on,multidevs=remap";
    format!("local,mount_tag=share{index},{access},path={folder}").into()
}

/// Downloads the guest's kernel and programs, unless an earlier run has.
pub(super) fn packages() -> Result<Packages> {
    Packages::cached("rdma-guest", &[&[KERNEL], PROGRAMS].concat(), |tree| {
        let mut names = tree.with_dependencies(PROGRAMS)?;
        names.push(tree.resolve(KERNEL)?);
        tree.unpack(&names)?;
        // Newer packages keep their modules under /usr, and older tools do not look there.
        if !tree.root().join("lib/modules").exists() {
            fs::create_dir_all(tree.root().join("lib"))?;
            symlink("../usr/lib/modules", tree.root().join("lib/modules"))?;
        }
        output(kmod(tree, "depmod")?.arg("-b").arg(tree.root()).arg(release(tree)?)).map(drop)
    })
}

/// Returns the command for a module tool. `kmod` acts as the tool that its `argv[0]` names.
fn kmod(packages: &Packages, tool: &str) -> Result<Command> {
    let mut command = Command::new(packages.program("kmod")?);
    command.arg0(tool).env("LD_LIBRARY_PATH", packages.libraries());
    Ok(command)
}

fn release(packages: &Packages) -> Result<String> {
    let mut releases = fs::read_dir(packages.root().join("lib/modules"))?;
    let release = releases.next().context("the kernel's package has no modules")??;
    Ok(release.file_name().to_string_lossy().into_owned())
}
