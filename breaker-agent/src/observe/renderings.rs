//! Shares what a large page is made of between the callers who ask for it together.
//!
//! With 10,000 endpoints the status is several megabytes of text, and sixty callers must not mean
//! sixty copies. A caller gets one whose snapshot was taken after it asked, so it still sees the
//! effect of whatever it did before.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

/// While slow readers hold this much in earlier renderings, new callers share the latest one.
const MAX_HELD_BYTES: usize = 16 << 20;

/// The renderings of one page that are still being sent, oldest first, with when each was begun.
pub struct Renderings<T> {
    held: Vec<(Instant, Weak<T>)>,
    bytes: fn(&T) -> usize,
}

/// Lets shared text be a response's body.
pub struct Text(pub Arc<Vec<u8>>);

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl<T> Renderings<T> {
    pub fn new(bytes: fn(&T) -> usize) -> Self {
        Self { held: Vec::new(), bytes }
    }

    pub async fn get(&mut self, asked: Instant, render: impl Future<Output = T>) -> Arc<T> {
        self.held.retain(|(_, it)| it.strong_count() > 0);
        let earlier = self.held.iter().rev().skip(1).filter_map(|(_, it)| it.upgrade());
        let is_full = earlier.map(|it| (self.bytes)(&it)).sum::<usize>() >= MAX_HELD_BYTES;
        let latest = self.held.last().filter(|(begun, _)| *begun >= asked || is_full);
        if let Some(latest) = latest.and_then(|(_, it)| it.upgrade()) {
            return latest;
        }
        let (begun, new) = (Instant::now(), Arc::new(render.await));
        self.held.push((begun, Arc::downgrade(&new)));
        new
    }
}
