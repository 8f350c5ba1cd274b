//! The interfaces that the XDP program can go on.

use anyhow::{Context, Result, ensure};
use aya::programs::XdpMode;
use nix::{
    ifaddrs::getifaddrs,
    libc::{ARPHRD_ETHER, ARPHRD_LOOPBACK},
};

use super::sys;

#[derive(Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    /// In the order to try them.
    pub modes: &'static [XdpMode],
}

impl Interface {
    pub fn find(name: &str) -> Result<Self> {
        let links: Vec<_> = getifaddrs()
            .context("cannot list the network interfaces")?
            .filter_map(|entry| Some((entry.interface_name, *entry.address?.as_link_addr()?)))
            .collect();
        let (_, link) = links.iter().find(|(found, _)| found == name).with_context(|| {
            let names: Vec<_> = links.iter().take(20).map(|(name, _)| name.as_str()).collect();
            format!("kernel.xdp: there is no Ethernet interface {name:?} in this network namespace; it has {}", names.join(", "))
        })?;
        ensure!(
            [ARPHRD_ETHER, ARPHRD_LOOPBACK].contains(&link.hatype()),
            "kernel.xdp: {name} does not carry Ethernet frames; name the interface that the clients' frames arrive on"
        );
        // In native mode a veth silently drops the reset, unless its peer has GRO on.
        let is_veth = sys::driver_of(name).is_ok_and(|driver| driver == "veth");
        let modes: &[XdpMode] =
            if is_veth { &[XdpMode::Skb] } else { &[XdpMode::Driver, XdpMode::Skb] };
        Ok(Self { name: name.into(), index: link.ifindex() as u32, modes })
    }
}
