//! The variables that point a job's tools at the proxy's ports.

use std::{
    collections::BTreeMap,
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::Command,
};

use crate::config::{Config, Environment, Tool, Upstream};

/// By the upstream's name.
pub type Ports = BTreeMap<String, SocketAddr>;

const REPLACE_HOST: &str = "npm_config_replace_registry_host";

/// What a client on this host calls the port by.
pub fn origin(mut port: SocketAddr) -> String {
    if port.ip().is_unspecified() {
        port.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{port}")
}

pub fn set_variables(job: &mut Command, config: &Config, ports: &Ports, environment: &Environment) {
    for upstream in &config.upstreams {
        let url = ports.get(&upstream.name).map(|&port| origin(port) + &upstream.mount);
        if let Some(url) = &url {
            let name = upstream.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            job.env(format!("BREAKER_PROXY_{}", name.to_uppercase()), url);
        }
        let Some(tool) = &upstream.mirror_of else { continue };
        if *tool == Tool::Uv && Path::new("uv.lock").exists() {
            tracing::warn!(
                "uv goes round its mirrors, since another index would put uv.lock out of date"
            );
            continue;
        }
        // With no proxy at all, the first mirror is still the one that was asked for.
        job.env(tool.variable(), url.as_ref().unwrap_or(&upstream.endpoints[0].location.label));
        if *tool == Tool::Npm {
            job.env_remove("NPM_CONFIG_REGISTRY");
            let is_unset = environment.get(REPLACE_HOST).is_none() && url.is_some();
            job.envs(locked_host(upstream).filter(|_| is_unset).map(|host| (REPLACE_HOST, host)));
        }
        // A company's proxy cannot reach this machine's loopback.
        let get = |name: &str| environment.get(name).or(environment.get(&name.to_uppercase()));
        if get("http_proxy").or(get("all_proxy")).or(get("https_proxy")).is_some() {
            let list = get("no_proxy").map_or("127.0.0.1".into(), |list| match list {
                "*" => list.into(),
                _ => format!("{list},127.0.0.1"),
            });
            job.env("no_proxy", &list).env("NO_PROXY", &list);
        }
    }
}

/// The mirror's host that npm's lockfile links to, so that those links can come to the proxy too.
///
/// npm replaces just one host, by default the public registry's, and then every link to it. So this
/// is `None` if the lockfile has a link to the public registry, or to another place on that host.
fn locked_host(upstream: &Upstream) -> Option<&str> {
    let read = |name| fs::read_to_string(name).ok();
    let lockfile = read("npm-shrinkwrap.json").or_else(|| read("package-lock.json"))?;
    let links = || lockfile.split("\"resolved\":").skip(1).filter_map(|it| it.split('"').nth(1));
    let mirrors = upstream.endpoints.iter().map(|it| &it.location);
    let mut suited = mirrors.filter(|mirror| {
        let (host, inside) =
            (format!("://{}", mirror.authority.host()), format!("{}/", mirror.label));
        let is_elsewhere = |link: &str| link.contains(&host) || link.contains(".npmjs.");
        links().any(|link| link.starts_with(&inside))
            && links().all(|link| link.starts_with(&inside) || !is_elsewhere(link))
    });
    suited.next().map(|mirror| mirror.authority.host())
}
