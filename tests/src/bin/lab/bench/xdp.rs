//! What XDP costs a gateway: for a packet that passes, and for a SYN that it resets.

use std::{net::SocketAddr, time::Instant};

use aya::programs::{TestRun, TestRunOptions, Xdp, loaded_programs};
use aya_obj::programs::XdpAttachType;
use breaker_tests::{Host, Lab, sh};
use etherparse::PacketBuilder;
use nix::libc;
use socket2::{Domain, Socket, Type};

use super::report::{Report, Rounds, Target, median};

const OPEN: [u8; 4] = [10, 9, 9, 2];
const DROPPED: [u8; 4] = [10, 9, 9, 3];
const XDP_PASS: u32 = 2;
/// A round has so many batches of so many SYNs on each side.
const BATCHES: usize = 100;
const BATCH: usize = 100;

pub fn measure(report: &mut Report, rounds: usize) {
    let lab = Lab::new();
    let clients = [("ours", 1), ("theirs", 2)].map(|(name, net)| Host::behind_gateway(name, net));
    let _servers = Host::behind_gateway("outside", 9);
    let config = Lab::direct(&["10.9.9.2:80"], "", "[kernel]\ncgroup = 'off'\nxdp = ['ours']");
    let agent = lab.agent(&config);
    agent.cli(&["force", "open", "web"]);

    let ours = agent.programs().into_iter().find(|it| it.name() == b"reset_syn").unwrap();
    let programs = [
        Xdp::from_program_info(ours, "ours".into(), XdpAttachType::Interface).unwrap(),
        empty_program(),
    ];
    for (what, is_syn) in [("a packet that passes", false), ("a SYN that passes", true)] {
        let packet = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 9, 1, 2], OPEN, 64);
        let (packet, mut frame) = (packet.tcp(40_000, 443, 1, 65_535), Vec::new());
        if is_syn { packet.syn() } else { packet.ack(1) }.write(&mut frame, &[]).unwrap();
        let added = (0..rounds).map(|_| run(&programs[0], &frame) - run(&programs[1], &frame));
        let what = format!("XDP: {what}, over an empty program");
        report.alone(&what, "ns", added.collect(), Target::AtMost(30.0));
    }

    sh("nft -f - <<END
        table netdev floor { chain in { type filter hook ingress device theirs priority 0; ip daddr 10.9.9.3 drop; }; }
        table ip peer { chain through { type filter hook forward priority 0; ip daddr 10.9.9.2 tcp dport 80 reject with tcp reset; }; }\nEND");
    let mut senders = [(0, OPEN), (1, OPEN), (1, DROPPED)]
        .map(|(side, server)| clients[side].run(|| syn_sender([10, 9, side as u8 + 1, 2], server)));
    let (mut ours, mut theirs) = (Rounds::new(), Rounds::new());
    for _ in 0..rounds {
        let batches: Vec<_> = (0..BATCHES).map(|_| senders.each_mut().map(|it| it())).collect();
        let [xdp, nftables, floor] =
            [0, 1, 2].map(|side| median(&batches.iter().map(|it| it[side]).collect::<Rounds>()));
        ours.push(xdp - floor);
        theirs.push(nftables - floor);
    }
    let sent = rounds * BATCHES * BATCH;
    assert_eq!(agent.metric("breaker_rejections_total", &["layer=xdp"]), sent as f64);
    for client in clients {
        let resets =
            client.run(|| sh("awk '/^Tcp: [0-9]/ { print $11 }' /proc/thread-self/net/snmp"));
        assert_eq!(resets.trim(), sent.to_string(), "every SYN has to be answered");
    }
    report.compare("XDP: a reset", "µs", ours, ("nftables", theirs), Target::Ratio(0.333));
}

/// Nanoseconds for each packet, as the kernel times them.
fn run(program: &Xdp, frame: &[u8]) -> f64 {
    let options = TestRunOptions { data_in: Some(frame), repeat: 1_000_000, ..Default::default() };
    let result = program.test_run(options).unwrap();
    assert_eq!(result.return_value, XDP_PASS);
    result.duration.as_nanos() as f64
}

/// Each call sends a batch, and returns the microseconds for each SYN. Over a veth, the gateway's
/// work is done before `send` returns.
fn syn_sender(client: [u8; 4], server: [u8; 4]) -> impl FnMut() -> f64 + Send {
    let socket = Socket::new(Domain::IPV4, Type::RAW, Some(libc::IPPROTO_RAW.into())).unwrap();
    socket.connect(&SocketAddr::from((server, 0)).into()).unwrap();
    let mut packet = Vec::new();
    let syn = PacketBuilder::ipv4(client, server, 64).tcp(40_000, 80, 1, 65_535).syn();
    syn.write(&mut packet, &[]).unwrap();
    move || {
        let start = Instant::now();
        (0..BATCH).for_each(|_| _ = socket.send(&packet).unwrap());
        start.elapsed().as_secs_f64() * 1e6 / BATCH as f64
    }
}

/// `return XDP_PASS`. aya loads programs from object files only.
#[allow(unsafe_code)]
fn empty_program() -> Xdp {
    use std::os::fd::{FromRawFd, OwnedFd};
    const BPF_PROG_LOAD: i32 = 5;
    const TYPE_XDP: u64 = 6;
    let instructions: [u64; 2] = [0xb7 | u64::from(XDP_PASS) << 32, 0x95];
    // The start of `bpf_attr`: the type and the length, the code, the licence, no log, and the name.
    let (code, licence) = (instructions.as_ptr() as u64, c"MIT".as_ptr() as u64);
    let name = u64::from_le_bytes(*b"empty\0\0\0");
    let attributes = [TYPE_XDP | 2 << 32, code, licence, 0, 0, 0, name, 0];
    // SAFETY: the kernel reads `attributes` and what it points to, which outlive the call.
    let loaded = unsafe {
        libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, attributes.as_ptr(), size_of_val(&attributes))
    };
    assert!(loaded >= 0, "{}", std::io::Error::last_os_error());
    // SAFETY: the kernel has just given this descriptor to us, and nothing else knows it.
    let _loaded = unsafe { OwnedFd::from_raw_fd(loaded as i32) };
    let info = loaded_programs().flatten().find(|it| it.name() == b"empty").unwrap();
    Xdp::from_program_info(info, "empty".into(), XdpAttachType::Interface).unwrap()
}
