//! The findings of a survey, in words and as JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use serde_json::{Value, json};

use super::faults::{Cause, Faults, Part};
use super::survey::{Device, Fault, Pair, Rail, Survey};
use crate::report::view::{MEBIBYTE, decimal};

/// The most findings that are printed, and the most hosts that one of them names.
const MOST_FINDINGS: usize = 30;
const MOST_NAMES: usize = 8;

pub(super) struct Verdict<'a> {
    survey: &'a Survey,
    share: f64,
    faults: Vec<Faults>,
    pub findings: Vec<Finding>,
}

/// These fields are part of the format of `--json`.
#[derive(Debug, Serialize)]
pub(super) struct Finding {
    part: &'static str,
    fault: Fault,
    hosts: Vec<usize>,
    /// The rail's name, unless the finding is about a whole host.
    rail: Option<String>,
    text: String,
}

impl<'a> Verdict<'a> {
    /// A pair is slow if it has less than `share` of its rail's normal bandwidth.
    pub(super) fn new(survey: &'a Survey, share: f64) -> Self {
        let faults = survey.rails.iter().map(|it| Faults::find(it, &survey.hosts, share)).collect();
        let mut verdict = Self { survey, share, faults, findings: Vec::new() };
        let mut findings = verdict.absences();
        for (rail, faults) in survey.rails.iter().zip(&verdict.faults) {
            findings.extend(faults.causes().iter().map(|it| verdict.explain(it, rail, faults)));
        }
        findings.extend(verdict.whole_hosts(&findings));
        let width = |it: &Finding| {
            ["host", "rail", "group", "device"].iter().position(|part| *part == it.part)
        };
        findings.sort_by_key(|finding| (width(finding).is_none(), width(finding), finding.fault));
        findings.iter_mut().for_each(|it| it.text = it.text.replace(char::is_control, " "));
        verdict.findings = findings;
        verdict
    }

    /// The findings about hosts and devices that could not take part.
    fn absences(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (index, host) in self.survey.hosts.iter().enumerate() {
            let mut add = |part, rail, text| {
                findings.push(Finding { part, fault: Fault::Dead, hosts: vec![index], rail, text });
            };
            let (name, rails) = (&host.name, &self.survey.rails);
            if let Some(what) = &host.lost {
                add(
                    "host",
                    None,
                    format!("Host {name} is dead, or cut off from the leader: {what}"),
                );
            } else if rails.iter().all(|rail| rail.devices[index].is_none()) {
                let advice = "run ucx-info -d there, and check UCX_NET_DEVICES";
                add("host", None, format!("Host {name} shares no network with another; {advice}"));
            }
            for rail in rails {
                if let Some(Device { name: device, problem: Some(problem) }) = &rail.devices[index]
                {
                    let text = format!("Device {device} of {name} is dead: {problem}");
                    add("device", Some(rail.name.clone()), text);
                }
            }
        }
        findings
    }

    /// A finding for each host that has one fault on all of its devices, if it has several.
    fn whole_hosts(&self, findings: &[Finding]) -> Vec<Finding> {
        let mut counts = BTreeMap::<_, usize>::new();
        let devices = findings.iter().filter(|finding| finding.part == "device");
        devices.for_each(|it| *counts.entry((it.hosts[0], it.fault)).or_default() += 1);
        let rails =
            |host: usize| self.survey.rails.iter().filter(|it| it.devices[host].is_some()).count();
        counts.retain(|&(host, _), count| *count > 1 && *count == rails(host));
        let finding = |((host, fault), count): ((usize, Fault), usize)| {
            let (name, what) = (&self.survey.hosts[host].name, predicate(fault));
            let text = format!("Host {name} {what} on all of its {count} devices");
            Finding { part: "host", fault, hosts: vec![host], rail: None, text }
        };
        counts.into_iter().map(finding).collect()
    }

    fn explain(&self, cause: &Cause, rail: &Rail, faults: &Faults) -> Finding {
        let name = |host: usize| &*self.survey.hosts[host].name;
        let (on, count) = (&rail.name, cause.pairs.len());
        let (part, hosts, subject) = match &cause.part {
            Part::Rail => ("rail", Vec::new(), format!("The whole of {on}")),
            Part::Group(hosts) => {
                let names: Vec<_> = hosts.iter().take(MOST_NAMES).map(|&it| name(it)).collect();
                let more = hosts.len() - names.len();
                let more = if more > 0 { format!(" and {more} more") } else { String::new() };
                let subject =
                    format!("The way from {}{more} to the other hosts on {on}", names.join(", "));
                ("group", hosts.clone(), subject)
            }
            &Part::Device(host) => {
                let device = rail.devices[host].as_ref().map_or(on, |device| &device.name);
                ("device", vec![host], format!("Device {device} of {}", name(host)))
            }
            &Part::Link([a, b]) => (
                "link",
                vec![a, b],
                format!("The link between {} and {} on {on}", name(a), name(b)),
            ),
        };
        let extent = if count > 1 { format!(", in {count} pairs") } else { String::new() };
        let evidence = self.evidence(cause, rail, faults).unwrap_or_default();
        let text = format!("{subject} {}{extent}: {evidence}", predicate(cause.fault));
        Finding { part, fault: cause.fault, hosts, rail: Some(on.clone()), text }
    }

    /// What was seen of the pair that was measured most often.
    fn evidence(&self, cause: &Cause, rail: &Rail, faults: &Faults) -> Option<String> {
        let pair @ [a, b] = *cause.pairs.iter().rev().max_by_key(|&&pair| rail.repeats(pair))?;
        let (remark, name) = (rail.remarks.get(&pair), |host: usize| &self.survey.hosts[host].name);
        if let Some(failure) = remark.and_then(|it| it.failure.as_ref()) {
            return Some(failure.reason.clone());
        }
        let (norm, rates) = (faults.norm?, &rail.bytes_per_second);
        Some(match cause.fault {
            Fault::Slow => {
                let [from, to] = if rates[a][b] <= rates[b][a] { [a, b] } else { [b, a] };
                let [slow, back, normal] =
                    [rates[from][to]?, rates[to][from]?, norm.bytes_per_second].map(mebibytes);
                let (from, to) = (name(from), name(to));
                format!(
                    "{slow} MiB/s from {from} to {to} and {back} back, where {normal} is normal"
                )
            }
            Fault::HighLatency => {
                let [high, normal] = [rail.latency_us[a][b], Some(norm.latency_us)].map(decimal);
                format!("{high} µs, where {normal} is normal")
            }
            _ => format!("{}, and not {}", remark?.path.as_ref()?, rail.path),
        })
    }

    fn summary(&self) -> String {
        let hosts = self.survey.hosts.len();
        let verdict = match (&self.survey.interruption, self.findings.len()) {
            (Some(_), _) => "The check did not finish, so its findings are not confirmed.".into(),
            (None, 0) if hosts < 3 => {
                "Nothing is dead. It takes three hosts to tell what is slow.".into()
            }
            (None, 0) => format!("Nothing is dead or slow among {hosts} hosts."),
            (None, 1) => format!("There is 1 finding among {hosts} hosts."),
            (None, count) => format!("There are {count} findings among {hosts} hosts."),
        };
        match self.faults.iter().map(|faults| faults.excused).sum::<usize>() {
            0 => verdict,
            count => format!(
                "{verdict} That leaves out {count} of the pairs, whose slowness may come from busy \
                 CPUs; check again when the hosts are idle."
            ),
        }
    }

    pub(super) fn result(&self) -> Value {
        let mut result = json!(self.survey);
        for (index, Faults { norm, bad, measured, .. }) in self.faults.iter().enumerate() {
            let rail = &mut result["rails"][index];
            let pair = |(hosts, fault): (&Pair, _)| json!({ "hosts": hosts, "fault": fault });
            rail["bad_pairs"] = bad.iter().map(pair).collect();
            rail["measured_pairs"] = json!(measured);
            rail["normal_latency_us"] = json!(norm.map(|it| it.latency_us));
            rail["normal_bytes_per_second"] = json!(norm.map(|it| it.bytes_per_second));
        }
        let is_complete = self.survey.interruption.is_none();
        result["kind"] = "fabric".into();
        result["names"] = json!(["fabric"]);
        result["status"] = if is_complete { "completed" } else { "interrupted" }.into();
        result["parameters"] = json!({ "slow_below_percent": 100.0 * self.share });
        result["summary"] = self.summary().into();
        result["findings"] = json!(self.findings);
        result
    }
}

impl Display for Verdict<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (rail, Faults { norm, bad, measured, .. }) in self.survey.rails.iter().zip(&self.faults)
        {
            let hosts = rail.devices.iter().flatten().count();
            let (name, pairs) = (rail.name.escape_debug(), hosts * hosts.saturating_sub(1) / 2);
            write!(f, "{name}: {measured} of {pairs} pairs measured, {} bad", bad.len())?;
            if let Some(norm) = norm {
                let (time, rate) =
                    (decimal(Some(norm.latency_us)), mebibytes(norm.bytes_per_second));
                write!(f, "; {time} µs and {rate} MiB/s are normal")?;
            }
            writeln!(f)?;
        }
        writeln!(f, "\n{}", self.summary())?;
        for finding in self.findings.iter().take(MOST_FINDINGS) {
            writeln!(f, "- {}.", finding.text)?;
        }
        match self.findings.len().saturating_sub(MOST_FINDINGS) {
            0 => Ok(()),
            more => writeln!(f, "--json and --html have the other {more}."),
        }
    }
}

fn predicate(fault: Fault) -> &'static str {
    match fault {
        Fault::Corrupt => "corrupts data",
        Fault::Stalled => "carries only small messages",
        Fault::Dead => "is dead",
        Fault::OtherPath => "took another path",
        Fault::Slow => "is slow",
        Fault::HighLatency => "has a high latency",
    }
}

fn mebibytes(bytes: f64) -> String {
    decimal(Some(bytes / MEBIBYTE))
}
