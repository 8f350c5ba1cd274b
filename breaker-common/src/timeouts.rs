//! Whether a socket's owner has chosen for itself how long to wait for a peer that has vanished.

/// A socket's own settings, in the units of their socket options.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timeouts {
    pub user_timeout_millis: u64,
    pub keepalive: bool,
    pub idle_secs: u64,
    pub interval_secs: u64,
    pub probes: u64,
}

impl Timeouts {
    /// If so, `stall_timeout` leaves the socket alone.
    ///
    /// Most HTTP and database libraries turn keepalive on unasked, with times that take minutes or
    /// hours to notice an outage. Nobody chose those, so they do not count. Nor does a keepalive
    /// that gives up sooner than we would: the kernel ignores it while a write is outstanding.
    #[inline(always)]
    pub fn are_owners_choice(&self, stall_timeout_secs: u64) -> bool {
        // The kernel's own, as libpq and Java leave them; libcurl's; and three of Go's.
        let is_stock = matches!(
            (self.idle_secs, self.interval_secs),
            (7200, 75) | (60, 60) | (15, 15) | (30, 15) | (30, 30)
        ) && self.probes == 9;
        let is_impatient = self.idle_secs + self.interval_secs * self.probes <= stall_timeout_secs;
        self.user_timeout_millis != 0 || (self.keepalive && !is_stock && !is_impatient)
    }
}
