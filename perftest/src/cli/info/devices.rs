//! What `ucx-info -d` shows, as text and as JSON.

use serde_json::{Value, json};
use ucp::report::{PciPlace, Rejection, Resource};
use ucp::{Context, Result};
use ucs::error;
use uct::{Capabilities, Features, Origin, Reach};

use super::gpus::{self, Gpu};
use crate::base::console;
use crate::options::selection;

pub(super) struct Listing<'a> {
    resources: Vec<&'a Resource>,
    rejections: Vec<&'a Rejection>,
    /// The GPUs, or why there is none.
    gpus: Result<Vec<Gpu>, String>,
}

/// Lists the devices of the transport called `only`, or of all.
pub(super) fn list<'a>(context: &'a Context, only: Option<&str>) -> Result<Listing<'a>> {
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

    let has_gpus = gpus::NAMES.into_iter().any(&is_shown);
    Ok(Listing {
        resources: resources.iter().filter(|it| is_shown(&it.transport)).collect(),
        rejections: rejections.iter().filter(|it| is_shown(&it.transport)).collect(),
        gpus: if has_gpus { gpus::describe(context) } else { Ok(Vec::new()) },
    })
}

impl Listing<'_> {
    pub(super) fn text(&self) -> String {
        let mut text: String = self.resources.iter().copied().map(device).collect();
        for gpu in self.gpus.iter().flatten() {
            text += "#\n";
            text.extend(gpu.iter().map(|(label, value)| super::line(label, value, 14)));
        }
        let mut rejections: String =
            self.rejections.iter().map(|it| format!("#   {it}\n")).collect();
        rejections.extend(self.gpus.as_ref().err().map(|reason| format!("#   cuda: {reason}\n")));
        if !rejections.is_empty() {
            text += &format!("#\n# Not used\n{rejections}");
        }
        text
    }

    pub(super) fn add_to(&self, document: &mut Value) {
        let unused = |transport: &str, device: Option<&str>, reason: &str| json!({ "transport": transport, "device": device, "reason": reason });
        let rejections = self
            .rejections
            .iter()
            .map(|it| unused(&it.transport, it.device.as_deref(), &it.reason));
        let no_gpu = self.gpus.as_ref().err().map(|reason| unused("cuda", None, reason));
        let field = |(label, value): &(&str, String)| {
            (label.to_lowercase().replace(' ', "_"), value.clone())
        };
        document["devices"] = self.resources.iter().copied().map(device_as_json).collect();
        document["gpus"] =
            self.gpus.iter().flatten().map(|it| it.iter().map(field).collect::<Value>()).collect();
        document["not_used"] = rejections.chain(no_gpu).collect();
    }
}

fn device_as_json(resource: &Resource) -> Value {
    let it = &resource.capabilities;
    let limit = |feature, bytes: usize| it.features.intersects(feature).then_some(bytes);
    json!({
        "transport": resource.transport,
        "device": resource.device,
        "plugin": match &resource.origin {
            Origin::File(path) => Some(path.to_string_lossy()),
            Origin::Linked => None,
        },
        "pci": PciPlace::of_port(&resource.device).map(|place| place.to_string()),
        "reach": match it.reach {
            Reach::Network => "network",
            Reach::Host => "host",
            Reach::Worker => "worker",
        },
        "features": it.features.iter_names().map(|(name, _)| name.to_lowercase()).collect::<Value>(),
        "bytes_per_second": it.bandwidth,
        "latency_us": it.latency * 1e6,
        "overhead_us": it.overhead * 1e6,
        "registration_us": it.features.contains(Features::REGISTER).then_some(it.registration * 1e6),
        "max_short": limit(Features::MESSAGES, it.max_short),
        "max_bcopy": limit(Features::MESSAGES, it.max_packed),
        "max_zcopy": limit(Features::GATHER, it.max_gathered),
        "max_put": limit(Features::PUT, it.max_transfer),
        "max_get": limit(Features::GET, it.max_transfer),
        "max_endpoints": (it.max_endpoints > 0).then_some(it.max_endpoints),
        "priority": it.priority,
    })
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
