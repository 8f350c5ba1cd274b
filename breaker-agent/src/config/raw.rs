//! These types are the file as it is written, apart from the policy's keys, which `keys` declares.
//! Every key is optional, and one that is checked later keeps its place in the file.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use breaker_core::HostPattern;
use hyper::{Method, StatusCode};
use serde::Deserialize;
use toml::Spanned;

use super::{
    keys::PolicyTable,
    values::{Amount, CgroupChoice, Count, OrOff, Protocol, Scalar, Seconds},
};

pub const TABLES: [&str; 6] =
    ["circuit_breaker", "upstreams", "kernel", "kubernetes", "admin", "limits"];

pub type Key<T> = Option<Spanned<Scalar<T>>>;
pub type List<T> = Option<Spanned<Vec<Scalar<T>>>>;
pub type Named<T> = BTreeMap<Spanned<String>, T>;

pub fn get<T: Clone>(key: &Key<T>) -> Option<T> {
    key.as_ref().map(|value| value.get_ref().0.clone())
}

pub fn list<T: Clone>(key: &List<T>) -> Option<Vec<T>> {
    key.as_ref().map(|list| list.get_ref().iter().map(|item| item.0.clone()).collect())
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct File {
    pub circuit_breaker: PolicyTable,
    pub upstreams: Named<Box<Upstream>>,
    pub kernel: Kernel,
    pub kubernetes: Kubernetes,
    pub admin: Admin,
    pub limits: Limits,
    #[serde(skip)]
    pub is_blank: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as [upstreams.NAME]")]
pub struct Upstream {
    pub listen: Key<SocketAddr>,
    pub endpoints: Vec<Spanned<String>>,
    pub fallback: Vec<Spanned<String>>,
    pub min_pool_size: Key<Count>,
    pub retries: Key<Count<0>>,
    pub max_in_flight: Key<Count>,
    pub ca_file: Key<PathBuf>,
    pub cert_file: Key<PathBuf>,
    pub key_file: Key<PathBuf>,
    pub protocol: Key<Protocol>,
    pub retry_budget_percent: Key<Amount<100>>,
    pub max_open_percent: Key<Amount<100>>,
    pub slow_start: Key<Seconds>,
    pub credentials_to_fallback: Key<bool>,
    pub access_log: Key<bool>,
    pub steer: Key<bool>,
    pub probe: Option<Box<Probe>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { path = \"/\", interval = 10 }"
)]
pub struct Probe {
    pub method: Key<Method>,
    pub path: Key<String>,
    pub headers: Named<Scalar<String>>,
    pub interval: Key<Seconds<10>>,
    pub timeout: Key<Seconds>,
    pub verify: Key<bool>,
    pub expect: List<StatusCode>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Kernel {
    pub cgroup: Key<CgroupChoice>,
    pub discover: Key<bool>,
    pub names: Key<bool>,
    pub never_refuse: List<HostPattern>,
    pub xdp: List<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Kubernetes {
    pub namespaces: List<String>,
    pub exclude_namespaces: List<String>,
    pub selector: Key<String>,
    pub quorum: Key<Count>,
    pub services: Key<bool>,
    pub modes: Key<bool>,
    pub events: Key<bool>,
    pub holds: Key<OrOff<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Admin {
    pub listen: Key<OrOff<SocketAddr>>,
    pub socket: Key<OrOff<PathBuf>>,
    pub token_file: Key<PathBuf>,
    pub state_file: Key<OrOff<PathBuf>>,
    pub webhook: Option<Spanned<String>>,
    pub allowed_hosts: List<String>,
    pub nora_metrics: Key<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Limits {
    /// hyper's buffer cannot be smaller.
    pub max_header_bytes: Key<Count<8192>>,
    pub header_timeout: Key<Seconds>,
    pub idle_timeout: Key<Seconds>,
    pub stall_timeout: Key<Seconds>,
    pub max_connections: Key<Count>,
    pub drain_timeout: Key<Seconds<0>>,
}
