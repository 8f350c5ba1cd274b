//! The webhook, with the real Alertmanager as its receiver.

use std::process::Command;

use breaker_tests::*;
use serde_json::{Value, json};

const ALERTMANAGER: &str = "127.0.0.1:9093";
const DATABASE: &str = "192.0.2.12:5432";

fn alertmanager(lab: &Lab) -> Process {
    let config = json!({"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]});
    let mut command = Command::new("prometheus-alertmanager");
    command.arg("--config.file").arg(lab.write("alertmanager.yaml", config.to_string()));
    command.arg("--storage.path").arg(lab.path("alerts"));
    command.args(["--web.listen-address", ALERTMANAGER]);
    Process::serve(command.args(["--cluster.listen-address=", "--log.level=error"]), ALERTMANAGER)
}

/// Those that are firing.
fn alerts() -> Vec<Value> {
    get(ALERTMANAGER, "/api/v2/alerts").json().as_array().unwrap().clone()
}

fn config() -> String {
    Lab::direct(&[DATABASE], "reset_timeout = 3600\nrecheck = false", "")
        + &format!("[admin]\nwebhook = 'http://{ALERTMANAGER}/api/v2/alerts'")
}

#[test]
fn an_outage_is_one_alert_which_names_its_callers_as_text_and_is_resolved_at_its_end() {
    let lab = Lab::new();
    let (_alertmanager, agent) =
        (alertmanager(&lab), lab.agent_with(&config(), Launch::Root, |_| {}));
    lab.fail(DATABASE, 3);
    agent.await_address(DATABASE, "open");
    sh(&format!("ln -s $(command -v curl) {:?}", lab.path("<!channel>")));
    assert_eq!(run(lab.guarded(lab.path("<!channel>")).arg(DATABASE)).0, 7);
    // Any event has the alerts sent again, as a minute without one does.
    agent.cli(&["reload"]);
    until("it names the caller", || {
        json!(alerts()).to_string().contains("\u{2039}!channel\u{203a}")
    });
    let [alert] = &alerts()[..] else { panic!("{:#?}", alerts()) };
    let labels = [&alert["labels"]["alertname"], &alert["labels"]["target"]];
    assert_eq!(labels, ["BreakerUpstreamDown", &format!("web:{DATABASE}")]);
    assert_contains!(alert["annotations"]["description"], "Connections are refused");
    let since = agent.status()["down"][0]["since"].take();
    assert_contains!(alert["startsAt"], since.as_str().unwrap().trim_end_matches('Z'));

    agent.cli(&["reset", "web"]);
    until("it is resolved", || alerts().is_empty());
    assert_eq!(agent.status()["problems"], json!([]));
}

#[test]
fn a_job_that_ends_at_its_first_refusal_leaves_an_alert() {
    let lab = Lab::new();
    let _alertmanager = alertmanager(&lab);
    let script = format!("for try in 1 2 3 4; do curl -s {DATABASE}; done");
    assert_eq!(run(lab.exec(Some(&config())).args(["sh", "-c", &script])).0, 7);
    assert_eq!(alerts().len(), 1);
}
