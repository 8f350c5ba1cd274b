//! An upstream that is back is used again soon, and a short outage sends nobody elsewhere. The
//! waits are set to an hour where a test must show that recovery does not depend on them.

use std::thread::sleep;

use breaker_tests::*;

use crate::{A, B, alone_and_guarded, statuses};

#[test]
fn a_listed_upstream_is_usable_soon_after_a_restart() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "reset_timeout = 3600", ""));
    assert_eq!([(); 3].map(|()| lab.dial(A)), [Dial::Refused; 3]);
    agent.await_address(A, "open");
    let _server = Server::start(A);
    until_within(ms(8_000), "a client gets through", || lab.dial(A) == Dial::Connected);
}

#[test]
fn a_proxied_upstream_is_usable_soon_after_a_restart() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::proxied(&["http://192.0.2.10"], "reset_timeout = 3600", ""));
    assert_eq!(statuses(&["/"; 3]), [502; 3]);
    agent.await_state(0, "open");
    let _server = Server::start(A);
    until_within(ms(8_000), "a request gets through", || proxy_get("/").status == 200);
}

#[test]
fn a_circuit_that_statuses_opened_waits_though_its_server_takes_connections() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::proxied(&[&server.url], "reset_timeout = 3600", ""));
    statuses(&["/status/500"; 3]);
    agent.await_state(0, "open");
    for _ in 0..16 {
        assert_eq!((proxy_get("/").status, lab.dial(A)), (503, Dial::Refused));
        sleep(ms(250));
    }
}

#[test]
fn a_blip_sends_nobody_to_the_fallback() {
    let config =
        Lab::direct(&[A], "failure_threshold = 5", &format!("steer = true\nfallback = ['{B}']"));
    let failed_and_at_standby = alone_and_guarded(&config, |lab| {
        let (_primary, standby) = (Server::start(A), Server::start(B));
        lab.black_hole(A);
        let dials = together(30, |index| {
            sleep(ms(100) * index as u32);
            if index == 20 {
                lab.heal(A);
            }
            lab.dial_blocking(A).0
        });
        (dials.iter().filter(|&&dial| dial != Dial::Connected).count(), standby.connections())
    });
    assert_eq!(failed_and_at_standby, [(0, 0); 2]);
}

#[test]
fn either_address_of_a_probed_name_is_usable_once_it_has_recovered() {
    let recovered = together(2, |index| {
        let lab = Lab::new();
        lab.write("hosts", "192.0.2.10 web.example.com\n192.0.2.11 web.example.com\n");
        let servers = [A, B].map(Server::start);
        servers.iter().for_each(|server| server.answer(503));
        let probe = "probe = { interval = 0.1 }";
        let _agent = lab.agent(&Lab::direct(&["http://web.example.com"], "", probe));
        let target = [A, B][index];
        until("it is refused", || lab.dial(target) == Dial::Refused);
        servers[index].answer(200);
        (0..100).any(|_| {
            sleep(ms(100));
            lab.dial(target) == Dial::Connected
        })
    });
    assert_eq!(recovered, [true; 2]);
}

#[test]
fn a_server_that_returns_with_a_certificate_that_the_agent_does_not_trust_is_usable() {
    let (lab, name) = (Lab::new(), "web.example.com");
    lab.write("hosts", format!("192.0.2.10 {name}\n"));
    let endpoint = format!("https://{name}:80");
    let agent = lab.agent(&Lab::direct(&[&endpoint], "", "probe = { interval = 0.1 }"));
    agent.await_state(0, "open");
    let _server = Server::start_with(A, Some(Authority::new().acceptor(name, &[])));
    until("clients get through", || (0..5).all(|_| lab.dial(A) == Dial::Connected));
}

#[test]
fn an_agent_with_no_privileges_rechecks_and_probes_too() {
    let lab = Lab::new();
    let probed = format!(
        "[upstreams.probed]\nendpoints = ['{B}']\nprobe = {{ interval = 0.1 }}\n[kernel]\ncgroup = 'off'"
    );
    let config = Lab::proxied(&["http://192.0.2.10"], "reset_timeout = 3600", &probed);
    let agent = lab.agent_with(&config, Launch::Unprivileged, |_| {});
    assert_eq!(statuses(&["/"; 3]), [502; 3]);
    let _servers = [A, B].map(Server::start);
    until("a request gets through", || proxy_get("/").status == 200);
    until("a probe passes", || agent.metric("breaker_probes_total", &["result=passed"]) > 0.0);
}
