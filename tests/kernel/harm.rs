//! Healthy traffic that looks like an outage. None of it may be refused or cut.

use std::{
    net::{Shutdown, TcpListener, TcpStream},
    os::fd::AsRawFd,
    process::Command,
    thread::sleep,
};

use breaker_tests::*;
use nix::{
    libc,
    sys::socket::{NetlinkAddr, bind},
};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use crate::{A, B, discovering};

/// The agent's own dials would hide a circuit that had opened by mistake.
const NO_RECOVERY: &str = "reset_timeout = 3600\nrecheck = false";

/// The same policy for a listed address and for a discovered one.
fn listed_and_discovered() -> [String; 2] {
    [Lab::direct(&[A], NO_RECOVERY, ""), discovering(NO_RECOVERY, "")]
}

/// Runs a crowd of blocking clients alone and under `exec`. All must connect both times.
fn crowd_gets_through(size: usize, outage: impl Fn(&Lab, &mut dyn FnMut()) + Sync) {
    together(2, |index| {
        let (lab, mut crowd) = (Lab::new(), None);
        let mut command = if index == 0 { lab.guarded("env") } else { lab.exec(None) };
        command.arg(Lab::program()).args(["crowd", A, &size.to_string()]);
        outage(&lab, &mut || {
            crowd = Some(Process::spawn(&mut command));
            lab.await_waiting_handshake();
        });
        assert!(crowd.unwrap().wait().success(), "{command:?}");
    });
}

fn outage_of(millis: u64) -> impl Fn(&Lab, &mut dyn FnMut()) {
    move |lab, start| {
        let listener = TcpListener::bind(A).unwrap();
        lab.black_hole(A);
        start();
        sleep(ms(millis));
        lab.heal(A);
        std::thread::spawn(move || listener.incoming().take(100).count());
    }
}

#[test]
fn a_crowd_outlasts_a_short_outage() {
    crowd_gets_through(20, outage_of(3_300));
}

#[test]
fn a_crowd_outlasts_an_outage_that_ends_between_its_last_two_syns() {
    crowd_gets_through(100, outage_of(8_000));
}

#[test]
fn a_crowd_outlasts_a_full_backlog() {
    crowd_gets_through(30, |_, start| {
        let listener = listener_with_full_backlog(A);
        start();
        sleep(ms(3_500));
        listener.listen(128).unwrap();
        std::thread::spawn(move || (0..31).for_each(|_| _ = listener.accept()));
    });
}

fn listener_with_full_backlog(at: &str) -> Socket {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.set_reuse_address(true).unwrap();
    listener.bind(&address(at).into()).and_then(|()| listener.listen(0)).unwrap();
    TcpStream::connect(at).unwrap();
    listener
}

#[test]
fn a_link_that_is_slower_than_connect_timeout_stays_usable() {
    let lab = Lab::new();
    let (_link, _server) = (Link::new(ms(2_200), 0.0), Server::start(Link::NEAR));
    let agent = lab.agent(&discovering(NO_RECOVERY, ""));
    assert_eq!(together(10, |_| lab.dial_blocking(Link::FAR).0), [Dial::Connected; 10]);
    assert!(!agent.log().contains("circuit opened"));

    // Impatient clients open it. Its trial counts as failed after 2 s, and then completes.
    agent.reload(&discovering("recheck = false", ""));
    assert_eq!(together(3, |_| lab.dial(Link::FAR)), [Dial::Hung; 3]);
    agent.await_address(Link::FAR, "half_open");
    assert_eq!(lab.dial_blocking(Link::FAR).0, Dial::Connected);
    agent.await_log("a waiting handshake completed");
    assert_eq!(agent.address(Link::FAR)["state"], "closed");
}

fn start_connecting(socket: Socket, target: &str) -> Socket {
    socket.set_nonblocking(true).unwrap();
    assert_eq!(Dial::of(socket.connect(&address(target).into())), Dial::Failed(libc::EINPROGRESS));
    socket
}

#[test]
fn a_clients_own_ways_to_end_a_handshake_are_not_taken_for_icmp_errors() {
    let disconnect = |socket: Socket| {
        let unspecified = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
        // SAFETY: the address is as long as it is said to be.
        #[allow(unsafe_code)]
        let result = unsafe { libc::connect(socket.as_raw_fd(), &raw const unspecified, 16) };
        assert_eq!(result, 0);
    };
    let shut_down = |socket: Socket| _ = socket.shutdown(Shutdown::Both);
    let abort = |socket: Socket| socket.set_linger(Some(ms(0))).unwrap();
    count_for_nothing(Protocol::TCP, &[shut_down, disconnect, abort]);
}

#[test]
fn a_clients_own_close_of_an_mptcp_socket_is_not_taken_for_an_icmp_error() {
    count_for_nothing(Protocol::MPTCP, &[drop]);
}

fn count_for_nothing(protocol: Protocol, ways: &[fn(Socket)]) {
    for how in [Launch::Root, Launch::TwoCapabilities] {
        let lab = Lab::new();
        let agent = lab.agent_with(&Lab::direct(&[A], NO_RECOVERY, ""), how, |_| {});
        lab.black_hole(A);
        for (way, end) in ways.iter().enumerate() {
            for _ in 0..5 {
                let socket = lab.sockets().make_any(Domain::IPV4, Type::STREAM, protocol);
                let socket = start_connecting(socket, A);
                sleep(ms(20));
                end(socket);
            }
            assert_eq!(agent.metric("breaker_handshake_failures_total", &[]), 0.0, "{how:?} {way}");
        }
    }
}

#[test]
fn five_lost_handshakes_among_a_hundred_trip_nothing() {
    for config in listed_and_discovered() {
        let lab = Lab::new();
        let (_server, agent) = (Server::start(A), lab.agent(&config));
        sh(
            "nft 'table inet unlucky { chain c { type filter hook input priority 0; tcp sport 5550-5554 drop; }; }'",
        );
        let lost = (5550..5555).map(|port| {
            let socket = lab.socket(false, false);
            socket.bind(&address(&format!("0.0.0.0:{port}")).into()).unwrap();
            start_connecting(socket, A)
        });
        let lost: Vec<_> = lost.collect();
        assert!((0..95).all(|_| lab.dial(A) == Dial::Connected));
        sleep(ms(600));
        drop(lost);
        assert_eq!(agent.address(A)["state"], "closed");
        assert_eq!(lab.dial(A), Dial::Connected);
    }
}

#[test]
fn a_container_with_no_way_out_is_refused_alone() {
    for config in listed_and_discovered() {
        let lab = Lab::new();
        let (_server, agent) = (Server::start(A), lab.agent(&config));
        let container = Host::behind_gateway("inside", 1);
        sh(
            "nft 'table inet wall { chain c { type filter hook input priority 0; iifname inside tcp dport 80 drop; }; }'",
        );
        let sockets = container.run(|| Sockets::of(&lab.guarded));
        assert_eq!(together(3, |_| sockets.dial(A)), [Dial::Hung; 3]);
        agent.await_log("netns=");
        assert_eq!((sockets.dial(A), lab.dial(A)), (Dial::Refused, Dial::Connected));
        assert_contains!(agent.cli(&["status", A]), format!("{A} for network namespace"));

        // The reverse holds too, until an operator says otherwise.
        agent.cli(&["reset", A]);
        sh("nft delete table inet wall");
        lab.fail(A, 3);
        agent.await_address(A, "open");
        lab.heal(A);
        assert_eq!((lab.dial(A), sockets.dial(A)), (Dial::Refused, Dial::Connected));
        agent.cli(&["force", "open", A]);
        assert_eq!(sockets.dial(A), Dial::Refused);
    }
}

#[test]
fn a_socket_that_is_bound_to_a_dead_end_teaches_nothing() {
    let lab = Lab::new();
    let (_server, agent) = (Server::start(A), lab.agent(&Lab::direct(&[A], NO_RECOVERY, "")));
    sh("ip link add nowhere type veth peer name end; ip link set nowhere up; ip link set end up
        ip address add 10.8.0.1/24 dev nowhere
        nft 'table inet astray { chain c { type filter hook input priority 0; ip saddr 203.0.113.9 drop; meta mark 7 drop; }; }'");
    let ways: [fn(&Socket) -> std::io::Result<()>; 3] = [
        |socket| socket.bind(&SockAddr::from(address("203.0.113.9:0"))),
        |socket| socket.bind_device(Some(b"nowhere")),
        |socket| socket.set_mark(7),
    ];
    let dials = together(9, |index| {
        let socket = lab.socket(false, false);
        ways[index % 3](&socket).unwrap();
        Dial::of(socket.connect_timeout(&address(A).into(), ms(600)))
    });
    assert_eq!((dials, agent.state(0).as_str()), (vec![Dial::Hung; 9], "closed"));
}

#[test]
fn a_server_that_starts_on_a_local_port_that_timed_out_is_reachable_at_once() {
    for port in ["192.0.2.1:8080", "[2001:db8::1]:8080"] {
        let lab = Lab::new();
        let agent = lab.agent(&discovering(NO_RECOVERY, ""));
        let stuck = TcpListener::bind(port).unwrap();
        lab.fail(port, 6);
        agent.await_address(port, "open");
        lab.heal(port);
        assert_eq!(lab.dial(port), Dial::Refused, "it is still the listener that failed");
        stop_listening(stuck);
        let _server = Server::start(port);
        assert_eq!(together(10, |_| lab.dial(port)), [Dial::Connected; 10]);
        agent.await_address(port, "closed");
    }
}

#[test]
fn the_summary_names_never_refuse_which_lets_a_job_have_its_timeouts() {
    let lab = Lab::new();
    let _stuck = listener_with_full_backlog(A);
    let script = format!(
        "for i in 1 2 3 4 5; do curl -sm 0.7 {A} & done; wait; sleep 0.2; curl -sm 0.7 {A}"
    );
    let (code, _, errors) = run(lab.exec(None).args(["sh", "-c", &script]));
    assert_eq!(code, 7);
    assert_contains!(errors, format!("--never-refuse {A}"));
    let spared = ["exec", "--never-refuse", A, "--", "sh", "-c", &script];
    assert_eq!(run(lab.launch(Launch::Root).args(spared)), (28, String::new(), String::new()));
}

#[test]
fn two_runs_of_a_cron_job_are_no_quorum_and_a_quorum_needs_the_agents_own_dial_to_fail() {
    for (recheck, second) in [(false, "Job/backup-29971445"), (true, "Job/other")] {
        let lab = Lab::new();
        let (_server, node) = (Server::start(A), Node::new(&lab));
        let pods = [("a", "Job/backup-29971440"), ("b", second), ("c", "Job/web")];
        let [a, b, c] = pods.map(|(name, owner)| node.add_pod(name, owner));
        let agent = node.agent(&lab, &format!("reset_timeout = 3600\nrecheck = {recheck}"));
        until("they are enrolled", || agent.status()["pods"].as_array().unwrap().len() == 3);
        // This stands for a NetworkPolicy, which the agent's own dials are not subject to.
        sh(
            "nft 'table inet wall { chain c { type filter hook input priority 0; tcp sport 5000-5099 drop; }; }'",
        );
        let curl = |pod, ports| {
            run(Lab::command_in(pod, "curl").args(["-sm", "0.7", "--local-port", ports, A])).0
        };
        assert_eq!(together(6, |index| curl([&a, &b][index % 2], "5000-5099")), [28; 6]);
        assert_eq!([&a, &b, &c].map(|pod| curl(pod, "6000-6099")), [7, 7, 0]);
        assert!(!agent.log().contains("found it dead"));
    }
}

#[test]
fn a_recheck_closes_a_circuit_with_no_client_and_unseen_by_the_server_unless_it_is_turned_off() {
    let lab = Lab::new();
    let (listed, discovered) = (Server::start(A), Server::start(B));
    let config = |recheck: bool| {
        let upstream = format!(
            "[upstreams.web]\nendpoints = ['{A}']\n[circuit_breaker.overrides.web]\nrecheck = {recheck}"
        );
        discovering("reset_timeout = 3600", &upstream)
    };
    let agent = lab.agent(&config(false));
    for target in [A, B] {
        lab.fail(target, 3);
        agent.await_address(target, "open");
        lab.heal(target);
    }
    agent.await_address(B, "closed");
    assert_eq!(agent.address(B)["reason"], "the agent reached it");
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.reload(&config(true));
    agent.await_address(A, "closed");
    assert_eq!([listed.connections(), discovered.connections()], [0, 0]);
}

#[test]
fn a_client_that_retries_is_not_left_to_hang_as_a_trial_while_the_agents_dials_fail() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&discovering("reset_timeout = 7", ""));
    lab.fail(A, 3);
    agent.await_address(A, "open");
    sleep(ms(8_000));
    assert_eq!(lab.dial(A), Dial::Refused);
    lab.heal(A);
    agent.await_address(A, "closed");
}

#[test]
fn with_thousands_open_the_agent_dials_at_most_a_hundred_a_second() {
    let lab = Lab::new();
    let targets: Vec<_> = (1..=2_000).map(|port| format!("192.0.2.10:{}", 1_000 + port)).collect();
    let targets: Vec<_> = targets.iter().map(String::as_str).collect();
    let agent = lab.agent(&Lab::direct(
        &targets,
        "failure_threshold = 1\nreset_timeout = 3600\nrecheck = true",
        "",
    ));
    // All at once, their reports could overflow the ring buffer, or outlast the wait on a busy machine.
    for batch in targets.chunks(250) {
        batch.iter().for_each(|target| _ = lab.dial(target));
        agent.await_address(batch[249], "open");
    }
    let start = std::time::Instant::now();
    sh(
        "nft 'table inet count { chain c { type filter hook input priority 0; tcp flags == syn counter; }; }'",
    );
    sleep(ms(2_000));
    let dials: f64 = sh("nft list table inet count | grep -o 'packets [0-9]*' | cut -c9-")
        .trim()
        .parse()
        .unwrap();
    assert!(dials > 0.0 && dials <= start.elapsed().as_secs_f64() * 100.0 + 1.0, "{dials}");
}

#[test]
fn getsockopt_answers_the_same_for_every_option_and_buffer_size() {
    let lab = Lab::new();
    let _agent = lab.agent(&Lab::direct(&[A], "", ""));
    let ask = |socket: &Socket, level, option, mut length: libc::socklen_t| {
        let mut buffer = vec![0_u8; 8192];
        // SAFETY: `buffer` is at least `length` bytes long.
        #[allow(unsafe_code)]
        let result = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                level,
                option,
                buffer.as_mut_ptr().cast(),
                &raw mut length,
            )
        };
        (nix::errno::Errno::result(result), length)
    };
    let levels = [libc::SOL_SOCKET, libc::SOL_IP, libc::SOL_IPV6, libc::SOL_TCP, libc::SOL_NETLINK];
    let unguarded = Sockets::of(&lab.cgroup.join("agent"));
    let (stream, datagram, netlink) = (Type::STREAM, Type::DGRAM, libc::AF_NETLINK.into());
    for (domain, style) in [
        (Domain::IPV4, stream),
        (Domain::IPV6, datagram),
        (Domain::UNIX, stream),
        (netlink, datagram),
    ] {
        let sockets = [lab.sockets(), &unguarded].map(|it| it.make_any(domain, style, 0.into()));
        // A netlink socket in a group answers with a length that exceeds a short buffer's.
        for socket in sockets.iter().filter(|_| domain == netlink) {
            bind(socket.as_raw_fd(), &NetlinkAddr::new(0, 1)).unwrap();
        }
        for (level, option) in
            levels.into_iter().flat_map(|level| (0..90).map(move |it| (level, it)))
        {
            for length in [0, 1, 2, 3, 4, 8, 64, 4096, 8192] {
                let [ours, theirs] = sockets.each_ref().map(|it| ask(it, level, option, length));
                assert_eq!(ours, theirs, "level {level}, option {option}, {length} bytes");
            }
        }
    }
}

#[test]
fn in_a_time_namespace_the_lease_and_the_waits_are_right() {
    for offset in ["86400", "-20"] {
        let lab = Lab::new();
        let _server = Server::start(A);
        let config =
            lab.write("job.toml", Lab::direct(&[A], "reset_timeout = 2\nrecheck = false", ""));
        let script = format!(
            "for i in 1 2 3; do curl -sm 0.7 {A} & done; wait; nft flush ruleset
             curl -s {A}; echo $?; sleep 2.2; curl -s {A}"
        );
        lab.black_hole(A);
        let mut command: Command = lab.guarded("unshare");
        command.args(["--time", "--fork", "--monotonic", offset]).arg(&lab.binary);
        command.args(["exec", "--config"]).arg(config).args(["--", "sh", "-c", &script]);
        assert_eq!(run(&mut command).1, format!("7\n{A}"), "{offset}");
    }
}

#[test]
fn the_kubernetes_api_is_spared_when_it_is_given_by_name() {
    let lab = Lab::new();
    lab.write("hosts", "192.0.2.10 api.example.com\n");
    let variables =
        [("KUBERNETES_SERVICE_HOST", "API.example.com"), ("KUBERNETES_SERVICE_PORT", "80")];
    let agent =
        lab.agent_with(&discovering(NO_RECOVERY, ""), Launch::Usual, |it| _ = it.envs(variables));
    [A, B].into_iter().for_each(|target| lab.fail(target, 3));
    agent.await_address(B, "open");
    assert_eq!(lab.dial(A), Dial::Hung);
}

#[test]
fn a_name_shows_open_though_its_ipv6_address_has_no_route() {
    let lab = Lab::new();
    lab.write("hosts", "192.0.2.10 web.example.com\n2001:db8:dead::1 web.example.com\n");
    let agent = lab.agent(&Lab::direct(&["web.example.com:80"], NO_RECOVERY, ""));
    lab.fail(A, 3);
    agent.await_state(0, "open");
    sh("ip address add 2001:db8:dead::1/128 dev lo");
    agent.await_state(0, "closed");
}
