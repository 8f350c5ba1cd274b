//! Active checks.

use std::net::TcpListener;

use breaker_tests::*;

use crate::{A, B, C};

#[test]
fn failed_probes_open_the_circuit_and_a_passed_one_closes_it() {
    let lab = Lab::new();
    let listener = TcpListener::bind(A).unwrap();
    let agent = lab.agent(&Lab::direct(
        &["http://192.0.2.10"],
        "reset_timeout = 3600",
        "probe = { interval = 0.05, timeout = 60 }",
    ));
    // A probe begins only when the one before it has been counted.
    let mut probes = listener.incoming().map(|stream| Raw::over(stream.unwrap()));
    let mut probe = probes.next().unwrap();
    let states = [200, 200, 418, 418, 418, 200].map(|status| {
        probe.read_head();
        probe.write(&format!("HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n"));
        probe = probes.next().unwrap();
        agent.state(0)
    });
    assert_eq!(states, ["closed", "closed", "closed", "closed", "open", "closed"]);
}

#[test]
fn a_server_that_accepts_and_hangs_is_refused_for_direct_clients() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::direct(
        &[&server.url],
        "reset_timeout = 0.1",
        "probe = { interval = 0.1, timeout = 0.3 }",
    ));
    server.hang();
    agent.await_state(0, "open");
    let failed = || agent.metric("breaker_probes_total", &["result=failed"]);
    let before = failed();
    until("the wait is long over", || failed() > before + 1.0);
    assert_eq!(lab.dial(A), Dial::Refused, "it stays open while its latest probe has failed");
    server.answer(200);
    agent.await_state(0, "closed");
    assert_eq!(lab.dial(A), Dial::Connected);
}

#[test]
fn every_endpoint_is_probed_and_a_slow_probe_delays_no_other() {
    let lab = Lab::new();
    let [a, b, c] = [A, B, C].map(Server::start);
    a.hang();
    let probe = "probe = { method = 'head', path = '/health', headers = { X-Key = '${KEY}' }, interval = 0.1, timeout = 3600 }";
    let config =
        Lab::proxied(&[&a.url, &b.url], "", &format!("fallback = [\"{}/base\"]\n{probe}", c.url));
    let _agent = lab.agent_with(&config, Launch::Usual, |command| _ = command.env("KEY", "secret"));
    until("the others are probed again and again", || b.requests() >= 5 && c.requests() >= 5);
    assert_eq!(a.requests(), 1);
    let probe = c.last();
    assert_eq!(
        (probe.method.as_str(), probe.target.as_str(), probe.header("x-key")),
        ("HEAD", "/base/health", "secret")
    );
}

#[test]
fn probes_are_spread_over_the_interval() {
    let lab = Lab::new();
    let [a, b] = [A, B].map(Server::start);
    let _agent = lab.agent(&Lab::direct(&[&a.url, &b.url], "", "probe = { interval = 3600 }"));
    until("the first is probed", || a.requests() == 1);
    assert_eq!(b.connections(), 0);
}

#[test]
fn a_probe_that_has_only_ever_got_4xx_warns_and_opens_nothing() {
    let lab = Lab::new();
    let server = Server::start(A);
    server.answer(401);
    let agent = lab.agent(&Lab::direct(&[&server.url], "", "probe = { interval = 0.05 }"));
    until("many probes have run", || server.requests() > 6);
    agent.await_log("only ever got HTTP 401");
    assert_eq!((agent.state(0).as_str(), agent.log().matches("only ever").count()), ("closed", 1));

    agent.reload(&Lab::direct(&[&server.url], "", "probe = { interval = 0.05, expect = [401] }"));
    until("it passes", || agent.metric("breaker_probes_total", &["result=passed"]) > 0.0);
}

#[test]
fn a_circuit_opened_by_bad_statuses_waits_for_its_trial() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::proxied(
        &[&server.url],
        "reset_timeout = 3600",
        "probe = { interval = 0.05 }",
    ));
    crate::statuses(&["/status/500"; 3]);
    let before = server.requests();
    until("probes have passed since", || server.requests() > before + 3);
    assert_eq!(agent.state(0), "open");
}

#[test]
fn a_probe_that_connects_closes_an_address_that_direct_clients_tripped() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&Lab::direct(
        &[A],
        "reset_timeout = 3600",
        "probe = { interval = 0.5, timeout = 60 }",
    ));
    lab.fail(A, 3);
    agent.await_address(A, "open");
    lab.heal(A);
    agent.await_address(A, "closed");
    assert_eq!(lab.dial(A), Dial::Connected);
}
