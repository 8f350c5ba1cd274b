//! How the agent's costs grow from 1,000 endpoints to 10,000.

use breaker_tests::{Agent, Lab, get};

use super::{
    peers::{self, Port, wrk},
    proxies::MIB,
    report::{Report, Target},
};

const PORT: Port = Port(4000);
/// Each figure's name, unit and highest ratio. The same request twice differs by up to 5%.
const FIGURES: [(&str, &str, f64); 5] = [
    ("start-up, CPU", "ms", 10.0),
    ("reload, CPU", "ms", 10.0),
    ("scrape, CPU", "ms", 10.0),
    ("peak memory", "MiB", 10.0),
    ("proxied request, CPU", "µs", 1.05),
];

pub fn measure(report: &mut Report, rounds: usize) {
    let lab = Lab::new();
    let _origin = peers::origin(&lab);
    let (few, many): (Vec<_>, Vec<_>) =
        (0..rounds).map(|_| (figures(&lab, 1_000), figures(&lab, 10_000))).unzip();
    for (index, (name, unit, most)) in FIGURES.into_iter().enumerate() {
        let [few, many] =
            [&few, &many].map(|rounds| rounds.iter().map(|round| round[index]).collect());
        let what = format!("10,000 endpoints: {name}");
        report.compare(&what, unit, many, ("1,000", few), Target::Ratio(most));
    }
}

fn figures(lab: &Lab, count: u16) -> [f64; FIGURES.len()] {
    let agent = peers::agent(lab, PORT, &endpoints(count, 1));
    let cpu = || agent.process.cpu_time().as_secs_f64() * 1e3;
    let started = cpu();
    agent.reload(&peers::agent_config(PORT, &endpoints(count, 2)));
    let reloaded = cpu();
    assert_eq!(get(Agent::ADMIN, "/metrics").status, 200);
    let scraped = cpu();
    let request = wrk(lab, &agent.process, &PORT.live(), false).cpu;
    [started, reloaded - started, scraped - reloaded, agent.peak_memory() as f64 / MIB, request]
}

/// Half are the fallback of the upstream that takes the load, and half are upstreams of their own.
fn endpoints(count: u16, retries: u8) -> String {
    let urls = |host| (0..count / 2).map(move |index| format!("http://{host}:{}", 1000 + index));
    let others = urls("192.0.2.8").enumerate().map(|(index, url)| {
        format!("[upstreams.u{index}]\nendpoints = [{url:?}]\nretries = {retries}\n")
    });
    format!(
        "fallback = {:?}\n{}",
        urls("192.0.2.7").collect::<Vec<_>>(),
        others.collect::<String>()
    )
}
