//! Gathering settings from the files and the environment.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::machine::Property;
use super::{Assignment, Config, file};
use crate::{Result, library_folder};

const FILE_NAME: &str = "ucx.conf";
const LARGEST_FILE: u64 = 1 << 20;

impl Config {
    /// Reads `ucx.conf` in `/etc/ucx`, in `../etc/ucx` beside the library, in `$HOME`, in
    /// `$UCX_CONFIG_DIR` and in the working directory, and then the environment. Later ones win.
    ///
    /// The files beside the library and in the working directory are ignored, with a warning, if another
    /// user could have written them.
    pub fn from_env() -> Result<Self> {
        Self::with_prefix("")
    }

    /// Like [`Config::from_env`], but with the prefix `APP`, `APP_UCX_X` overrides `UCX_X`.
    pub fn with_prefix(prefix: &str) -> Result<Self> {
        let named = |variable| env::var_os(variable).filter(|path| !path.is_empty());
        let folders = [
            Some("/etc/ucx".into()),
            installed_folder(),
            named("HOME").map(PathBuf::from),
            named("UCX_CONFIG_DIR").map(PathBuf::from),
        ];
        let folders: Vec<_> = folders.into_iter().flatten().collect();
        Ok(load(prefix, &folders, env::current_dir().ok().as_deref(), env::vars_os()))
    }
}

fn installed_folder() -> Option<PathBuf> {
    Some(library_folder()?.parent()?.join("etc/ucx"))
}

fn load(
    prefix: &str,
    trusted_folders: &[PathBuf],
    working_directory: Option<&Path>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> Config {
    let mut loader = Loader::default();
    let installed = installed_folder();
    for folder in trusted_folders {
        match installed.as_ref() == Some(folder) {
            true => loader.read_found_file(&folder.join(FILE_NAME), true),
            false => loader.read_file(&folder.join(FILE_NAME), true),
        }
    }
    if let Some(folder) = working_directory {
        // The working directory's file is trusted if that is a trusted folder, such as `$HOME`.
        let is_same = |other| fs::canonicalize(other).is_ok_and(|other| other == folder);
        match trusted_folders.iter().filter(|&it| Some(it) != installed.as_ref()).any(is_same) {
            true => loader.read_file(&folder.join(FILE_NAME), true),
            false => loader.read_found_file(&folder.join(FILE_NAME), false),
        }
    }
    for (name, value) in environment {
        let value = value.to_string_lossy().into_owned();
        let assignment = Assignment { value, origin: "the environment".into(), trusted: true };
        loader.found.push((name.to_string_lossy().into_owned(), assignment));
    }
    loader.select(prefix.trim_end_matches('_'))
}

#[derive(Default)]
pub(super) struct Loader {
    /// The assignments with their full names, lowest precedence first.
    found: Vec<(String, Assignment)>,
    warnings: Vec<String>,
}

impl Loader {
    /// Reads a file in a folder that the user has not named, unless it may be a stranger's.
    fn read_found_file(&mut self, path: &Path, trusted: bool) {
        match path.is_file().then(|| crate::trusted_path(path)) {
            Some(Ok(path)) => self.read_file(&path, trusted),
            Some(Err(error)) => self.warnings.push(format!("ignoring {}: {error}", path.display())),
            None => {}
        }
    }

    fn read_file(&mut self, path: &Path, trusted: bool) {
        // Opening a pipe of that name would block.
        if !path.is_file() {
            return;
        }
        let shown = path.display().to_string();
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
        let flaw = match read {
            Ok(size) if size as u64 > LARGEST_FILE => "is over 1 MiB".to_owned(),
            Ok(_) => return self.read_bytes(&shown, &bytes, trusted),
            Err(error) => format!("cannot be read: {error}"),
        };
        self.warnings.push(format!("ignoring {shown}, which {flaw}"));
    }

    pub(super) fn read_bytes(&mut self, shown: &str, bytes: &[u8], trusted: bool) {
        let text = file::decode(bytes);
        for line in file::parse(shown, &text, Property::of_this_machine, &mut self.warnings) {
            let (value, origin) = (line.value.into(), format!("{shown}:{}", line.number));
            self.found.push((line.name.into(), Assignment { value, origin, trusted }));
        }
    }

    /// Keeps the names that start with `UCX_`. Those with the application's prefix override them.
    pub(super) fn select(self, prefix: &str) -> Config {
        let mut config = Config { warnings: self.warnings, ..Config::default() };
        let application = format!("{prefix}_UCX_");
        let mut overrides = Vec::new();
        for (full_name, mut assignment) in self.found {
            if let Some(name) = full_name.strip_prefix(&application).filter(|_| !prefix.is_empty())
            {
                assignment.origin += &format!(" (as {full_name})");
                overrides.push((name.to_owned(), assignment));
            } else if let Some(name) = full_name.strip_prefix("UCX_") {
                config.assignments.entry(name.to_owned()).or_default().push(assignment);
            }
        }
        for (name, assignment) in overrides {
            config.assignments.entry(name).or_default().push(assignment);
        }
        config
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;
    use std::os::unix::fs::PermissionsExt;

    use tempfile::TempDir;

    use super::*;
    use crate::config::{Setting, Source};

    const PATH: Setting<String> = Setting::new("PATH", "default", "").trusted();

    fn folder_with(text: &str) -> (TempDir, PathBuf) {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(FILE_NAME), text).unwrap();
        let path = folder.path().canonicalize().unwrap();
        (folder, path)
    }

    fn variables<const N: usize>(pairs: [(&str, &str); N]) -> [(OsString, OsString); N] {
        pairs.map(|(name, value)| (name.into(), value.into()))
    }

    #[test]
    fn later_places_win() {
        let (_keep, system) = folder_with("UCX_A=system\nUCX_B=system\nUCX_C=system\nUCX_D=system");
        let (_keep, home) = folder_with("UCX_B=home\nUCX_C=home\nUCX_D=home");
        let (_keep, here) = folder_with("\nUCX_C=here\nUCX_D=here");
        let folders = [system, "/no/such/folder".into(), home];
        let config = load("", &folders, Some(&here), variables([("UCX_D", "variable")]));
        let entries = ["A", "B", "C", "D"].map(|name| config.lookup(name).unwrap());
        assert_eq!(entries.map(|entry| entry.value), ["system", "home", "here", "variable"]);
        assert_eq!(entries[2].origin, format!("{}/ucx.conf:2", here.display()));
    }

    #[test]
    fn only_the_applications_own_prefix_overrides() {
        let environment = variables([("APP_UCX_A", "1"), ("UCX_A", "2"), ("OTHER_UCX_A", "3")]);
        for (prefix, value) in [("APP", "1"), ("APP_", "1"), ("", "2"), ("THIRD", "2")] {
            let config = load(prefix, &[], None, environment.clone());
            assert_eq!(config.lookup("A").unwrap().value, value);
        }
    }

    #[test]
    fn the_working_directory_neither_sets_nor_hides_a_trusted_setting() {
        let (_keep, home) = folder_with("UCX_PATH=home");
        let (_keep, here) = folder_with("UCX_PATH=here\nAPP_UCX_PATH=here");
        let read =
            |trusted: &Path| PATH.read(&load("APP", &[trusted.into()], Some(&here), [])).unwrap();
        assert_eq!(read(Path::new("/no/such/folder")), "default");
        assert_eq!(read(&home), "home");
        assert_eq!(read(&here), "here");
    }

    #[test]
    fn bytes_that_are_not_utf8_fail_only_their_own_setting() {
        let bad = || OsString::from_vec(vec![b'a', 0xff]);
        let config = load("", &[], None, [(bad(), bad()), ("UCX_PATH".into(), bad())]);
        assert!(PATH.read(&config).unwrap_err().message().contains("not UTF-8"));
    }

    #[test]
    fn a_name_without_ucx_is_remarked_on() {
        let (_keep, here) = folder_with("TLS=tcp\nAPP_UCX_TLS=tcp");
        let config = load("", &[], Some(&here), []);
        assert!(matches!(&config.warnings[..], [only] if only.ends_with("[a section]: TLS=tcp")));
    }

    #[test]
    fn a_file_in_a_shared_working_directory_is_ignored() {
        let (_keep, here) = folder_with("UCX_A=1");
        fs::set_permissions(&here, fs::Permissions::from_mode(0o777)).unwrap();
        let config = load("", &[], Some(&here), []);
        assert!(config.warnings[0].ends_with("written by anyone") && config.lookup("A").is_none());
    }

    #[test]
    fn a_huge_file_is_ignored() {
        let (_keep, here) = folder_with(&"UCX_A=1\n".repeat(1 << 18));
        let config = load("", &[], Some(&here), []);
        assert!(config.warnings[0].ends_with("over 1 MiB") && config.lookup("A").is_none());
    }
}
