//! Sockets of another cgroup. A socket keeps the cgroup of the process that made it, so a helper
//! there makes it and hands it over.

use std::{
    io::{IoSlice, IoSliceMut, Read, Write, stdin},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::Mutex,
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Dial, Lab, Process, address, ms};

pub struct Sockets {
    channel: Mutex<UnixStream>,
    _helper: Process,
}

impl Sockets {
    pub fn of(cgroup: &Path) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut helper = Lab::command_in(cgroup, Lab::program());
        let _helper = Process::spawn(helper.arg("sockets").stdin(OwnedFd::from(theirs)));
        Self { channel: Mutex::new(ours), _helper }
    }

    pub fn make(&self, ipv6: bool, udp: bool) -> Socket {
        let domain = if ipv6 { Domain::IPV6 } else { Domain::IPV4 };
        self.make_any(domain, if udp { Type::DGRAM } else { Type::STREAM }, 0.into())
    }

    /// A client that gives up after 600 ms, which is long enough to count.
    pub fn dial(&self, target: &str) -> Dial {
        let target = address(target);
        Dial::of(self.make(target.is_ipv6(), false).connect_timeout(&target.into(), ms(600)))
    }

    pub fn make_any(&self, domain: Domain, style: Type, protocol: Protocol) -> Socket {
        let mut channel = self.channel.lock().unwrap();
        channel
            .write_all(bytemuck::bytes_of::<[i32; 3]>(&[
                domain.into(),
                style.into(),
                protocol.into(),
            ]))
            .unwrap();
        let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
        let mut buffers = [IoSliceMut::new(&mut byte)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message =
            recvmsg::<()>(channel.as_raw_fd(), &mut buffers, Some(&mut space), flags).unwrap();
        let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs().unwrap().next()
        else {
            panic!("the helper sent no socket")
        };
        // SAFETY: the kernel has just given this descriptor to us, and nothing else knows it.
        #[allow(unsafe_code)]
        unsafe {
            Socket::from_raw_fd(descriptors[0])
        }
    }

    /// The helper's side, where the channel is standard input.
    pub fn serve() {
        let mut request = [0; 12];
        while stdin().read_exact(&mut request).is_ok() {
            let [domain, style, protocol]: [i32; 3] = bytemuck::cast(request);
            let socket = Socket::new(domain.into(), style.into(), Some(protocol.into())).unwrap();
            let rights = [ControlMessage::ScmRights(&[socket.as_raw_fd()])];
            sendmsg::<()>(0, &[IoSlice::new(&[0])], &rights, MsgFlags::empty(), None).unwrap();
        }
    }
}
