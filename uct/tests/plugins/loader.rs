//! Loading plugins from files: the bad ones, the order of the search, and what the host provides.

use std::ffi::CString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use log::Level;
use ucs::config::{Config, Source};
use ucs::event::{Task, Wait};
use uct::transport::Transport;
use uct::{Device, Origin, Plugin, Result, abi};

use crate::support::{Folder, eventually, logged, probe, scan};

/// Checks that `bad` is refused for `reason` with one warning, and that a later file is used.
#[track_caller]
fn assert_skipped(bad: &Folder, reason: &str) {
    let good = Folder::with("probe", &probe());
    let plugin = scan(&[&bad.path, &good.path], &[]).unwrap().load("probe").unwrap();
    assert_eq!(plugin.origin(), &Origin::File(good.file.clone()));

    let error = scan(&[&bad.path], &[]).unwrap().load("probe").unwrap_err();
    let start = format!("skipped plugin {}: {reason}", bad.file.display());
    assert!(error.message().starts_with(&start), "{error}");
    let records = logged(bad.path.to_str().unwrap());
    let records: Vec<_> = records.iter().map(|record| (record.level, &*record.text)).collect();
    assert_eq!(records, [(Level::Warn, error.message())]);
}

/// A library whose entry point gives a table with this header, and nothing after it.
fn with_header(magic: u64, version: u32, size: usize) -> Folder {
    let source = format!(
        "#[repr(C)] pub struct Header(u64, u32, u32);
         #[unsafe(no_mangle)]
         pub extern \"C\" fn uct_plugin_probe() -> &'static Header {{
             &Header({magic}, {version}, {size})
         }}"
    );
    Folder::compiled("probe", &source)
}

#[test]
fn a_text_file_is_skipped() {
    let text = "INPUT(libuct_probe.so.1)\n".repeat(10);
    assert_skipped(&Folder::with("probe", text.as_bytes()), "it is not a whole shared library");
}

#[test]
fn an_empty_file_is_skipped() {
    assert_skipped(&Folder::with("probe", &[]), "it is not a whole shared library");
}

#[test]
fn a_truncated_library_is_skipped() {
    let whole = probe();
    for length in [10, 64, 5000, whole.len() / 2, whole.len() - 1] {
        let bad = Folder::with("probe", &whole[..length]);
        assert_skipped(&bad, "it is not a whole shared library");
    }
}

/// With no section table at its end, only the segments show that something is missing.
#[test]
#[cfg(target_pointer_width = "64")]
fn a_truncated_library_without_sections_is_skipped() {
    const SECTION_TABLE_OFFSET: std::ops::Range<usize> = 0x28..0x30;
    let mut start = probe()[..20_000].to_vec();
    start[SECTION_TABLE_OFFSET].fill(0);
    assert_skipped(&Folder::with("probe", &start), "it is cut short");
}

#[test]
fn a_foreign_library_is_skipped_before_its_constructor_runs() {
    let traces = Folder::new("none");
    let source = format!(
        "extern \"C\" fn construct() {{ std::fs::write({:?}, \"\").unwrap() }}
         #[used]
         #[unsafe(link_section = \".init_array\")]
         static CONSTRUCTOR: extern \"C\" fn() = construct;",
        traces.file
    );
    let bad = Folder::compiled("probe", &source);
    assert_skipped(&bad, "it is not a ucx-rs plugin: it lacks uct_plugin_probe");
    assert!(!traces.file.exists());
    // SAFETY: The library is the one above.
    unsafe { libloading::Library::new(&bad.file) }.unwrap();
    assert!(traces.file.exists(), "the constructor leaves no trace even when it runs");
}

#[test]
fn a_library_that_the_dynamic_linker_refuses_is_skipped() {
    let source = "unsafe extern \"C\" { safe fn missing_function() -> usize; }
                  #[unsafe(no_mangle)]
                  pub extern \"C\" fn uct_plugin_probe() -> usize { missing_function() }";
    let bad = Folder::compiled("probe", source);
    assert_skipped(&bad, "");
    assert!(logged(bad.path.to_str().unwrap())[0].text.contains("missing_function"));
}

#[test]
fn a_table_that_is_not_ours_is_skipped() {
    let reason = "its entry point gives no ucx-rs plugin table";
    assert_skipped(&with_header(!abi::MAGIC, abi::VERSION, size_of::<abi::Table>()), reason);
    let null = "#[unsafe(no_mangle)] pub extern \"C\" fn uct_plugin_probe() -> usize { 0 }";
    assert_skipped(&Folder::compiled("probe", null), reason);
}

#[test]
fn another_abi_is_skipped() {
    let (ours, our_size) = (abi::VERSION, abi::MIN_TABLE_SIZE);
    for (version, size) in [(ours + 1, our_size), (ours, 16)] {
        let reason = format!(
            "it has plugin ABI version {version} ({size} bytes), and this library needs version \
             {ours} ({our_size} bytes); rebuild it"
        );
        assert_skipped(&with_header(abi::MAGIC, version, size), &reason);
    }
}

#[test]
fn what_is_not_a_file_is_skipped() {
    let [directory, fifo, link] = [(); 3].map(|()| Folder::new("probe"));
    fs::create_dir(&directory.file).unwrap();
    assert_skipped(&directory, "it is not a regular file");

    let path = CString::new(fifo.file.as_os_str().as_bytes()).unwrap();
    // SAFETY: The path is a C string.
    assert_eq!(unsafe { libc::mkfifo(path.as_ptr(), 0o600) }, 0);
    assert_skipped(&fifo, "it is not a regular file");

    std::os::unix::fs::symlink("nowhere", &link.file).unwrap();
    assert_skipped(&link, "cannot read it: No such file");
}

#[test]
fn a_misnamed_file_gives_way_to_the_linked_transport() {
    struct Misnamed;

    impl Transport for Misnamed {
        const NAME: &'static str = "misnamed";

        type Domain = probe_plugin::ProbeDomain;

        fn devices(_: &dyn Source) -> Result<Vec<Device>> {
            Ok(Vec::new())
        }

        fn open(device: &str, _: &dyn Source) -> Result<Self::Domain> {
            Err(ucs::error!(NoDevice, "there is no {device}"))
        }
    }

    uct::export_plugin!(linked_misnamed, Misnamed);
    // SAFETY: `export_plugin!` made the entry point.
    let linked = unsafe { Plugin::linked(linked_misnamed) }.unwrap();
    let bad = Folder::with("misnamed", &probe());
    let plugin = scan(&[&bad.path], &[linked]).unwrap().load("misnamed").unwrap();
    assert_eq!((plugin.name(), plugin.origin()), ("misnamed", &Origin::Linked));
    let [record] = &logged(bad.path.to_str().unwrap())[..] else { panic!("not one warning") };
    let file = bad.file.display();
    assert_eq!(record.text, format!("skipped plugin {file}: its transport is called 'probe'"));
}

#[test]
fn the_first_file_wins_over_later_and_linked_ones() {
    let [first, second] = [Folder::with("probe", &probe()), Folder::with("probe", b"never read")];
    // SAFETY: `export_plugin!` made the entry point.
    let linked = unsafe { Plugin::linked(probe_plugin::uct_plugin_probe) }.unwrap();
    let plugin = scan(&[&first.path, &second.path], &[linked]).unwrap().load("probe").unwrap();
    assert_eq!(plugin.origin(), &Origin::File(first.file.clone()));
    assert!(logged(second.path.to_str().unwrap()).is_empty());
}

#[test]
fn only_files_that_are_named_like_plugins_are_listed() {
    let folder = Folder::with("listed_1", &[]);
    for name in ["libuct_.so", "libuct_listed_2.so.0", "uct_listed_3.so", "libuct_listed-4.so"] {
        fs::write(folder.path.join(name), "").unwrap();
    }
    let catalog = scan(&[&folder.path], &[]).unwrap();
    let names = catalog.names().filter(|name| name.is_empty() || name.contains("listed"));
    assert_eq!(names.collect::<Vec<_>>(), ["listed_1"]);
    let error = catalog.load("listed_2").unwrap_err();
    assert_eq!(error.message(), "there is no plugin called 'listed_2'");
}

#[test]
fn a_relative_folder_is_warned_of_and_not_searched() {
    let (good, other) = (Folder::with("absolute", &[]), Folder::with("relative", &[]));
    let root = "../".repeat(std::env::current_dir().unwrap().components().count());
    let relative = format!("{root}{}", other.path.display());
    assert!(Path::new(&relative).is_dir());
    let catalog = scan(&[&good.path, Path::new(&relative)], &[]).unwrap();
    let names = catalog.names().filter(|name| ["absolute", "relative"].contains(name));
    assert_eq!(names.collect::<Vec<_>>(), ["absolute"]);
    let [record] = &logged(&relative)[..] else { panic!("not one warning") };
    assert!(record.text.contains("is relative to the working directory"), "{record:?}");
}

#[test]
fn a_missing_folder_is_warned_of_and_the_next_is_searched() {
    let good = Folder::with("probe", &probe());
    let missing = good.path.join("missing");
    let plugin = scan(&[&missing, &good.path], &[]).unwrap().load("probe").unwrap();
    assert_eq!(plugin.origin(), &Origin::File(good.file.clone()));
    let [record] = &logged(missing.to_str().unwrap())[..] else { panic!("not one warning") };
    assert!(record.text.starts_with("UCX_PLUGIN_PATH: cannot read"), "{record:?}");
}

#[test]
fn a_loaded_plugin_has_the_hosts_settings_and_log_and_its_panic_is_an_error() {
    let folder = Folder::with("probe", &probe());
    let plugin = scan(&[&folder.path], &[]).unwrap().load("probe").unwrap();
    let [setting] = plugin.settings() else { panic!("{:?}", plugin.settings()) };
    assert_eq!((setting.name, setting.default), ("PROBE_GREETING", "hello"));

    let error = plugin.devices(Config::default().set("PROBE_GREETING", "ahoy")).unwrap_err();
    assert_eq!(error.message(), "the transport panicked: ahoy is all that I can say");
    // The other record is below the host's level.
    let [record] = &logged("ahoy")[..] else { panic!("{:?}", logged("ahoy")) };
    assert_eq!((record.level, &*record.target), (Level::Info, "probe_plugin"));
    assert_eq!(record.text, "ahoy");
}

#[test]
fn a_loaded_plugin_runs_tasks_on_the_hosts_service_thread() {
    /// This task never finishes, so the service thread stays the same.
    struct HostTask;

    impl Task for HostTask {
        fn run(&mut self, _: Instant) -> Option<Wait> {
            ucs::log_info!("the host's own work");
            Some(Wait::default())
        }
    }

    let folder = Folder::with("probe", &probe());
    let plugin = scan(&[&folder.path], &[]).unwrap().load("probe").unwrap();
    let _own = ucs::event::spawn(HostTask).unwrap();
    let domain = plugin.open("task", &Config::default()).unwrap();
    eventually("both tasks", || logged("task run").len() == 3 && logged("own work").len() == 1);
    let service = logged("own work")[0].thread;
    assert!(logged("task run").iter().all(|record| record.thread == service));

    assert!(logged("task dropped").is_empty());
    drop(domain);
    assert_eq!((logged("task run").len(), logged("task dropped").len()), (3, 1));
}

#[test]
fn a_table_that_ends_before_the_newest_function_loads() {
    /// The probe's table, cut off where the first release's ended.
    extern "C" fn entry() -> *const abi::Table {
        let table = Vec::leak(vec![0u64; abi::MIN_TABLE_SIZE / 8]);
        // SAFETY: The probe's table is at least that long.
        unsafe {
            table.as_mut_ptr().copy_from(probe_plugin::uct_plugin_probe().cast(), table.len())
        };
        table[1] = u64::from(abi::VERSION) | (abi::MIN_TABLE_SIZE as u64) << 32;
        table.as_ptr().cast()
    }
    // SAFETY: The table is the probe's.
    let domain = unsafe { Plugin::linked(entry) }.unwrap().open("", &Config::default()).unwrap();
    // SAFETY: The call fails before it touches the address.
    let error =
        unsafe { domain.allocate_over(1, uct::Access::all(), std::ptr::NonNull::dangling()) };
    assert_eq!(error.unwrap_err().status(), ucs::Status::Unsupported);
}
