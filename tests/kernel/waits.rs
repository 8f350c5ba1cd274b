//! `breaker-agent waits`, which says what guarded programs are waiting for.

use breaker_tests::*;
use serde_json::{Value, json};

use crate::{A, B, C, discovering};

/// Nothing is ended within a test's time.
const PATIENT: &str = "failure_threshold = 100\nstall_timeout = 120";

fn waits(agent: &Agent) -> Vec<Value> {
    let answer: Value = serde_json::from_str(&agent.cli(&["waits", "--json"])).unwrap();
    answer["waits"].as_array().unwrap().clone()
}

fn curl(lab: &Lab, url: &str) -> Process {
    Process::quiet(lab.guarded("curl").arg(url))
}

#[test]
fn a_wait_is_listed_with_its_program_and_host_from_5_s_until_it_ends() {
    let (lab, dns) = (Lab::new(), Dns::start());
    dns.set("a.example.com", &["192.0.2.10"]);
    let agent = lab.agent_with(&discovering(PATIENT, "names = true"), Launch::Root, |_| {});
    Answering::Never.serve(A);
    assert!(waits(&agent).is_empty());
    let start = std::time::Instant::now();
    let client = curl(&lab, "a.example.com");
    until("it is listed", || !waits(&agent).is_empty());
    let mut listed = waits(&agent);
    let waited = ms(listed[0]["waited_ms"].take().as_u64().unwrap());
    assert!((ms(5_000)..start.elapsed() + ms(100)).contains(&waited), "{waited:?}");
    let expected = json!({
        "program": "curl", "pid": client.id(), "pod": null, "names": ["a.example.com"], "address": A,
        "waited_ms": null, "state": "unanswered", "bytes_per_second": null, "may_be_idle": false,
    });
    assert_eq!(listed, [expected]);
    let text = agent.cli(&["waits"]);
    for part in ["curl", &client.id().to_string(), "a.example.com", A] {
        assert_contains!(text, part);
    }
    drop(client);
    until("it is gone", || waits(&agent).is_empty());
}

#[test]
fn each_wait_has_the_state_that_tcp_shows_and_an_idle_connection_is_none() {
    let lab = Lab::new();
    let agent = lab.agent_with(&discovering(PATIENT, ""), Launch::Root, |_| {});
    let (dead, deaf, idle) = ("192.0.2.13:80", "192.0.2.14:80", "192.0.2.15:80");
    Answering::Never.serve(A);
    Answering::Partly.serve(B);
    Answering::InATrickle.serve(C);
    let _servers = [deaf, idle].map(Echo::start);
    lab.black_hole(dead);
    Firewall::with("ip daddr 192.0.2.14 tcp flags & psh == psh drop");
    let script = "exec 3<>/dev/tcp/192.0.2.15/80; echo >&3; read <&3; read";
    let _idle = Process::captured(lab.guarded("bash").args(["-c", script]));
    let _clients = [A, B, C, dead, deaf].map(|target| curl(&lab, target));

    until("five are listed", || waits(&agent).len() >= 5);
    let mut listed = waits(&agent);
    listed.sort_by_key(|wait| wait["address"].to_string());
    let states: Vec<_> = listed.iter().map(|wait| [&wait["address"], &wait["state"]]).collect();
    let expected = [
        [A, "unanswered"],
        [B, "mid_answer"],
        [C, "trickling"],
        [dead, "connecting"],
        [deaf, "unacknowledged"],
    ];
    assert_eq!(json!(states), json!(expected));
    let rate = listed[2]["bytes_per_second"].as_f64().unwrap();
    assert!((1.0..20.0).contains(&rate), "two bytes a second are given as {rate}");
}
