//! One command under the breaker.

use std::{
    fs,
    io::Read,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::Stdio,
};

use breaker_tests::*;
use nix::{
    sys::signal::{SigHandler, Signal, killpg, signal},
    unistd::Pid,
};

use crate::A;

/// Under `nohup` or in the background, the tests ignore these signals, and their jobs would too.
#[allow(unsafe_code)]
fn lab_that_heeds_signals() -> Lab {
    for ignored in [Signal::SIGINT, Signal::SIGHUP] {
        // SAFETY: the default action runs none of our code.
        unsafe { signal(ignored, SigHandler::SigDfl) }.unwrap();
    }
    Lab::new()
}

fn cgroups_left(lab: &Lab) -> usize {
    fs::read_dir(lab.cgroup.join("agent"))
        .unwrap()
        .flatten()
        .filter(|entry| entry.path().is_dir())
        .count()
}

fn start(lab: &Lab, script: &str) -> Process {
    start_in_a_group(lab.exec(None).args(["sh", "-c", script]))
}

fn signal_the_group(leader: &Process, signal: Signal) {
    killpg(Pid::from_raw(leader.id() as i32), signal).unwrap();
}

fn rest_of_output(process: &mut Process) -> String {
    let mut output = String::new();
    process.0.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    output
}

/// Returns once the command has printed its first line.
fn start_in_a_group(command: &mut std::process::Command) -> Process {
    let mut process =
        Process::spawn(command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::null()));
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
    assert_eq!(errors.lines().count(), 1, "an offline step is no reason for a warning");
    assert_contains!(
        run(lab.exec(None).args(["sh", "-c", "true || docker build ."])).2,
        "--whole-cgroup"
    );
    assert_eq!(run(lab.exec(None).arg("no-such-program")).0, 127);
}

#[test]
fn signals_are_passed_on() {
    let lab = lab_that_heeds_signals();
    for (signal, name) in [
        (Signal::SIGTERM, "TERM"),
        (Signal::SIGINT, "INT"),
        (Signal::SIGHUP, "HUP"),
        (Signal::SIGUSR1, "USR1"),
        (Signal::SIGALRM, "ALRM"),
        (Signal::SIGWINCH, "WINCH"),
    ] {
        let mut process =
            start(&lab, &format!("trap 'exit 7' {name}; echo ready; while :; do sleep 0.05; done"));
        process.signal(signal);
        assert_eq!(process.wait().code(), Some(7), "{name}");
    }
}

#[test]
fn it_dies_of_the_signal_that_killed_the_job_and_a_shell_sees_128_plus_that() {
    let lab = lab_that_heeds_signals();
    for signal in [2, 9, 11, 13, 15, 40] {
        let status = lab
            .exec(None)
            .args(["sh", "-c", &format!("kill -{signal} $$")])
            .output()
            .unwrap()
            .status;
        assert_eq!((status.signal(), cgroups_left(&lab)), (Some(signal), 0));
    }
    let script = "$0 exec -- sh -c 'kill $$'; echo $?";
    assert_eq!(run(lab.guarded("sh").args(["-c", script]).arg(&lab.binary)).1, "143\n");
}

#[test]
fn ctrl_c_ends_a_shells_loop() {
    let lab = lab_that_heeds_signals();
    let script =
        "for i in 1 2; do $0 exec -- sh -c 'echo ready; exec sleep 5'; done; echo deployed";
    let mut shell = start_in_a_group(lab.guarded("bash").args(["-c", script]).arg(&lab.binary));
    signal_the_group(&shell, Signal::SIGINT);
    assert_eq!((rest_of_output(&mut shell).as_str(), shell.wait().signal()), ("", Some(2)));
}

#[test]
fn a_signal_to_the_group_reaches_the_job_once_even_if_it_has_left_the_group() {
    let lab = Lab::new();
    // Real-time signals queue, so a second copy cannot merge with the first.
    let job = "alarm 20; my $n = 0; $SIG{RTMIN} = sub { $n++ }; $SIG{TERM} = sub { $n += 10 }; $| = 1; print qq(ready\\n);
               select(undef, undef, undef, 0.01) until $n > 10; select(undef, undef, undef, 0.5) for 1..2; print $n";
    for wrapper in ["env", "setsid"] {
        let mut process = start_in_a_group(lab.exec(None).args([wrapper, "perl", "-e", job]));
        sh(&format!("kill -s 34 -- -{}", process.id()));
        signal_the_group(&process, Signal::SIGTERM);
        assert_eq!(rest_of_output(&mut process), "11", "{wrapper}");
    }
}

#[test]
fn sigkill_takes_the_job_along() {
    let lab = Lab::new();
    let mut process = start(&lab, "echo ready; sleep 5 >&-; echo survived");
    process.signal(Signal::SIGKILL);
    assert_eq!(rest_of_output(&mut process), "");
}

#[test]
fn under_sudo_the_command_runs_as_the_invoking_user() {
    let lab = Lab::new();
    let unconfined = |command: &mut std::process::Command| {
        succeed(command.args(["grep", "-E", "NoNewPrivs|Seccomp|SigBlk", "/proc/self/status"]))
    };
    assert_eq!(unconfined(&mut lab.exec(None)), unconfined(&mut lab.guarded("env")));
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
    assert_contains!(errors, format!("breaker-agent: web (http://192.0.2.10, {A}) failed at "));
    assert_contains!(
        errors,
        ": 3 failures in a row, last: HTTP 500; refused 2 connections, rejected 1 request; called by curl\n"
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

#[test]
fn a_plain_users_job_is_guarded_and_keeps_all_that_sudo_would_take() {
    let lab = Lab::new();
    let _server = Server::start(A);
    lab.black_hole(A);
    let look = "id; umask; ulimit -a; env | sort; ls /proc/$$/fd; grep -E 'SigBlk|Cap|NoNew' /proc/self/status";
    let user = |words: &str| {
        let script =
            format!("umask 027; ulimit -Sn 200; exec 7</dev/null; exec {words} sh -c \"$1\"");
        let mut command = lab.as_plain_user(true);
        command.args([
            "PATH=/opt/tools:/usr/bin:/bin",
            "LD_LIBRARY_PATH=/opt/lib",
            "BREAKER_THRESHOLD=2",
        ]);
        command.args(["sh", "-c", &script]).arg(&lab.binary);
        command
    };
    assert_eq!(succeed(user("$0 exec --").arg(look)), succeed(user("").arg(look)));

    let job = format!("for i in 1 2 3; do curl -sm 0.7 {A}; echo $?; sleep 0.1; done; exit 9");
    let (code, output, errors) = run(user("$0 exec --report out.json --").arg(job));
    assert_eq!((code, output.as_str(), cgroups_left(&lab)), (9, "28\n28\n7\n", 0), "{errors}");
    assert_contains!(errors, "refused 1 connection; called by curl");
    assert_eq!(sh(&format!("stat -c %U {:?}", lab.path("out.json"))), "nobody\n");
}

#[test]
fn under_sudos_helper_a_signal_to_the_group_ends_the_job_and_the_report_is_still_written() {
    let lab = Lab::new();
    let mut command = lab.as_plain_user(true);
    command.arg(&lab.binary).args([
        "exec",
        "--report",
        "out.json",
        "sh",
        "-c",
        "echo ready; exec sleep 60",
    ]);
    let mut process = start_in_a_group(&mut command);
    signal_the_group(&process, Signal::SIGTERM);
    assert_eq!((process.wait().signal(), cgroups_left(&lab)), (Some(15), 0));
    let report = crate::reports::read(&lab, "out.json");
    assert_eq!((&report["guarded"], &report["exit_code"]), (&true.into(), &143.into()));
}

#[test]
fn with_best_effort_a_job_that_cannot_be_guarded_runs_after_one_warning() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let mirror = format!("go=http://{A}");
    let attempt = |flags: &[&str]| {
        let job =
            ["--mirror", &mirror, "--report", "out.json", "sh", "-c", "curl -s $GOPROXY; exit 5"];
        run(lab.as_plain_user(false).arg(&lab.binary).arg("exec").args(flags).args(job))
    };
    let (code, output, errors) = attempt(&["--best-effort"]);
    assert_eq!((code, output.as_str(), errors.lines().count()), (5, A, 1), "{errors}");
    assert_contains!(errors, "the job runs unguarded: missing privileges");
    assert_eq!(crate::reports::read(&lab, "out.json")["guarded"], false);

    let (code, output, errors) = attempt(&[]);
    assert_eq!((code, output.as_str()), (1, ""));
    assert_contains!(errors, "nor did sudo help");
}

#[test]
fn the_socket_and_the_admin_port_of_the_hosts_service_do_not_fail_a_job() {
    let lab = Lab::new();
    let agent = lab.agent("");
    let mut command = lab.exec(Some(&format!("[admin]\nlisten = '{}'", Agent::ADMIN)));
    let (code, _, errors) = run(command.arg("true").env("BREAKER_SOCKET", &agent.socket));
    assert_eq!(code, 0, "{errors}");
    assert_contains!(errors, "set admin.listen to another");
    assert_contains!(agent.cli(&["status", "--json"]), lab.guarded.display());
}

#[test]
fn a_token_in_an_endpoints_path_is_in_no_log_line_report_or_error() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let url = format!("http://{A}/tok_SECRET_1/simple");
    let job = |config: String, format: &str| {
        lab.write("exec.toml", config);
        let flags = ["exec", "-c", "exec.toml", "--report", "out.json", "--report", "out.md"];
        let script = format!("for i in 1 2 3 4; do curl -s {PROXY}/status/500; done");
        let mut command = lab.launch(Launch::Root);
        let errors = run(command.args(flags).args(["--log-format", format, "sh", "-c", &script])).2;
        let told = errors + &sh(&format!("cat {}.*", lab.path("out").display()));
        assert!(!told.contains("SECRET"), "{told}");
        told
    };
    for format in ["text", "json"] {
        let told = job(Lab::proxied(&[&url], "", "access_log = true"), format);
        assert_contains!(told, "\"web:http://192.0.2.10\"");
        assert_contains!(told, "| web | `http://192.0.2.10");
    }
    assert_contains!(job(Lab::proxied(&[&url, &url], "", ""), "text"), "http://192.0.2.10 is");
}

#[test]
fn with_observe_nothing_is_stopped_and_the_report_says_what_would_have_been() {
    let lab = Lab::new();
    let _server = Server::start(A);
    lab.black_hole(A);
    let job = format!("for i in 1 2 3 4 5; do curl -sm 0.7 {A}; echo $?; done; env | grep OBSERVE");
    let mut command = lab.as_plain_user(true);
    command.args(["BREAKER_THRESHOLD=2", "GITHUB_ACTIONS=true"]).arg(&lab.binary);
    let (_, output, errors) =
        run(command.args(["exec", "--observe", "--report", "out.json", "sh", "-c", &job]));
    assert_eq!(output, "28\n".repeat(5), "{errors}");
    assert_contains!(errors, format!("\n::warning title=breaker-agent::{A} failed at "));
    assert_contains!(errors, "; would have refused ");
    let report = crate::reports::read(&lab, "out.json");
    assert_eq!((&report["observe_only"], &report["outage"]), (&true.into(), &true.into()));
}
