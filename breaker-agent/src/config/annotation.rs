//! This module reads a policy's key as an annotation on a Kubernetes Service has it, such as
//! `failure-threshold`. It returns a table that sets that one key, so the value is checked just as
//! in the file.

use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::{
    keys::{KEYS, PolicyTable, Reach},
    nearest,
};

/// A table that sets this one key, whose words may be joined by any of `-`, `_` and `.`.
pub fn parse(key: &str, value: &str) -> Result<PolicyTable, String> {
    let plain = |key: &str| key.to_lowercase().replace(['_', '.'], "-");
    let allowed = KEYS.iter().filter(|key| key.reach == Reach::Annotation);
    let names: Vec<_> = allowed.map(|key| key.name.replace('_', "-")).collect();
    let Some(key) = names.iter().find(|known| plain(known) == plain(key)) else {
        // `enabled` can opt the Service out, and is read before any of these.
        return Err(match nearest(key, names.iter().map(String::as_str).chain(["enabled"])) {
            Some(known) => format!("a Service has no such key; did you mean {known}?"),
            None => format!("a Service has no such key, only enabled, {}", names.join(", ")),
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
    PolicyTable::deserialize(Deserializer::from(Spanned::new(0..0, root)))
        .map_err(|error| error.message().into())
}
