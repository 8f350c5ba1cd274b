//! Established connections whose server has vanished, and the healthy ones that look like them.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    thread::sleep,
    time::{Duration, Instant},
};

use breaker_tests::*;
use nix::sys::signal::Signal;
use socket2::{SockRef, TcpKeepalive};

use crate::{A, B, C, discovering};

const LIMIT: Duration = Duration::from_secs(3);
const POLICY: &str = "stall_timeout = 3\nconnect_timeout = 1\nreset_timeout = 3600";

fn used_connection(lab: &Lab, target: &str) -> TcpStream {
    used(lab.connect(target, PATIENCE).unwrap())
}

fn used(mut stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE * 2)).unwrap();
    stream.write_all(b"1").unwrap();
    assert_eq!(echoed(&mut stream), Ok(b'1'));
    stream
}

fn echoed(stream: &mut TcpStream) -> Result<u8, ErrorKind> {
    let mut byte = [0];
    stream.read_exact(&mut byte).map(|()| byte[0]).map_err(|error| error.kind())
}

fn options(stream: &TcpStream) -> impl PartialEq + std::fmt::Debug + use<> {
    let socket = SockRef::from(stream);
    let (timeout, keepalive) = (socket.tcp_user_timeout(), socket.keepalive());
    (timeout.unwrap(), keepalive.unwrap(), socket.tcp_keepalive_time().unwrap())
}

/// A shell with a connection to `target` as its descriptor 3.
fn client(lab: &Lab, target: &str, script: &str) -> Process {
    let script = format!("exec 3<>/dev/tcp/{}; {script}", target.replace(':', "/"));
    Process::captured(lab.guarded("bash").args(["-c", &script]))
}

#[test]
fn a_stalled_write_trips_the_address_and_ends_with_etimedout() {
    for target in [A, "[2001:db8::1]:80"] {
        let lab = Lab::new();
        // The limit leaves the agent's first dial, of almost 3 s, the time to fail before the cut.
        let config =
            discovering("stall_timeout = 8\nconnect_timeout = 1\nreset_timeout = 3600", "");
        let (_server, agent) = (Echo::start(target), lab.agent(&config));
        let mut stream = used_connection(&lab, target);
        lab.black_hole(target);
        let start = Instant::now();
        stream.write_all(b"2").unwrap();
        assert_eq!(echoed(&mut stream), Err(ErrorKind::TimedOut));
        assert!(start.elapsed() >= Duration::from_secs(8));
        assert_eq!(lab.dial(target), Dial::Refused);
        assert_contains!(agent.address(target)["reason"], "a connection stalled for");
        assert_eq!(agent.metric("breaker_freed_total", &[]), 1.0);
        lab.heal(target);
        agent.await_address(target, "closed");
    }
}

#[test]
fn the_cut_does_not_wait_for_the_next_backed_off_retransmission() {
    let lab = Lab::new();
    let policy = "stall_timeout = 15\nconnect_timeout = 1";
    let (_server, _agent) = (Echo::start(A), lab.agent(&discovering(policy, "")));
    let [mut cut, mut untouched] = [0, 1].map(|_| used_connection(&lab, A));
    SockRef::from(&untouched).set_tcp_user_timeout(Some(ms(24_000))).unwrap();
    lab.black_hole(A);
    untouched.write_all(b"2").and_then(|()| cut.write_all(b"2")).unwrap();
    // The kernel's own retransmissions come at 13 s and at 27 s.
    assert_eq!(echoed(&mut cut), Err(ErrorKind::TimedOut));
    assert!(untouched.take_error().unwrap().is_none());
}

#[test]
fn a_write_outlasts_an_outage_that_trips_the_address_but_is_shorter_than_the_limit() {
    let lab = Lab::new();
    let policy = "stall_timeout = 12\nconnect_timeout = 1\nreset_timeout = 3600";
    let (_server, agent) = (Echo::start(A), lab.agent(&discovering(policy, "")));
    let mut stream = used_connection(&lab, A);
    let before = options(&stream);
    lab.black_hole(A);
    stream.write_all(b"2").unwrap();
    agent.await_address(A, "open");
    // By now its retransmission at 7 s has been put off.
    sleep(ms(3_000));
    until("the timeout that set its timer is gone", || options(&stream) == before);
    lab.heal(A);
    assert_eq!((echoed(&mut stream), options(&stream)), (Ok(b'2'), before));
}

#[test]
fn a_connection_that_answers_its_last_retransmission_lives_on_as_it_was() {
    let lab = Lab::new();
    let policy = "stall_timeout = 6\nconnect_timeout = 1";
    let (_server, agent) = (Echo::start(A), lab.agent(&Lab::direct(&[A], policy, "")));
    let mut stream = used_connection(&lab, A);
    let before = options(&stream);
    agent.cli(&["force", "open", A]);
    lab.black_hole(A);
    stream.write_all(b"2").unwrap();
    sleep(ms(4_500));
    lab.heal(A);
    assert_eq!((echoed(&mut stream), options(&stream)), (Ok(b'2'), before));
}

#[test]
fn a_transfer_on_a_lossy_link_is_left_alone() {
    let lab = Lab::new();
    let (_link, _server) = (Link::new(ms(20), 0.25), Echo::start(Link::NEAR));
    let agent = lab.agent(&discovering("stall_timeout = 10", ""));
    together(4, |_| (0..5).fold(used_connection(&lab, Link::FAR), |stream, _| used(stream)));
    assert!(!agent.log().contains("circuit opened"));
}

#[test]
fn a_write_with_a_timeout_of_its_own_is_not_cut_but_one_with_a_keepalive_is() {
    let lab = Lab::new();
    let (_server, _agent) = (Echo::start(A), lab.agent(&discovering(POLICY, "")));
    let [mut timeout, mut keepalive] = [0, 1].map(|_| used_connection(&lab, A));
    SockRef::from(&timeout).set_tcp_user_timeout(Some(ms(600_000))).unwrap();
    SockRef::from(&keepalive)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(ms(100_000)))
        .unwrap();
    let before = options(&timeout);
    lab.black_hole(A);
    timeout.write_all(b"2").and_then(|()| keepalive.write_all(b"2")).unwrap();
    assert_eq!(echoed(&mut keepalive), Err(ErrorKind::TimedOut));
    lab.heal(A);
    assert_eq!((echoed(&mut timeout), options(&timeout)), (Ok(b'2'), before));
}

#[test]
fn nothing_is_cut_while_observing_or_paused_or_without_the_key_or_once_the_agent_is_gone() {
    together(4, |case| {
        let lab = Lab::new();
        let policy = match case {
            0 => &format!("{POLICY}\nenabled = false"),
            1 => "connect_timeout = 1",
            _ => POLICY,
        };
        let agent = lab.agent_with(&discovering(policy, ""), Launch::Root, |_| {});
        let server = Echo::start(A);
        let mut reader = client(&lab, A, "cat <&3");
        let mut stream = used_connection(&lab, A);
        until("both have connected", || server.connections() == 2);
        let before = options(&stream);
        if case == 2 {
            agent.cli(&["pause"]);
        }
        lab.black_hole(A);
        stream.write_all(b"2").unwrap();
        sleep(ms(if case == 3 { 2_000 } else { 3_500 }));
        if case == 3 {
            agent.process.signal(Signal::SIGKILL);
        } else if case == 1 {
            agent.await_address(A, "open");
        }
        sleep(ms(4_500));
        lab.heal(A);
        assert_eq!((echoed(&mut stream), options(&stream)), (Ok(b'2'), before), "{case}");
        server.say_and_close("alive");
        assert_eq!(reader.finish(), "alive", "{case}");
    });
}

#[test]
fn readers_are_freed_however_they_wait_and_an_idle_or_paused_client_is_not() {
    let lab = Lab::new();
    let agent = lab.agent_with(&discovering(POLICY, ""), Launch::Root, |_| {});
    let server = Echo::start(A);
    let select = "exec perl -e 'open S, q(<&=3); vec($r, 3, 1) = 1; select $r, undef, undef, undef; sysread S, $_, 1; print $!'";
    let mut curl = lab.guarded("curl");
    let mut readers = [
        client(&lab, A, "cat <&3"),
        client(&lab, A, select),
        Process::captured(curl.args(["-sS", "--http0.9", A])),
    ];
    let mut idle = client(&lab, A, "read; cat <&3");
    let mut paused = client(&lab, A, "echo -n unread, >&3; read; cat <&3");
    until("all have connected", || server.connections() == 5);
    server.await_echoes(2);
    lab.black_hole(A);
    readers.iter_mut().for_each(|it| assert_contains!(it.finish(), "Connection timed out"));
    until("the three are counted", || agent.address(A)["freed"] == 3);
    sleep(ms(1_500));
    lab.heal(A);
    server.say_and_close("alive");
    assert_eq!([idle.finish(), paused.finish()], ["alive", "unread,alive"]);
}

#[test]
fn a_reader_whose_server_is_only_quiet_is_left_alone_even_if_new_connections_fail() {
    let lab = Lab::new();
    let agent = lab.agent_with(&discovering(POLICY, ""), Launch::Root, |_| {});
    let servers = [B, C].map(Echo::start);
    let mut readers = [B, C].map(|target| client(&lab, target, "cat <&3"));
    until("both have connected", || servers.iter().all(|it| it.connections() == 1));
    sh(
        "nft 'table inet full { chain c { type filter hook input priority 0; ip daddr 192.0.2.12 tcp flags syn drop; }; }'",
    );
    lab.fail(C, 3);
    lab.heal(C);
    agent.await_address(C, "open");
    sleep(LIMIT * 3);
    assert_eq!((servers[0].connections(), agent.address(B).is_null()), (1, true));
    servers.iter().for_each(|server| server.say_and_close("alive"));
    assert_eq!(readers.each_mut().map(Process::finish), ["alive", "alive"]);
}

#[test]
fn a_container_with_its_own_network_has_its_writers_and_readers_freed() {
    const SERVER: &str = "10.9.1.1:80";
    let lab = Lab::new();
    let container = Host::behind_gateway("veth", 1);
    let agent = lab.agent_with(&discovering(POLICY, ""), Launch::Root, |_| {});
    let server = Echo::start(SERVER);
    let mut clients = ["cat <&3", "read; echo >&3; cat <&3"]
        .map(|script| container.run(|| client(&lab, SERVER, script)));
    until("both have connected", || server.connections() == 2);
    lab.black_hole(SERVER);
    clients.iter_mut().rev().for_each(|it| assert_contains!(it.finish(), "Connection timed out"));
    assert_eq!(agent.address(SERVER)["state"], "closed");
}

#[test]
fn a_download_from_an_unlisted_server_that_has_vanished_is_freed() {
    let lab = Lab::new();
    let config = discovering("stall_timeout = 3\nconnect_timeout = 1", "");
    let agent = lab.agent_with(&config, Launch::Root, |_| {});
    let server = Echo::start(A);
    let mut curl = Process::captured(lab.guarded("curl").args(["-sS", "--http0.9", A]));
    // From then on curl only reads.
    server.await_echoes(1);
    lab.black_hole(A);
    // Under emulation a scan of the sockets is slow, so the agent makes few.
    until_within(PATIENCE * 4, "curl has ended", || curl.has_ended());
    assert_contains!(curl.finish(), "Connection timed out");
    until("it is counted", || agent.address(A)["freed"] == 1);
}
