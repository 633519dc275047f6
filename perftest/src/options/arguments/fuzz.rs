//! Fuzzing of batch files, and of the tests that their lines make.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use std::path::Path;
use std::sync::LazyLock;

use clap::Parser;
use ucp::{Config, Context};
use ucx_fuzzing::{Input, assert_printable};

use super::Arguments;
use super::batch::{Batch, BatchFile};
use crate::options::parameters::{MAX_SEGMENTS, Parameters};
use crate::options::selection::Selection;

const WITH_NUMBER: &[&str] =
    &["-s ", "-s", "-n ", "-w ", "-O ", "-T ", "-R ", "-i ", "-W ", "-H ", "--sweep=1:", "-s 3,4:"];

const WHOLE: &[&str] = &[
    "-t am_bw",
    "-t put_lat",
    "-t ucp_fadd",
    "-t stream_bw",
    "-t get",
    "-t ucp_am_lat",
    "-D zcopy",
    "-D iov,iov",
    "-D shortiov",
    "-x shm",
    "-d lo",
    "-M multi",
    "-E sleep",
    "-r recv_data",
    "-m host,cuda",
    "-A signal",
    "-e",
    "-e peer",
    "-enone",
    "-lVoq",
    "-BzIyCU",
    "--safe-api",
    "# note",
];

const ODD: &[&str] = &[
    "-", "--", " ", "=", "e", "K", ",", ":", "-x", "-t", "-f", "-h", "-b", "--json", "\u{1b}",
    "\u{feff}",
];

/// The body of the target `batch_file`.
pub fn fuzz_batch(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let parse = |_| BatchFile::parse(Path::new("file"), &ucs::config::decode(&file(&mut input)));
    let files = (0..1 + usize::from(bytes.len() % 4 == 3)).map(parse).collect();
    let command_line = ["ucx-perftest", "-t", "tag_bw"];
    let batch = Result::and_then(files, |files| {
        Batch::new(&Arguments::parse_from(command_line), command_line.map(Into::into).into(), files)
    });
    let Ok(batch) = batch.map_err(assert_printable) else { return };
    // A job whose flags do not parse together ends the process.
    for job in batch.jobs().take(4) {
        assert!(job.names.join("/").chars().count() <= batch.widest_name());
        job.names.iter().for_each(assert_printable);
        let parameters = job.flags.parameters(job.flags.test.unwrap(), |_, _| {});
        parameters.map_err(assert_printable).iter().for_each(check_parameters);
    }
}

fn file(input: &mut Input<'_>) -> Vec<u8> {
    let mut text = Vec::new();
    for _ in 0..=input.below(2) {
        text.extend(if input.one_in(16) { input.text(ODD, 2) } else { b"name".into() });
        for _ in 0..input.below(6) {
            text.push(b' ');
            match input.below(8) {
                0..4 => text.extend(input.pick(WHOLE).bytes()),
                4..7 => {
                    text.extend(format!("{}{}", input.pick(WITH_NUMBER), input.number()).bytes())
                }
                _ => {}
            }
            if input.one_in(10) {
                text.extend(input.text(ODD, 3));
            }
        }
        text.extend(input.pick(&["\n", "\r\n"]).bytes());
    }
    text
}

static CONTEXT: LazyLock<Context> = LazyLock::new(|| {
    let mut config = Config::default();
    config.set("TLS", "self,sm,tcp").set("NET_DEVICES", "lo").set("LOG_LEVEL", "error");
    Context::builder().config(config).build().unwrap()
});

/// Checks that valid parameters fit their buffers, and stay within the command line's limits.
pub(crate) fn check_parameters(parameters: &Parameters) {
    let Ok(length) = parameters.validate().map_err(assert_printable) else { return };
    assert!(parameters.sizes.len() <= 64 && parameters.segments.len() <= MAX_SEGMENTS);
    for &size in &parameters.sizes {
        let segments = parameters.segments(size).unwrap();
        assert!(size <= segments.span() && segments.span() <= length);
        assert!(segments.last_byte() < length);
        if segments.span() <= 4096 {
            let original: Vec<_> = (0..segments.span()).map(|place| place as u8).collect();
            let mut slot = original.clone();
            segments.spread(&mut slot);
            segments.compact(&mut slot);
            assert_eq!(slot[..size], original[..size]);
        }
    }
    let _ = Selection::new(&CONTEXT, parameters).map_err(assert_printable);
}

#[test]
fn any_file_is_refused_or_makes_tests() {
    ucx_fuzzing::check(500, 100, fuzz_batch);
}
