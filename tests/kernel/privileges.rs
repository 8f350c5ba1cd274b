//! What each command needs, and what it says when that is missing.

use breaker_tests::*;

use crate::A;

fn fails_with(lab: &Lab, how: Launch, arguments: &[&str], complaint: &str) {
    let (code, output, errors) =
        run(lab.launch(how).args(arguments).env("BREAKER_SOCKET", lab.path("admin.sock")));
    assert_eq!(code, 1, "{output}{errors}");
    assert_contains!(output + &errors, complaint);
}

#[test]
fn run_needs_only_two_capabilities() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent_with(
        &Lab::direct(&[A], "reset_timeout = 3600", ""),
        Launch::TwoCapabilities,
        |_| {},
    );
    assert_eq!(
        (agent.process.status_field("Uid"), agent.process.status_field("CapEff")),
        (65534, 8_000_001_000)
    );
    lab.fail(A, 3);
    agent.await_state(0, "open");
    assert_eq!(lab.dial(A), Dial::Refused);
}

#[test]
fn the_proxy_alone_needs_no_privileges() {
    let lab = Lab::new();
    let server = Server::start(A);
    let _agent = lab.agent_with(
        &Lab::proxied(&[&server.url], "", "[kernel]\ncgroup = 'off'"),
        Launch::Unprivileged,
        |_| {},
    );
    assert_eq!(crate::statuses(&["/status/500"; 4]), [500, 500, 500, 503]);
    assert_eq!(lab.dial(A), Dial::Connected);
}

#[test]
fn each_missing_thing_gets_its_own_message() {
    let lab = Lab::new();
    let run_guarded = ["run", "--cgroup", lab.guarded.to_str().unwrap()];
    fails_with(&lab, Launch::Unprivileged, &run_guarded, "needs CAP_BPF and CAP_NET_ADMIN");
    fails_with(
        &lab,
        Launch::Unprivileged,
        &["exec", "--", "true"],
        "needs CAP_BPF and CAP_NET_ADMIN",
    );
    fails_with(&lab, Launch::TwoCapabilities, &["exec", "--", "true"], "takes write access to");
    fails_with(&lab, Launch::Root, &["run", "--cgroup", "/tmp"], "is not a cgroup v2 directory");
    fails_with(&lab, Launch::Root, &["run", "--cgroup", "pod"], "cannot find this pod's cgroup");

    let hidden = r#"mount -t tmpfs none /sys/fs/cgroup && exec "$0" run --cgroup pod"#;
    let (code, _, errors) =
        run(lab.guarded("unshare").args(["--mount", "sh", "-c", hidden]).arg(&lab.binary));
    assert_eq!(code, 1);
    assert_contains!(errors, "no cgroup v2 is mounted");
}

#[test]
fn doctor_sees_a_real_refusal_and_says_how_to_mend_what_fails() {
    let lab = Lab::new();
    let _client = Host::behind_gateway("inside", 1);
    lab.write("doctor.toml", format!("[kernel]\ncgroup = {:?}\nxdp = ['inside']", lab.guarded));
    let doctor = ["doctor", "--config", "doctor.toml"];
    for (how, place, exec) in [
        (Launch::Root, "a temporary cgroup", "ok    exec"),
        (Launch::TwoCapabilities, "own cgroup", "note  exec"),
    ] {
        let (code, report, _) = run(lab.launch(how).args(doctor));
        assert_eq!(code, 0, "{report}");
        for line in [
            "refused a real connect",
            place,
            exec,
            "guarded takes the hooks",
            "inside (generic) takes the program",
        ] {
            assert_contains!(report, line);
        }
    }
    assert_eq!(
        std::fs::read_dir(lab.cgroup.join("agent"))
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().is_dir())
            .count(),
        0
    );
    fails_with(&lab, Launch::Unprivileged, &doctor, "run with sudo");
    sh("ip link delete inside");
    fails_with(&lab, Launch::Root, &doctor, "FAIL  xdp inside");
}
