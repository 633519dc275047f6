//! The transports that are linked in. This is the only file that knows their names.

use uct::Plugin;

const ENTRIES: &[uct::abi::Entry] = &[
    #[cfg(feature = "cma")]
    uct_cma::uct_plugin_cma,
    #[cfg(feature = "rc_verbs")]
    uct_rc_verbs::uct_plugin_rc_verbs,
    #[cfg(feature = "self")]
    uct_self::uct_plugin_self,
    #[cfg(feature = "shm")]
    uct_shm::uct_plugin_shm,
    #[cfg(feature = "tcp")]
    uct_tcp::uct_plugin_tcp,
    #[cfg(feature = "ud_verbs")]
    uct_ud_verbs::uct_plugin_ud_verbs,
];

pub(crate) fn plugins() -> ucs::Result<Vec<Plugin>> {
    // SAFETY: Each entry comes from `export_plugin!`, for a transport of our own.
    ENTRIES.iter().map(|&entry| unsafe { Plugin::linked(entry) }).collect()
}
