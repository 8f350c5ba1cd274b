//! The agent's own faults, and the promises about its maps, memory and descriptors.

use std::{
    collections::{BTreeSet, HashMap},
    net::{Ipv4Addr, SocketAddr},
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_common::{Key, MAX_RULES, Rule};
use breaker_tests::{Agent, Http, Lab, Raw, Server, address, get, ms, sh, until};
use fastrand::Rng;
use nix::{
    sys::signal::Signal,
    time::{ClockId, clock_gettime},
};

use super::{
    Storm, protocols,
    upstreams::{POOL, SHAKY, STEADY, WAIT},
};

/// Listed, with nothing listening, and never refused, so that every connect is reported.
const CLOSED: &str = "192.0.2.30:80";
/// It drops every packet.
const SCANNED: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);
/// A port of the scanned host, whose clients are steered to the steady upstream.
const GONE: &str = "203.0.113.9:60";
const WEBHOOK: &str = "192.0.2.36:80";
/// Enough for a full map, and half the chart's limit.
const MOST_MEMORY_KIB: u64 = 128 * 1024;
/// Idle connections to the endpoints come and go with the load.
const MOST_FILES: usize = 200;
/// Rechecks are counted apart. At most 100 start in a second, and each waits 4 s for a black hole.
const MOST_RECHECKS: usize = 410;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Reload,
    Freeze,
    Kill,
    OverflowRing,
    Scan,
    FillMap,
    Steer,
    Inspect,
}

pub struct Operator<'a> {
    pub agent: Agent,
    storm: &'a Storm,
    random: Rng,
    webhook: Server,
}

fn config(retries: u8, more: &str) -> String {
    let policy =
        format!("reset_timeout = {}\ntimeout = 0.8\nconnect_timeout = 0.5", WAIT.as_secs());
    let own = SHAKY.iter().chain([&STEADY]).enumerate().map(|(index, upstream)| {
        let probe = if index % 2 == 1 { "probe = { interval = 0.25, timeout = 0.5 }" } else { "" };
        let (name, listen, url) = (upstream.name, upstream.proxy, upstream.url());
        format!("[upstreams.{name}]\nlisten = {listen:?}\nendpoints = [{url:?}]\n{probe}\n")
    });
    format!(
        "{}overrides.closed.liveness = 'ignore'\n[kernel]\ndiscover = true\nnames = true\nxdp = ['soak0']\n\
         [admin]\nstate_file = 'holds.json'\nwebhook = 'http://{WEBHOOK}'\n\
         [limits]\nstall_timeout = 1\n{}\
         [upstreams.gone]\nendpoints = [{GONE:?}]\nfallback = [{:?}]\nsteer = true\n\
         [upstreams.closed]\nendpoints = [{CLOSED:?}]\n\
         [upstreams.pool]\nlisten = {POOL:?}\nendpoints = {:?}\nfallback = [{:?}]\nretries = {retries}\n{more}",
        Lab::policy(&policy),
        own.collect::<String>() + &protocols::config(),
        STEADY.address,
        SHAKY.each_ref().map(|upstream| upstream.url()),
        STEADY.url()
    )
}

impl<'a> Operator<'a> {
    pub fn start(storm: &'a Storm, random: Rng) -> Self {
        let crowd = (1..=64).map(|host| format!("198.51.100.{host} crowd.example.com\n"));
        storm.lab.write("hosts", crowd.collect::<String>());
        sh(&format!(
            "nft 'table ip scan {{ chain in {{ type filter hook input priority 0; ip daddr {SCANNED} drop; }}; }}'"
        ));
        sh("ip link add soak0 up type veth peer name soak1");
        let (webhook, agent) = (Server::start(WEBHOOK), storm.lab.agent(&config(1, "")));
        agent.cli(&["force", "closed", "closed", "--for", "24h"]);
        storm.set_up(true);
        Self { agent, storm, random, webhook }
    }

    /// Runs rounds of every fault. The last two thirds have no kill, so that a leak has time to show.
    pub fn disturb(&mut self, length: Duration) {
        use Fault::*;
        let (start, mut sizes) = (Instant::now(), Vec::new());
        while self.storm.rages() && (start.elapsed() < length || sizes.is_empty()) {
            let mut faults = vec![Reload, Freeze, OverflowRing, Scan, FillMap, Steer, Inspect];
            if start.elapsed() <= length / 3 || sizes.is_empty() {
                faults.push(Kill);
                sizes.clear();
            }
            self.random.shuffle(&mut faults);
            for &fault in faults.iter().take_while(|_| self.storm.rages()) {
                self.inflict(fault);
                // Long enough for an upstream's recovery to be timed.
                sleep(if self.storm.up_since().is_some_and(|up| up.elapsed() < WAIT) {
                    WAIT + ms(2_500)
                } else {
                    ms(500)
                });
                assert!(!self.agent.process.has_ended(), "the agent ended after {fault:?}");
                self.check_map();
            }
            let (files, rechecks) = self.descriptors();
            let memory = self.agent.process.status_field("VmRSS");
            println!(
                "{:3} s: {faults:?}; {memory} KiB, {files} descriptors and {rechecks} rechecks",
                start.elapsed().as_secs()
            );
            assert!(
                memory < MOST_MEMORY_KIB && files < MOST_FILES && rechecks < MOST_RECHECKS,
                "the agent has grown too large"
            );
            sizes.push(memory);
            // The first rounds of a process bring it to its size.
            if let Some(settled) = sizes.get(..3).and_then(|first| first.iter().max()) {
                assert!(memory <= settled + settled / 5, "its memory grows: {sizes:?} KiB");
            }
        }
        assert!(self.webhook.requests() > 0, "the webhook heard nothing");
    }

    fn inflict(&mut self, fault: Fault) {
        let lab = &self.storm.lab;
        match fault {
            Fault::Reload => {
                (0..20).for_each(|turn| _ = self.agent.reload(&config(1 + turn % 2, "")))
            }
            Fault::Freeze => {
                let lasts = ms(self.random.u64(1_000..6_000));
                self.frozen(|| sleep(lasts));
            }
            Fault::Kill => {
                self.storm.set_up(false);
                self.agent.process.signal(Signal::SIGKILL);
                self.agent.process.wait();
                sleep(ms(self.random.u64(..1_000)));
                self.agent = lab.agent(&config(1, ""));
                self.storm.set_up(true);
            }
            Fault::OverflowRing => {
                let lost = || self.agent.metric("breaker_lost_events_total", &[]);
                let (before, sockets) =
                    (lost(), Vec::from_iter((0..4_000).map(|_| lab.socket(false, false))));
                self.frozen(|| {
                    sockets.iter().for_each(|socket| _ = socket.connect(&address(CLOSED).into()))
                });
                assert!(lost() > before, "the ring buffer did not overflow");
            }
            Fault::Scan => {
                let first = self.random.u16(1..60_000);
                let dial = |port| {
                    let socket = lab.socket(false, false);
                    socket.set_nonblocking(true).unwrap();
                    _ = socket.connect(&SocketAddr::from((SCANNED, port)).into());
                    socket
                };
                let _pending: Vec<_> = (first..first + 5_000).map(dial).collect();
                sleep(ms(1_500));
            }
            Fault::FillMap => {
                let crowd: Vec<_> =
                    (1000..1520).map(|port| format!("crowd.example.com:{port}")).collect();
                let errors = || self.agent.metric("breaker_map_errors_total", &[]);
                let before = errors();
                self.agent.reload(&config(1, &format!("[upstreams.crowd]\nendpoints = {crowd:?}")));
                until("the map is full", || errors() > before);
                self.agent.cli(&["force", "open", "crowd"]);
                self.check_map();
                self.agent.cli(&["reset", "crowd"]);
                self.agent.reload(&config(1, ""));
            }
            Fault::Steer => {
                _ = until("a client of the dead address is served by its fallback", || {
                    let stream = lab.connect(GONE, ms(1_500));
                    stream.is_ok_and(|it| {
                        let reply = Http::over(it, false).try_request("GET", "/", &[], "");
                        reply.is_ok_and(|reply| reply.body == STEADY.address)
                    })
                })
            }
            Fault::Inspect => {
                for page in ["status", "report", "history", "events", "explain?target=pool"] {
                    assert_eq!(get(Agent::ADMIN, &format!("/api/{page}")).status, 200, "{page}");
                }
                assert_eq!(self.agent.status()["holds"][0]["target"], "closed", "a hold is lost");
            }
        }
    }

    /// The agent's descriptors other than its rechecks of the scanned host, and those rechecks.
    fn descriptors(&self) -> (usize, usize) {
        let rechecks = sh(&format!("ss -Hn state syn-sent dst {SCANNED}")).lines().count();
        (self.agent.process.open_files().saturating_sub(rechecks), rechecks)
    }

    fn frozen(&self, meanwhile: impl FnOnce()) {
        self.storm.set_up(false);
        self.agent.process.signal(Signal::SIGSTOP);
        meanwhile();
        self.agent.process.signal(Signal::SIGCONT);
        self.storm.set_up(true);
    }

    /// The two cannot be read at one instant, so only a difference that lasts is one.
    fn check_map(&self) {
        let mut lasting = self.differences();
        for _ in 0..5 {
            if lasting.is_empty() {
                return;
            }
            sleep(ms(300));
            lasting = &lasting & &self.differences();
        }
        assert_eq!(lasting.first(), None, "the kernel's map and the status disagree");
    }

    fn differences(&self) -> BTreeSet<SocketAddr> {
        let entries = self.agent.addresses().into_iter();
        let said: HashMap<_, _> = entries
            .map(|entry| {
                let (refused, steered) =
                    (entry["refusing"] == true, entry["steered_to"].is_string());
                (address(entry["address"].as_str().unwrap()), (refused, steered))
            })
            .collect();
        let rules = self.agent.rules();
        let now =
            Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap()).as_nanos() as u64;
        // An address may lack a rule only while the map is full, and then it is not refused.
        let missing = (rules.len() == MAX_RULES).then_some((false, false));
        let effect = |rule: &Rule| {
            let steered = rule.steer_to != Key::default();
            (rule.is_open(now) && !steered, steered)
        };
        let differs =
            |at: &SocketAddr| said.get(at).copied() != rules.get(at).map(effect).or(missing);
        said.keys().chain(rules.keys()).copied().filter(differs).collect()
    }

    pub fn hold_idle_connections(&self, proxy: &str, count: usize) {
        let ask = |raw: &mut Raw| {
            raw.write("HEAD / HTTP/1.1\r\nhost: proxy\r\n\r\n");
            let head = raw.read_head();
            assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        };
        let process = &self.agent.process;
        let before = process.status_field("VmRSS");
        let connect = |_| {
            let mut raw = Raw::over(std::net::TcpStream::connect(proxy).unwrap());
            ask(&mut raw);
            raw
        };
        let mut idle: Vec<_> = (0..count).map(connect).collect();
        let memory = process.status_field("VmRSS");
        idle.iter_mut().for_each(ask);
        println!(
            "held {count} idle connections in {memory} KiB, up from {before}, and each was served again"
        );
        drop(idle);
        until("their descriptors are closed", || self.descriptors().0 < MOST_FILES);
    }
}
