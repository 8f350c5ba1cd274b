//! Looks at the guarded programs' connections, and carries out the model's orders about them.
//!
//! No hook is called for a reader whose flow has died, or for a server that accepts and never
//! answers. So this lists the kernel's sockets twice a second, on a thread of its own. Keeping a
//! record of each connection in the hooks was rejected, since every healthy one would pay for that.

mod diag;
mod keepalive;
mod orders;
mod owner;
mod scan;
mod survey;

use std::{io, path::PathBuf, time::Duration};

pub use diag::{Diag, Handle};
use nix::time::ClockId;
use orders::Executor;
pub use owner::Owners;
use scan::Scanner;
pub use survey::{Namespace, Survey};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use crate::{
    event::{Event, Events, SocketTask},
    task,
};

/// The tasks that may wait for the thread. One that finds no room is planned again by a later scan.
pub const MAX_TASKS: usize = 1_024;
const INTERVAL: Duration = Duration::from_millis(500);
/// With many sockets or namespaces, scans are spaced so that this thread rests so many times as long
/// as it works, but no further apart than the second value.
const REST: (u32, Duration) = (80, Duration::from_secs(8));
/// The few connections that have a probe outstanding are looked up by themselves this often.
const FOLLOW_UP: Duration = Duration::from_millis(150);

/// `root` is the guarded cgroup. The thread runs until the process ends.
pub fn start(
    root: PathBuf,
    per_pod: bool,
    mut tasks: mpsc::Receiver<SocketTask>,
    events: Events,
) -> io::Result<()> {
    let run = async move || {
        let (mut scanner, mut executor) =
            (Scanner::new(root, per_pod), Executor::new(events.clone()));
        let (mut scan_due, mut follow_up_due) = (Instant::now() + INTERVAL, Instant::now());
        let mut worked = cpu_time();
        loop {
            let scan = tokio::select! {
                biased;
                Some(task) = tasks.recv() => {
                    executor.carry_out(task, &scanner).await;
                    continue;
                }
                () = sleep_until(scan_due) => {
                    let scan = scanner.scan_all();
                    executor.forget_closed(&scanner);
                    let before = std::mem::replace(&mut worked, cpu_time());
                    scan_due = Instant::now() + ((worked - before) * REST.0).clamp(INTERVAL, REST.1);
                    scan
                }
                () = sleep_until(follow_up_due), if executor.probed().next().is_some() => {
                    follow_up_due = Instant::now() + FOLLOW_UP;
                    scanner.scan_some(executor.probed())
                }
            };
            executor.on_scan(&scan, &scanner);
            events.send(Event::Scanned(scan)).await;
        }
    };
    task::spawn_thread("connections", move || Ok(run()))
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}
