//! The proxies under test. Each has one worker, keep-alive on both sides, no access log and its own
//! breaker, and verifies the origin's certificate.

use std::{path::Path, process::Command};

use breaker_tests::{Agent, Lab, Launch, Process, get, until};
use serde_json::json;

use super::{
    load::{PROXY_CPU, pin},
    origins::{DEAD, GRPC, PLAIN, TLS, authority},
};

/// Where one of a proxy's ports leads.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Plain,
    Dead,
    Tls,
    Grpc,
    /// To the plain origin, with no HTTP. Only HAProxy has it, as the floor for every proxy.
    Relay,
}

/// A proxy's first port.
#[derive(Clone, Copy)]
pub struct Ports(pub u16);

impl Ports {
    pub fn of(self, route: Route) -> String {
        format!("127.0.0.1:{}", self.0 + route as u16)
    }

    fn all(self) -> [String; 4] {
        [Route::Plain, Route::Dead, Route::Tls, Route::Grpc].map(|route| self.of(route))
    }

    /// Also waits until its breaker has found the dead server.
    fn prepare(self, process: &Process, rejection: u16) {
        pin(process, PROXY_CPU);
        let status = || get(&self.of(Route::Dead), "/").status;
        (0..10).for_each(|_| _ = status());
        until("the breaker is open", || status() == rejection);
    }
}

/// `more` continues the table of the plain upstream.
pub fn agent_config(lab: &Lab, ports: Ports, more: &str) -> String {
    let [plain, dead, tls, grpc] = ports.all();
    format!(
        "{}[upstreams.dead]\nlisten = '{dead}'\nendpoints = ['http://{DEAD}']\n\
         [upstreams.tls]\nlisten = '{tls}'\nendpoints = ['https://{}']\nca_file = {:?}\n\
         [upstreams.grpc]\nlisten = '{grpc}'\nendpoints = ['http://{GRPC}']\nprotocol = 'http2'\n\
         [upstreams.plain]\nlisten = '{plain}'\nendpoints = ['http://{PLAIN}']\n{more}",
        Lab::policy("reset_timeout = 3600"),
        TLS.replace("127.0.0.1", "localhost"),
        authority(lab)
    )
}

pub fn agent(lab: &Lab, ports: Ports, workers: u8, more: &str) -> Agent {
    let adjust = |command: &mut Command| _ = command.args(["--workers", &workers.to_string()]);
    let agent = lab.agent_with(&agent_config(lab, ports, more), Launch::Root, adjust);
    ports.prepare(&agent.process, 503);
    agent
}

pub fn haproxy(lab: &Lab, ports: Ports) -> Process {
    let ([plain, dead, tls, grpc], relay) = (ports.all(), ports.of(Route::Relay));
    let breaker = "check inter 1h observe layer7 error-limit 3 on-error mark-down";
    let config = format!(
        "global\n nbthread 1\n maxconn 4096
         defaults\n mode http\n http-reuse always\n option splice-auto
          timeout connect 2s\n timeout client 75s\n timeout server 30s
         listen plain\n bind {plain}\n server origin {PLAIN} {breaker}
         listen tls\n bind {tls}\n server origin {TLS} {breaker} ssl verifyhost localhost ca-file {:?}
         listen grpc\n bind {grpc} proto h2\n server origin {GRPC} {breaker} proto h2
         listen relay\n mode tcp\n bind {relay}\n server origin {PLAIN}
         listen dead\n bind {dead}\n server dead {DEAD} {breaker}
          http-request return status 503 content-type text/plain string open hdr retry-after 30 if {{ nbsrv eq 0 }}\n",
        authority(lab)
    );
    let mut command = Lab::command_in(&lab.cgroup, "haproxy");
    command.args(["-q", "-db", "-f"]).arg(lab.write("haproxy.cfg", config));
    let process = Process::serve(&mut command, &dead);
    ports.prepare(&process, 503);
    process
}

pub fn nginx(lab: &Lab, ports: Ports) -> Process {
    let [plain, dead, tls, grpc] = ports.all();
    let breaker = "max_fails=3 fail_timeout=1h";
    // nginx never gives up on an upstream's only server, so each has two.
    let upstreams = [("plain", PLAIN), ("tls", TLS), ("grpc", GRPC)].map(|(name, origin)| {
        format!(
            "upstream {name} {{ server {origin} {breaker}; server {DEAD} backup;
               keepalive 64; keepalive_requests 1000000000; }}"
        )
    });
    let config = format!(
        "proxy_http_version 1.1; proxy_set_header Connection '';
         proxy_max_temp_file_size 0; proxy_buffers 4 64k;
         proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on; proxy_ssl_name localhost;
         proxy_ssl_trusted_certificate {:?}; {}
         upstream dead {{ server {DEAD} {breaker}; server {DEAD} {breaker}; }}
         server {{ listen {plain}; location / {{ proxy_pass http://plain; }} }}
         server {{ listen {tls}; location / {{ proxy_pass https://tls; }} }}
         server {{ listen {grpc} http2; location / {{ grpc_pass grpc://grpc; }} }}
         server {{ listen {dead}; location / {{ proxy_pass http://dead; }} }}",
        authority(lab),
        upstreams.concat()
    );
    let process = lab.nginx(&dead, &config);
    ports.prepare(&process, 502);
    process
}

pub fn envoy(lab: &Lab, ports: Ports, binary: &Path) -> Process {
    let socket = |at: &str| {
        let at = breaker_tests::address(at);
        json!({"socket_address": {"address": at.ip(), "port_value": at.port()}})
    };
    let kind = |name: &str| format!("type.googleapis.com/envoy.extensions.{name}");
    let routes = [("plain", PLAIN), ("dead", DEAD), ("tls", TLS), ("grpc", GRPC)];
    let listeners = routes.iter().zip(ports.all()).map(|((name, _), listen)| json!({
        "address": socket(&listen),
        "filter_chains": [{"filters": [{"name": "http", "typed_config": {
            "@type": kind("filters.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": name,
            "generate_request_id": false,
            "route_config": {"virtual_hosts": [{"name": name, "domains": ["*"],
                "routes": [{"match": {"prefix": "/"}, "route": {"cluster": name}}]}]},
            "http_filters": [{"name": "router", "typed_config": {"@type": kind("filters.http.router.v3.Router")}}],
        }}]}],
    }));
    let mut clusters = routes.map(|(name, server)| json!({
        "name": name,
        "load_assignment": {"cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": socket(server)}}]}]},
        "common_lb_config": {"healthy_panic_threshold": {"value": 0}},
        "outlier_detection": {"consecutive_5xx": 3, "max_ejection_percent": 100, "base_ejection_time": "3600s"},
    }));
    clusters[Route::Tls as usize]["transport_socket"] = json!({"name": "tls", "typed_config": {
        "@type": kind("transport_sockets.tls.v3.UpstreamTlsContext"),
        "common_tls_context": {"tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
            "validation_context": {"trusted_ca": {"filename": authority(lab)}}},
    }});
    clusters[Route::Grpc as usize]["typed_extension_protocol_options"] = json!({
        "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
            "@type": kind("upstreams.http.v3.HttpProtocolOptions"),
            "explicit_http_config": {"http2_protocol_options": {}},
        }
    });
    let listeners: Vec<_> = listeners.collect();
    let config = json!({"static_resources": {"listeners": listeners, "clusters": clusters}});
    let mut command = Lab::command_in(&lab.cgroup, binary);
    command.args(["--concurrency", "1", "--disable-hot-restart", "--log-level", "error", "-c"]);
    command.arg(lab.write("envoy.json", config.to_string()));
    let process = Process::serve(&mut command, &ports.of(Route::Dead));
    ports.prepare(&process, 503);
    process
}
