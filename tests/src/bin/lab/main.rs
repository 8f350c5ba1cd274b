//! Programs on the tests' rig. `cargo xtask` builds them, and runs them as root.

mod bench;
mod demo;
mod soak;

use breaker_tests::Sockets;
use clap::Parser;

#[derive(Parser)]
enum Program {
    Demo,
    Bench(bench::Options),
    Soak(soak::Options),
    #[command(hide = true)]
    Sockets,
}

fn main() {
    match Program::parse() {
        Program::Demo => demo::run(),
        Program::Bench(options) => bench::run(&options),
        Program::Soak(options) => soak::run(&options),
        Program::Sockets => Sockets::serve(),
    }
}
