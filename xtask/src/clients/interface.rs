//! Compares our header and library with UCX's own.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::testbed::{TRANSPORTS, Testbed, proof};
use crate::header::Header;
use crate::process::{Running, on_loopback, output, root};

/// Uses of the macros that take arguments.
const EXPRESSIONS: &str = "ucp_dt_make_contig(12); ucp_dt_make_iov(); ucp_dt_make_sgl(); \
    UCP_VERSION(3, 4); UCS_BIT(40); UCS_MASK(5); UCS_PTR_BYTE_OFFSET(100, -4); \
    UCS_PTR_BYTE_DIFF(9, 4); UCS_IS_LINK_ERROR(-41); UCS_IS_ENDPOINT_ERROR(-41)";

/// The functions that the library exports and UCX's `ucp.h` does not declare itself.
const OUTSIDE_THE_HEADER: &str = "ucs_status_string ucs_log_dispatch ucp_device_counter_init \
    ucp_device_counter_read ucp_device_get_mem_list_length ucp_device_local_mem_list_create \
    ucp_device_mem_list_release ucp_device_remote_mem_list_create";

/// A generated program prints every size, offset and constant, built once with each header. It also
/// repeats our prototypes, so one that differs from UCX's does not compile.
pub(super) fn matches_ucx(testbed: &Testbed) -> Result<()> {
    let header = Header::generate()?;
    let mut values: Vec<_> =
        header.constants().chain(EXPRESSIONS.split("; ")).map(String::from).collect();
    for check in ["IS_ERR", "IS_PTR", "STATUS"] {
        values.extend([-101, -100, -1, 0, 1].map(|it| format!("UCS_PTR_{check}((void *){it})")));
    }
    values.extend(header.scalars().map(|name| format!("sizeof({name})")));
    for (name, fields) in header.structures() {
        values.extend([format!("sizeof({name})"), format!("__alignof__({name})")]);
        for field in fields {
            values.extend([
                format!("offsetof({name}, {field})"),
                format!("sizeof((({name} *)0)->{field})"),
            ]);
        }
    }
    let mut probe = "#include <ucp/api/ucp.h>\n#ifndef __cplusplus\n".to_owned();
    header.functions().try_for_each(|function| writeln!(probe, "{}", function.prototype))?;
    probe += "#endif\n#define SHOW(...) printf(\"%s = %lld\\n\", #__VA_ARGS__, (long long)(__VA_ARGS__));\n";
    probe += &format!("int main(void) {{\nSHOW({})\n}}\n", values.join(")\nSHOW("));
    fs::write(testbed.path("probe.c"), probe)?;

    let run = |compiler, tree| {
        output(Command::new(testbed.compile(compiler, &testbed.path("probe.c"), tree)?))
    };
    let (our_tree, their_tree) = (testbed.path("ours"), testbed.ucx(""));
    let theirs = run("gcc", &their_tree)?;
    ensure!(values.len() > 600 && theirs.lines().count() == values.len(), "the probe is short");
    for compiler in ["gcc", "g++"] {
        for (ours, theirs) in run(compiler, &our_tree)?.lines().zip(theirs.lines()) {
            ensure!(ours == theirs, "with {compiler}, ours has {ours} and UCX's {theirs}");
        }
    }
    Ok(())
}

pub(super) fn exports_the_interface(testbed: &Testbed) -> Result<()> {
    let mut preprocess = Command::new("gcc");
    preprocess
        .args(["-E", "-P", "-I"])
        .args([testbed.ucx("include"), testbed.ucx("include/ucp/api/ucp.h")]);
    let theirs = output(preprocess)?;
    let is_part = |c: char| c.is_alphanumeric() || c == '_';
    let called = theirs.split('(').filter_map(|text| text.rsplit(|c| !is_part(c)).next());
    let mut functions: BTreeSet<_> = called.filter(|name| name.starts_with("ucp_")).collect();
    functions.remove("ucp_init");
    functions.extend(OUTSIDE_THE_HEADER.split(' '));

    let library = testbed.path("ours/lib/libucp.so.0");
    let inspect = |program, flags: &[&str]| {
        let mut command = Command::new(program);
        command.args(flags).arg(&library);
        output(command)
    };
    let symbols = inspect("nm", &["--dynamic", "--defined-only", "--format=just-symbols"])?;
    let exported: BTreeSet<_> =
        symbols.lines().filter(|it| !it.starts_with("uct_plugin_")).collect();
    let odd: Vec<_> = functions.symmetric_difference(&exported).collect();
    ensure!(odd.is_empty(), "these are missing or extra: {odd:?}");

    let header = Header::generate()?;
    let constants: BTreeSet<_> = header.constants().collect();
    let words = theirs.split(|c| !is_part(c)).filter(|word| word.starts_with("UCP_"));
    let missing: Vec<_> = words.filter(|word| !constants.contains(word)).collect();
    ensure!(missing.is_empty(), "our header lacks {missing:?}");

    let links = inspect("readelf", &["--dynamic"])?;
    ensure!(
        links.matches("[libuc").count() == 1 && links.contains("soname: [libucp.so.0]"),
        "{links}"
    );
    Ok(())
}

/// Regenerates the table of differences in `docs/compatibility.md`, and fails if it has changed.
pub(super) fn is_documented(_: &Testbed) -> Result<()> {
    const HEADING: &str = "## Functions\n";
    let (header, path) = (Header::generate()?, root().join("docs/compatibility.md"));
    let mut functions: Vec<_> = header.functions().collect();
    functions.sort_by_key(|function| function.name);
    let mut section =
        "\nEvery other function is as in UCX.\n\n| Function | Difference |\n|---|---|\n".to_owned();
    for function in functions {
        if let Some(difference) = &function.difference {
            writeln!(section, "| `{}` | {difference} |", function.name)?;
        }
    }
    let page = fs::read_to_string(&path)?;
    let fresh = [page.split(HEADING).next().unwrap_or_default(), HEADING, &section].concat();
    if fresh != page {
        fs::write(&path, fresh)?;
        anyhow::bail!("{} was out of date, and has been rewritten", path.display());
    }
    Ok(())
}

pub(super) fn request_rules_hold(testbed: &Testbed) -> Result<()> {
    let source = Testbed::source("requests.c");
    let theirs = testbed.compile("gcc", &source, &testbed.ucx(""))?;
    let ours = testbed.compile("gcc", &source, &testbed.path("ours"))?;
    for transport in TRANSPORTS {
        for (mut command, whose) in
            [(Command::new(&theirs), "UCX"), (under_valgrind(&ours), "ours")]
        {
            command.env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo");
            let checked = Running::start(command)?.expect(true, &["all rules hold"]);
            checked.map_err(|error| error.context(format!("{whose} over {transport}")))?;
        }
    }
    Ok(())
}

/// The program needs a few gigabytes, so it does not run under valgrind.
pub(super) fn behaves_like_ucx(testbed: &Testbed) -> Result<()> {
    const PASSED: &str = "all is as on UCX";
    let program = testbed.compile("gcc", &Testbed::source("like_ucx.c"), &testbed.ucx(""))?;
    for transport in TRANSPORTS {
        let mut theirs = Command::new(&program);
        theirs.env("UCX_TLS", format!("{transport},self")).env("UCX_NET_DEVICES", "lo");
        Running::start(theirs)?.expect(true, &[PASSED]).context(format!("UCX over {transport}"))?;
        let ours =
            testbed.start(&program, "", transport)?.expect(true, &[&proof(transport), PASSED]);
        ours.context(format!("ours over {transport}"))?;
    }
    Ok(())
}

/// The program is given the address of a worker of the real UCX.
pub(super) fn bad_input_is_refused(testbed: &Testbed) -> Result<()> {
    let (source, address) = (Testbed::source("bad_input.c"), testbed.path("address"));
    let mut theirs = Command::new(testbed.compile("gcc", &source, &testbed.ucx(""))?);
    theirs.arg("write").arg(&address).env("UCX_NET_DEVICES", "lo");
    output(theirs)?;
    let mut ours = under_valgrind(&testbed.compile("gcc", &source, &testbed.path("ours"))?);
    ours.arg("read").arg(&address).env("UCX_NET_DEVICES", "lo");
    let phrases = [
        "ucp_init: params is NULL",
        "ucp_init: the field features is required",
        "ucp_worker_create: thread_mode is 77",
        "ucp_ep_create: err_mode is 77",
        "was not made by the same library",
        "ucp_mem_map: memory other than the host's and CUDA's is not supported",
        "ucp_tag_send_nbx: buffer is NULL",
        "ucp_put_nbx: 2 bytes at offset 64 leave a region of 64 bytes",
        "all were refused",
    ];
    Running::start(ours)?.expect(true, &phrases)
}

pub(super) fn short_structures_are_not_overrun(testbed: &Testbed) -> Result<()> {
    let program =
        testbed.compile("gcc", &Testbed::source("short_structures.c"), &testbed.path("ours"))?;
    TRANSPORTS.into_iter().try_for_each(|transport| {
        testbed.start(&program, "", transport)?.expect(true, &["no structure was overrun"])
    })
}

pub(super) fn faults_are_survived(testbed: &Testbed) -> Result<()> {
    let program = testbed.compile("gcc", &Testbed::source("faults.c"), &testbed.ucx(""))?;
    TRANSPORTS.into_iter().try_for_each(|transport| {
        let phrases = [&proof(transport), "ulimit -n", "every fault was survived"];
        testbed.start(&program, "", transport)?.expect(true, &phrases)
    })
}

pub(super) fn gpu_memory_is_detected(testbed: &Testbed) -> Result<()> {
    let program = testbed.compile("gcc", &Testbed::source("gpu.c"), &testbed.ucx(""))?;
    for transports in ["shm", "shm,cuda", "tcp"] {
        let mut command = Command::new(&program);
        command.envs(testbed.settings(transports)).envs(crate::gpu::driver()?);
        let phrases = [&proof(&transports[..3]), "GPU memory has passed"];
        Running::start(command)?.expect(true, &phrases).context(transports)?;
    }
    Ok(())
}

pub(super) fn a_big_job_runs(testbed: &Testbed) -> Result<()> {
    let program = testbed.compile("gcc", &Testbed::source("job.c"), &testbed.path("ours"))?;
    // The job has a `/dev/shm`, sockets and System V segments of its own, which must end up empty.
    let script = " mount -t tmpfs none /dev/shm; \"$0\" 256 all; \
                  echo left: $(ls -A /dev/shm; tail -n +2 /proc/sysvipc/shm; ss -Hax | grep ucx || true) .";
    let mut command = on_loopback(&["--ipc", "--mount"]);
    command
        .args(["sh", "-ec", script])
        .arg(program)
        .env("UCX_TLS", "shm")
        .env("UCX_NET_DEVICES", "lo");
    Running::start(command)?.expect(true, &["transport: shm", "left: ."])
}

pub(super) fn nothing_is_kept(testbed: &Testbed) -> Result<()> {
    let program =
        testbed.compile("gcc", &Testbed::source("long_lived.c"), &testbed.path("ours"))?;
    TRANSPORTS.into_iter().try_for_each(|transport| {
        testbed.start(&program, "", transport)?.expect(true, &["nothing is kept"])
    })
}

pub(super) fn extra_symbols_work(testbed: &Testbed) -> Result<()> {
    const MESSAGE: &str = "text -1 2 1099511627776 0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8.5 3 9.5 \
        No such file or directory\n";
    let program =
        testbed.compile("gcc", &Testbed::source("extra_symbols.c"), &testbed.path("ours"))?;
    for (libucs, start) in [
        (None, "UCX DEBUG client.c:42: "),
        (Some(testbed.ucx("lib/libucs.so.0")), "the handler has src/client.c:42 main 5: "),
    ] {
        let mut command = Command::new(&program);
        command.args(libucs);
        let phrases = [start, "communication from GPU kernels is not supported"];
        let printed = Running::start(command)?.output(true, &phrases)?;
        let is_once = printed.matches(MESSAGE).count() == 1;
        ensure!(is_once && printed.contains(&[start, MESSAGE].concat()), "{printed}");
    }
    Ok(())
}

fn under_valgrind(program: &std::path::Path) -> Command {
    let mut command = Command::new("valgrind");
    command.args(["--quiet", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]);
    command.args(["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]).arg(program);
    command
}
