//! The proxy beside HAProxy and nginx, and Envoy if there is one.

use std::path::Path;

use breaker_tests::{Agent, Lab, Process, together};

use super::{
    load::{Load, Run, pin},
    origins,
    peers::{self, Ports, Route},
    report::{Report, Rounds, Target},
};

pub const MIB: f64 = (1 << 20) as f64;
const OURS: Ports = Ports(4000);
const HAPROXY: usize = 1;

/// Each load's name, unit and highest ratio. Memory is taken after the first list, and again at the end.
const PLAIN: [(Load, &str, &str, f64); 3] = [
    (Load::Requests(Route::Plain), "Proxied request", "µs", 0.95),
    (Load::Requests(Route::Dead), "Rejected request", "µs", 0.75),
    (Load::Download(Route::Plain), "1 GiB download", "ms", 0.6),
];
const OTHERS: [(Load, &str, &str, f64); 4] = [
    (Load::Requests(Route::Tls), "Request to a TLS endpoint", "µs", 0.9),
    (Load::Connections(Route::Plain), "Request on a new connection", "µs", 0.9),
    (Load::Calls(Route::Grpc), "gRPC call", "µs", 0.9),
    (Load::Download(Route::Tls), "1 GiB download from TLS", "ms", 0.9),
];

#[derive(Clone, Copy)]
struct Proxy<'a> {
    name: &'static str,
    process: &'a Process,
    ports: Ports,
}

pub fn measure(report: &mut Report, rounds: usize, envoy: Option<&Path>) {
    let lab = Lab::new();
    let _origins = (origins::http(&lab), origins::grpc(&lab));
    let ports = [OURS, Ports(4010), Ports(4020), Ports(4030)];
    let agent = peers::agent(&lab, ports[0], 1, "");
    let (haproxy, nginx) = (peers::haproxy(&lab, ports[1]), peers::nginx(&lab, ports[2]));
    let envoy = envoy.map(|binary| peers::envoy(&lab, ports[3], binary));
    let named = [("ours", &agent.process), ("HAProxy", &haproxy), ("nginx", &nginx)];
    let named = named.into_iter().chain(envoy.iter().map(|envoy| ("Envoy", envoy)));
    let proxies: Vec<_> =
        named.zip(ports).map(|((name, process), ports)| Proxy { name, process, ports }).collect();

    PLAIN.iter().for_each(|case| compare(report, &lab, &proxies, case, rounds));
    memory(
        report,
        "Peak memory after those, with kernel maps",
        &agent,
        &proxies,
        Target::AtMost(12.0),
    );
    OTHERS.iter().for_each(|case| compare(report, &lab, &proxies, case, rounds));
    memory(report, "Peak memory after every load", &agent, &proxies, Target::None);
}

fn compare(
    report: &mut Report,
    lab: &Lab,
    proxies: &[Proxy],
    &(load, what, unit, most): &(Load, &str, &'static str, f64),
    rounds: usize,
) {
    let relay = load.relayed().map(|load| (Proxy { name: "bare relay", ..proxies[HAPROXY] }, load));
    let sides: Vec<_> = proxies.iter().map(|&proxy| (proxy, load)).chain(relay).collect();
    let mut runs: Vec<Vec<Run>> = sides.iter().map(|_| Vec::new()).collect();
    // A first run fills the pools.
    sides.iter().for_each(|(proxy, load)| _ = load.run(lab, proxy.process, proxy.ports));
    for round in 0..rounds {
        // Each round begins with another of them.
        for side in (0..sides.len()).map(|turn| (round + turn) % sides.len()) {
            let (proxy, load) = sides[side];
            runs[side].push(load.run(lab, proxy.process, proxy.ports));
        }
    }
    let mut add = |figure: &str, unit, most, value: fn(&Run) -> Option<f64>| {
        let named = sides.iter().zip(&runs).map(|((proxy, _), runs)| {
            (proxy.name, runs.iter().filter_map(value).collect::<Rounds>())
        });
        report.among(&format!("{what}, {figure}"), unit, named.collect(), Target::Ratio(most));
    };
    add("CPU", unit, most, |run| Some(run.cpu));
    if load == Load::Requests(Route::Plain) {
        add("p99", "ms", 1.0, |run| run.p99);
    }
}

fn memory(report: &mut Report, what: &str, agent: &Agent, proxies: &[Proxy], target: Target) {
    let ours = ("ours", vec![agent.peak_memory() as f64 / MIB]);
    let peak = |it: &Proxy| (it.name, vec![it.process.status_field("VmHWM") as f64 / 1024.0]);
    report.among(
        what,
        "MiB",
        [ours].into_iter().chain(proxies[1..].iter().map(peak)).collect(),
        target,
    );
}

/// Two workers beside one. Both agents may use both CPUs, and so share the first with the load.
pub fn measure_workers(report: &mut Report, rounds: usize) {
    let turn = std::sync::Mutex::new(());
    let round_ended = std::sync::Barrier::new(2);
    // Each has a lab of its own, since an agent's admin port is fixed.
    let [one, two] = together(2, |index| {
        let lab = Lab::new();
        let _origin = origins::http(&lab);
        let agent = peers::agent(&lab, OURS, index as u8 + 1, "");
        pin(&agent.process, "0,1");
        let round = |_| {
            round_ended.wait();
            let _turn = turn.lock().unwrap();
            Load::Requests(Route::Plain).run(&lab, &agent.process, OURS).cpu
        };
        (0..rounds).map(round).collect::<Rounds>()
    })
    .try_into()
    .unwrap();
    report.compare("Two workers, CPU per request", "µs", two, ("one", one), Target::Ratio(1.05));
}
