//! What a check has measured. These types are part of the format of `--json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The indices of two hosts, the lower first.
pub(super) type Pair = [usize; 2];

/// A figure for each sender and receiver.
pub(super) type Matrix = Vec<Vec<Option<f64>>>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Survey {
    pub hosts: Vec<Host>,
    pub rails: Vec<Rail>,
    /// Why the check ended early, if it did.
    #[serde(rename = "reason")]
    pub interruption: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Host {
    pub name: String,
    pub rank: u32,
    /// What became of the host, if it left the check or never joined.
    pub lost: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Rail {
    pub name: String,
    /// The path that most of the devices should give a connection.
    pub path: String,
    pub devices: Vec<Option<Device>>,
    pub latency_us: Matrix,
    pub bytes_per_second: Matrix,
    #[serde(with = "as_list")]
    pub remarks: BTreeMap<Pair, Remark>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Device {
    pub name: String,
    /// Why the device cannot be used.
    pub problem: Option<String>,
}

/// What there is to say of a pair beyond its figures.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Remark {
    pub hosts: Pair,
    pub failure: Option<Failure>,
    /// The path that the pair took, if that is not the rail's.
    pub path: Option<String>,
    /// How often the pair was measured again.
    pub repeats: u32,
    /// The part of the time that the two processes waited for a CPU, in the quietest repeat.
    pub cpu_wait: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub fault: Fault,
    pub reason: String,
}

/// What can be wrong with a pair, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fault {
    Corrupt,
    /// Small messages pass, and large ones do not.
    Stalled,
    Dead,
    OtherPath,
    Slow,
    HighLatency,
}

/// One successful measurement of a pair.
#[derive(Clone, Debug)]
pub(super) struct Figures {
    pub latency_us: f64,
    /// The bandwidth from each of the pair's hosts.
    pub bytes_per_second: [f64; 2],
    pub paths: [String; 2],
    pub cpu_wait: f64,
}

impl Survey {
    /// Checks the indices of a survey that was read from a file.
    pub(super) fn validate(&self) -> Result<(), String> {
        let count = self.hosts.len();
        let is_square = |it: &Matrix| it.len() == count && it.iter().all(|row| row.len() == count);
        let is_sound = |rail: &&Rail| {
            rail.devices.len() == count
                && is_square(&rail.latency_us)
                && is_square(&rail.bytes_per_second)
                && rail.remarks.keys().all(|&[a, b]| a < b && b < count)
        };
        match self.rails.iter().find(|rail| !is_sound(rail)) {
            Some(rail) => Err(format!("the tables of {:?} are not for {count} hosts", rail.name)),
            None => Ok(()),
        }
    }
}

impl Rail {
    pub(super) fn new(name: String, path: String, devices: Vec<Option<Device>>) -> Self {
        let empty = vec![vec![None; devices.len()]; devices.len()];
        let (latency_us, bytes_per_second) = (empty.clone(), empty);
        Self { name, path, devices, latency_us, bytes_per_second, remarks: BTreeMap::new() }
    }

    /// Keeps the best of a pair's measurements, since a busy host only ever makes one worse.
    /// Corruption is kept whatever follows.
    pub(super) fn add(&mut self, pair @ [a, b]: Pair, outcome: &Result<Figures, Failure>) {
        let is_first = self.latency_us[a][b].is_none();
        let figures = match outcome {
            Ok(figures) => figures,
            Err(failure) if is_first || failure.fault == Fault::Corrupt => {
                return self.remark(pair).failure = Some(failure.clone());
            }
            Err(_) => return,
        };
        for (side, [from, to]) in [[a, b], [b, a]].into_iter().enumerate() {
            let (time, rate) =
                (&mut self.latency_us[from][to], &mut self.bytes_per_second[from][to]);
            *time = Some(figures.latency_us.min(time.unwrap_or(f64::MAX)));
            *rate = Some(figures.bytes_per_second[side].max(rate.unwrap_or(0.0)));
        }
        let other_path = figures.paths.iter().find(|&path| *path != self.path).cloned();
        if other_path.is_some() && is_first {
            self.remark(pair).path.clone_from(&other_path);
        }
        if let Some(remark) = self.remarks.get_mut(&pair) {
            remark.failure.take_if(|failure| failure.fault != Fault::Corrupt);
            remark.path.take_if(|_| other_path.is_none());
            if remark.repeats > 0 {
                remark.cpu_wait = Some(figures.cpu_wait.min(remark.cpu_wait.unwrap_or(f64::MAX)));
            }
        }
    }

    pub(super) fn remark(&mut self, hosts: Pair) -> &mut Remark {
        self.remarks.entry(hosts).or_insert_with(|| Remark { hosts, ..Remark::default() })
    }

    pub(super) fn repeats(&self, pair: Pair) -> u32 {
        self.remarks.get(&pair).map_or(0, |remark| remark.repeats)
    }

    /// The bandwidth of a pair's slower direction.
    pub(super) fn bandwidth(&self, [a, b]: Pair) -> Option<f64> {
        Some(self.bytes_per_second[a][b]?.min(self.bytes_per_second[b][a]?))
    }
}

/// JSON has no keys but strings, so the remarks are stored as a list.
mod as_list {
    use serde::{Deserializer, Serializer};

    use super::*;

    type Remarks = BTreeMap<Pair, Remark>;

    pub(super) fn serialize<S: Serializer>(remarks: &Remarks, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(remarks.values())
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Remarks, D::Error> {
        Ok(Vec::<Remark>::deserialize(from)?.into_iter().map(|it| (it.hosts, it)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figures(
        latency_us: f64,
        bytes_per_second: [f64; 2],
        path: &str,
    ) -> Result<Figures, Failure> {
        Ok(Figures {
            latency_us,
            bytes_per_second,
            paths: ["IPv4".into(), path.into()],
            cpu_wait: 0.0,
        })
    }

    #[test]
    fn the_best_measurement_stays_and_so_does_corruption() {
        let mut rail = Rail::new("tcp/eth0".into(), "IPv4".into(), vec![None; 3]);
        let failure = |fault| Err(Failure { fault, reason: String::new() });
        for outcome in [failure(Fault::Dead), figures(9.0, [1.0, 4.0], "IPv6")] {
            rail.add([0, 1], &outcome);
        }
        assert_eq!(rail.remarks[&[0, 1]].path.as_deref(), Some("IPv6"));
        for outcome in [figures(5.0, [3.0, 2.0], "IPv4"), failure(Fault::Dead)] {
            rail.add([0, 1], &outcome);
        }
        let Remark { failure: none, path, .. } = &rail.remarks[&[0, 1]];
        assert_eq!((none, path, rail.latency_us[1][0]), (&None, &None, Some(5.0)));
        assert_eq!(
            [rail.bytes_per_second[0][1], rail.bytes_per_second[1][0]],
            [Some(3.0), Some(4.0)]
        );

        for outcome in [failure(Fault::Corrupt), figures(5.0, [3.0, 2.0], "IPv4")] {
            rail.add([1, 2], &outcome);
        }
        assert_eq!(rail.remarks[&[1, 2]].failure, failure(Fault::Corrupt).err());
    }
}
