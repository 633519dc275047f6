//! Finds the transports and devices that the settings allow, and opens them.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use ucs::config::{Config, Description, Value};
use ucs::event::Signal;
use ucs::{Status, log_warn};
use uct::filter::{Devices, Transports};
use uct::loader::{Catalog, PLUGIN_PATH};
use uct::{Capabilities, Domain, Features, Plugin, Reach};

use crate::address::MAX_INTERFACES;
use crate::context::Context;
use crate::report::{Rejection, Resource};
use crate::settings::Settings;
use crate::{Result, builtin, tls, topology};

/// Every `UCX_*` setting, those of all plugins included, for [`Config::print`].
pub fn settings(config: &Config) -> Result<Vec<Description>> {
    let catalog = Catalog::scan(config, &builtin::plugins()?)?;
    let plugins: Vec<_> = catalog.names().filter_map(|name| catalog.load(name).ok()).collect();
    Ok(descriptions(&plugins))
}

fn descriptions(plugins: &[Plugin]) -> Vec<Description> {
    let own =
        [ucs::logging::SETTINGS, ucs::config::SETTINGS, Settings::DESCRIPTIONS, tls::SETTINGS];
    let mut all = own.concat();
    all.push(PLUGIN_PATH.description());
    // Transports may share a setting.
    for setting in plugins.iter().flat_map(Plugin::settings) {
        if all.iter().all(|known| known.name != setting.name) {
            all.push(*setting);
        }
    }
    all
}

/// What was found. `domains[i]` is the open form of `resources[i]`.
#[derive(Debug, Default)]
pub(crate) struct Inventory {
    pub resources: Vec<Resource>,
    pub domains: Vec<Domain>,
    pub rejections: Vec<Rejection>,
    /// An RDMA device that is allowed and has a link, but cannot be used.
    pub unusable_adapter: Option<Rejection>,
    warnings: Vec<String>,
}

impl Context {
    /// What is wrong with the names in the settings: unknown settings, stray lines of `ucx.conf`, and
    /// transports or devices that this host lacks. Building the context has logged these.
    pub fn warnings(&self) -> &[String] {
        &self.0.inventory.warnings
    }
}

pub(crate) fn discover(config: &Config, settings: &Settings) -> Result<Inventory> {
    let catalog = Catalog::scan(config, &builtin::plugins()?)?;
    let mut search = Search {
        config,
        settings,
        found: Inventory::default(),
        devices: Vec::new(),
        candidates: Vec::new(),
    };
    let (mut plugins, mut unopened) = (Vec::new(), Vec::new());
    for name in catalog.names() {
        if !settings.transports.allows(name) {
            search.reject(name, None, format!("UCX_TLS={} leaves it out", settings.transports));
            unopened.push(format!("{}_", name.to_uppercase()));
            continue;
        }
        check_descriptors()?;
        match catalog.load(name) {
            Ok(plugin) => {
                search.add_plugin(&plugin)?;
                plugins.push(plugin);
            }
            Err(error) => search.reject(name, None, error.to_string()),
        }
    }
    topology::rank_adapters(search.candidates.iter_mut().map(|(_, resource)| resource));
    search.open_candidates()?;
    search.found.warnings = config.report_unused(&descriptions(&plugins), &unopened);

    let absences = search.absences(&catalog.names().collect::<Vec<_>>());
    let mut features = search.found.resources.iter().map(|resource| resource.capabilities.features);
    if !features.any(|features| features.contains(Features::MESSAGES)) {
        return Err(search.nothing_usable(absences).into());
    }
    if settings.warn_of_absences {
        absences.iter().for_each(|absence| log_warn!("{absence}"));
        search.found.warnings.extend(absences);
    }
    Ok(search.found)
}

/// Fails if the process is nearly out of file descriptors. libibverbs would then report no device,
/// and the program would silently use a slower one. A worker needs more than six in any case.
fn check_descriptors() -> ucs::Result<()> {
    let spares: ucs::Result<Vec<_>> = (0..6).map(|_| Signal::new()).collect();
    spares.map(drop).map_err(|error| error.context("cannot open the transports"))
}

struct Search<'a> {
    config: &'a Config,
    settings: &'a Settings,
    found: Inventory,
    /// Every usable device of the allowed transports, whether or not it is allowed itself.
    devices: Vec<(Reach, String)>,
    /// The allowed devices, which have yet to be opened.
    candidates: Vec<(Plugin, Resource)>,
}

impl Search<'_> {
    fn add_plugin(&mut self, plugin: &Plugin) -> Result<()> {
        let devices = match plugin.devices(self.config) {
            Ok(devices) if devices.is_empty() => {
                Err(ucs::error!(NoDevice, "it has no device here"))
            }
            other => other,
        };
        match devices {
            Ok(devices) => devices.into_iter().try_for_each(|device| {
                let added =
                    device.capabilities.and_then(|c| self.add_device(plugin, &device.name, c));
                added.or_else(|error| self.pass_over(plugin, Some(device.name), error))
            }),
            Err(error) => self.pass_over(plugin, None, error),
        }
    }

    fn add_device(
        &mut self,
        plugin: &Plugin,
        name: &str,
        capabilities: Capabilities,
    ) -> ucs::Result<()> {
        self.devices.push((capabilities.reach, name.to_owned()));
        let (variable, allowed) = self.device_setting(capabilities.reach);
        if !allowed.allows(name) {
            return Err(ucs::error!(NoDevice, "{variable}={allowed} leaves it out"));
        }
        if !crate::address::InterfaceAttributes::from(&capabilities).is_sane() {
            return Err(ucs::error!(
                Unsupported,
                "its capabilities make no sense: {capabilities:?}"
            ));
        }
        let capabilities = match &self.settings.encryption {
            Some(encryption) => encryption.admit(plugin.name(), capabilities)?,
            None => capabilities,
        };
        let (transport, device) = (plugin.name().to_owned(), name.to_owned());
        let resource =
            Resource { transport, device, origin: plugin.origin().clone(), capabilities };
        self.candidates.push((plugin.clone(), resource));
        Ok(())
    }

    /// Opens as many devices as an address can list. Those within the host come first, and then each
    /// transport's best device, its second best, and so on.
    fn open_candidates(&mut self) -> Result<()> {
        let candidates = std::mem::take(&mut self.candidates);
        let rank = |index: usize| {
            let Resource { transport, capabilities, .. } = &candidates[index].1;
            let is_better = |&(other, (_, it)): &(usize, &(Plugin, Resource))| {
                it.transport == *transport
                    && (it.capabilities.priority, index) > (capabilities.priority, other)
            };
            (
                capabilities.reach == Reach::Network,
                candidates.iter().enumerate().filter(is_better).count(),
            )
        };
        let (mut order, mut domains) = (Vec::from_iter(0..candidates.len()), BTreeMap::new());
        order.sort_by_cached_key(|&index| rank(index));
        let mut missed = Vec::new();
        for index in order {
            let (plugin, resource) = &candidates[index];
            let opened = if domains.len() < MAX_INTERFACES {
                self.open(plugin, resource)
            } else {
                missed.extend((resource.capabilities.priority > 0).then(|| resource.to_string()));
                let variable = self.device_setting(resource.capabilities.reach).0;
                Err(ucs::error!(
                    ExceedsLimit,
                    "{MAX_INTERFACES} devices rank higher; choose with {variable}"
                ))
            };
            match opened {
                Ok(domain) => _ = domains.insert(index, domain),
                Err(error) => self.pass_over(plugin, Some(resource.device.clone()), error)?,
            }
        }
        if !missed.is_empty() {
            log_warn!(
                "not using {}: {MAX_INTERFACES} devices rank higher; choose with UCX_NET_DEVICES",
                missed.join(", ")
            );
        }
        let opened =
            domains.into_iter().map(|(index, domain)| (candidates[index].1.clone(), domain));
        (self.found.resources, self.found.domains) = opened.unzip();
        Ok(())
    }

    fn open(&self, plugin: &Plugin, resource: &Resource) -> ucs::Result<Domain> {
        let domain = plugin.open(&resource.device, self.config)?;
        // An adapter that refuses even a first interface is not worth registering memory with. Whatever
        // its status, that is no bad setting: those were read to list the devices.
        if resource.is_adapter()
            && let Err(error) = domain.open_interface(false, self.config)
        {
            log_warn!("not using {resource}: {error}");
            return Err(ucs::error!(NoDevice, "{error}"));
        }
        Ok(domain)
    }

    /// Records a rejection, unless the error is a bad setting, which stops the search.
    fn pass_over(
        &mut self,
        plugin: &Plugin,
        device: Option<String>,
        error: ucs::Error,
    ) -> Result<()> {
        if error.status() == Status::InvalidParam {
            return Err(error.into());
        }
        let is_rdma = Transports::parse("ib").is_ok_and(|group| group.allows(plugin.name()));
        if let Some(name) =
            device.as_ref().filter(|it| is_rdma && !self.settings.network_devices.allows(it))
        {
            self.devices.push((Reach::Network, name.clone()));
        }
        let is_unusable = is_rdma && device.is_some() && error.status() != Status::NoDevice;
        self.reject(plugin.name(), device, error.to_string());
        if is_unusable && self.found.unusable_adapter.is_none() {
            self.found.unusable_adapter = self.found.rejections.last().cloned();
        }
        Ok(())
    }

    fn reject(&mut self, transport: &str, device: Option<String>, reason: String) {
        self.found.rejections.push(Rejection { transport: transport.to_owned(), device, reason });
    }

    fn device_setting(&self, reach: Reach) -> (&'static str, &Devices) {
        match reach {
            Reach::Network => ("UCX_NET_DEVICES", &self.settings.network_devices),
            Reach::Host => ("UCX_SHM_DEVICES", &self.settings.shared_memory_devices),
            Reach::Worker => ("UCX_SELF_DEVICES", &self.settings.self_devices),
        }
    }

    /// A warning for each setting that names a transport or a device which this host lacks.
    fn absences(&self, transports: &[&str]) -> Vec<String> {
        let mut absent: Vec<_> = self.settings.transports.absent(transports).collect();
        let is_cuda =
            |name: &&str| self.settings.transports.absent(&Settings::CUDA).all(|it| it != *name);
        absent.retain(|name| !is_cuda(name) || !uct_cuda::has_driver());
        let mut sentences = Vec::from_iter(absence("UCX_TLS", absent, transports));
        sentences.extend(self.unusable(transports));
        sentences.extend(misspellings("UCX_TLS", self.settings.transports.misspelt(transports)));
        for reach in [Reach::Network, Reach::Host, Reach::Worker] {
            let here = self.devices.iter().filter(|(other, _)| *other == reach);
            let mut here: Vec<_> = here.map(|(_, name)| name.as_str()).collect();
            here.dedup();
            let (variable, wanted) = self.device_setting(reach);
            if !here.is_empty() {
                sentences.extend(absence(variable, wanted.absent(&here).collect(), &here));
                sentences.extend(misspellings(variable, wanted.misspelt(&here)));
            }
        }
        sentences
    }

    /// A warning about the `transports` that `UCX_TLS` names but that have no device in use.
    fn unusable(&self, transports: &[&str]) -> Option<String> {
        let wanted = &self.settings.transports;
        let open: Vec<_> = self.found.resources.iter().map(|it| it.transport.as_str()).collect();
        let is_known = |name: &&str| wanted.absent(transports).all(|absent| absent != *name);
        let names: Vec<_> = wanted.absent(&open).filter(is_known).collect();
        let rejections = self.found.rejections.iter();
        let reasons =
            rejections.filter(|it| wanted.allows(&it.transport) && !open.contains(&&*it.transport));
        let reasons = reasons.map(Rejection::to_string).collect::<Vec<_>>().join("; ");
        let names = Some(names.join("', '")).filter(|names| !names.is_empty())?;
        let others: Vec<_> = transports.iter().copied().filter(|it| !wanted.allows(it)).collect();
        let others = match others.join(", ") {
            none if none.is_empty() => none,
            others => format!(", and leaves out {others}"),
        };
        Some(format!("UCX_TLS names '{names}', which cannot be used here ({reasons}){others}"))
    }

    fn nothing_usable(&self, mut reasons: Vec<String>) -> ucs::Error {
        if reasons.is_empty() {
            let silent = self.found.resources.iter();
            reasons.extend(silent.map(|resource| format!("{resource} carries no messages")));
            reasons.extend(self.found.rejections.iter().map(Rejection::to_string));
        }
        ucs::error!(NoDevice, "no usable transport: {}", reasons.join("; "))
    }
}

fn misspellings(variable: &str, items: Vec<(&str, Option<&str>)>) -> Vec<String> {
    let sentence = |(item, meant): (&str, Option<&str>)| {
        let advice = meant.map(|name| format!("; did you mean {name}?")).unwrap_or_default();
        format!("{variable} leaves out '{item}', which names nothing here{advice}")
    };
    items.into_iter().map(sentence).collect()
}

fn absence(variable: &str, absent: Vec<&str>, present: &[&str]) -> Option<String> {
    (!absent.is_empty()).then(|| {
        let (absent, present) = (absent.join("', '"), present.join(", "));
        format!("{variable} names '{absent}', which is not available here (choose from: {present})")
    })
}
