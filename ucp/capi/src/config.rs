//! Settings.

use std::ffi::c_char;

use libc::FILE;
use ucs::{OsContext, log_info};

use crate::api::*;
use crate::convert::{print, text};
use crate::entry::{Bits, checked, entry, give, given, take, wanted};

/// The settings for a context.
pub struct Config(pub(crate) ucp::Config);

/// Reads the environment and ucx.conf. With a prefix, PREFIX_UCX_NAME overrides UCX_NAME. As in
/// UCX, the file name is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    _filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    checked("ucp_config_read", || {
        let result = wanted(config_p, "config_p")?;
        let config = match text(env_prefix, "env_prefix") {
            Ok(prefix) if !prefix.is_empty() => ucp::Config::with_prefix(&prefix)?,
            _ => ucp::Config::from_env()?,
        };
        ucs::logging::configure(&config)?;
        *result = give(Config(config));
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
/// Difference: A name that means nothing here is accepted, and logged at the level info. A bad
/// value is reported by `ucp_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    checked("ucp_config_modify", || {
        let Config(config) = wanted(config, "config")?;
        let (name, value) = (text(name, "name")?, text(value, "value")?);
        let known = ucp::settings(config)?;
        if known.iter().any(|it| it.name == name || it.other_names.contains(&name.as_str())) {
            config.set(name, value);
        } else {
            log_info!("ignoring {name}={value}, which means nothing to ucx-rs");
        }
        Ok(())
    })
}

/// Prints the settings, in the form of ucx.conf.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: ucs_config_print_flags_t,
) {
    entry("ucp_config_print", || {
        let (Config(config), mut output) = (given(config, "config")?, Vec::new());
        if let (true, Ok(title)) = (print_flags.has(UCS_CONFIG_PRINT_HEADER), text(title, "title"))
        {
            output.extend(format!("#\n# {title}\n#\n").bytes());
        }
        if print_flags.has(UCS_CONFIG_PRINT_CONFIG) {
            let with_docs = print_flags.has(UCS_CONFIG_PRINT_DOC);
            config.print(&ucp::settings(config)?, with_docs, &mut output).or_cannot("print")?;
        }
        print(stream, output)
    });
}
