//! Another program that holds the connect hook exclusively, as an older Cilium does.
//!
//! The kernel runs such a program only where no cgroup below it has one, so the agent's own hook
//! would take its place. With a network plugin, that would cut every pod off from every Service.

use std::{
    fs::{self, File},
    os::fd::{AsFd, AsRawFd},
};

use aya::{Ebpf, EbpfLoader, maps::Array, programs::CgroupSockAddr};
use breaker_common::Vitals;
use breaker_tests::*;
use nix::libc::{SYS_bpf, c_long, syscall};

use crate::A;

const ATTACH: c_long = 8;
const DETACH: c_long = 9;
const ALLOW_OVERRIDE: u32 = 1;

/// A copy of our own hook. It has no lease, so all it does is to note that it has run.
struct Plugin(Ebpf);

impl Plugin {
    fn load() -> Self {
        let object = fs::read(repository("breaker-agent/bpf/breaker.bpf.o")).unwrap();
        let mut plugin = Self(
            EbpfLoader::new().override_global("AYA_LOG_LEVEL", &0u8, true).load(&object).unwrap(),
        );
        plugin.hook().load().unwrap();
        plugin
    }

    fn hook(&mut self) -> &mut CgroupSockAddr {
        self.0.program_mut("connect4_legacy_plain").unwrap().try_into().unwrap()
    }

    /// aya attaches only by links, which are never exclusive.
    #[allow(unsafe_code)]
    fn command(&mut self, command: c_long, lab: &Lab, flags: u32) {
        const INET4_CONNECT: u32 = 10;
        let (cgroup, program) =
            (File::open(&lab.cgroup).unwrap(), self.hook().fd().unwrap().as_fd().as_raw_fd());
        let request = [cgroup.as_raw_fd() as u32, program as u32, INET4_CONNECT, flags];
        // SAFETY: `request` has the size that is given, and the kernel only reads it.
        let result = unsafe { syscall(SYS_bpf, command, request.as_ptr(), size_of_val(&request)) };
        assert_eq!(result, 0);
    }

    fn sees_a_connect(&mut self, lab: &Lab) -> bool {
        const WORDS: usize = size_of::<Vitals>() / 8;
        let mut vitals: Array<_, [u64; WORDS]> =
            self.0.map_mut("VITALS").unwrap().try_into().unwrap();
        vitals.set(0, [0; WORDS], 0).unwrap();
        lab.dial(A);
        bytemuck::cast::<_, Vitals>(vitals.get(&0, 0).unwrap()).saw_connect != 0
    }
}

#[test]
fn an_exclusive_hook_is_not_displaced_and_does_not_stop_the_agent_whichever_comes_first() {
    let lab = Lab::new();
    let (_server, mut plugin) = (Server::start(A), Plugin::load());
    plugin.command(ATTACH, &lab, ALLOW_OVERRIDE);
    let agent = lab.agent(&Lab::direct(&[A], "", ""));
    agent.cli(&["force", "open", A]);
    for _ in ["before the agent", "after it"] {
        until("it stands back", || agent.status()["problems"].to_string().contains("exclusively"));
        assert!(plugin.sees_a_connect(&lab));
        assert_eq!(lab.dial(A), Dial::Connected);
        plugin.command(DETACH, &lab, 0);
        until("it steps in", || lab.dial(A) == Dial::Refused);
        plugin.command(ATTACH, &lab, 0);
    }
}
