//! Firewall rules for the network namespace of the calling thread. They stand for what lies between
//! a client and its server: a rate limit, a ban, or a NAT that has forgotten one flow.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use crate::{address, sh};

/// One nftables table, which sees each packet as it arrives.
pub struct Firewall(String);

impl Firewall {
    /// Applies `rules`, which are in the language of `nft` and separated by semicolons.
    pub fn with(rules: &str) -> Self {
        Self::declaring("", rules)
    }

    /// Lets everything by, and counts the SYNs to `target`.
    pub fn counting(target: &str) -> Self {
        Self::with(&format!("{} counter", syn_to(target)))
    }

    /// Rejects the sixth SYN to `target` in a short time, as `ufw limit` does, and counts them all.
    pub fn rate_limit(target: &str) -> Self {
        let syn = syn_to(target);
        Self::with(&format!("{syn} counter; {syn} limit rate over 2/minute burst 5 packets reject"))
    }

    /// Bans a host that sends four SYNs to `target` within `quiet`, until it has sent none for that
    /// long. It counts them all.
    pub fn ban(target: &str, quiet: Duration) -> Self {
        let (syn, quiet) = (syn_to(target), quiet.as_secs());
        let ban = "update @banned { ip saddr } drop";
        Self::declaring(
            &format!("set banned {{ type ipv4_addr; flags dynamic, timeout; timeout {quiet}s; }};"),
            &format!(
                "{syn} counter; {syn} ip saddr @banned {ban}; {syn} limit rate over {}/hour burst 3 packets {ban}",
                3 * 3600 / quiet
            ),
        )
    }

    /// Drops both directions of the connections to `target` that are established now, and lets new
    /// ones by.
    #[track_caller]
    pub fn dropping_flows_to(target: &str) -> Self {
        let sockets = sh(&format!("ss -Htn state established dst {target}"));
        let local_addresses = sockets.lines().filter_map(|line| line.split_whitespace().nth(2));
        let ports: Vec<_> = local_addresses.filter_map(|local| local.rsplit(':').next()).collect();
        assert!(!ports.is_empty(), "nobody is connected to {target}");
        let ports = ports.join(", ");
        Self::with(&format!("tcp sport {{ {ports} }} drop; tcp dport {{ {ports} }} drop"))
    }

    /// Drops what belongs to no known connection, and forgets a connection that has been idle for
    /// `idle`, as a NAT does.
    pub fn forgetful_nat(idle: Duration) -> Self {
        let firewall = Self::with("meta l4proto tcp ct state invalid drop");
        sh(&format!(
            "cd /proc/sys/net/netfilter; echo 0 > nf_conntrack_tcp_loose
             echo {} > nf_conntrack_tcp_timeout_established",
            idle.as_secs()
        ));
        firewall
    }

    /// How many SYNs it has counted, retransmissions included.
    pub fn syns(&self) -> usize {
        let listing = sh(&format!("nft list table inet {}", self.0));
        let (_, rest) = listing.split_once("counter packets ").expect("it has no counter");
        rest.split(' ').next().unwrap().parse().unwrap()
    }

    /// Removes the rules. Otherwise they last as long as the namespace.
    pub fn remove(self) {
        sh(&format!("nft delete table inet {}", self.0));
    }

    fn declaring(sets: &str, rules: &str) -> Self {
        static TABLES: AtomicUsize = AtomicUsize::new(0);
        let table = format!("firewall{}", TABLES.fetch_add(1, Relaxed));
        // It comes before the lab's black holes, so that it counts what they drop.
        sh(&format!(
            "nft 'table inet {table} {{ {sets} chain rules {{ type filter hook input priority -10; {rules}; }}; }}'"
        ));
        Self(table)
    }
}

fn syn_to(target: &str) -> String {
    let target = address(target);
    let family = if target.is_ipv4() { "ip" } else { "ip6" };
    format!(
        "{family} daddr {} tcp dport {} tcp flags & (syn | ack) == syn",
        target.ip(),
        target.port()
    )
}
