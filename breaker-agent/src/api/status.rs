//! The state of every circuit, and who has been stopped.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{HoldInForce, Mode, Safety, State, Who};

/// `GET /api/status`
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Whether anything at all is enforced.
    pub enforcing: bool,
    pub paused: bool,
    pub mode: Mode,
    /// The config's switch that beats all others.
    pub observe_only: bool,
    pub holds: Vec<HoldInForce>,
    /// Whether they outlast a restart.
    pub keeps_holds: bool,
    pub version: String,
    pub now: String,
    pub started: String,
    /// Why the file on disk is not the config that is running, if it is not.
    pub config_error: Option<String>,
    /// What keeps the agent from guarding all that it was asked to.
    pub problems: Vec<String>,
    pub cgroup: Option<String>,
    pub xdp: Vec<String>,
    /// With `cgroup = "pods"`, the enrolled pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<Vec<String>>,
    /// Whether the admin port takes commands, given the token.
    pub http_control: bool,
    /// One for each outage, however many circuits it has opened. The oldest comes first.
    pub down: Vec<Outage>,
    pub upstreams: Vec<Upstream>,
    pub discovered: Vec<Address>,
    /// For all the addresses that are not listed, if they can have circuits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unlisted: Option<Safety>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub services: Option<Services>,
    /// The latest first.
    pub callers: Vec<Caller>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Upstream {
    pub name: String,
    pub listen: Option<SocketAddr>,
    /// Requests that the proxy answered with 503 because no endpoint was usable.
    pub rejected: u64,
    pub would_reject: u64,
    /// The same with the connections that the kernel has refused, or would have.
    pub stopped: u64,
    pub would_stop: u64,
    pub mode: Mode,
    pub safety: Safety,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Circuit {
    pub state: State,
    pub reason: String,
    /// While it is down, that is the first failure of its outage.
    pub since: String,
    pub retry_in_ms: Option<u64>,
    pub forced: bool,
    /// From when to when it was down before, within the last quarter of an hour.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<[String; 2]>,
    /// If there were more such outages than are kept, from when on they are all there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub known_since: Option<String>,
}

/// Something that is down, with what that means for its callers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outage {
    /// For people. It says whose backend it is, or which pod has found it down.
    pub name: String,
    /// As commands take it: `name:url` or `ip:port`.
    pub target: String,
    #[serde(flatten)]
    pub circuit: Circuit,
    /// What happens to the next call.
    pub effect: String,
    /// The first few, by name, of those who were refused, steered or cut since it began.
    pub callers: Vec<String>,
    pub callers_total: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub url: String,
    /// `default` or `fallback`.
    pub pool: String,
    /// Whether it takes its turn now.
    pub active: bool,
    pub enabled: bool,
    #[serde(flatten)]
    pub circuit: Circuit,
    /// What is wrong with its name, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<String>,
    pub addresses: Vec<Address>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Address {
    pub address: SocketAddr,
    /// Its Service or pod, and what the guarded programs looked up to get it, the latest first.
    pub names: Vec<String>,
    #[serde(flatten)]
    pub caller: Who,
    #[serde(flatten)]
    pub circuit: Circuit,
    /// Whether the kernel refuses it now, for its own circuit or on behalf of its endpoints.
    pub refusing: bool,
    /// Its circuit has tripped, but so long ago that every caller is let by as a trial.
    pub stale: bool,
    /// Whether its callers may be stopped, or are only observed.
    pub enforced: bool,
    /// Whether the proxy prefers the name's other addresses now, since this one failed it.
    pub set_aside: bool,
    pub refused: u64,
    pub would_refuse: u64,
    /// Of those, the ones that went on to succeed.
    pub would_refuse_wrongly: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backends: Option<Backends>,
    /// Where the kernel sends its clients now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steered_to: Option<SocketAddr>,
    pub steered: u64,
    /// Waiting clients whose connections were cut.
    pub freed: u64,
}

/// What one pod has found out about the backends of a Service.
#[derive(Debug, Serialize, Deserialize)]
pub struct Backends {
    pub total: usize,
    /// How many its connects are steered to. With none, they are left to kube-proxy.
    pub steered_to: usize,
    pub failed: Vec<Backend>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Backend {
    pub address: SocketAddr,
    /// Its pod, if it is one.
    pub names: Vec<String>,
    #[serde(flatten)]
    pub circuit: Circuit,
}

/// The Kubernetes Services that have opted in.
#[derive(Debug, Serialize, Deserialize)]
pub struct Services {
    pub opted_in: usize,
    /// Those whose backends have no circuits: the first hundred of them.
    pub left_alone: Vec<LeftAlone>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LeftAlone {
    pub name: String,
    pub why: String,
}

/// Someone whose connections or requests were refused, steered or freed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Caller {
    pub layer: Layer,
    /// 0 if the process is not known.
    pub pid: u64,
    /// How many processes of this program the row stands for. `pid` is the latest of them.
    pub processes: u64,
    pub command: String,
    /// A name, or else a number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<String>,
    /// The systemd service or scope that the cgroup belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// For XDP and the proxy, which see only where a client calls from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<IpAddr>,
    #[serde(flatten)]
    pub caller: Who,
    /// What it dialled. For the proxy, that is the proxy's port.
    pub address: Option<SocketAddr>,
    /// The upstream, Service or host that the address belongs to.
    pub names: Vec<String>,
    pub refused: u64,
    pub steered: u64,
    pub freed: u64,
    pub last: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    #[default]
    Connect,
    Xdp,
    Proxy,
}
