/// hyper takes a new read buffer for nearly every message, which glibc's allocator is slow to give.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    breaker_agent::cli::main()
}
