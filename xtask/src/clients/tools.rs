//! UCX's own tools and examples.

use std::process::Command;

use anyhow::Result;

use super::testbed::{TRANSPORTS, Testbed, proof};
use crate::process::Running;

pub(super) fn ours_find_their_plugins(testbed: &Testbed) -> Result<()> {
    let mut info = Command::new(testbed.path("ours/bin/ucx-info"));
    info.arg("-d");
    Running::start(info)?.expect(true, &["lib/ucx-rs/libuct_shm.so"])?;
    let mut flags = Command::new("pkg-config");
    flags
        .args(["--cflags", "--libs", "ucx >= 1.22"])
        .env("PKG_CONFIG_PATH", testbed.path("ours/lib/pkgconfig"));
    Running::start(flags)?.expect(true, &["ours/lib/pkgconfig/../../include", "-lucp"])
}

/// A script that was written for UCX finds our tools on its `PATH` under UCX's names.
pub(super) fn ours_have_ucxs_names(testbed: &Testbed) -> Result<()> {
    let mut script = Command::new("/bin/sh");
    script.args(["-ec", "ucx_info -d; ucx_perftest -l -t tag_lat -n 100"]);
    script.env("PATH", testbed.path("ours/libexec/ucx-rs"));
    Running::start(script)?.expect(true, &["ours/lib/ucx-rs/libuct_shm.so", "Final:"])
}

pub(super) fn examples(testbed: &Testbed) -> Result<()> {
    let build = |name: &str| {
        testbed.compile("gcc", &testbed.ucx("share/ucx/examples").join(name), &testbed.path("ours"))
    };
    let (hello, client_server) = (build("ucp_hello_world.c")?, build("ucp_client_server.c")?);
    for transport in TRANSPORTS {
        for mode in ["", "-w", "-f", "-b", "-s 1000000", "-e send", "-e recv", "-e keepalive"] {
            let (server, client) =
                (format!("-p PORT {mode}"), format!("-n 127.0.0.1 -p PORT {mode}"));
            if mode.starts_with("-e") {
                survive_a_death(testbed, &hello, [&server, &client], transport)?;
            } else {
                testbed
                    .pair(&hello, [&server, &client], transport, "UCP TEST SUCCESS")?
                    .expect(true, &[])?;
            }
        }
        for mode in ["stream", "tag", "am", "stream -v 5", "tag -s 1000000", "am -s 1000000 -v 3"] {
            let (server, client) =
                (format!("-p PORT -c {mode}"), format!("-a 127.0.0.1 -p PORT -c {mode}"));
            testbed.pair(&client_server, [&server, &client], transport, "received FIN")?;
        }
    }
    Ok(())
}

/// In these modes one side kills itself, and the other must notice and end.
fn survive_a_death(
    testbed: &Testbed,
    hello: &std::path::Path,
    sides: [&str; 2],
    transport: &str,
) -> Result<()> {
    let [server, client] = testbed.start_pair(hello, sides, transport)?;
    let outputs = [client.finish()?, server.finish()?].concat();
    anyhow::ensure!(
        outputs.contains("failure handler called") && outputs.contains(&proof(transport)),
        "{sides:?}: {outputs}"
    );
    Ok(())
}

pub(super) fn perftest_and_info(testbed: &Testbed) -> Result<()> {
    let tests = "tag_lat; tag_bw; tag_sync_lat; tag_sync_bw; ucp_put_lat; ucp_put_bw; ucp_get; ucp_add; \
        ucp_fadd; ucp_swap; ucp_cswap; stream_lat; stream_bw; ucp_am_lat; ucp_am_bw; \
        tag_bw -s 2000000; tag_lat -U -C; tag_bw -D iov,iov -s 100,5000; stream_lat -r recv_data; \
        ucp_am_bw -s 2000000 -H 40; tag_lat -I -E sleep; tag_lat -M multi; ucp_fadd -s 4";
    for transport in TRANSPORTS {
        for test in tests.split("; ") {
            let client = format!("127.0.0.1 -p PORT -n 200 -w 10 -t {test}");
            testbed
                .pair(&testbed.ucx("bin/ucx_perftest"), ["-p PORT", &client], transport, "Final:")?
                .expect(true, &[])?;
        }
        let info = testbed.start(
            testbed.ucx("bin/ucx_info"),
            "-p -w -e -m 1M -u artms -P intra",
            transport,
        )?;
        info.expect(
            true,
            &["UCP context of ucx-rs", "UCP worker", &proof(transport), "UCP memory"],
        )?;
    }
    Ok(())
}

/// `ucx_perftest` does not look at what a burst delivers, so a program of ours makes its calls.
pub(super) fn benchmark_calls(testbed: &Testbed) -> Result<()> {
    let program =
        testbed.compile("gcc", &Testbed::source("benchmark_calls.c"), &testbed.ucx(""))?;
    TRANSPORTS.into_iter().try_for_each(|transport| {
        let phrases = [&proof(transport), "every payload was right"];
        testbed.start(&program, "", transport)?.expect(true, &phrases)
    })
}

pub(super) fn io_demo(testbed: &Testbed) -> Result<()> {
    for (transport, mode) in TRANSPORTS.into_iter().flat_map(|it| [(it, ""), (it, "-A")]) {
        let common = format!("-q -d 16:512K -o read,write {mode}");
        let sides = [
            format!("{common} -p PORT"),
            format!("{common} -i 2000 -w 8 -c 1 -t 15 127.0.0.1:PORT"),
        ];
        testbed.pair(
            &testbed.ucx("bin/io_demo"),
            sides.each_ref().map(String::as_str),
            transport,
            "Client exit with status 'OK'",
        )?;
    }
    Ok(())
}
