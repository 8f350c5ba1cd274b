//! What programs read from a released agent is still there. Each `released/*.txt` lists the JSON
//! fields and the series that one release gave for the story below.

use std::{collections::BTreeSet, fs};

use breaker_tests::*;
use serde_json::Value;

use crate::{A, B};

fn add_fields(path: &str, value: &Value, found: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(map) => {
            return map
                .iter()
                .for_each(|(key, it)| add_fields(&format!("{path}.{key}"), it, found));
        }
        Value::Array(items) => {
            return items.iter().for_each(|it| add_fields(&format!("{path}[]"), it, found));
        }
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    found.insert(format!("{path}: {kind}"));
}

#[test]
fn every_release_keeps_its_json_fields_and_its_metrics() {
    let lab = Lab::new();
    let server = Server::start(A);
    let more =
        "probe = { interval = 3600 }\n[kernel]\ndiscover = true\n[admin]\nnora_metrics = true";
    let agent = lab.agent(&Lab::proxied(&[&server.url], "reset_timeout = 3600", more));
    until("the probe has passed", || agent.metric("breaker_probes_total", &[]) == 1.0);
    crate::statuses(&["/status/500"; 4]);
    lab.fail(B, 3);
    agent.await_address(B, "open");
    assert_eq!(lab.dial(A), Dial::Refused);

    let mut found = BTreeSet::new();
    for path in ["status", "explain?target=web", "events", "history", "explain?target=nobody"] {
        add_fields(path, &get(Agent::ADMIN, &format!("/api/{path}")).json(), &mut found);
    }
    add_fields(
        "pause",
        &serde_json::from_str(&agent.cli(&["pause", "--json"])).unwrap(),
        &mut found,
    );
    for line in get(Agent::ADMIN, "/metrics").text().lines().filter(|it| !it.starts_with("# HELP"))
    {
        found.insert(
            if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 }.into(),
        );
    }
    if let Some(path) = std::env::var_os("BREAKER_RECORD_RELEASE") {
        fs::write(path, found.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    }
    for release in fs::read_dir(repository("tests/kernel/released")).unwrap() {
        let then = fs::read_to_string(release.unwrap().path()).unwrap();
        let lost: Vec<_> = then.lines().filter(|line| !found.contains(*line)).collect();
        assert!(!then.is_empty() && lost.is_empty(), "{lost:#?}");
    }
}
