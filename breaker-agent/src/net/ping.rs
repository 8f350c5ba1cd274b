//! This module sends an HTTP/2 PING on demand.
//!
//! hyper only offers PINGs at a fixed interval, and a gRPC server closes a connection that gets
//! three of those while its streams are quiet. So hyper's keep-alive is given an interval of zero,
//! and a timer on which that interval ends only when a PING is asked for. Its timeout never ends:
//! the caller decides what silence means.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures_util::task::AtomicWaker;
use hyper::{
    client::conn::http2::Builder,
    rt::{Sleep, Timer},
};

use crate::task::LocalExecutor;

/// The value only tells hyper's timeout from its interval.
const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Default)]
pub struct Pinger(Arc<Demand>);

#[derive(Default)]
struct Demand {
    is_wanted: AtomicBool,
    /// It wakes the connection's task.
    waker: AtomicWaker,
}

impl Pinger {
    /// Returns the builder of the one connection that this sends PINGs on.
    pub(super) fn builder(&self) -> Builder<LocalExecutor> {
        let mut builder = Builder::new(LocalExecutor);
        builder
            .timer(self.clone())
            .keep_alive_interval(Duration::ZERO)
            .keep_alive_timeout(NEVER)
            .keep_alive_while_idle(true);
        builder
    }

    /// Sends one PING. Its acknowledgement shows as a read on the connection's meter.
    pub fn ping(&self) {
        self.0.is_wanted.store(true, Relaxed);
        self.0.waker.wake();
    }
}

impl Timer for Pinger {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        let is_timeout = deadline > Instant::now();
        if is_timeout {
            // hyper starts the timeout just after it has sent the PING.
            self.0.is_wanted.store(false, Relaxed);
        }
        Box::pin(UntilWanted((!is_timeout).then(|| self.0.clone())))
    }
}

/// With `None` it never ends.
struct UntilWanted(Option<Arc<Demand>>);

impl Future for UntilWanted {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(demand) = &self.0 else { return Poll::Pending };
        demand.waker.register(cx.waker());
        if demand.is_wanted.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Sleep for UntilWanted {}
