//! One command under the breaker.

use std::{fs, process::Stdio};

use breaker_tests::*;
use nix::sys::signal::Signal;

use crate::A;

fn cgroups_left(lab: &Lab) -> usize {
    fs::read_dir(lab.cgroup.join("agent"))
        .unwrap()
        .flatten()
        .filter(|entry| entry.path().is_dir())
        .count()
}

/// Returns once the script has printed its first line.
fn start(lab: &Lab, script: &str) -> Process {
    let mut process = Process::spawn(
        lab.exec(None).args(["sh", "-c", script]).stdout(Stdio::piped()).stderr(Stdio::null()),
    );
    std::io::BufRead::read_line(
        &mut std::io::BufReader::new(process.0.stdout.as_mut().unwrap()),
        &mut String::new(),
    )
    .unwrap();
    process
}

#[test]
fn streams_and_the_exit_status_pass_through_and_the_cgroup_is_removed() {
    let lab = Lab::new();
    let input = fs::File::open(lab.write("input", "in\n")).unwrap();
    let (code, output, errors) = run(lab
        .exec(None)
        .args(["sh", "-c", "cat; grep ^0: /proc/self/cgroup >&2; exit 42"])
        .stdin(input));
    assert_eq!((code, output.as_str(), cgroups_left(&lab)), (42, "in\n", 0));
    assert_contains!(errors, "/agent/breaker-agent-");
    assert_contains!(errors, "saw no TCP connection");
    assert_eq!(run(lab.exec(None).arg("no-such-program")).0, 127);
}

#[test]
fn signals_are_passed_on() {
    let lab = Lab::new();
    for (signal, name) in [
        (Signal::SIGTERM, "TERM"),
        (Signal::SIGINT, "INT"),
        (Signal::SIGHUP, "HUP"),
        (Signal::SIGUSR1, "USR1"),
    ] {
        let mut process =
            start(&lab, &format!("trap 'exit 7' {name}; echo ready; while :; do sleep 0.05; done"));
        process.signal(signal);
        assert_eq!(process.wait().code(), Some(7), "{name}");
    }
}

#[test]
fn under_sudo_the_command_runs_as_the_invoking_user() {
    let lab = Lab::new();
    let script = "echo $(id -u) $(id -G) $USER $(grep CapEff /proc/self/status)";
    let (_, output, _) = run(lab
        .exec(None)
        .args(["sh", "-c", script])
        .envs([("SUDO_UID", "65534"), ("SUDO_GID", "65534")]));
    assert_eq!(output, "65534 65534 nobody CapEff: 0000000000000000\n");
}

#[test]
fn it_is_silent_when_all_is_well_and_sums_up_refusals() {
    let lab = Lab::new();
    let server = Server::start(A);
    assert_eq!(
        run(lab.exec(None).args(["curl", "-sS", &server.url])),
        (0, A.into(), String::new())
    );

    let config = Lab::proxied(&[&server.url], "reset_timeout = 3600", "");
    let script =
        format!("for i in 1 2 3 4; do curl -si {PROXY}/status/500; done; curl {A}; curl {A}");
    let (code, output, errors) = run(lab.exec(Some(&config)).args(["sh", "-c", &script]));
    assert_eq!(code, 7);
    assert_contains!(output, "retry-after: 1\r\n");
    assert_contains!(errors, "breaker-agent: rejected 1 request for web: 3 failures in a row");
    assert_contains!(
        errors,
        format!("breaker-agent: refused 2 connections to {A} (web): its endpoint is open")
    );
}

#[test]
fn several_run_at_once_and_open_no_port() {
    let lab = Lab::new();
    let _running = [0, 1].map(|_| start(&lab, "echo ready; sleep 600"));
    assert_eq!((cgroups_left(&lab), sh("ss -Hlntx").as_str()), (2, ""));
}

#[test]
fn a_daemon_outlives_the_command_and_a_killed_agents_cgroup_is_swept() {
    let lab = Lab::new();
    let (_, pid, _) = run(lab.exec(None).args(["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"]));
    assert!(sh(&format!("grep ^0: /proc/{}/cgroup", pid.trim())).ends_with("/agent\n"));

    assert_eq!(run(lab.exec(None).args(["sh", "-c", "kill -9 $PPID"])).0, -1);
    assert_eq!(cgroups_left(&lab), 1);
    until("a later one has swept it", || {
        run(lab.exec(None).arg("true")).0 == 0 && cgroups_left(&lab) == 0
    });
}

#[test]
fn the_command_keeps_huge_pages_which_the_agent_does_without() {
    let script = "awk '/THP_enabled/ { print $2 }' /proc/$PPID/status /proc/$$/status";
    let lab = Lab::new();
    assert_eq!(succeed(lab.exec(None).args(["sh", "-c", script])), "0\n1\n");
}
