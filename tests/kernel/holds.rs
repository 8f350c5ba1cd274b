//! Pauses and forced states: their ends, their reasons, and the file in which they outlast the agent.

use std::fs;

use breaker_tests::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{A, B, discovering};

/// The folder is made as a service manager would make it, for whichever user the agent runs as.
fn config(lab: &Lab, endpoints: &[&str]) -> String {
    sh(&format!("install -d -m 777 {:?}", lab.path("state")));
    Lab::direct(endpoints, "reset_timeout = 3600", "")
        + "[admin]\nstate_file = 'state/holds.json'\n"
}

fn crash(mut agent: Agent) {
    agent.process.signal(Signal::SIGKILL);
    agent.process.wait();
}

#[test]
fn a_pause_and_a_force_outlast_a_crash_with_their_end_reason_and_giver() {
    let (lab, _servers) = (Lab::new(), [A, B].map(Server::start));
    let config = config(&lab, &[A]);
    let agent = lab.agent(&config);
    let force = ["force", "open", "web", "--for", "1h", "--reason", "disk swap"];
    let answer = succeed(agent.command(&force).env("SUDO_USER", "oncall"));
    assert_eq!(answer.trim(), "web is forced open for 1h");
    agent.cli(&["force", "open", B]);
    agent.cli(&["pause"]);
    let stored = |mut hold: Value| (hold["ends_in_ms"].take().as_u64(), hold);
    let (left, given) = stored(agent.status()["holds"][0].take());
    assert_eq!((&given["by"], &given["reason"]), (&json!("oncall"), &json!("disk swap")));

    crash(agent);
    let agent = lab.agent(&config);
    let (left_later, restored) = stored(agent.status()["holds"][0].take());
    assert_eq!(restored, given);
    assert!(Some(0) < left_later && left_later < left);
    assert_eq!((agent.status()["paused"].take(), lab.dial(A)), (json!(true), Dial::Connected));
    assert_contains!(agent.cli(&["status"]), "web is forced open for 1h (by oncall: disk swap)");
    assert_contains!(
        agent.cli(&["status", A]),
        format!(" at {}", &given["until"].as_str().unwrap()[..19])
    );
    agent.cli(&["resume"]);
    agent.cli(&["reset", B]);

    crash(agent);
    let _agent = lab.agent(&config);
    assert_eq!([lab.dial(A), lab.dial(B)], [Dial::Refused, Dial::Connected]);
}

#[test]
fn a_hold_ends_on_time_and_events_has_its_start_and_its_end() {
    let (lab, _server) = (Lab::new(), Server::start(A));
    let config = config(&lab, &[A]);
    let agent = lab.agent(&config);
    agent.cli(&["force", "open", "web", "--for", "5s"]);
    agent.cli(&["pause", "--for", "2s", "--reason", "a look"]);
    assert_eq!(lab.dial(A), Dial::Connected);
    until("the pause is over", || lab.dial(A) == Dial::Refused);
    until("the force is over", || lab.dial(A) == Dial::Connected);
    let events = agent.cli(&["events"]);
    for part in [
        "web is forced open for 5s",
        "nothing is refused or rejected for 2s (by root: a look)",
        "resumed, since the time is up",
        "web is no longer forced open, since the time is up",
    ] {
        assert_contains!(events, part);
    }
    crash(agent);
    assert_eq!(lab.agent(&config).status()["holds"], json!([]));
}

#[test]
fn a_file_that_cannot_be_read_is_kept_aside_and_the_agent_starts_paused() {
    let lab = Lab::new();
    let config = config(&lab, &[A]);
    for (content, why) in [
        (&b"{\"version\": 1, \"holds\": [{\"sta"[..], "EOF while parsing"),
        (b"", "EOF while parsing"),
        (b"\xff\xfe{", "valid UTF-8"),
        (b"{\"version\": 2}", "format version 2"),
    ] {
        sh(&format!("rm -f {:?}/*", lab.path("state")));
        lab.write("state/holds.json", content);
        let agent = lab.agent(&config);
        assert_eq!(agent.status()["paused"], true);
        assert_contains!(agent.status()["problems"], why);
        assert_eq!(agent.metric("breaker_degraded", &["part=state_file"]), 1.0);
        let aside = sh(&format!("ls {:?}/holds.json.unreadable-*", lab.path("state")));
        assert_eq!(fs::read(aside.trim()).unwrap(), content);

        crash(agent);
        let agent = lab.agent(&config);
        assert_eq!(agent.status()["paused"], true, "a second start must not undo the pause");
        agent.cli(&["resume"]);
        assert_eq!(
            (agent.status()["enforcing"].take(), agent.status()["problems"].take()),
            (json!(true), json!([]))
        );
    }
}

/// Every later release has to read this.
#[test]
fn a_file_of_version_1_is_read_also_as_an_editor_saves_it() {
    let (lab, _server) = (Lab::new(), Server::start(A));
    let config = config(&lab, &[A]);
    let file = r#"{"version": 1, "holds": [
        {"state": "open", "target": "web", "circuits": ["web:192.0.2.10:80"], "since": "2026-01-01T00:00:00Z",
         "until": "2999-01-01T00:00:00Z", "reason": "retired", "by": "oncall"},
        {"state": "paused", "since": "2026-01-01T00:00:00Z", "until": "2026-01-01T01:00:00Z", "reason": null, "by": null}]}"#;
    lab.write("state/holds.json", format!("\u{feff}{}", file.replace('\n', "\r\n")));
    let agent = lab.agent(&config);
    assert_eq!(
        (lab.dial(A), agent.status()["holds"].as_array().unwrap().len()),
        (Dial::Refused, 1)
    );
}

/// Puts the state file on a small disk, forces `web` open, and fills the disk.
fn with_full_disk(test: impl FnOnce(&Lab, &str, Agent)) {
    let (lab, _server) = (Lab::new(), Server::start(A));
    let (config, folder) = (config(&lab, &[A]), lab.path("state"));
    sh(&format!("mount -t tmpfs -o size=16k state {folder:?}"));
    let agent = lab.agent(&config);
    agent.cli(&["force", "open", "web"]);
    fs::write(folder.join("filler"), [0; 1 << 16]).unwrap_err();
    test(&lab, &config, agent);
    sh(&format!("umount {folder:?}"));
}

#[test]
fn on_a_full_disk_a_pause_takes_effect_and_the_old_file_stays_whole() {
    with_full_disk(|lab, _, agent| {
        let before = fs::read(lab.path("state/holds.json")).unwrap();
        assert_contains!(agent.cli(&["pause"]), "No space left on device");
        assert_eq!(
            (lab.dial(A), fs::read(lab.path("state/holds.json")).unwrap()),
            (Dial::Connected, before)
        );
    });
}

#[test]
fn a_reset_on_a_full_disk_is_saved_once_there_is_room() {
    with_full_disk(|lab, config, agent| {
        assert_contains!(agent.cli(&["reset", "web"]), "No space left on device");
        fs::remove_file(lab.path("state/filler")).unwrap();
        until("the file is saved", || agent.status()["problems"] == json!([]));
        crash(agent);
        assert_eq!(lab.agent(config).status()["holds"], json!([]));
    });
}

#[test]
fn a_reset_on_a_full_disk_is_saved_at_exit() {
    with_full_disk(|lab, config, mut agent| {
        agent.cli(&["reset", "web"]);
        fs::remove_file(lab.path("state/filler")).unwrap();
        agent.process.signal(Signal::SIGTERM);
        assert!(agent.process.wait().success());
        drop(agent);
        assert_eq!(lab.agent(config).status()["holds"], json!([]));
    });
}

#[test]
fn a_hold_covers_its_upstream_whatever_its_endpoints_are_and_can_be_lifted_while_it_is_gone() {
    let (lab, _servers) = (Lab::new(), [A, B].map(Server::start));
    let agent = lab.agent(&config(&lab, &[A]));
    agent.cli(&["force", "open", "web"]);
    agent.reload(&config(&lab, &[B]));
    assert_eq!([lab.dial(A), lab.dial(B)], [Dial::Connected, Dial::Refused]);
    agent.reload(&config(&lab, &[A, B]));
    assert_eq!([lab.dial(A), lab.dial(B)], [Dial::Refused; 2]);
    agent.reload(&config(&lab, &[A]).replace("upstreams.web", "upstreams.other"));
    assert_eq!([lab.dial(A), lab.dial(B)], [Dial::Connected; 2]);
    assert_contains!(agent.cli(&["reset", "WEB"]), "no longer forced");
    assert_eq!(agent.status()["holds"], json!([]));
}

#[test]
fn a_command_that_is_not_understood_gets_400_and_changes_nothing() {
    let lab = Lab::new();
    lab.write("token", "sesame");
    let agent = lab.agent(&Lab::direct(&[A], "", "[admin]\ntoken_file = 'token'"));
    let post = |path: &str, body: &str| {
        let token = [("authorization", "Bearer sesame")];
        Http::connect(Agent::ADMIN).request("POST", &format!("/api/{path}"), &token, body).status
    };
    assert_eq!(post("pause", r#" {"for_ms": 600000, "reason": null} "#), 200);
    assert_eq!(post("force", r#"{"target": "web", "state": "open", "for_ms": 600000}"#), 200);
    let ends = || [0, 1, 2].map(|index| agent.status()["holds"][index]["until"].clone());
    let before = ends();
    for (path, body) in [
        ("pause", r#"{"for": "1m"}"#),
        ("pause", "for_ms=60000"),
        ("pause", "60000"),
        ("pause", "null"),
        ("pause", "[null, null]"),
        ("pause", r#"{"for_ms": 0}"#),
        ("pause", r#"{"for_ms": 18446744073709551615}"#),
        ("pause", r#"{"for_ms": 100000000000000}"#),
        ("pause", r#"{"for_ms": 1000, "for_ms": null}"#),
        ("pause?for_ms=60000", ""),
        ("force", r#"{"target": "web", "state": "open", "for_ms": 18446744073709551615}"#),
        ("force?for_ms=60000", r#"{"target": "web", "state": "open"}"#),
        ("reset?dry_run=true", r#"{"target": "web"}"#),
        ("reset", r#"["web"]"#),
        ("resume", r#"{"target": "web"}"#),
        ("reload", r#"{"config": "other.toml"}"#),
    ] {
        assert_eq!((post(path, body), ends()), (400, before.clone()), "{path} with {body}");
    }
    for path in ["/api/events?since=3", "/api/status?target=web"] {
        assert_eq!(get(Agent::ADMIN, path).status, 400, "{path}");
    }
    for lasts in ["0", "1e30", "600y", "soon"] {
        assert_eq!(run(&mut agent.command(&["pause", "--for", lasts])).0, 2, "{lasts}");
    }
    assert_eq!(ends(), before);
}

#[test]
fn a_hold_on_a_host_name_covers_the_address_that_it_is_given_later() {
    let (lab, dns, _servers) = (Lab::new(), Dns::start(), [A, B].map(Server::start));
    let agent = lab.agent(&discovering("", "names = true"));
    let look_up = |address| {
        dns.set("db.example.com", &[address]);
        run(lab.guarded("curl").args(["-s", "db.example.com:1"]));
        agent.status();
    };
    look_up("192.0.2.10");
    agent.cli(&["force", "open", "DB.example.com:80"]);
    assert_eq!([lab.dial(A), lab.dial(B)], [Dial::Refused, Dial::Connected]);
    look_up("192.0.2.11");
    assert_eq!(lab.dial(B), Dial::Refused);
}
