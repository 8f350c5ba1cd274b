//! Lists and ends the TCP connections of one network namespace, through netlink's `inet_diag`.
//!
//! The layouts are those of the kernel's `inet_diag.h` and of `struct tcp_info`, which only grow at
//! their ends. The crates for this cannot end a connection, and do not read its cgroup.

use std::{
    fs::File,
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytemuck::{Pod, pod_read_unaligned};
use nix::{
    libc::{AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, NETLINK_SOCK_DIAG},
    libc::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR},
    sched::{CloneFlags, setns},
};
use socket2::{Socket, Type};

use crate::bpf::sys;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const ESTABLISHED: u32 = 1;
const ATTRIBUTE_INFO: u16 = 2;
const ATTRIBUTE_CGROUP: u16 = 21;
const HEADER: usize = 16;
const MESSAGE: usize = 72;

/// An established connection that was dialled from this host, and has nothing left to send or read.
#[derive(Clone, Debug)]
pub struct Settled {
    pub cookie: u64,
    pub inode: u32,
    pub user: u32,
    pub cgroup: u64,
    pub peer: SocketAddr,
    pub round_trip: Duration,
    /// How long ago it last sent data, if it has.
    pub sent: Option<Duration>,
    /// How long ago it last got data, if it has.
    pub received: Option<Duration>,
    /// How long ago it last got anything from its peer.
    pub heard: Duration,
    family: u8,
    /// `struct inet_diag_sockid`
    id: [u8; 48],
}

/// While this exists, so does its namespace.
pub struct Diag(Socket);

impl Diag {
    /// In the agent's own namespace unless another is given, which takes `CAP_SYS_ADMIN`.
    pub fn open(namespace: Option<File>) -> io::Result<Self> {
        let open = || Socket::new(AF_NETLINK.into(), Type::DGRAM, Some(NETLINK_SOCK_DIAG.into()));
        let Some(namespace) = namespace else { return open().map(Self) };
        let enter_and_open = || {
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            open().map(Self)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, enter_and_open)?;
            thread.join().expect("a panic ends the process")
        })
    }

    pub fn namespace_cookie(&self) -> io::Result<u64> {
        sys::netns_cookie_of(&self.0)
    }

    pub fn settled(&self) -> io::Result<Vec<Settled>> {
        let mut all = Vec::new();
        for family in [AF_INET, AF_INET6] {
            self.send(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, family as u8, &[0; 48])?;
            self.receive(|message| all.extend(parse(message)))?;
        }
        Ok(all)
    }

    /// Its owner gets `ECONNABORTED`, and its peer a reset.
    pub fn destroy(&self, connection: &Settled) -> io::Result<()> {
        self.send(SOCK_DESTROY, NLM_F_ACK, connection.family, &connection.id)?;
        self.receive(|_| {})
    }

    fn send(&self, kind: u16, flags: i32, family: u8, id: &[u8; 48]) -> io::Result<()> {
        let request = [
            &(HEADER as u32 + 56).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &((NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            &[0; 8],
            &[family, IPPROTO_TCP as u8, 1 << (ATTRIBUTE_INFO - 1), 0],
            &(1_u32 << ESTABLISHED).to_ne_bytes(),
            id,
        ];
        self.0.send(&request.concat()).map(drop)
    }

    fn receive(&self, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let mut buffer = [0; 32 * 1024];
        loop {
            let length = (&self.0).read(&mut buffer)?;
            let mut rest = &buffer[..length];
            while let Some((length, kind)) = field::<u32>(rest, 0).zip(field::<u16>(rest, 4)) {
                let message =
                    rest.get(HEADER..length as usize).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(kind.into(), NLMSG_DONE | NLMSG_ERROR) {
                    let errno = field::<i32>(message, 0).filter(|&errno| errno < 0);
                    return errno.map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error(-errno)));
                }
                each(message);
                rest = rest.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn field<T: Pod>(bytes: &[u8], at: usize) -> Option<T> {
    bytes.get(at..at + size_of::<T>()).map(pod_read_unaligned)
}

fn attribute(message: &[u8], wanted: u16) -> Option<&[u8]> {
    let mut rest = message.get(MESSAGE..)?;
    loop {
        let length = usize::from(field::<u16>(rest, 0)?);
        let value = rest.get(4..length)?;
        if field::<u16>(rest, 2)? == wanted {
            return Some(value);
        }
        rest = rest.get(length.next_multiple_of(4)..)?;
    }
}

fn parse(message: &[u8]) -> Option<Settled> {
    let (family, info) = (*message.first()?, attribute(message, ATTRIBUTE_INFO)?);
    let [_, unread, unacknowledged, user, inode]: [u32; 5] = field(message, 52)?;
    let [acknowledged, bytes_received]: [u64; 2] = field(info, 120)?;
    let [bytes_sent, bytes_resent]: [u64; 2] = field(info, 200)?;
    // Only a client has its SYN counted as an acknowledged byte.
    let is_client = acknowledged + bytes_resent == bytes_sent + 1;
    let is_bound_to_device = field::<u32>(message, 40)? != 0;
    if !is_client || is_bound_to_device || unread != 0 || unacknowledged != 0 {
        return None;
    }
    let ip = match family.into() {
        AF_INET => IpAddr::from(field::<[u8; 4]>(message, 24)?),
        _ => IpAddr::from(field::<[u8; 16]>(message, 24)?).to_canonical(),
    };
    let [sent, _, received, heard] =
        field::<[u32; 4]>(info, 44)?.map(|millis| Duration::from_millis(millis.into()));
    let [low, high] = field::<[u32; 2]>(message, 44)?.map(u64::from);
    Some(Settled {
        cookie: high << 32 | low,
        inode,
        user,
        cgroup: field(attribute(message, ATTRIBUTE_CGROUP)?, 0)?,
        peer: SocketAddr::new(ip, u16::from_be(field(message, 6)?)),
        round_trip: Duration::from_micros(field::<u32>(info, 68)?.into()),
        sent: (bytes_sent > 0).then_some(sent),
        received: (bytes_received > 0).then_some(received),
        heard: heard.min(received),
        family,
        id: message.get(4..52)?.try_into().ok()?,
    })
}
