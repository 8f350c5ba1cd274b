//! `exec --retry`: a command runs again after an outage, and after nothing else.

use std::{
    fs::{self, File},
    os::unix::process::ExitStatusExt,
    process::{Command, Stdio},
};

use breaker_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{A, B, reports};

/// Its third try is refused, if the server is dark.
const FETCH: &str = "for i in 1 2 3; do curl -sm 0.7 192.0.2.10 && exit; sleep 0.1; done";

/// Has `agent` run `script`, with each run noted in the file `runs`, and standard error in `log`.
fn retrying(lab: &Lab, mut agent: Command, flags: &[&str], script: &str) -> Process {
    _ = fs::remove_file(lab.path("runs"));
    agent.args(["exec", "--retry", "2", "--report", "out.json", "--report", "out.md"]).args(flags);
    agent.args(["sh", "-c", &format!("echo >> runs; {script}")]).env("BREAKER_THRESHOLD", "2");
    Process::spawn(agent.stdout(Stdio::null()).stderr(File::create(lab.path("log")).unwrap()))
}

fn read(lab: &Lab, name: &str) -> String {
    fs::read_to_string(lab.path(name)).unwrap_or_default()
}

fn runs(lab: &Lab) -> usize {
    read(lab, "runs").lines().count()
}

fn await_the_wait(lab: &Lab) {
    until("it waits for the outage to end", || read(lab, "log").contains("waiting up to"));
}

#[test]
fn a_job_runs_again_once_its_upstream_is_back_and_the_report_tells_of_both_runs() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let mut plain = lab.as_plain_user(true);
    plain.arg(&lab.binary);
    for agent in [plain, lab.launch(Launch::Root)] {
        lab.black_hole(A);
        let mut job = retrying(&lab, agent, &[], &format!("{FETCH}; exit 9"));
        await_the_wait(&lab);
        assert_contains!(read(&lab, "log"), "waiting up to 1m ");
        std::thread::sleep(ms(1500));
        assert_eq!(runs(&lab), 1, "nothing runs while the upstream is down");
        lab.heal(A);
        assert_eq!((job.wait().code(), runs(&lab)), (Some(0), 2), "{}", read(&lab, "log"));
        let report = reports::read(&lab, "out.json");
        let told = [&report["runs"][0], &report["runs"][1], &report]
            .map(|run| json!([run["exit_code"], run["outage"], run["guarded"]]));
        assert_eq!(json!(told), json!([[9, true, true], [0, false, true], [0, false, true]]));
        assert_contains!(read(&lab, "out.md"), "#### Run 1, which exited with 9\n\n**1 upstream");
        assert_contains!(read(&lab, "out.md"), "#### Run 2\n\nNo failure was seen.");
    }
}

#[test]
fn a_mirror_that_dies_in_mid_job_is_replaced_however_it_dies() {
    let lab = Lab::new();
    let (first, _second) = (Server::start(A), Server::start(B));
    let mirror = format!("pip=http://{A},http://{B}");
    let script = "until [ -e dead ]; do sleep 0.1; done
        for i in 1 2 3; do curl -sfm 0.7 $PIP_INDEX_URL && exit; sleep 0.1; done; exit 1";
    let deaths: [&dyn Fn(); 3] = [&|| first.answer(503), &|| first.hang(), &|| lab.black_hole(A)];
    for die in deaths {
        first.answer(200);
        _ = fs::remove_file(lab.path("dead"));
        let mut job = retrying(&lab, lab.launch(Launch::Root), &["--mirror", &mirror], script);
        until("the job runs", || runs(&lab) == 1);
        die();
        lab.write("dead", "");
        assert_eq!((job.wait().code(), runs(&lab)), (Some(0), 2), "{}", read(&lab, "log"));
        assert_eq!(reports::read(&lab, "out.json")["mirrors"][0]["url"], "http://192.0.2.11");
    }
}

#[test]
fn a_failed_test_is_not_run_again_even_on_a_second_mirror() {
    let lab = Lab::new();
    let _second = Server::start(B);
    let flags = ["--mirror", &format!("pip=http://{A},http://{B}")];
    let mut job = retrying(&lab, lab.launch(Launch::Root), &flags, "curl $PIP_INDEX_URL; exit 3");
    assert_eq!((job.wait().code(), runs(&lab)), (Some(3), 1));
}

#[test]
fn a_job_that_a_signal_ended_is_not_run_again_and_a_signal_ends_the_wait() {
    let lab = Lab::new();
    let _server = Server::start(A);
    lab.black_hole(A);
    for ending in [
        "kill -9 $$",
        "sh -c 'kill $$'; exit",
        "trap 'exit 1' TERM; kill $PPID; while :; do sleep 0.1; done",
    ] {
        let mut job = retrying(&lab, lab.launch(Launch::Root), &[], &format!("{FETCH}; {ending}"));
        assert_eq!((job.wait().success(), runs(&lab)), (false, 1), "{ending}");
        assert_eq!(reports::read(&lab, "out.json")["outage"], true);
    }
    let mut job = retrying(&lab, lab.launch(Launch::Root), &[], &format!("{FETCH}; exit 1"));
    await_the_wait(&lab);
    job.signal(Signal::SIGTERM);
    assert_eq!((job.wait().signal(), runs(&lab)), (Some(15), 1));
}

#[test]
fn the_waits_and_the_runs_are_bounded_and_each_run_gets_the_proxys_port() {
    let lab = Lab::new();
    let server = Server::start(A);
    server.answer(500);
    lab.write("exec.toml", Lab::proxied(&[&server.url], "reset_timeout = 0.5", ""));
    let script = format!("for i in 1 2 3; do curl -s {PROXY}; done; exit 4");
    let mut job = retrying(&lab, lab.launch(Launch::Root), &["-c", "exec.toml"], &script);
    assert_eq!((job.wait().code(), runs(&lab)), (Some(4), 3), "{}", read(&lab, "log"));

    lab.black_hole(A);
    let mut job = retrying(
        &lab,
        lab.launch(Launch::Root),
        &["-c", "exec.toml"],
        &format!("for i in 1 2 3 4; do curl -sm 0.7 {A}; done; exit 4"),
    );
    until_within(PATIENCE * 2, "it gives up", || job.has_ended());
    assert_eq!(read(&lab, "log").matches("the outage may not be over").count(), 2);
}
