fn main() -> std::process::ExitCode {
    breaker_agent::cli::main()
}
