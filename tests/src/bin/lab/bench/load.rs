//! The load that a proxy is put under, and what one round of it costs the proxy.

use std::process::Command;

use breaker_tests::{Lab, Process, sh, succeed};

use super::{
    origins::{self, GIB},
    peers::{Ports, Route},
};

/// The load and the origins share the first CPU, so that the proxies have the second to themselves.
pub const LOAD_CPU: &str = "0";
pub const PROXY_CPU: &str = "1";

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Requests(Route, Requests),
    /// 20,000 unary gRPC calls with a message of so many bytes, on 8 connections with 8 streams each.
    Calls(usize),
    Download(Route),
}

/// HTTP/1 requests, as fast as they are answered.
#[derive(Clone, Copy, PartialEq)]
pub struct Requests {
    pub connections: u16,
    pub seconds: u8,
    /// Besides `Host`.
    pub headers: &'static [&'static str],
    /// The bytes in a POST's body, or 0 for a GET.
    pub upload: usize,
    /// The size of the file that is asked for. Without one the origin sends 1 KiB from memory.
    pub file: Option<usize>,
}

impl Requests {
    pub const BARE: Self =
        Self { connections: 64, seconds: 2, headers: &[], upload: 0, file: None };
    pub const ON_NEW_CONNECTIONS: Self = Self { headers: &["Connection: close"], ..Self::BARE };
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
    pub const PLAIN: Self = Self::Requests(Route::Plain, Requests::BARE);

    /// The same load, past HTTP.
    pub fn relayed(self) -> Option<Self> {
        match self {
            Self::PLAIN => Some(Self::Requests(Route::Relay, Requests::BARE)),
            Self::Download(Route::Plain) => Some(Self::Download(Route::Relay)),
            _ => None,
        }
    }

    pub fn run(self, lab: &Lab, proxy: &Process, ports: Ports) -> Run {
        let url = |route| format!("http://{}/", ports.of(route));
        let before = proxy.cpu_time();
        let (count, p99) = match self {
            Self::Requests(route, requests) => {
                wrk(lab, &url(route), requests, route == Route::Dead)
            }
            Self::Calls(size) => (h2load(lab, &url(Route::Grpc), size), None),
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
fn wrk(lab: &Lab, url: &str, requests: Requests, rejected: bool) -> (f64, Option<f64>) {
    let Requests { connections, seconds, headers, upload, file } = requests;
    let script = format!(
        "if {upload} > 0 then wrk.method, wrk.body = 'POST', string.rep('x', {upload}) end
         function done(all, latency)
           local e = all.errors
           print(all.requests, e.status, e.connect + e.read + e.write + e.timeout, latency:percentile(99))
         end"
    );
    // Several runs share a lab, so each has a script of its own.
    let script_file = tempfile::NamedTempFile::new_in(lab.path("")).unwrap();
    std::fs::write(&script_file, script).unwrap();
    let mut wrk = pinned("wrk");
    wrk.args(["-t1", "--timeout=20s", &format!("-c{connections}"), &format!("-d{seconds}s")]);
    wrk.args(headers.iter().flat_map(|header| ["-H", header])).arg("-s").arg(script_file.path());
    let path = file.map(|size| origins::file(lab, size)).unwrap_or_default();
    let output = succeed(wrk.arg(format!("{url}{path}")));
    let numbers = output.lines().last().unwrap().split('\t').map(|word| word.parse().unwrap());
    let [requests, refused, errors, p99]: [f64; 4] =
        numbers.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!((refused, errors), (if rejected { requests } else { 0.0 }, 0.0), "{output}");
    (requests, Some(p99 / 1e3))
}

/// The count of calls, which must all succeed. They are counted and not timed, since a call that is
/// cancelled at the end of a round would be another kind of work.
fn h2load(lab: &Lab, url: &str, size: usize) -> f64 {
    const CALLS: usize = 20_000;
    let method = origins::method(lab, size);
    let mut h2load = pinned("h2load");
    h2load.args(["-c8", "-m8", "-H", "content-type: application/grpc", "-H", "te: trailers"]);
    h2load.arg(format!("-n{CALLS}")).arg("-d").arg(lab.path("www").join(&method));
    let output = succeed(h2load.arg(format!("{url}{method}")));
    // An error in gRPC has the status 200 too, but no message.
    let data = format!("({}) data", CALLS * (5 + size));
    assert!(output.contains(&format!(" {CALLS} succeeded")) && output.contains(&data), "{output}");
    CALLS as f64
}
