//! What the cgroup hooks refuse, see, and leave alone.

use std::{
    fs::File,
    net::{TcpListener, TcpStream, UdpSocket},
};

use aya::programs::{CgroupAttachMode, CgroupSockAddr};
use breaker_tests::*;
use nix::{
    libc::{EINPROGRESS, ETIMEDOUT},
    sys::signal::Signal,
};

use crate::{A, B};

/// With neither a trial nor a recheck, an open circuit stays open.
const LONG_WAIT: &str = "reset_timeout = 3600\nrecheck = false";

/// A server that is up again, behind a circuit that stays open. Only the hook can refuse it.
fn open_circuit(lab: &Lab, target: &str, how: Launch) -> (Agent, Server) {
    let server = Server::start(target);
    let agent = lab.agent_with(&Lab::direct(&[target], LONG_WAIT, ""), how, |_| {});
    lab.fail(target, 3);
    agent.await_state(0, "open");
    lab.heal(target);
    (agent, server)
}

fn trips_refuses_and_recovers(how: Launch) {
    let lab = Lab::new();
    let server = Server::start(A);
    let agent = lab.agent_with(
        &Lab::proxied(&[&server.url], "reset_timeout = 4\nrecheck = false", ""),
        how,
        |_| {},
    );
    assert_eq!(lab.dial(A), Dial::Connected);

    lab.fail(A, 3);
    agent.await_state(0, "open");
    assert_eq!(lab.dial(A), Dial::Refused);
    let reply = proxy_get("/");
    assert_eq!(
        (reply.status, reply.header("proxy-status")),
        (503, "breaker-agent; error=destination_unavailable")
    );
    assert_contains!(reply.text(), "3 failures in a row");
    assert_eq!(agent.metric("breaker_rejections_total", &["upstream=web", "layer=connect"]), 1.0);
    assert_eq!(agent.metric("breaker_state", &["upstream=web"]), 1.0);
    assert_eq!(
        (get(Agent::ADMIN, "/healthz").status, get(Agent::ADMIN, "/readyz").status),
        (200, 200)
    );

    lab.heal(A);
    agent.await_state(0, "half_open");
    assert_eq!(lab.dial(A), Dial::Connected);
    agent.await_state(0, "closed");
    assert_eq!(proxy_get("/").status, 200);
    agent.await_log("1 trial passed");
    assert_eq!(
        agent.log().lines().filter(|line| line.contains(&format!("circuit=\"{A}\""))).count(),
        3
    );
}

#[test]
fn a_dead_upstream_trips_is_refused_and_recovers() {
    trips_refuses_and_recovers(Launch::Usual);
}

#[test]
fn a_sidecar_in_the_guarded_cgroup_and_a_pid_namespace_does_the_same() {
    trips_refuses_and_recovers(Launch::Sidecar);
}

#[test]
fn the_agents_own_sockets_are_neither_refused_nor_observed() {
    let lab = Lab::new();
    let agent = lab.agent_with(
        &Lab::direct(&[A], LONG_WAIT, "probe = { interval = 0.1 }"),
        Launch::Sidecar,
        |_| {},
    );
    agent.await_state(0, "open");
    assert_eq!(
        agent.address(A)["state"],
        "closed",
        "the probes' resets were not taken for a client's"
    );
    assert_eq!(agent.address(A)["refusing"], true);

    let _server = Server::start(A);
    agent.await_state(0, "closed");
    assert_eq!(agent.metric("breaker_rejections_total", &["layer=connect"]), 0.0);
}

#[test]
fn blocking_non_blocking_and_mapped_connects_all_get_errno_111() {
    let lab = Lab::new();
    let (agent, server) = open_circuit(&lab, A, Launch::Usual);
    assert_eq!(lab.dial_blocking(A).0, Dial::Refused);
    assert_eq!(lab.dial(A), Dial::Refused);
    assert_eq!(lab.dial("[::ffff:192.0.2.10]:80"), Dial::Refused);
    assert_eq!((agent.address(A)["refused"].as_u64(), server.connections()), (Some(3), 0));
}

#[test]
fn ipv6_is_refused_too() {
    let lab = Lab::new();
    let _open = open_circuit(&lab, "[2001:db8::1]:80", Launch::Usual);
    let _neighbour = Server::start("[2001:db8::2]:80");
    assert_eq!(
        (lab.dial("[2001:db8::1]:80"), lab.dial("[2001:db8::2]:80")),
        (Dial::Refused, Dial::Connected)
    );
}

#[test]
fn udp_other_ports_other_cgroups_and_established_connections_are_untouched() {
    let lab = Lab::new();
    let (_server, _other_port) = (Server::start(A), Server::start("192.0.2.10:81"));
    let agent = lab.agent(&Lab::direct(&[A], LONG_WAIT, ""));
    let mut established = Http::over(lab.connect(A, PATIENCE).unwrap(), false);
    agent.cli(&["force", "open", A]);
    assert_eq!(lab.dial(A), Dial::Refused);

    assert_eq!(established.request("GET", "/", &[], "").status, 200);
    assert_eq!(lab.dial("192.0.2.10:81"), Dial::Connected);
    assert!(TcpStream::connect(A).is_ok(), "this process is in another cgroup");
    let (receiver, sender) = (UdpSocket::bind(A).unwrap(), lab.socket(false, true));
    sender.connect(&address(A).into()).unwrap();
    sender.send(b"udp").unwrap();
    assert_eq!(receiver.recv(&mut [0; 8]).unwrap(), 3);
}

#[test]
fn loopback_means_the_agents_own_network_namespace() {
    let lab = Lab::new();
    let _open = open_circuit(&lab, "127.0.0.1:8080", Launch::Usual);
    assert_eq!(
        (lab.dial("127.0.0.1:8080"), lab.dial("0.0.0.0:8080")),
        (Dial::Refused, Dial::Refused)
    );
    let (code, page, _) = Host::isolated().run(|| {
        let _server = Server::start("127.0.0.1:8080");
        run(lab.guarded("curl").args(["-sS", "http://127.0.0.1:8080/"]))
    });
    assert_eq!((code, page.as_str()), (0, "127.0.0.1:8080"));
}

#[test]
fn handshakes_are_told_apart_by_how_they_end() {
    let lab = Lab::new();
    let targets =
        ["192.0.2.1:1", "192.0.2.2:1", "192.0.2.3:1", "192.0.2.4:1", "192.0.2.5:1", "192.0.2.6:1"];
    let [reset, icmp, blocking_icmp, timed_out, abandoned, cancelled] = targets;
    let policy = "failure_threshold = 1\nconnect_timeout = 60\nreset_timeout = 3600";
    // Reading a socket's error queue takes CAP_PERFMON.
    let agent = lab.agent_with(&Lab::direct(&targets, policy, ""), Launch::Root, |_| {});
    [icmp, blocking_icmp].iter().for_each(|target| lab.reject(target));
    [timed_out, abandoned, cancelled].iter().for_each(|target| lab.black_hole(target));

    assert_eq!(Dial::of(lab.connect(cancelled, ms(20))), Dial::Hung);
    assert_eq!(
        [lab.dial(reset), lab.dial(icmp), lab.dial_blocking(blocking_icmp).0],
        [Dial::Refused; 3]
    );
    assert_eq!(lab.dial(abandoned), Dial::Hung);
    let impatient = lab.socket(false, false);
    impatient.set_tcp_user_timeout(Some(ms(1200))).unwrap();
    assert_eq!(Dial::of(impatient.connect(&address(timed_out).into())), Dial::Failed(ETIMEDOUT));

    let endings = [
        (reset, "reset"),
        (icmp, "ICMP"),
        (blocking_icmp, "ICMP"),
        (timed_out, "connect timeout"),
        (abandoned, "abandoned"),
    ];
    for (target, ending) in endings {
        agent.await_address(target, "open");
        assert_contains!(agent.address(target)["reason"].as_str().unwrap(), ending);
    }
    assert_eq!(
        agent.address(cancelled)["state"],
        "closed",
        "a client that gives up at once says nothing"
    );
}

#[test]
fn a_success_between_failures_resets_the_streak() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], LONG_WAIT, ""));
    for _ in 0..3 {
        assert_eq!([lab.dial(A), lab.dial(A)], [Dial::Refused; 2]);
        let _listener = TcpListener::bind(A).unwrap();
        assert_eq!(lab.dial(A), Dial::Connected);
    }
    until("all six resets are counted", || {
        agent.metric("breaker_handshake_failures_total", &["upstream=web"]) == 6.0
    });
    assert_eq!(agent.state(0), "closed");
    (0..3).for_each(|_| _ = lab.dial(A));
    agent.await_state(0, "open");
}

#[test]
fn of_twenty_callers_in_half_open_one_hangs_and_nineteen_are_refused() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "connect_timeout = 30", ""));
    lab.fail(A, 3);
    agent.await_state(0, "half_open");
    let sockets: Vec<_> = (0..20).map(|_| lab.socket(false, false)).collect();
    let dials =
        together(20, |index| Dial::of(sockets[index].connect_timeout(&address(A).into(), ms(800))));
    let count = |wanted| dials.iter().filter(|&&dial| dial == wanted).count();
    assert_eq!((count(Dial::Hung), count(Dial::Refused)), (1, 19));
}

#[test]
fn a_trial_that_is_cancelled_or_hangs_does_not_block_recovery() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&Lab::direct(&[A], "reset_timeout = 1\nconnect_timeout = 1.5", ""));
    lab.fail(A, 3);
    agent.await_state(0, "half_open");
    assert_eq!(Dial::of(lab.connect(A, ms(20))), Dial::Hung);

    let hanging = lab.socket(false, false);
    hanging.set_nonblocking(true).unwrap();
    until("the slot is free again", || {
        // A refusal by a rewrite comes as the socket's error.
        Dial::of(hanging.connect(&address(A).into())) == Dial::Failed(EINPROGRESS)
            && hanging.take_error().unwrap().is_none()
    });
    agent.await_log("the trial failed: connect timeout");
    lab.heal(A);
    until("a client gets through", || lab.dial(A) == Dial::Connected);
    agent.await_state(0, "closed");
}

#[test]
fn refused_connects_do_not_lengthen_the_wait() {
    let lab = Lab::new();
    let (agent, _server) = open_circuit(&lab, A, Launch::Usual);
    let before = agent.address(A);
    assert!((0..100).all(|_| lab.dial(A) == Dial::Refused));
    let after = agent.address(A);
    assert!(after["retry_in_ms"].as_u64() < before["retry_in_ms"].as_u64());
    assert_eq!((after["refused"].as_u64(), &after["reason"]), (Some(100), &before["reason"]));
}

#[test]
fn one_lone_curl_trips_the_circuit_and_is_released() {
    let lab = Lab::new();
    let agent = lab.agent(&Lab::direct(&[A], "connect_timeout = 0.5\nreset_timeout = 3600", ""));
    lab.black_hole(A);
    let (code, _, errors) =
        run(lab.guarded("curl").args(["-sS", "--max-time", "60", "http://192.0.2.10/"]));
    assert_eq!(code, 28);
    assert_contains!(errors, "Failed to connect");
    assert_eq!(
        agent.endpoint(0)["reason"],
        format!("address {A}: 3 failures in a row, last: connect timeout")
    );
}

#[test]
fn a_pending_handshake_does_not_count_once_another_has_succeeded() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&Lab::direct(&[A], "failure_threshold = 1\nconnect_timeout = 2.5", ""));
    sh(
        "nft 'table inet unlucky { chain c { type filter hook input priority 0; tcp sport 5555 drop; }; }'",
    );
    let unlucky = lab.socket(false, false);
    unlucky.bind(&address("0.0.0.0:5555").into()).unwrap();
    let dials = together(2, |index| match index {
        0 => Dial::of(unlucky.connect_timeout(&address(A).into(), ms(4000))),
        _ => (0..10).map(|_| (std::thread::sleep(ms(100)), lab.dial(A)).1).last().unwrap(),
    });
    drop(unlucky);
    assert_eq!(dials, [Dial::Hung, Dial::Connected]);
    assert_eq!(agent.metric("breaker_transitions_total", &[]), 0.0);
}

#[test]
fn disabled_it_counts_what_it_would_refuse_and_how_much_of_that_wrongly() {
    let lab = Lab::new();
    let _server = Server::start(A);
    let agent = lab.agent(&Lab::direct(&[A], "enabled = false\nreset_timeout = 3600", ""));
    lab.fail(A, 3);
    agent.await_state(0, "open");
    assert_eq!(
        Dial::of(lab.connect(A, ms(1500))),
        Dial::Hung,
        "it is neither refused nor released"
    );
    lab.heal(A);
    assert_eq!(lab.dial(A), Dial::Connected);
    let counts = ["rejections", "would_reject", "would_reject_wrongly"]
        .map(|name| agent.metric(&format!("breaker_{name}_total"), &["layer=connect"]));
    assert_eq!((counts, agent.metric("breaker_enforcing", &[])), ([0.0, 2.0, 1.0], 0.0));
}

#[test]
fn after_sigkill_connects_pass() {
    let lab = Lab::new();
    let (mut agent, _server) = open_circuit(&lab, A, Launch::Usual);
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.process.signal(Signal::SIGKILL);
    agent.process.wait();
    assert_eq!(lab.dial(A), Dial::Connected);
}

#[test]
fn a_frozen_agent_loses_its_lease_and_regains_it() {
    let lab = Lab::new();
    let (agent, _server) = open_circuit(&lab, A, Launch::Usual);
    agent.process.signal(Signal::SIGSTOP);
    assert_eq!(lab.dial(A), Dial::Refused);
    std::thread::sleep(ms(5000));
    assert_eq!(lab.dial(A), Dial::Connected, "the promise is five seconds");
    agent.process.signal(Signal::SIGCONT);
    until("it refuses again", || lab.dial(A) == Dial::Refused);
}

#[test]
fn another_program_on_the_same_hook_keeps_working() {
    let lab = Lab::new();
    let (_a, _b) = (Server::start(A), Server::start(B));
    let mut other = crate::xdp::object_refusing(B, |_, _| {});
    let doctor = succeed(lab.launch(Launch::Root).arg("doctor"));
    let name = if doctor.contains("refuses by errno") { "connect4" } else { "connect4_legacy" };
    let program: &mut CgroupSockAddr = other.program_mut(name).unwrap().try_into().unwrap();
    program.load().unwrap();
    program.attach(File::open(&lab.guarded).unwrap(), CgroupAttachMode::Single).unwrap();

    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    agent.cli(&["force", "open", A]);
    assert_eq!((lab.dial(A), lab.dial(B)), (Dial::Refused, Dial::Refused));
    drop(agent);
    assert_eq!((lab.dial(A), lab.dial(B)), (Dial::Connected, Dial::Refused));
}

#[test]
fn the_hooks_debug_lines_reach_the_log() {
    let lab = Lab::new();
    let agent = lab.agent_with(&Lab::direct(&[A], "", ""), Launch::Root, |command| {
        _ = command.args(["--log-level", "debug"])
    });
    agent.cli(&["force", "open", A]);
    assert_eq!(lab.dial(A), Dial::Refused);
    agent.await_log("refused a connection to port 80");
}
