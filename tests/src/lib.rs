//! The rig for running the real binary on the real kernel.
//!
//! A [`Lab`] puts its thread into network and mount namespaces of its own, with no way out, and
//! makes a cgroup to guard. The rig panics where it cannot go on, so a test never passes unrun.

mod agent;
mod client;
mod dns;
mod echo;
mod faulty;
mod firewall;
mod host;
mod lab;
mod link;
mod maps;
mod nginx;
mod node;
mod packages;
mod process;
mod server;
mod sockets;
mod tls;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use agent::{Agent, Launch};
pub use client::{Http, Raw, Reply, get, pattern, proxy_get};
pub use dns::Dns;
pub use echo::Echo;
pub use faulty::{Answering, answer_hellos_after};
pub use firewall::Firewall;
pub use host::Host;
pub use lab::{Dial, Lab};
pub use link::Link;
pub use node::Node;
pub use packages::{FETCHERS, ORIGIN};
pub use process::{Process, run, sh, succeed};
pub use server::{Seen, Server, Tuning, digest, stop_listening};
pub use sockets::Sockets;
pub use tls::{Authority, client_hello, server_config};

/// The proxy port of [`Lab::proxied`] configs.
pub const PROXY: &str = "127.0.0.1:4000";
/// How long a condition may take. Generous, since the tests also run under emulation.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// A file of this repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// A setting that `cargo xtask test` passes to a suite.
#[track_caller]
pub fn variable(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; run this suite with `cargo xtask test`"))
}

/// Waits until `condition` holds, and says how long that took.
#[track_caller]
pub fn until(what: &str, condition: impl FnMut() -> bool) -> Duration {
    until_within(PATIENCE, what, condition)
}

#[track_caller]
pub fn until_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        std::thread::sleep(ms(20));
    }
    start.elapsed()
}

/// Runs `work` on `count` threads that start together.
pub fn together<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let start = std::sync::Barrier::new(count);
    std::thread::scope(|scope| {
        let (start, work) = (&start, &work);
        let run = |index| {
            scope.spawn(move || {
                start.wait();
                work(index)
            })
        };
        let threads: Vec<_> = (0..count).map(run).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[macro_export]
macro_rules! assert_contains {
    ($text:expr, $part:expr) => {{
        let (text, part) = ($text.to_string(), $part.to_string());
        assert!(text.contains(&part), "{part:?} is not in:\n{text}");
    }};
}
