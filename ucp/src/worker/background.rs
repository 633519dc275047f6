//! A thread that progresses a worker while its program does not.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use ucs::OsContext;

use super::shared::WeakShared;
use super::sleepers::Sleeper;
use super::wait::unparker;
use super::{Shared, Worker};
use crate::Result;
use crate::mode::Multi;

/// How long the thread stays away after the program has progressed. It doubles from the first.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);

impl Worker<Multi> {
    /// Starts a thread that serves the worker's peers whenever the program has not progressed for a few
    /// milliseconds, until the worker is dropped. Handlers then run on that thread too, which outlives
    /// their panics. It sleeps while there is no work.
    pub fn progress_in_background(&self) -> Result<()> {
        self.shared.peek()?;
        let worker = self.shared.downgrade();
        Ok(ucs::spawn_thread(move || run(&worker)).or_cannot("start a thread")?)
    }

    /// Runs `action` while no other thread can use the worker. Handlers run under the same lock, so
    /// what the two share needs no order of locks.
    #[inline]
    pub fn exclusively<R>(&self, action: impl FnOnce() -> R) -> Result<R> {
        let _lock = self.shared.cell.lock()?;
        Ok(action())
    }
}

enum Step {
    Pause,
    Again,
    Sleep,
}

/// The thread holds the worker's state only during a step, so it keeps nothing alive.
fn run(worker: &WeakShared) {
    let mut pause = FIRST_PAUSE;
    while let Some(step) = worker.upgrade().and_then(|shared| step(&shared).ok()) {
        match step {
            Step::Pause => thread::sleep(pause),
            Step::Again => {}
            Step::Sleep => thread::park(),
        }
        pause = if let Step::Pause = step { LONGEST_PAUSE.min(2 * pause) } else { FIRST_PAUSE };
    }
}

fn step(shared: &Shared<Multi>) -> Result<Step> {
    if shared.has_progressed.swap(false, Relaxed) {
        return Ok(Step::Pause);
    }
    let _lock = shared.cell.lock()?;
    shared.cell.sleepers.remove(Sleeper::Background);
    let is_busy = shared.progress_past_panics();
    shared.has_progressed.store(false, Relaxed);
    let mut engine = shared.peek()?;
    engine.live_wireup()?;
    Ok(match !is_busy && shared.register_sleeper(&mut engine, Sleeper::Background, &unparker()) {
        true => Step::Sleep,
        // A process that is out of descriptors has nothing to sleep on.
        false if !is_busy && shared.wakeup_task.get().is_none() => Step::Pause,
        false => Step::Again,
    })
}
