//! Reading, changing and printing the settings.

use std::ffi::c_char;

use libc::FILE;
use ucs::OsContext;
use ucs::config::Description;

use crate::api::*;
use crate::convert::{print, text};
use crate::entry::{Bits, borrow, borrow_mut, checked, entry, give, take};

/// The settings for a context.
pub struct Config(pub(crate) ucp::Config);

impl Config {
    pub(crate) fn read(prefix: &str) -> ucp::Result<Self> {
        let config = ucp::Config::with_prefix(prefix)?;
        ucs::logging::configure(&config)?;
        config.check_as_ucx()?;
        Ok(Self(config))
    }
}

/// Reads the environment and ucx.conf. With a prefix, PREFIX_UCX_NAME overrides UCX_NAME. As in
/// UCX, the file name is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    _filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    checked("ucp_config_read", || {
        let result = borrow_mut(config_p, "config_p")?;
        *result = give(Config::read(&text(env_prefix, "env_prefix").unwrap_or_default())?);
        Ok(())
    })
}

/// Frees the settings. A context that was made from them keeps its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_release(config: *mut ucp_config_t) {
    entry("ucp_config_release", || take(config, "config").map(drop));
}

/// Changes a setting, which is named without UCX_.
///
/// Difference: A name that neither library has is accepted, and logged at the level info. A bad
/// value for a setting that only this library has is reported by `ucp_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    checked("ucp_config_modify", || {
        let Config(config) = borrow_mut(config, "config")?;
        let (name, value) = (text(name, "name")?, text(value, "value")?);
        let is_named = |it: &Description| it.name == name || it.other_names.contains(&&*name);
        config
            .modify_as_ucx(&name, &value, |config| Ok(ucp::settings(config)?.iter().any(is_named)))
    })
}

/// Prints the settings, in the form of ucx.conf.
///
/// Difference: It also prints this library's own settings. Every name starts with `UCX_`, and a
/// range of devices is not expanded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: ucs_config_print_flags_t,
) {
    entry("ucp_config_print", || {
        let (Config(config), mut output) = (borrow(config, "config")?, Vec::new());
        if let (true, Ok(title)) = (print_flags.has(UCS_CONFIG_PRINT_HEADER), text(title, "title"))
        {
            output.extend(format!("#\n# {title}\n#\n").bytes());
        }
        if print_flags.has(UCS_CONFIG_PRINT_CONFIG) {
            let with_docs = print_flags.has(UCS_CONFIG_PRINT_DOC);
            config
                .print_as_ucx(&ucp::settings(config)?, with_docs, &mut output)
                .or_cannot("print")?;
        }
        print(stream, output)
    });
}
