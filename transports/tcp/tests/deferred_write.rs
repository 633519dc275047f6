//! An untracked frame that the kernel takes only in part is finished by the service thread.
//!
//! The conformance suite checks that such messages arrive. This test checks that the suite reaches
//! that case, by watching for the thread, so it must be the only test in its process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use uct::Plugin;
use uct::conformance::{Subject, flow};

fn service_thread_exists() -> bool {
    let is_service = |name: String| name.trim() == "ucx-service";
    let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.any(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(is_service))
}

#[test]
fn a_full_socket_hands_the_rest_of_a_frame_to_the_service_thread() {
    // SAFETY: `export_plugin!` made the entry point.
    let plugin = unsafe { Plugin::linked(uct_tcp::uct_plugin_tcp) }.unwrap();
    let subject = Subject::new(plugin, "lo", &[]);
    assert!(!service_thread_exists());

    let seen = AtomicBool::new(false);
    thread::scope(|scope| {
        // Whether a flood ends inside a frame is up to the kernel. It nearly always does.
        let rule = scope.spawn(|| {
            for _ in (0..20).take_while(|_| !seen.load(Ordering::Relaxed)) {
                flow::untracked_needs_no_more_calls(&subject);
            }
        });
        while !rule.is_finished() {
            seen.fetch_or(service_thread_exists(), Ordering::Relaxed);
            thread::sleep(Duration::from_millis(1));
        }
    });
    assert!(seen.into_inner(), "no frame was left to the service thread");
}
