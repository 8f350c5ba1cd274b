//! Refusing as a kernel before 6.1 has to. On a newer one, these tests ask for that way.

use breaker_tests::*;
use nix::libc::ETIMEDOUT;

use crate::A;

const SIX: &str = "[2001:db8::1]:80";
const BY_REWRITE: (&str, &str) = ("BREAKER_REFUSE_BY", "rewrite");
const DROP_LOOPBACK: &str =
    "nft 'table inet strict { chain c { type filter hook input priority 0; tcp dport 0 drop; }; }'";

fn agent_refusing(lab: &Lab, targets: &[&str]) -> Agent {
    let agent = lab.agent_with(&Lab::direct(targets, "", ""), Launch::Usual, |command| {
        command.envs([BY_REWRITE]);
    });
    targets.iter().for_each(|target| _ = agent.cli(&["force", "open", target]));
    agent
}

#[test]
fn every_kind_of_connect_gets_errno_111_and_a_refused_socket_can_be_used_again() {
    let lab = Lab::new();
    let servers = [A, SIX, "192.0.2.11:80"].map(Server::start);
    let agent = agent_refusing(&lab, &[A, SIX]);
    for target in [A, SIX, "[::ffff:192.0.2.10]:80"] {
        assert_eq!([lab.dial(target), lab.dial_blocking(target).0], [Dial::Refused; 2], "{target}");
    }
    assert_eq!((agent.address(A)["refused"].as_u64(), servers[0].connections()), (Some(4), 0));
    let socket = lab.socket(false, false);
    let dials =
        [A, "192.0.2.11:80"].map(|target| Dial::of(socket.connect(&address(target).into())));
    assert_eq!(dials, [Dial::Refused, Dial::Connected]);
}

#[test]
fn a_socket_that_is_bound_to_a_device_goes_by() {
    let (lab, host) = (Lab::new(), Host::behind_gateway("far", 1));
    let target = "[fd09:1::2]:80";
    let _server = host.run(|| Server::start(target));
    let _agent = agent_refusing(&lab, &[target]);
    let socket = lab.socket(true, false);
    socket.bind_device(Some(b"far")).unwrap();
    assert_eq!(
        Dial::of(socket.connect_timeout(&address(target).into(), PATIENCE)),
        Dial::Connected
    );
    assert_eq!(lab.dial(target), Dial::Refused);
}

#[test]
fn with_no_ipv6_loopback_ipv6_goes_by_and_ipv4_is_still_refused() {
    let lab = Lab::new();
    let _servers = [A, SIX].map(Server::start);
    sh("ip address del ::1/128 dev lo");
    let _agent = agent_refusing(&lab, &[A, SIX]);
    assert_eq!([lab.dial(SIX), lab.dial(A)], [Dial::Connected, Dial::Refused]);
}

#[test]
fn behind_a_firewall_that_drops_loopback_all_goes_by_until_it_is_opened() {
    let lab = Lab::new();
    let _server = Server::start(A);
    sh(DROP_LOOPBACK);
    let agent = agent_refusing(&lab, &[A]);
    assert_eq!(lab.dial(A), Dial::Connected);
    assert_contains!(agent.status()["problems"], "that gets no reset");
    sh("nft delete table inet strict");
    until("it refuses", || lab.dial(A) == Dial::Refused);
}

#[test]
fn in_another_namespace_whose_loopback_is_dead_one_connect_is_ended_and_the_rest_go_by() {
    let (lab, host) = (Lab::new(), Host::behind_gateway("inside", 1));
    let _server = Server::start(A);
    let _agent = agent_refusing(&lab, &[A]);
    host.run(|| {
        sh(DROP_LOOPBACK);
        let sockets = Sockets::of(&lab.guarded);
        let socket = sockets.make(false, false);
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(Dial::of(socket.connect(&address(A).into())), Dial::Failed(ETIMEDOUT));
        assert_eq!(sockets.dial(A), Dial::Connected);
    });
    assert_eq!(lab.dial(A), Dial::Refused);
}

#[test]
fn doctor_names_the_way_and_what_it_lacks() {
    let lab = Lab::new();
    let report = succeed(lab.launch(Launch::Root).arg("doctor").envs([BY_REWRITE]));
    for line in [
        "refuses by rewrite",
        "note  kernel lacks  a socket that is bound",
        "refused a real connect",
    ] {
        assert_contains!(report, line);
    }
}
