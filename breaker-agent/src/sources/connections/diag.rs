//! Lists and ends the TCP connections of one network namespace, through netlink's `inet_diag`.
//!
//! The layouts are those of the kernel's `inet_diag.h` and of `struct tcp_info`, which only grow at
//! their ends. The crates for this cannot end a connection, and do not read its cgroup.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use breaker_core::{Connection, SocketState, Time};
use bytemuck::{Pod, pod_read_unaligned};
use nix::{
    libc::{AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, NETLINK_SOCK_DIAG},
    libc::{NLM_F_ACK, NLM_F_DUMP, NLMSG_DONE, NLMSG_ERROR},
};
use socket2::{Socket, Type};

use super::survey::Namespace;
use crate::{
    bpf::sys,
    clock,
    net::netlink::{self, HEADER},
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const ATTRIBUTE_INFO: u16 = 2;
const ATTRIBUTE_CGROUP: u16 = 21;
/// The size of `struct inet_diag_msg`, which comes before the attributes.
const MESSAGE: usize = 72;

/// What names one socket, and whose it is.
#[derive(Clone, Copy, Debug)]
pub struct Handle {
    pub inode: u32,
    pub user: u32,
    pub cgroup: u64,
    family: u8,
    /// `struct inet_diag_sockid`
    id: [u8; 48],
}

impl Handle {
    /// The number by which the hooks know the socket too.
    pub fn cookie(&self) -> u64 {
        let [low, high] = pod_read_unaligned::<[u32; 2]>(&self.id[40..]).map(u64::from);
        high << 32 | low
    }

    /// The socket's own address.
    pub fn local(&self) -> SocketAddr {
        let ip = match self.family.into() {
            AF_INET => IpAddr::from(pod_read_unaligned::<[u8; 4]>(&self.id[4..8])),
            _ => IpAddr::from(pod_read_unaligned::<[u8; 16]>(&self.id[4..20])).to_canonical(),
        };
        SocketAddr::new(ip, u16::from_be_bytes([self.id[0], self.id[1]]))
    }
}

/// One socket that is connecting or established.
pub struct Entry<'a> {
    pub handle: Handle,
    pub peer: SocketAddr,
    /// It was dialled from this end.
    pub is_client: bool,
    pub is_connecting: bool,
    /// Its unread bytes, and those that were written and are not acknowledged.
    queues: (u32, u32),
    /// `struct tcp_info`
    info: &'a [u8],
    at: Time,
}

impl Entry<'_> {
    /// What the model is told of it.
    pub fn state(&self, connection: Connection) -> SocketState {
        let ages = field::<[u32; 4]>(self.info, 44).unwrap_or_default();
        let [sent, _, received, acknowledged] =
            ages.map(|millis| Time(self.at.0.saturating_sub(u64::from(millis) * 1_000_000)));
        let [bytes_acked, bytes_received] = field::<[u64; 2]>(self.info, 120).unwrap_or_default();
        let [bytes_sent, bytes_resent] = field::<[u64; 2]>(self.info, 200).unwrap_or_default();
        SocketState {
            connection,
            is_connecting: self.is_connecting,
            has_unread: self.queues.0 != 0,
            has_unacknowledged: self.queues.1 != 0,
            sending: (bytes_acked + bytes_sent).saturating_sub(bytes_resent),
            bytes_received,
            last_sent: (bytes_sent > 0).then_some(sent),
            last_received: (bytes_received > 0).then_some(received),
            last_heard: acknowledged.max(received),
            round_trip: Duration::from_micros(field::<u32>(self.info, 68).unwrap_or(0).into()),
        }
    }
}

/// While this exists, so does its namespace.
pub struct Diag(Socket);

impl Diag {
    /// In the agent's own namespace unless another is given, which takes `CAP_SYS_ADMIN`.
    pub fn open(namespace: Option<Namespace>) -> io::Result<Self> {
        let open = || Socket::new(AF_NETLINK.into(), Type::DGRAM, Some(NETLINK_SOCK_DIAG.into()));
        Namespace::socket(namespace, open).map(Self)
    }

    /// The number by which the hooks know its namespace.
    pub fn namespace_cookie(&self) -> io::Result<u64> {
        sys::netns_cookie_of(&self.0)
    }

    /// Hands over each socket in turn.
    pub fn list(&self, mut each: impl FnMut(Entry) -> Option<()>) -> io::Result<()> {
        for family in [AF_INET, AF_INET6] {
            self.send(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, family as u8, &[0; 48])?;
            self.receive(|message, at| _ = parse(message, at).and_then(&mut each))?;
        }
        Ok(())
    }

    /// One socket's state, which costs a thousandth of a list.
    pub fn look_up(&self, handle: &Handle, connection: Connection) -> Option<SocketState> {
        let mut found = None;
        self.send(SOCK_DIAG_BY_FAMILY, NLM_F_ACK, handle.family, &handle.id).ok()?;
        self.receive(|message, at| found = parse(message, at).map(|entry| entry.state(connection)))
            .ok()?;
        found
    }

    /// Its owner gets `ECONNABORTED`, and its peer a reset.
    pub fn destroy(&self, handle: &Handle) -> io::Result<()> {
        self.send(SOCK_DESTROY, NLM_F_ACK, handle.family, &handle.id)?;
        self.receive(|_, _| {})
    }

    fn send(&self, kind: u16, flags: i32, family: u8, id: &[u8; 48]) -> io::Result<()> {
        let body = [
            &[family, IPPROTO_TCP as u8, 1 << (ATTRIBUTE_INFO - 1), 0][..],
            &(1_u32 << ESTABLISHED | 1 << SYN_SENT).to_ne_bytes(),
            id,
        ];
        self.0.send(&netlink::request(kind, flags, &body)).map(drop)
    }

    fn receive(&self, mut each: impl FnMut(&[u8], Time)) -> io::Result<()> {
        let mut buffer = [0; 32 * 1024];
        loop {
            let length = (&self.0).read(&mut buffer)?;
            let (mut rest, at) = (&buffer[..length], clock::now());
            while let Some((length, kind)) = field::<u32>(rest, 0).zip(field::<u16>(rest, 4)) {
                let message =
                    rest.get(HEADER..length as usize).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(kind.into(), NLMSG_DONE | NLMSG_ERROR) {
                    let errno = field::<i32>(message, 0).filter(|&errno| errno < 0);
                    return errno.map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error(-errno)));
                }
                each(message, at);
                rest = rest.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn field<T: Pod>(bytes: &[u8], at: usize) -> Option<T> {
    bytes.get(at..at + size_of::<T>()).map(pod_read_unaligned)
}

fn attribute(message: &[u8], wanted: u16) -> Option<&[u8]> {
    netlink::find(message.get(MESSAGE..)?, wanted)
}

fn parse(message: &[u8], at: Time) -> Option<Entry<'_>> {
    let ([family, state], info) =
        (field::<[u8; 2]>(message, 0)?, attribute(message, ATTRIBUTE_INFO)?);
    let [_, unread, unacknowledged, user, inode]: [u32; 5] = field(message, 52)?;
    let is_bound_to_device = field::<u32>(message, 40)? != 0;
    if is_bound_to_device || ![ESTABLISHED, SYN_SENT].contains(&state) {
        return None;
    }
    let (acknowledged, unsent) = (field::<u64>(info, 120)?, field::<u32>(info, 144)?);
    let [bytes_sent, bytes_resent]: [u64; 2] = field(info, 200)?;
    let in_flight = u64::from(unacknowledged.saturating_sub(unsent));
    let ip = match family.into() {
        AF_INET => IpAddr::from(field::<[u8; 4]>(message, 24)?),
        _ => IpAddr::from(field::<[u8; 16]>(message, 24)?).to_canonical(),
    };
    let (cgroup, id) = (field(attribute(message, ATTRIBUTE_CGROUP)?, 0)?, message.get(4..52)?);
    Some(Entry {
        handle: Handle { inode, user, cgroup, family, id: id.try_into().ok()? },
        peer: SocketAddr::new(ip, u16::from_be(field(message, 6)?)),
        // Only a client has its SYN counted as an acknowledged byte.
        is_client: state == SYN_SENT || acknowledged + in_flight + bytes_resent == bytes_sent + 1,
        is_connecting: state == SYN_SENT,
        queues: (unread, unacknowledged),
        info,
        at,
    })
}
