//! The proxy beside HAProxy and nginx.

use std::path::Path;

use breaker_tests::{Lab, Process, succeed};

use super::{
    peers::{self, GIB, Port, wrk},
    report::{Report, Rounds, Target, median},
};

pub const MIB: f64 = (1 << 20) as f64;

struct Proxy<'a> {
    name: &'static str,
    port: Port,
    process: &'a Process,
    cpu: Rounds,
    p99: Rounds,
    rejection: Rounds,
    download: Rounds,
}

pub fn measure(report: &mut Report, rounds: usize, envoy: Option<&Path>) {
    let lab = Lab::new();
    let _origin = peers::origin(&lab);
    let ports = [4000, 4010, 4020, 4030].map(Port);
    let agent = peers::agent(&lab, ports[0], "");
    let (haproxy, nginx) = (peers::haproxy(&lab, ports[1]), peers::nginx(&lab, ports[2]));
    let envoy = envoy.map(|binary| peers::envoy(&lab, ports[3], binary));
    let named = [("ours", &agent.process), ("HAProxy", &haproxy), ("nginx", &nginx)];
    let named = named.into_iter().chain(envoy.iter().map(|envoy| ("Envoy", envoy)));
    let mut proxies: Vec<_> = named
        .zip(ports)
        .map(|((name, process), port)| {
            let (cpu, p99, rejection, download) = Default::default();
            Proxy { name, port, process, cpu, p99, rejection, download }
        })
        .collect();

    in_turns(&mut proxies, rounds, |proxy| {
        let run = wrk(&lab, proxy.process, &proxy.port.live(), false);
        proxy.cpu.push(run.cpu);
        proxy.p99.push(run.p99);
    });
    in_turns(&mut proxies, rounds, |proxy| {
        proxy.rejection.push(wrk(&lab, proxy.process, &proxy.port.dead(), true).cpu);
    });
    let before_downloads = agent.peak_memory();
    in_turns(&mut proxies, rounds, |proxy| {
        let (mut curl, before) = (peers::load("curl"), proxy.process.cpu_time());
        curl.args(["--silent", "--noproxy", "*", "-o", "/dev/null", "-w", "%{size_download}"]);
        assert_eq!(succeed(curl.arg(format!("http://{}/big", proxy.port.live()))), GIB.to_string());
        proxy.download.push((proxy.process.cpu_time() - before).as_secs_f64() * 1e3);
    });

    let (ours, peers) = proxies.split_first().unwrap();
    let mut compare = |what, unit, most, figure: for<'a> fn(&'a Proxy) -> &'a Rounds| {
        let best = peers.iter().map(|peer| median(figure(peer))).fold(f64::MAX, f64::min);
        for peer in peers {
            let is_best = median(figure(peer)) == best;
            let target = if is_best { Target::Ratio(most) } else { Target::None };
            report.compare(
                what,
                unit,
                figure(ours).clone(),
                (peer.name, figure(peer).clone()),
                target,
            );
        }
    };
    compare("Proxied request, CPU", "µs", 1.0, |proxy| &proxy.cpu);
    compare("Proxied request, p99", "ms", 1.0, |proxy| &proxy.p99);
    compare("Rejected request, CPU", "µs", 0.9, |proxy| &proxy.rejection);
    compare("1 GiB download, CPU", "ms", 1.2, |proxy| &proxy.download);
    let growth = (agent.peak_memory() as f64 - before_downloads as f64) / MIB;
    report.alone("Memory added by the downloads", "MiB", vec![growth], Target::AtMost(1.0));
    for peer in peers {
        let theirs = (peer.name, vec![peer.process.status_field("VmHWM") as f64 / 1024.0]);
        let (what, ours) =
            ("Peak memory, with kernel maps", vec![agent.peak_memory() as f64 / MIB]);
        let target = if peer.name == "HAProxy" { Target::AtMost(15.0) } else { Target::None };
        report.compare(what, "MiB", ours, theirs, target);
    }
}

/// Each round begins with another of them.
fn in_turns(proxies: &mut [Proxy], rounds: usize, mut run: impl FnMut(&mut Proxy)) {
    for round in 0..rounds {
        (0..proxies.len()).for_each(|turn| run(&mut proxies[(round + turn) % proxies.len()]));
    }
}
