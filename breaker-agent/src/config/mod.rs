//! This module turns the file, the environment and the flags into a [`Config`]. The file is first
//! parsed as it is written, and then resolved into types that cannot be wrong. Each error names its
//! file, line and key.

mod annotation;
mod document;
mod environment;
mod forward_proxy;
mod keys;
mod lint;
mod location;
mod origins;
mod policy;
mod raw;
mod resolve;
#[cfg(test)]
mod tests;
mod trust;
mod upstreams;
mod values;
mod webhook;

use std::{
    fs::File,
    io::Read,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use breaker_core::{HostPattern, NeverRefuse, Policy};
pub use environment::Environment;
use hyper::{HeaderMap, Method, StatusCode};
pub use keys::{policy_json, policy_text};
pub use location::{Host, Location, Scheme, redact, redact_target};
pub use origins::Origins;
pub use policy::Layered;
pub use trust::{Trust, crypto};
pub use values::{
    CgroupChoice, FromText, MaxWait, Protocol, Seconds, Word, break_on_names, nearest,
};
pub use webhook::Webhook;

pub const DEFAULT_SOCKET: &str = "/run/breaker/admin.sock";
/// Room for the most endpoints allowed, each with a table of its own.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// Names the place, the value and the way out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

/// Where a configuration comes from. Flags beat the environment, which beats the file.
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub path: Option<PathBuf>,
    pub mode: Mode,
    pub environment: Environment,
    pub cgroup: Option<CgroupChoice>,
    pub socket: Option<PathBuf>,
    /// These are added to the file's.
    pub never_refuse: Vec<HostPattern>,
    pub max_waits: Vec<MaxWait>,
    /// `socket` is from the environment, where it may have been meant for another agent.
    pub socket_is_inherited: bool,
}

/// The command that the configuration is for, since some defaults differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Run,
    Exec,
    /// As `Run`, but for a user who may not read the secrets.
    Check,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The global settings, as they apply to addresses that are not listed.
    pub defaults: Policy,
    /// The same, with where each came from, and ready for a Service's annotations.
    pub layers: Layered,
    /// Nothing is stopped, whatever any override, annotation or command says.
    pub observe_only: bool,
    /// Sorted by name.
    pub upstreams: Vec<Arc<Upstream>>,
    pub kernel: Kernel,
    pub kubernetes: Kubernetes,
    pub admin: Admin,
    pub limits: Limits,
    pub warnings: Vec<String>,
    /// The file sets nothing at all.
    pub is_blank: bool,
    /// It is `exec`'s, which reports on its job.
    pub is_for_job: bool,
}

#[derive(Debug, PartialEq)]
pub struct Upstream {
    pub name: String,
    /// With port 0, the kernel chooses one.
    pub listen: Option<SocketAddr>,
    /// The default pool, then the fallback pool.
    pub endpoints: Vec<Endpoint>,
    pub min_pool_size: usize,
    pub retries: usize,
    pub max_in_flight: Option<usize>,
    pub retry_budget_percent: Option<f64>,
    pub max_open_percent: Option<f64>,
    pub slow_start: Option<Duration>,
    pub credentials_to_fallback: bool,
    pub access_log: bool,
    pub steer: bool,
    pub trust: Trust,
    pub protocol: Protocol,
    pub probe: Option<Box<Probe>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub location: Arc<Location>,
    /// The company's proxy, if the agent reaches the endpoint through one.
    pub via: Option<Box<Location>>,
    pub fallback: bool,
    pub policy: Arc<Policy>,
    pub origins: Origins,
}

impl Endpoint {
    /// The host that the agent connects to, unless that is an IP address.
    pub fn dialled_name(&self) -> Option<&str> {
        match &self.via.as_deref().unwrap_or(&self.location).host {
            Host::Name(name) => Some(name),
            Host::Ip(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub method: Method,
    pub path: String,
    pub headers: HeaderMap,
    pub interval: Duration,
    pub timeout: Duration,
    pub verify: bool,
    /// Empty: any of 200-399.
    pub expect: Vec<StatusCode>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    pub cgroup: Option<CgroupChoice>,
    pub discover: bool,
    pub names: bool,
    pub steer_within_names: bool,
    /// The Kubernetes API is among them.
    pub never_refuse: NeverRefuse,
    /// `max_wait` for single hosts.
    pub max_waits: Vec<(HostPattern, Duration)>,
    pub xdp: Vec<String>,
}

/// Which pods `cgroup = "pods"` guards, and what else the agent asks of the API server.
#[derive(Clone, Debug, PartialEq)]
pub struct Kubernetes {
    /// Empty: all.
    pub namespaces: Vec<String>,
    pub exclude_namespaces: Vec<String>,
    pub selector: String,
    pub quorum: usize,
    /// Services may opt in, by their annotations.
    pub services: bool,
    /// Namespaces and pods may choose their mode, by an annotation.
    pub modes: bool,
    pub events: bool,
    /// The ConfigMap with the fleet's holds, in the agent's own namespace.
    pub holds: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admin {
    pub listen: Option<SocketAddr>,
    pub socket: Option<PathBuf>,
    /// The agent goes on without the socket if it cannot have it.
    pub socket_is_optional: bool,
    pub token: Option<Token>,
    pub state_file: Option<PathBuf>,
    pub webhook: Option<Webhook>,
    pub allowed_hosts: Vec<String>,
    pub nora_metrics: bool,
}

#[derive(Clone, PartialEq)]
pub struct Token(pub String);

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Token(..)")
    }
}

/// What the proxy allows its clients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub max_header_bytes: usize,
    pub header_timeout: Duration,
    pub idle_timeout: Duration,
    pub stall_timeout: Duration,
    pub max_connections: usize,
    pub drain_timeout: Duration,
}

impl Source {
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.parse(&self.read()?)
    }

    /// The file's text, which is empty if there is no file.
    pub fn read(&self) -> Result<String, ConfigError> {
        let Some(path) = &self.path else { return Ok(String::new()) };
        let fail = |why: String| ConfigError(format!("{}: {why}", path.display()));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| fail(format!("cannot read the config: {error}")))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(fail(format!("a config may be at most {} MiB", MAX_FILE_BYTES >> 20)));
        }
        String::from_utf8(bytes).map_err(|error| fail(format!("{error}; save the file as UTF-8")))
    }

    pub fn parse(&self, text: &str) -> Result<Config, ConfigError> {
        resolve::resolve(self, text)
    }

    /// `admin.socket` alone. The agent must be reachable just when the rest of its file is broken,
    /// and from a shell that lacks its secrets.
    pub fn socket_in_file(&self) -> Option<PathBuf> {
        let socket = document::salvage(&self.read().ok()?, "admin", "socket")?;
        Some(self.beside_file(socket.trim().as_ref()))
    }

    /// A path in the file is relative to the file.
    fn beside_file(&self, path: &Path) -> PathBuf {
        self.path.as_deref().and_then(Path::parent).map_or(path.into(), |folder| folder.join(path))
    }
}

impl Config {
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.upstreams.iter().flat_map(|upstream| &upstream.endpoints)
    }

    /// Whether any address's unanswered ClientHellos count.
    pub fn watches_silence(&self) -> bool {
        self.kernel.discover || self.endpoints().any(|endpoint| endpoint.policy.break_on.silence)
    }

    /// Whether the agent has circuits for addresses that are not listed.
    pub fn has_unlisted(&self) -> bool {
        self.kernel.discover || self.kubernetes.services || self.upstreams.is_empty()
    }

    /// Whether any circuit's policy lets it stop anything.
    pub fn is_enabled(&self) -> bool {
        let is_any = (self.defaults.enabled && self.has_unlisted())
            || self.endpoints().any(|endpoint| endpoint.policy.enabled);
        is_any && !self.observe_only
    }
}
