//! The machine's description, its topology, and its bandwidth of copying memory.

use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ucs::Result;
use ucs::clock::Clock;
use ucs::config::Size;

use super::{line, section};
use crate::base::{Host, affinity, console, host};

const LARGEST_COPY: usize = 256 << 20;
const COPYING_TIME: Duration = Duration::from_millis(50);

pub(super) fn describe() -> Result<String> {
    let Host { name, kernel, architecture, processor, memory_bytes } = Host::this();
    let mut lines = vec![("Host", name), ("Kernel", kernel), ("Architecture", architecture)];
    lines.extend(processor.map(|processor| ("Processor", processor)));
    lines.extend(ucs::config::machine());
    lines.extend([
        ("CPUs allowed", affinity::describe(&affinity::allowed()?)),
        ("Memory", format!("{} MiB", memory_bytes >> 20)),
        ("Page size", Size(rustix::param::page_size()).to_string()),
        ("Timer frequency", format!("{:.3} MHz", 1e3 / Clock::new().nanos_per_tick())),
    ]);
    Ok(section("System", lines))
}

/// Describes the NUMA nodes and the network devices, from sysfs mounted at `sys`.
pub(super) fn topology(sys: &Path) -> String {
    let mut nodes: Vec<(u32, _)> = entries(&sys.join("devices/system/node"))
        .filter_map(|(name, path)| Some((name.strip_prefix("node")?.parse().ok()?, path)))
        .collect();
    nodes.sort();
    let nodes = nodes.into_iter().map(|(number, path)| {
        let [cpus, distances] = ["cpulist", "distance"].map(|file| read(&path.join(file)));
        (format!("node {number}"), format!("CPUs {cpus}; distances {distances}"))
    });

    let mut devices: Vec<_> =
        ["class/net", "class/infiniband"].iter().flat_map(|it| entries(&sys.join(it))).collect();
    devices.sort();
    let devices = devices.into_iter().map(|(name, path)| (name, locate(&path.join("device"))));
    section("NUMA nodes", nodes) + &section("Network devices", devices)
}

fn locate(link: &Path) -> String {
    let Ok(hardware) = link.canonicalize() else { return "virtual".to_owned() };
    // A device such as virtio's has no NUMA node itself, but a PCI device above it has.
    let Some(device) = hardware.ancestors().find(|it| it.join("numa_node").exists()) else {
        return "not on a PCI bus".to_owned();
    };
    let steps = device.iter().map(|step| step.to_string_lossy());
    let route: Vec<_> = steps.skip_while(|step| !step.starts_with("pci")).collect();
    let node = read(&device.join("numa_node")).parse::<u32>();
    let node = node.map_or("no particular node".to_owned(), |node| format!("node {node}"));
    format!("{node}; CPUs {}; {}", read(&device.join("local_cpulist")), route.join("/"))
}

pub(super) fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.path().is_dir());
    folders.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

pub(super) fn read(path: &Path) -> String {
    fs::read_to_string(path).map_or("unknown".to_owned(), |text| text.trim().to_owned())
}

pub(super) fn print_copy_bandwidth() -> Result<()> {
    console::print("#\n# Bandwidth of copying memory\n#\n")?;
    let largest = LARGEST_COPY.min((host::memory() / 16) as usize);
    for size in (12..).map(|exponent| 1 << exponent).take_while(|&size| size <= largest) {
        // Fill the buffers with a nonzero byte, so that their pages are faulted in before timing.
        let (source, mut target) = (vec![1u8; size], vec![2u8; size]);
        // Copy in batches, because reading the clock takes as long as a small copy.
        let batch = (1usize << 20).div_ceil(size);
        let (start, mut bytes) = (Instant::now(), 0);
        while start.elapsed() < COPYING_TIME {
            (0..batch).for_each(|_| black_box(&mut target).copy_from_slice(black_box(&source)));
            bytes += batch * size;
        }
        let bandwidth = bytes as f64 / start.elapsed().as_secs_f64() / f64::from(1 << 20);
        console::print(line(Size(size), format_args!("{bandwidth:.0} MB/s"), 8))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn devices_are_placed_on_their_nodes() {
        let sys = tempfile::tempdir().unwrap();
        let adapter = "devices/pci0000:80/0000:80:01.0/0000:81:00.0";
        for (file, text) in [
            ("devices/system/node/node10/cpulist", "4-7\n"),
            ("devices/system/node/node10/distance", "21 10\n"),
            ("devices/system/node/node2/cpulist", "0-3\n"),
            (&format!("{adapter}/numa_node"), "10\n"),
            (&format!("{adapter}/local_cpulist"), "4-7\n"),
            ("class/infiniband/mlx5_0/node_type", ""),
            ("class/net/lo/mtu", ""),
        ] {
            let path = sys.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        symlink(sys.path().join(adapter), sys.path().join("class/infiniband/mlx5_0/device"))
            .unwrap();
        assert_eq!(
            topology(sys.path()).split_whitespace().collect::<Vec<_>>().join(" "),
            "# # NUMA nodes # # node 2: CPUs 0-3; distances unknown \
             # node 10: CPUs 4-7; distances 21 10 # # Network devices # # lo: virtual \
             # mlx5_0: node 10; CPUs 4-7; pci0000:80/0000:80:01.0/0000:81:00.0"
        );
    }
}
