//! Where the adapters sit on the PCI bus, and which of them are near this process or a GPU.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use parking_lot::Mutex;
use uct_cuda::Gpu;

use crate::report::Resource;

/// What each step of [`Distance`] adds to an adapter's latency, so that the nearest ranks highest.
const LATENCY_STEP: f64 = 100e-9;

/// How far apart two things in a host are, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Distance {
    /// They are behind one PCI switch.
    Switch,
    /// They are behind one PCI root complex.
    RootComplex,
    /// They are on one NUMA node, or nothing says otherwise.
    Node,
    /// They are on different NUMA nodes.
    OtherNode,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switch => "same PCI switch",
            Self::RootComplex => "same root complex",
            Self::Node => "same NUMA node",
            Self::OtherNode => "another NUMA node",
        })
    }
}

/// A device's place on the PCI bus.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciPlace {
    /// The device's folder under `/sys/devices`, which has one level for each bridge.
    path: PathBuf,
    node: Option<u32>,
    processors: Vec<usize>,
}

impl PciPlace {
    /// The place of the device with this PCI address, such as `0000:3b:00.0`.
    pub fn of_bus_id(bus_id: &str) -> Option<Self> {
        Self::read(&Path::new("/sys/bus/pci/devices").join(bus_id.to_lowercase()))
    }

    /// The place of an RDMA port, such as `mlx5_0:1`.
    pub fn of_port(name: &str) -> Option<Self> {
        Self::read(
            &Path::new("/sys/class/infiniband").join(name.rsplit_once(':')?.0).join("device"),
        )
    }

    fn read(link: &Path) -> Option<Self> {
        let path = link.canonicalize().ok()?;
        let text = |name| fs::read_to_string(path.join(name)).ok();
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
        };
        let processors =
            text("local_cpulist")?.trim().split(',').filter_map(range).flatten().collect();
        Some(Self {
            node: text("numa_node").and_then(|it| it.trim().parse().ok()),
            processors,
            path,
        })
    }

    /// The distance to another device.
    pub fn distance_to(&self, other: &Self) -> Distance {
        let common = self.path.iter().zip(&other.path).take_while(|(ours, theirs)| ours == theirs);
        // Below the root complex come a root port, and then a switch's upstream port.
        match common.skip_while(|(name, _)| !name.as_encoded_bytes().starts_with(b"pci")).count() {
            3.. => Distance::Switch,
            1.. => Distance::RootComplex,
            0 if self.node.zip(other.node).is_some_and(|(ours, theirs)| ours != theirs) => {
                Distance::OtherNode
            }
            0 => Distance::Node,
        }
    }

    /// The distance to the processors that the calling thread may run on.
    pub fn distance_to_this_thread(&self) -> Distance {
        self.distance_to_processors(&allowed_processors())
    }

    fn distance_to_processors(&self, allowed: &[usize]) -> Distance {
        let is_near = allowed.iter().any(|processor| self.processors.contains(processor));
        if is_near { Distance::Node } else { Distance::OtherNode }
    }
}

/// Shows the device's PCI address and NUMA node.
impl fmt::Display for PciPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.file_name().unwrap_or_default().display())?;
        self.node.map_or(Ok(()), |node| write!(f, " on NUMA node {node}"))
    }
}

fn allowed_processors() -> Vec<usize> {
    let set = rustix::thread::sched_getaffinity(None);
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&it| set.is_ok_and(|set| set.is_set(it))).collect()
}

/// Makes the adapters rank by their distance from the GPU that the program has started, or else from
/// the calling thread.
pub(crate) fn rank_adapters<'a>(resources: impl Iterator<Item = &'a mut Resource>) {
    let placed = |it: &'a mut Resource| Some((PciPlace::of_port(&it.device)?, it));
    let mut adapters: Vec<_> = resources.filter(|it| it.is_adapter()).filter_map(placed).collect();
    if adapters.is_empty() {
        return;
    }
    let (gpu, allowed) = (Gpu::running().and_then(place_of), allowed_processors());
    let places: Vec<_> = adapters.iter().map(|(place, _)| place.clone()).collect();
    for (place, Resource { capabilities, .. }) in &mut adapters {
        let (steps, priority) = rank(place, &places, gpu.as_ref(), &allowed);
        capabilities.latency += f64::from(steps) * LATENCY_STEP;
        capabilities.priority += priority;
    }
}

/// By how many steps the adapter at `place` is farther than the nearest of `all`, and its priority among
/// those as near. Processes that are bound to different processors of a node prefer different adapters.
fn rank(
    place: &PciPlace,
    all: &[PciPlace],
    gpu: Option<&PciPlace>,
    allowed: &[usize],
) -> (u8, u32) {
    let distance = |it: &PciPlace| {
        gpu.map_or_else(|| it.distance_to_processors(allowed), |gpu| it.distance_to(gpu))
    };
    let nearest = all.iter().map(distance).min().unwrap_or(Distance::Node);
    let mut equals: Vec<_> =
        all.iter().filter(|it| distance(it) == distance(place)).map(|it| &it.path).collect();
    equals.sort();
    equals.dedup();
    let first = place.processors.iter().position(|it| allowed.contains(it)).unwrap_or(0);
    let position = equals.iter().position(|&path| *path == place.path).unwrap_or(0);
    // A process that is bound to n processors is taken to be one of those that divide the node so.
    let preferred = first / allowed.len().max(1) % equals.len();
    let turn = (position + equals.len() - preferred) % equals.len();
    (distance(place) as u8 - nearest as u8, (equals.len() - turn) as u32)
}

fn place_of(gpu: &Gpu) -> Option<PciPlace> {
    PciPlace::of_bus_id(&uct_cuda::devices().ok()?.get(gpu.ordinal() as usize)?.bus_id)
}

/// For each GPU that has been asked about, its distance from each of a context's resources.
#[derive(Default)]
pub(crate) struct GpuDistances(Mutex<HashMap<u32, Arc<[Distance]>>>);

impl GpuDistances {
    pub(crate) fn of(&self, gpu: &Gpu, resources: &[Resource]) -> Arc<[Distance]> {
        let measure = || {
            let gpu = place_of(gpu);
            let distance =
                |it: &Resource| Some(PciPlace::of_port(&it.device)?.distance_to(gpu.as_ref()?));
            resources.iter().map(|it| distance(it).unwrap_or(Distance::Node)).collect()
        };
        Arc::clone(self.0.lock().entry(gpu.ordinal()).or_insert_with(measure))
    }
}

#[test]
fn adapters_rank_by_distance_and_bound_processes_take_turns() {
    let root = tempfile::tempdir().unwrap();
    let device = |path: &str, node: usize| {
        let folder = root.path().join(path);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("numa_node"), format!("{node}\n")).unwrap();
        fs::write(folder.join("local_cpulist"), ["0-3,8-11\n", "4-7,12-15\n"][node]).unwrap();
        PciPlace::read(&folder).unwrap()
    };
    let adapters = [
        device("pci0000:00/00:01.0/01:00.0/02:00.0/03:00.0", 0),
        device("pci0000:00/00:02.0/11:00.0/12:00.0/13:00.0", 0),
        device("pci0000:40/40:01.0/41:00.0", 0),
        device("pci0000:80/80:01.0/81:00.0", 1),
    ];
    let ranks =
        |gpu, allowed: &[usize]| adapters.each_ref().map(|it| rank(it, &adapters, gpu, allowed));
    let gpu = device("pci0000:00/00:02.0/11:00.0/12:01.0/14:00.0", 0);
    assert_eq!(gpu.to_string(), "14:00.0 on NUMA node 0");
    assert_eq!(ranks(Some(&gpu), &[5]).map(|(steps, _)| steps), [1, 0, 2, 3]);
    assert_eq!(ranks(None, &[5]).map(|(steps, _)| steps), [1, 1, 1, 0]);
    assert_eq!(ranks(None, &Vec::from_iter(0..16)), [(0, 4), (0, 3), (0, 2), (0, 1)]);
    assert_eq!(ranks(None, &[0]), [(0, 3), (0, 2), (0, 1), (1, 1)]);
    assert_eq!(ranks(None, &[1]), [(0, 1), (0, 3), (0, 2), (1, 1)]);
    assert_eq!(ranks(None, &[8, 9]), [(0, 2), (0, 1), (0, 3), (1, 1)]);
}
