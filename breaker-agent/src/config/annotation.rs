//! A policy key as an annotation on a Kubernetes Service has it, such as `failure-threshold`.

use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::{nearest, raw};

/// The other keys are for the proxy. `enabled` is the cluster's to set, or a caller's.
const KEYS: [&str; 15] = [
    "liveness",
    "failure-threshold",
    "success-threshold",
    "reset-timeout",
    "max-reset-timeout",
    "connect-timeout",
    "refuse",
    "recheck",
    "stall-timeout",
    "leaky.rate",
    "leaky.capacity",
    "leaky.threshold",
    "rate.failure-percent",
    "rate.window",
    "rate.min-calls",
];

/// A table that sets this one key, whose words may be joined by any of `-`, `_` and `.`.
pub fn parse(key: &str, value: &str) -> Result<raw::Policy, String> {
    let plain = |key: &str| key.to_lowercase().replace(['_', '.'], "-");
    let Some(key) = KEYS.into_iter().find(|known| plain(known) == plain(key)) else {
        return Err(match nearest(key, KEYS.into_iter().chain(["enabled"])) {
            Some(known) => format!("a Service has no such key; did you mean {known}?"),
            None => format!("a Service has no such key, only enabled, {}", KEYS.join(", ")),
        });
    };
    let table = |name: &str, value| -> DeTable<'_> {
        let name = Spanned::new(0..0, name.replace('-', "_").into());
        [(name, Spanned::new(0..0, value))].into_iter().collect()
    };
    let value = DeValue::String(value.into());
    let root = match key.split_once('.') {
        Some((rule, name)) => table(rule, DeValue::Table(table(name, value))),
        None => table(key, value),
    };
    raw::Policy::deserialize(Deserializer::from(Spanned::new(0..0, root)))
        .map_err(|error| error.message().into())
}
