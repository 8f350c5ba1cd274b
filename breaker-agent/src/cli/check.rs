//! `check`

use std::io::{Write, stderr};

use anyhow::Result;
use breaker_core::{Liveness, Policy};
use serde_json::{Value, json};

use super::{
    args::{Cgroup, Global, Output},
    text::{self, BOLD, PLAIN, duration, paint},
};
use crate::config::{Config, Mode, Word, break_on_names, policy_json};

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
            let via =
                endpoint.via.as_ref().map_or(String::new(), |it| format!(" through {}", it.label));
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

fn describe(policy: &Policy) -> String {
    let Policy { leaky, rate, .. } = policy;
    let rule = match policy.liveness {
        Liveness::Naive | Liveness::Ignore => String::new(),
        Liveness::Leaky => format!(
            "(rate={} capacity={} threshold={})",
            leaky.rate, leaky.capacity, leaky.threshold
        ),
        Liveness::Rate => format!(
            "(failure_percent={} window={} min_calls={})",
            rate.failure_percent,
            duration(rate.window),
            rate.min_calls
        ),
    };
    let seconds = |duration: std::time::Duration| format!("{}s", duration.as_secs_f64());
    format!(
        "    enabled={} liveness={}{rule} failure_threshold={} success_threshold={} reset_timeout={} max_reset_timeout={}\n    \
         break_on={} connect_timeout={} timeout={} slow_call={} max_retry_after={} refuse={} recheck={} stall_timeout={}\n",
        policy.enabled,
        policy.liveness.word(),
        policy.failure_threshold,
        policy.success_threshold,
        seconds(policy.reset_timeout),
        seconds(policy.max_reset_timeout),
        break_on_names(policy.break_on).join(","),
        seconds(policy.connect_timeout),
        seconds(policy.timeout),
        policy.slow_call.map_or("none".into(), seconds),
        policy.max_retry_after.map_or("none".into(), seconds),
        policy.refuse.word(),
        policy.recheck,
        policy.stall_timeout.map_or("none".into(), seconds),
    )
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
