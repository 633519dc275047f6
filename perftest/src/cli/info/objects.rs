//! Making a context, a worker, an endpoint or an allocation, and describing it.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ucp::report::EndpointReport;
use ucp::{Access, Config, Context, Result, Worker};
use ucs::config::Size;
use ucs::error;
use uct::{Features, Reach};

use super::arguments::{Kind, Objects, PeerLocation};
use super::section;
use crate::base::console;
use crate::options::MemoryType;
use crate::options::selection;

/// How long a listener may take to see a connection request from its own process.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn print(objects: &Objects) -> Result<()> {
    if !(objects.context || objects.worker || objects.endpoint || objects.memory.is_some()) {
        return Ok(());
    }
    let mut config = Config::from_env()?;
    let mut context = open(objects, &config)?;
    if let Some((reach, flag)) = match objects.kind {
        Kind::All => None,
        Kind::Shm => Some((Reach::Host, "-D shm needs a shared-memory device")),
        Kind::Net => Some((Reach::Network, "-D net needs a network device")),
        Kind::Itself => Some((Reach::Worker, "-D self needs the self transport")),
    } {
        narrow(&mut config, &context, reach, flag)?;
        context = open(objects, &config)?;
    }

    if objects.context {
        console::print(describe_context(&context, objects))?;
    }
    if objects.worker {
        console::print(describe_worker(&context)?)?;
    }
    if objects.endpoint {
        console::print(report_endpoint(&context, config, objects)?.to_string())?;
    }
    if let Some(size) = objects.memory {
        console::print(describe_allocation(&context, size)?)?;
    }
    Ok(())
}

fn open(objects: &Objects, config: &Config) -> Result<Context> {
    let endpoints = objects.endpoints.try_into().unwrap_or(usize::MAX);
    let builder = Context::builder().features(objects.features).expected_endpoints(endpoints);
    builder.config(config.clone()).build()
}

/// Makes `config` allow only the devices of `context` that have `reach`.
fn narrow(config: &mut Config, context: &Context, reach: Reach, need: &str) -> Result<()> {
    let kept = context.resources().iter().filter(|it| it.capabilities.reach == reach);
    if kept.clone().next().is_none() {
        return Err(error!(NoDevice, "{need}; -d says why each is left out").into());
    }
    selection::restrict(config, kept);
    Ok(())
}

fn describe_context(context: &Context, objects: &Objects) -> String {
    let features = objects.features.iter_names().map(|(name, _)| name.to_lowercase());
    let mut lines = vec![("features".to_owned(), features.collect::<Vec<_>>().join(", "))];
    let resources = context.resources().iter().enumerate();
    lines.extend(resources.map(|(index, it)| (format!("resource {index}"), it.to_string())));
    lines.extend(context.rejections().iter().map(|it| ("not used".to_owned(), it.to_string())));
    section("Context", lines)
}

fn describe_worker(context: &Context) -> Result<String> {
    let descriptors = || fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    // The first worker also starts the service thread, which all later ones share.
    let _first = context.worker()?;
    let (before, start) = (descriptors(), Instant::now());
    let worker = context.worker()?;
    let (time, descriptors) = (start.elapsed(), descriptors().saturating_sub(before));
    let counters = worker.counters()?;
    let lines = [
        ("name", counters.name),
        ("thread mode", counters.mode),
        ("address", format!("{} bytes", worker.address().as_bytes().len())),
        ("descriptors", descriptors.to_string()),
        ("time to make", format!("{:.3} ms", time.as_secs_f64() * 1e3)),
    ];
    Ok(section("Worker", lines))
}

fn report_endpoint(
    context: &Context,
    mut config: Config,
    objects: &Objects,
) -> Result<EndpointReport> {
    let worker = context.worker()?;
    let peer = match objects.peer {
        PeerLocation::Itself if objects.address.is_none() => None,
        // A connection through a listener needs two workers.
        PeerLocation::Itself | PeerLocation::Intra => Some(context.worker()?),
        PeerLocation::Inter => {
            narrow(&mut config, context, Reach::Network, "-P inter needs a network device")?;
            Some(open(objects, &config)?.worker()?)
        }
    };
    let peer = peer.as_ref().unwrap_or(&worker);
    match objects.address {
        Some(IpAddr::V4(ip)) if objects.ipv6 => {
            Err(error!(InvalidParam, "-A {ip} is not an IPv6 address (-6)").into())
        }
        Some(ip) => report_call(&worker, peer, ip),
        None => worker.connect(peer.address())?.report(),
    }
}

fn report_call(client: &Worker, server: &Worker, ip: IpAddr) -> Result<EndpointReport> {
    let listener = server.listen(SocketAddr::new(ip, 0))?;
    let endpoint = client.dial(listener.local_address())?;
    let _accepted = server.accept(listener.next_blocking(Some(Instant::now() + TIMEOUT))?)?;
    endpoint.report()
}

fn describe_allocation(context: &Context, (size, kind): (usize, MemoryType)) -> Result<String> {
    if let Some(buffer) = kind.allocate(size)? {
        let region = context.register_gpu(&buffer, Access::all())?;
        let lines = [
            ("size", Size(buffer.len()).to_string()),
            ("address", format!("{:p}", buffer.as_ptr())),
            ("allocated by", format!("CUDA, on GPU {}", buffer.device())),
            ("key", format!("{} bytes", region.packed_key().len())),
        ];
        return Ok(section("Allocation", lines));
    }
    let region = context.allocate(size, Access::all())?;
    let offering = |feature| {
        let resources = context.resources().iter();
        resources.filter(move |it| it.capabilities.features.contains(feature))
    };
    let allocator = offering(Features::ALLOCATE).next().map(ToString::to_string);
    let registrars: Vec<_> = offering(Features::REGISTER).map(ToString::to_string).collect();
    let lines = [
        ("size", Size(region.len()).to_string()),
        ("address", format!("{:p}", region.as_ptr())),
        ("allocated by", allocator.unwrap_or_else(|| "the kernel, as private pages".into())),
        ("offered to", if registrars.is_empty() { "none".into() } else { registrars.join(", ") }),
        ("key", format!("{} bytes", region.packed_key().len())),
    ];
    Ok(section("Allocation", lines))
}
