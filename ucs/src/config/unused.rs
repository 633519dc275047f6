//! Telling a misspelt name from a setting that only UCX has.

use super::{Config, Description, Source, WARN_UNUSED};
use crate::logging::{self, Level};
use crate::suggest;

/// Families of UCX's settings for hardware and builds that have no counterpart here. Any name in
/// them is accepted.
const FOREIGN_FAMILIES: &[&str] = &[
    "CUDA_",
    "GAUDI_",
    "GDR_COPY_",
    "GGA_",
    "KNEM_",
    "RC_GDA_",
    "ROCM_",
    "SRD_",
    "STATS_",
    "UGNI_",
    "XPMEM_",
    "ZE_",
];

#[derive(Debug, PartialEq)]
enum Verdict {
    Ours,
    OnlyInUcx,
    ForUnopenedPlugin,
    Unknown { suggestion: Option<String> },
}

impl Config {
    /// Logs the names that are not among `known`, each once in a process, and any remarks on the
    /// files. Call it once the log is configured.
    ///
    /// A setting that UCX 1.22 has is logged at info level, as is a name that starts with one of
    /// `unopened_prefixes` (such as `FOO_`, for a plugin that was found and not opened). Any other
    /// gets a warning with a suggestion, unless `UCX_WARN_UNUSED_ENV_VARS` is off.
    pub fn report_unused(&self, known: &[Description], unopened_prefixes: &[String]) {
        for warning in &self.warnings {
            logging::write_once(Level::Warn, "ucs::config", warning, warning);
        }
        let warn = WARN_UNUSED.read(self).unwrap_or(true);
        let settings = known.iter().chain(super::SETTINGS).chain(logging::SETTINGS);
        let ours: Vec<_> = settings.flat_map(Description::names).collect();
        for name in self.assignments.keys() {
            let (level, reason) = match classify(name, &ours, unopened_prefixes) {
                Verdict::Ours => continue,
                Verdict::OnlyInUcx => (Level::Info, "only UCX has this setting".into()),
                Verdict::ForUnopenedPlugin => (Level::Info, "its transport is not in use".into()),
                Verdict::Unknown { .. } if !warn => continue,
                Verdict::Unknown { suggestion: Some(other) } => {
                    (Level::Warn, format!("there is no such setting; did you mean UCX_{other}?"))
                }
                Verdict::Unknown { suggestion: None } => {
                    (Level::Warn, "there is no such setting; ucx-info -c lists them".into())
                }
            };
            let origin = self.lookup(name).map_or("", |entry| entry.origin);
            let text = format!("ignoring UCX_{name} from {origin}: {reason}");
            logging::write_once(level, "ucs::config", name, &text);
        }
    }
}

fn classify(name: &str, ours: &[&str], unopened_prefixes: &[String]) -> Verdict {
    if ours.contains(&name) {
        return Verdict::Ours;
    }
    if FOREIGN_FAMILIES.iter().any(|family| name.starts_with(family))
        || ucx_names().any(|(prefix, suffix)| name.strip_prefix(prefix) == Some(suffix))
    {
        return Verdict::OnlyInUcx;
    }
    if unopened_prefixes.iter().any(|prefix| name.starts_with(prefix)) {
        return Verdict::ForUnopenedPlugin;
    }
    let theirs: Vec<_> = ucx_names().map(|(prefix, suffix)| format!("{prefix}{suffix}")).collect();
    let candidates = ours.iter().copied().chain(theirs.iter().map(String::as_str));
    Verdict::Unknown { suggestion: suggest(name, candidates).map(str::to_owned) }
}

/// The names of UCX 1.22, each as a prefix and a suffix.
fn ucx_names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let families = include_str!("ucx_names.txt").split('[').skip(1);
    families.filter_map(|family| family.split_once(']')).flat_map(|(prefixes, suffixes)| {
        let prefixes = prefixes.split_whitespace().map(|prefix| &prefix["UCX_".len()..]);
        prefixes.flat_map(|prefix| suffixes.split_whitespace().map(move |suffix| (prefix, suffix)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(name: &str) -> Verdict {
        classify(name, &["TLS", "TCP_PORT_RANGE", "OUR_OWN"], &["FOO_".to_owned()])
    }

    #[test]
    fn the_settings_of_a_cluster_are_not_misspellings() {
        assert_eq!(verdict("TLS"), Verdict::Ours);
        assert_eq!(verdict("FOO_DEPTH"), Verdict::ForUnopenedPlugin);
        for name in [
            "MEMTYPE_CACHE",
            "IB_GID_INDEX",
            "IB_SL",
            "RC_TIMEOUT",
            "RC_MLX5_TM_ENABLE",
            "DC_MLX5_NUM_DCI",
            "UD_TIMEOUT",
            "MM_FIFO_SIZE",
            "SM_BW",
            "CM_REUSEADDR",
            "POSIX_USE_PROC_LINK",
            "CUDA_IPC_CACHE",
            "STATS_DEST",
        ] {
            assert_eq!(verdict(name), Verdict::OnlyInUcx, "{name}");
        }
    }

    #[test]
    fn a_misspelling_gets_the_nearest_name_of_either_library() {
        for (name, meant) in [
            ("TSL", Some("TLS")),
            ("tls", Some("TLS")),
            ("OUR_OWM", Some("OUR_OWN")),
            ("TCP_PORT_RANG", Some("TCP_PORT_RANGE")),
            ("IB_GID_IDNEX", Some("IB_GID_INDEX")),
            ("NOTHING_LIKE_IT", None),
        ] {
            assert_eq!(verdict(name), Verdict::Unknown { suggestion: meant.map(str::to_owned) });
        }
    }
}
