//! The proxy as an intermediary: what passes, what changes, and over which protocols.

use breaker_tests::*;
use hyper::Version;
use sha2::{Digest, Sha256};

use crate::{A, B};

const NAME: &str = "secure.example.com";

fn rig(policy: &str, upstream: &str) -> (Agent, Server, Lab) {
    let lab = Lab::new();
    let server = Server::start(A);
    (lab.agent(&Lab::proxied(&[&server.url], policy, upstream)), server, lab)
}

fn tls_server(lab: &Lab, name: &str, protocols: &[&str]) -> Server {
    let authority = Authority::new();
    lab.write("hosts", format!("192.0.2.10 {NAME}\n"));
    lab.write("ca.pem", authority.pem());
    Server::start_with("192.0.2.10:443", Some(authority.acceptor(name, protocols)))
}

fn open_websocket() -> Raw {
    let mut socket = Raw::send(
        "GET /ws HTTP/1.1\r\nHost: x\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n",
    );
    assert_contains!(socket.read_head(), "101 Switching Protocols");
    socket
}

fn echoes(socket: &mut Raw) -> bool {
    socket.write("ping\n");
    socket.read_until("\n") == "ping\n"
}

#[test]
fn connections_are_kept_alive_on_both_sides() {
    let (_agent, server, _lab) = rig("", "");
    let mut client = Http::connect(PROXY);
    for (method, path, body) in [
        ("GET", "/", ""),
        ("HEAD", "/", ""),
        ("POST", "/digest", "x"),
        ("GET", "/status/204", ""),
        ("GET", "/events/1", ""),
        ("GET", "/", ""),
    ] {
        assert!(client.request(method, path, &[], body).status < 300);
    }
    assert_eq!(server.connections(), 1);
}

#[test]
fn challenges_heads_redirects_and_ranges_pass_unchanged() {
    let (_agent, server, _lab) = rig("failure_threshold = 1", "");
    let mut client = Http::connect(PROXY);
    let cases = [
        ("GET", 401, "www-authenticate", "Bearer realm=\"https://auth.example.com/token\""),
        ("HEAD", 404, "content-length", "13"),
        ("GET", 307, "location", "https://cdn.example.com/blob?sig=a%2Fb"),
        ("GET", 206, "content-range", "bytes 0-12/100"),
    ];
    for (method, status, name, value) in cases {
        let headers = [(&*format!("x-reply-{name}"), value), ("range", "bytes=0-12")];
        let reply = client.request(method, &format!("/status/{status}"), &headers, "");
        assert_eq!((reply.status, reply.header(name)), (status, value));
    }
    assert_eq!((server.requests(), server.last().header("range")), (4, "bytes=0-12"));
}

#[test]
fn hop_by_hop_headers_stay_behind_and_forwarding_headers_are_added() {
    let (_agent, server, _lab) = rig("", "");
    let headers = [
        ("host", "proxy.example.com:4000"),
        ("connection", "x-private, keep-alive"),
        ("x-private", "1"),
        ("keep-alive", "timeout=5"),
        ("proxy-authorization", "Basic eA=="),
        ("upgrade", "h2c"),
        ("x-forwarded-for", "203.0.113.9"),
        ("x-reply-connection", "x-inner"),
        ("x-reply-x-inner", "1"),
        ("x-reply-location", "http://192.0.2.10/next?a=b"),
    ];
    let reply = Http::connect(PROXY).request("GET", "/", &headers, "");
    let seen = server.last();
    assert_eq!(
        ["connection", "x-private", "keep-alive", "proxy-authorization", "upgrade"]
            .map(|name| seen.header(name)),
        [""; 5]
    );
    assert_eq!(
        ["host", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"]
            .map(|name| seen.header(name)),
        [
            "192.0.2.10",
            "1.1 breaker-agent",
            "203.0.113.9, 127.0.0.1",
            "proxy.example.com:4000",
            "http"
        ]
    );
    assert_eq!(
        (reply.header("x-inner"), reply.header("location")),
        ("", "http://proxy.example.com:4000/next?a=b")
    );
}

#[test]
fn a_path_passes_byte_for_byte_and_steers_nowhere() {
    let (_agent, server, _lab) = rig("", "");
    let other = Server::start(B);
    for path in
        ["/@scope%2fname", "/a/../b//c/./%2E%2e?x=%7e&y=+", "//192.0.2.11/x", "/?", "/a;b=[c]|d"]
    {
        Raw::send(&format!("GET {path} HTTP/1.1\r\nHost: {B}\r\n\r\n")).read_head();
        assert_eq!(server.last().target, path);
    }
    for (target, path) in [
        ("http://192.0.2.11/x", "/x"),
        ("http://u:p@192.0.2.11", "/"),
        ("http://192.0.2.11?q", "/?q"),
    ] {
        assert_contains!(
            Raw::send(&format!("GET {target} HTTP/1.1\r\nHost: {B}\r\n\r\n")).read_head(),
            "200 OK"
        );
        assert_eq!(
            (server.last().target.as_str(), server.last().header("host")),
            (path, "192.0.2.10")
        );
    }
    assert_contains!(
        Raw::send(&format!("CONNECT {B} HTTP/1.1\r\nHost: {B}\r\n\r\n")).read_head(),
        "405"
    );
    assert_eq!(other.connections(), 0);
}

#[test]
fn credentials_become_one_endpoints_authorization_and_appear_nowhere_else() {
    let lab = Lab::new();
    let (a, b) = (Server::start(A), Server::start(B));
    let config = Lab::proxied(
        &["http://deploy:${PASSWORD}@192.0.2.10/${TOKEN}", &b.url],
        "failure_threshold = 1",
        "",
    );
    let secrets = [("PASSWORD", "s3cr/et@"), ("TOKEN", "t0ken")];
    let agent = lab.agent_with(&config, Launch::Usual, |command| {
        _ = command.envs(secrets).args(["--log-level", "debug"])
    });
    a.answer(500);
    assert_eq!(proxy_get("/x").text(), B);
    assert_eq!(
        (a.last().target.as_str(), a.last().header("authorization")),
        ("/t0ken/x", "Basic ZGVwbG95OnMzY3IvZXRA")
    );
    assert_eq!(b.last().header("authorization"), "");
    assert_eq!(Http::connect(PROXY).request("TRACE", "/", &[], "").status, 405);

    agent.cli(&["force", "open", "web"]);
    agent.await_log("forced open");
    let checked = run(agent.command(&["check", "--config"]).arg(&agent.config).envs(secrets)).1;
    let pages = ["/metrics", "/api/status", "/api/events", "/api/explain?target=web"]
        .map(|path| get(Agent::ADMIN, path).text());
    for text in pages.iter().chain([&agent.log(), &proxy_get("/").text(), &checked]) {
        assert_contains!(text, "192.0.2.1");
        assert!(
            !["deploy", "s3cr", "t0ken", "ZGVwbG95"].iter().any(|secret| text.contains(secret)),
            "{text}"
        );
    }
}

#[test]
fn tls_uses_sni_ca_file_and_negotiates_http2() {
    for (protocols, version) in
        [(&["http/1.1"][..], Version::HTTP_11), (&["h2", "http/1.1"], Version::HTTP_2)]
    {
        let lab = Lab::new();
        let server = tls_server(&lab, NAME, protocols);
        let _agent = lab.agent(&Lab::proxied(
            &[&format!("https://{NAME}")],
            "",
            "ca_file = 'ca.pem'\nprotocol = 'http2'",
        ));
        let mut client = Http::connect(PROXY);
        assert_eq!([0, 1].map(|_| client.request("POST", "/digest", &[], "abc").status), [200; 2]);
        assert_eq!(
            (server.last().server_name.as_deref(), server.last().version, server.connections()),
            (Some(NAME), version, 1)
        );
        assert!(echoes(&mut open_websocket()));
    }
}

#[test]
fn the_systems_roots_are_trusted() {
    let lab = Lab::new();
    let _server = tls_server(&lab, NAME, &[]);
    let config = Lab::proxied(&[&format!("https://{NAME}")], "", "");
    let _agent = lab.agent_with(&config, Launch::Usual, |command| {
        _ = command.env("SSL_CERT_FILE", lab.path("ca.pem"))
    });
    assert_eq!(proxy_get("/").status, 200);
}

#[test]
fn a_certificate_error_says_so_and_only_an_unverified_probe_gets_past_it() {
    let lab = Lab::new();
    let server = tls_server(&lab, "other.example.com", &[]);
    let config = |upstream| Lab::proxied(&[&format!("https://user:password@{NAME}")], "", upstream);
    let agent = lab.agent(&config(""));
    let reply = proxy_get("/");
    assert_eq!(
        (reply.status, reply.header("proxy-status")),
        (502, "breaker-agent; error=tls_certificate_error")
    );
    assert_contains!(reply.text(), "issuer is not trusted");

    agent.reload(&config("ca_file = 'ca.pem'\nprobe = { verify = false }"));
    assert_contains!(proxy_get("/").text(), "not valid for name");
    until("the probe arrives", || server.requests() == 1);
    assert_eq!(server.last().header("authorization"), "");
}

#[test]
fn grpc_trailers_pass_and_the_servers_statuses_count() {
    let (agent, server, _lab) =
        rig("failure_threshold = 1\nreset_timeout = 3600", "protocol = 'http2'");
    let mut client = Http::connect_http2(PROXY);
    let grpc = [("content-type", "application/grpc"), ("te", "trailers")];
    for (status, state) in [("0", "closed"), ("5", "closed"), ("14", "open"), ("4", "open")] {
        let reply = client.request("POST", &format!("/grpc/{status}"), &grpc, "call");
        assert_eq!(
            (reply.text().as_str(), reply.trailers["grpc-status"].to_str().unwrap()),
            ("message", status)
        );
        assert_eq!(agent.state(0), state, "status {status} in trailers");
        agent.cli(&["reset", "web"]);
        client.request("POST", "/", &[grpc[0], ("x-reply-grpc-status", status)], "call");
        assert_eq!(agent.state(0), state, "status {status} in headers");
        agent.cli(&["reset", "web"]);
    }
    assert_eq!(
        (server.seen()[0].version, server.seen()[0].header("te"), server.connections()),
        (Version::HTTP_2, "trailers", 1)
    );
}

#[test]
fn an_http2_client_reaches_an_http1_upstream() {
    let (_agent, server, _lab) = rig("", "");
    let mut client = Http::connect_http2(PROXY);
    let reply = client.request(
        "GET",
        "/grpc/0",
        &[("cookie", "a=1"), ("cookie", "b=2"), ("te", "trailers")],
        "",
    );
    assert_eq!(
        (reply.trailers["grpc-status"].to_str().unwrap(), server.last().header("cookie")),
        ("0", "a=1; b=2")
    );
    let mut digest = Vec::new();
    client.stream("POST", "/digest", ["a".into(), "bc".into()].into_iter(), |piece| {
        digest.extend(piece)
    });
    assert!(digest.starts_with(b"ba7816bf"));
}

#[test]
fn an_http_1_0_client_gets_a_body_that_is_not_chunked() {
    let (_agent, server, _lab) = rig("", "");
    let answer = Raw::send("GET /events/2 HTTP/1.0\r\n\r\n").read_to_end();
    assert!(
        answer.starts_with("HTTP/1.0 200") && answer.ends_with("\r\n\r\ndata: 0\n\ndata: 1\n\n"),
        "{answer}"
    );
    assert_eq!(
        (server.last().version, server.last().header("via")),
        (Version::HTTP_11, "1.0 breaker-agent")
    );
}

#[test]
fn a_chunked_body_passes_and_a_length_beside_it_does_not() {
    let (_agent, server, _lab) = rig("", "");
    let request = "GET /digest HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n1\r\na\r\n2\r\nbc\r\n0\r\n\r\n";
    assert_contains!(Raw::send(request).read_to_end(), "ba7816bf");
    assert_eq!(server.last().header("content-length"), "");
}

#[test]
fn expect_continue_is_the_upstreams_to_answer() {
    let (_agent, _server, _lab) = rig("", "");
    let ask = |path| {
        Raw::send(&format!(
            "PUT {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n"
        ))
    };
    let mut accepted = ask("/digest");
    assert_eq!(accepted.read_head(), "HTTP/1.1 100 Continue\r\n\r\n");
    accepted.write("abc");
    assert_contains!(accepted.read_to_end(), "ba7816bf");
    assert!(ask("/status/401").read_head().starts_with("HTTP/1.1 401"));
}

#[test]
fn a_gigabyte_passes_each_way_intact_and_is_never_held() {
    const SIZE: usize = 1 << 30;
    let (agent, _server, _lab) = rig("", "");
    let (mut expected, mut downloaded, mut uploaded) = (Sha256::new(), Sha256::new(), Vec::new());
    pattern(SIZE).for_each(|piece| expected.update(piece));
    let expected = expected.finalize();
    let mut client = Http::connect(PROXY);
    client.stream("GET", &format!("/bytes/{SIZE}"), std::iter::empty(), |piece| {
        downloaded.update(piece)
    });
    client.stream("PUT", "/digest", pattern(SIZE), |piece| uploaded.extend(piece));
    assert_eq!((downloaded.finalize(), uploaded), (expected, format!("{expected:x}").into_bytes()));
    // This only tells streaming from buffering. The benchmark measures memory.
    assert!(agent.process.status_field("VmHWM") * 1024 < SIZE as u64 / 8);
}

#[test]
fn an_event_stream_arrives_piece_by_piece_and_outlives_every_timeout() {
    let (_agent, _server, _lab) = rig("timeout = 0.5", "[limits]\nstall_timeout = 0.1");
    let mut stream = Raw::send("GET /events/100000 HTTP/1.1\r\nHost: x\r\n\r\n");
    assert_contains!(stream.read_until("data: 4\n"), "data: 4\n");
}

#[test]
fn an_open_websocket_survives_a_trip_and_a_reload() {
    let (agent, _server, _lab) = rig("reset_timeout = 3600", "[limits]\nidle_timeout = 0.1");
    let mut socket = open_websocket();
    assert_eq!(crate::statuses(&["/status/500"; 4]), [500, 500, 500, 503]);
    assert!(echoes(&mut socket));
    agent.reload(&Lab::direct(&[B], "", ""));
    assert!(echoes(&mut socket));
}
