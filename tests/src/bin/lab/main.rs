//! Programs on the tests' rig. `cargo xtask` builds them, and runs them as root.

mod demo;

use std::{
    io::{IoSlice, Read, stdin},
    os::fd::AsRawFd,
};

use clap::Parser;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use socket2::{Domain, Socket, Type};

#[derive(Parser)]
enum Program {
    Demo,
    /// Make sockets for `Lab::socket`, which is at the other end of standard input
    #[command(hide = true)]
    Sockets,
}

fn main() {
    match Program::parse() {
        Program::Demo => demo::run(),
        Program::Sockets => make_sockets(),
    }
}

fn make_sockets() {
    let mut request = [0; 2];
    while stdin().read_exact(&mut request).is_ok() {
        let [ipv6, udp] = request.map(|flag| flag == 1);
        let socket = Socket::new(
            if ipv6 { Domain::IPV6 } else { Domain::IPV4 },
            if udp { Type::DGRAM } else { Type::STREAM },
            None,
        )
        .unwrap();
        let descriptors = [socket.as_raw_fd()];
        sendmsg::<()>(
            0,
            &[IoSlice::new(&[0])],
            &[ControlMessage::ScmRights(&descriptors)],
            MsgFlags::empty(),
            None,
        )
        .unwrap();
    }
}
