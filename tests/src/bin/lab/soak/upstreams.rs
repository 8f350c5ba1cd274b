//! The upstreams, their faults, and the promise that a healed one is soon reachable.

use std::{
    collections::HashSet,
    sync::{Mutex, atomic::Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::{Server, address, ms};
use fastrand::Rng;

use super::{
    Storm,
    clients::{Route, Served, connect, download},
};

pub struct Upstream {
    pub name: &'static str,
    pub address: &'static str,
    pub proxy: &'static str,
}

pub const STEADY: Upstream =
    Upstream { name: "steady", address: "192.0.2.10:80", proxy: "127.0.0.1:4010" };
pub const SHAKY: [Upstream; 3] = [
    Upstream { name: "a", address: "192.0.2.21:80", proxy: "127.0.0.1:4021" },
    Upstream { name: "b", address: "192.0.2.22:80", proxy: "127.0.0.1:4022" },
    Upstream { name: "c", address: "192.0.2.23:80", proxy: "127.0.0.1:4023" },
];
/// The proxy port of a pool of the shaky ones, with the steady one as its fallback.
pub const POOL: &str = "127.0.0.1:4000";
/// Healthy, and known only to discovery.
pub const UNLISTED: &str = "192.0.2.11:80";
/// Every circuit's wait.
pub const WAIT: Duration = Duration::from_secs(1);

impl Upstream {
    pub fn url(&self) -> String {
        format!("http://{}.example.com", self.name)
    }

    fn set_in_dns(&self, storm: &Storm, exists: bool) {
        let ip = address(self.address).ip().to_string();
        storm.dns.set(&format!("{}.example.com", self.name), &[ip.as_str()][..exists.into()]);
    }
}

pub fn publish(storm: &Storm) {
    SHAKY.iter().chain([&STEADY]).for_each(|upstream| upstream.set_in_dns(storm, true));
}

/// The paths of the POSTs that have reached any server. Each is sent with a path of its own.
#[derive(Default)]
pub struct Posts(Mutex<HashSet<String>>);

impl Posts {
    pub fn collect(&self, server: &Server) {
        for post in server.take_seen().into_iter().filter(|seen| seen.method == "POST") {
            let is_new = self.0.lock().unwrap().insert(post.target.clone());
            assert!(is_new, "POST {} arrived twice", post.target);
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Every request is answered as if it were for this path.
    Answer(&'static str),
    Flap,
    Reset,
    BlackHole,
    Vanish,
}

pub fn shake(storm: &Storm, upstream: &Upstream, mut random: Rng) {
    let answers = ["/status/500", "/delay/60000", "/events/4", "/broken/0", "/broken/1"];
    let others = [Fault::Flap, Fault::Reset, Fault::BlackHole, Fault::Vanish];
    let mut faults = [&answers.map(Fault::Answer)[..], &others].concat();
    random.shuffle(&mut faults);
    let mut server = Server::start(upstream.address);
    for &fault in faults.iter().cycle().take_while(|_| storm.rages()) {
        let lasts = ms(random.u64(1_000..4_000));
        match fault {
            Fault::Answer(path) => {
                server.answer_as(Some(path));
                sleep(lasts);
            }
            Fault::Flap => {
                for turn in 0..20 {
                    server.answer_as((turn % 2 == 0).then_some("/status/503"));
                    sleep(lasts / 20);
                }
            }
            Fault::Reset => {
                storm.posts.collect(&server);
                drop(server);
                sleep(lasts);
                server = Server::start(upstream.address);
            }
            Fault::BlackHole => {
                storm.lab.black_hole(upstream.address);
                sleep(lasts);
                storm.lab.heal(upstream.address);
            }
            Fault::Vanish => {
                upstream.set_in_dns(storm, false);
                sleep(lasts);
                upstream.set_in_dns(storm, true);
            }
        }
        server.answer_as(None);
        await_recovery(storm, upstream, fault);
        storm.posts.collect(&server);
    }
}

/// The clock runs only while the agent does, since without it there is no proxy.
fn await_recovery(storm: &Storm, upstream: &Upstream, fault: Fault) {
    let healed = Instant::now();
    for route in [Route::proxied(upstream.proxy), Route::direct(upstream.address)] {
        loop {
            let waited = storm.up_since().map_or(Duration::ZERO, |up| up.max(healed).elapsed());
            let got = connect(storm, route).map(|mut http| download(&mut http, 100));
            if matches!(got, Ok(Ok(Served::Whole))) || !storm.rages() {
                storm.tally.slowest_recovery.fetch_max(waited.as_millis() as u64, Relaxed);
                break;
            }
            assert!(
                waited < WAIT + ms(2_000),
                "{waited:?} after {fault:?}, {route:?} gives {got:?}"
            );
            sleep(ms(50));
        }
    }
    storm.tally.recoveries.fetch_add(1, Relaxed);
}
