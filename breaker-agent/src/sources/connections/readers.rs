//! Clients that only read, from a server that has vanished.
//!
//! Such a client sends nothing, so no retransmission gives the outage away. Each step here is taken
//! only if the one before it has failed, so that a healthy connection is never touched:
//!
//! 1. An address that has a quiet connection is dialled now and then.
//! 2. Each quiet connection that somebody waits on gets a keepalive probe.
//! 3. The model hears of a stall, and may trip the address.
//! 4. After `stall_timeout`, the connection gets a last probe, and then is cut.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
    net::SocketAddr,
    path::Path,
    rc::Rc,
    time::Duration,
};

use breaker_core::{Event as Fact, Time};
use tokio::{task::spawn_local, time::sleep};

use super::{
    keepalive::{self, Probe},
    owner,
    scan::Found,
};
use crate::{
    bpf::cgroup,
    clock,
    event::{Event, Events},
    net::{Dialer, Failure},
    timer::within,
};

/// A connection that has heard nothing for so long is quiet.
const QUIET: Duration = Duration::from_secs(1);
/// An address is dialled after half of the time that it has been quiet, within these bounds.
const DIAL_GAP: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(60));
const DIAL_LIFETIME: Duration = Duration::from_secs(2);
/// Of one scan. The others get their turn in the next.
const MAX_DIALS: usize = 25;
const MAX_PROBES: usize = 256;
/// The model forgets a stall that is not reported again within this time.
const REPORT_LASTS: Duration = Duration::from_secs(5);
/// The time that the last probe gets for its answer, besides four round trips.
const LAST_CHANCE: Duration = Duration::from_millis(300);

pub struct Readers {
    dialer: Dialer,
    addresses: HashMap<SocketAddr, Dialled>,
    /// By cookie.
    probed: HashMap<u64, Probed>,
}

#[derive(Default)]
struct Dialled {
    last: Time,
    /// When the first of the dials began that have failed in a row.
    failing_since: Rc<Cell<Option<Time>>>,
}

#[derive(Clone, Copy)]
struct Probed {
    /// When it was last considered.
    at: Time,
    /// If it was probed then: since when its peer is taken to be gone, unless it answers.
    gone_since: Option<Time>,
    last_chance: bool,
}

impl Readers {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, addresses: HashMap::new(), probed: HashMap::new() }
    }

    pub async fn attend(&mut self, found: &[Found], events: &Events) {
        let has_limit = |it: &&Found| it.watch.stalls && it.watch.stall_timeout.is_some();
        let all: Vec<_> = found.iter().filter(has_limit).filter(|it| it.watch.enforced).collect();
        self.dial(&all);

        let (before, mut due) = (std::mem::take(&mut self.probed), Vec::new());
        for it in all {
            let Some(failing_since) = self.addresses[&it.socket.peer].failing_since.get() else {
                continue;
            };
            let known = before.get(&it.socket.cookie).copied();
            self.probed.extend(known.map(|known| (it.socket.cookie, known)));
            let heard = it.time_of(it.socket.heard);
            // The kernel's ages are rounded, and an answer may have come within that much.
            let unanswered = known.filter(|known| heard + QUIET / 2 < known.at);
            match unanswered.and_then(|known| Some((known, known.gone_since?))) {
                Some((known, since)) => {
                    let (connection, lapses) = (it.waiting_since(since), it.at + REPORT_LASTS);
                    events.send(Event::Model(Fact::Stalled { connection, lapses }, None)).await;
                    let is_over = Some(it.at.since(since)) >= it.watch.stall_timeout;
                    let has_waited =
                        it.at.since(known.at) >= LAST_CHANCE + it.socket.round_trip * 4;
                    if it.watch.tripped && is_over && has_waited {
                        due.push((it, since, true, known.last_chance));
                    }
                }
                None if it.socket.heard >= QUIET
                    && known.is_none_or(|known| it.at.since(known.at) >= DIAL_GAP.0) =>
                {
                    due.push((it, failing_since.max(heard + QUIET), false, false));
                }
                None => {}
            }
        }
        due.truncate(MAX_PROBES);
        self.probe(&due, events).await;
    }

    fn dial(&mut self, all: &[&Found]) {
        let mut quiet_for = HashMap::<SocketAddr, Duration>::new();
        for it in all {
            let least = quiet_for.entry(it.socket.peer).or_insert(Duration::MAX);
            if it.socket.heard >= QUIET {
                *least = it.socket.heard.min(*least);
            }
        }
        self.addresses.retain(|address, _| quiet_for.contains_key(address));
        let (now, mut dials) = (clock::now(), 0);
        for (address, quiet) in quiet_for {
            let Dialled { last, failing_since } = self.addresses.entry(address).or_default();
            let is_failing = failing_since.get().is_some();
            let gap =
                if is_failing { DIAL_GAP.0 } else { (quiet / 2).clamp(DIAL_GAP.0, DIAL_GAP.1) };
            if quiet == Duration::MAX {
                failing_since.set(None);
            } else if now.since(*last) >= gap && dials < MAX_DIALS {
                (*last, dials) = (now, dials + 1);
                let (dialer, failing_since) = (self.dialer.clone(), failing_since.clone());
                spawn_local(async move {
                    let failed = fails(&dialer, address).await;
                    failing_since.set(failing_since.get().or(Some(now)).filter(|_| failed));
                });
            }
        }
    }

    /// Each is given with since when its peer is gone, whether this is its last chance, and whether
    /// it has had that.
    async fn probe(&mut self, due: &[(&Found, Time, bool, bool)], events: &Events) {
        let inodes: HashSet<_> = due.iter().map(|(it, ..)| it.socket.inode).collect();
        let cgroups: HashSet<&Path> = due.iter().map(|(it, ..)| &*it.cgroup).collect();
        let processes = cgroups.into_iter().flat_map(cgroup::processes);
        let mut awaited: HashMap<_, _> =
            processes.flat_map(|pid| owner::awaited(pid, &inodes)).collect();
        let mut sent = Vec::new();
        for &(it, since, last_chance, is_final) in due {
            let socket = awaited.remove(&it.socket.inode).zip(it.watch.stall_timeout);
            let probe = socket.and_then(|(socket, limit)| Probe::prepare(socket, limit));
            let probe = probe.filter(|probe| probe.send(is_final).is_ok());
            // A reader that was between two calls just now is looked for again in the next scan.
            if probe.is_some() || !last_chance {
                let gone_since = probe.as_ref().map(|_| since);
                self.probed
                    .insert(it.socket.cookie, Probed { at: clock::now(), gone_since, last_chance });
            }
            sent.extend(probe.map(|probe| (probe, it, is_final)));
        }
        if !sent.is_empty() {
            sleep(keepalive::SENT).await;
        }
        let ended =
            sent.into_iter().filter(|(probe, _, is_final)| *is_final && probe.has_ended_it());
        for it in ended.map(|(_, it, _)| it).collect::<Vec<_>>() {
            events.send(it.freed()).await;
        }
    }
}

/// A reset is no failure, since it shows that the host is there.
async fn fails(dialer: &Dialer, address: SocketAddr) -> bool {
    let Some(result) = within(DIAL_LIFETIME, dialer.half_connect(address)).await else {
        return true;
    };
    let failure = result.err().map(|error| Failure::of_connect(&error, address));
    matches!(failure, Some(Failure::Unreachable(_) | Failure::ConnectTimeout))
}
