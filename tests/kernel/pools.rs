//! Round robin, fallback, and requests that move.

use breaker_tests::*;

use crate::{A, B, C, statuses};

fn served_by(count: usize) -> Vec<String> {
    (0..count).map(|_| proxy_get("/").text()).collect()
}

fn two_mirrors(upstream: &str) -> (Agent, Server, Server, Lab) {
    let lab = Lab::new();
    let (a, b) = (Server::start(A), Server::start(B));
    let policy = "failure_threshold = 100\ntimeout = 0.5\nconnect_timeout = 0.3";
    (lab.agent(&Lab::proxied(&[&a.url, &b.url], policy, upstream)), a, b, lab)
}

#[test]
fn the_fallback_joins_while_the_pool_is_too_small_and_stays_for_the_trial() {
    let lab = Lab::new();
    let [a, b, c] = [A, B, C].map(Server::start);
    let pool = format!("fallback = [{:?}]\nmin_pool_size = 2\nretries = 0", c.url);
    let agent = lab.agent(&Lab::proxied(&[&a.url, &b.url], "reset_timeout = 3", &pool));
    assert_eq!(served_by(4), [A, B, A, B]);

    b.answer(500);
    assert_eq!(statuses(&["/"; 6]), [200, 500, 200, 500, 200, 500]);
    assert_eq!(served_by(4), [A, C, A, C]);

    b.answer_after(200, ms(1500));
    agent.await_state(1, "half_open");
    together(2, |index| match index {
        0 => _ = until("B gets its trial", || proxy_get("/").text() == B),
        _ => {
            until("the trial runs", || b.requests() == 6);
            assert_eq!(
                [0, 1, 2].map(|index| agent.endpoint(index)["active"] == true),
                [true, false, true]
            );
        }
    });
    b.answer(200);
    agent.await_state(1, "closed");
    let order = served_by(4);
    assert!(order == [A, B, A, B] || order == [B, A, B, A], "{order:?}");

    [a, b, c].iter().for_each(|server| server.answer_as(Some("/status/500")));
    until("all are open", || proxy_get("/").status == 503);
    assert_eq!(agent.metric("breaker_pool_size", &[]), 0.0);
}

#[test]
fn a_client_does_not_notice_one_bad_mirror() {
    let (agent, a, _b, lab) = two_mirrors("");
    a.answer(502);
    assert_eq!(served_by(2), [B, B]);
    a.hang();
    assert_eq!(served_by(2), [B, B]);
    drop(a);
    assert_eq!(served_by(2), [B, B]);
    lab.black_hole(A);
    assert_eq!(served_by(2), [B, B]);
    assert_eq!(agent.metric("breaker_retries_total", &[]), 4.0);
}

#[test]
fn a_first_request_moves_to_the_fallback() {
    let lab = Lab::new();
    let c = Server::start(C);
    let _agent = lab.agent(&Lab::proxied(
        &["http://192.0.2.10"],
        "",
        &format!("fallback = [\"{}/base/\"]", c.url),
    ));
    assert_eq!((proxy_get("/x?y").text().as_str(), c.last().target.as_str()), (C, "/base/x?y"));
}

#[test]
fn what_was_sent_moves_only_if_it_is_idempotent_and_has_no_body() {
    let (_agent, a, b, _lab) = two_mirrors("");
    a.answer(500);
    b.answer(500);
    for (method, body, sends) in [
        ("POST", "", 1),
        ("POST", "x", 1),
        ("PUT", "x", 1),
        ("PATCH", "", 1),
        ("DELETE", "", 2),
        ("HEAD", "", 2),
    ] {
        assert_eq!(Http::connect(PROXY).request(method, "/", &[], body).status, 500);
        assert_eq!(a.take_seen().len() + b.take_seen().len(), sends, "{method} {body:?}");
    }
}

#[test]
fn a_post_moves_with_its_body_if_nothing_was_sent() {
    let (_agent, a, b, _lab) = two_mirrors("");
    drop(a);
    let digest = Http::connect(PROXY).request("POST", "/digest", &[], "abc").text();
    assert_eq!((&digest[..8], b.requests()), ("ba7816bf", 1));
}

#[test]
fn with_no_endpoint_left_the_last_answer_passes_as_it_is() {
    let (_agent, a, b, _lab) = two_mirrors("retries = 5");
    a.answer(500);
    b.answer(503);
    let reply = proxy_get("/");
    assert_eq!((reply.status, reply.text().as_str(), reply.header("proxy-status")), (503, B, ""));
    assert_eq!((a.requests(), b.requests()), (1, 1));
    drop(a);
    assert_eq!(served_by(2), [B, B], "an endpoint's own page outranks our 502");
}

#[test]
fn max_in_flight_sheds_and_counts_nothing() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent =
        lab.agent(&Lab::proxied(&[&server.url], "failure_threshold = 1", "max_in_flight = 1"));
    let mut streaming = Raw::send("GET /events/1000 HTTP/1.1\r\nHost: x\r\n\r\n");
    streaming.read_head();
    let shed = proxy_get("/");
    assert_eq!((shed.status, shed.header("retry-after")), (503, "1"));
    assert_eq!((agent.state(0).as_str(), agent.metric("breaker_shed_total", &[])), ("closed", 1.0));
    drop(streaming);
    until("the slot is free", || proxy_get("/").status == 200);
}

#[test]
fn with_slow_start_an_endpoint_that_has_recovered_gets_few_of_its_turns_at_first() {
    let (agent, _a, _b, _lab) = two_mirrors("slow_start = 3600");
    let share = || served_by(200).iter().filter(|it| *it == A).count();
    assert_eq!(share(), 100);
    agent.cli(&["force", "open", "web:http://192.0.2.10"]);
    agent.cli(&["reset", "web:http://192.0.2.10"]);
    assert!(share() < 50);
    agent.cli(&["force", "open", "web:http://192.0.2.11"]);
    assert_eq!(share(), 200, "with no other endpoint it takes them all");
}

#[test]
fn max_open_percent_keeps_part_of_a_failing_pool_in_use() {
    let lab = Lab::new();
    let [a, b] = [A, B].map(Server::start);
    let agent = lab.agent(&Lab::proxied(
        &[&a.url, &b.url],
        "reset_timeout = 3600",
        "max_open_percent = 50",
    ));
    assert_eq!(statuses(&["/status/500"; 20]), [500; 20]);
    assert_eq!([agent.state(0), agent.state(1)], ["open", "closed"]);
}

#[test]
fn a_retry_budget_bounds_the_retries_when_everything_fails() {
    let (agent, _a, _b, _lab) = two_mirrors("retry_budget_percent = 20");
    statuses(&["/status/500"; 100]);
    // The reserve of ten, and a fifth of the requests after the first.
    assert_eq!(agent.metric("breaker_retries_total", &[]), 29.0);
}

#[test]
fn slow_calls_are_delivered_and_count() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent =
        lab.agent(&Lab::proxied(&[&server.url], "slow_call = 0.2\nreset_timeout = 3600", ""));
    assert_eq!(statuses(&["/delay/300"; 4]), [200, 200, 200, 503]);
    assert_contains!(agent.endpoint(0)["reason"], "slower than slow_call");
}

#[test]
fn the_access_log_gives_the_reason_for_our_own_answers_and_no_query() {
    let (agent, a, b, _lab) = two_mirrors("access_log = true");
    proxy_get("/a\"b?token=s3cret");
    agent.await_log(r#"method="GET" path="/a\"b" status=200"#);
    agent.await_log(r#"endpoint="http://192.0.2.10""#);
    let gone = Raw::send("GET /delay/400 HTTP/1.1\r\nHost: x\r\n\r\n");
    until("a server has it", || a.requests() + b.requests() == 2);
    drop(gone);
    agent.await_log("the client hung up");
    agent.cli(&["force", "open", "web"]);
    proxy_get("/");
    agent.await_log(
        r#"reason="circuit open for web:http://192.0.2.10: forced open by an operator""#,
    );
    assert!(!agent.log().contains("s3cret"));
}

fn with_fallback(policy: &str) -> (Agent, Server, Server, Lab) {
    let lab = Lab::new();
    let [a, c] = [A, C].map(Server::start);
    let config = Lab::proxied(
        &[&a.url],
        &format!("failure_threshold = 100\n{policy}"),
        &format!("fallback = [{:?}]", c.url),
    );
    (lab.agent(&config), a, c, lab)
}

#[test]
fn a_max_open_percent_that_rounds_to_nothing_still_lets_one_endpoint_open() {
    let lab = Lab::new();
    let [a, b, c] = [A, B, C].map(Server::start);
    let agent = lab.agent(&Lab::proxied(
        &[&a.url, &b.url, &c.url],
        "reset_timeout = 3600",
        "max_open_percent = 33",
    ));
    assert_eq!(statuses(&["/status/500"; 20]), [500; 20]);
    assert_eq!((0..3).filter(|&index| agent.state(index) == "open").count(), 1);
}

#[test]
fn the_retry_of_a_client_that_gave_up_goes_elsewhere_and_no_other_request_does() {
    let (agent, a, c, _lab) = with_fallback("timeout = 600\nconnect_timeout = 1");
    agent.reload(&(std::fs::read_to_string(&agent.config).unwrap() + "access_log = true"));
    a.hang();
    for (method, path) in [("GET", "/read"), ("POST", "/write")] {
        assert!(
            Http::connect(PROXY).patient_for(ms(2000)).try_request(method, path, &[], "").is_err()
        );
        agent.await_log(path);
    }
    a.answer(200);
    assert_eq!(Http::connect(PROXY).request("POST", "/write", &[], "").text(), A);
    assert_eq!(["/other", "/read", "/read"].map(|path| proxy_get(path).text()), [A, C, A]);
    assert_eq!(c.requests(), 1);
}

#[test]
fn a_429_moves_on_and_is_delivered_if_no_other_endpoint_does_better() {
    let (agent, a, c, _lab) = with_fallback("");
    a.answer(429);
    assert_eq!(served_by(2), [C, C]);
    assert_eq!(Http::connect(PROXY).request("POST", "/", &[], "x").status, 429);
    for status in [404, 500] {
        c.answer(status);
        assert_eq!(statuses(&["/"]), [429]);
    }
    assert_eq!(agent.state(0), "closed");
}

#[test]
fn a_fallbacks_demand_for_withheld_credentials_does_not_hide_the_outage() {
    let (_agent, a, c, _lab) = with_fallback("");
    a.answer(503);
    c.answer(401);
    assert_eq!(statuses(&["/"]), [503]);
}

#[test]
fn a_response_that_breaks_or_stalls_before_its_body_moves_on() {
    let (agent, a, _c, _lab) = with_fallback("timeout = 2");
    for path in ["/hollow/0", "/hollow/1"] {
        a.answer_as(Some(path));
        assert_eq!(served_by(1), [C]);
    }
    let count = |class| agent.metric("breaker_outcomes_total", &[class]);
    assert_eq!([count("class=network_error"), count("class=timeout")], [1.0, 1.0]);
}

#[test]
fn the_headers_of_a_quiet_stream_are_not_held_back_and_bodies_arrive_whole() {
    let (_agent, _a, c, _lab) = with_fallback("timeout = 600");
    assert_contains!(Raw::send("GET /hollow/2 HTTP/1.1\r\nHost: x\r\n\r\n").read_head(), "200 OK");
    for length in [0, 1, 3_000_000] {
        let reply = proxy_get(&format!("/bytes/{length}"));
        assert!(reply.body == pattern(length).flatten().collect::<Vec<_>>());
    }
    assert_eq!(c.requests(), 0);
}

#[test]
fn by_default_a_server_that_restarts_is_used_again_without_waiting_for_reset_timeout() {
    let lab = Lab::new();
    let agent = lab.agent(&format!("[circuit_breaker]\nenabled = true\nreset_timeout = 3600\n[upstreams.web]\nendpoints = ['http://{A}']"));
    until("the circuit opens", || {
        lab.dial(A);
        agent.state(0) == "open"
    });
    let server = Server::start(A);
    until("connects get through", || lab.dial(A) == Dial::Connected);
    drop(server);
}
