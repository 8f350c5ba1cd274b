//! Tells the hooks whether this network namespace's loopback answers, on a kernel that refuses by a
//! rewrite. Where it does not, a refusal would hang, so the hooks let the connection by.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};
use breaker_common::{EVERYONE, Key};

use super::sys::Plain;

const INTERVAL: Duration = Duration::from_secs(5);
/// The reset is there when `connect()` returns, unless the kernel is very busy.
const PATIENCE: Duration = Duration::from_millis(200);
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub struct Loopbacks {
    dead: HashMap<MapData, Plain<Key>, u64>,
    /// The cookie of the agent's network namespace.
    pub(super) netns: u64,
    due: Instant,
}

impl Loopbacks {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self { dead: map.try_into()?, netns: 0, due: Instant::now() })
    }

    pub fn is_due(&self) -> bool {
        self.due <= Instant::now()
    }

    /// Returns the trouble, if IPv4 has one. Many a host has no IPv6 at all, which troubles nobody.
    pub async fn check(
        &mut self,
        connect: impl AsyncFn(SocketAddr, Duration) -> io::Result<()>,
    ) -> Option<String> {
        self.due = Instant::now() + INTERVAL;
        let mut trouble = None;
        for address in LOOPBACKS.map(|ip| SocketAddr::new(ip, 0)) {
            let key = Plain(Key::new(EVERYONE, address).loopback_beside(self.netns));
            let result = connect(address, PATIENCE).await;
            if matches!(result, Err(error) if error.kind() == ErrorKind::ConnectionRefused) {
                _ = self.dead.remove(&key);
                continue;
            }
            _ = self.dead.insert(key, u64::MAX, 0);
            if address.is_ipv4() {
                trouble = Some(format!(
                    "nothing is refused in the agent's network namespace: this kernel refuses by \
                     a connect to {address}, and that gets no reset; bring lo up, and let it through the firewall"
                ));
            }
        }
        trouble
    }
}
