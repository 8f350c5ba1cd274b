//! Who may read the agent, and who may control it.

use std::os::unix::fs::PermissionsExt;

use breaker_tests::*;

use crate::A;

fn admin(method: &str, path: &str, headers: &[(&str, &str)]) -> u16 {
    Http::connect(Agent::ADMIN).request(method, path, headers, "").status
}

#[test]
fn the_port_is_read_only_until_there_is_a_token_and_then_needs_it() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    let right = [("authorization", "Bearer sesame")];
    assert_eq!(admin("POST", "/api/pause", &right), 403);

    lab.write("token", "sesame\r\n");
    agent.reload(&Lab::direct(&[A], "", "[admin]\ntoken_file = 'token'"));
    let wrong = [
        &[][..],
        &[("authorization", "Bearer sesam")],
        &[("authorization", "Bearer ")],
        &[("cookie", "token=sesame")],
    ];
    assert_eq!(wrong.map(|headers| admin("POST", "/api/pause", headers)), [401; 4]);
    assert_eq!(
        (admin("GET", "/api/pause", &right), agent.status()["paused"].as_bool()),
        (405, Some(false))
    );
    assert_eq!(
        (admin("POST", "/api/pause", &right), agent.status()["paused"].as_bool()),
        (200, Some(true))
    );
}

#[test]
fn a_rebound_name_can_read_nothing() {
    let lab = Lab::new();
    let _agent =
        lab.agent(&Lab::direct(&[A], "", "[admin]\nallowed_hosts = ['agent.example.com']"));
    for path in ["/", "/metrics", "/api/status", "/api/events"] {
        let hosts = [
            "evil.example.com:9464",
            "127.0.0.1.example.com",
            "localhost:9464",
            "[::1]:9464",
            "Agent.example.com",
        ];
        assert_eq!(
            hosts.map(|host| admin("GET", path, &[("host", host)])),
            [403, 403, 200, 200, 200]
        );
    }
}

#[test]
fn only_its_owner_may_use_the_socket() {
    let lab = Lab::new();
    let agent = lab.agent_with(&Lab::direct(&[A], "", ""), Launch::Root, |_| {});
    assert_eq!(agent.socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (code, _, errors) =
        run(lab.launch(Launch::Unprivileged).args(["pause", "--socket"]).arg(&agent.socket));
    assert_eq!(code, 1);
    assert_contains!(errors, "try again with sudo");
}

#[test]
fn a_second_agent_takes_over_a_dead_agents_socket_and_never_a_live_ones() {
    let lab = Lab::new();
    let config = Lab::direct(&[A], "", "");
    let first = lab.agent(&config);
    let (code, _, errors) = run(lab
        .launch(Launch::Usual)
        .args(["run", "--cgroup", "off", "--socket"])
        .arg(&first.socket));
    assert_eq!(code, 1);
    assert_contains!(errors, "another agent is using it");
    assert_contains!(first.cli(&["status"]), A);

    drop(first);
    assert!(lab.path("admin.sock").exists());
    assert_contains!(lab.agent(&config).cli(&["status"]), A);
}
