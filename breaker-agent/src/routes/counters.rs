//! What is counted for the metrics. The hot paths reach these with no label look-up, and they
//! survive a reload.

use std::{
    net::IpAddr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use breaker_core::{Fault, Observation, Time};

const CLASSES: [&str; 7] =
    ["success", "network_error", "timeout", "http_4xx", "http_429", "http_5xx", "void"];
/// In milliseconds.
const LATENCY_BOUNDS: [u64; 10] = [1, 5, 25, 100, 250, 500, 1_000, 2_500, 10_000, 30_000];

#[derive(Debug, Default)]
pub struct UpstreamCounters {
    /// Requests so far, which is whose turn it is.
    pub turn: AtomicUsize,
    pub in_flight: AtomicUsize,
    /// Outcomes that are on their way to the model.
    pub unapplied: AtomicUsize,
    pub shed: AtomicU64,
    pub retries: AtomicU64,
    /// Requests that a fallback answered.
    pub by_fallback: AtomicU64,
    pub retry_budget: RetryBudget,
    pub stops: Stops,
    pub rejected: RejectedClients,
    pub latency: Latency,
}

/// A histogram.
#[derive(Debug, Default)]
pub struct Latency {
    counts: [AtomicU64; LATENCY_BOUNDS.len() + 1],
    micros: AtomicU64,
}

impl Latency {
    pub fn observe(&self, took: Duration) {
        let bucket = LATENCY_BOUNDS.iter().take_while(|&&it| Duration::from_millis(it) < took);
        self.counts[bucket.count()].fetch_add(1, Relaxed);
        self.micros.fetch_add(took.as_micros() as u64, Relaxed);
    }

    /// Each bucket's upper bound, with its own count alone. The last has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bounds = LATENCY_BOUNDS.map(|it| Some(Duration::from_millis(it)));
        bounds.into_iter().chain([None]).zip(self.counts.iter().map(|it| it.load(Relaxed)))
    }

    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.micros.load(Relaxed))
    }
}

/// The clients that the proxy has rejected most recently: each with how often, and when last.
#[derive(Debug, Default)]
pub struct RejectedClients(Mutex<Vec<(IpAddr, u64, Time)>>);

impl RejectedClients {
    const KEPT: usize = 32;

    pub fn note(&self, client: IpAddr, now: Time) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.iter_mut().find(|it| it.0 == client) {
            *known = (client, known.1 + 1, now);
        } else if all.len() < Self::KEPT {
            all.push((client, 1, now));
        } else if let Some(oldest) = all.iter_mut().min_by_key(|it| it.2) {
            *oldest = (client, 1, now);
        }
    }

    pub fn all(&self) -> Vec<(IpAddr, u64, Time)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// Each request earns a share of a retry, and each retry spends a whole one. This holds what has
/// been spent and not earned back, in millionths.
#[derive(Debug, Default)]
pub struct RetryBudget(AtomicU64);

impl RetryBudget {
    const RETRY: u64 = 1_000_000;
    /// The retries that are allowed before any is earned, so that light traffic has some too.
    const RESERVE: u64 = 10;

    pub fn earn(&self, percent: f64) {
        let share = (percent / 100.0 * Self::RETRY as f64) as u64;
        _ = self
            .0
            .fetch_update(Relaxed, Relaxed, |owed| (owed > 0).then(|| owed.saturating_sub(share)));
    }

    pub fn spend(&self) -> bool {
        let spend = |owed| Some(owed + Self::RETRY).filter(|&it| it <= Self::RESERVE * Self::RETRY);
        self.0.fetch_update(Relaxed, Relaxed, spend).is_ok()
    }
}

/// What the circuits of one upstream, or of all discovered addresses, have seen and stopped.
#[derive(Debug, Default)]
pub struct Stops {
    pub proxy: Layer,
    pub connect: Layer,
    pub xdp: Layer,
    pub failed_handshakes: Outcomes,
    pub steered: AtomicU64,
    pub freed: AtomicU64,
}

#[derive(Debug, Default)]
pub struct Layer {
    pub stopped: AtomicU64,
    /// Let by only because enforcement is off.
    pub would_stop: AtomicU64,
    /// Of those, the ones that then succeeded.
    pub wrongly: AtomicU64,
}

impl Stops {
    pub fn layers(&self) -> [(&'static str, &Layer); 3] {
        [("proxy", &self.proxy), ("connect", &self.connect), ("xdp", &self.xdp)]
    }

    /// One count, summed over the layers.
    pub fn total(&self, count: fn(&Layer) -> &AtomicU64) -> u64 {
        self.layers().iter().map(|(_, layer)| count(layer).load(Relaxed)).sum()
    }
}

/// Attempts, by class.
#[derive(Debug, Default)]
pub struct Outcomes([AtomicU64; CLASSES.len()]);

impl Outcomes {
    pub fn count(&self, observation: &Observation) {
        match observation {
            Observation::Success => _ = self.0[0].fetch_add(1, Relaxed),
            Observation::Fault(fault) => self.count_fault(fault),
            Observation::Void => _ = self.0[6].fetch_add(1, Relaxed),
        }
    }

    pub fn count_fault(&self, fault: &Fault) {
        let class = match fault.status() {
            None if fault.is_timeout() => 2,
            None => 1,
            Some(429) => 4,
            Some(400..500) => 3,
            Some(_) => 5,
        };
        self.0[class].fetch_add(1, Relaxed);
    }

    /// Those that succeeded, and those that failed.
    pub fn totals(&self) -> (u64, u64) {
        (self.0[0].load(Relaxed), self.0[1..6].iter().map(|it| it.load(Relaxed)).sum())
    }

    pub fn by_class(&self) -> impl Iterator<Item = (&'static str, u64)> {
        CLASSES.into_iter().zip(self.0.iter().map(|count| count.load(Relaxed)))
    }
}
