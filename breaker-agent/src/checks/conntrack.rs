//! Reads and rewrites single entries of the kernel's conntrack table, through netlink.
//!
//! kube-proxy's rules choose a backend for a connection's first SYN, and the entry that this makes
//! steers every later packet. To replace the entry is therefore to move the connection, and the
//! new one meets the node's filter rules like any other. The numbers are those of the kernel's
//! `nfnetlink_conntrack.h`.

use std::{
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use nix::libc::{
    AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, NETLINK_NETFILTER, NLM_F_ACK, NLM_F_CREATE,
    NLM_F_EXCL, NLMSG_ERROR,
};
use socket2::{Socket, Type};

use crate::net::netlink::{self, HEADER, attribute, find, nested};

const NEW: u16 = 0x100;
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;

const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const NAT_SOURCE: u16 = 6;
const TIMEOUT: u16 = 7;
const ID: u16 = 12;
const NAT_DESTINATION: u16 = 13;
/// The two parts of a tuple.
const ADDRESSES: u16 = 1;
const PORTS: u16 = 2;

/// The last of the TCP states in which the client has not completed its handshake.
const SYN_RECEIVED: u8 = 2;
const DESTINATION_NAT: u32 = 1 << 5;
/// The kernel's own time for an entry whose SYN has had no answer, in seconds.
const SYN_SENT_TIMEOUT: u32 = 120;
/// The size of `struct nfgenmsg`, which comes before the attributes.
const MESSAGE: usize = 4;

/// A TCP connection as its client sees it.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// What the table holds of a flow.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// Where its packets really go.
    pub backend: SocketAddr,
    /// The address that the backend sees them come from.
    pub source: IpAddr,
    /// Its client has acknowledged an answer. One that the node has seen may yet have been dropped.
    pub is_established: bool,
    /// Whether it is this entry that sends them to the backend. IPVS only notes its choice here.
    pub is_translating: bool,
    id: [u8; 4],
}

/// The table of one network namespace.
pub struct Conntrack(Socket);

impl Conntrack {
    /// That of the namespace which the thread is in. Using it takes `CAP_NET_ADMIN`.
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(AF_NETLINK.into(), Type::DGRAM, Some(NETLINK_NETFILTER.into()))?;
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        Ok(Self(socket))
    }

    /// The flow's entry, if it has one.
    pub fn get(&self, flow: Flow) -> io::Result<Option<Entry>> {
        match self.ask(GET, 0, flow, &[]) {
            Ok(reply) => parse(&reply).map(Some).ok_or(ErrorKind::InvalidData.into()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Removes that very entry, and no later one of the same flow.
    pub fn remove(&self, flow: Flow, entry: &Entry) -> io::Result<()> {
        self.ask(DELETE, NLM_F_ACK, flow, &attribute(ID, &entry.id)).map(drop)
    }

    /// Sends the flow's next SYN to `backend`, and with a `source` from that address.
    pub fn insert(
        &self,
        flow: Flow,
        backend: SocketAddr,
        source: Option<IpAddr>,
    ) -> io::Result<()> {
        let port = backend.port().to_be_bytes();
        let ports = nested(3, &[attribute(1, &port), attribute(2, &port)]);
        let attributes = [
            tuple(TUPLE_REPLY, flow.server, flow.client),
            attribute(TIMEOUT, &SYN_SENT_TIMEOUT.to_be_bytes()),
            nested(NAT_DESTINATION, &[nat_address(backend.ip()), ports]),
            source.map_or(Vec::new(), |source| nested(NAT_SOURCE, &[nat_address(source)])),
        ];
        self.ask(NEW, NLM_F_CREATE | NLM_F_EXCL | NLM_F_ACK, flow, &attributes.concat()).map(drop)
    }

    /// Sends one request about a flow, and returns the attributes of the one reply.
    fn ask(&self, kind: u16, flags: i32, flow: Flow, more: &[u8]) -> io::Result<Vec<u8>> {
        let family = if flow.server.is_ipv4() { AF_INET } else { AF_INET6 };
        let original = tuple(TUPLE_ORIGINAL, flow.client, flow.server);
        self.0.send(&netlink::request(
            kind,
            flags,
            &[&[family as u8, 0, 0, 0], &original, more],
        ))?;
        let mut buffer = [0; 4_096];
        let length = (&self.0).read(&mut buffer)?;
        let attributes = buffer.get(HEADER + MESSAGE..length).ok_or(ErrorKind::InvalidData)?;
        let is_status = i32::from(u16::from_ne_bytes([buffer[4], buffer[5]])) == NLMSG_ERROR;
        match bytemuck::pod_read_unaligned::<i32>(&buffer[HEADER..][..4]) {
            errno if is_status && errno < 0 => Err(io::Error::from_raw_os_error(-errno)),
            _ => Ok(attributes.to_vec()),
        }
    }
}

/// An address, under the first number for IPv4 and the second for IPv6.
fn address((v4, v6): (u16, u16), ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => attribute(v4, &ip.octets()),
        IpAddr::V6(ip) => attribute(v6, &ip.octets()),
    }
}

/// The start of a range of addresses, which without an end is that one alone.
fn nat_address(ip: IpAddr) -> Vec<u8> {
    address((1, 4), ip)
}

fn tuple(kind: u16, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let addresses = nested(ADDRESSES, &[address((1, 3), from.ip()), address((2, 4), to.ip())]);
    let [from, to] = [from, to].map(|end| end.port().to_be_bytes());
    let ports = [attribute(1, &[IPPROTO_TCP as u8]), attribute(2, &from), attribute(3, &to)];
    nested(kind, &[addresses, nested(PORTS, &ports)])
}

fn parse(attributes: &[u8]) -> Option<Entry> {
    let reply = find(attributes, TUPLE_REPLY)?;
    let addresses = find(reply, ADDRESSES)?;
    let ip = |v4, v6| match find(addresses, v4) {
        Some(octets) => <[u8; 4]>::try_from(octets).ok().map(IpAddr::from),
        None => <[u8; 16]>::try_from(find(addresses, v6)?).ok().map(IpAddr::from),
    };
    let port = u16::from_be_bytes(find(find(reply, PORTS)?, 2)?.try_into().ok()?);
    let status = u32::from_be_bytes(find(attributes, STATUS)?.try_into().ok()?);
    let tcp = find(find(attributes, PROTOCOL_INFO)?, 1)?;
    Some(Entry {
        backend: SocketAddr::new(ip(1, 3)?, port),
        source: ip(2, 4)?,
        is_established: *find(tcp, 1)?.first()? > SYN_RECEIVED,
        is_translating: status & DESTINATION_NAT != 0,
        id: find(attributes, ID)?.try_into().ok()?,
    })
}
