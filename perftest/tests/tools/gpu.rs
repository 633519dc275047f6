//! GPU memory, on the simulated driver or, with `TEST_REAL_GPU` set, on the host's.

use std::env;
use std::process::Command;

use crate::support::*;

fn with_driver(mut command: Command) -> Command {
    let simulated = env::current_exe().unwrap().with_file_name("libsimulated_cuda.so");
    command.envs(env::var_os("TEST_REAL_GPU").is_none().then_some(("LD_PRELOAD", simulated)));
    command
}

#[test]
fn every_ucp_test_passes_its_check_on_each_type_of_memory() {
    let tests = REMOTE.into_iter().filter(|test| test.starts_with("ucp_")).chain(MESSAGES);
    let lines = tests.flat_map(|test| {
        ["cuda -s 8", "cuda -s 300K", "cuda,host -s 20K", "host,cuda -s 20K", "cuda-managed -s 20K"]
            .map(|flags| format!("case -t {test} -m {flags}\n"))
    });
    let lines: Vec<_> =
        lines.chain(["list -t ucp_put_bw -m cuda -s 4K,1K,30K -D list\n".into()]).collect();
    let folder = Folder::with(&[("batch", lines.concat())]);
    for transports in ["all", "tcp"] {
        let command = perftest(&format!("UCX_TLS={transports} -b batch -n 5 -w 1 -V --json"));
        let results = folder.start(with_driver(command)).end().succeeded().results();
        assert_eq!(results.len(), lines.len());
        assert!(results.iter().all(|result| result["status"] == "completed"), "{results:#?}");
        assert_eq!(results[2]["parameters"]["memory"], serde_json::json!(["cuda", "host"]));
        let transport = if transports == "all" { "cuda_ipc" } else { "tcp" };
        assert_eq!(results[1]["route"]["transport"], transport);
    }
}

#[test]
fn what_cannot_use_a_gpu_says_so() {
    for (flags, phrase) in [
        ("-t put_lat", "a uct test"),
        ("-t ucp_fadd", "an atomic operation"),
        ("-t tag_lat --scenario single-stream", "a scenario"),
    ] {
        run(with_driver(perftest(&format!("{flags} -m cuda")))).failed(&["GPU memory", phrase]);
    }
}

#[test]
fn info_shows_the_gpus_and_the_path_of_each_kind_of_memory() {
    let shown = |line| run(with_driver(info(line))).succeeded();
    shown("-d").printed(&["GPU: 0,", "to this host: cuda_ipc", "managed: staged"]);
    shown("UCX_TLS=tcp -d").printed(&["staged, since UCX_TLS=tcp leaves cuda_ipc out"]);
    shown("-e -P intra").printed(&["from a GPU", "copied by the GPU on cuda_ipc/cuda"]);
    shown("-m 1M,cuda").printed(&["CUDA, on GPU 0"]);
}
