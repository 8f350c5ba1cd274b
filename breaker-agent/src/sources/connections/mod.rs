//! Looks at the guarded programs' established connections, for the two troubles that no hook is
//! called for: a server that accepts and never answers, and a reader whose server has vanished.
//!
//! It lists the kernel's sockets twice a second, on a thread of its own. Keeping a record of each
//! connection in the hooks was rejected, since every healthy one would pay for that.

mod diag;
mod keepalive;
mod owner;
mod readers;
mod scan;
mod silence;
mod survey;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use nix::time::ClockId;
use readers::Readers;
use scan::Scanner;
use silence::Silence;
use tokio::{sync::watch, time::sleep};

use crate::{config::Config, event::Events, net::Dialer, task};

const INTERVAL: Duration = Duration::from_millis(500);
/// With many sockets or namespaces, scans are spaced to take at most a hundredth of one CPU.
const REST_PER_WORK: u32 = 100;

/// `root` is the guarded cgroup. The thread runs until the process ends.
pub fn start(
    root: PathBuf,
    per_pod: bool,
    mut config: watch::Receiver<Arc<Config>>,
    dialer: Dialer,
    events: Events,
) -> io::Result<()> {
    let run = async move || {
        let mut scanner = Scanner::new(&root, per_pod);
        let (mut silence, mut readers) = (Silence::default(), Readers::new(dialer));
        let mut rest = INTERVAL;
        while config.wait_for(|it| it.watches_silence() || it.has_stall_timeout()).await.is_ok() {
            sleep(rest).await;
            let started = cpu_time();
            let found = scanner.scan(&events).await;
            rest = INTERVAL.max((cpu_time() - started) * REST_PER_WORK);
            silence.attend(&found, &events).await;
            readers.attend(&found, &events).await;
        }
    };
    task::spawn_thread("connections", move || Ok(run()))
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}
