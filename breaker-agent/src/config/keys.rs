//! This module declares each key of `[circuit_breaker]`, once. From that one line come its parsing,
//! its layering, its origin, its JSON, its text in `check`, and whether an annotation may set it.
//!
//! To add a key, give `breaker_core::Policy` a field of the same name, and add a line below. The
//! tables are real structs, and not a map of values, so that serde reports an unknown key or a bad
//! value with its place in the file.

use std::{collections::BTreeMap, time::Duration};

use breaker_core::{BreakOn, Liveness, Policy, Refuse};
use serde::Deserialize;
use serde_json::{Value, json};
use toml::Spanned;

use super::values::{Amount, Class, Count, OrOff, Scalar, Seconds, Word, break_on_names};

/// Declares the tables that serde reads, and [`KEYS`]. A line is `name: type as written, reach;`.
macro_rules! keys {
    (
        $($(#[$attribute:meta])* $name:ident: $written:ty, $reach:ident;)*
        $([$rule:ident: $table:ident, $expecting:literal]
            $($inner:ident: $inner_written:ty, $inner_reach:ident;)*)*
    ) => {
        /// `[circuit_breaker]`, or an override, as it is written.
        #[derive(Debug, Default, Deserialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of circuit settings")]
        pub struct PolicyTable {
            $($(#[$attribute])* pub $name: Option<Spanned<$written>>,)*
            $(pub $rule: $table,)*
            /// This and `overrides` are no part of a policy, and are allowed only at the top.
            pub observe_only: Option<Spanned<Scalar<bool>>>,
            pub overrides: BTreeMap<Spanned<String>, PolicyTable>,
        }

        $(
            #[derive(Debug, Default, Deserialize)]
            #[serde(default, deny_unknown_fields, expecting = $expecting)]
            pub struct $table {
                $(pub $inner: Option<Spanned<$inner_written>>,)*
            }
        )*

        /// Every key, in the order in which they are shown.
        pub const KEYS: &[Key] = &[
            $(key!(stringify!($name), $reach, $name),)*
            $($(key!(concat!(stringify!($rule), ".", stringify!($inner)), $inner_reach, $rule.$inner),)*)*
        ];
    };
}

macro_rules! key {
    ($name:expr, $reach:ident, $($field:ident).+) => {
        Key {
            name: $name,
            reach: Reach::$reach,
            apply: |table, policy| {
                let Some(written) = &table.$($field).+ else { return false };
                policy.$($field).+ = written.get_ref().value();
                true
            },
            value: |policy| &policy.$($field).+,
        }
    };
}

keys! {
    enabled: Scalar<bool>, File;
    liveness: Scalar<Liveness>, Annotation;
    failure_threshold: Scalar<Count>, Annotation;
    success_threshold: Scalar<Count>, Annotation;
    #[serde(alias = "check_after")]
    reset_timeout: Scalar<Seconds<0>>, Annotation;
    max_reset_timeout: Scalar<Seconds<0>>, Annotation;
    break_on: Vec<Scalar<Class>>, File;
    connect_timeout: Scalar<Seconds>, Annotation;
    timeout: Scalar<Seconds>, File;
    slow_call: Scalar<Seconds>, File;
    max_retry_after: Scalar<Seconds>, File;
    refuse: Scalar<Refuse>, Annotation;
    recheck: Scalar<bool>, Annotation;
    stall_timeout: Scalar<OrOff<Seconds<1_000>>>, Annotation;
    max_wait: Scalar<OrOff<Seconds<1_000>>>, Annotation;

    [leaky: LeakyTable, "a table such as { rate = 1.0, threshold = 10.0 }"]
    rate: Scalar<Amount>, Annotation;
    capacity: Scalar<Amount>, Annotation;
    threshold: Scalar<Amount>, Annotation;

    [rate: RateTable, "a table such as { failure_percent = 50, window = 10 }"]
    failure_percent: Scalar<Amount<100>>, Annotation;
    window: Scalar<Seconds>, Annotation;
    min_calls: Scalar<Count>, Annotation;
}

pub struct Key {
    /// A liveness rule's own keys begin with its name and a dot.
    pub name: &'static str,
    pub reach: Reach,
    /// Copies the key into the policy if the table sets it, and says whether it did.
    pub apply: fn(&PolicyTable, &mut Policy) -> bool,
    pub value: fn(&Policy) -> &dyn Setting,
}

/// Where a key may be set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Only in the file. Such a key is for the proxy, or is not for a Service's owner to choose.
    File,
    /// Also in an annotation on a Kubernetes Service.
    Annotation,
}

impl Key {
    /// Says whether the key has any effect, which those of another liveness rule do not.
    pub fn applies_to(&self, policy: &Policy) -> bool {
        self.name.split_once('.').is_none_or(|(rule, _)| rule == policy.liveness.word())
    }
}

/// Returns the policy with the config's own keys, and durations in seconds.
pub fn policy_json(policy: &Policy) -> Value {
    let mut json = Value::Null;
    for key in KEYS {
        *key.name.split('.').fold(&mut json, |table, part| &mut table[part]) =
            (key.value)(policy).json();
    }
    json
}

/// Returns `key=value` for each key that has an effect.
pub fn policy_text(policy: &Policy) -> impl Iterator<Item = String> {
    let keys = KEYS.iter().filter(|key| key.applies_to(policy));
    keys.map(|key| format!("{}={}", key.name, (key.value)(policy).text()))
}

/// A value as it is written, which becomes a policy's field of type `T`.
trait Written<T> {
    fn value(&self) -> T;
}

impl<T, W: Clone + Into<T>> Written<T> for Scalar<W> {
    fn value(&self) -> T {
        self.0.clone().into()
    }
}

impl Written<BreakOn> for Vec<Scalar<Class>> {
    fn value(&self) -> BreakOn {
        let mut break_on = BreakOn::default();
        self.iter().for_each(|class| *class.0.flag(&mut break_on) = true);
        break_on
    }
}

/// A policy's field, as it is shown.
pub trait Setting {
    /// Returns it for programs.
    fn json(&self) -> Value;

    /// Returns it for people.
    fn text(&self) -> String {
        let json = self.json();
        json.as_str().map_or_else(|| json.to_string(), str::to_owned)
    }
}

impl Setting for bool {
    fn json(&self) -> Value {
        json!(self)
    }
}

impl Setting for u32 {
    fn json(&self) -> Value {
        json!(self)
    }
}

impl Setting for f64 {
    fn json(&self) -> Value {
        json!(self)
    }

    fn text(&self) -> String {
        self.to_string()
    }
}

impl Setting for Liveness {
    fn json(&self) -> Value {
        self.word().into()
    }
}

impl Setting for Refuse {
    fn json(&self) -> Value {
        self.word().into()
    }
}

impl Setting for BreakOn {
    fn json(&self) -> Value {
        break_on_names(*self).into()
    }

    fn text(&self) -> String {
        break_on_names(*self).join(",")
    }
}

impl Setting for Duration {
    fn json(&self) -> Value {
        self.as_secs_f64().into()
    }

    fn text(&self) -> String {
        format!("{}s", self.as_secs_f64())
    }
}

impl<T: Setting> Setting for Option<T> {
    fn json(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::json)
    }

    fn text(&self) -> String {
        self.as_ref().map_or("none".into(), T::text)
    }
}
