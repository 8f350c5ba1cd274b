//! The proxies under test, and their load. Each proxy has one worker, keep-alive on both sides, no
//! access log and its own breaker, and serves two ports: one to the origin, and one to a dead server.

use std::{fs::File, path::Path, process::Command};

use breaker_tests::{Agent, Lab, Launch, Process, get, sh, succeed, until};

pub const ORIGIN: &str = "127.0.0.1:8080";
const DEAD: &str = "127.0.0.1:9";
pub const GIB: u64 = 1 << 30;
/// The load and the origin share the first CPU, so that the proxy has the second to itself.
const LOAD_CPU: &str = "0";
const PROXY_CPU: &str = "1";

/// The proxy's port to the origin. The next port leads to the dead server.
#[derive(Clone, Copy)]
pub struct Port(pub u16);

impl Port {
    pub fn live(self) -> String {
        format!("127.0.0.1:{}", self.0)
    }

    pub fn dead(self) -> String {
        Self(self.0 + 1).live()
    }

    /// Also waits until its breaker has found the dead server.
    fn prepare(self, process: &Process, rejection: impl Fn(u16) -> bool) {
        pin(process, PROXY_CPU);
        (0..10).for_each(|_| _ = get(&self.dead(), "/"));
        until("the breaker is open", || rejection(get(&self.dead(), "/").status));
    }
}

fn pin(process: &Process, cpu: &str) {
    sh(&format!("taskset --all-tasks --cpu-list --pid {cpu} {}", process.id()));
}

pub fn load(program: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", LOAD_CPU, program]);
    command
}

pub fn origin(lab: &Lab) -> Process {
    let big = lab.write("www/big", "");
    File::create(&big).unwrap().set_len(GIB).unwrap();
    let (root, body) = (lab.path("www"), "x".repeat(1024));
    let locations =
        format!("location = /big {{ root {root:?}; }} location / {{ return 200 {body}; }}");
    let origin = lab.nginx(ORIGIN, &format!("server {{ listen {ORIGIN}; {locations} }}"));
    pin(&origin, LOAD_CPU);
    origin
}

/// `more` continues the table of the live upstream.
pub fn agent_config(port: Port, more: &str) -> String {
    format!(
        "{}[upstreams.dead]\nlisten = '{}'\nendpoints = ['http://{DEAD}']\n\
         [upstreams.live]\nlisten = '{}'\nendpoints = ['http://{ORIGIN}']\n{more}",
        Lab::policy("reset_timeout = 3600"),
        port.dead(),
        port.live()
    )
}

pub fn agent(lab: &Lab, port: Port, more: &str) -> Agent {
    let one_worker = |command: &mut Command| _ = command.args(["--workers", "1"]);
    let agent = lab.agent_with(&agent_config(port, more), Launch::Root, one_worker);
    port.prepare(&agent.process, |status| status == 503);
    agent
}

pub fn haproxy(lab: &Lab, port: Port) -> Process {
    let breaker = "check inter 1h observe layer7 error-limit 3 on-error mark-down";
    let config = format!(
        "global\n nbthread 1\n maxconn 4096
         defaults\n mode http\n http-reuse always
          timeout connect 2s\n timeout client 75s\n timeout server 30s
         listen live\n bind {}\n server origin {ORIGIN} {breaker}
         listen dead\n bind {}\n server dead {DEAD} {breaker}
          http-request return status 503 content-type text/plain string open hdr retry-after 30 if {{ nbsrv eq 0 }}\n",
        port.live(),
        port.dead()
    );
    let mut command = Lab::command_in(&lab.cgroup, "haproxy");
    command.args(["-q", "-db", "-f"]).arg(lab.write("haproxy.cfg", config));
    let process = Process::serve(&mut command, &port.dead());
    port.prepare(&process, |status| status == 503);
    process
}

pub fn nginx(lab: &Lab, port: Port) -> Process {
    let breaker = "max_fails=3 fail_timeout=1h";
    // nginx never gives up on an upstream's only server, so each has two.
    let config = format!(
        "proxy_http_version 1.1; proxy_set_header Connection '';
         proxy_max_temp_file_size 0; proxy_buffers 4 64k;
         upstream live {{ server {ORIGIN} {breaker}; server {DEAD} backup; keepalive 64; keepalive_requests 1000000000; }}
         upstream dead {{ server {DEAD} {breaker}; server {DEAD} {breaker}; }}
         server {{ listen {}; location / {{ proxy_pass http://live; }} }}
         server {{ listen {}; location / {{ proxy_pass http://dead; }} }}",
        port.live(),
        port.dead()
    );
    let process = lab.nginx(&port.dead(), &config);
    port.prepare(&process, |status| status == 502);
    process
}

pub fn envoy(lab: &Lab, port: Port, binary: &Path) -> Process {
    let socket = |at: &str| {
        let at = breaker_tests::address(at);
        serde_json::json!({"socket_address": {"address": at.ip(), "port_value": at.port()}})
    };
    let kind = |name: &str| format!("type.googleapis.com/envoy.extensions.filters.{name}");
    let routes = [("live", port.live(), ORIGIN), ("dead", port.dead(), DEAD)];
    let listeners = routes.each_ref().map(|(name, listen, _)| serde_json::json!({
        "address": socket(listen),
        "filter_chains": [{"filters": [{"name": "http", "typed_config": {
            "@type": kind("network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": name,
            "generate_request_id": false,
            "route_config": {"virtual_hosts": [{"name": name, "domains": ["*"],
                "routes": [{"match": {"prefix": "/"}, "route": {"cluster": name}}]}]},
            "http_filters": [{"name": "router", "typed_config": {"@type": kind("http.router.v3.Router")}}],
        }}]}],
    }));
    let clusters = routes.each_ref().map(|(name, _, server)| serde_json::json!({
        "name": name,
        "load_assignment": {"cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": socket(server)}}]}]},
        "common_lb_config": {"healthy_panic_threshold": {"value": 0}},
        "outlier_detection": {"consecutive_5xx": 3, "max_ejection_percent": 100, "base_ejection_time": "3600s"},
    }));
    let config =
        serde_json::json!({"static_resources": {"listeners": listeners, "clusters": clusters}});
    let mut command = Lab::command_in(&lab.cgroup, binary);
    command.args(["--concurrency", "1", "--disable-hot-restart", "--log-level", "error", "-c"]);
    let process =
        Process::serve(command.arg(lab.write("envoy.json", config.to_string())), &port.dead());
    port.prepare(&process, |status| status == 503);
    process
}

pub struct Run {
    /// The proxy's, in microseconds for each request.
    pub cpu: f64,
    /// In milliseconds.
    pub p99: f64,
}

/// A second of requests on 64 connections, which must all succeed or all be rejected.
pub fn wrk(lab: &Lab, proxy: &Process, at: &str, rejected: bool) -> Run {
    let script = "function done(all, latency)
        local e = all.errors
        print(all.requests, e.status, e.connect + e.read + e.write + e.timeout, latency:percentile(99))
      end";
    let (mut wrk, before) = (load("wrk"), proxy.cpu_time());
    wrk.args(["-t1", "-c64", "-d1s", "-s"]).arg(lab.write("summary.lua", script));
    let output = succeed(wrk.arg(format!("http://{at}/")));
    let numbers = output.lines().last().unwrap().split('\t').map(|word| word.parse().unwrap());
    let [requests, refused, errors, p99]: [f64; 4] =
        numbers.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!((refused, errors), (if rejected { requests } else { 0.0 }, 0.0), "{output}");
    Run { cpu: (proxy.cpu_time() - before).as_secs_f64() * 1e6 / requests, p99: p99 / 1e3 }
}
