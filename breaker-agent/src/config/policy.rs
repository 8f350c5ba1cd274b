//! This module builds a policy from its layers. The defaults come first, then `[circuit_breaker]`,
//! then the environment, and last the overrides or a Service's annotations.

use std::time::Duration;

use breaker_core::Policy;

use super::{
    Mode, Source, annotation,
    document::Problem,
    keys::{KEYS, PolicyTable},
    origins::{Origin, Origins},
    values::{Count, Seconds},
};

/// A policy on its way through the layers.
#[derive(Clone, Debug, PartialEq)]
pub struct Layered {
    policy: Policy,
    pub origins: Origins,
    /// Some layer has set `max_reset_timeout`. Until then it follows `reset_timeout`.
    has_max_reset_timeout: bool,
}

/// Under `exec`. It is gRPC's own limit for the same trouble.
const JOB_STALL_TIMEOUT: Duration = Duration::from_secs(20);

impl Layered {
    /// The global values.
    pub(super) fn global(
        source: &Source,
        table: &PolicyTable,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Problem> {
        let (mut policy, mut origins) = (Policy::default(), Origins::default());
        if source.mode == Mode::Exec {
            // A job is short: it should find out soon that an outage is over, and never sleep long.
            policy.enabled = true;
            policy.stall_timeout = Some(JOB_STALL_TIMEOUT);
            policy.reset_timeout = Duration::from_secs(3);
            policy.max_retry_after = Some(Duration::from_secs(1));
            for key in ["enabled", "stall_timeout", "reset_timeout", "max_retry_after"] {
                origins.set(key, Origin::Job);
            }
        }
        let defaults = Self { policy, origins, has_max_reset_timeout: false };
        let mut layered = defaults.with(table, Origin::File)?;

        let environment = &source.environment;
        let mut overrule = |name: &str, span| {
            if let Some(span) = span {
                let message =
                    format!("has no effect, since the environment variable {name} overrides it");
                warnings.push(Problem { span: Some(span), message });
            }
        };
        if let Some((name, enabled)) =
            environment.setting(&["BREAKER_ENABLED", "NORA_CB_ENABLED"])?
        {
            overrule(name, table.enabled.as_ref().map(toml::Spanned::span));
            layered.policy.enabled = enabled;
            layered.origins.set("enabled", Origin::Environment);
        }
        if let Some((name, Count::<1>(count))) =
            environment.setting(&["BREAKER_THRESHOLD", "NORA_CB_THRESHOLD"])?
        {
            overrule(name, table.failure_threshold.as_ref().map(toml::Spanned::span));
            layered.policy.failure_threshold = count;
            layered.origins.set("failure_threshold", Origin::Environment);
        }
        if let Some((name, Seconds::<0>(wait))) =
            environment.setting(&["BREAKER_RESET_TIMEOUT", "NORA_CB_RESET_TIMEOUT"])?
        {
            overrule(name, table.reset_timeout.as_ref().map(toml::Spanned::span));
            layered.policy.reset_timeout = wait;
            layered.origins.set("reset_timeout", Origin::Environment);
            layered.follow_reset_timeout(Origin::Environment);
        }
        if let Some(flag) = source.max_waits.iter().rfind(|flag| flag.host.is_none()) {
            layered.policy.max_wait = Some(flag.limit);
            layered.origins.set("max_wait", Origin::Flag);
        }
        Ok(layered)
    }

    /// Whoever sets only `reset_timeout` gets that wait every time, with no backoff.
    fn follow_reset_timeout(&mut self, origin: Origin) {
        if !self.has_max_reset_timeout {
            self.policy.max_reset_timeout = self.policy.reset_timeout;
            self.origins.set("max_reset_timeout", origin);
        }
    }

    /// Returns these values, with those of `table` on top.
    pub(super) fn with(mut self, table: &PolicyTable, origin: Origin) -> Result<Self, Problem> {
        for key in KEYS {
            if (key.apply)(table, &mut self.policy) {
                self.origins.set(key.name, origin);
            }
        }
        self.has_max_reset_timeout |= table.max_reset_timeout.is_some();
        if table.reset_timeout.is_some() {
            self.follow_reset_timeout(origin);
        }

        let (threshold, capacity) = (self.policy.leaky.threshold, self.policy.leaky.capacity);
        if let Some(place) = table.leaky.threshold.as_ref().or(table.leaky.capacity.as_ref())
            && threshold > capacity
        {
            let message = format!(
                "a bucket of capacity {capacity} never reaches the threshold {threshold}; lower the threshold or raise the capacity"
            );
            return Err(Problem::at(place, message));
        }
        Ok(self)
    }

    /// For a Service, which has its own keys in `annotations`. Those that are wrong are left out, and
    /// come back with what is wrong with them.
    pub fn annotated<'a>(
        mut self,
        annotations: impl Iterator<Item = (&'a str, &'a str)> + Clone,
    ) -> (Self, Vec<(&'a str, String)>) {
        let mut take = |key: &str, value| {
            let table = annotation::parse(key, value)?;
            self =
                self.clone().with(&table, Origin::Annotation).map_err(|problem| problem.message)?;
            Ok::<_, String>(())
        };
        // A bucket's capacity is checked against its threshold, whichever of the two comes first.
        annotations.clone().for_each(|(key, value)| _ = take(key, value));
        let wrong = annotations.filter_map(|(key, value)| Some((key, take(key, value).err()?)));
        let wrong = wrong.collect();
        (self, wrong)
    }

    /// Returns the policy that the layers add up to.
    pub fn finish(self) -> Policy {
        let max_reset_timeout = self.policy.max_reset_timeout.max(self.policy.reset_timeout);
        Policy { max_reset_timeout, ..self.policy }
    }
}
