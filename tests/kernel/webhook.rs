//! The webhook for transitions.

use std::net::TcpListener;

use breaker_tests::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{A, B, C};

const RECEIVER: &str = "192.0.2.20:8080";
const SECRET: &str = "s3cr3t";

fn agent(lab: &Lab) -> Agent {
    lab.write("hosts", format!("192.0.2.20 {SECRET}.example.com\n"));
    let url = format!("http://user:{SECRET}@{SECRET}.example.com:8080/hooks/{SECRET}?key={SECRET}");
    let config = Lab::direct(&[A, B, C], "reset_timeout = 3600", "")
        + &format!("[admin]\nwebhook = '{url}'");
    lab.agent_with(&config, Launch::Usual, |it| _ = it.args(["--log-level", "debug"]))
}

/// Takes one request, and answers it with `status`. Returns its head and its body.
fn receive(listener: &TcpListener, status: u16) -> (String, Value) {
    listener.set_nonblocking(true).unwrap();
    let mut stream = None;
    until("a batch arrives", || {
        stream = listener.accept().ok();
        stream.is_some()
    });
    let mut client = Raw::over(stream.unwrap().0);
    let (head, body) = (client.read_head(), client.read_until("}]}"));
    client.write(&format!("HTTP/1.1 {status} \r\ncontent-length: 0\r\n\r\n"));
    (head, serde_json::from_str(&body).unwrap())
}

#[track_caller]
fn assert_keeps_the_secret(agent: &Agent) {
    let config = agent.config.display().to_string();
    let shown = [&["status", "--json"][..], &["events"], &["check", "--json", "--config", &config]]
        .map(|it| agent.cli(it));
    let all = agent.log() + &shown.concat() + &get(Agent::ADMIN, "/metrics").text();
    assert!(!all.contains(SECRET), "{all}");
}

#[test]
fn transitions_arrive_in_one_batch_which_is_sent_again_after_a_503() {
    let (lab, listener) = (Lab::new(), TcpListener::bind(RECEIVER).unwrap());
    let agent = agent(&lab);
    agent.cli(&["force", "open", "web"]);
    let (head, batch) = receive(&listener, 503);
    assert_contains!(head, format!("POST /hooks/{SECRET}?key={SECRET} "));
    assert_contains!(head, "authorization: Basic ");
    let changes: Value = batch["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["target"], it["to"]]))
        .collect();
    assert_eq!(changes, json!([A, B, C].map(|it| json!([format!("web:{it}"), "open"]))));
    assert_eq!(receive(&listener, 204).1, batch);
    until("the trouble is over", || agent.cli(&["events"]).contains("this is over: the webhook"));
    assert_eq!(agent.metric("breaker_dropped_total", &["queue=webhook"]), 0.0);
    assert_keeps_the_secret(&agent);
}

#[test]
fn a_batch_is_given_up_after_five_tries_and_the_next_one_goes_out() {
    let (lab, listener) = (Lab::new(), TcpListener::bind(RECEIVER).unwrap());
    let agent = agent(&lab);
    agent.cli(&["force", "open", &format!("web:{A}")]);
    (0..5).for_each(|_| assert_eq!(receive(&listener, 500).1["events"][0]["to"], "open"));
    agent.cli(&["reset", "web"]);
    assert_eq!(receive(&listener, 200).1["events"][0]["to"], "closed");
    assert_eq!(agent.metric("breaker_dropped_total", &["queue=webhook"]), 1.0);
}

#[test]
fn a_receiver_that_is_down_holds_up_nothing() {
    let (lab, _server) = (Lab::new(), Server::start(A));
    let agent = agent(&lab);
    lab.black_hole(RECEIVER);
    agent.cli(&["force", "open", "web"]);
    lab.await_waiting_handshake();
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.cli(&["reset", "web"]);
    assert_eq!(lab.dial(A), Dial::Connected);
    agent.await_log("the webhook takes no transitions: connect timeout");
    assert_keeps_the_secret(&agent);
}

#[test]
fn a_job_that_ends_at_its_first_refusal_still_posts_it() {
    let (lab, listener) = (Lab::new(), TcpListener::bind(RECEIVER).unwrap());
    let config = Lab::direct(&[A], "", "") + &format!("[admin]\nwebhook = 'http://{RECEIVER}/'");
    let script = format!("for try in 1 2 3 4; do curl -s {A}; done");
    let mut job = Process::quiet(lab.exec(Some(&config)).args(["sh", "-c", &script]));
    assert_eq!(receive(&listener, 200).1["events"][0]["to"], "open");
    assert_eq!(job.wait().code(), Some(7));
}

#[test]
fn a_receiver_that_never_answers_does_not_keep_the_agent_from_ending() {
    let (lab, _deaf) = (Lab::new(), TcpListener::bind(RECEIVER).unwrap());
    let mut agent = agent(&lab);
    agent.cli(&["force", "open", "web"]);
    agent.process.signal(Signal::SIGTERM);
    assert!(agent.process.wait().success());
    assert_contains!(agent.log(), "the last transitions may be lost");
}

#[test]
fn the_body_has_a_text_for_slack_in_which_no_name_is_markup() {
    const NAME: &str = "<!channel>@here";
    let (lab, listener) = (Lab::new(), TcpListener::bind(RECEIVER).unwrap());
    let tables = format!(
        "[upstreams.'{NAME}']\nendpoints = ['{A}']\n[admin]\nwebhook = 'http://{RECEIVER}/'"
    );
    let agent = lab.agent(&(Lab::policy("") + &tables));
    agent.cli(&["force", "open", A]);
    let batch = receive(&listener, 200).1;
    let text = batch["text"].as_str().unwrap();
    assert_contains!(text, format!("here:{A} is open: address {A}: forced open by an operator"));
    assert!(!text.contains(['<', '>']) && !text.contains("@here"), "{text}");
    assert_eq!(batch["mrkdwn"], false);
    assert_eq!(batch["events"][1]["target"], format!("{NAME}:{A}"));
}
