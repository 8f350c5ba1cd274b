//! HTTP/2 and gRPC to endpoints, where requests share a connection and must not share their fate.

use std::{collections::HashSet, thread::sleep};

use breaker_tests::*;
use hyper::Version;

use crate::A;

const GRPC: (&str, &str) = ("content-type", "application/grpc");

/// One worker, so that all requests can meet on one connection.
fn rig(policy: &str, tuning: Tuning) -> (Agent, Server, Lab) {
    let lab = Lab::new();
    let server = Server::start_tuned(A, None, tuning);
    let config = Lab::proxied(&[&server.url], policy, "protocol = 'http2'");
    let agent = lab.agent_with(&config, Launch::Usual, |it| _ = it.args(["--workers", "1"]));
    assert_eq!(proxy_get("/").status, 200);
    (agent, server, lab)
}

fn failures(agent: &Agent) -> f64 {
    ["class=network_error", "class=timeout", "class=http_5xx"]
        .map(|class| agent.metric("breaker_outcomes_total", &[class]))
        .iter()
        .sum()
}

#[test]
fn requests_beyond_the_servers_limit_go_on_more_connections() {
    let (agent, server, _lab) =
        rig("timeout = 3", Tuning { max_streams: Some(4), ..Tuning::default() });
    assert_eq!(together(40, |_| proxy_get("/delay/1000").status), [200; 40]);
    assert!(server.connections() >= 10 && failures(&agent) == 0.0);
}

#[test]
fn downloads_that_are_paused_stall_no_other_request() {
    let (_agent, server, _lab) = rig("", Tuning::default());
    let mut paused =
        [(); 20].map(|()| Raw::send("GET /bytes/100000000 HTTP/1.1\r\nHost: x\r\n\r\n"));
    paused.iter_mut().for_each(|client| _ = client.read_head());
    for _ in 0..10 {
        assert_eq!(proxy_get("/bytes/5000000").body.len(), 5_000_000);
    }
    assert_eq!(server.connections(), 1);
}

#[test]
fn what_a_server_turns_away_is_sent_again_whole_and_nothing_twice() {
    for tuning in [
        Tuning { goaway_after: Some(7), ..Tuning::default() },
        Tuning { refuse_every: Some(5), ..Tuning::default() },
    ] {
        let (agent, server, _lab) = rig("failure_threshold = 1", tuning);
        together(8, |index| {
            let mut client = Http::connect(PROXY);
            for count in 0..100 {
                let body = "abc".repeat([0, 1, 30_000][count % 3]);
                let reply = client.request("POST", &format!("/{index}/{count}/digest"), &[], &body);
                assert_eq!((reply.status, reply.text()), (200, digest(&body)));
            }
        });
        let posts: Vec<_> = server.seen().into_iter().skip(1).map(|seen| seen.target).collect();
        assert_eq!((posts.len(), posts.iter().collect::<HashSet<_>>().len()), (800, 800));
        assert_eq!(failures(&agent), 0.0);
    }
}

#[test]
fn a_connection_that_dies_counts_once_whatever_it_carried() {
    for path in ["/delay/60000", "/broken/1"] {
        let (agent, server, _lab) = rig("", Tuning::default());
        let request = format!("POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n");
        let mut clients = [(); 10].map(|()| Raw::send(&request));
        until("the server has them all", || server.requests() == 11);
        assert_eq!(server.connections(), 1);
        drop(server);
        clients.iter_mut().for_each(|client| _ = client.read_to_end());
        assert_eq!((failures(&agent), agent.state(0).as_str()), (1.0, "closed"), "{path}");
    }
}

#[test]
fn a_server_that_resets_every_stream_trips() {
    let (agent, _server, _lab) = rig("reset_timeout = 3600", Tuning::default());
    let mut client = Http::connect(PROXY);
    assert_eq!(
        [(); 4].map(|()| client.request("POST", "/reset", &[], "x").status),
        [502, 502, 502, 503]
    );
    assert_contains!(agent.endpoint(0)["reason"], "the server reset the stream");
}

#[test]
fn large_response_headers_pass_up_to_the_limit() {
    let (_agent, _server, _lab) = rig("", Tuning::default());
    assert_eq!(proxy_get("/header/200000").header("x-large").len(), 200_000);
    assert_eq!(proxy_get("/header/300000").status, 502);
}

#[test]
fn over_tls_http2_is_spoken_for_grpc_on_request_or_to_a_server_that_has_nothing_else() {
    let both = &["h2", "http/1.1"][..];
    for (protocols, setting, plain, grpc) in [
        (both, "", Version::HTTP_11, Version::HTTP_2),
        (both, "protocol = 'http2'", Version::HTTP_2, Version::HTTP_2),
        (both, "protocol = 'HTTP1'", Version::HTTP_11, Version::HTTP_11),
        (&["h2"], "", Version::HTTP_2, Version::HTTP_2),
        (&[], "protocol = 'http2'", Version::HTTP_11, Version::HTTP_11),
    ] {
        let (lab, authority) = (Lab::new(), Authority::new());
        let server = Server::start_with(A, Some(authority.acceptor("192.0.2.10", protocols)));
        lab.write("ca.pem", authority.pem());
        let _agent =
            lab.agent(&Lab::proxied(&[&server.url], "", &format!("ca_file = 'ca.pem'\n{setting}")));
        let versions = [&[][..], &[GRPC]].map(|headers| {
            assert_eq!(Http::connect(PROXY).request("POST", "/", headers, "x").status, 200);
            server.last().version
        });
        assert_eq!(versions, [plain, grpc], "{protocols:?} {setting}");
    }
}

#[test]
fn a_grpc_deadline_counts_only_if_it_gave_the_server_as_long_as_timeout() {
    let (agent, _server, _lab) = rig("timeout = 0.5\nfailure_threshold = 1", Tuning::default());
    let call = |path: &str, deadline: &str, patience| {
        let headers = [GRPC, ("grpc-timeout", deadline), ("x-reply-grpc-status", "4")];
        let headers = &headers[..if path == "/" { 3 } else { 2 }];
        Http::connect_http2(PROXY)
            .patient_for(ms(patience))
            .try_request("POST", path, headers, "x")
            .is_ok()
    };
    assert!(
        call("/", "50m", 5_000)
            && call("/grpc/4", "1H", 5_000)
            && !call("/delay/60000", "100m", 100)
    );
    until("all three are void", || agent.metric("breaker_outcomes_total", &["class=void"]) == 3.0);
    assert!(!call("/delay/60000", "600m", 700));
    agent.await_state(0, "open");
}

#[test]
fn a_quiet_grpc_stream_outlives_timeout_and_its_cancel_reaches_the_server() {
    let (agent, server, _lab) = rig("timeout = 0.2", Tuning::default());
    let mut client = Http::connect_http2(PROXY);
    assert_eq!(client.request("POST", "/delay/1000", &[GRPC], "x").status, 200);
    assert!(
        client.patient_for(ms(500)).try_request("POST", "/delay/3600000", &[GRPC], "x").is_err()
    );
    until("the server has dropped the call", || server.requests() == 3 && server.running() == 0);
    assert_eq!(failures(&agent), 0.0);
}

#[test]
fn a_grpc_call_on_a_connection_that_has_gone_dead_is_ended() {
    let (_agent, _server, lab) = rig("timeout = 0.5", Tuning::default());
    lab.black_hole(A);
    let reply = Http::connect_http2(PROXY).patient_for(PATIENCE).request("POST", "/", &[GRPC], "x");
    assert_eq!(reply.header("grpc-status"), "14");
}

#[test]
fn our_own_answers_to_grpc_have_its_status() {
    let (agent, _server, _lab) = rig("", Tuning::default());
    agent.cli(&["force", "open", "web"]);
    let reply = Http::connect_http2(PROXY).request("POST", "/", &[GRPC], "x");
    assert_eq!(
        (reply.header("grpc-status"), reply.header("content-type"), reply.body.len()),
        ("14", GRPC.1, 0)
    );
    assert_contains!(reply.header("grpc-message"), "forced open by an operator");
}

/// Drops the packets of the one connection to the server, as a NAT that has forgotten it would.
fn drop_the_flow() {
    let sockets = sh(&format!("ss -Htn state established dst {A}"));
    let port = sockets.split_whitespace().nth(2).unwrap().rsplit(':').next().unwrap();
    sh(&format!(
        "nft 'table inet forgotten {{ chain faults {{ type filter hook input priority 0; \
         tcp sport {port} drop; tcp dport {port} drop; }}; }}'"
    ));
}

#[test]
fn requests_on_a_connection_that_died_alone_move_to_a_new_one() {
    let (agent, server, _lab) = rig("timeout = 600\nconnect_timeout = 1", Tuning::default());
    drop_the_flow();
    assert_eq!(together(10, |_| proxy_get("/").status), [200; 10]);
    assert_eq!((server.requests(), failures(&agent)), (11, 0.0));
}

#[test]
fn a_connection_that_died_alone_costs_only_the_first_call_that_cannot_be_repeated() {
    let (_agent, _server, _lab) = rig("timeout = 600", Tuning::default());
    drop_the_flow();
    let call = |patience| {
        Http::connect_http2(PROXY).patient_for(patience).try_request("POST", "/", &[GRPC], "x")
    };
    assert!(call(ms(1500)).is_err());
    assert_eq!([(); 5].map(|()| call(PATIENCE).unwrap().status), [200; 5]);
}

#[test]
fn a_long_poll_is_sent_once_and_its_connection_stays_in_use() {
    let (_agent, server, _lab) = rig("connect_timeout = 2", Tuning::default());
    let mut poll = Raw::send("GET /delay/5000 HTTP/1.1\r\nHost: x\r\n\r\n");
    sleep(ms(3000));
    assert_eq!(proxy_get("/").status, 200);
    assert_contains!(poll.read_head(), "200 OK");
    assert_eq!((server.requests(), server.connections()), (3, 1));
}

#[test]
fn a_request_outlives_a_short_outage_of_the_whole_endpoint() {
    let (agent, _server, lab) = rig("connect_timeout = 0.5", Tuning::default());
    lab.black_hole(A);
    let mut waiting = Raw::send("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    sleep(ms(2500));
    lab.heal(A);
    assert_contains!(waiting.read_head(), "200 OK");
    assert_eq!(failures(&agent), 0.0);
}
