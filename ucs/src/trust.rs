//! Whether code or settings may be taken from a file that was found, and not named by the user.
#![forbid(unsafe_code)]

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::process::{getegid, geteuid};

use crate::system::library_file;
use crate::{OsContext, Result};

/// Resolves `path`, and fails if a stranger could have put the file there. Root, this user and the owner
/// of the running program or library are no strangers.
pub fn trusted_path(path: &Path) -> Result<PathBuf> {
    let path = path.canonicalize().or_cannot("read it")?;
    let library = library_file().unwrap_or_else(|| "/".into());
    // In a user namespace, root's files have the owner that `/` has.
    let known: Vec<_> = [&library, Path::new("/")].into_iter().flat_map(fs::metadata).collect();
    let user = geteuid().as_raw();
    // A group is harmless if it is the user's private one, or if it can change the program itself.
    let is_our_group = |group| {
        group == 0
            || group == user && group == getegid().as_raw()
            || known.iter().any(|it| it.gid() == group && mode(it).contains(Mode::WGRP))
    };
    // Whoever can change a folder on the way to the program can replace that too.
    for place in path.ancestors().take_while(|place| !library.starts_with(place)) {
        let metadata = fs::metadata(place).or_cannot("read it")?;
        let (owner, mode) = (metadata.uid(), mode(&metadata));
        // In a sticky folder, nobody can replace another's entry.
        let is_open = !(metadata.is_dir() && mode.contains(Mode::SVTX));
        let flaw = if ![0, user].contains(&owner) && known.iter().all(|it| it.uid() != owner) {
            format!("belongs to user {owner}")
        } else if is_open && mode.contains(Mode::WOTH) {
            "can be written by anyone".to_owned()
        } else if is_open && mode.contains(Mode::WGRP) && !is_our_group(metadata.gid()) {
            format!("can be written by group {}", metadata.gid())
        } else {
            continue;
        };
        return Err(crate::error!(Rejected, "{} {flaw}", place.display()));
    }
    Ok(path)
}

fn mode(metadata: &Metadata) -> Mode {
    Mode::from_raw_mode(metadata.mode())
}

#[test]
fn a_file_that_anyone_could_have_put_there_is_refused() {
    use std::os::unix::fs::PermissionsExt;
    let top = tempfile::tempdir().unwrap();
    let (folder, link) = (top.path().join("shared"), top.path().join("link"));
    let file = folder.join("file");
    fs::create_dir(&folder).and_then(|()| fs::write(&file, "")).unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    for (folder_mode, file_mode, is_trusted) in
        [(0o755, 0o644, true), (0o1777, 0o644, true), (0o777, 0o644, false), (0o755, 0o1666, false)]
    {
        for (path, mode) in [(&folder, folder_mode), (&file, file_mode)] {
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
        for path in [&file, &link] {
            assert_eq!(trusted_path(path).is_ok(), is_trusted, "{folder_mode:o} and {file_mode:o}");
        }
    }
}
