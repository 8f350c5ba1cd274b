//! The monotonic clock that the hooks read too, and its wall-clock reading for people.

use std::time::{Duration, SystemTime};

use breaker_core::Time;
use nix::time::{ClockId, clock_gettime};

pub fn now() -> Time {
    let reading = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Time::default() + Duration::from(reading)
}

/// Both clocks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub now: Time,
    wall: SystemTime,
}

impl Moment {
    pub fn at(now: Time) -> Self {
        Self { now, wall: SystemTime::now() }
    }

    /// `time` in RFC 3339, to the second.
    pub fn stamp(&self, time: Time) -> String {
        humantime::format_rfc3339_seconds(self.wall_time(time)).to_string()
    }

    pub fn stamp_millis(&self, time: Time) -> String {
        humantime::format_rfc3339_millis(self.wall_time(time)).to_string()
    }

    fn wall_time(&self, time: Time) -> SystemTime {
        (self.wall + time.since(self.now) - self.now.since(time)).max(SystemTime::UNIX_EPOCH)
    }
}
