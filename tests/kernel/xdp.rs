//! XDP on a gateway, and its parser on crafted packets.

use std::net::TcpStream;

use aya::{
    Ebpf,
    maps::{Array, HashMap},
    programs::{TestRun, TestRunOptions, Xdp, XdpMode},
};
use breaker_common::{Control, Counters, EVERYONE, Key, Rule};
use breaker_tests::*;
use etherparse::{
    IpHeaders, Ipv4Header, Ipv6Extensions, Ipv6FragmentHeader, Ipv6Header, Ipv6RawExtHeader,
    PacketBuilder, PacketBuilderStep, TcpHeader, TcpOptionElement, VlanId, ip_number,
};
use nix::sys::signal::Signal;

const SERVER4: &str = "10.9.2.2:80";
const SERVER6: &str = "[fd09:2::2]:80";
const XDP_PASS: u32 = 2;
const XDP_TX: u32 = 3;

struct Gateway {
    client: Host,
    server: Host,
    _servers: [Server; 2],
    lab: Lab,
}

impl Gateway {
    fn new() -> Self {
        let lab = Lab::new();
        let (client, server) =
            (Host::behind_gateway("inside", 1), Host::behind_gateway("outside", 2));
        let gateway = Self {
            _servers: server.run(|| [SERVER4, SERVER6].map(Server::start)),
            client,
            server,
            lab,
        };
        until("the network is up", || gateway.dial_both() == [Dial::Connected; 2]);
        gateway
    }

    fn agent(&self, policy: &str, upstream: &str) -> Agent {
        self.lab.agent(&Lab::direct(
            &[SERVER4, SERVER6],
            policy,
            &format!("{upstream}\n[kernel]\ncgroup = 'off'\nxdp = ['inside']"),
        ))
    }

    fn dial_both(&self) -> [Dial; 2] {
        self.client.run(|| {
            [SERVER4, SERVER6]
                .map(|target| Dial::of(TcpStream::connect_timeout(&address(target), ms(900))))
        })
    }
}

#[test]
fn probes_trip_and_close_a_pure_gateways_circuits() {
    let gateway = Gateway::new();
    let agent =
        gateway.agent("refuse = 'unreachable'", "probe = { interval = 0.2, timeout = 0.5 }");
    assert_contains!(agent.cli(&["status"]), "XDP on inside (generic)");
    assert_eq!(gateway.dial_both(), [Dial::Connected; 2]);

    gateway.server.run(|| [SERVER4, SERVER6].map(|target| gateway.lab.black_hole(target)));
    agent.await_state(0, "open");
    agent.await_state(1, "open");
    assert_eq!(gateway.dial_both(), [Dial::Refused; 2]);
    assert_eq!(agent.metric("breaker_rejections_total", &["layer=xdp"]), 2.0);
    for (target, source) in [(SERVER4, "10.9.1.2"), (SERVER6, "fd09:1::2")] {
        assert_contains!(agent.cli(&["status", target]), format!("{source} (XDP)"));
    }

    gateway.server.run(|| [SERVER4, SERVER6].map(|target| gateway.lab.heal(target)));
    until("clients get through", || gateway.dial_both() == [Dial::Connected; 2]);
}

#[test]
fn it_obeys_the_switch_and_the_lease_and_spares_established_connections() {
    let gateway = Gateway::new();
    let mut agent = gateway.agent("", "");
    let mut established = gateway.client.run(|| Http::connect(SERVER4));
    agent.cli(&["force", "open", "web"]);
    assert_eq!(gateway.dial_both(), [Dial::Refused; 2]);
    assert_eq!(established.request("GET", "/", &[], "").status, 200);

    agent.cli(&["pause"]);
    assert_eq!(gateway.dial_both(), [Dial::Connected; 2]);
    assert_eq!(agent.metric("breaker_would_reject_total", &["layer=xdp"]), 2.0);
    agent.cli(&["resume"]);
    agent.process.signal(Signal::SIGSTOP);
    until("the lease runs out", || gateway.dial_both() == [Dial::Connected; 2]);
    agent.process.signal(Signal::SIGKILL);
    agent.process.wait();
    assert!(!sh("ip link show inside").contains("xdp"));
}

#[test]
fn a_probe_that_comes_back_in_through_the_interface_is_not_reset() {
    let lab = Lab::new();
    let upstream = "probe = { interval = 0.1 }\n[kernel]\ncgroup = 'off'\nxdp = ['lo']";
    let agent = lab.agent(&Lab::direct(&[crate::A], "reset_timeout = 3600", upstream));
    agent.await_state(0, "open");
    let _server = Server::start(crate::A);
    agent.await_state(0, "closed");
    assert_eq!(agent.metric("breaker_rejections_total", &["layer=xdp"]), 0.0);
}

#[test]
fn a_missing_or_occupied_interface_is_a_clear_error_and_its_program_stays() {
    let lab = Lab::new();
    let _client = Host::behind_gateway("inside", 1);
    let mut other = object_refusing(SERVER4, |_, _| {});
    xdp_programs(&mut other)[0].attach("inside", XdpMode::Skb).unwrap();
    let before = sh("ip link show inside");
    for (interface, complaint) in
        [("insid", "no Ethernet interface \"insid\""), ("inside", "holds another XDP program")]
    {
        let config = lab.write(
            "xdp.toml",
            format!("kernel = {{ cgroup = 'off', xdp = ['{interface}'] }}\nadmin.socket = 'off'"),
        );
        let (code, _, errors) =
            run(lab.launch(Launch::Usual).args(["run", "--config"]).arg(config));
        assert_eq!(code, 1);
        assert_contains!(errors, complaint);
    }
    let program =
        |listing: &str| listing.lines().find(|line| line.contains("prog/xdp")).unwrap().to_owned();
    assert_eq!(program(&sh("ip link show inside")), program(&before));
}

/// The agent's eBPF object, loaded apart from any agent, with `target` Open for ever.
pub fn object_refusing(target: &str, adjust: impl FnOnce(&mut Control, &mut Rule)) -> Ebpf {
    fn bytes<T: bytemuck::Pod, const N: usize>(value: T) -> [u8; N] {
        bytemuck::bytes_of(&value).try_into().unwrap()
    }
    fn insert<const N: usize>(object: &mut Ebpf, map: &str, key: Key, value: [u8; N]) {
        let mut map =
            HashMap::<_, [u8; size_of::<Key>()], [u8; N]>::try_from(object.map_mut(map).unwrap())
                .unwrap();
        map.insert(bytes(key), value, 0).unwrap();
    }
    let mut control = Control { lease_until: u64::MAX, ..Control::default() };
    let mut rule = Rule { open_until: u64::MAX, flags: Rule::ENFORCE, ..Rule::default() };
    adjust(&mut control, &mut rule);
    let code = aya::include_bytes_aligned!("../../breaker-agent/bpf/breaker.bpf.o");
    let mut object =
        aya::EbpfLoader::new().override_global("AYA_LOG_LEVEL", &0_u8, true).load(code).unwrap();
    let mut settings =
        Array::<_, [u8; size_of::<Control>()]>::try_from(object.map_mut("CONTROL").unwrap())
            .unwrap();
    settings.set(0, bytes(control), 0).unwrap();
    let key = Key::new(EVERYONE, address(target));
    insert::<{ size_of::<Rule>() }>(&mut object, "RULES", key, bytes(rule));
    insert(&mut object, "COUNTERS", key, [0; size_of::<Counters>()]);
    object
}

/// The form for an agent with `CAP_PERFMON`, and the form for one without.
fn xdp_programs(object: &mut Ebpf) -> Vec<&mut Xdp> {
    let all = object.programs_mut().filter_map(|(_, program)| program.try_into().ok());
    let mut forms: Vec<&mut Xdp> = all.collect();
    forms.iter_mut().for_each(|form| form.load().unwrap());
    forms
}

/// The reset that both forms answer with. If they pass the frame, that must be untouched.
fn answer(forms: &[&mut Xdp], frame: &[u8]) -> Option<Vec<u8>> {
    let [one, other] = forms else { panic!("there are two forms") };
    let reset = answer_of(one, frame);
    assert_eq!(reset, answer_of(other, frame));
    reset
}

fn answer_of(program: &Xdp, frame: &[u8]) -> Option<Vec<u8>> {
    let mut output = vec![0; 2048];
    let result = program
        .test_run(TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut output),
            ..TestRunOptions::default()
        })
        .unwrap();
    output.truncate(result.data_size_out as usize);
    if result.return_value == XDP_TX {
        return Some(output);
    }
    assert_eq!((result.return_value, output.as_slice()), (XDP_PASS, frame));
    None
}

#[derive(Clone, Copy, Debug, Default)]
struct Shape {
    ipv6: bool,
    vlan_tags: usize,
    ip_options: bool,
    fragment: bool,
}

impl Shape {
    fn all() -> impl Iterator<Item = Self> {
        (0..12).map(|index| Self {
            ipv6: index & 1 == 1,
            ip_options: index & 2 == 2,
            vlan_tags: index / 4,
            fragment: false,
        })
    }

    fn server(self) -> &'static str {
        if self.ipv6 { SERVER6 } else { SERVER4 }
    }

    /// From the client to the server, or as a reply.
    fn headers(self, reply: bool) -> PacketBuilderStep<IpHeaders> {
        fn ends<T>(client: T, server: T, reply: bool) -> (T, T) {
            if reply { (server, client) } else { (client, server) }
        }
        let ip = if self.ipv6 {
            let host = |net| std::net::Ipv6Addr::new(0xfd09, net, 0, 0, 0, 0, 0, 2).octets();
            let (source, destination) = ends(host(1), host(2), reply);
            let options = self
                .ip_options
                .then(|| Ipv6RawExtHeader::new_raw(ip_number::TCP, &[0; 14]).unwrap());
            let fragment = self
                .fragment
                .then(|| Ipv6FragmentHeader::new(ip_number::TCP, Default::default(), true, 7));
            let extensions = Ipv6Extensions {
                hop_by_hop_options: options.clone(),
                destination_options: options,
                fragment,
                ..Default::default()
            };
            IpHeaders::Ipv6(
                Ipv6Header { source, destination, hop_limit: 64, ..Default::default() },
                extensions,
            )
        } else {
            let (source, destination) = ends([10, 9, 1, 2], [10, 9, 2, 2], reply);
            let mut header = Ipv4Header::new(0, 64, ip_number::TCP, source, destination).unwrap();
            header.options = if self.ip_options { [1; 12].into() } else { Default::default() };
            header.more_fragments = self.fragment;
            IpHeaders::Ipv4(header, Default::default())
        };
        let (from, to) = ends([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2], reply);
        let (frame, tag) = (PacketBuilder::ethernet2(from, to), |id| VlanId::try_new(id).unwrap());
        match self.vlan_tags {
            0 => frame.ip(ip),
            1 => frame.single_vlan(tag(7)).ip(ip),
            _ => frame.double_vlan(tag(7), tag(8)).ip(ip),
        }
    }

    fn syn(self, payload: &[u8], adjust: impl FnOnce(&mut TcpHeader)) -> Vec<u8> {
        let mut tcp = TcpHeader { syn: true, ..TcpHeader::new(40_000, 80, u32::MAX - 2, 1000) };
        tcp.set_options(&[
            TcpOptionElement::MaximumSegmentSize(1460),
            TcpOptionElement::Timestamp(1, 0),
        ])
        .unwrap();
        adjust(&mut tcp);
        let mut frame = Vec::new();
        self.headers(false).tcp_header(tcp).write(&mut frame, payload).unwrap();
        frame
    }

    /// What RFC 9293 asks for, with checksums by another implementation.
    fn reset(self, payload: &[u8]) -> Vec<u8> {
        let acknowledged = (u32::MAX - 2).wrapping_add(1 + payload.len() as u32);
        let mut frame = Vec::new();
        Self { ip_options: false, ..self }
            .headers(true)
            .tcp(80, 40_000, 0, 0)
            .rst()
            .ack(acknowledged)
            .write(&mut frame, &[])
            .unwrap();
        frame
    }
}

#[test]
fn every_shape_of_syn_gets_the_right_reset_and_nothing_else_is_touched() {
    let _lab = Lab::new();
    for server in [SERVER4, SERVER6] {
        let mut object = object_refusing(server, |_, _| {});
        let forms = &xdp_programs(&mut object);
        for shape in Shape::all().filter(|shape| shape.server() == server) {
            for payload in [&b""[..], b"fast open"] {
                let syn = shape.syn(payload, |_| {});
                assert_eq!(answer(forms, &syn), Some(shape.reset(payload)), "{shape:?}");
                assert_eq!(
                    answer(forms, &[&syn[..], &[0; 6]].concat()),
                    Some(shape.reset(payload)),
                    "padded {shape:?}"
                );
                assert!(
                    (14..syn.len()).all(|length| answer(forms, &syn[..length]).is_none()),
                    "truncated {shape:?}"
                );
            }
            let mut udp = Vec::new();
            shape.headers(false).udp(40_000, 80).write(&mut udp, &[2; 20]).unwrap();
            let others = [
                shape.syn(&[], |tcp| tcp.ack = true),
                shape.syn(&[], |tcp| tcp.rst = true),
                shape.syn(&[], |tcp| (tcp.syn, tcp.ack) = (false, true)),
                shape.syn(&[], |tcp| tcp.destination_port = 81),
                Shape { fragment: true, ..shape }.syn(&[], |_| {}),
                [&[0xff; 6][..], &shape.syn(&[], |_| {})[6..]].concat(),
                udp,
            ];
            for (index, frame) in others.iter().enumerate() {
                assert_eq!(answer(forms, frame), None, "frame {index} of {shape:?}");
            }
        }
    }
}

#[test]
fn a_mangled_frame_is_passed_untouched_or_answered_with_a_bare_reset() {
    let _lab = Lab::new();
    let mut random = fastrand::Rng::with_seed(4);
    for server in [SERVER4, SERVER6] {
        let mut object = object_refusing(server, |_, _| {});
        let forms = &xdp_programs(&mut object);
        for shape in Shape::all().filter(|shape| shape.server() == server) {
            for _ in 0..200 {
                let mut frame = shape.syn(b"data", |_| {});
                let place = random.usize(..frame.len());
                frame[place] = random.u8(..);
                assert!(
                    answer(forms, &frame).is_none_or(|reset| reset.len() == shape.reset(&[]).len()),
                    "{frame:?}"
                );
            }
        }
    }
}

#[test]
fn half_open_disabled_and_exempt_circuits_reset_nothing() {
    let _lab = Lab::new();
    let changes: [fn(&mut Control, &mut Rule); 4] = [
        |_, rule| rule.open_until = 1,
        |_, rule| rule.flags = 0,
        |_, rule| rule.flags |= Rule::EXEMPT,
        |control, _| control.lease_until = 1,
    ];
    for change in changes {
        assert_eq!(
            answer(
                &xdp_programs(&mut object_refusing(SERVER4, change)),
                &Shape::default().syn(&[], |_| {})
            ),
            None
        );
    }
}
