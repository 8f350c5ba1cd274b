//! The load that a proxy is put under, and what one round of it costs the proxy.

use std::process::Command;

use breaker_tests::{Lab, Process, sh, succeed};

use super::{
    origins::{self, GIB},
    peers::{Ports, Route},
};

/// The load and the origins share the first CPU, so that the proxy has the second to itself.
pub const LOAD_CPU: &str = "0";
pub const PROXY_CPU: &str = "1";

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// A second of requests, on 64 connections that are kept alive.
    Requests(Route),
    /// The same, with a new connection for each.
    Connections(Route),
    /// 10,000 unary gRPC calls, on 8 connections with 8 streams each.
    Calls(Route),
    Download(Route),
}

pub struct Run {
    /// The proxy's, in microseconds for each request, or in milliseconds for a download.
    pub cpu: f64,
    /// In milliseconds. It is known for HTTP/1 requests alone.
    pub p99: Option<f64>,
}

pub fn pin(process: &Process, cpus: &str) {
    sh(&format!("taskset --all-tasks --cpu-list --pid {cpus} {}", process.id()));
}

fn pinned(program: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", LOAD_CPU, program]);
    command
}

impl Load {
    /// The same load, past HTTP.
    pub fn relayed(self) -> Option<Self> {
        match self {
            Self::Requests(Route::Plain) => Some(Self::Requests(Route::Relay)),
            Self::Download(Route::Plain) => Some(Self::Download(Route::Relay)),
            _ => None,
        }
    }

    pub fn run(self, lab: &Lab, proxy: &Process, ports: Ports) -> Run {
        let url = |route| format!("http://{}/", ports.of(route));
        let before = proxy.cpu_time();
        let (count, p99) = match self {
            Self::Requests(route) => wrk(lab, &[&url(route)], route == Route::Dead),
            Self::Connections(route) => wrk(lab, &["-H", "Connection: close", &url(route)], false),
            Self::Calls(route) => (h2load(lab, &url(route)), None),
            Self::Download(route) => {
                let mut curl = pinned("curl");
                curl.args(["-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{size_download}"]);
                assert_eq!(succeed(curl.arg(url(route) + "big")), GIB.to_string());
                (1e3, None)
            }
        };
        Run { cpu: (proxy.cpu_time() - before).as_secs_f64() * 1e6 / count, p99 }
    }
}

/// The count of requests, which must all succeed or all be rejected, and their p99.
fn wrk(lab: &Lab, arguments: &[&str], rejected: bool) -> (f64, Option<f64>) {
    let script = "function done(all, latency)
        local e = all.errors
        print(all.requests, e.status, e.connect + e.read + e.write + e.timeout, latency:percentile(99))
      end";
    let mut wrk = pinned("wrk");
    wrk.args(["-t1", "-c64", "-d1s", "-s"]).arg(lab.write("summary.lua", script));
    let output = succeed(wrk.args(arguments));
    let numbers = output.lines().last().unwrap().split('\t').map(|word| word.parse().unwrap());
    let [requests, refused, errors, p99]: [f64; 4] =
        numbers.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!((refused, errors), (if rejected { requests } else { 0.0 }, 0.0), "{output}");
    (requests, Some(p99 / 1e3))
}

/// The count of calls, which must all succeed. They are counted and not timed, since a call that is
/// cancelled at the end of a round would be another kind of work.
fn h2load(lab: &Lab, url: &str) -> f64 {
    const CALLS: u32 = 10_000;
    let mut h2load = pinned("h2load");
    h2load.args(["-c8", "-m8", "-H", "content-type: application/grpc", "-H", "te: trailers"]);
    h2load.arg(format!("-n{CALLS}")).arg("-d").arg(origins::message(lab));
    let output = succeed(h2load.arg(format!("{url}echo.Echo/Say.grpc")));
    // An error in gRPC has the status 200 too, but no message.
    let data = format!("({}) data", CALLS * 1029);
    assert!(output.contains(&format!(" {CALLS} succeeded")) && output.contains(&data), "{output}");
    CALLS.into()
}
