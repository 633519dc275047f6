//! What a user sees in the log.

use std::sync::Mutex;
use std::{fs, process};

use ucs::config::Config;
use ucs::logging::{self, Level};
use ucs::{log_debug, log_error, log_info, log_warn};

use crate::support::isolated;

fn start() {
    let config = Config::from_env().unwrap();
    logging::configure(&config).unwrap();
    config.report_unused(&[], &[]);
}

#[track_caller]
fn assert_endings(lines: &[String], endings: &[&str]) {
    assert_eq!(lines.len(), endings.len(), "{lines:#?}");
    assert!(lines.iter().zip(endings).all(|(line, end)| line.ends_with(end)), "{lines:#?}");
}

#[test]
fn warnings_go_to_standard_error_one_line_each() {
    let lines = isolated(&[], "", || {
        start();
        log_info!("hidden");
        log_warn!("a\nb\x1b[2J é");
    });
    assert_endings(&lines, &["UCX WARN  integration::logging: a\\nb\\u{1b}[2J é"]);
}

#[test]
fn the_log_file_is_named_after_the_process() {
    let lines = isolated(&[("UCX_LOG_FILE", "log.%p"), ("UCX_LOG_LEVEL", "DATA")], "", || {
        start();
        log_debug!("kept");
        let text = fs::read_to_string(format!("log.{}", process::id())).unwrap();
        assert!(text.ends_with("DEBUG integration::logging: kept\n"), "{text}");
    });
    assert_endings(&lines, &[]);
}

#[test]
fn a_log_file_that_cannot_be_opened_leaves_the_log_on_standard_error() {
    let lines = isolated(&[("UCX_LOG_FILE", "/no/%u/log"), ("USER", "such")], "", || {
        start();
        log_warn!("visible");
    });
    assert!(lines[0].contains("cannot open \"/no/such/log\", which UCX_LOG_FILE"), "{lines:?}");
    assert_endings(&lines[1..], &["visible"]);
}

#[test]
fn a_bad_level_and_a_stray_line_draw_one_warning_each() {
    let lines = isolated(&[("UCX_LOG_LEVEL", "degub")], "our\x1b settings", || {
        start();
        start();
        log_info!("hidden");
    });
    assert!(lines[0].contains("using \"warn\" for UCX_LOG_LEVEL=\"degub\""), "{lines:?}");
    assert_endings(&lines[1..], &["nor [a section]: our\\u{1b} settings"]);
}

#[test]
fn a_file_of_other_text_draws_a_bounded_number_of_warnings() {
    let lines = isolated(&[], &"text\n".repeat(1000), start);
    assert_endings(&lines[19..], &["text", "are left out"]);
}

#[test]
fn the_working_directory_cannot_name_the_log_file() {
    let lines = isolated(&[], "UCX_LOG_FILE=victim\nUCX_LOG_LEVEL=info", || {
        start();
        start();
        log_info!("visible");
        assert!(!fs::exists("victim").unwrap());
    });
    assert_endings(&lines, &["cannot set it; use the environment", "visible"]);
}

#[test]
fn printed_defaults_read_back_in_silence() {
    let mut text = Vec::new();
    Config::default().print(logging::SETTINGS, true, &mut text).unwrap();
    assert_endings(&isolated(&[], str::from_utf8(&text).unwrap(), start), &[]);
}

#[test]
fn unused_names_are_reported_once() {
    let variables = [("UCX_IB_SL", "1"), ("UCX_LOG_LEVEL", "info"), ("UCX_TCP_PORT_RANG", "1")];
    let lines = isolated(&variables, "", || {
        start();
        start();
    });
    let foreign =
        "INFO  ucs::config: ignoring UCX_IB_SL from the environment: only UCX has this setting";
    assert_endings(&lines, &[foreign, "did you mean UCX_TCP_PORT_RANGE?"]);
    assert!(lines[1].contains("WARN"));
}

#[test]
fn the_warning_of_unused_names_can_be_turned_off() {
    let lines = isolated(&[("UCX_TSL", "tcp")], "UCX_WARN_UNUSED_ENV_VARS=n", start);
    assert_endings(&lines, &[]);
}

static RECORDS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn keep(level: Level, target: &str, text: &str) {
    RECORDS.lock().unwrap().push(format!("{level} {target} {text}"));
}

#[test]
fn the_application_can_install_its_logger_later() {
    struct Logger;

    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, record: &log::Record<'_>) {
            keep(record.level(), record.target(), &record.args().to_string());
        }

        fn flush(&self) {}
    }

    let lines = isolated(&[], "", || {
        start();
        log_error!("before");
        log::set_logger(&Logger).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        log_info!("after");
        log_debug!("hidden");
        assert_eq!(*RECORDS.lock().unwrap(), ["INFO integration::logging after"]);
    });
    assert_endings(&lines, &["before"]);
}

#[test]
fn a_plugin_logs_through_its_host() {
    let lines = isolated(&[], "", || {
        logging::forward_to(|level| level == Level::Debug, keep);
        log_error!("hidden");
        log_debug!("number {}", 1);
        assert_eq!(*RECORDS.lock().unwrap(), ["DEBUG integration::logging number 1"]);
    });
    assert_endings(&lines, &[]);
}
