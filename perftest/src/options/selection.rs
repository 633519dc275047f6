//! Narrowing the settings to some of the devices that they allow.

use ucp::report::{Rejection, Resource};
use ucp::{Config, Context};
use ucs::config::{Source, Value};
use ucs::{Result, error};
use uct::filter::{Devices, Transports};
use uct::{Features, Reach};

use crate::base::{Operation, console};
use crate::options::parameters::Parameters;

/// What `-x` and `-d` leave of a context's devices.
pub(crate) struct Selection {
    /// The test must run on one of these.
    pub chosen: Vec<Resource>,
    /// The devices that carry the wire-up, if none of the chosen ones carries messages.
    auxiliary: Vec<Resource>,
}

impl Selection {
    /// Returns `None` if neither `-x` nor `-d` was given.
    pub(crate) fn new(context: &Context, parameters: &Parameters) -> Result<Option<Self>> {
        let Parameters { transport, device, test, .. } = parameters;
        if transport.is_none() && device.is_none() {
            return Ok(None);
        }
        let mut usable = context.resources().to_vec();
        usable
            .retain(|resource| parameters.loopback || resource.capabilities.reach != Reach::Worker);
        let mut chosen = usable.clone();
        if let Some(name) = transport {
            let present: Vec<_> = usable.iter().map(|it| it.transport.as_str()).collect();
            let allows = named(name, &present);
            let rejection = context.rejections().iter().find(|it| allows(&it.transport));
            keep(&mut chosen, ("transport", name), |it| &it.transport, allows, rejection)?;
        }
        if let Some(name) = device {
            let list = Devices::parse(name);
            let allows = |device: &str| list.as_ref().is_ok_and(|list| list.allows(device));
            let mut rejections = context.rejections().iter();
            let rejection = rejections.find(|it| it.device.as_deref().is_some_and(allows));
            keep(&mut chosen, ("device", name), |it| &it.device, allows, rejection)?;
        }

        if chosen.iter().any(carries_messages) {
            return Ok(Some(Self { chosen, auxiliary: Vec::new() }));
        }
        let needed = match test.operation {
            Operation::Put => Features::PUT,
            Operation::Get => Features::GET,
            Operation::Atomic(_) => Features::ATOMIC32 | Features::ATOMIC64,
            _ => Features::MESSAGES,
        };
        let (first, name) = (&chosen[0], test.name);
        if !first.capabilities.features.intersects(needed) {
            let offered = feature_names(first.capabilities.features);
            return Err(error!(Unsupported, "{first} cannot run {name}; it offers: {offered}"));
        }
        usable.retain(carries_messages);
        if usable.iter().any(|resource| resource.capabilities.reach == Reach::Host) {
            usable.retain(|resource| resource.capabilities.reach == Reach::Host);
        }
        Ok(Some(Self { chosen, auxiliary: usable }))
    }

    /// Whether the buffers must come from the heap. An auxiliary transport would map memory that
    /// the library allocated, and so carry the test in place of the chosen one.
    pub(crate) fn needs_heap(&self) -> bool {
        !self.auxiliary.is_empty()
    }

    pub(crate) fn apply(&self, config: &mut Config) {
        restrict(config, self.chosen.iter().chain(&self.auxiliary));
    }
}

/// Returns a filter for the transports that `name` means. The name of a `present` transport means
/// only that one, though as an alias `shm` would include `cma`.
pub(crate) fn named(name: &str, present: &[&str]) -> impl Fn(&str) -> bool + use<> {
    let escape = if present.contains(&name) { "\\" } else { "" };
    let list = Transports::parse(&format!("{escape}{name}"));
    move |transport| list.as_ref().is_ok_and(|list| list.allows(transport))
}

/// Makes `config` allow only `resources`, which come from an earlier context with that config.
pub(crate) fn restrict<'a>(
    config: &mut Config,
    resources: impl Iterator<Item = &'a Resource> + Clone,
) {
    let transports: Vec<_> = resources.clone().map(|it| format!("\\{}", it.transport)).collect();
    config.set("TLS", transports.join(","));
    for (setting, reach) in [("NET_DEVICES", Reach::Network), ("SHM_DEVICES", Reach::Host)] {
        let here = resources.clone().filter(|resource| resource.capabilities.reach == reach);
        config.set(setting, here.map(|it| it.device.as_str()).collect::<Vec<_>>().join(","));
    }
    silence_warnings(config);
}

/// Hides the warnings that an earlier context has shown, unless the user has set a log level.
pub(crate) fn silence_warnings(config: &mut Config) {
    if config.lookup("LOG_LEVEL").is_none() {
        config.set("LOG_LEVEL", "error");
    }
}

fn keep(
    resources: &mut Vec<Resource>,
    (kind, name): (&str, &str),
    field: fn(&Resource) -> &str,
    allows: impl Fn(&str) -> bool,
    rejection: Option<&Rejection>,
) -> Result<()> {
    if !resources.iter().map(field).any(&allows) {
        let mut choices: Vec<_> = resources.iter().map(field).collect();
        choices.dedup();
        let reason = rejection.map(|rejection| format!(" ({rejection})")).unwrap_or_default();
        let choices = console::suggest_choices(name, &choices);
        return Err(error!(NoDevice, "no {kind} {name:?} can reach a peer{reason}; {choices}"));
    }
    resources.retain(|resource| allows(field(resource)));
    Ok(())
}

fn carries_messages(resource: &Resource) -> bool {
    resource.capabilities.features.contains(Features::MESSAGES)
}

pub(crate) fn feature_names(features: Features) -> String {
    let names = features.iter_names().map(|(name, _)| name.to_lowercase().replace('_', " "));
    names.collect::<Vec<_>>().join(", ")
}
