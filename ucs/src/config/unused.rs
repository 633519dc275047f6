//! Telling a misspelt name from a setting that only UCX has.

use super::{Config, Description, Source, WARN_UNUSED, ucx, warn_once};
use crate::logging::{self, Level};
use crate::suggest;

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
    ///
    /// Returns the warnings, whether or not they have been logged before.
    pub fn report_unused(
        &self,
        known: &[Description],
        unopened_prefixes: &[String],
    ) -> Vec<String> {
        let mut warnings = self.warnings.clone();
        self.warnings.iter().for_each(|warning| warn_once(warning));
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
            let text = format!(
                "ignoring UCX_{name} from {origin}: {}",
                super::odd_space(name).unwrap_or(reason)
            );
            logging::write_once(level, "ucs::config", name, &text);
            warnings.extend((level == Level::Warn).then_some(text));
        }
        warnings
    }
}

fn classify(name: &str, ours: &[&str], unopened_prefixes: &[String]) -> Verdict {
    if ours.contains(&name) {
        return Verdict::Ours;
    }
    if ucx::has(name) {
        return Verdict::OnlyInUcx;
    }
    if unopened_prefixes.iter().any(|prefix| name.starts_with(prefix)) {
        return Verdict::ForUnopenedPlugin;
    }
    let theirs: Vec<_> = ucx::names().map(|(prefix, suffix)| format!("{prefix}{suffix}")).collect();
    let candidates = ours.iter().copied().chain(theirs.iter().map(String::as_str));
    Verdict::Unknown { suggestion: suggest(name, candidates).map(str::to_owned) }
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
