//! A slow or lossy link, on kernels that lack netem.
//!
//! Packets for [`Link::FAR`] leave by a TUN device. A thread swaps their two addresses, which keeps
//! the checksums right, and hands them back later. So they reach a server on [`Link::NEAR`].

use std::{
    collections::HashMap,
    fs::File,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{Read, Write},
    os::fd::AsRawFd,
    sync::mpsc,
    thread::{sleep, spawn},
    time::{Duration, Instant},
};

use nix::libc;

use crate::sh;

/// The link goes when this is dropped.
pub struct Link(());

impl Link {
    /// Where the server listens.
    pub const NEAR: &str = "198.51.100.1:80";
    /// What its clients dial.
    pub const FAR: &str = "198.51.100.2:80";

    /// `loss` is the share of packets that is dropped, in each direction.
    pub fn new(round_trip: Duration, loss: f64) -> Self {
        let mut device = open_tun();
        sh("ip address add 198.51.100.1/30 dev slow; ip link set slow up");
        let (mut writer, (queue, delayed)) = (device.try_clone().unwrap(), mpsc::channel());
        spawn(move || {
            let (mut buffer, mut losses) = ([0; 2048], Losses::default());
            while let Ok(length) = device.read(&mut buffer) {
                let mut packet = buffer[..length].to_vec();
                let is_tcp = packet[0] == 0x45 && packet[9] == 6;
                if is_tcp && losses.draw(&packet[20..]) >= loss {
                    packet[12..20].rotate_left(4);
                    _ = queue.send((Instant::now() + round_trip / 2, packet));
                }
            }
        });
        spawn(move || {
            for (due, packet) in delayed {
                sleep(due.saturating_duration_since(Instant::now()));
                _ = writer.write(&packet);
            }
        });
        Self(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        sh("ip link delete slow");
    }
}

/// Decides by a packet's place in its connection, so that two runs lose the same packets and their
/// times can be compared.
#[derive(Default)]
struct Losses {
    /// Each connection's number, by the client's port.
    connections: HashMap<u16, usize>,
    first_sequence: HashMap<(u16, u16), u32>,
    /// How often each packet has been sent.
    copies: HashMap<(usize, bool, u32, bool), u32>,
}

impl Losses {
    /// A number from 0 to 1.
    fn draw(&mut self, tcp: &[u8]) -> f64 {
        let port = |at: usize| u16::from_be_bytes([tcp[at], tcp[at + 1]]);
        let (from, to, count) = (port(0), port(2), self.connections.len());
        let connection = *self.connections.entry(from.max(to)).or_insert(count);
        let sequence = u32::from_be_bytes(tcp[4..8].try_into().unwrap());
        let offset =
            sequence.wrapping_sub(*self.first_sequence.entry((from, to)).or_insert(sequence));
        let packet = (connection, from > to, offset, tcp.len() > usize::from(tcp[12] >> 4) * 4);
        let copy = self.copies.entry(packet).and_modify(|copy| *copy += 1).or_default();
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((packet, *copy));
        hash as f64 / u64::MAX as f64
    }
}

fn open_tun() -> File {
    let device = File::options().read(true).write(true).open("/dev/net/tun");
    let device = device.expect("this needs /dev/net/tun");
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
    let mut request = libc::ifreq {
        ifr_name: [0; 16],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags },
    };
    request.ifr_name[..4].copy_from_slice(&b"slow".map(|byte| byte as libc::c_char));
    // SAFETY: `request` is what TUNSETIFF takes, and outlives the call.
    #[allow(unsafe_code)]
    let result = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF as _, &raw mut request) };
    assert_eq!(result, 0, "cannot make a TUN device");
    device
}
