//! The metrics, the alert rules and the Grafana dashboard, as promtool sees them.

use std::{collections::BTreeSet, fs, process::Command};

use breaker_tests::*;
use serde_json::{Value, json};

/// A scrape that has every family.
fn scrape(lab: &Lab) -> String {
    let server = Server::start("192.0.2.10:80");
    let config = Lab::proxied(&[&server.url], "", "probe = {}");
    let _agent = lab.agent(&format!(
        "{config}[upstreams.'a\"b\\c']\nendpoints = ['192.0.2.11:1']\n[admin]\nnora_metrics = true"
    ));
    proxy_get("/");
    get(Agent::ADMIN, "/metrics").text()
}

fn families(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let names =
        words.filter(|word| word.starts_with("breaker_") || word.starts_with("nora_circuit"));
    names
        .map(|name| {
            ["_bucket", "_count", "_sum"]
                .iter()
                .find_map(|part| name.strip_suffix(part))
                .unwrap_or(name)
        })
        .collect()
}

fn read(path: &str) -> String {
    fs::read_to_string(repository(path)).unwrap()
}

#[test]
fn promtool_accepts_the_metrics() {
    let lab = Lab::new();
    let metrics = fs::File::open(lab.write("metrics", scrape(&lab))).unwrap();
    succeed(Command::new("promtool").args(["check", "metrics"]).stdin(metrics));
}

#[test]
fn the_alert_rules_pass_their_unit_tests() {
    succeed(
        Command::new("promtool")
            .args(["test", "rules"])
            .arg(repository("tests/monitoring/alerts.yaml")),
    );
}

#[test]
fn every_grafana_query_parses() {
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/grafana.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |target: &Value| json!({"record": "query", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let rules: Vec<_> = targets.map(rule).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"groups": [{"name": "grafana", "rules": rules}]}).to_string()).unwrap();
    let report =
        succeed(Command::new("promtool").args(["check", "rules", "--lint=none"]).arg(file.path()));
    assert!(
        rules.len() > 10 && report.contains(&format!("{} rules found", rules.len())),
        "{report}"
    );
}

#[test]
fn the_docs_list_every_metric_and_nothing_queries_one_that_is_missing() {
    let served = scrape(&Lab::new());
    assert_eq!(families(&read("docs/monitoring.md")), families(&served));
    for file in ["deploy/monitoring/grafana.json", "deploy/monitoring/alerts.yaml"] {
        let text = read(file);
        assert_eq!(families(&text).difference(&families(&served)).next(), None, "{file}");
    }
}
