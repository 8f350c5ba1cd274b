//! This module records the layer that each value of a policy came from. `explain` shows it beside
//! the value, so that a user knows what to edit.

use breaker_core::Policy;
use serde_json::Value;

use super::keys::KEYS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Default,
    /// The default of `exec`, where that differs.
    Job,
    File,
    Environment,
    Flag,
    Upstream,
    Endpoint,
    Annotation,
    /// The agent decides it for any address that is not listed.
    Unlisted,
}

impl Origin {
    /// Returns the layer's name, as `explain` shows it.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Job => "default of exec",
            Self::File => "[circuit_breaker]",
            Self::Environment => "environment variable",
            Self::Flag => "command line",
            Self::Upstream => "override for the upstream",
            Self::Endpoint => "override for the endpoint",
            Self::Annotation => "annotation on the Service",
            Self::Unlisted => "fixed for addresses that are not listed",
        }
    }
}

/// One for each key of a policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origins([Origin; KEYS.len()]);

impl Origins {
    /// Records the layer that the key of this name came from.
    pub(super) fn set(&mut self, name: &str, origin: Origin) {
        self.0[KEYS.iter().position(|key| key.name == name).expect("it is a policy's key")] =
            origin;
    }

    /// What counts as a failure is not the user's choice there.
    pub fn for_unlisted(mut self) -> Self {
        self.set("break_on", Origin::Unlisted);
        self
    }

    /// Each key with its value, without the keys of a liveness rule that is not in use.
    pub fn explain(&self, policy: &Policy) -> Vec<(&'static str, Value, Origin)> {
        let keys = KEYS.iter().zip(self.0).filter(|(key, _)| key.applies_to(policy));
        keys.map(|(key, origin)| (key.name, (key.value)(policy).json(), origin)).collect()
    }
}
