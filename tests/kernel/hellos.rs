//! TLS servers that leave a ClientHello unanswered for a while, or for good. Only real clients'
//! hellos can tell a frozen server from a filter, a queue or a test's mock.

use std::{
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    thread::{sleep, spawn},
    time::Duration,
};

use breaker_tests::*;

use crate::{A, alone_and_guarded, discovering};

const TLS: &str = "192.0.2.10:443";
const NAME: &str = "allowed.example.com";
const DEFAULTS: &str = "failure_threshold = 5\nstall_timeout = 20";
const QUICK: &str = "connect_timeout = 1\nstall_timeout = 4";

/// Sends a ClientHello for `name`, and waits for the first byte of an answer.
fn greet(lab: &Lab, target: &str, name: &str, patience: Duration) -> Result<(), ErrorKind> {
    let exchange = || {
        let mut stream = lab.connect(target, patience)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(&client_hello(name))?;
        stream.read_exact(&mut [0])
    };
    exchange().map_err(|error| error.kind())
}

fn read_hello(mut stream: &TcpStream) -> String {
    let mut hello = [0; 4096];
    let length = stream.read(&mut hello).unwrap_or(0);
    String::from_utf8_lossy(&hello[..length]).into()
}

/// A server that answers the hellos that it likes, and leaves the others waiting.
fn answer_only(likes: fn(&str) -> bool) {
    let listener = TcpListener::bind(TLS).unwrap();
    spawn(move || {
        let mut blocked = Vec::new();
        for mut stream in listener.incoming().flatten() {
            if likes(&read_hello(&stream)) {
                _ = stream.write_all(b"\x16");
            } else {
                blocked.push(stream);
            }
        }
    });
}

#[test]
fn one_try_at_a_name_that_a_filter_blocks_does_not_cost_the_allowed_name() {
    let tries = alone_and_guarded(&discovering(DEFAULTS, ""), |lab| {
        answer_only(|hello| hello.contains(NAME));
        let blocked = greet(lab, TLS, "blocked.example.com", ms(2_800));
        sleep(ms(13_000));
        (blocked, greet(lab, TLS, NAME, PATIENCE))
    });
    assert_eq!(tries, [(Err(ErrorKind::WouldBlock), Ok(())); 2]);
}

#[test]
fn nobody_is_aborted_in_a_queue_that_moves() {
    let failures = alone_and_guarded(&discovering(QUICK, ""), |lab| {
        answer_hellos_after(TLS, vec![ms(400); 30]);
        let clients = together(30, |_| greet(lab, TLS, NAME, PATIENCE * 2));
        clients.into_iter().filter_map(Result::err).collect::<Vec<_>>()
    });
    assert_eq!(failures, [[]; 2]);
}

#[test]
fn a_slow_mock_that_accepts_twice_has_both_accepts_for_its_test() {
    let tries = alone_and_guarded(&discovering(DEFAULTS, ""), |lab| {
        answer_hellos_after(TLS, vec![ms(4_000), ms(0)]);
        [(); 2].map(|()| greet(lab, TLS, NAME, PATIENCE))
    });
    assert_eq!(tries, [[Ok(()); 2]; 2]);
}

#[test]
fn a_mock_on_loopback_may_take_as_long_as_it_likes() {
    let targets = ["127.0.0.1:8443", "[::1]:8443"];
    let tries = alone_and_guarded(&discovering(QUICK, ""), |lab| {
        together(2, |index| {
            answer_hellos_after(targets[index], vec![ms(9_000)]);
            greet(lab, targets[index], NAME, PATIENCE)
        })
    });
    assert_eq!(tries, [[Ok(()); 2]; 2]);
}

#[test]
fn a_long_poll_outlasts_a_circuit_that_statuses_or_an_operator_opened() {
    let policy = "connect_timeout = 1\nreset_timeout = 3600\nbreak_on = ['http_5xx', 'silence']";
    let polls = together(2, |index| {
        let lab = Lab::new();
        let server = Server::start(A);
        let config = Lab::proxied(&[&server.url], policy, "");
        let agent = lab.agent_with(&config, Launch::Root, |_| {});
        let mut poll =
            Process::captured(lab.guarded("curl").args(["-sS", &format!("{A}/delay/8000")]));
        until("it polls", || server.running() == 1);
        if index == 0 {
            crate::statuses(&["/status/500"; 5]);
        } else {
            agent.cli(&["force", "open", "web"]);
        }
        agent.await_state(0, "open");
        poll.finish()
    });
    assert_eq!(polls, [A; 2]);
}

#[test]
fn one_hello_that_is_never_answered_ends_while_the_server_answers_others() {
    let lab = Lab::new();
    let agent = lab.agent_with(&discovering(QUICK, ""), Launch::Root, |_| {});
    answer_only(|hello| !hello.contains("unlucky"));
    lab.write("hosts", "192.0.2.10 unlucky.example.com\n");
    let mut curl =
        Process::captured(lab.guarded("curl").args(["-sS", "https://unlucky.example.com"]));
    until("it ends", || {
        assert_eq!(greet(&lab, TLS, NAME, PATIENCE), Ok(()));
        sleep(ms(300));
        curl.has_ended()
    });
    let errors = curl.finish();
    assert!(errors.contains("timed out") || errors.contains("connection abort"), "{errors}");
    assert_eq!(greet(&lab, TLS, NAME, PATIENCE), Ok(()));
    assert_ne!(agent.address(TLS)["state"], "open");
}
