//! Host names and their addresses.

use breaker_tests::*;

use crate::{A, B, statuses};

const NAME: &str = "mirror.example.com";
const URL: &str = "http://mirror.example.com";

#[test]
fn a_dead_ipv6_address_costs_the_proxy_nothing_and_is_refused_alone() {
    let lab = Lab::new();
    let dead = "[2001:db8::1]:80";
    lab.write("hosts", format!("2001:db8::1 {NAME}\n192.0.2.10 {NAME}\n"));
    let _server = Server::start(A);
    lab.black_hole(dead);
    let agent = lab.agent(&Lab::proxied(&[URL], "reset_timeout = 3600", ""));
    assert_eq!(statuses(&["/"; 10]), [200; 10]);

    let in_turn = || [dead, A].map(|target| Dial::of(lab.connect(target, ms(1000))));
    assert_eq!(together(3, |_| in_turn()), [[Dial::Hung, Dial::Connected]; 3]);
    agent.await_address(dead, "open");
    assert_eq!(in_turn(), [Dial::Refused, Dial::Connected]);
    assert_eq!((agent.state(0).as_str(), proxy_get("/").status), ("closed", 200));
}

#[test]
fn traffic_follows_a_name_that_moves_and_the_old_address_is_released() {
    let lab = Lab::new();
    let (dns, _a, _b) = (Dns::start(), Server::start(A), Server::start(B));
    dns.set(NAME, &["192.0.2.10"]);
    let agent = lab.agent(&Lab::proxied(&[URL], "reset_timeout = 3600", ""));
    let mut client = Http::connect(PROXY);
    assert_eq!(client.request("GET", "/", &[], "").text(), A);

    dns.set(NAME, &["192.0.2.11"]);
    until("the pooled connection is given up", || client.request("GET", "/", &[], "").text() == B);
    lab.fail(B, 3);
    agent.await_state(0, "open");
    lab.heal(B);
    assert_eq!(lab.dial(B), Dial::Refused);

    dns.set(NAME, &["192.0.2.10"]);
    agent.await_state(0, "closed");
    assert_eq!((lab.dial(B), proxy_get("/").text().as_str()), (Dial::Connected, A));
}

#[test]
fn an_edit_of_etc_hosts_is_followed() {
    let lab = Lab::new();
    let (_a, _b) = (Server::start(A), Server::start(B));
    lab.write("hosts", format!("192.0.2.10 {NAME}\n"));
    let _agent = lab.agent(&Lab::proxied(&[URL], "", ""));
    assert_eq!(proxy_get("/").text(), A);
    lab.write("hosts", format!("192.0.2.11 {NAME}\n"));
    until("traffic follows", || proxy_get("/").text() == B);
}

#[test]
fn a_resolver_that_is_down_counts_nothing_and_its_last_answer_stands() {
    let lab = Lab::new();
    let (dns, _server) = (Dns::start(), Server::start(A));
    dns.set(NAME, &["192.0.2.10"]);
    dns.set_down(true);
    let agent = lab.agent(&Lab::proxied(&[URL], "failure_threshold = 1", ""));
    assert_eq!((proxy_get("/").status, agent.state(0).as_str()), (502, "closed"));

    dns.set_down(false);
    until("the name is found", || proxy_get("/").status == 200);
    dns.set_down(true);
    until("the agent has noticed", || agent.endpoint(0)["dns"].is_string());
    assert_eq!(proxy_get("/").status, 200);
}

#[test]
fn a_name_that_does_not_exist_is_a_network_error() {
    let lab = Lab::new();
    let _dns = Dns::start();
    let agent = lab.agent(&Lab::proxied(&[URL], "reset_timeout = 3600", ""));
    assert_eq!(statuses(&["/"; 4]), [502, 502, 502, 503]);
    assert_eq!(agent.endpoint(0)["reason"], "3 failures in a row, last: no such host name");
}
