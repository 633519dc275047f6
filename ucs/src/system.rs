//! Small services of the C library and the kernel.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs, process};

/// This host's name, without control characters.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace(char::is_control, "?")
}

/// A number that nobody can guess, for tokens and keys.
pub fn random_u64() -> u64 {
    // A forked child inherits the hasher's keys, hence the process id.
    getrandom::u64()
        .unwrap_or_else(|_| RandomState::new().hash_one((process::id(), Instant::now())))
}

/// The user at the other end of a Unix socket. `rustix` has no answer for a peer in another PID
/// namespace, whose process id is given as zero.
pub fn peer_uid(socket: impl AsFd) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (socket, mut size) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as _);
    // SAFETY: The call writes at most `size` bytes to `peer`.
    let code = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut size,
        )
    };
    (code == 0).then_some(peer.uid)
}

/// The absolute folder of the program or shared library that holds this code.
///
/// ```
/// assert_eq!(ucs::library_folder().as_deref(), std::env::current_exe()?.parent());
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn library_folder() -> Option<PathBuf> {
    library_file()?.parent().map(Path::to_owned)
}

pub(crate) fn library_file() -> Option<PathBuf> {
    // A private function cannot be interposed by another object.
    let ours = object_at(object_at as *const c_void);
    // SAFETY: `getauxval` has no preconditions.
    let program = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void);
    Some(match (ours, program) {
        (Some((base, name)), Some((program_base, _))) if base != program_base => {
            // A relative name was relative to a working directory that may have changed since.
            if name.is_absolute() { fs::canonicalize(name).ok()? } else { file_mapped_at(base)? }
        }
        _ => env::current_exe().ok()?,
    })
}

/// The base address and the name of the loaded object that holds `address`.
fn object_at(address: *const c_void) -> Option<(usize, PathBuf)> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` only compares the address, and fills `info` when it returns non-zero. The
    // name is a C string that lives as long as the object, which is this code or the program.
    unsafe {
        if libc::dladdr(address, info.as_mut_ptr()) == 0 {
            return None;
        }
        let info = info.assume_init();
        let name = if info.dli_fname.is_null() { c"" } else { CStr::from_ptr(info.dli_fname) };
        Some((info.dli_fbase as usize, OsStr::from_bytes(name.to_bytes()).into()))
    }
}

fn file_mapped_at(base: usize) -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let start = format!("{base:08x}-");
    let line = maps.split(|&byte| byte == b'\n').find(|line| line.starts_with(start.as_bytes()))?;
    let path = &line[line.iter().position(|&byte| byte == b'/')?..];
    Some(OsStr::from_bytes(path).into())
}

/// Whether `text` matches a shell pattern, in any case.
pub(crate) fn matches_glob(pattern: &str, text: &str) -> bool {
    let (Ok(pattern), Ok(text)) = (CString::new(pattern), CString::new(text)) else {
        return false;
    };
    // SAFETY: both are C strings that outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), libc::FNM_CASEFOLD) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_numbers_differ() {
        assert_ne!(random_u64(), random_u64());
    }

    #[test]
    fn the_memory_map_names_the_file_of_an_object() {
        let (base, _) = object_at(object_at as *const c_void).unwrap();
        assert_eq!(file_mapped_at(base), Some(env::current_exe().unwrap()));
    }
}
