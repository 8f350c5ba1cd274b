//! Shares one rendering of a large page between the callers who ask for it together.
//!
//! With 10,000 endpoints the metrics are some 14 MB of text, and sixty scrapes must not mean sixty
//! copies. A caller gets a rendering whose snapshot was taken after it asked, so it still sees the
//! effect of whatever it did before.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use bytes::Bytes;

/// While slow readers hold this much in earlier renderings, new callers share the latest one.
const MAX_HELD_BYTES: usize = 16 << 20;

/// The renderings of one page that are still being sent, oldest first, with when each was begun.
#[derive(Default)]
pub struct Renderings(Vec<(Instant, Weak<Vec<u8>>)>);

struct Text(Arc<Vec<u8>>);

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Renderings {
    pub async fn get(&mut self, asked: Instant, render: impl Future<Output = Vec<u8>>) -> Bytes {
        self.0.retain(|(_, text)| text.strong_count() > 0);
        let earlier = self.0.iter().rev().skip(1).filter_map(|(_, text)| text.upgrade());
        let is_full = earlier.map(|text| text.len()).sum::<usize>() >= MAX_HELD_BYTES;
        let latest = self.0.last().filter(|(begun, _)| *begun >= asked || is_full);
        let text = match latest.and_then(|(_, text)| text.upgrade()) {
            Some(text) => text,
            None => {
                let (begun, text) = (Instant::now(), Arc::new(render.await));
                self.0.push((begun, Arc::downgrade(&text)));
                text
            }
        };
        Bytes::from_owner(Text(text))
    }
}
