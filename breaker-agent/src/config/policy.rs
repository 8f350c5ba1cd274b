//! Layers the circuit settings: defaults, the table, the environment, then overrides or a
//! Service's annotations.

use std::time::Duration;

use breaker_core::{BreakOn, Policy};

use super::{
    Mode, Source, annotation,
    document::Problem,
    origins::{Origin, Origins},
    raw::{self, get, list},
    values::{Count, Seconds},
};

/// A policy on its way through the layers.
#[derive(Clone, Debug, PartialEq)]
pub struct Layered {
    policy: Policy,
    pub origins: Origins,
    /// As set by the user. Unset, it follows `reset_timeout`.
    max_reset_timeout: Option<Duration>,
    /// As set by the user. Unset, it depends on whether the address is listed.
    recheck: Option<bool>,
}

/// Under `exec`. It is gRPC's own limit for the same trouble.
const JOB_STALL_TIMEOUT: Duration = Duration::from_secs(20);

impl Layered {
    /// The global values.
    pub(super) fn global(
        source: &Source,
        table: &raw::Policy,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Problem> {
        let (mut policy, mut origins) = (Policy::default(), Origins::default());
        if source.mode == Mode::Exec {
            // A job is short: it should find out soon that an outage is over, and never sleep long.
            policy.enabled = true;
            policy.recheck = true;
            policy.stall_timeout = Some(JOB_STALL_TIMEOUT);
            policy.reset_timeout = Duration::from_secs(3);
            policy.max_retry_after = Some(Duration::from_secs(1));
            for key in ["enabled", "recheck", "stall_timeout", "reset_timeout", "max_retry_after"] {
                origins.set(key, Origin::Job);
            }
        }
        let defaults = Self { policy, origins, max_reset_timeout: None, recheck: None };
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
            layered.set_reset_timeout(wait, Origin::Environment);
        }
        Ok(layered)
    }

    fn set_reset_timeout(&mut self, wait: Duration, origin: Origin) {
        self.policy.reset_timeout = wait;
        self.policy.max_reset_timeout = wait;
        self.origins.set("reset_timeout", origin);
        if self.max_reset_timeout.is_none() {
            self.origins.set("max_reset_timeout", origin);
        }
    }

    /// These values, with those of `table` on top.
    pub(super) fn with(mut self, table: &raw::Policy, origin: Origin) -> Result<Self, Problem> {
        fn set<T>(slot: &mut T, value: Option<T>) {
            if let Some(value) = value {
                *slot = value;
            }
        }
        if let Some(wait) = get(&table.reset_timeout) {
            self.set_reset_timeout(wait.0, origin);
        }
        self.origins.take_in(table, origin);
        self.max_reset_timeout =
            get(&table.max_reset_timeout).map(|most| most.0).or(self.max_reset_timeout);
        self.recheck = get(&table.recheck).or(self.recheck);
        let policy = &mut self.policy;
        set(&mut policy.recheck, self.recheck);
        set(&mut policy.enabled, get(&table.enabled));
        set(&mut policy.liveness, get(&table.liveness));
        set(&mut policy.refuse, get(&table.refuse));
        set(&mut policy.failure_threshold, get(&table.failure_threshold).map(|count| count.0));
        set(&mut policy.success_threshold, get(&table.success_threshold).map(|count| count.0));
        set(&mut policy.connect_timeout, get(&table.connect_timeout).map(|wait| wait.0));
        set(&mut policy.timeout, get(&table.timeout).map(|wait| wait.0));
        set(&mut policy.stall_timeout, get(&table.stall_timeout).map(|it| it.0.map(|it| it.0)));
        set(&mut policy.slow_call, get(&table.slow_call).map(|limit| Some(limit.0)));
        set(&mut policy.max_retry_after, get(&table.max_retry_after).map(|wait| Some(wait.0)));
        set(&mut policy.leaky.rate, get(&table.leaky.rate).map(|amount| amount.0));
        set(&mut policy.leaky.capacity, get(&table.leaky.capacity).map(|amount| amount.0));
        set(&mut policy.leaky.threshold, get(&table.leaky.threshold).map(|amount| amount.0));
        set(
            &mut policy.rate.failure_percent,
            get(&table.rate.failure_percent).map(|amount| amount.0),
        );
        set(&mut policy.rate.window, get(&table.rate.window).map(|window| window.0));
        set(&mut policy.rate.min_calls, get(&table.rate.min_calls).map(|count| count.0));
        if let Some(classes) = list(&table.break_on) {
            policy.break_on = BreakOn::default();
            classes.into_iter().for_each(|class| *class.flag(&mut policy.break_on) = true);
        }

        let (threshold, capacity) = (policy.leaky.threshold, policy.leaky.capacity);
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
            self = self.clone().with(&table, Origin::Annotation).map_err(|it| it.message)?;
            Ok::<_, String>(())
        };
        // A bucket's capacity is checked against its threshold, whichever of the two comes first.
        annotations.clone().for_each(|(key, value)| _ = take(key, value));
        let wrong = annotations.filter_map(|(key, value)| Some((key, take(key, value).err()?)));
        let wrong = wrong.collect();
        (self, wrong)
    }

    /// Nobody chose to list such an address, so the agent checks that it is really down.
    pub fn finish_for_unlisted(self) -> Policy {
        Policy { recheck: self.recheck.unwrap_or(true), ..self.finish() }
    }

    pub fn finish(self) -> Policy {
        let most = self.max_reset_timeout.unwrap_or(self.policy.max_reset_timeout);
        Policy { max_reset_timeout: most.max(self.policy.reset_timeout), ..self.policy }
    }
}
