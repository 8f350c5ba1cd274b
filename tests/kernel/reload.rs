//! Changing the config of a running agent.

use std::{
    net::{TcpListener, TcpStream},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use breaker_tests::*;
use nix::sys::signal::Signal;

use crate::{A, B};

fn upstreams(tables: &[(&str, &str, &str)]) -> String {
    let tables = tables.iter().map(|(name, at, more)| {
        format!("[upstreams.{name}]\nendpoints = ['http://{at}']\n{more}\n")
    });
    Lab::policy("reset_timeout = 3600\nrecheck = false") + &tables.collect::<String>()
}

#[test]
fn a_circuit_keeps_its_state_until_its_upstream_is_removed() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&upstreams(&[("a", A, ""), ("b", B, "")]));
    lab.fail(A, 3);
    agent.await_state(0, "open");
    lab.heal(A);
    let before = agent.endpoint(0);

    agent.reload(&upstreams(&[("a", A, ""), ("b", "192.0.2.99:80", "")]));
    let after = agent.endpoint(0);
    assert_eq!((lab.dial(A), &after["since"]), (Dial::Refused, &before["since"]));
    assert!(after["retry_in_ms"].as_u64() < before["retry_in_ms"].as_u64());
    assert_eq!(agent.metric("breaker_rejections_total", &["upstream=a", "layer=connect"]), 1.0);

    agent.reload(&upstreams(&[("b", B, "")]));
    assert_eq!(lab.dial(A), Dial::Connected);
}

#[test]
fn a_broken_file_is_reported_and_the_old_config_runs_on() {
    let lab = Lab::new();
    let server = Server::start(A);
    let good = Lab::proxied(&[&server.url], "", "");
    let agent = lab.agent(&good);
    agent.rewrite(&good.replace("failure_threshold", "failure_treshold"));
    let (code, _, errors) = run(&mut agent.command(&["reload"]));
    assert_eq!(code, 2);
    agent.await_log("reload failed");
    for report in [errors, agent.cli(&["status"]), agent.log()] {
        assert_contains!(
            report,
            "breaker.toml:3: circuit_breaker.failure_treshold: unknown key; did you mean failure_threshold?"
        );
    }
    assert_eq!((agent.metric("breaker_config_valid", &[]), proxy_get("/").status), (0.0, 200));
    agent.reload(&good);
    assert_eq!(agent.metric("breaker_config_valid", &[]), 1.0);
}

#[test]
fn a_port_that_cannot_be_opened_changes_nothing_at_all() {
    let lab = Lab::new();
    let (_a, _b, _squatter) =
        (Server::start(A), Server::start(B), TcpListener::bind("127.0.0.1:4002").unwrap());
    let listen = |port| format!("listen = '127.0.0.1:{port}'");
    let agent = lab.agent(&upstreams(&[("a", A, &listen(4000))]));
    agent.rewrite(&upstreams(&[
        ("a", B, &listen(4000)),
        ("b", B, &listen(4001)),
        ("c", B, &listen(4002)),
    ]));
    assert_contains!(
        run(&mut agent.command(&["reload"])).2,
        "upstream c: cannot listen on 127.0.0.1:4002"
    );
    assert_eq!(
        (proxy_get("/").text().as_str(), TcpStream::connect("127.0.0.1:4001").is_ok()),
        (A, false)
    );
}

#[test]
fn sighup_an_edit_and_a_config_map_swap_each_reload() {
    let lab = Lab::new();
    let agent = lab.agent(&upstreams(&[("first", A, "")]));
    let await_name = |name: &str| until(name, || agent.status()["upstreams"][0]["name"] == name);
    agent.process.signal(Signal::SIGHUP);
    until("it reloads", || {
        agent.metric("breaker_config_reloads_total", &["result=applied"]) == 1.0
    });
    lab.write("breaker.toml", upstreams(&[("edited", A, "")]));
    await_name("edited");

    for version in ["one", "two"] {
        lab.write(&format!("..{version}/breaker.toml"), upstreams(&[(version, A, "")]));
        sh(&format!(
            "cd {:?}; ln -s ..{version} ..next; mv -T ..next ..data; [ -L breaker.toml ] || ln -sf ..data/breaker.toml .",
            lab.path("")
        ));
        await_name(version);
    }
}

#[test]
fn what_needs_a_restart_or_is_overridden_says_so() {
    let lab = Lab::new();
    let agent = lab.agent_with(&upstreams(&[("a", A, "")]), Launch::Usual, |command| {
        _ = command.env("BREAKER_ENABLED", "false")
    });
    let answer = agent.reload(&(upstreams(&[("b", A, "")]) + "[admin]\nlisten = '127.0.0.1:9999'"));
    assert_contains!(answer, "admin.listen has changed, but that needs a restart");
    assert_contains!(
        answer,
        "circuit_breaker.enabled: has no effect, since the environment variable BREAKER_ENABLED overrides it"
    );
    assert_eq!(
        (&agent.status()["upstreams"][0]["name"], &agent.status()["enforcing"]),
        (&"b".into(), &false.into())
    );
}

#[test]
fn a_hundred_reloads_under_load_lose_no_request_and_no_connection() {
    let lab = Lab::new();
    let _servers = [A, B].map(Server::start);
    let listen = format!("listen = '{PROXY}'");
    let configs = [
        upstreams(&[("a", A, &listen)]),
        upstreams(&[("a", B, &listen)]),
        upstreams(&[("renamed", A, &listen), ("b", B, "")]),
    ];
    let (agent, done) = (lab.agent(&configs[0]), AtomicBool::new(false));
    let served = together(5, |index| {
        if index == 0 {
            let reloads = configs.iter().cycle().take(100).filter(|config| {
                agent.rewrite(config);
                run(&mut agent.command(&["reload"])).0 == 0
            });
            return (reloads.count(), done.store(true, Relaxed)).0;
        }
        let mut kept = Http::connect(PROXY);
        let mut request = || {
            if index % 2 == 0 {
                kept.request("POST", "/delay/2", &[], "body")
            } else {
                proxy_get("/delay/2")
            }
        };
        std::iter::repeat_with(&mut request)
            .take_while(|_| !done.load(Relaxed))
            .inspect(|reply| assert_eq!(reply.status, 200))
            .count()
    });
    assert!(served[0] == 100 && served[1..].iter().all(|&count| count > 0), "{served:?}");
}

#[test]
fn a_reload_keeps_idle_connections_or_closes_them() {
    let lab = Lab::new();
    let (a, _b) = (Server::start(A), Server::start(B));
    let config = |at, more| upstreams(&[("a", at, &format!("listen = '{PROXY}'\n{more}"))]);
    let agent = lab
        .agent_with(&config(A, ""), Launch::Usual, |command| _ = command.args(["--workers", "1"]));
    proxy_get("/");
    agent.reload(&config(A, "probe = { interval = 3600 }"));
    until("the probe is done", || a.requests() == 2 && a.open_connections() == 1);
    proxy_get("/");
    assert_eq!(a.connections(), 2, "one is the probe's");

    for next in [config(A, "protocol = 'http2'"), config(B, "")] {
        together(8, |_| proxy_get("/delay/200"));
        let before = a.requests();
        let mut running = Raw::send("GET /delay/1500 HTTP/1.1\r\nHost: x\r\n\r\n");
        until("a request is running", || a.requests() > before);
        agent.reload(&next);
        assert_contains!(running.read_head(), "200 OK");
        until("the old connections are closed", || a.open_connections() == 0);
    }
}

#[test]
fn a_config_that_lists_no_upstream_guards_every_address_until_it_lists_one() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let nora = "[npm]\nproxy = 'http://192.0.2.10'\n".to_owned()
        + &Lab::policy("connect_timeout = 0.3\nreset_timeout = 3600");
    let agent = lab.agent(&nora);
    lab.fail(A, 3);
    agent.await_address(A, "open");
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.reload(&upstreams(&[("b", B, "")]));
    lab.heal(A);
    assert_eq!(lab.dial(A), Dial::Connected);
}
