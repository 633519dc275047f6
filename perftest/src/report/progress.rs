//! The progress bar, which shows on standard error if that is a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::base::console;

/// The bar of one test run. The measuring threads move it once a second; dropping it clears it.
pub(super) struct Progress {
    bar: ProgressBar,
    done: Vec<u64>,
}

impl Progress {
    /// Makes a bar for `threads` that each run `iterations`. `None` means no end.
    pub(super) fn new(title: String, threads: usize, iterations: Option<u64>) -> Self {
        let target = match console::is_quiet() {
            true => ProgressDrawTarget::hidden(),
            false => ProgressDrawTarget::stderr(),
        };
        let template = match iterations {
            Some(_) => "{msg} [{wide_bar}] {percent:>3}% {elapsed}",
            None => "{msg} {spinner} {human_pos} iterations {elapsed}",
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = ProgressBar::with_draw_target(iterations, target);
        bar.set_style(style.progress_chars("=> "));
        bar.set_message(title);
        Self { bar, done: vec![0; threads] }
    }

    pub(super) fn advance(&mut self, thread: usize, iterations: u64) {
        self.done[thread] = iterations;
        self.bar.set_position(self.done.iter().sum::<u64>() / self.done.len() as u64);
    }

    pub(super) fn above<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}
