//! Real clients and a crowd of raw ones, through troubles that they outlast when left alone. Each
//! runs once under `exec` with no config and once without. They mostly wait, so many run at a time.

use std::{
    net::TcpStream,
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::{FETCHERS, Lab, Link, ORIGIN, Process, ms, together};
use nix::sys::signal::Signal;

use super::{
    lookalikes,
    report::{Report, Target},
};

const SERVER: &str = "192.0.2.10:80";
const CROWD: &str = "crowd";
const BACKLOG: usize = 128;
/// Between starts, so that one client's start-up does not slow another's.
const STAGGER: Duration = Duration::from_millis(1_250);
/// How much later a job may end with the agent, and how soon traffic must be back after an outage.
const MARGIN: f64 = 2.0;

#[derive(Clone, Copy)]
enum Trouble {
    /// For this many seconds from the client's first SYN.
    Outage(u64),
    FullBacklog,
    /// The round trip in milliseconds, and the share of packets that is lost each way.
    Link(u64, f64),
}

const TROUBLES: [(&str, Trouble); 8] = [
    ("30% loss", Trouble::Link(20, 0.3)),
    ("10% loss", Trouble::Link(20, 0.1)),
    ("a 2.2 s round trip", Trouble::Link(2_200, 0.0)),
    ("a backlog that is full for 3.5 s", Trouble::FullBacklog),
    ("a 9 s outage", Trouble::Outage(9)),
    ("a 6 s outage", Trouble::Outage(6)),
    ("a 3 s outage", Trouble::Outage(3)),
    ("a 1 s outage", Trouble::Outage(1)),
];

/// Runs the cells whose name contains `only`, and says whether no job was harmed.
pub fn measure(report: &mut Report, only: &str) -> bool {
    const RECOVERY: &str = "Traffic is back after a 60 s outage";
    let clients = || FETCHERS.iter().map(|(client, _)| *client).chain([CROWD]);
    let cells: Vec<_> = TROUBLES
        .iter()
        .flat_map(|&(name, trouble)| clients().map(move |client| (name, trouble, client)))
        .filter(|(name, _, client)| format!("Through {name}, {client}").contains(only))
        .collect();
    let mut results = together(cells.len() * 2 + usize::from(RECOVERY.contains(only)), |index| {
        let Some(&(_, trouble, client)) = cells.get(index / 2) else {
            return (true, recovery());
        };
        sleep(STAGGER * index as u32);
        run(client, trouble, index % 2 == 0)
    });
    let lookalikes = lookalikes::measure(only);
    assert!(results.len() + lookalikes.len() > 0, "no cell of `harm` has {only:?} in its name");
    let mut harmless = true;
    for (_, back) in results.split_off(cells.len() * 2) {
        report.alone(RECOVERY, "s", vec![back], Target::AtMost(MARGIN));
        harmless &= back <= MARGIN;
    }
    let jobs: Vec<_> = cells.iter().zip(results.chunks(2)).collect();
    for row in jobs.chunk_by(|(left, _), (right, _)| left.0 == right.0) {
        let ((name, ..), _) = row[0];
        let jobs = row.iter().map(|&(&(_, _, client), pair)| (client, [pair[0], pair[1]]));
        harmless &= judge(report, &format!("Through {name}"), jobs);
    }
    assert!(lookalikes.iter().all(|(_, [_, alone])| alone.0), "{lookalikes:?}");
    if !lookalikes.is_empty() {
        harmless &=
            judge(report, "Healthy traffic that looks like an outage", lookalikes.into_iter());
    }
    harmless
}

/// Each job is given with whether it passed and its wall time, with the agent and without.
fn judge<'a>(
    report: &mut Report,
    name: &str,
    jobs: impl Iterator<Item = (&'a str, [(bool, f64); 2])>,
) -> bool {
    let (mut failed, mut latest) = (0, f64::MIN);
    for (job, [(passed, ours), (passed_alone, alone)]) in jobs {
        let [word, word_alone] =
            [passed, passed_alone].map(|it| if it { "passed" } else { "FAILED" });
        eprintln!("{name}, {job}: {word} in {ours:.1} s; alone, {word_alone} in {alone:.1} s");
        failed += u32::from(passed_alone && !passed);
        latest = latest.max(if passed_alone { ours - alone } else { f64::MIN });
    }
    let (failing, later) = (
        format!("{name}: jobs that fail only with us"),
        format!("{name}: the most that one ends later"),
    );
    report.alone(&failing, "jobs", vec![failed.into()], Target::AtMost(0.0));
    report.alone(&later, "s", vec![latest], Target::AtMost(MARGIN));
    failed == 0 && latest <= MARGIN
}

/// Whether the job passed, and its wall time.
fn run(client: &str, trouble: Trouble, guarded: bool) -> (bool, f64) {
    let lab = Lab::new();
    let link =
        if let Trouble::Link(rtt, loss) = trouble { Some(Link::new(ms(rtt), loss)) } else { None };
    let (listens, dialled) =
        if link.is_some() { (Link::NEAR, Link::FAR) } else { (SERVER, SERVER) };
    lab.write("hosts", format!("{} {ORIGIN}\n", dialled.trim_end_matches(":80")));
    let root = lab.packages();
    let server = lab.nginx(
        listens,
        &format!("server {{ listen {listens} backlog={BACKLOG}; root {root:?}; }}"),
    );
    let mut command = if guarded { lab.exec(None) } else { lab.guarded("env") };
    if client == CROWD {
        command.arg(Lab::program()).args([CROWD, dialled, "50"]);
    } else {
        command.arg("env");
        command = lab.fetch(command, client, &format!("http://{ORIGIN}"), "");
    }
    let mut queued = Vec::new();
    match trouble {
        Trouble::Outage(_) => lab.black_hole(SERVER),
        Trouble::FullBacklog => {
            server.signal(Signal::SIGSTOP);
            let connect = || TcpStream::connect_timeout(&SERVER.parse().unwrap(), ms(100)).ok();
            queued.extend(std::iter::from_fn(connect).take(2 * BACKLOG));
        }
        Trouble::Link(..) => {}
    }
    let (start, mut job) = (Instant::now(), Process::quiet(&mut command));
    match trouble {
        Trouble::Outage(seconds) => {
            lab.await_waiting_handshake();
            sleep(Duration::from_secs(seconds));
            lab.heal(SERVER);
        }
        Trouble::FullBacklog => {
            lab.await_waiting_handshake();
            sleep(ms(3_500));
            server.signal(Signal::SIGCONT);
        }
        Trouble::Link(..) => {}
    }
    (job.0.wait().unwrap().success(), start.elapsed().as_secs_f64())
}

/// The seconds from the end of a long outage until a client that keeps trying gets through.
fn recovery() -> f64 {
    let lab = Lab::new();
    let _server = breaker_tests::Server::start(SERVER);
    lab.black_hole(SERVER);
    let script =
        format!("until curl -s --noproxy '*' --connect-timeout 1 {SERVER}; do sleep 0.2; done");
    let mut job = Process::quiet(lab.exec(None).args(["sh", "-c", &script]));
    sleep(Duration::from_secs(60));
    lab.heal(SERVER);
    let healed = Instant::now();
    assert!(job.0.wait().unwrap().success());
    healed.elapsed().as_secs_f64()
}
