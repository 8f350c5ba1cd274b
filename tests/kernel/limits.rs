//! Slow, malformed and too many clients. None of them counts against an upstream.

use std::net::TcpStream;

use breaker_tests::*;

use crate::A;

/// One failure would trip it.
fn rig(limits: &str) -> (Agent, Server, Lab) {
    let lab = Lab::new();
    let server = Server::start(A);
    let config = Lab::proxied(
        &[&server.url],
        "failure_threshold = 1\nreset_timeout = 3600",
        &format!("[limits]\n{limits}"),
    );
    (lab.agent(&config), server, lab)
}

#[track_caller]
fn assert_unharmed(agent: &Agent) {
    until("a request is served", || {
        Http::connect(PROXY).try_request("GET", "/", &[], "").is_ok_and(|reply| reply.status == 200)
    });
    assert_eq!(agent.metric("breaker_transitions_total", &[]), 0.0);
}

#[test]
fn nonsense_gets_a_4xx() {
    let (agent, _server, _lab) = rig("max_header_bytes = 8192");
    let cases = [
        ("\x16\x03\x01 hello\r\n\r\n".into(), "400"),
        ("GET / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n".into(), "400"),
        ("GET example.com HTTP/1.1\r\nHost: x\r\n\r\n".into(), "400"),
        (
            "POST /digest HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n".into(),
            "400",
        ),
        (format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(20_000)), "431"),
        (format!("GET / HTTP/1.1\r\n{}\r\n", "X: 1\r\n".repeat(101)), "431"),
    ];
    for (request, status) in cases {
        assert_contains!(Raw::send(&request).read_head(), format!("HTTP/1.1 {status}"));
    }
    assert_unharmed(&agent);
}

#[test]
fn slow_headers_are_dropped_though_they_keep_dripping() {
    let (agent, _server, _lab) = rig("header_timeout = 0.5");
    let mut silent = Raw::send("");
    let mut dripping = Raw::send("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    dripping.read_until(A);
    dripping.write("GET / HTTP/1.1\r\nX: ");
    until("the drip is cut off", || std::io::Write::write(&mut dripping.0, b"x").is_err());
    assert_eq!(silent.read_to_end(), "");
    assert_unharmed(&agent);
}

#[test]
fn an_idle_connection_outlives_the_header_timeout_and_not_the_idle_timeout() {
    let (_agent, _server, _lab) = rig("header_timeout = 1\nidle_timeout = 4");
    let mut client = Raw::send("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    client.read_until(A);
    assert_eq!(Raw::send("").read_to_end(), "");
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    assert_contains!(client.read_to_end(), "200 OK");
}

#[test]
fn a_stalled_or_abandoned_upload_is_the_clients_fault() {
    let (agent, server, _lab) = rig("stall_timeout = 0.7");
    let upload = || Raw::send("PUT /digest HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\npart");
    assert_contains!(upload().read_head(), "408");
    let abandoned = upload();
    until("the server has it", || server.requests() == 2);
    drop(abandoned);
    until("both are void", || agent.metric("breaker_outcomes_total", &["class=void"]) == 2.0);
    assert_unharmed(&agent);
}

#[test]
fn timeout_does_not_run_while_the_client_is_still_sending() {
    let lab = Lab::new();
    let server = Server::start(A);
    let _agent = lab.agent(&Lab::proxied(&[&server.url], "timeout = 1", ""));
    let mut client = Raw::send("PUT /digest HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\n\r\na");
    std::thread::sleep(ms(1500));
    client.write("bc");
    assert_contains!(client.read_head(), "200 OK");
}

#[test]
fn a_client_that_stops_reading_is_dropped() {
    let (agent, _server, _lab) = rig("stall_timeout = 0.7");
    let _client = Raw::send("GET /bytes/1000000000 HTTP/1.1\r\nHost: x\r\n\r\n");
    until("its request is given up", || {
        agent.metric("breaker_outcomes_total", &["class=void"]) == 1.0
    });
    assert_unharmed(&agent);
}

#[test]
fn a_response_that_stalls_is_the_upstreams_fault() {
    let (agent, _server, _lab) = rig("stall_timeout = 0.3");
    assert!(Raw::send("GET /broken/1 HTTP/1.1\r\nHost: x\r\n\r\n").read_to_end().ends_with("part"));
    assert_contains!(agent.endpoint(0)["reason"].as_str().unwrap(), "body stalled");
}

#[test]
fn connections_past_the_limit_get_a_503() {
    let (agent, _server, _lab) = rig("max_connections = 2");
    let seated = [Raw::send(""), Raw::send("")];
    let answer = Raw::send("").read_to_end();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(
        head.starts_with("HTTP/1.1 503")
            && head.contains(&format!("content-length: {}", body.len())),
        "{answer}"
    );
    drop(seated);
    assert_unharmed(&agent);
}

#[test]
fn running_out_of_descriptors_is_survived() {
    let (agent, _server, _lab) = rig("header_timeout = 60");
    let limit = agent.process.open_files() + 20;
    sh(&format!("prlimit --pid {} --nofile={limit}", agent.process.id()));
    let mut first = Http::connect(PROXY);
    let crowd: Vec<_> = (0..60).map(|_| TcpStream::connect(PROXY).unwrap()).collect();
    until("they are used up", || agent.process.open_files() >= limit);
    let reply = first.request("GET", "/", &[], "");
    assert_eq!(
        (reply.status, reply.header("proxy-status")),
        (502, "breaker-agent; error=proxy_internal_error")
    );
    drop(crowd);
    assert_unharmed(&agent);
}

#[test]
fn running_out_of_ports_is_survived() {
    let (agent, server, _lab) = rig("");
    let mut client = Http::connect(PROXY);
    sh("echo 20000 20000 > /proc/sys/net/ipv4/ip_local_port_range");
    let _last_port = TcpStream::connect(A).unwrap();
    assert_eq!(
        client.request("GET", "/", &[], "").header("proxy-status"),
        "breaker-agent; error=proxy_internal_error"
    );
    sh("echo 32768 60999 > /proc/sys/net/ipv4/ip_local_port_range");
    assert_unharmed(&agent);
    assert_eq!(server.requests(), 1);
}

#[test]
fn time_that_the_agent_spent_frozen_is_not_held_against_an_upstream() {
    use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::proxied(&[&server.url], "timeout = 2", ""));
    let mut clients = [(); 3].map(|()| Raw::send("GET /delay/1000 HTTP/1.1\r\nhost: web\r\n\r\n"));
    until("the requests are in flight", || server.requests() == clients.len());
    agent.process.signal(SIGSTOP);
    std::thread::sleep(ms(2_500));
    agent.process.signal(SIGCONT);
    for client in &mut clients {
        assert_contains!(client.read_head(), "200 OK");
    }
    assert_eq!(agent.state(0), "closed");
}
