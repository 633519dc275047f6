//! Shows the transports, the settings, and what an endpoint would use.

fn main() -> std::process::ExitCode {
    ucx_perftest::info::main()
}
