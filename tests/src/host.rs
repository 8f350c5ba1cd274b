//! Another machine: a network namespace, joined to the lab's by a veth.

use std::{fs::File, os::fd::AsRawFd};

use nix::sched::{CloneFlags, setns, unshare};

use crate::{lab::await_ipv6, sh};

pub struct Host(File);

impl Host {
    /// A host with nothing but loopback.
    pub fn isolated() -> Self {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            sh("ip link set lo up");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        std::thread::spawn(make).join().unwrap()
    }

    /// The network namespace that a process lives in.
    pub fn of_process(pid: &str) -> Self {
        Self(File::open(format!("/proc/{pid}/ns/net")).unwrap())
    }

    /// It is 10.9.N.2 and fd09:N::2, and routes through the lab, whose end of the link is `name`.
    pub fn behind_gateway(name: &str, net: u8) -> Self {
        let host = Self::isolated();
        let addresses = |device: &str, last: u8| {
            format!(
                "echo 0 > /proc/sys/net/ipv6/conf/{device}/accept_dad; ip link set {device} up
                 ip address add 10.9.{net}.{last}/24 dev {device}; ip address add fd09:{net}::{last}/64 dev {device}"
            )
        };
        sh(&format!(
            "ip link add {name} type veth peer name eth0 netns {}; {}
             echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding",
            host.path(),
            addresses(name, 1),
        ));
        host.run(|| {
            sh(&format!(
                "{}; ip route add default via 10.9.{net}.1; ip route add default via fd09:{net}::1",
                addresses("eth0", 2)
            ));
            await_ipv6("eth0");
        });
        await_ipv6(name);
        host
    }

    /// For `ip` and `nsenter`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter_and_work = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }
}
