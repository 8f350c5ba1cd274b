//! The agent's own packets. Firewalls ban a host that dials too often, and servers count what they
//! accept, so these tests look from the server's side.

use std::{thread::sleep, time::Duration};

use breaker_tests::*;
use nix::sys::signal::Signal;

use crate::{A, B, discovering};

#[test]
fn a_job_with_a_quiet_connection_sends_only_its_own_syns_through_a_rate_limit() {
    let script = "exec 3<>/dev/tcp/192.0.2.10/80; read -t 20 <&3; exec 4<>/dev/tcp/192.0.2.10/80";
    let exit_codes_and_syns = together(2, |index| {
        let lab = Lab::new();
        let (_server, firewall) = (Echo::start(A), Firewall::rate_limit(A));
        let mut job = if index == 0 { lab.guarded("env") } else { lab.exec(None) };
        (run(job.args(["bash", "-c", script])).0, firewall.syns())
    });
    assert_eq!(exit_codes_and_syns, [(0, 2); 2]);
}

/// A job gets itself banned until it keeps quiet for 4 s, and then tries every 6.5 s. Returns the
/// number of the try that got through, and how many SYNs the firewall saw.
fn tries_after_a_ban(policy: Option<&str>) -> (Option<usize>, usize) {
    let lab = Lab::new();
    let _agent = policy.map(|policy| lab.agent(&discovering(policy, "")));
    let (_server, firewall) = (Server::start(A), Firewall::ban(A, Duration::from_secs(4)));
    assert_eq!([(); 3].map(|()| lab.dial(A)), [Dial::Connected; 3]);
    assert_eq!(together(3, |_| lab.dial(A)), [Dial::Hung; 3]);
    let got_through = (1..=4).find(|_| {
        sleep(ms(6_500));
        lab.dial(A) == Dial::Connected
    });
    (got_through, firewall.syns())
}

#[test]
fn rechecks_let_a_ban_run_out() {
    let (got_through, syns) = tries_after_a_ban(Some("reset_timeout = 3\nmax_reset_timeout = 30"));
    assert!(got_through.is_some(), "it is still banned, after {syns} SYNs");
}

#[test]
fn an_agent_that_only_observes_adds_no_syn_to_those_of_a_banned_job() {
    let policies = [None, Some("observe_only = true"), Some("enabled = false")];
    assert_eq!(together(3, |index| tries_after_a_ban(policies[index])), [(Some(1), 7); 3]);
}

#[test]
fn a_paused_agent_does_not_dial_an_open_address() {
    let lab = Lab::new();
    let (agent, firewall) = (lab.agent(&discovering("", "")), Firewall::counting(A));
    agent.cli(&["pause"]);
    lab.fail(A, 3);
    agent.await_address(A, "open");
    sleep(ms(4_000));
    assert_eq!(firewall.syns(), 3);
}

#[test]
fn a_servers_program_accepts_no_tcp_probe() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::direct(&[A], "", "probe = { interval = 0.1 }"));
    until("many have passed", || agent.metric("breaker_probes_total", &["result=passed"]) >= 10.0);
    assert_eq!(server.connections(), 0);
}

#[test]
fn a_servers_program_accepts_no_tcp_probe_whenever_the_agent_is_stopped() {
    let lab = Lab::new();
    // On a slow link, most moments fall within a handshake.
    let (_link, server) = (Link::new(ms(100), 0.0), Server::start(Link::NEAR));
    let agent = lab.agent(&Lab::direct(&[Link::FAR], "", "probe = { interval = 0.05 }"));
    for round in 0..10 {
        sleep(ms(100 + 23 * round));
        agent.process.signal(Signal::SIGSTOP);
        sleep(ms(600));
        agent.process.signal(Signal::SIGCONT);
    }
    until("some have passed", || agent.metric("breaker_probes_total", &["result=passed"]) >= 5.0);
    assert_eq!(server.connections(), 0);
}

#[test]
fn a_servers_program_accepts_no_recheck_that_is_answered_while_the_agent_is_stopped() {
    let lab = Lab::new();
    let (_link, server) = (Link::new(ms(800), 0.0), Server::start(Link::NEAR));
    let agent = lab.agent(&discovering("reset_timeout = 3600", ""));
    // The link is too slow for these clients, and the server does not get to accept them.
    assert_eq!(together(3, |_| lab.dial(Link::FAR)), [Dial::Hung; 3]);
    agent.await_address(Link::FAR, "open");
    lab.await_waiting_handshake();
    agent.process.signal(Signal::SIGSTOP);
    sleep(ms(3_000));
    agent.process.signal(Signal::SIGCONT);
    assert_eq!(server.connections(), 0);
}

/// A proxied upstream with a fallback, whose circuit no test here fails often enough to open.
fn with_fallback(endpoint: &str, policy: &str) -> String {
    Lab::proxied(
        &[&format!("http://{endpoint}")],
        &format!("recheck = true\nconnect_timeout = 0.5\nfailure_threshold = 100\n{policy}"),
        &format!("fallback = ['http://{B}']\nretries = 0"),
    )
}

fn post() -> u16 {
    Http::connect(PROXY).request("POST", "/", &[], "order").status
}

#[test]
fn a_connect_timeout_sends_no_post_to_the_fallback_while_paused_forced_closed_or_observing() {
    let switches: [(&str, &[&str]); 3] =
        [("", &["pause"]), ("", &["force", "closed", "web"]), ("observe_only = true", &["status"])];
    let statuses_and_fallback_requests = together(3, |index| {
        let (lab, (policy, command)) = (Lab::new(), switches[index]);
        let (fallback, agent) = (Server::start(B), lab.agent(&with_fallback(A, policy)));
        agent.cli(command);
        lab.black_hole(A);
        ([(); 4].map(|()| post()), fallback.requests())
    });
    assert_eq!(statuses_and_fallback_requests, [([504; 4], 0); 3]);
}

#[test]
fn an_endpoint_that_a_reload_has_removed_is_dialled_no_more() {
    let lab = Lab::new();
    let (_fallback, agent) = (Server::start(B), lab.agent(&with_fallback(A, "")));
    lab.black_hole(A);
    assert_eq!(post(), 504);
    agent.reload(&with_fallback(crate::C, ""));
    // A dial that had begun may run out.
    sleep(ms(2_000));
    let firewall = Firewall::counting(A);
    sleep(ms(5_000));
    assert_eq!(firewall.syns(), 0);
}
