//! Servers that accept and never answer, and the healthy ones that look like them.

use std::{
    io::{Read, Write},
    net::TcpListener,
    thread::sleep,
};

use breaker_tests::*;

use crate::{A, discovering};

const TLS: &str = "192.0.2.10:5001";
const POLICY: &str = "connect_timeout = 1\nreset_timeout = 1";

fn curl(lab: &Lab, url: &str, more: &[&str]) -> Process {
    Process::captured(lab.guarded("curl").args(["-sS", url]).args(more))
}

fn frozen(at: &str) -> Echo {
    let server = Echo::start(at);
    server.set_frozen(true);
    server
}

/// Two clients, since one that is silent may have asked for a name that a filter drops.
fn two_curls(lab: &Lab, more: &[&str]) -> [Process; 2] {
    [(); 2].map(|()| curl(lab, &format!("https://{TLS}"), more))
}

#[test]
fn unanswered_client_hellos_trip_and_only_a_clients_answer_closes_the_circuit() {
    let lab = Lab::new();
    let policy = "connect_timeout = 1\nreset_timeout = 4";
    let (server, agent) = (frozen(TLS), lab.agent(&discovering(policy, "")));
    let mut clients = two_curls(&lab, &[]);
    agent.await_address(TLS, "open");
    assert_contains!(agent.address(TLS)["reason"], "silence after a TLS ClientHello");
    assert_eq!(lab.dial(TLS), Dial::Refused);
    clients.iter_mut().for_each(|client| assert_contains!(client.finish(), "abort"));
    until("both are counted", || agent.address(TLS)["freed"] == 2);
    assert_eq!(server.connections(), 2, "the agent asks nothing itself");

    agent.await_address(TLS, "half_open");
    assert_eq!(lab.dial(TLS), Dial::Connected);
    assert_eq!(agent.address(TLS)["state"], "half_open", "a handshake proves nothing");
    server.set_frozen(false);
    curl(&lab, &format!("https://{TLS}"), &[]).finish();
    agent.await_log("it answers again");
}

#[test]
fn a_postgresql_clients_request_for_tls_counts_as_a_client_hello() {
    let lab = Lab::new();
    let (_server, agent) = (frozen(A), lab.agent(&discovering(POLICY, "")));
    let streams = [(); 2].map(|()| lab.connect(A, PATIENCE).unwrap());
    for mut stream in &streams {
        stream.write_all(&[0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f]).unwrap();
    }
    agent.await_log("silence after a TLS ClientHello");
}

#[test]
fn clients_that_give_up_on_a_frozen_server_are_heard_too() {
    let lab = Lab::new();
    let (_server, agent) = (frozen(TLS), lab.agent(&discovering(POLICY, "")));
    until("it trips", || {
        curl(&lab, &format!("https://{TLS}"), &["--max-time", "1.9"]).finish();
        agent.log().contains("silence after a TLS ClientHello")
    });
}

#[test]
fn a_tls_server_that_is_slow_or_busy_for_a_moment_is_left_alone() {
    let lab = Lab::new();
    let (server, agent) = (frozen(TLS), lab.agent(&discovering("failure_threshold = 5", "")));
    let mut clients = two_curls(&lab, &[]);
    until("both have connected", || server.connections() == 2);
    sleep(ms(6_000));
    server.set_frozen(false);
    // Each gets its own ClientHello back.
    clients.iter_mut().for_each(|client| assert_contains!(client.finish(), "unexpected message"));
    assert!(!agent.log().contains("circuit opened"));
}

#[test]
fn a_long_poll_and_a_one_way_stream_are_left_alone_even_on_port_443() {
    let lab = Lab::new();
    let targets = [A, "192.0.2.11:443"];
    let (servers, agent) = (targets.map(frozen), lab.agent(&discovering(POLICY, "")));
    let mut streams = targets.map(|target| lab.connect(target, PATIENCE).unwrap());
    streams.iter_mut().for_each(|it| it.write_all(b"GET /wait HTTP/1.1\r\n\r\n").unwrap());
    sleep(ms(7_000));
    assert_eq!((agent.addresses().len(), servers.each_ref().map(Echo::connections)), (0, [1, 1]));
    servers.iter().for_each(|server| server.set_frozen(false));
    streams.iter_mut().for_each(|it| it.read_exact(&mut [0; 4]).unwrap());
}

#[test]
fn a_listed_upstreams_silence_counts_only_with_the_class_set() {
    let states = together(2, |index| {
        let lab = Lab::new();
        let classes = ["['network_error']", "['silence']"][index];
        let policy = format!("connect_timeout = 1\nreset_timeout = 3600\nbreak_on = {classes}");
        let (_server, agent) = (frozen(TLS), lab.agent(&Lab::direct(&[TLS], &policy, "")));
        two_curls(&lab, &["--max-time", "7"]).iter_mut().for_each(|client| _ = client.finish());
        agent.state(0)
    });
    assert_eq!(states, ["closed", "open"]);
}

#[test]
fn with_the_class_set_one_slow_query_to_a_server_that_answers_others_is_left_alone() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::direct(&[A], &format!("{POLICY}\nbreak_on = ['silence']"), ""));
    assert_eq!(
        curl(&lab, &format!("{}/delay/7000", server.url), &["-w", " %{http_code}"])
            .finish()
            .rsplit(' ')
            .next(),
        Some("200")
    );
    assert!(!agent.log().contains("circuit opened"));
}

#[test]
fn nobody_is_freed_while_paused() {
    let lab = Lab::new();
    let config = discovering("connect_timeout = 1\nreset_timeout = 3600", "");
    let (_frozen, agent) = (TcpListener::bind(TLS).unwrap(), lab.agent(&config));
    agent.cli(&["pause"]);
    let [mut client, _other] = two_curls(&lab, &[]);
    agent.await_address(TLS, "open");
    sleep(ms(2_500));
    assert!(!client.has_ended());
    agent.cli(&["resume"]);
    assert_contains!(client.finish(), "abort");
}
