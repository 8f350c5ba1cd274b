//! Programs on the tests' rig. `cargo xtask` builds them, and runs them as root.

mod bench;
mod demo;
mod soak;

use std::net::{SocketAddr, TcpStream};

use breaker_tests::{Sockets, together};
use clap::Parser;

#[derive(Parser)]
enum Program {
    Demo,
    Bench(bench::Options),
    Soak(soak::Options),
    /// Gives an instrumented agent the work that a release is optimised for
    Train,
    #[command(hide = true)]
    Sockets,
    /// Fails unless this many blocking clients all connect
    #[command(hide = true)]
    Crowd {
        target: SocketAddr,
        size: usize,
    },
    /// Opens this many connections, prints a line, and then watches them as an event loop does
    #[command(hide = true)]
    Hold {
        target: SocketAddr,
        count: usize,
    },
}

fn main() {
    match Program::parse() {
        Program::Demo => demo::run(),
        Program::Bench(options) => bench::run(&options),
        Program::Soak(options) => soak::run(&options),
        Program::Train => bench::train(),
        Program::Sockets => Sockets::serve(),
        Program::Hold { target, count } => bench::hold(target, count),
        Program::Crowd { target, size } => {
            let errors = together(size, |_| TcpStream::connect(target).err());
            let errors: Vec<_> = errors.into_iter().flatten().collect();
            assert!(errors.is_empty(), "{} of {size} failed: {}", errors.len(), errors[0]);
        }
    }
}
