//! Host names and their addresses.

use breaker_tests::*;
use hickory_proto::rr::RecordType;

use crate::{A, B, C, statuses};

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
    let agent = lab.agent(&Lab::proxied(&[URL], "reset_timeout = 3600\nrecheck = false", ""));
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

fn name_of_three(lab: &Lab) -> [Server; 3] {
    lab.write("hosts", ["10", "11", "12"].map(|last| format!("192.0.2.{last} {NAME}\n")).concat());
    [A, B, C].map(Server::start)
}

#[test]
fn requests_are_spread_over_a_names_addresses_and_one_that_fails_costs_no_get() {
    let lab = Lab::new();
    let servers = name_of_three(&lab);
    let policy = "liveness = 'leaky'\nleaky.threshold = 2\nreset_timeout = 3";
    let agent = lab.agent(&Lab::proxied(&[URL], policy, ""));
    let served = || servers.each_ref().map(|server| server.take_seen().len());
    assert_eq!((statuses(&["/"; 9]), served()), (vec![200; 9], [3; 3]));

    servers[0].answer(500);
    assert_eq!((statuses(&["/"; 40]), agent.state(0).as_str()), (vec![200; 40], "closed"));
    assert_eq!((&agent.address(A)["set_aside"], lab.dial(A)), (&true.into(), Dial::Connected));
    assert!(served()[0] < 10);
    servers[0].answer(200);
    until("it is used again", || proxy_get("/").text() == A);

    servers.iter().for_each(|server| server.answer(500));
    until("the endpoint opens", || proxy_get("/").status == 503);
}

#[test]
fn posts_to_one_bad_address_do_not_trip_its_endpoint() {
    let lab = Lab::new();
    let servers = name_of_three(&lab);
    let agent = lab.agent(&Lab::proxied(&[URL], "reset_timeout = 3600", ""));
    servers.iter().for_each(|server| server.answer_after(200, ms(300)));
    servers[0].answer(500);
    let post = || Http::connect(PROXY).request("POST", "/", &[], "x").status;
    assert!(together(15, |_| post()).contains(&500));
    assert_eq!((together(15, |_| post()), agent.state(0).as_str()), (vec![200; 15], "closed"));
}

#[test]
fn a_servfail_under_a_search_list_or_for_one_family_is_not_the_endpoints_fault() {
    for failing in [&[RecordType::A, RecordType::AAAA][..], &[RecordType::A]] {
        let lab = Lab::new();
        lab.write("resolv.conf", "nameserver 127.0.0.53\nsearch example.net\noptions timeout:1\n");
        let (dns, _server) = (Dns::start(), Server::start(A));
        dns.set(NAME, &["192.0.2.10", "2001:db8:dead::1"]);
        dns.fail(failing);
        let agent = lab.agent(&Lab::proxied(&[URL], "failure_threshold = 1", ""));
        assert_eq!((statuses(&["/"; 2]), agent.state(0).as_str()), (vec![502; 2], "closed"));
        dns.fail(&[]);
        until("the name is found", || proxy_get("/").status == 200);
        dns.fail(failing);
        until("the agent has noticed", || agent.endpoint(0)["dns"].is_string());
        assert_eq!(proxy_get("/").status, 200);
    }
}

#[test]
fn a_slow_first_nameserver_is_waited_for_and_outranks_a_quick_second() {
    let lab = Lab::new();
    lab.write("resolv.conf", "nameserver 127.0.0.53\nnameserver 127.0.0.54\n");
    let (first, _ignorant, _server) =
        (Dns::start(), Dns::start_at("127.0.0.54:53"), Server::start(A));
    first.set(NAME, &["192.0.2.10"]);
    first.delay(ms(2_500));
    let _agent = lab.agent(&Lab::proxied(&[URL], "", ""));
    assert_eq!(proxy_get("/").status, 200);
}

#[test]
fn etc_hosts_may_be_in_latin_1_and_nsswitch_says_what_is_asked_first() {
    for (order, server) in [("files dns", A), ("dns files", B)] {
        let lab = Lab::new();
        lab.write("hosts", [b"# caf\xe9\n192.0.2.10 ", NAME.as_bytes(), b"\n"].concat());
        lab.write("nsswitch.conf", format!("hosts: {order}\n"));
        let (dns, _servers) = (Dns::start(), [A, B].map(Server::start));
        dns.set(NAME, &["192.0.2.11"]);
        let _agent = lab.agent(&Lab::proxied(&[URL], "", ""));
        assert_eq!(proxy_get("/").text(), server);
    }
}
