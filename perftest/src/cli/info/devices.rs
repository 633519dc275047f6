//! The text of `ucx-info -d`.

use ucp::report::{PciPlace, Resource};
use ucp::{Config, Context, Result};
use ucs::error;
use uct::{Capabilities, Features, Origin, Reach};

use super::gpus;
use crate::base::console;
use crate::options::selection;

/// Describes the devices of the transport called `only`, or of all.
pub(super) fn describe(config: Config, only: Option<&str>) -> Result<String> {
    let context = Context::builder().config(config).build()?;
    let (resources, rejections) = (context.resources(), context.rejections());
    let used = resources.iter().map(|resource| resource.transport.as_str());
    let mut names: Vec<_> = used.chain(rejections.iter().map(|it| it.transport.as_str())).collect();
    names.extend(gpus::NAMES);
    names.sort_unstable();
    names.dedup();

    let only = only.unwrap_or("all");
    let is_shown = selection::named(only, &names);
    if !names.iter().copied().any(&is_shown) {
        let choices = console::suggest_choices(only, &names);
        return Err(error!(NoDevice, "there is no transport {only:?}; {choices}").into());
    }

    let mut text: String =
        resources.iter().filter(|it| is_shown(&it.transport)).map(device).collect();
    let rejections = rejections.iter().filter(|rejection| is_shown(&rejection.transport));
    let mut rejections: String = rejections.map(|rejection| format!("#   {rejection}\n")).collect();
    if gpus::NAMES.into_iter().any(&is_shown) {
        match gpus::describe(&context) {
            Ok(gpus) => text += &gpus,
            Err(reason) => rejections += &format!("#   cuda: {reason}\n"),
        }
    }
    if !rejections.is_empty() {
        text += &format!("#\n# Not used\n{rejections}");
    }
    Ok(text)
}

fn device(resource: &Resource) -> String {
    let Capabilities { reach, priority, latency, overhead, bandwidth, registration, .. } =
        resource.capabilities;
    let Capabilities { max_short, max_packed, max_gathered, max_transfer, max_endpoints, .. } =
        resource.capabilities;
    let offered = resource.capabilities.features;
    let plugin = match &resource.origin {
        Origin::File(path) => path.display().to_string(),
        Origin::Linked => "linked into this program".to_owned(),
    };
    let reach = match reach {
        Reach::Network => "network",
        Reach::Host => "this host",
        Reach::Worker => "the worker itself",
    };
    let time = |seconds: f64| format!("{:.0} ns", seconds * 1e9);
    let limit = |feature, bytes| match bytes {
        _ if !offered.intersects(feature) => None,
        usize::MAX => Some("any size".to_owned()),
        bytes => Some(format!("up to {bytes} bytes")),
    };
    let lines = [
        ("Transport", Some(resource.transport.clone())),
        ("Device", Some(resource.device.clone())),
        ("Plugin", Some(plugin)),
        (
            "PCI",
            PciPlace::of_port(&resource.device)
                .map(|it| format!("{it}; from this process: {}", it.distance_to_this_thread())),
        ),
        ("reach", Some(reach.to_owned())),
        ("features", Some(selection::feature_names(offered))),
        ("bandwidth", Some(format!("{:.0} MB/s", bandwidth / f64::from(1 << 20)))),
        ("latency", Some(time(latency))),
        ("overhead", Some(time(overhead))),
        ("registration", offered.contains(Features::REGISTER).then(|| time(registration))),
        ("short send", limit(Features::MESSAGES, max_short)),
        ("bcopy send", limit(Features::MESSAGES, max_packed)),
        ("zcopy send", limit(Features::GATHER, max_gathered)),
        ("put", limit(Features::PUT, max_transfer)),
        ("get", limit(Features::GET, max_transfer)),
        ("endpoints", (max_endpoints > 0).then(|| format!("slows beyond {max_endpoints}"))),
        ("priority", Some(priority.to_string())),
    ];
    let lines = lines.into_iter().filter_map(|(label, value)| Some(super::line(label, value?, 14)));
    format!("#\n{}", lines.collect::<String>())
}
