//! A policy key by key, with the layer that each value came from.

use breaker_core::Policy;
use serde_json::{Value, json};

use super::{Word, break_on_names, raw};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Default,
    /// The default of `exec`, where that differs.
    Job,
    File,
    Environment,
    Upstream,
    Endpoint,
    Annotation,
    /// The agent decides it for any address that is not listed.
    Unlisted,
}

impl Origin {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Job => "default of exec",
            Self::File => "[circuit_breaker]",
            Self::Environment => "environment variable",
            Self::Upstream => "override for the upstream",
            Self::Endpoint => "override for the endpoint",
            Self::Annotation => "annotation on the Service",
            Self::Unlisted => "fixed for addresses that are not listed",
        }
    }
}

type IsSet = fn(&raw::Policy) -> bool;

const KEYS: [(&str, IsSet); 20] = [
    ("enabled", |it| it.enabled.is_some()),
    ("liveness", |it| it.liveness.is_some()),
    ("failure_threshold", |it| it.failure_threshold.is_some()),
    ("success_threshold", |it| it.success_threshold.is_some()),
    ("reset_timeout", |it| it.reset_timeout.is_some()),
    ("max_reset_timeout", |it| it.max_reset_timeout.is_some()),
    ("break_on", |it| it.break_on.is_some()),
    ("connect_timeout", |it| it.connect_timeout.is_some()),
    ("timeout", |it| it.timeout.is_some()),
    ("slow_call", |it| it.slow_call.is_some()),
    ("max_retry_after", |it| it.max_retry_after.is_some()),
    ("refuse", |it| it.refuse.is_some()),
    ("recheck", |it| it.recheck.is_some()),
    ("stall_timeout", |it| it.stall_timeout.is_some()),
    ("leaky.rate", |it| it.leaky.rate.is_some()),
    ("leaky.capacity", |it| it.leaky.capacity.is_some()),
    ("leaky.threshold", |it| it.leaky.threshold.is_some()),
    ("rate.failure_percent", |it| it.rate.failure_percent.is_some()),
    ("rate.window", |it| it.rate.window.is_some()),
    ("rate.min_calls", |it| it.rate.min_calls.is_some()),
];

/// One for each key of a policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origins([Origin; KEYS.len()]);

impl Origins {
    pub(super) fn set(&mut self, key: &str, origin: Origin) {
        let slots = KEYS.iter().zip(&mut self.0);
        slots.filter(|((name, _), _)| *name == key).for_each(|(_, slot)| *slot = origin);
    }

    pub(super) fn take_in(&mut self, table: &raw::Policy, origin: Origin) {
        let slots = KEYS.iter().zip(&mut self.0);
        slots.filter(|((_, is_set), _)| is_set(table)).for_each(|(_, slot)| *slot = origin);
    }

    /// What counts as a failure is not the user's choice there.
    pub fn for_unlisted(mut self) -> Self {
        self.set("break_on", Origin::Unlisted);
        self
    }

    /// Each key with its value, without the keys of a liveness rule that is not in use.
    pub fn explain(&self, policy: &Policy) -> Vec<(&'static str, Value, Origin)> {
        let values = policy_json(policy);
        let applies =
            |key: &str| key.split_once('.').is_none_or(|(rule, _)| rule == policy.liveness.word());
        let value_of = |key: &str| key.split('.').fold(&values, |it, part| &it[part]).clone();
        let keys = KEYS.iter().zip(self.0).filter(|((key, _), _)| applies(key));
        keys.map(|(&(key, _), origin)| (key, value_of(key), origin)).collect()
    }
}

/// With the config's own keys, and durations in seconds.
pub fn policy_json(policy: &Policy) -> Value {
    let Policy { leaky, rate, .. } = policy;
    json!({
        "enabled": policy.enabled,
        "liveness": policy.liveness.word(),
        "failure_threshold": policy.failure_threshold,
        "success_threshold": policy.success_threshold,
        "reset_timeout": policy.reset_timeout.as_secs_f64(),
        "max_reset_timeout": policy.max_reset_timeout.as_secs_f64(),
        "break_on": break_on_names(policy.break_on),
        "connect_timeout": policy.connect_timeout.as_secs_f64(),
        "timeout": policy.timeout.as_secs_f64(),
        "slow_call": policy.slow_call.map(|limit| limit.as_secs_f64()),
        "max_retry_after": policy.max_retry_after.map(|cap| cap.as_secs_f64()),
        "refuse": policy.refuse.word(),
        "recheck": policy.recheck,
        "stall_timeout": policy.stall_timeout.map(|limit| limit.as_secs_f64()),
        "leaky": {"rate": leaky.rate, "capacity": leaky.capacity, "threshold": leaky.threshold},
        "rate": {"failure_percent": rate.failure_percent, "window": rate.window.as_secs_f64(), "min_calls": rate.min_calls},
    })
}
