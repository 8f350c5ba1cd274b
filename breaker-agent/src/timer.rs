//! The timer behind every timeout that blames a peer.
//!
//! Nearly every request ends long before its deadline. Setting and cancelling a timer for each
//! would cost more than the rest of the breaker. This one stays set for the old deadline, and moves
//! only if it fires.
//!
//! A process that was frozen or starved wakes with its timers due and its sockets unread, and would
//! blame every healthy upstream at once. So the timer gives back the time that it overslept.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

/// Enough for the sockets to be read.
const LEAST_GRACE: Duration = Duration::from_millis(1);
/// Enough for a request that had not even left.
const MOST_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct PeerTimer {
    sleep: Option<Pin<Box<Sleep>>>,
    /// The deadline that has passed, and whose grace `sleep` is set for.
    passed: Option<Instant>,
}

impl PeerTimer {
    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if sleep.deadline() > deadline && self.passed != Some(deadline) {
            sleep.as_mut().reset(deadline);
        }
        loop {
            ready!(sleep.as_mut().poll(cx));
            if self.passed == Some(deadline) {
                return Poll::Ready(());
            }
            let now = Instant::now();
            if now < deadline {
                sleep.as_mut().reset(deadline);
            } else {
                self.passed = Some(deadline);
                sleep.as_mut().reset(now + (now - deadline).clamp(LEAST_GRACE, MOST_GRACE));
            }
        }
    }
}

/// `None` if `work` takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let (mut timer, deadline) = (PeerTimer::default(), Instant::now() + limit);
    tokio::select! {
        biased;
        result = work => Some(result),
        () = poll_fn(|cx| timer.poll_until(cx, deadline)) => None,
    }
}
