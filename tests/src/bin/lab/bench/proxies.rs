//! The proxy beside HAProxy and nginx, and Envoy if there is one.
//!
//! All of them run at the same time on one CPU, each under a load of its own, so a change in the
//! machine's speed hits them alike. Taking turns was rejected: a ratio then moves by 0.2 between runs.

use std::path::Path;

use breaker_tests::{Lab, Process, together};

use super::{
    load::{Load, Requests, Run, pin},
    origins,
    peers::{self, Ports, Route},
    report::{Report, Rounds, Target},
};

pub const MIB: f64 = (1 << 20) as f64;
const OURS: Ports = Ports(4000);

/// The release is not trained on this size, or on these headers.
const FROM_A_BROWSER: Requests = Requests {
    file: Some(12 * 1024),
    headers: &[
        "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
        "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
        "Accept-Language: en-GB,en;q=0.5",
        "Accept-Encoding: gzip, deflate, br, zstd",
        "Referer: http://app.example.com/orders?page=2",
        "Cookie: theme=dark; basket=7f3a9c1e5b2d4086; seen=1",
        "Sec-Fetch-Dest: document",
        "Sec-Fetch-Mode: navigate",
        "Sec-Fetch-Site: same-origin",
        "Priority: u=0, i",
    ],
    ..Requests::BARE
};
/// Each load's name, unit and highest ratio. Memory is taken after the first list, and again at the end.
const PLAIN: [(Load, &str, &str, f64); 2] = [
    (Load::PLAIN, "Proxied request", "µs", 1.0),
    (Load::Requests(Route::Dead, Requests::BARE), "Rejected request", "µs", 0.85),
];
const OTHERS: [(Load, &str, &str, f64); 6] = [
    (Load::Requests(Route::Plain, FROM_A_BROWSER), "A browser's request for 12 KiB", "µs", 1.0),
    (Load::Requests(Route::Tls, Requests::BARE), "Request to a TLS endpoint", "µs", 1.0),
    (
        Load::Requests(Route::Plain, Requests::ON_NEW_CONNECTIONS),
        "Request on a new connection",
        "µs",
        1.0,
    ),
    (Load::Calls(1024), "gRPC call", "µs", 1.0),
    (Load::Download(Route::Plain), "1 GiB download", "ms", 1.0),
    (Load::Download(Route::Tls), "1 GiB download from TLS", "ms", 1.0),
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

    // It is a process of its own, so that its CPU time is not counted as HAProxy's.
    let (relay, ports) = (peers::haproxy(&lab, Ports(4040)), Ports(4040));
    let relay = Proxy { name: "bare relay", process: &relay, ports };

    PLAIN.iter().for_each(|case| compare(report, &lab, &proxies, relay, case, rounds));
    let sizes = |proxy: &Proxy, field| vec![proxy.process.status_field(field) as f64 / 1024.0];
    let mut resident = proxies.iter().map(|proxy| (proxy.name, sizes(proxy, "VmRSS")));
    let (ours, haproxy) = (resident.next().unwrap().1, resident.next().unwrap());
    let others = resident.collect();
    report.compare_all(
        "Resident memory after those",
        "MiB",
        ours,
        haproxy,
        others,
        Target::Ratio(1.0),
    );

    OTHERS.iter().for_each(|case| compare(report, &lab, &proxies, relay, case, rounds));
    let mut peaks = Vec::from_iter(proxies.iter().map(|proxy| (proxy.name, sizes(proxy, "VmHWM"))));
    peaks[0].1 = vec![agent.peak_memory() as f64 / MIB];
    report.among("Peak memory after every load, with kernel maps", "MiB", peaks, Target::None);
}

fn compare(
    report: &mut Report,
    lab: &Lab,
    proxies: &[Proxy],
    relay: Proxy,
    &(load, what, unit, most): &(Load, &str, &'static str, f64),
    rounds: usize,
) {
    let relay = load.relayed().map(|load| (relay, load));
    let sides: Vec<_> = proxies.iter().map(|&proxy| (proxy, load)).chain(relay).collect();
    let round = || {
        together(sides.len(), |side| {
            let (proxy, load) = sides[side];
            load.run(lab, proxy.process, proxy.ports)
        })
    };
    // A first round fills the pools.
    round();
    let runs: Vec<_> = (0..rounds).map(|_| round()).collect();
    let mut add = |figure: &str, unit, most, value: fn(&Run) -> Option<f64>| {
        let named = sides.iter().enumerate().map(|(side, (proxy, _))| {
            (proxy.name, runs.iter().filter_map(|round| value(&round[side])).collect::<Rounds>())
        });
        report.among(&format!("{what}, {figure}"), unit, named.collect(), Target::Ratio(most));
    };
    add("CPU", unit, most, |run| Some(run.cpu));
    if load == Load::PLAIN {
        add("p99", "ms", 1.0, |run| run.p99);
    }
}

/// Two workers beside one. Both agents may use both CPUs, and so share the first with the load.
pub fn measure_workers(report: &mut Report, rounds: usize) {
    let round_ended = std::sync::Barrier::new(2);
    // Each has a lab of its own, since an agent's admin port is fixed.
    let [one, two] = together(2, |index| {
        let lab = Lab::new();
        let _origin = origins::http(&lab);
        let agent = peers::agent(&lab, OURS, index as u8 + 1, "");
        pin(&agent.process, "0,1");
        let round = |_| {
            round_ended.wait();
            Load::PLAIN.run(&lab, &agent.process, OURS).cpu
        };
        (0..rounds).map(round).collect::<Rounds>()
    })
    .try_into()
    .unwrap();
    report.compare("Two workers, CPU per request", "µs", two, ("one", one), Target::Ratio(1.05));
}
