//! The monotonic clock that the hooks read too, and its wall-clock reading for people.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use breaker_core::Time;
use nix::time::{ClockId, clock_gettime};

/// By how many nanoseconds our time namespace is ahead of the hooks, which read the host's clock.
static OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let mut parts = line.split_whitespace().map(|part| part.parse::<i64>().unwrap_or(0));
    parts.next().unwrap_or(0) * 1_000_000_000 + parts.next().unwrap_or(0)
});

pub fn now() -> Time {
    let reading = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Time((Duration::from(reading).as_nanos() as u64).saturating_add_signed(-*OFFSET))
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
