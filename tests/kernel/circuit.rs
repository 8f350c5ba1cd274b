//! An endpoint's circuit, as the proxy's clients meet it.

use std::{
    net::TcpListener,
    time::{Duration, SystemTime},
};

use breaker_tests::*;
use nix::sys::signal::Signal;

use crate::{A, statuses};

const FAIL: &str = "/status/500";

fn rig(policy: &str) -> (Agent, Server, Lab) {
    let lab = Lab::new();
    let server = Server::start(A);
    (lab.agent(&Lab::proxied(&[&server.url], policy, "")), server, lab)
}

fn half_open(agent: &Agent) {
    assert_eq!(statuses(&[FAIL; 3]), [500; 3]);
    agent.await_state(0, "half_open");
}

/// Hangs up once the server has the request.
fn hang_up_on(server: &Server, path: &str) {
    let before = server.requests();
    let _client = Raw::send(&format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n"));
    until("the server has the request", || server.requests() > before);
}

#[test]
fn disabled_it_forwards_everything_and_counts_what_it_would_reject() {
    let (agent, server, _lab) = rig("enabled = false\nreset_timeout = 3600");
    assert_eq!(statuses(&[FAIL; 100]), [500; 100]);
    assert_eq!((proxy_get("/").status, server.requests()), (200, 101));
    assert_eq!(agent.metric("breaker_would_reject_total", &["layer=proxy"]), 98.0);
    assert_eq!(agent.metric("breaker_would_reject_wrongly_total", &["layer=proxy"]), 1.0);
    assert_eq!((agent.state(0).as_str(), &agent.status()["enforcing"]), ("open", &false.into()));
}

#[test]
fn a_success_resets_the_streak_and_a_404_does_not() {
    let (agent, _server, lab) = rig("failure_threshold = 5\nreset_timeout = 3600");
    statuses(&[&[FAIL; 4][..], &["/"], &[FAIL; 4]].concat());
    assert_eq!(agent.state(0), "closed");
    assert_eq!(statuses(&["/status/404", FAIL, "/"]), [404, 500, 503]);
    assert_eq!(agent.endpoint(0)["reason"], "5 failures in a row, last: HTTP 500");
    assert_eq!(lab.dial(A), Dial::Refused, "a private address is refused along with its endpoint");
}

#[test]
fn a_public_address_is_not_refused_for_one_names_bad_statuses() {
    let lab = Lab::new();
    let server = Server::start("192.88.99.1:80");
    let agent = lab.agent(&Lab::proxied(&[&server.url], "reset_timeout = 3600", ""));
    assert_eq!(statuses(&[FAIL; 4]), [500, 500, 500, 503]);
    assert_eq!(lab.dial("192.88.99.1:80"), Dial::Connected);
    agent.reload(&Lab::proxied(&[&server.url], "reset_timeout = 3600\nrefuse = 'open'", ""));
    assert_eq!(lab.dial("192.88.99.1:80"), Dial::Refused);
}

#[test]
fn of_twenty_requests_in_half_open_the_upstream_sees_one() {
    let (agent, server, _lab) = rig("");
    half_open(&agent);
    let answers = together(20, |_| proxy_get("/delay/1500").status);
    assert_eq!(answers.iter().filter(|&&status| status == 503).count(), 19);
    assert_eq!(server.requests(), 3 + 1);
    agent.await_state(0, "closed");
}

#[test]
fn a_trial_answered_with_404_closes_the_circuit() {
    let (agent, _server, _lab) = rig("");
    half_open(&agent);
    assert_eq!((proxy_get("/status/404").status, agent.state(0).as_str()), (404, "closed"));
}

#[test]
fn a_trial_whose_client_hangs_up_and_that_never_ends_does_not_block_recovery() {
    let (agent, server, _lab) = rig("timeout = 1\nreset_timeout = 1");
    half_open(&agent);
    hang_up_on(&server, "/delay/3600000");
    until("a request gets through", || proxy_get("/").status == 200);
    assert_contains!(agent.cli(&["events"]), "the trial failed: response timeout");
}

#[test]
fn a_trial_that_is_still_streaming_passes() {
    let (agent, _server, _lab) = rig("");
    half_open(&agent);
    let mut stream = Raw::send("GET /events/1000 HTTP/1.1\r\nHost: x\r\n\r\n");
    stream.read_head();
    agent.await_state(0, "closed");
}

#[test]
fn retry_after_counts_down_and_can_be_capped() {
    let (agent, server, _lab) = rig("reset_timeout = 3600");
    statuses(&[FAIL; 3]);
    let retry_after = || proxy_get("/").header("retry-after").parse::<u64>().unwrap();
    let first = retry_after();
    assert!((3590..=3600).contains(&first), "{first}");
    until("it counts down", || retry_after() < first);
    agent.reload(&Lab::proxied(&[&server.url], "reset_timeout = 3600\nmax_retry_after = 1", ""));
    assert_eq!(retry_after(), 1);
}

#[test]
fn failed_trials_double_the_wait() {
    let (agent, _server, _lab) = rig("reset_timeout = 1\nmax_reset_timeout = 3600");
    half_open(&agent);
    assert_eq!(statuses(&[FAIL]), [500]);
    agent.await_state(0, "half_open");
    assert_eq!(statuses(&[FAIL]), [500]);
    let wait = agent.endpoint(0)["retry_in_ms"].as_u64().unwrap();
    assert!((2001..=4000).contains(&wait), "{wait}");
}

#[test]
fn clients_that_hang_up_on_a_slow_upstream_count_nothing_against_it() {
    let (agent, server, _lab) = rig("");
    (0..10).for_each(|_| hang_up_on(&server, "/delay/500"));
    until("the real results are in", || {
        agent.metric("breaker_outcomes_total", &["class=success"]) == 10.0
    });
    assert_eq!(agent.state(0), "closed");
}

#[test]
fn an_upstream_that_never_answers_trips_though_its_clients_hang_up_first() {
    let (agent, server, _lab) = rig("timeout = 1\nreset_timeout = 3600");
    (0..3).for_each(|_| hang_up_on(&server, "/delay/3600000"));
    agent.await_state(0, "open");
    assert_eq!(agent.endpoint(0)["reason"], "3 failures in a row, last: response timeout");
}

#[test]
fn at_most_64_requests_are_awaited_for_clients_that_are_gone() {
    let (agent, server, _lab) = rig("timeout = 3600");
    (0..70).for_each(|_| hang_up_on(&server, "/delay/3600000"));
    until("the rest are void", || agent.metric("breaker_outcomes_total", &["class=void"]) == 6.0);
}

#[test]
fn a_connection_closed_just_as_it_is_reused_costs_a_get_nothing_and_repeats_no_post() {
    let lab = Lab::new();
    let listener = TcpListener::bind(A).unwrap();
    // Each connection answers one request, and closes on reading the next.
    let server = std::thread::spawn(move || {
        let serve = |mut client: Raw| {
            let first = client.read_head();
            client.write("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
            [first, client.read_head()].map(|head| head.split(' ').next().unwrap().to_owned())
        };
        listener
            .incoming()
            .take(2)
            .flat_map(|stream| serve(Raw::over(stream.unwrap())))
            .collect::<Vec<_>>()
    });
    let agent =
        lab.agent(&Lab::proxied(&["http://192.0.2.10"], "failure_threshold = 1", "retries = 0"));
    let mut client = Http::connect(PROXY);
    assert_eq!(
        ["GET", "GET", "POST"].map(|method| client.request(method, "/", &[], "").status),
        [200, 200, 502]
    );
    assert_eq!(server.join().unwrap(), ["GET", "GET", "GET", "POST"]);
    assert_eq!(agent.state(0), "closed");
}

#[test]
fn network_errors_get_502_and_timeouts_504() {
    let (_agent, server, lab) =
        rig("timeout = 0.3\nconnect_timeout = 0.3\nfailure_threshold = 100");
    let answer = |path| {
        let reply = proxy_get(path);
        format!("{} {}", reply.status, reply.header("proxy-status"))
    };
    assert_eq!(answer("/delay/60000"), "504 breaker-agent; error=http_response_timeout");
    drop(server);
    assert_eq!(answer("/"), "502 breaker-agent; error=connection_refused");
    lab.black_hole(A);
    assert_eq!(answer("/"), "504 breaker-agent; error=connection_timeout");
}

#[test]
fn a_body_that_breaks_off_is_a_network_error() {
    let (agent, _server, _lab) = rig("failure_threshold = 1");
    assert!(Http::connect(PROXY).try_request("GET", "/broken/0", &[], "").is_err());
    assert_contains!(agent.endpoint(0)["reason"].as_str().unwrap(), "connection broke");
}

#[test]
fn a_429_opens_the_circuit_for_as_long_as_it_asks() {
    let (agent, _server, _lab) = rig("break_on = ['http_429']");
    let wait_after = |value: &str| {
        agent.cli(&["reset", "web"]);
        assert_eq!(
            Http::connect(PROXY)
                .request("GET", "/status/429", &[("x-reply-retry-after", value)], "")
                .status,
            429
        );
        agent.endpoint(0)["retry_in_ms"].as_u64().map(|millis| millis.div_ceil(5000) * 5)
    };
    assert_eq!(wait_after("5"), Some(5));
    assert_eq!(
        wait_after(&httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(60))),
        Some(60)
    );
    assert_eq!(wait_after("86400"), Some(300));
    assert_eq!(wait_after("soon"), None);
    assert_eq!(
        statuses(&["/status/429"; 3]),
        [429, 429, 503],
        "without a usable value it is an ordinary failure"
    );
}

#[test]
fn the_leaky_and_rate_rules_see_the_proxys_successes_as_they_should() {
    let (agent, server, _lab) =
        rig("liveness = 'leaky'\nleaky = { rate = 0.001, capacity = 4, threshold = 1.9 }");
    assert_eq!(statuses(&[FAIL, "/", "/", FAIL, "/"]), [500, 200, 200, 500, 503]);
    agent.reload(&Lab::proxied(
        &[&server.url],
        "liveness = 'rate'\nrate = { failure_percent = 50, window = 600, min_calls = 4 }",
        "",
    ));
    agent.cli(&["reset", "web"]);
    assert_eq!(
        statuses(&["/", "/", "/", FAIL, FAIL, FAIL, "/"]),
        [200, 200, 200, 500, 500, 500, 503]
    );
}

#[test]
fn on_sigterm_a_running_request_finishes_and_nothing_is_refused() {
    let (mut agent, server, lab) = rig("");
    let mut running = Raw::send("GET /delay/2000 HTTP/1.1\r\nHost: x\r\n\r\n");
    let mut idle = Http::connect(PROXY);
    assert_eq!(idle.request("GET", "/", &[], "").status, 200);
    until("the server has both", || server.requests() == 2);
    agent.cli(&["force", "open", A]);

    agent.process.signal(Signal::SIGTERM);
    until("the hooks are gone", || lab.dial(A) == Dial::Connected);
    assert_contains!(running.read_to_end(), "200 OK");
    assert!(agent.process.wait().success());
    assert!(!agent.socket.exists());
}

#[test]
fn a_nora_section_alone_guards_the_hosts_that_it_names() {
    let lab = Lab::new();
    lab.write("hosts", "192.0.2.10 npm.example.com\n");
    let config = "[server]\nport = 4000\n[admin]\nnora_metrics = true\n[circuit_breaker]\nfailure_threshold = 50\n\
                  [circuit_breaker.overrides.\"npm:http://npm.example.com/\"]\nreset_timeout = 1\n";
    let variables = [("NORA_CB_ENABLED", "true"), ("NORA_CB_THRESHOLD", "2")];
    let agent = lab.agent_with(config, Launch::Usual, |command| _ = command.envs(variables));
    let label = ["registry=npm:http://npm.example.com"];
    assert_eq!(agent.metric("nora_circuit_breaker_state", &label), 0.0);
    lab.fail(A, 2);
    agent.await_state(0, "half_open");
    assert_eq!(
        agent.metric("nora_circuit_breaker_state", &label),
        1.0,
        "NORA's alert needs an unbroken 1"
    );
    let dials = together(2, |_| lab.dial(A));
    assert!(dials.contains(&Dial::Refused));
    assert_eq!(agent.metric("nora_circuit_breaker_rejections_total", &label), 1.0);
}
