//! Real clients with their default timeouts, alone and under `exec` with no config. They mostly
//! wait, so all run at once, each in a lab of its own.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::{FETCHERS, Lab, ORIGIN, Process, succeed, together};

use super::report::{Report, Target};

const SERVER: &str = "192.0.2.10:80";
/// Between starts, so that one client's start-up does not slow another's.
const STAGGER: Duration = Duration::from_secs(3);
const MANY: &str = "seq 200 | xargs -P 8 -I N curl --silent --noproxy '*' --max-time 2 $0/N";

#[derive(Clone, Copy)]
enum Job {
    BlackHole(&'static str),
    Many,
}

pub fn measure(report: &mut Report) {
    let clients = FETCHERS.map(|(client, _)| client);
    let jobs = [&clients.map(Job::BlackHole)[..], &[Job::Many]].concat();
    let times = together(jobs.len() * 2, |index| {
        sleep(STAGGER * index as u32);
        run(jobs[index / 2], index % 2 == 0)
    });
    for (job, times) in jobs.iter().zip(times.chunks(2)) {
        let (what, target) = match job {
            Job::BlackHole("npm") => ("npm at a black hole".into(), Target::None),
            Job::BlackHole(client) => (format!("{client} at a black hole"), Target::Ratio(0.2)),
            Job::Many => ("200 fetches from a black hole".into(), Target::Ratio(0.1)),
        };
        report.compare(&what, "s", vec![times[0]], ("no agent", vec![times[1]]), target);
    }
}

/// What `exec` adds to a job in which nothing fails.
pub fn measure_overhead(report: &mut Report, rounds: usize) {
    let lab = Lab::new();
    let round = |_| {
        let start = Instant::now();
        succeed(lab.exec(None).arg("true"));
        start.elapsed().as_secs_f64() * 1e3
    };
    report.alone("`exec -- true`", "ms", (0..rounds).map(round).collect(), Target::AtMost(50.0));
}

/// The wall time. The client has to fail.
fn run(job: Job, guarded: bool) -> f64 {
    let lab = Lab::new();
    lab.write("hosts", format!("192.0.2.10 {ORIGIN}\n"));
    let root = lab.packages();
    let _server = lab.nginx(SERVER, &format!("server {{ listen {SERVER}; root {root:?}; }}"));
    lab.black_hole(SERVER);
    let mut env: Command = if guarded { lab.exec(None) } else { lab.guarded("env") };
    env.arg("env");
    let url = format!("http://{ORIGIN}");
    let mut command = match job {
        Job::BlackHole(client) => lab.fetch(env, client, &url, ""),
        Job::Many => {
            env.args(["sh", "-c", MANY, &url]);
            env
        }
    };
    let (start, mut client) = (Instant::now(), Process::quiet(&mut command));
    assert!(!client.0.wait().unwrap().success(), "{command:?}");
    start.elapsed().as_secs_f64()
}
