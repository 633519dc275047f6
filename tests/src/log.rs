//! Reading what the library has logged.

use tempfile::NamedTempFile;

/// A file for `UCX_LOG_FILE`. The setting holds for the whole process.
pub struct Log(NamedTempFile);

impl Log {
    /// Makes an empty file.
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self(NamedTempFile::new().unwrap())
    }

    /// The setting that sends the log here.
    pub fn setting(&self) -> (&str, &str) {
        ("LOG_FILE", self.0.path().to_str().unwrap())
    }

    /// The number of times that `phrase` has been logged.
    pub fn count(&self, phrase: &str) -> usize {
        std::fs::read_to_string(self.0.path()).unwrap().matches(phrase).count()
    }

    /// Checks that there is one line for each of `warnings`, and that it holds those phrases.
    #[track_caller]
    pub fn expect(&self, warnings: &[&[&str]]) {
        let text = std::fs::read_to_string(self.0.path()).unwrap();
        let has = |(line, phrases): (&str, &&[&str])| phrases.iter().all(|it| line.contains(it));
        assert!(
            text.lines().count() == warnings.len() && text.lines().zip(warnings).all(has),
            "{text}"
        );
    }
}
