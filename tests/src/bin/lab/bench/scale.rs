//! What the agent costs with 10,000 endpoints, beside 1,000, and what it keeps after a burst.

use std::{thread, time::Duration};

use breaker_tests::{Agent, Lab, get};

use super::{
    load::{Load, Requests},
    origins,
    peers::{self, Ports, Route},
    proxies::MIB,
    report::{Report, Target},
};

const PORTS: Ports = Ports(4000);
/// Each figure's name, unit and target. The same request twice differs by up to 5%.
const FIGURES: [(&str, &str, Target); 6] = [
    ("start-up, CPU", "ms", Target::Ratio(10.0)),
    ("reload with one change, CPU", "ms", Target::AtMost(60.0)),
    ("scrape, CPU", "ms", Target::AtMost(25.0)),
    ("`force open` and `reset` of half of them, CPU", "ms", Target::Ratio(15.0)),
    ("peak memory", "MiB", Target::AtMost(40.0)),
    ("proxied request, CPU", "µs", Target::Ratio(1.05)),
];

pub fn measure(report: &mut Report, rounds: usize) {
    let lab = Lab::new();
    let _origin = origins::http(&lab);
    let (few, many): (Vec<_>, Vec<_>) =
        (0..rounds).map(|_| (figures(&lab, 1_000), figures(&lab, 10_000))).unzip();
    for (index, (name, unit, target)) in FIGURES.into_iter().enumerate() {
        let [few, many] =
            [&few, &many].map(|rounds| rounds.iter().map(|round| round[index]).collect());
        report.compare(&format!("10,000 endpoints: {name}"), unit, many, ("1,000", few), target);
    }
}

fn figures(lab: &Lab, count: u16) -> [f64; FIGURES.len()] {
    let endpoints = endpoints(count);
    let agent = peers::agent(lab, PORTS, 1, &endpoints);
    let cpu = || agent.process.cpu_time().as_secs_f64() * 1e3;
    let started = cpu();
    agent.reload(&peers::agent_config(lab, PORTS, &(endpoints + "retries = 2\n")));
    let reloaded = cpu();
    assert_eq!(get(Agent::ADMIN, "/metrics").status, 200);
    let scraped = cpu();
    let request = Load::PLAIN.run(lab, &agent.process, PORTS).cpu;
    let (memory, before) = (agent.peak_memory() as f64 / MIB, cpu());
    agent.cli(&["force", "open", "plain"]);
    agent.cli(&["reset", "plain"]);
    [started, reloaded - started, scraped - reloaded, cpu() - before, memory, request]
}

/// Half are the fallback of the upstream that takes the load, and half are upstreams of their own.
pub fn endpoints(count: u16) -> String {
    let urls = |host| (0..count / 2).map(move |index| format!("http://{host}:{}", 1000 + index));
    let others = urls("192.0.2.8")
        .enumerate()
        .map(|(index, url)| format!("[upstreams.u{index}]\nendpoints = [{url:?}]\n"));
    format!(
        "fallback = {:?}\n{}",
        urls("192.0.2.7").collect::<Vec<_>>(),
        others.collect::<String>()
    )
}

/// A thousand clients fetch large files while the config is reloaded, with a new endpoint each time.
pub fn measure_burst(report: &mut Report) {
    const RELOADS: u16 = 359;
    let lab = Lab::new();
    let _origin = origins::http(&lab);
    let agent = peers::agent(&lab, PORTS, 1, "");
    let size = |field| agent.process.status_field(field) as f64 / 1024.0;
    Load::PLAIN.run(&lab, &agent.process, PORTS);
    let before = size("VmRSS");
    let burst = Requests { connections: 1_000, seconds: 10, file: Some(1 << 20), ..Requests::BARE };
    thread::scope(|scope| {
        scope.spawn(|| Load::Requests(Route::Plain, burst).run(&lab, &agent.process, PORTS));
        for turn in 0..RELOADS {
            let fallback = format!("fallback = ['http://192.0.2.7:{}']\n", 1000 + turn);
            agent.reload(&peers::agent_config(&lab, PORTS, &fallback));
        }
    });
    let peak = size("VmHWM");
    thread::sleep(Duration::from_secs(60));
    let what = format!("A burst with {RELOADS} reloads: memory");
    report.compare(
        &format!("{what} at its peak"),
        "MiB",
        vec![peak],
        ("before", vec![before]),
        Target::None,
    );
    let kept = vec![size("VmRSS") - before];
    report.alone(
        &format!("{what} that is still held a minute later"),
        "MiB",
        kept,
        Target::AtMost(10.0),
    );
}
