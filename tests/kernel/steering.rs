//! Failover in the kernel.

use std::{io::Write, thread::sleep};

use breaker_tests::*;

use crate::{A, B, C};

fn steering(endpoints: &[&str], policy: &str, fallback: &[&str]) -> String {
    Lab::direct(endpoints, policy, &format!("steer = true\nfallback = {fallback:?}"))
}

/// The server that a client of `target` reaches. It must seem to be `target`.
#[track_caller]
fn served_by(lab: &Lab, target: &str) -> String {
    let mut stream = lab.connect(target, ms(900)).unwrap();
    assert_eq!(stream.peer_addr().unwrap(), address(target));
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap().rsplit('\n').next().unwrap().into()
}

#[test]
fn after_the_first_lost_syn_clients_go_to_a_healthy_endpoint_and_later_come_back() {
    let lab = Lab::new();
    let spare = "192.0.2.12:8080";
    let _servers = [A, spare].map(Server::start);
    let agent = lab.agent(&steering(&[A, B, spare], "reset_timeout = 3600", &[]));
    assert_eq!(served_by(&lab, A), A);
    lab.black_hole(B);
    lab.fail(A, 1);
    until("it steers", || agent.address(A)["steered_to"] == spare);
    assert_eq!(agent.address(A)["state"], "closed");
    for target in [A, A, "[::ffff:192.0.2.10]:80"] {
        assert_eq!(served_by(&lab, target), spare);
    }
    agent.await_address(A, "open");
    assert_eq!(served_by(&lab, A), spare);
    assert_eq!(agent.metric("breaker_steered_total", &["upstream=web"]), 4.0);
    assert_eq!(agent.metric("breaker_rejections_total", &[]), 0.0);
    assert_contains!(agent.cli(&["status"]), format!("steering to {spare}; 4 steered"));
    agent.await_log(&format!("steering its clients to {spare}"));

    lab.heal(A);
    agent.await_address(A, "closed");
    assert_eq!(served_by(&lab, A), A);
}

#[test]
fn a_failure_counts_against_the_address_that_was_dialled_and_with_none_left_it_is_refused() {
    let lab = Lab::new();
    let (first, second) = ("[2001:db8::1]:80", "[2001:db8::2]:81");
    let _servers = [second, C].map(Server::start);
    let agent = lab.agent(&steering(&[first, C, second], "reset_timeout = 3600", &[]));
    agent.cli(&["force", "open", first]);
    assert_eq!(served_by(&lab, first), second);
    lab.black_hole(second);
    assert_eq!(lab.dial(first), Dial::Hung);
    assert_contains!(agent.cli(&["status", second]), "connect abandoned");
    assert!(!agent.cli(&["status", first]).contains("connect abandoned"));
    assert_eq!(lab.dial(first), Dial::Refused);
}

#[test]
fn an_endpoint_that_resets_costs_one_connection() {
    let lab = Lab::new();
    let (_other, agent) = (Server::start(B), lab.agent(&steering(&[A, B], "", &[])));
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.status();
    assert_eq!(served_by(&lab, A), B);
    let _first = Server::start(A);
    until("it is back", || served_by(&lab, A) == A);
}

#[test]
fn one_lost_syn_sends_nobody_to_an_endpoint_that_is_dead() {
    let lab = Lab::new();
    let (_server, agent) = (Server::start(A), lab.agent(&steering(&[A, B, C], "", &[])));
    lab.black_hole(B);
    lab.fail(A, 1);
    // This is the time in which a wrong rule would be made.
    sleep(ms(500));
    assert!(agent.address(A)["steered_to"].is_null());
    lab.heal(A);
    assert_eq!(served_by(&lab, A), A);
    assert_eq!(agent.metric("breaker_steered_total", &[]), 0.0);
}

#[test]
fn nothing_is_steered_while_paused_or_observing_or_without_the_key() {
    let lab = Lab::new();
    let (_servers, agent) = ([A, B].map(Server::start), lab.agent(&steering(&[A, B], "", &[])));
    agent.cli(&["force", "open", A]);
    assert_eq!(served_by(&lab, A), B);
    agent.cli(&["pause"]);
    assert_eq!(served_by(&lab, A), A);
    agent.cli(&["resume"]);
    agent.reload(&steering(&[A, B], "enabled = false", &[]));
    assert_eq!(served_by(&lab, A), A);
    agent.reload(&Lab::direct(&[A, B], "", ""));
    assert_eq!(lab.dial(A), Dial::Refused);
}

#[test]
fn exec_steers_between_the_addresses_of_one_name_but_not_to_another_names() {
    let (lab, dns) = (Lab::new(), Dns::start());
    let _servers = [A, B, C].map(Server::start);
    dns.set("two.example.com", &["192.0.2.10", "192.0.2.11"]);
    dns.set("other.example.com", &["192.0.2.12", "192.0.2.10", "192.0.2.11"]);
    lab.black_hole(A);
    let script = format!(
        "getent ahostsv4 two.example.com other.example.com >/dev/null; curl -s -m 1.5 {A}; sleep 0.3; curl -sS -m 5 {A}"
    );
    let (_, output, errors) = run(lab.exec(None).args(["sh", "-c", &script]));
    assert_eq!(output, B);
    assert_contains!(errors, "steered 1 connection");
}
