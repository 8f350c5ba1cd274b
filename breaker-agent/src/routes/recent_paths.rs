//! This is a small, bounded memory of something about a request's path, which the next request for
//! that path looks up. It is shared by all workers, since that request may come on any connection.
//! While it is empty, as it nearly always is, a look-up takes no lock.

use std::{
    collections::HashMap,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use breaker_core::Time;

use crate::clock;

/// Past this, those that would end soonest are forgotten.
const MAX_PATHS: usize = 4_096;
const MAX_PATH_BYTES: usize = 1_024;

pub struct RecentPaths<T> {
    in_use: AtomicBool,
    entries: Mutex<Entries<T>>,
}

struct Entries<T> {
    /// Each value has the time at which it ends.
    paths: HashMap<String, (T, Time)>,
    last_ends: Time,
}

impl<T> Default for RecentPaths<T> {
    fn default() -> Self {
        let entries = Entries { paths: HashMap::new(), last_ends: Time::default() };
        Self { in_use: false.into(), entries: entries.into() }
    }
}

impl<T: Clone> RecentPaths<T> {
    /// Keeps `value` for `lifetime`, in place of any that the path had.
    pub fn remember(&self, path: &str, value: T, lifetime: Duration) {
        if path.len() > MAX_PATH_BYTES {
            return;
        }
        let until = clock::now() + lifetime;
        let Entries { paths, last_ends } =
            &mut *self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if paths.len() >= MAX_PATHS {
            let mut ends: Vec<_> = paths.values().map(|&(_, until)| until).collect();
            let (_, &mut middle, _) = ends.select_nth_unstable(MAX_PATHS / 2);
            paths.retain(|_, (_, until)| *until > middle);
        }
        paths.insert(path.into(), (value, until));
        *last_ends = until.max(*last_ends);
        self.in_use.store(true, Relaxed);
    }

    /// Returns the path's value, and keeps it.
    pub fn get(&self, path: &str) -> Option<T> {
        let (value, until) = self.unless_empty()?.paths.get(path)?.clone();
        (clock::now() < until).then_some(value)
    }

    /// Returns the path's value, and forgets it.
    pub fn take(&self, path: &str) -> Option<T> {
        let (value, until) = self.unless_empty()?.paths.remove(path)?;
        (clock::now() < until).then_some(value)
    }

    fn unless_empty(&self) -> Option<MutexGuard<'_, Entries<T>>> {
        if !self.in_use.load(Relaxed) {
            return None;
        }
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if entries.paths.is_empty() || entries.last_ends <= clock::now() {
            entries.paths = HashMap::new();
            self.in_use.store(false, Relaxed);
        }
        Some(entries)
    }
}
