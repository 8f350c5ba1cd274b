//! The share of failures in a sliding window.
//!
//! The window is a few slices of time rather than a list of calls, so its size does not depend on
//! the traffic.

use std::collections::VecDeque;

use crate::{Cause, Fault, Rate, Time};

const SLICES: u32 = 10;

#[derive(Clone, Debug, Default)]
pub struct Window(VecDeque<Slice>);

#[derive(Clone, Debug)]
struct Slice {
    start: Time,
    successes: u64,
    failures: u64,
}

impl Window {
    /// Counts calls that ended at `now`, and forgets those that have left the window.
    pub fn add(&mut self, successes: u64, failures: u64, settings: &Rate, now: Time) {
        self.0.retain(|slice| now.since(slice.start) < settings.window);
        match self.0.back_mut() {
            Some(slice) if now.since(slice.start) < settings.window / SLICES => {
                slice.successes += successes;
                slice.failures += failures;
            }
            _ => self.0.push_back(Slice { start: now, successes, failures }),
        }
    }

    /// Gives the cause if this failure takes the share of failures to its threshold.
    pub fn on_failure(&mut self, last: Fault, settings: &Rate, now: Time) -> Option<Cause> {
        self.add(0, 1, settings, now);
        let failures: u64 = self.0.iter().map(|slice| slice.failures).sum();
        let calls = failures + self.0.iter().map(|slice| slice.successes).sum::<u64>();
        let tripped = calls >= settings.min_calls.into()
            && failures as f64 * 100.0 >= settings.failure_percent * calls as f64;
        tripped.then_some(Cause::FailureRate { failures, calls, window: settings.window, last })
    }
}
