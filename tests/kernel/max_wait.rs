//! `max_wait`, the user's limit on a wait that no default can tell from a long poll.

use std::{process::Command, time::Instant};

use breaker_tests::*;

use crate::{A, B, C, discovering};

const CURL_RECEIVE_ERROR: i32 = 56;

/// Has `env`, however it is wrapped, run curl. Returns its exit code, and checks that it was given 3 s.
fn download(mut env: Command, url: &str) -> i32 {
    let start = Instant::now();
    let (code, _, errors) = run(env.args(["curl", "-sSk", "-m", "60", "-o", "/dev/null", url]));
    assert!(start.elapsed() >= ms(3_000), "{url} ended early with {code}: {errors}");
    code
}

fn exec(lab: &Lab, limits: &[&str]) -> Command {
    let mut command = lab.launch(Launch::Root);
    command.arg("exec").args(limits.iter().flat_map(|limit| ["--max-wait", limit])).arg("--");
    command
}

/// Downloads from a hung server, from one that stops in its body, from a trickle, from one that hangs
/// inside TLS, and from a slow but healthy one. Only the last may pass.
fn only_the_healthy_download_lives(env: impl Fn() -> Command + Sync) {
    let (tls, slow) = ("192.0.2.13:443", "192.0.2.14:80");
    Answering::Never.serve(A);
    Answering::Partly.serve(B);
    Answering::InATrickle.serve(C);
    Answering::Slowly.serve(slow);
    let server = Server::start_with(tls, Some(Authority::new().acceptor("example.com", &[])));
    server.hang();
    let urls = [A, B, C, &server.url, slow];
    let codes = together(urls.len(), |index| download(env(), urls[index]));
    assert_eq!(codes[..4], [CURL_RECEIVE_ERROR; 4]);
    assert_eq!(codes[4], 0);
}

#[test]
fn the_key_ends_hangs_and_a_trickle_but_no_slow_download() {
    let lab = Lab::new();
    let _agent = lab.agent_with(&discovering("max_wait = '3s'", ""), Launch::Root, |_| {});
    only_the_healthy_download_lives(|| lab.guarded("env"));
}

#[test]
fn the_flag_ends_hangs_and_a_trickle_but_no_slow_download() {
    let lab = Lab::new();
    only_the_healthy_download_lives(|| exec(&lab, &["3s"]));
}

#[test]
fn a_limit_for_one_host_holds_for_that_host_alone_and_beats_the_general_one() {
    let (lab, dns) = (Lab::new(), Dns::start());
    let _servers = [A, B].map(Server::start);
    dns.set("a.example.com", &["192.0.2.10"]);
    dns.set("b.example.com", &["192.0.2.11"]);
    let limits: [&[&str]; 2] = [&["a.example.com=3s"], &["3s", "b.example.com=1m"]];
    let urls = ["a.example.com/delay/10000", "b.example.com/delay/10000"];
    let codes = together(4, |index| download(exec(&lab, limits[index / 2]), urls[index % 2]));
    assert_eq!(codes, [CURL_RECEIVE_ERROR, 0, CURL_RECEIVE_ERROR, 0]);
}

#[test]
fn an_idle_connection_that_nobody_waits_on_has_no_limit() {
    let lab = Lab::new();
    let _server = Echo::start(A);
    let script = "exec 3<>/dev/tcp/192.0.2.10/80
        for word in one two; do echo $word >&3; head -n1 <&3; [ $word = two ] || sleep 7; done";
    assert_eq!(succeed(exec(&lab, &["2s"]).args(["bash", "-c", script])), "one\ntwo\n");
}

#[test]
fn a_limit_that_is_no_duration_is_named_and_the_job_does_not_run() {
    let lab = Lab::new();
    for limit in ["soon", "a.example.com=soon"] {
        let (code, output, errors) = run(exec(&lab, &[limit]).args(["echo", "ran"]));
        assert_eq!((code, output.as_str()), (2, ""));
        assert_contains!(errors, "soon");
    }
}
