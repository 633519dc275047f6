//! The part of `ucx-info -d` about GPUs.

use ucp::Context;
use ucp::raw::gpu;
use ucp::report::PciPlace;
use uct::Features;

/// The names that `-t` takes for this part.
pub(super) const NAMES: [&str; 2] = ["cuda_copy", "cuda_ipc"];

/// The labelled values that describe one GPU.
pub(super) type Gpu = [(&'static str, String); 6];

/// Describes each GPU and the paths of its memory, or says why there is none.
pub(super) fn describe(context: &Context) -> Result<Vec<Gpu>, String> {
    let devices = gpu::devices().map_err(|error| error.to_string())?;
    let is_adapter =
        |features: Features| features.contains(Features::NEEDS_LOCAL_KEY | Features::GET);
    let has_adapter = context.resources().iter().any(|it| is_adapter(it.capabilities.features));
    let nearby = match gpu::check_cuda_ipc(context) {
        Ok(()) => "cuda_ipc, for cudaMalloc and for cuMemCreate with a shareable handle".to_owned(),
        Err(reason) => format!("staged, since {reason}"),
    };
    let describe = |(ordinal, device): (usize, &gpu::Device)| {
        let far = match (has_adapter, device.has_dmabuf) {
            (false, _) => "staged, since no RDMA adapter is in use",
            (true, true) => "GPUDirect RDMA by dmabuf; staged if the adapter refuses",
            (true, false) => "GPUDirect RDMA if nvidia-peermem is loaded; staged otherwise",
        };
        [
            ("GPU", format!("{ordinal}, {}", device.name)),
            ("PCI", device.bus_id.clone()),
            ("adapters", adapters_by_distance(context, &device.bus_id)),
            ("to this host", nearby.clone()),
            ("to other hosts", far.to_owned()),
            ("managed", "staged by cuda_copy, as is memory from cudaMallocAsync".to_owned()),
        ]
    };
    Ok(devices.iter().enumerate().map(describe).collect())
}

fn adapters_by_distance(context: &Context, bus_id: &str) -> String {
    let gpu = PciPlace::of_bus_id(bus_id);
    let ports = context.resources().iter().map(|it| &it.device);
    let measure = |port| Some((PciPlace::of_port(port)?.distance_to(gpu.as_ref()?), port));
    let ports: std::collections::BTreeSet<_> =
        ports.map(String::as_str).filter_map(measure).collect();
    let names: Vec<_> =
        ports.iter().map(|(distance, port)| format!("{port} ({distance})")).collect();
    if names.is_empty() { "none on the PCI bus".to_owned() } else { names.join(", ") }
}
