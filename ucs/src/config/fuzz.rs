//! Fuzzing of the values of settings, and of `ucx.conf`.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use std::fmt::Debug;
use std::time::Duration;

use ucx_fuzzing::{Input, assert_printable};

use super::load::Loader;
use super::{Auto, Config, Description, Keyed, PortRange, Setting, Size, Value, choices, ucx};
use crate::Status;

choices! {
    enum Colour { Red = "red", Green = "green" | "verdant" }
}

const VALUES: &[&str] = &[
    "1", "0", ".", "e", "-", "+", " ", "k", "M", "T", "iB", "b", "ms", "ns", "inf", "nan", "auto",
    "intra:", "inter:", ",", "yes", "gren", "red", "\t", "é", "^", "all", "0x", "Gbps",
];

/// One of UCX's settings for each grammar that does more than compare words.
const UCX_SETTINGS: &str = "TLS PLUGIN_PATH NUM_EPS MAX_RNDV_RAILS IB_PKEY MULTI_PATH_RATIO RNDV_THRESH \
    KEEPALIVE_INTERVAL BCOPY_BW TCP_PORT_RANGE RX_MPOOL_SIZES";

const PIECES: &[&str] = &[
    "a", "a", " ", " ", "=", "#", ";", "\"", "'", "[", "]", "*", "\\", "\r", "\t", "\u{1b}",
    "\u{85}",
];

const STARTS: &[&str] = &[
    "UCX_A=",
    "UCX_A=",
    "UCX_B = ",
    "export UCX_B=",
    "APP_UCX_A=",
    "UCX_",
    "CPU vendor=",
    "[a]",
    "#",
    "",
];

const KNOWN: [Description; 2] = [
    Setting::<String>::new("A", "", "One.").description(),
    Setting::<String>::new("B", "b", "Another.").description(),
];

/// The body of the target `config_values`.
pub fn fuzz_values(bytes: &[u8]) {
    let text = &Input::new(bytes).string(VALUES, 5);
    read::<bool>(text);
    read::<Colour>(text);
    read::<String>(text);
    read::<Duration>(text);
    if let Some(number) = read::<u32>(text).filter(|&number| number < u32::MAX) {
        assert_eq!(read(text), Some(number as usize));
        assert_eq!(read(text), Some(Size(number as usize)));
    }
    assert!(read::<f64>(text).is_none_or(f64::is_finite));
    assert!(read::<PortRange>(text).is_none_or(|range| range.first <= range.last));
    for name in UCX_SETTINGS.split(' ') {
        let (scope, grammar) = ucx::ucx_setting(name).unwrap();
        let modified =
            Config::default().modify_as_ucx::<crate::Error>(name, text, |_| unreachable!());
        let is_accepted = grammar.read(text).is_some() || scope == ucx::Scope::Transport;
        assert_eq!(modified.map_err(assert_printable).is_ok(), is_accepted, "{name}={text}");
    }
    let keyed = read::<Keyed<Auto<Size>>>(text);
    if let Some(size) = read::<Size>(text) {
        assert_eq!(size.to_string().parse(), Ok(size));
        assert_eq!(keyed, Some(Keyed { intra: Auto::Set(size), inter: Auto::Set(size) }));
    }
}

fn read<T: Value + Debug + PartialEq>(text: &str) -> Option<T> {
    let read = |text: &str| Setting::<T>::new("X", "", "").read(Config::default().set("X", text));
    let value = read(text).map_err(|error| {
        assert!(error.status() == Status::InvalidParam && error.message().ends_with(T::SYNTAX));
        assert_printable(error);
    });
    assert_eq!(value.as_ref().ok(), read(&format!(" {text}\t")).as_ref().ok());
    value.ok()
}

/// The body of the target `config_file`.
pub fn fuzz_file(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let mut file = Vec::new();
    for _ in 0..=input.below(4) {
        file.extend(input.pick(STARTS).bytes());
        file.extend(input.text(PIECES, 6));
        file.extend(input.pick(&["\n", "\r\n"]).bytes());
    }
    if input.one_in(8) {
        let text = format!("\u{feff}{}", String::from_utf8_lossy(&file));
        let order = input.pick(&[u16::to_le_bytes as fn(_) -> _, u16::to_be_bytes]);
        file = input.mutate(&text.encode_utf16().flat_map(order).collect::<Vec<_>>());
    }
    let config = load(&file);
    config.assignments.values().flatten().for_each(|it| assert!(!it.value.contains(['\n', '\r'])));

    let mut printed = Vec::new();
    config.print(&KNOWN, input.one_in(2), &mut printed).unwrap();
    let again = load(&printed);
    assert_eq!(again.warnings, [""; 0]);
    for setting in &KNOWN {
        let value = config.in_force(setting).value.trim();
        if super::file::quote(value).is_some() {
            assert_eq!(again.in_force(setting).value, value);
        }
    }
}

fn load(bytes: &[u8]) -> Config {
    let mut loader = Loader::default();
    loader.read_bytes("ucx.conf", bytes, true);
    loader.select("APP")
}

#[test]
fn values_of_each_type_are_checked() {
    ucx_fuzzing::check(5000, 30, fuzz_values);
}

#[test]
fn any_file_reads_back() {
    ucx_fuzzing::check(5000, 100, fuzz_file);
}
