//! Circuits for addresses that nobody listed, and the release of those already waiting.

use std::net::{Ipv4Addr, SocketAddr};

use breaker_tests::*;
use nix::libc::ETIMEDOUT;

use crate::{A, B, alone_and_guarded, discovering};

#[test]
fn an_unlisted_address_gets_a_circuit_once_its_handshakes_time_out() {
    let lab = Lab::new();
    let (_a, _b) = (Server::start(A), Server::start(B));
    let agent = lab.agent(&discovering("reset_timeout = 4", ""));
    assert_eq!(lab.dial(B), Dial::Connected);
    lab.fail(A, 3);
    agent.await_address(A, "open");
    assert_eq!((lab.dial(A), lab.dial(B)), (Dial::Refused, Dial::Connected));
    assert_eq!(agent.addresses().len(), 1, "a healthy address costs no circuit");
    assert_eq!(
        agent.metric("breaker_rejections_total", &["upstream=(discovered)", "layer=connect"]),
        1.0
    );

    lab.heal(A);
    until("a client gets through", || lab.dial(A) == Dial::Connected);
    agent.await_address(A, "closed");
}

#[test]
fn without_discovery_an_unlisted_address_is_left_alone() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[B], "failure_threshold = 1", ""));
    lab.fail(A, 3);
    assert_eq!((lab.dial(A), agent.address(A).is_null()), (Dial::Hung, true));
}

#[test]
fn a_loop_that_waits_for_a_port_is_never_locked_out() {
    let lab = Lab::new();
    let agent = lab.agent(&discovering("reset_timeout = 3600", ""));
    lab.fail(A, 1);
    agent.await_address(A, "closed");
    lab.heal(A);
    assert!((0..50).all(|_| lab.dial(A) == Dial::Refused));
    let _server = Server::start(A);
    assert_eq!(lab.dial(A), Dial::Connected);
    assert_eq!(agent.address(A)["state"], "closed");
}

#[test]
fn dns_link_local_the_kubernetes_api_and_never_refuse_are_spared() {
    let lab = Lab::new();
    let (api, listed) = ("192.0.2.1:443", "203.0.113.7:80");
    let spared = ["192.0.2.10:53", "169.254.7.7:80", api, listed, "192.0.2.20:8443"];
    let kernel = format!(
        "never_refuse = ['203.0.113.0/24', '192.0.2.0/24:8443']\n[upstreams.web]\nendpoints = ['{listed}']"
    );
    let variables = [("KUBERNETES_SERVICE_HOST", "192.0.2.1"), ("KUBERNETES_SERVICE_PORT", "443")];
    let config = discovering("failure_threshold = 1\nreset_timeout = 3600", &kernel);
    let agent = lab.agent_with(&config, Launch::Usual, |command| _ = command.envs(variables));
    together(spared.len(), |index| lab.fail(spared[index], 1));
    lab.fail(A, 1);
    agent.await_address(A, "open");
    assert_eq!(together(spared.len(), |index| lab.dial(spared[index])), [Dial::Hung; 5]);
    assert_eq!(
        (&agent.address(listed)["state"], &agent.address(listed)["refusing"]),
        (&"open".into(), &false.into())
    );
    assert_eq!(run(&mut agent.command(&["force", "open", api])).0, 1);
}

#[test]
fn waiting_handshakes_are_released_and_established_connections_stay() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent =
        lab.agent(&discovering("connect_timeout = 0.5\nreset_timeout = 3600\nrecheck = false", ""));
    let mut established = Http::over(lab.connect(A, PATIENCE).unwrap(), false);
    lab.black_hole(A);
    // Left alone they would wait for two minutes, and so outlast their own limit, with another errno.
    for (dial, waited) in together(2, |_| lab.dial_blocking(A)) {
        assert_eq!(dial, Dial::Failed(ETIMEDOUT));
        assert!((ms(1_500)..PATIENCE).contains(&waited), "it was cut after {waited:?}");
    }
    lab.heal(A);
    assert_eq!(
        (agent.address(A)["state"].as_str(), established.request("GET", "/", &[], "").status),
        (Some("open"), 200)
    );
}

#[test]
fn a_released_handshake_that_is_answered_after_all_keeps_its_own_timeout() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&Lab::direct(&[A], "connect_timeout = 0.1", ""));
    let socket = lab.socket(false, false);
    socket.set_tcp_user_timeout(Some(ms(77_000))).unwrap();
    socket.set_nonblocking(true).unwrap();
    // Only the first SYN is dropped. The second finds the circuit open, and is answered.
    sh(
        "nft 'table inet once { chain c { type filter hook input priority 0; tcp dport 80 quota until 61 bytes drop; }; }'",
    );
    _ = socket.connect(&address(A).into());
    agent.cli(&["force", "open", A]);
    until("it is connected", || socket.peer_addr().is_ok());
    assert_eq!(socket.tcp_user_timeout().unwrap(), Some(ms(77_000)));
}

#[test]
fn a_handshake_is_not_cut_before_it_has_itself_waited_long_enough() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&Lab::direct(&[A], "connect_timeout = 60", ""));
    lab.black_hole(A);
    let dials = together(2, |index| {
        if index == 0 {
            lab.await_waiting_handshake();
            agent.cli(&["force", "open", A]);
            std::thread::sleep(ms(1_500));
            lab.heal(A);
        }
        lab.dial_blocking(A).0
    });
    assert_eq!(dials, [Dial::Refused, Dial::Connected]);
}

#[test]
fn with_no_config_a_lone_curl_at_a_black_hole_fails_long_before_the_kernel_gives_up() {
    let lab = Lab::new();
    lab.black_hole(A);
    let (code, _, errors) =
        run(lab.exec(None).args(["curl", "-sS", "--max-time", "60", "http://192.0.2.10/"]));
    assert_eq!(code, 28);
    assert_contains!(errors, "Failed to connect");
    assert_contains!(errors, "5 failures in a row, last: connect timeout");
}

#[test]
fn a_test_that_times_out_on_its_own_loopback_listener_is_never_refused() {
    let targets = ["127.0.0.1:8080", "127.9.9.9:8080", "[::1]:8080", "[::ffff:127.0.0.1]:8081"];
    let dials = alone_and_guarded(&discovering("reset_timeout = 3600", ""), |lab| {
        Firewall::with("tcp dport 8080-8081 drop");
        together(targets.len(), |index| [(); 8].map(|()| lab.dial(targets[index])))
    });
    assert_eq!(dials, [[[Dial::Hung; 8]; 4]; 2]);
}

#[test]
fn a_listed_loopback_endpoint_is_guarded_beside_discovery() {
    let (lab, listed) = (Lab::new(), "127.0.0.1:8080");
    let upstream = format!("[upstreams.web]\nendpoints = ['{listed}']");
    let agent = lab.agent(&discovering("reset_timeout = 3600", &upstream));
    lab.fail(listed, 3);
    agent.await_address(listed, "open");
    assert_eq!(lab.dial(listed), Dial::Refused);
}

#[test]
fn a_local_listener_lets_nobody_by_to_a_dead_remote_address_with_its_port() {
    let (lab, remote) = (Lab::new(), "10.9.1.2:8080");
    let host = Host::behind_gateway("veth", 1);
    host.run(|| lab.black_hole(remote));
    let agent = lab.agent(&discovering("reset_timeout = 3600", ""));
    assert_eq!(together(3, |_| lab.dial(remote)), [Dial::Hung; 3]);
    agent.await_address(remote, "open");
    let _local = Server::start("0.0.0.0:8080");
    assert_eq!([(); 5].map(|()| lab.dial(remote)), [Dial::Refused; 5]);
}

/// Not run under emulation, where it would take minutes.
mod scan {
    use super::*;

    #[test]
    fn waiting_clients_are_released_in_time_beside_4_000_dead_addresses() {
        let lab = Lab::new();
        let policy = "failure_threshold = 1\nconnect_timeout = 0.1\nreset_timeout = 3600";
        let agent = lab.agent_with(&discovering(policy, ""), Launch::Root, |_| {});
        Firewall::with("ip daddr 192.0.2.0/24 drop");
        for first in (1_000..5_000).step_by(200) {
            let dial = |port: u16| {
                let socket = lab.socket(false, false);
                socket.set_nonblocking(true).unwrap();
                _ = socket.connect(&SocketAddr::from(([192, 0, 2, 9], port)).into());
                socket
            };
            let _pending: Vec<_> = (first..first + 200).map(dial).collect();
            std::thread::sleep(ms(120));
        }
        until("they are known", || agent.metric("breaker_discovered_addresses", &[]) >= 3_900.0);

        // Each client is due after 6 s, and a round of dials to all the addresses takes 40 s.
        agent.reload(&discovering("reset_timeout = 3600\nstall_timeout = 6", ""));
        let (vanished, frozen) = ("203.0.113.2:80", "203.0.113.3:443");
        let (server, _frozen) =
            (Echo::start(vanished), std::net::TcpListener::bind(frozen).unwrap());
        Firewall::with("ip daddr 203.0.113.2 tcp flags & psh == psh drop");
        let curl = |url: &str| Process::quiet(lab.guarded("curl").arg(url));
        let mut clients = [A, vanished, &format!("https://{frozen}")].map(curl);
        until("one has connected", || server.connections() == 1);
        lab.black_hole(vanished);
        until_within(ms(15_000), "all three end", || clients.iter_mut().all(Process::has_ended));
    }

    #[test]
    fn a_scan_of_100_000_dead_addresses_evicts_no_upstream_and_adds_no_label() {
        let lab = Lab::new();
        let _server = Server::start(A);
        let listed = format!("[upstreams.web]\nendpoints = ['{A}']");
        let agent = lab.agent(&discovering(
            "failure_threshold = 1\nconnect_timeout = 0.001\nreset_timeout = 3600\nrecheck = false",
            &listed,
        ));
        sh(
            "ip route add local 198.18.0.0/15 dev lo
             nft 'table inet scan { chain c { type filter hook input priority 0; ip daddr 198.18.0.0/15 drop; }; }'",
        );
        lab.fail(A, 1);
        lab.heal(A);
        agent.await_state(0, "open");
        let series = || get(Agent::ADMIN, "/metrics").text().lines().count();
        let before = series();

        for batch in 0..500 {
            let dial = |index: u32| {
                let socket = lab.socket(false, false);
                socket.set_nonblocking(true).unwrap();
                _ = socket.connect(
                    &SocketAddr::from((Ipv4Addr::from(0xc612_0001 + batch * 200 + index), 80))
                        .into(),
                );
                socket
            };
            let _pending: Vec<_> = (0..200).map(dial).collect();
            std::thread::sleep(ms(2));
        }
        until("the table is full", || agent.metric("breaker_discovered_addresses", &[]) == 4096.0);
        assert_eq!((agent.metric("breaker_map_entries", &[]), series()), (4097.0, before));
        assert_eq!((agent.state(0).as_str(), lab.dial(A)), ("open", Dial::Refused));
        assert!(agent.log().lines().count() < 2_000, "the log is bounded too");
    }
}
