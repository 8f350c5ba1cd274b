//! The metrics, the alert rules and the Grafana dashboard, as Prometheus sees them.

mod alertmanager;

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

/// The dashboard's queries, with its variables as Grafana fills them in when "All" is chosen.
fn grafana_queries() -> Vec<(String, String)> {
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/grafana.json")).unwrap();
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
            let query = query.replace("$instance", ".*").replace("$upstream", ".*");
            queries.push((panel["title"].as_str().unwrap().into(), query));
        }
    }
    queries
}

#[test]
fn after_an_outage_every_grafana_query_has_data_and_every_panel_shows_the_outage() {
    const PROMETHEUS: &str = "127.0.0.1:9090";
    const UNLISTED: &str = "192.0.2.12:80";
    let lab = Lab::new();
    let (server, observed) = (Server::start("192.0.2.10:80"), "192.0.2.11:80");
    let config = Lab::proxied(
        &[&server.url],
        "reset_timeout = 3600",
        "probe = { interval = 0.5, timeout = 0.3 }",
    ) + &format!(
        "[upstreams.staged]\nendpoints = ['{observed}']\n[circuit_breaker.overrides.staged]\nenabled = false\n[kernel]\ndiscover = true"
    );
    let agent = lab.agent(&config);
    let scrapes = json!({"scrape_configs": [{"job_name": "agent", "scrape_interval": "1s", "static_configs": [{"targets": [Agent::ADMIN]}]}]});
    let mut command = Command::new("prometheus");
    command.arg("--config.file").arg(lab.write("prometheus.yaml", scrapes.to_string()));
    command.arg("--storage.tsdb.path").arg(lab.path("data")).args([
        "--web.listen-address",
        PROMETHEUS,
        "--log.level=error",
    ]);
    let _prometheus = Process::serve(&mut command, PROMETHEUS);
    let values = |query: &str| -> Vec<f64> {
        let (_, output, _) = run(Command::new("promtool").args([
            "query",
            "instant",
            "-o",
            "json",
            &format!("http://{PROMETHEUS}"),
            query,
        ]));
        let series: Vec<Value> = serde_json::from_str(&output).unwrap_or_default();
        series
            .iter()
            .map(|it| it["value"][1].as_str().unwrap().parse().unwrap())
            .filter(|it: &f64| it.is_finite())
            .collect()
    };
    until("the agent has been scraped", || !values("breaker_enforcing").is_empty());

    assert_eq!(proxy_get("/").status, 200);
    for target in ["192.0.2.10:80", observed, UNLISTED] {
        lab.fail(target, 3);
        agent.await_address(target, "open");
        lab.dial(target);
    }
    agent.rewrite("[broken");
    let queries = grafana_queries();
    assert!(queries.len() > 10);
    for (panel, query) in &queries {
        until(&format!("{query} has data"), || !values(query).is_empty());
        let own = || queries.iter().filter(|it| it.0 == *panel).flat_map(|it| values(&it.1));
        until(&format!("{panel:?} is not all zeros"), || own().any(|value| value > 0.0));
    }
}

#[test]
fn the_docs_list_every_metric_and_nothing_queries_one_that_is_missing() {
    // This one has series only while a backend fails, which the Kubernetes tests show.
    let served = scrape(&Lab::new()) + "breaker_failed_backend_callers";
    assert_eq!(families(&read("docs/monitoring.md")), families(&served));
    for file in ["deploy/monitoring/grafana.json", "deploy/monitoring/alerts.yaml"] {
        let text = read(file);
        assert_eq!(families(&text).difference(&families(&served)).next(), None, "{file}");
    }
}
