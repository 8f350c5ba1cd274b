//! A leaky bucket: each failure adds 1, time drains it, and successes take nothing out.

use std::time::Duration;

use crate::{Cause, Fault, Leaky, Time};

/// The bucket drains in steps. With a smooth drain, two failures a millisecond apart would reach
/// 1.999, and a threshold of 2 would take three.
const STEP: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default)]
pub struct Bucket {
    level: f64,
    drained_at: Time,
}

impl Bucket {
    /// Gives the cause if this failure fills the bucket to its threshold.
    pub fn on_failure(&mut self, last: Fault, settings: &Leaky, now: Time) -> Option<Cause> {
        let steps = now.since(self.drained_at).as_nanos() / STEP.as_nanos();
        let elapsed = STEP.saturating_mul(steps.try_into().unwrap_or(u32::MAX));
        self.level = (self.level - settings.rate * elapsed.as_secs_f64()).max(0.0);
        self.drained_at = if self.level == 0.0 { now } else { self.drained_at + elapsed };
        self.level += 1.0;
        (self.level >= settings.threshold)
            .then_some(Cause::BucketFull { threshold: settings.threshold, last })
    }
}
