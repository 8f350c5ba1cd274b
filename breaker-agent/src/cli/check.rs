//! The `check` command reads the config as `run` would, and starts nothing. It prints the policy
//! that each endpoint ends up with, as text or as JSON.

use std::io::{Write, stderr};

use anyhow::Result;
use breaker_core::Policy;
use serde_json::{Value, json};

use super::{
    args::{Cgroup, Global, Output},
    text::{self, BOLD, PLAIN, duration, paint},
};
use crate::config::{Config, Mode, policy_json, policy_text};

const LINE_WIDTH: usize = 100;

/// Prints the warnings to standard error, and the effective config to standard output.
pub fn check(global: &Global, cgroup: Cgroup, output: Output) -> Result<()> {
    let source = global.source(Mode::Check, cgroup)?;
    let config = source.load()?;
    for warning in &config.warnings {
        writeln!(stderr(), "warning: {warning}")?;
    }
    if output.json {
        return Ok(text::print(&text::json_line(&as_json(&config))?)?);
    }
    let mut page = String::new();
    for upstream in &config.upstreams {
        let proxy =
            upstream.listen.map_or("no proxy port".into(), |listen| format!("proxy on {listen}"));
        let probe = upstream.probe.as_ref().map_or("no probe".into(), |probe| {
            format!("probed every {}", duration(probe.interval))
        });
        let steer = if upstream.steer { ", steers" } else { "" };
        page += &format!("{} ({proxy}, {probe}{steer})\n", paint(&upstream.name, BOLD));
        for endpoint in &upstream.endpoints {
            let pool = if endpoint.fallback { " (fallback)" } else { "" };
            let via = endpoint
                .via
                .as_ref()
                .map_or(String::new(), |proxy| format!(" through {}", proxy.label));
            page += &format!(
                "  {}{pool}{via}\n{}",
                paint(&endpoint.location.label, PLAIN),
                describe(&endpoint.policy)
            );
        }
    }
    if config.kernel.discover || config.upstreams.is_empty() {
        let title = if config.kernel.discover {
            "discovered addresses (only timeouts count)"
        } else {
            "defaults (no upstream is listed)"
        };
        page += &format!("{}\n{}", paint(title, BOLD), describe(&config.defaults));
    }
    let effect = match (config.observe_only, config.is_enabled()) {
        (true, _) => " It only observes, since observe_only = true.",
        (false, false) => " It only observes, since enabled = false.",
        (false, true) => "",
    };
    let subject = if source.path.is_some() {
        "The config is valid."
    } else {
        "No config file is named, so these are the defaults."
    };
    Ok(text::print(&format!("{page}{subject}{effect}\n"))?)
}

/// Returns the policy's keys and values, on indented lines.
fn describe(policy: &Policy) -> String {
    let mut lines: Vec<String> = Vec::new();
    for setting in policy_text(policy) {
        match lines.last_mut().filter(|line| line.len() + setting.len() < LINE_WIDTH) {
            Some(line) => line.extend([" ", &setting]),
            None => lines.push(format!("    {setting}")),
        }
    }
    lines.join("\n") + "\n"
}

fn as_json(config: &Config) -> Value {
    let upstreams = config.upstreams.iter().map(|upstream| {
        let endpoints = upstream.endpoints.iter().map(|endpoint| {
            let pool = if endpoint.fallback { "fallback" } else { "default" };
            json!({"url": endpoint.location.label, "pool": pool, "policy": policy_json(&endpoint.policy)})
        });
        json!({"name": upstream.name, "listen": upstream.listen, "steer": upstream.steer, "endpoints": endpoints.collect::<Vec<_>>()})
    });
    json!({"defaults": policy_json(&config.defaults), "upstreams": upstreams.collect::<Vec<_>>(), "warnings": config.warnings})
}
