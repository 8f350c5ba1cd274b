//! A priority queue in which each key has at most one entry.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug)]
pub struct Timers<K, P> {
    queue: BTreeSet<(P, K)>,
    by_key: BTreeMap<K, P>,
}

impl<K, P> Default for Timers<K, P> {
    fn default() -> Self {
        Self { queue: BTreeSet::new(), by_key: BTreeMap::new() }
    }
}

impl<K: Copy + Ord, P: Copy + Ord> Timers<K, P> {
    /// `None` takes the key out.
    pub fn set(&mut self, key: K, priority: Option<P>) {
        if let Some(old) = self.by_key.remove(&key) {
            self.queue.remove(&(old, key));
        }
        if let Some(priority) = priority {
            self.by_key.insert(key, priority);
            self.queue.insert((priority, key));
        }
    }

    /// How many keys there are.
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// The lowest priority.
    pub fn first(&self) -> Option<P> {
        self.queue.first().map(|&(priority, _)| priority)
    }

    /// Takes out the key with the lowest priority, unless that is above `limit`.
    pub fn pop_until(&mut self, limit: P) -> Option<K> {
        let &(_, key) = self.queue.first().filter(|(priority, _)| *priority <= limit)?;
        self.set(key, None);
        Some(key)
    }
}
