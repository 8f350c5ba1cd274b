//! Which upstreams are enforced, the switch that beats all others, and whether enforcing is safe.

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
