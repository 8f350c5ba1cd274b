//! Seeing why, and overruling it.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use breaker_tests::*;
use serde_json::Value;

use crate::{A, B, statuses};

#[test]
fn status_explains_a_refusal_and_names_the_process() {
    let lab = Lab::new();
    lab.write("hosts", "192.0.2.10 db.example.com\n");
    let agent = lab.agent(&Lab::direct(&["db.example.com:80"], "reset_timeout = 3600", ""));
    assert_contains!(
        agent.cli(&["status", A]),
        format!("This agent has refused nothing to {A} since 20")
    );
    lab.fail(A, 3);
    agent.await_state(0, "open");
    assert_eq!(run(lab.guarded("curl").arg(A)).0, 7);

    let table = agent.cli(&["status"]);
    assert_contains!(table, "Enforcement is on");
    let row: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    assert_eq!([row[0], row[1], row[2], row[4], row[6]], [A, "open", "in", "1", "failures"]);
    assert!(!table.contains('\x1b'), "a pipe gets no colour");
    for target in [A, "web", "WEB:db.example.com:80", "db.example.com", "[::ffff:192.0.2.10]:80"] {
        let answer = agent.cli(&["status", target]);
        for part in [
            "has refused 1 connection",
            "3 failures in a row",
            "abandoned by the client",
            "next trial",
            "curl",
        ] {
            assert_contains!(answer, part);
        }
    }
    let json: Value = serde_json::from_str(&agent.cli(&["status", "--json"])).unwrap();
    assert_eq!(json["upstreams"][0]["endpoints"][0]["addresses"][0]["state"], "open");
    assert_contains!(agent.cli(&["status", B]), "refused nothing");
}

#[test]
fn a_mistyped_target_gets_the_nearest_name() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    for command in [&["status", "wep"][..], &["reset", "wep"], &["force", "open", "wep"]] {
        let (code, _, errors) = run(&mut agent.command(command));
        assert_eq!(code, 2);
        assert_contains!(errors, "did you mean web?");
    }
}

#[test]
fn a_forced_state_holds_against_traffic_and_probes() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::proxied(&[&server.url], "", "probe = { interval = 0.05 }"));
    let after_probes = || {
        let before = server.requests();
        until("more probes have run", || server.requests() > before + 4);
    };
    agent.cli(&["force", "open", "web"]);
    assert_eq!((lab.dial(A), proxy_get("/").status), (Dial::Refused, 503));
    after_probes();
    assert_eq!((lab.dial(A), agent.endpoint(0)["forced"].as_bool()), (Dial::Refused, Some(true)));

    agent.cli(&["force", "closed", &format!("web:{}/", server.url)]);
    server.answer(500);
    assert_eq!(statuses(&["/"; 5]), [500; 5]);
    after_probes();
    assert_eq!(lab.dial(A), Dial::Connected);

    agent.cli(&["reset", "web"]);
    agent.await_state(0, "open");
}

#[test]
fn force_closed_and_reset_on_a_name_cover_its_addresses() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "reset_timeout = 3600", ""));
    lab.fail(A, 3);
    agent.await_state(0, "open");
    agent.cli(&["force", "closed", "web"]);
    assert_eq!([0, 1].map(|_| together(3, |_| lab.dial(A))).concat(), [Dial::Hung; 6]);

    agent.cli(&["reset", "web"]);
    until("it trips again", || together(3, |_| lab.dial(A)).contains(&Dial::Refused));
    agent.cli(&["reset", "web"]);
    assert_eq!(lab.dial(A), Dial::Hung);
}

#[test]
fn a_force_with_a_duration_ends_by_itself_and_works_on_any_address() {
    let lab = Lab::new();
    let _server = Server::start(B);
    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    agent.cli(&["force", "open", B, "--for", "2s"]);
    assert_eq!(lab.dial(B), Dial::Refused);
    until("it ends", || lab.dial(B) == Dial::Connected);
    assert!(agent.address(B).is_null());
}

#[test]
fn pause_stops_nothing_and_forgets_nothing() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::proxied(&[&server.url], "reset_timeout = 3600", ""));
    statuses(&["/status/500"; 3]);
    agent.cli(&["pause"]);
    assert_eq!(
        (lab.dial(A), proxy_get("/").status, agent.metric("breaker_enforcing", &[])),
        (Dial::Connected, 200, 0.0)
    );
    assert_contains!(agent.cli(&["status"]), "paused");
    agent.cli(&["resume"]);
    assert_eq!((lab.dial(A), proxy_get("/").status), (Dial::Refused, 503));
}

#[test]
fn events_and_status_can_be_followed_and_end_quietly_on_a_closed_pipe() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    for (arguments, wanted) in [
        (["events", "--follow", "--json"], r#""to":"open""#),
        (["status", "--watch", "--json"], r#""state":"open""#),
    ] {
        let mut follower =
            Process::spawn(agent.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::piped()));
        let mut lines =
            BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        agent.cli(&["force", "open", "web"]);
        assert!(lines.any(|line| {
            serde_json::from_str::<Value>(&line).unwrap().to_string().contains(wanted)
        }));
        drop(lines);
        until("it notices the closed pipe", || {
            !agent.cli(&["reset", "web"]).is_empty() && follower.has_ended()
        });
        assert!(follower.wait().success());
        assert_eq!(std::io::read_to_string(follower.0.stderr.take().unwrap()).unwrap(), "");
    }
}

#[test]
fn the_log_can_be_json() {
    let lab = Lab::new();
    let agent = lab.agent_with(&Lab::direct(&[A], "", ""), Launch::Usual, |command| {
        _ = command.args(["--log-format", "json"])
    });
    agent.cli(&["force", "open", A]);
    agent.await_log("until `reset`");
    let lines: Vec<Value> =
        agent.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["circuit"] == A
        && line["to"] == "open"
        && line["reason"] == "forced open by an operator"));
}

#[test]
fn a_pause_outlasts_a_crash_unless_the_state_file_is_turned_off() {
    for (admin, lasts) in [("", true), ("state_file = 'off'", false)] {
        let (lab, config) = (Lab::new(), Lab::direct(&[A], "", "") + "[admin]\n" + admin);
        let mut agent = lab.agent(&config);
        assert_eq!(agent.cli(&["pause"]).contains("set admin.state_file"), !lasts);
        agent.process.signal(nix::sys::signal::Signal::SIGKILL);
        agent.process.wait();
        assert_eq!(lab.agent(&config).status()["mode"] == "paused", lasts);
    }
}

#[test]
fn an_upstream_with_an_at_sign_in_its_name_can_be_forced_and_reset() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent =
        lab.agent(&(Lab::policy("") + &format!("[upstreams.'@acme']\nendpoints = ['{A}']")));
    agent.cli(&["force", "open", "@acme"]);
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.cli(&["reset", "@acme"]);
    assert_eq!(lab.dial(A), Dial::Connected);
}
