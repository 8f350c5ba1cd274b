//! Which upstreams are enforced, the switch that beats all others, and whether enforcing is safe.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use breaker_tests::*;
use serde_json::{Value, json};

use crate::{A, B, C};

/// Only `one` is enforced.
fn staged(policy: &str) -> String {
    format!(
        "[circuit_breaker]\nfailure_threshold = 3\nreset_timeout = 3600\n{policy}
         [circuit_breaker.overrides.one]\nenabled = true
         [upstreams.one]\nendpoints = ['{A}']\n[upstreams.two]\nendpoints = ['{B}']
         [upstreams.three]\nendpoints = ['{C}']\n"
    )
}

fn report(agent: &Agent) -> Value {
    serde_json::from_str(&agent.cli(&["report", "--json"])).unwrap()
}

#[test]
fn status_has_each_upstreams_own_mode_and_keeps_what_would_be_stopped() {
    let lab = Lab::new();
    let agent = lab.agent(&staged(""));
    for target in [A, B] {
        lab.fail(target, 3);
        agent.await_address(target, "open");
    }
    assert_eq!([lab.dial(A), lab.dial(B)], [Dial::Refused, Dial::Hung]);
    let status = agent.status();
    let modes = [0, 1, 2].map(|it| status["upstreams"][it]["mode"].as_str().unwrap());
    assert_eq!(
        (&status["mode"], modes),
        (&json!("mixed"), ["enforcing", "observing", "observing"])
    );
    let text = agent.cli(&["status"]);
    assert_contains!(text, "Enforcement is partly on");
    let row = |target| text.lines().rfind(|it| it.contains(target)).unwrap();
    assert_contains!(row(A), "1 (0)");
    assert_contains!(row(B), "0 (1)");
    assert_contains!(agent.cli(&["status", "two"]), "Enforcement is off. With it on, 1 more");
}

#[test]
fn observe_only_beats_an_override_a_force_and_resume() {
    let (lab, _server) = (Lab::new(), Server::start(A));
    let is_stopped = |agent: &Agent| {
        agent.cli(&["force", "open", "one"]);
        agent.cli(&["resume"]);
        lab.dial(A) == Dial::Refused
    };
    let with = |policy, name, value| {
        lab.agent_with(&staged(policy), Launch::Usual, |it| _ = it.env(name, value))
    };
    assert!(is_stopped(&with("", "BREAKER_ENABLED", "false")), "a staged rollout relies on this");
    assert!(!is_stopped(&with("observe_only = false", "BREAKER_OBSERVE_ONLY", "true")));

    let agent = with("observe_only = true", "BREAKER_OBSERVE_ONLY", "false");
    assert!(!is_stopped(&agent));
    assert_contains!(agent.cli(&["resume"]), "`observe_only` is on");
    assert_contains!(agent.cli(&["status"]), "off (observe_only = true)");
    assert_eq!(
        (agent.status()["paused"].take(), agent.metric("breaker_enforcing", &[])),
        (json!(false), 0.0)
    );
    agent.reload(&staged(""));
    assert_eq!(lab.dial(A), Dial::Refused);
}

#[test]
fn the_report_tells_a_dead_upstream_from_one_that_would_have_been_stopped_wrongly() {
    let (lab, _server) = (Lab::new(), Server::start(C));
    let agent = lab.agent(&staged(""));
    lab.fail(B, 3);
    agent.await_address(B, "open");
    assert_eq!(lab.dial(B), Dial::Hung);
    assert_contains!(agent.cli(&["report"]), "It is safe to enforce");

    lab.fail(C, 3);
    agent.await_address(C, "open");
    lab.heal(C);
    assert_eq!(lab.dial(C), Dial::Connected);
    let report = report(&agent);
    let row = |it: &Value| json!([it["name"], it["would_stop"], it["succeeded"], it["verdict"]]);
    let rows: Value = report["upstreams"].as_array().unwrap().iter().map(row).collect();
    assert_eq!(
        rows,
        json!([["one", 0, 0, "enforcing"], ["three", 1, 1, "unsafe"], ["two", 1, 0, "safe"]])
    );
    assert_contains!(agent.cli(&["report"]), "It is not safe to enforce");
}

#[test]
fn each_value_of_a_policy_says_where_it_came_from() {
    let lab = Lab::new();
    let agent =
        lab.agent_with(&staged(""), Launch::Usual, |it| _ = it.env("BREAKER_THRESHOLD", "7"));
    let explanation = agent.explain("one");
    let settings = explanation["policies"][0]["settings"].as_array().unwrap();
    let of = |key: &str| {
        settings.iter().find(|it| it["key"] == key).map(|it| json!([it["value"], it["origin"]]))
    };
    assert_eq!(of("enabled"), Some(json!([true, "override for the upstream"])));
    assert_eq!(of("failure_threshold"), Some(json!([7, "environment variable"])));
    assert_eq!(of("reset_timeout"), Some(json!([3600.0, "[circuit_breaker]"])));
    assert_eq!(of("timeout"), Some(json!([30.0, "default"])));
}

#[test]
fn the_charts_totals_do_not_fall_when_a_reload_removes_an_upstream() {
    let lab = Lab::new();
    let agent = lab.agent(&staged(""));
    agent.cli(&["force", "open", "one"]);
    assert_eq!([lab.dial(A), lab.dial(A)], [Dial::Refused; 2]);
    agent.reload(&Lab::direct(&[B], "", ""));
    let history = || get(Agent::ADMIN, "/api/history").json().as_array().unwrap().clone();
    let samples = history().len();
    until("there is a new sample", || history().len() > samples);
    assert_eq!(history().last().unwrap()["stopped"], 2);
}

/// The row with this name.
fn row(agent: &Agent, name: &str) -> Value {
    let rows = report(agent)["upstreams"].take();
    rows.as_array().unwrap().iter().find(|row| row["name"] == name).cloned().unwrap_or_default()
}

#[test]
fn patient_clients_that_would_have_been_cut_make_it_unsafe_until_the_advice_is_followed() {
    let (lab, _servers) = (Lab::new(), [A, B].map(Server::start));
    let agent = lab.agent(&staged("connect_timeout = 0.5"));
    assert_eq!(report(&agent)["verdict"], "unknown");
    lab.black_hole(A);
    let outage = Firewall::with("ip daddr 192.0.2.11 tcp dport 80 counter drop");
    let endings = std::thread::scope(|scope| {
        let lab = &lab;
        let five = |target| scope.spawn(move || together(5, |_| lab.dial_blocking(target).0));
        let (enforced, observed) = (five(A), five(B));
        let enforced = enforced.join().unwrap();
        agent.await_address(B, "open");
        let before = outage.syns();
        until("each has sent the SYN at which it would be cut", || outage.syns() >= before + 5);
        outage.remove();
        [enforced, observed.join().unwrap()]
    });
    assert_eq!(endings, [[Dial::Failed(110); 5], [Dial::Connected; 5]]);
    let two = row(&agent, "two");
    assert_eq!(two["remedies"]["cut"]["harmed"], 5, "{two}");
    assert_eq!([&two["verdict"], &two["outages"]], [&json!("unsafe"), &json!(1)]);
    assert_contains!(two["summary"], "Raise `failure_threshold` or `connect_timeout`");

    agent.reload(&staged("connect_timeout = 0.5"));
    assert_eq!(row(&agent, "two")["verdict"], "unsafe");
    agent.reload(&staged("connect_timeout = 10"));
    let two = row(&agent, "two");
    assert_eq!([&two["verdict"], &two["calls"]], [&json!("unknown"), &json!(0)]);
}

#[test]
fn a_handshake_with_a_server_that_answers_500_is_not_taken_for_a_success() {
    let (lab, server) = (Lab::new(), Server::start(A));
    server.answer(500);
    let probe = "probe = { interval = 0.2 }";
    let agent =
        lab.agent(&Lab::direct(&[&server.url], "enabled = false\nreset_timeout = 3600", probe));
    agent.await_state(0, "open");
    assert_eq!([(); 10].map(|()| lab.dial(A)), [Dial::Connected; 10]);
    let web = row(&agent, "web");
    let found = json!([web["would_stop"], web["succeeded"], web["unseen"], web["verdict"]]);
    assert_eq!(found, json!([10, 0, 10, "doubtful"]));
    assert_contains!(web["summary"], "cannot tell");
    assert_eq!(agent.metric("breaker_would_reject_wrongly_total", &[]), 0.0);
}

#[test]
fn a_slow_answer_that_would_have_been_rejected_is_a_success() {
    let (lab, server) = (Lab::new(), Server::start(A));
    let policy = "enabled = false\nreset_timeout = 3600\nslow_call = 0.05";
    let agent = lab.agent(&Lab::proxied(&[&server.url], policy, ""));
    let slowly = |count| together(count, |_| proxy_get("/delay/200").status);
    slowly(3);
    agent.await_state(0, "open");
    assert_eq!(slowly(10), [200; 10]);
    until("all ten are counted", || row(&agent, "web")["remedies"]["reject"]["harmed"] == 10);
    let web = row(&agent, "web");
    assert_eq!([&web["verdict"], &web["calls"]], [&json!("unsafe"), &json!(13)]);
}

#[test]
fn what_a_hold_would_have_stopped_is_not_blamed_on_the_settings() {
    let (lab, _server) = (Lab::new(), Server::start(B));
    let agent = lab.agent(&staged(""));
    agent.cli(&["force", "open", "two"]);
    assert_eq!(lab.dial(B), Dial::Connected);
    let two = row(&agent, "two");
    let found = json!([two["held"], two["would_stop"], two["outages"], two["verdict"]]);
    assert_eq!(found, json!([1, 0, 0, "unknown"]));
}

#[test]
fn each_outside_host_has_a_row_with_the_waiting_that_would_have_been_saved() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set("dead.example.com", &["192.0.2.10"]);
    let policy = Lab::policy("enabled = false\nreset_timeout = 3600");
    let agent = lab.agent(&(policy + "[kernel]\ndiscover = true\nnames = true"));
    succeed(lab.guarded("getent").args(["ahostsv4", "dead.example.com"]));
    for target in [A, B] {
        lab.fail(target, 3);
        agent.await_address(target, "open");
        assert_eq!(together(2, |_| lab.dial(target)), [Dial::Hung; 2]);
    }
    for name in ["dead.example.com", B] {
        let row = row(&agent, name);
        let found = json!([row["kind"], row["calls"], row["would_stop"], row["verdict"]]);
        assert_eq!(found, json!(["host", 5, 2, "safe"]), "{name}");
        assert!(row["saved_ms"].as_u64() >= Some(1_000), "{row}");
    }
    assert_eq!(agent.status()["unlisted"]["would_stop"], 4);
}

#[test]
fn a_stalled_write_that_outlives_stall_timeout_would_have_been_harmed() {
    let (lab, _server) = (Lab::new(), Echo::start(A));
    let agent = lab.agent(&Lab::direct(&[A], "enabled = false\nstall_timeout = 2", ""));
    let mut stream = lab.connect(A, PATIENCE).unwrap();
    let outage = Firewall::with("ip daddr 192.0.2.10 tcp dport 80 counter drop");
    stream.write_all(b"x").unwrap();
    // The gaps double from 0.2 s, so six packets take longer than `stall_timeout`.
    until("it has been sent again and again", || outage.syns() >= 6);
    outage.remove();
    stream.read_exact(&mut [0]).unwrap();
    let web = row(&agent, "web");
    assert_eq!([&web["remedies"]["cut"]["harmed"], &web["verdict"]], [&json!(1), &json!("unsafe")]);
}

#[test]
fn what_xdp_only_forwards_gets_no_all_clear() {
    let (lab, client) = (Lab::new(), Host::behind_gateway("inside", 1));
    let tables = "probe = { interval = 0.2 }\n[kernel]\ncgroup = 'off'\nxdp = ['inside']";
    let agent = lab.agent(&Lab::direct(&[A], "enabled = false\nreset_timeout = 3600", tables));
    agent.await_state(0, "open");
    client.run(|| TcpStream::connect(A)).unwrap_err();
    let web = row(&agent, "web");
    assert_eq!([&web["unseen"], &web["verdict"]], [&json!(1), &json!("doubtful")]);
}
