//! Exchanges in HTTP/1 that go well directly, and must go as well through the proxy.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread::{sleep, spawn},
};

use breaker_tests::*;

use crate::{A, B, C};

/// As simple clients do, it writes the whole body before it reads.
fn upload_then_read(megabytes: usize) -> String {
    let mut client = Raw::send(&format!(
        "PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n",
        megabytes << 20
    ));
    client.0.set_write_timeout(Some(PATIENCE)).unwrap();
    client.0.write_all(&vec![0; megabytes << 20]).unwrap();
    client.read_head()
}

#[test]
fn an_early_answer_to_a_large_upload_reaches_the_client_and_so_does_our_503() {
    let lab = Lab::new();
    let listener = TcpListener::bind(A).unwrap();
    spawn(move || {
        for (stream, status) in listener.incoming().zip([401, 413].repeat(5)) {
            let mut client = Raw::over(stream.unwrap());
            client.read_head();
            client.write(&format!("HTTP/1.1 {status} No\r\nContent-Length: 0\r\n\r\n"));
        }
    });
    let agent = lab.agent(&Lab::proxied(&["http://192.0.2.10"], "failure_threshold = 1", ""));
    for status in [401, 413].repeat(5) {
        assert_contains!(upload_then_read(30), format!("HTTP/1.1 {status}"));
    }
    assert_eq!(agent.state(0), "closed");
    agent.cli(&["force", "open", "web"]);
    assert_contains!(upload_then_read(30), "HTTP/1.1 503");
}

#[test]
fn links_under_the_endpoints_path_lead_to_the_same_place_through_the_proxy() {
    let lab = Lab::new();
    let server = Server::start(A);
    let _agent = lab.agent(&Lab::proxied(&["http://192.0.2.10/base"], "", ""));
    for (name, value) in [
        ("location", "/base/next"),
        ("content-location", "/base/next"),
        ("link", "</base/next>; rel=next"),
    ] {
        let reply =
            Http::connect(PROXY).request("GET", "/", &[(&format!("x-reply-{name}"), value)], "");
        assert_eq!(reply.header(name), value.replace("/base", &format!("http://{PROXY}")));
    }
    let named = [("x-reply-location", &*format!("http://{PROXY}/base/next"))];
    let reply = Http::connect(PROXY).request("GET", "/", &named, "");
    assert_eq!(reply.header("location"), format!("http://{PROXY}/next"));
    proxy_get("/next");
    assert_eq!(server.last().target, "/base/next");
}

#[test]
fn follow_ups_to_a_location_reach_the_server_that_gave_it() {
    for endpoints in [&["http://192.0.2.10", "http://192.0.2.11"][..], &["http://both.example.com"]]
    {
        let lab = Lab::new();
        lab.write("hosts", "192.0.2.10 both.example.com\n192.0.2.11 both.example.com\n");
        let _servers = [A, B].map(Server::start);
        let _agent = lab.agent(&Lab::proxied(endpoints, "", ""));
        for (session, location) in ["/uploads/0?state=a", "1", "../uploads/2"].iter().enumerate() {
            let header = [("x-reply-location", *location)];
            let origin = Http::connect(PROXY).request("POST", "/uploads/", &header, "").text();
            for _ in 0..3 {
                let path = format!("/uploads/{session}?digest=b");
                assert_eq!(Http::connect(PROXY).request("PATCH", &path, &[], "x").text(), origin);
            }
        }
        assert_ne!(proxy_get("/").text(), proxy_get("/").text());
    }
}

#[test]
fn a_request_that_carried_a_trial_moves_to_a_closed_endpoint() {
    let lab = Lab::new();
    let [a, b, c] = [A, B, C].map(Server::start);
    [&a, &b].iter().for_each(|server| server.answer(500));
    let policy = "failure_threshold = 1\nreset_timeout = 0.3";
    let agent =
        lab.agent(&Lab::proxied(&[&a.url, &b.url], policy, &format!("fallback = [{:?}]", c.url)));
    proxy_get("/");
    for _ in 0..3 {
        (0..2).for_each(|index| _ = agent.await_state(index, "half_open"));
        assert_eq!(proxy_get("/").text(), C);
    }
}

fn read_slowly(stream: &mut TcpStream, rounds: usize) {
    for _ in 0..rounds {
        stream.read_exact(&mut [0; 32 * 1024]).unwrap();
        sleep(ms(100));
    }
}

/// A large buffer on the writing side hides the reader's progress, and a small one on its own shows it.
fn with_lopsided_buffers() -> Lab {
    let lab = Lab::new();
    sh(
        "echo 4096 4000000 4000000 > /proc/sys/net/ipv4/tcp_wmem; echo 4096 65536 65536 > /proc/sys/net/ipv4/tcp_rmem",
    );
    lab
}

#[test]
fn a_client_that_reads_slowly_but_steadily_is_not_cut_off() {
    let lab = with_lopsided_buffers();
    let server = Server::start(A);
    let _agent = lab.agent(&Lab::proxied(&[&server.url], "", "[limits]\nstall_timeout = 1.5"));
    let mut client =
        Raw::send("GET /bytes/30000000 HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n");
    client.read_head();
    read_slowly(&mut client.0, 35);
    assert_eq!(
        std::io::copy(&mut client.0, &mut std::io::sink()).unwrap(),
        30_000_000 - 35 * 32 * 1024
    );
}

#[test]
fn a_server_that_reads_an_upload_slowly_but_steadily_does_not_time_out() {
    let lab = with_lopsided_buffers();
    let listener = TcpListener::bind(A).unwrap();
    spawn(move || {
        let mut client = Raw::over(listener.accept().unwrap().0);
        client.read_head();
        read_slowly(&mut client.0, 32);
        client.write("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
    });
    let _agent = lab.agent(&Lab::proxied(&["http://192.0.2.10"], "timeout = 1.5", ""));
    assert_contains!(upload_then_read(1), "200 OK");
}

#[test]
fn a_client_that_stalls_its_upload_does_not_hold_the_trial() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent =
        lab.agent(&Lab::proxied(&[&server.url], "failure_threshold = 1\nreset_timeout = 0.2", ""));
    proxy_get("/status/500");
    agent.await_state(0, "half_open");
    let _stalled = Raw::send("PUT /digest HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\npart");
    until("the server has it", || server.requests() == 2);
    until("another request is the trial", || proxy_get("/").status == 200);
}

#[test]
fn a_fallback_on_another_server_gets_no_header_that_may_hold_a_secret() {
    let lab = Lab::new();
    let [a, c] = [A, C].map(Server::start);
    a.answer(500);
    let config = |fallback: &str, more: &str| {
        Lab::proxied(
            &[&a.url],
            "failure_threshold = 9",
            &format!("fallback = [{fallback:?}]\n{more}"),
        )
    };
    let secret = [
        "authorization",
        "cookie",
        "x-api-key",
        "private-token",
        "referer",
        "sec-websocket-protocol",
    ];
    let harmless = [
        "accept",
        "range",
        "content-range",
        "if-none-match",
        "user-agent",
        "grpc-timeout",
        "sec-websocket-key",
        "git-protocol",
    ];
    let headers: Vec<_> = secret.iter().chain(&harmless).map(|&name| (name, "x")).collect();
    let agent = lab.agent(&config(&c.url, ""));
    for (server, setting, passed) in
        [(&c, "", ""), (&c, "credentials_to_fallback = true", "x"), (&a, "", "x")]
    {
        agent.reload(&config(&format!("{}/spare", server.url), setting));
        Http::connect(PROXY).request("GET", "/", &headers, "");
        let seen = server.last();
        assert_eq!(seen.target, "/spare/");
        assert_eq!(secret.map(|name| seen.header(name)), [passed; 6], "{setting}");
        assert_eq!(harmless.map(|name| seen.header(name)), ["x"; 8]);
        assert_eq!(a.take_seen()[0].header("x-api-key"), "x");
    }
}

#[test]
fn a_fallback_on_another_server_gets_no_trailers_and_can_still_switch_protocols() {
    let lab = Lab::new();
    let c = Server::start(C);
    let config = |more: &str| {
        Lab::proxied(&["http://192.0.2.10"], "", &format!("fallback = [{:?}]\n{more}", c.url))
    };
    let agent = lab.agent(&config(""));
    let mut socket = Raw::send(
        "GET /ws HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    );
    assert_contains!(socket.read_head(), "101");
    for protocol in ["http1", "http2"] {
        for passes in [false, true] {
            agent.reload(&config(&format!(
                "protocol = '{protocol}'\ncredentials_to_fallback = {passes}"
            )));
            let reply = Raw::send(
                "POST /trailers HTTP/1.1\r\nHost: x\r\nConnection: close\r\nTrailer: x-token\r\n\
                 Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nx-token: secret\r\n\r\n",
            )
            .read_to_end();
            assert_contains!(reply, "200 OK");
            assert_eq!(reply.contains("x-token"), passes, "{protocol}: {reply}");
        }
    }
}
