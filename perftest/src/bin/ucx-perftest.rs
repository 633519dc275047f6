//! Measures latency, bandwidth and message rate between two processes.

fn main() -> std::process::ExitCode {
    ucx_perftest::benchmark::main()
}
