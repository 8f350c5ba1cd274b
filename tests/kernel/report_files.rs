//! The files of `exec --report`: whole at every moment, and no harm to what they are written into.

use std::fs;

use breaker_tests::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{A, reports};

/// Runs `script` as root in the lab's folder, with the agent as `$0`.
fn shell(lab: &Lab, script: &str) -> String {
    succeed(lab.guarded("sh").args(["-ec", script]).arg(&lab.binary).current_dir(lab.path("")))
}

#[test]
fn sigkill_leaves_a_whole_report_that_has_the_outage() {
    let lab = Lab::new();
    let _server = Server::start(A);
    lab.black_hole(A);
    let mut plain = lab.as_plain_user(true);
    plain.arg(&lab.binary);
    for (name, mut agent) in [("user.json", plain), ("root.json", lab.launch(Launch::Root))] {
        let script = format!("for i in $(seq 200); do curl -sm 0.7 {A}; sleep 0.1; done");
        agent.args(["exec", "--report", name, "sh", "-c", &script]).env("BREAKER_THRESHOLD", "2");
        let mut job = Process::quiet(&mut agent);
        until("there is a report", || {
            fs::metadata(lab.path(name)).is_ok_and(|file| file.len() > 0)
        });
        // Every one of these readings has to parse.
        until("it counts refusals", || {
            reports::read(&lab, name)["upstreams"][0]["refused"].as_u64() > Some(10)
        });
        job.signal(Signal::SIGKILL);
        job.wait();
        let report = reports::read(&lab, name);
        let told = ["version", "exit_code", "guarded", "outage"].map(|key| &report[key]);
        assert_eq!(json!(told), json!([1, null, true, true]));
    }
}

#[test]
fn a_quiet_job_sees_its_folder_stand_still() {
    let look = "stat -c '%y %i' . out.json";
    let script = format!(r#"$0 exec --report out.json sh -c "{look}; sleep 2.5; {look}""#);
    let output = shell(&Lab::new(), &script);
    let (before, after) = output.split_at(output.len() / 2);
    assert_eq!(before, after);
}

#[test]
fn a_stream_gets_the_final_report_alone_and_loses_nothing() {
    let lab = Lab::new();
    for script in [
        "$0 exec --report /dev/stdout echo built",
        "$0 exec --report /dev/stdout echo built > log; cat log",
        "echo built > log; $0 exec --report /dev/fd/7 true 7>> log; cat log",
        "mkfifo pipe; cat pipe & $0 exec --report pipe echo built; wait; test -p pipe",
    ] {
        let output = shell(&lab, script);
        let report: Value = serde_json::from_str(output.strip_prefix("built\n").unwrap()).unwrap();
        assert_eq!(report["exit_code"], 0, "{script}");
    }
    let summary = "export GITHUB_STEP_SUMMARY=$PWD/summary; echo before > summary
        $0 exec --report $GITHUB_STEP_SUMMARY sh -c 'echo during >> summary'; cat summary";
    assert!(shell(&lab, summary).starts_with("before\nduring\n### breaker-agent\n"));
}

#[test]
fn a_file_keeps_its_owner_its_mode_and_its_links() {
    let script = "touch real twin; chown 65534:65534 real; chmod 640 real; ln -s real link; ln twin other
        umask 077; $0 exec --report link --report twin --report new true
        stat -c '%u %a' real new; readlink link; cat real other | grep -c '\"exit_code\": 0'; ls -A | grep -c report || true";
    assert_eq!(shell(&Lab::new(), script), "65534 640\n0 600\nreal\n2\n0\n");
}
