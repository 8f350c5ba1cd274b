//! Real clients with their default timeouts, in each kind of outage, alone and under `exec` with no
//! config. They mostly wait, so many run at a time, each in a lab of its own.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
    sync::{Arc, OnceLock},
    thread::{sleep, spawn},
    time::{Duration, Instant},
};

use breaker_tests::{Dns, Firewall, Lab, ORIGIN, Process, ms, together};

use super::{
    clients::{self, CLIENTS, PSQL},
    report::{Report, Target},
};

const FIRST: &str = "192.0.2.10";
const SECOND: &str = "192.0.2.11";
/// Where the real server is, behind whatever stands at the name's addresses.
const BEHIND: &str = "127.0.0.1:8080";
/// Between starts, so that one client's start-up does not slow another's.
const STAGGER: Duration = Duration::from_millis(1_200);
/// A client that is still waiting then is stopped.
const LONGEST: Duration = Duration::from_secs(150);
/// A client that alone waits longer than the first must be told within the second, plus its backoff.
const PROMISE: (f64, f64) = (120.0, 25.0);

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    BlackHole,
    OneOfTwo,
    MidDownload(Victim),
    Pooled(Victim),
    FrozenTls,
    /// Nothing listens. The time that a client takes then is its own backoff.
    Refused,
}

/// Whose packets are dropped.
#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Server,
    /// Only the first connection that gets an answer, as when a NAT forgets it.
    Flow,
}

const OUTAGES: [(&str, Outage); 7] = [
    ("Black hole", Outage::BlackHole),
    ("One of two addresses dead", Outage::OneOfTwo),
    ("Vanished in mid-download", Outage::MidDownload(Victim::Server)),
    ("Vanished under a pooled connection", Outage::Pooled(Victim::Server)),
    ("One flow dropped in mid-download", Outage::MidDownload(Victim::Flow)),
    ("One pooled flow dropped", Outage::Pooled(Victim::Flow)),
    ("Frozen TLS server", Outage::FrozenTls),
];

/// The seconds from the outage's start to the client's end, and whether it passed.
type Ending = (f64, bool);

/// Runs the cells whose "outage, client" contains `only`, prints a table of its own, and says whether
/// every client was told and none was harmed. One that was told late is a missed target.
pub fn measure(report: &mut Report, only: &str) -> bool {
    let is_chosen = |outage: &str, client: &str| format!("{outage}, {client}").contains(only);
    let (mut outages, mut clients) = (OUTAGES.to_vec(), CLIENTS.to_vec());
    outages.retain(|(outage, _)| CLIENTS.iter().any(|client| is_chosen(outage, client)));
    clients.retain(|client| OUTAGES.iter().any(|(outage, _)| is_chosen(outage, client)));
    assert!(!clients.is_empty(), "no cell of `outages` has {only:?} in its name");
    let programs = clients::build();
    let pairs =
        outages.iter().flat_map(|&(_, outage)| clients.iter().map(move |&client| (outage, client)));
    let mut runs: Vec<_> = pairs.flat_map(|pair| [(pair, true), (pair, false)]).collect();
    runs.extend(clients.iter().map(|&client| ((Outage::Refused, client), false)));
    let endings = together(runs.len(), |index| {
        sleep(STAGGER * index as u32);
        let ((outage, client), guarded) = runs[index];
        run(outage, client, guarded, programs.path())
    });
    let (cells, backoffs) = endings.split_at(outages.len() * clients.len() * 2);

    let mut table = format!("| Seconds, alone → with us | {} |\n", clients.join(" | "));
    table += &format!("|---{}|\n", "|---".repeat(clients.len()));
    let (mut late, mut harmed, mut untold) = (0, 0, 0);
    for ((name, _), row) in outages.iter().zip(cells.chunks(clients.len() * 2)) {
        table += &format!("| {name} |");
        for (pair, (backoff, _)) in row.chunks(2).zip(backoffs) {
            let [ours, alone] = [pair[0], pair[1]];
            let is_late = alone.0 > PROMISE.0 && ours.0 > PROMISE.1 + backoff;
            (late, harmed) = (late + u32::from(is_late), harmed + u32::from(alone.1 && !ours.1));
            untold += u32::from(ours.0 >= LONGEST.as_secs_f64());
            table += &format!(
                " {} → {}{} |",
                show(alone),
                show(ours),
                if is_late { " **late**" } else { "" }
            );
        }
        table += "\n";
    }
    let backoffs: Vec<_> = backoffs.iter().map(|&it| show(it)).collect();
    println!("{table}| Its own backoff, when refused | {} |\n", backoffs.join(" | "));
    report.alone(
        "Outages: clients that are told late",
        "clients",
        vec![late.into()],
        Target::AtMost(0.0),
    );
    report.alone("Outages: jobs that fail only with us", "jobs", vec![harmed.into()], Target::None);

    if !only.is_empty() {
        return harmed + untold == 0;
    }
    let lost = ["curl", PSQL].map(|client| {
        let lost = lost_while_steering(client, programs.path());
        let what = format!("With `steer`, of 30 runs of {client} with a dead endpoint: lost");
        report.alone(&what, "runs", vec![lost.into()], Target::AtMost(1.0));
        lost
    });
    harmed + untold == 0 && lost.iter().all(|&lost| lost <= 1)
}

fn show((seconds, passed): Ending) -> String {
    if seconds >= LONGEST.as_secs_f64() {
        format!("over {}", LONGEST.as_secs())
    } else {
        format!("{seconds:.0}{}", if passed { " ✓" } else { "" })
    }
}

fn run(outage: Outage, client: &str, guarded: bool, programs: &Path) -> Ending {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set(ORIGIN, if outage == Outage::OneOfTwo { &[FIRST, SECOND] } else { &[FIRST] });
    let (scheme, port) = if outage == Outage::FrozenTls { ("https", 443) } else { ("http", 80) };
    let port = if client == PSQL { 5432 } else { port };
    let (first, began) = (format!("{FIRST}:{port}"), Arc::new(OnceLock::new()));
    let is_served = matches!(outage, Outage::OneOfTwo | Outage::MidDownload(_) | Outage::Pooled(_));
    let _server = is_served.then(|| clients::serve(&lab, client, BEHIND, programs));
    let _frozen = (outage == Outage::FrozenTls).then(|| TcpListener::bind(&first).unwrap());
    match outage {
        Outage::BlackHole => lab.black_hole(&first),
        Outage::OneOfTwo => {
            lab.black_hole(&first);
            relay(&format!("{SECOND}:{port}"), outage, began.clone());
        }
        Outage::MidDownload(_) | Outage::Pooled(_) => relay(&first, outage, began.clone()),
        Outage::FrozenTls | Outage::Refused => {}
    }
    let mut env: Command = if guarded { lab.exec(None) } else { lab.guarded("env") };
    env.arg("env");
    let mut command = clients::fetch(&lab, env, client, &format!("{scheme}://{ORIGIN}"), programs);
    let (start, mut job) = (Instant::now(), Process::quiet(&mut command));
    let elapsed = || began.get().unwrap_or(&start).elapsed();
    while !job.has_ended() && elapsed() < LONGEST {
        sleep(ms(50));
    }
    let strikes_later = matches!(outage, Outage::MidDownload(_) | Outage::Pooled(_));
    assert_eq!(began.get().is_some(), strikes_later, "{client} never met its outage");
    (elapsed().as_secs_f64(), job.has_ended() && job.wait().success())
}

/// Passes connections on to the server, until it is time for `outage` to strike.
fn relay(at: &str, outage: Outage, began: Arc<OnceLock<Instant>>) {
    let listener = TcpListener::bind(at).unwrap();
    let drop_packets = |field: &str, ports: &str| {
        Firewall::with(&format!("tcp {field} {{ {ports} }} drop"));
    };
    let is_one_flow =
        matches!(outage, Outage::MidDownload(Victim::Flow) | Outage::Pooled(Victim::Flow));
    let pass_on = move |mut client: TcpStream| {
        let mut server = TcpStream::connect(BEHIND).unwrap();
        let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
        spawn(move || std::io::copy(&mut from, &mut to));
        let mut buffer = [0; 65_536];
        while let Ok(length @ 1..) = server.read(&mut buffer) {
            let chunk = &buffer[..length];
            let is_answer =
                chunk.starts_with(b"HTTP/1.1 200") || chunk.windows(6).any(|it| it == b"answer");
            let is_struck = outage != Outage::OneOfTwo
                && is_answer
                && (began.set(Instant::now()).is_ok() || !is_one_flow);
            if !is_struck {
                _ = client.write_all(chunk);
                continue;
            }
            // The client gets all of its first answer, or all but the end, and then nothing.
            let (up, down, ports) = if is_one_flow {
                ("sport", "dport", client.peer_addr().unwrap().port().to_string())
            } else {
                ("dport", "sport", "80, 5432".into())
            };
            let withheld = if matches!(outage, Outage::Pooled(_)) { 0 } else { 5 };
            drop_packets(up, &ports);
            _ = client.write_all(&chunk[..length - withheld]);
            drop_packets(down, &ports);
            sleep(LONGEST * 2);
        }
    };
    spawn(move || {
        for client in listener.incoming().flatten() {
            let pass_on = pass_on.clone();
            spawn(move || pass_on(client));
        }
    });
}

/// The first of two endpoints is black-holed, and each run may take 2 s.
fn lost_while_steering(client: &str, programs: &Path) -> u32 {
    let lab = Lab::new();
    let port = if client == PSQL { 5432 } else { 80 };
    let [primary, standby] = [FIRST, SECOND].map(|host| format!("{host}:{port}"));
    lab.write("hosts", format!("{FIRST} {ORIGIN}\n"));
    let _server = clients::serve(&lab, client, &standby, programs);
    let _agent = lab.agent(&Lab::direct(&[&primary, &standby], "", "steer = true"));
    lab.black_hole(&primary);
    let fails = |_: &u32| {
        let mut env = lab.guarded("timeout");
        env.args(["2", "env"]);
        let mut command = clients::fetch(&lab, env, client, &format!("http://{ORIGIN}"), programs);
        sleep(ms(400));
        !Process::quiet(&mut command).wait().success()
    };
    (0..30).filter(fails).count() as u32
}
