//! What the hooks cost a client. One thread takes turns, call by call, between sockets of the
//! guarded cgroup and sockets of a cgroup with no hooks.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener},
    os::fd::AsRawFd,
    thread::{available_parallelism, sleep},
    time::{Duration, Instant},
};

use breaker_tests::{Agent, Lab, Sockets, address, ms, sh, succeed, together};
use nix::{
    errno::Errno,
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::socket::{SockaddrStorage, connect},
    unistd::Pid,
};
use socket2::{SockRef, Socket};

use super::report::{Report, Rounds, Target, median, quantile};

const SERVER: &str = "192.0.2.1:8080";
const CALLS: usize = 3_000;
/// Sockets are made ahead, so that the helpers do not run between the timed calls. They are few, and
/// made on the same CPU, since a real client's socket is still in the cache when it connects.
const BATCH: usize = 10;
const GUARDED: usize = 0;
const THIS_THREAD: Pid = Pid::from_raw(0);

struct Bench<'a> {
    sockets: [Sockets; 2],
    lab: &'a Lab,
    rounds: usize,
}

pub fn measure(report: &mut Report, rounds: usize) {
    let lab = Lab::new();
    let every_cpu = sched_getaffinity(THIS_THREAD).unwrap();
    let bench = Bench::on_cpu(0, &lab, rounds);
    let listener = TcpListener::bind(SERVER).unwrap();
    let cases = [
        ("not watched", Lab::direct(&["127.0.0.1:9"], "", ""), 1.02, false),
        ("watched", Lab::direct(&[SERVER], "", ""), 1.05, true),
        ("with discovery", Lab::policy("") + "[kernel]\ndiscover = true", 1.05, true),
    ];
    for (case, config, most, observed) in cases {
        let agent = bench.lab.agent(&config);
        let (before, start) = (agent.process.wake_ups(), Instant::now());
        let [ours, theirs] = bench.in_turns(|_, socket| healthy_connect(&socket, &listener));
        let what = format!("Healthy `connect()`, {case}");
        report.compare(&what, "µs", ours, ("no agent", theirs), Target::Ratio(most));
        if observed {
            let busy = wake_rate(&agent, before, start);
            let (before, start) = (agent.process.wake_ups(), Instant::now());
            sleep(Duration::from_secs(3));
            let idle = ("idle", vec![wake_rate(&agent, before, start)]);
            report.compare(
                "The agent's wake-ups meanwhile",
                "a second",
                vec![busy],
                idle,
                Target::None,
            );
        }
    }
    bench.data(report, &listener, false, 1.01);
    bench.data(report, &listener, true, 1.05);
    bench.refusals(report, 1, 0.1);
    bench.refusals(report, 10_000, 0.143);
    sched_setaffinity(THIS_THREAD, &every_cpu).unwrap();
    from_all_cores(report, &lab, &listener, rounds);
    bench.trips(report);
}

fn wake_rate(agent: &Agent, before: u64, start: Instant) -> f64 {
    (agent.process.wake_ups() - before) as f64 / start.elapsed().as_secs_f64()
}

fn micros(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

/// Less what reading the clock takes, which is a tenth of a refusal.
fn timed_connect(socket: &Socket, target: SocketAddr, expected: nix::Result<()>) -> f64 {
    let (descriptor, target) = (socket.as_raw_fd(), SockaddrStorage::from(target));
    // The first reading warms the clock's code.
    let clock = micros(Instant::now()).min(micros(Instant::now()));
    let start = Instant::now();
    let result = connect(descriptor, &target);
    let time = micros(start) - clock;
    assert_eq!(result, expected);
    time
}

fn healthy_connect(socket: &Socket, listener: &TcpListener) -> f64 {
    let time = timed_connect(socket, address(SERVER), Ok(()));
    // A reset leaves no TIME_WAIT to slow the later rounds.
    SockRef::from(&listener.accept().unwrap().0).set_linger(Some(Duration::ZERO)).unwrap();
    time
}

/// Every core connects to one watched address, whose counters they share.
fn from_all_cores(report: &mut Report, lab: &Lab, listener: &TcpListener, rounds: usize) {
    let _agent = lab.agent(&Lab::direct(&[SERVER], "", ""));
    let cores = together(available_parallelism().unwrap().get(), |cpu| {
        Bench::on_cpu(cpu, lab, rounds).in_turns(|_, socket| {
            // Another core may accept this connection, and reset it before `connect` has returned.
            socket.set_nonblocking(true).unwrap();
            let time = timed_connect(&socket, address(SERVER), Err(Errno::EINPROGRESS));
            SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
            drop(listener.accept().unwrap());
            time
        })
    });
    let [ours, theirs] = [0, 1].map(|side| cores.iter().flat_map(|it| it[side].clone()).collect());
    let what = "Healthy `connect()`, from all cores to one address";
    report.compare(what, "µs", ours, ("no agent", theirs), Target::Ratio(1.05));
}

impl<'a> Bench<'a> {
    /// Keeps this thread, and the helpers that make its sockets, on one CPU.
    fn on_cpu(cpu: usize, lab: &'a Lab, rounds: usize) -> Self {
        let mut cpus = CpuSet::new();
        cpus.set(cpu).and_then(|()| sched_setaffinity(THIS_THREAD, &cpus)).unwrap();
        Self { sockets: [Sockets::of(&lab.guarded), Sockets::of(&lab.cgroup)], lab, rounds }
    }

    /// Each side's median in each round. `call` is given the side, and a new socket of it.
    fn in_turns(&self, mut call: impl FnMut(usize, Socket) -> f64) -> [Rounds; 2] {
        let (mut medians, mut random) = ([Vec::new(), Vec::new()], fastrand::Rng::with_seed(1));
        for _ in 0..self.rounds {
            let mut times = [Vec::new(), Vec::new()];
            for _ in 0..CALLS / BATCH {
                let mut batch: Vec<_> = (0..2 * BATCH)
                    .map(|index| (index % 2, self.sockets[index % 2].make(false, false)))
                    .collect();
                random.shuffle(&mut batch);
                batch.into_iter().for_each(|(side, socket)| times[side].push(call(side, socket)));
            }
            medians.iter_mut().zip(times).for_each(|(side, times)| side.push(median(&times)));
        }
        medians
    }

    fn data(&self, report: &mut Report, listener: &TcpListener, names: bool, most: f64) {
        let kernel = format!("[kernel]\ndiscover = true\nnames = {names}");
        let _agent = self.lab.agent(&(Lab::policy("stall_timeout = 20") + &kernel));
        let [ours, theirs] = self.in_turns(|_, mut client| {
            client.connect(&address(SERVER).into()).unwrap();
            let (mut server, _) = listener.accept().unwrap();
            SockRef::from(&server).set_linger(Some(Duration::ZERO)).unwrap();
            let (mut block, start) = ([0; 1024], Instant::now());
            for _ in 0..4 {
                client.write_all(&block).and_then(|()| server.read_exact(&mut block)).unwrap();
                server.write_all(&block).and_then(|()| client.read_exact(&mut block)).unwrap();
            }
            micros(start) / 4.0
        });
        let what = format!(
            "1 KiB there and back, once connected, `names` {}",
            if names { "on" } else { "off" }
        );
        report.compare(&what, "µs", ours, ("no agent", theirs), Target::Ratio(most));
    }

    /// A closed port resets one connect, and the client goes on until the hook refuses it.
    fn trips(&self, report: &mut Report) {
        const CLOSED: &str = "192.0.2.9:80";
        let policy = "failure_threshold = 1\nreset_timeout = 60";
        let agent = self.lab.agent(&Lab::direct(&[CLOSED], policy, ""));
        let make = || self.sockets[GUARDED].make(false, false);
        let mut spare = Vec::new();
        let mut trip = || {
            agent.cli(&["reset", CLOSED]);
            spare.resize_with(500, make);
            sleep(ms(2));
            let mut is_refused_by_hook = || {
                let socket = spare.pop().unwrap_or_else(make);
                timed_connect(&socket, address(CLOSED), Err(Errno::ECONNREFUSED));
                // The hook acts before the kernel picks a local port.
                socket.local_addr().unwrap().as_socket().unwrap().port() == 0
            };
            let start = Instant::now();
            assert!(!is_refused_by_hook());
            while !is_refused_by_hook() {}
            micros(start) / 1e3
        };
        let mut round = || quantile(&(0..200).map(|_| trip()).collect::<Vec<_>>(), 0.99);
        let p99 = (0..self.rounds).map(|_| round()).collect();
        assert_eq!(agent.metric("breaker_rejections_total", &[]), 200.0 * self.rounds as f64);
        report.alone("From the tripping failure to a refusal, p99", "ms", p99, Target::AtMost(1.0));
    }

    fn refusals(&self, report: &mut Report, count: u16, most: f64) {
        let hosts = [[192, 0, 2, 7], [203, 0, 113, 7]];
        let target = |side: usize, index: u16| SocketAddr::from((hosts[side], 1000 + index));
        let open: Vec<_> = (0..count).map(|index| target(GUARDED, index).to_string()).collect();
        let open: Vec<_> = open.iter().map(String::as_str).collect();
        let agent = self.lab.agent(&Lab::direct(&open, "", ""));
        agent.cli(&["force", "open", "web"]);
        let elements = (0..count).map(|index| target(1, index).to_string().replace(':', " . "));
        let rules = format!(
            "table ip peer {{
               set open {{ type ipv4_addr . inet_service; elements = {{ {} }}; }}
               chain out {{ type filter hook output priority 0; ip daddr . tcp dport @open reject with tcp reset; }}
             }}\n",
            elements.collect::<Vec<_>>().join(",")
        );
        succeed(std::process::Command::new("nft").arg("-f").arg(self.lab.write("nft", rules)));
        let mut random = fastrand::Rng::with_seed(1);
        let [ours, theirs] = self.in_turns(|side, socket| {
            timed_connect(&socket, target(side, random.u16(..count)), Err(Errno::ECONNREFUSED))
        });
        assert_eq!(agent.metric("breaker_rejections_total", &[]), (CALLS * self.rounds) as f64);
        agent.cli(&["reset", "web"]);
        sh("nft delete table ip peer");
        let what = format!("Refused `connect()`, with {count} open");
        report.compare(&what, "µs", ours, ("nftables", theirs), Target::Ratio(most));
    }
}
