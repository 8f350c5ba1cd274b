//! Servers that accept and never answer, and the healthy ones that look like them.

use std::{
    io::{Read, Write},
    net::TcpListener,
    thread::sleep,
};

use breaker_tests::*;

use crate::{A, B, discovering};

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

#[test]
fn an_unanswered_client_hello_trips_and_only_an_answer_closes_the_circuit() {
    let lab = Lab::new();
    let (server, agent) = (frozen(TLS), lab.agent(&discovering(POLICY, "")));
    assert_contains!(curl(&lab, &format!("https://{TLS}"), &[]).finish(), "abort");
    let address = agent.address(TLS);
    assert_contains!(address["reason"], "silence after a TLS ClientHello");
    assert_eq!(address["freed"], 1);
    // Every handshake would succeed, and `reset_timeout` is long over.
    for _ in 0..6 {
        assert_eq!(lab.dial(TLS), Dial::Refused);
        sleep(ms(500));
    }
    assert!(server.connections() <= 4, "the agent keeps one request waiting at a time");
    server.set_frozen(false);
    agent.await_log("it answers again");
    assert_eq!(lab.dial(TLS), Dial::Connected);
}

#[test]
fn a_postgresql_clients_request_for_tls_counts_as_a_client_hello() {
    let lab = Lab::new();
    let (_server, agent) = (frozen(A), lab.agent(&discovering(POLICY, "")));
    let mut stream = lab.connect(A, PATIENCE).unwrap();
    stream.write_all(&[0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f]).unwrap();
    agent.await_address(A, "open");
}

#[test]
fn clients_that_give_up_on_a_frozen_server_are_heard_too() {
    let lab = Lab::new();
    let (_server, agent) = (frozen(TLS), lab.agent(&discovering(POLICY, "")));
    curl(&lab, &format!("https://{TLS}"), &["--max-time", "2.5"]).finish();
    agent.await_address(TLS, "open");
}

#[test]
fn a_tls_server_that_is_slow_or_busy_for_a_moment_is_left_alone() {
    let lab = Lab::new();
    let (server, agent) = (frozen(TLS), lab.agent(&discovering("failure_threshold = 5", "")));
    let mut client = curl(&lab, &format!("https://{TLS}"), &[]);
    until("the agent has asked too", || server.connections() == 2);
    sleep(ms(3_000));
    server.set_frozen(false);
    // It gets its own ClientHello back.
    assert_contains!(client.finish(), "unexpected message");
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
fn with_the_class_set_any_unanswered_request_counts_on_a_new_or_a_reused_connection() {
    let lab = Lab::new();
    let policy = format!("{POLICY}\nbreak_on = ['silence']");
    let (servers, agent) = ([A, B].map(Echo::start), lab.agent(&Lab::direct(&[A, B], &policy, "")));
    let [mut new, mut reused] = [A, B].map(|target| lab.connect(target, PATIENCE).unwrap());
    reused.write_all(b"1").and_then(|()| reused.read_exact(&mut [0])).unwrap();
    sleep(ms(50));
    servers.iter().for_each(|server| server.set_frozen(true));
    new.write_all(b"2").and_then(|()| reused.write_all(b"2")).unwrap();
    for (target, mut stream) in [(A, new), (B, reused)] {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(Dial::of(stream.read(&mut [0])), Dial::Failed(nix::libc::ECONNABORTED));
        assert_eq!(lab.dial(target), Dial::Refused);
    }
    servers[0].set_frozen(false);
    agent.await_address(A, "closed");
    assert_eq!(agent.address(B)["state"], "open");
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
    let (_frozen, agent) = (TcpListener::bind(TLS).unwrap(), lab.agent(&discovering(POLICY, "")));
    agent.cli(&["pause"]);
    let mut client = curl(&lab, &format!("https://{TLS}"), &[]);
    agent.await_address(TLS, "open");
    sleep(ms(1_500));
    assert!(!client.has_ended());
    agent.cli(&["resume"]);
    assert_contains!(client.finish(), "abort");
}
