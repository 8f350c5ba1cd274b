//! The agent's own troubles. None of them may reach traffic, or go unsaid.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::DirBuilderExt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use breaker_tests::*;
use nix::sys::signal::Signal;

use crate::{A, B, C};

const MIB: u64 = 1 << 20;

fn request(host: &str, path: &str) -> Raw {
    let mut client = Raw::over(TcpStream::connect(host).unwrap());
    client.write(&format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"));
    client
}

#[test]
fn sixty_scrapes_of_ten_thousand_endpoints_share_their_memory_and_stall_nothing() {
    let lab = Lab::new();
    let (server, _other) = (Server::start(A), Server::start(B));
    let many = (0..10_000)
        .map(|it| format!("[upstreams.u{it}]\nendpoints = ['192.0.2.8:{}']\n", 1_000 + it));
    let agent = lab.agent(&(Lab::proxied(&[&server.url], "", "") + &many.collect::<String>()));
    agent.cli(&["force", "open", B]);
    let before = agent.process.status_field("VmRSS") * 1024;
    agent.process.reset_peak_memory();
    let mut scrapes: Vec<_> = (0..60).map(|_| request(Agent::ADMIN, "/metrics")).collect();
    for scrape in &mut scrapes {
        assert_eq!((proxy_get("/").status, lab.dial(B)), (200, Dial::Refused));
        assert_contains!(scrape.read_head(), "200 OK");
    }
    let added = agent.process.status_field("VmHWM") * 1024 - before;
    assert!(added < 70 * MIB, "{} MiB", added / MIB);
    for mut scrape in scrapes {
        assert!(std::io::copy(&mut scrape.0, &mut std::io::sink()).unwrap() > 10 * MIB);
    }
}

#[test]
fn healthz_answers_however_many_long_polls_wait() {
    let lab = Lab::new();
    let _agent = lab.agent(&Lab::direct(&[A], "", ""));
    let _polls: Vec<_> = (0..700).map(|_| request(Agent::ADMIN, "/api/events?wait=true")).collect();
    let reply =
        Http::connect(Agent::ADMIN).patient_for(ms(10_000)).request("GET", "/healthz", &[], "");
    assert_eq!(reply.status, 200);
}

#[test]
fn with_standard_error_a_full_pipe_lines_are_dropped_and_counted_and_sigterm_ends_it() {
    let lab = Lab::new();
    let (_never_read, mut pipe) = std::io::pipe().unwrap();
    pipe.write_all(&[b'\n'; 65_536]).unwrap();
    let config = Lab::direct(&[A], "", "[admin]\ntoken_file = 'token'");
    lab.write("token", "secret");
    let mut agent = lab.agent_with(&config, Launch::Usual, |command| _ = command.stderr(pipe));
    let mut admin = Http::connect(Agent::ADMIN);
    // Each change is a line, and the queue holds 1,024.
    for path in ["/api/pause", "/api/resume"].repeat(550) {
        let reply = admin.request("POST", path, &[("authorization", "Bearer secret")], "");
        assert_eq!(reply.status, 200);
    }
    let dropped = get(Agent::ADMIN, "/metrics").text();
    agent.process.signal(Signal::SIGTERM);
    assert!(agent.process.wait().success());
    assert_contains!(dropped, "breaker_dropped_total{queue=\"log\"} ");
    assert!(!dropped.contains("{queue=\"log\"} 0"));
}

#[test]
fn a_file_with_no_setting_or_an_enormous_duration_is_a_failed_reload() {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent(&Lab::proxied(&[&server.url], "", ""));
    for (text, complaint) in [
        ("", "sets nothing at all"),
        (
            "\u{feff}# to be filled in\r\n[circuit_breaker]\r\n[upstreams]\r\n",
            "sets nothing at all",
        ),
        ("[circuit_breaker]\ntimeout = '18446744073709551615s 1000ms'", "to a year"),
    ] {
        agent.rewrite(text);
        let (code, _, errors) = run(&mut agent.command(&["reload"]));
        assert_eq!((code, proxy_get("/").status), (2, 200), "{text:?}: {errors}");
        assert_contains!(errors, complaint);
    }
    agent.reload("[circuit_breaker]\nenabled = false");
    assert_eq!(agent.status()["upstreams"], serde_json::json!([]));
}

#[test]
fn an_edit_while_out_of_descriptors_is_applied_once_it_can_be() {
    let lab = Lab::new();
    let agent = lab.agent_with(&Lab::direct(&[A], "", ""), Launch::Root, |_| {});
    let limit = |files| sh(&format!("prlimit --pid {} --nofile={files}:", agent.process.id()));
    limit(3);
    agent.rewrite(&Lab::direct(&[B], "", ""));
    agent.await_log("reload failed");
    limit(1_000);
    until("the edit is applied", || agent.endpoint(0)["url"] == B);
    assert_eq!(agent.metric("breaker_config_reloads_total", &["result=failed"]), 1.0);
}

#[test]
fn a_port_moves_between_loopback_and_every_address() {
    let lab = Lab::new();
    let server = Server::start(A);
    let config = |ip| Lab::direct(&[&server.url], "", &format!("listen = '{ip}:4000'"));
    let agent = lab.agent(&config("127.0.0.1"));
    for (ip, is_public) in [("0.0.0.0", true), ("127.0.0.1", false), ("[::]", true)] {
        agent.reload(&config(ip));
        assert_eq!(proxy_get("/").status, 200);
        assert_eq!(TcpStream::connect("192.0.2.1:4000").is_ok(), is_public, "{ip}");
    }
    let intruder = tokio::net::TcpSocket::new_v4().unwrap();
    assert!(intruder.set_reuseport(true).and_then(|()| intruder.bind(address(PROXY))).is_err());
}

#[test]
fn refusals_follow_an_address_to_its_new_upstream() {
    let lab = Lab::new();
    let config = |a, b| {
        let tables =
            format!("[upstreams.a]\nendpoints = ['{a}']\n[upstreams.b]\nendpoints = ['{b}']");
        Lab::policy("reset_timeout = 3600") + &tables
    };
    let agent = lab.agent(&config(A, B));
    lab.fail(A, 3);
    agent.await_address(A, "open");
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.reload(&config(C, A));
    assert_eq!([lab.dial(A), lab.dial(A)], [Dial::Refused; 2]);
    let counts =
        ["upstream=a", "upstream=b"].map(|it| agent.metric("breaker_rejections_total", &[it]));
    assert_eq!(counts, [1.0, 2.0]);
}

#[test]
fn a_pool_shrinks_and_grows_under_load_while_its_circuits_flap() {
    let lab = Lab::new();
    let servers = [A, B, C].map(Server::start);
    servers[2].answer(500);
    let urls = servers.each_ref().map(|server| server.url.as_str());
    let config =
        |size: usize| Lab::proxied(&urls[..size], "failure_threshold = 1\nreset_timeout = 0", "");
    let (agent, done) = (lab.agent(&config(3)), AtomicBool::new(false));
    together(4, |index| {
        if index == 0 {
            (0..40).for_each(|turn| _ = agent.reload(&config(1 + turn % 2 * 2)));
            done.store(true, Relaxed);
        }
        let mut client = Http::connect(PROXY);
        while !done.load(Relaxed) {
            assert_eq!(client.request("GET", "/", &[], "").status, 200);
        }
    });
}

#[test]
fn a_cgroup_that_is_made_anew_is_guarded_again() {
    let lab = Lab::new();
    let (_server, agent) = (Server::start(A), lab.agent(&Lab::direct(&[A], "", "")));
    agent.cli(&["force", "open", A]);
    fs::remove_dir(&lab.guarded).unwrap();
    agent.await_log("was removed, and nothing in it is guarded");
    assert_contains!(agent.cli(&["status"]), "Problem: the cgroup");
    let status = agent.status();
    assert_eq!(
        [&status["mode"], &status["down"][0]["effect"]],
        ["unguarded", "Nothing is stopped."]
    );
    assert_eq!(agent.metric("breaker_degraded", &["part=cgroup"]), 1.0);
    fs::create_dir(&lab.guarded).unwrap();
    until("it refuses again", || lab.dial(A) == Dial::Refused);
    until("all is well", || agent.metric("breaker_degraded", &[]) == 0.0);
}

#[test]
fn a_pod_watch_that_is_forbidden_or_cut_is_said_until_it_works_again() {
    let lab = Lab::new();
    let node = Node::new(&lab);
    node.add_pod("a", "Job/a");
    node.forbid(Some("pods"));
    let agent = node.agent(&lab, "");
    let await_problem = |part: &str| {
        until(part, || agent.status()["problems"].to_string().contains(part));
        assert_eq!(agent.metric("breaker_degraded", &["part=pod_watch"]), 1.0);
        agent.await_log("cannot watch this node's pods");
    };
    await_problem("pods is forbidden");
    node.forbid(None);
    until("it works", || agent.metric("breaker_degraded", &[]) == 0.0);
    node.forbid(Some("watch=true"));
    await_problem("cannot watch");
    assert_eq!(agent.status()["pods"], serde_json::json!(["ci/a"]));
}

#[test]
fn when_an_inotify_watch_fails_pods_are_still_enrolled_and_the_agent_says_so() {
    let lab = Lab::new();
    let node = Node::new(&lab);
    let cgroup = node.add_pod("a", "Job/a");
    let agent = node.agent(&lab, "");
    until("it is enrolled", || agent.status()["pods"][0] == "ci/a");
    fs::remove_dir(&cgroup).unwrap();
    until("it is gone", || agent.status()["pods"][0].is_null());
    // A class that the agent may not read cannot be watched, as when the watches have run out.
    let class = cgroup.with_file_name("burstable");
    fs::DirBuilder::new().mode(0o700).create(&class).unwrap();
    agent.await_log("cannot watch the pods' cgroups");
    assert_eq!(agent.metric("breaker_degraded", &["part=pod_cgroups"]), 1.0);
    fs::create_dir(&cgroup).unwrap();
    until("it is enrolled again", || agent.status()["pods"][0] == "ci/a");
    fs::remove_dir(&class).unwrap();
    until("all is well", || agent.metric("breaker_degraded", &[]) == 0.0);
}

#[test]
fn a_thousand_peers_that_never_read_stay_within_the_memory_budget() {
    for uploads in [false, true] {
        let lab = Lab::new();
        // Small socket buffers spare the machine, and leave more for the proxy to hold.
        sh(
            "echo 4096 65536 65536 | tee /proc/sys/net/ipv4/tcp_wmem; echo 4096 262144 262144 > /proc/sys/net/ipv4/tcp_rmem",
        );
        let (server, deaf) = (Server::start(A), TcpListener::bind(B).unwrap());
        socket2::SockRef::from(&deaf).listen(2_000).unwrap();
        let url = if uploads { format!("http://{B}") } else { server.url.clone() };
        let agent = lab.agent(&Lab::proxied(&[&url], "connect_timeout = 60\ntimeout = 60", ""));
        let before = agent.process.status_field("VmRSS") * 1024;
        let head = if uploads {
            "PUT / HTTP/1.1\r\ncontent-length: 100000000"
        } else {
            "GET /bytes/100000000 HTTP/1.1"
        };
        let mut clients: Vec<_> =
            (0..1_000).map(|_| Raw::send(&format!("{head}\r\nhost: x\r\n\r\n")).0).collect();
        clients.iter().for_each(|client| client.set_nonblocking(true).unwrap());
        if !uploads {
            clients
                .iter_mut()
                .for_each(|it| _ = until("it is answered", || it.read(&mut [0]).is_ok()));
        }
        until("nothing moves any more", || {
            let used = agent.process.cpu_time();
            let sent =
                clients.iter_mut().filter(|_| uploads).filter_map(|it| it.write(&[0; 65_536]).ok());
            let sent = sent.count();
            std::thread::sleep(ms(200));
            sent == 0 && agent.process.cpu_time() - used < ms(5)
        });
        let added = agent.process.status_field("VmRSS") * 1024 - before;
        assert!(added < 130 * MIB, "{} MiB, uploads: {uploads}", added / MIB);
    }
}

#[test]
fn an_endpoint_that_leads_back_to_the_proxy_gets_508() {
    let lab = Lab::new();
    lab.write("hosts", "127.0.0.1 me.example.com\n");
    let _agent = lab.agent(&Lab::proxied(&["http://me.example.com:4000"], "", ""));
    let reply = proxy_get("/");
    assert_eq!(
        (reply.status, reply.header("proxy-status")),
        (508, "breaker-agent; error=proxy_loop_detected")
    );
}

#[test]
fn an_admin_port_that_is_taken_names_its_key_and_does_not_stop_a_sidecar_from_guarding() {
    let lab = Lab::new();
    let (_exporter, _server) = (Server::start(Agent::ADMIN), Server::start(A));
    lab.write("breaker.toml", Lab::direct(&[A], "", ""));
    let flags = ["--config", "breaker.toml", "--socket", "admin.sock"];
    let mut sidecar = lab.launch(Launch::Sidecar);
    let _agent = Process::quiet(sidecar.arg("run").args(flags).arg("--cgroup").arg(&lab.guarded));
    let cli = |words: &[&str]| run(lab.launch(Launch::Root).args(words).args(flags));
    until("it takes commands", || cli(&["force", "open", A]).0 == 0);
    assert_eq!(lab.dial(A), Dial::Refused);
    assert_contains!(cli(&["status"]).1, "set admin.listen to another");
}

#[test]
fn a_user_look_up_that_hangs_holds_up_neither_the_status_nor_a_pause() {
    let lab = Lab::new();
    let agent = lab.agent_with(&Lab::direct(&[A], "", ""), Launch::Root, |_| {});
    agent.cli(&["force", "open", A]);
    assert_eq!(lab.dial(A), Dial::Refused);
    // To open a pipe that nobody writes blocks for ever, as a directory server that is down does.
    let pipe = lab.path("passwd");
    sh(&format!("mkfifo {pipe:?} && mount --bind {pipe:?} /etc/passwd"));
    assert_eq!(agent.status()["callers"][0]["user"], "0");
    succeed(agent.command(&["pause"]).env("SUDO_USER", "operator"));
    assert_eq!(
        (get(Agent::ADMIN, "/healthz").status, &agent.status()["paused"]),
        (200, &true.into())
    );
    nix::mount::umount2("/etc/passwd", nix::mount::MntFlags::MNT_DETACH).unwrap();
}

#[test]
fn among_eighty_outages_each_names_who_was_refused() {
    let lab = Lab::new();
    let targets: Vec<_> = (1_000..1_080).map(|port| format!("192.0.2.10:{port}")).collect();
    let targets: Vec<_> = targets.iter().map(String::as_str).collect();
    let agent = lab.agent(&Lab::direct(&targets, "", ""));
    agent.cli(&["force", "open", "web"]);
    targets.iter().for_each(|target| assert_eq!(lab.dial(target), Dial::Refused));
    let down = agent.status()["down"].take();
    let named = down.as_array().unwrap().iter().filter(|outage| outage["callers_total"] == 1);
    assert_eq!(named.count(), 80);
}
