//! Ends client connections that are idle, slow to send their headers, or not reading.
//!
//! hyper's own header timeout sets a new timer for each request, and cannot tell an idle connection
//! from a slow one. So the socket counts its reads and writes, and one [`Alarm`] does the rest.

use std::{
    cell::{Cell, RefCell},
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::Instant,
};

use crate::{alarm::Alarm, config::Limits};

/// What a connection is doing.
#[derive(Default)]
pub struct Activity {
    traffic: Arc<Traffic>,
    running: Cell<u32>,
    /// Responses that have given hyper a frame, and have not been asked for the next.
    backed_up: Cell<u32>,
    /// The count of reads when the last request ended. `None` before the first.
    reads_when_done: Cell<Option<u32>>,
    http2: Cell<bool>,
}

/// Atomic only because hyper wants an upgradable socket to be `Send`.
#[derive(Default)]
struct Traffic {
    reads: AtomicU32,
    writes: AtomicU32,
}

impl Activity {
    pub fn observe(&self, stream: TcpStream) -> Observed {
        Observed { stream, traffic: self.traffic.clone() }
    }

    pub fn begin_request(&self, http2: bool) {
        self.running.set(self.running.get() + 1);
        self.http2.set(http2);
    }

    pub fn end_request(&self) {
        self.running.set(self.running.get() - 1);
        self.reads_when_done.set(Some(self.traffic.reads.load(Relaxed)));
    }

    pub fn set_backed_up(&self, flag: &mut bool, backed_up: bool) {
        self.backed_up.set(
            self.backed_up.get() + u32::from(backed_up)
                - u32::from(std::mem::replace(flag, backed_up)),
        );
    }

    fn phase(&self) -> Phase {
        let (reads, writes) = (self.traffic.reads.load(Relaxed), self.traffic.writes.load(Relaxed));
        match self.reads_when_done.get() {
            _ if self.backed_up.get() > 0 => Phase::Sending { writes },
            _ if self.running.get() > 0 => Phase::Busy,
            // HTTP/2 reads between requests, for its pings.
            Some(done) if done == reads || self.http2.get() => Phase::Idle { done, writes },
            done => Phase::Headers { done },
        }
    }
}

/// The clock restarts whenever this changes, so each holds the counts that mean progress.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Headers { done: Option<u32> },
    Busy,
    Sending { writes: u32 },
    Idle { done: u32, writes: u32 },
}

pub enum Expiry {
    Idle,
    Stuck,
}

pub struct Watchdog {
    limits: Limits,
    phase: Phase,
    since: Instant,
    alarm: Alarm,
}

impl Watchdog {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            phase: Phase::Headers { done: None },
            since: Instant::now(),
            alarm: Alarm::default(),
        }
    }

    /// Call it after each poll of the connection.
    pub fn poll(&mut self, cx: &mut Context<'_>, activity: &Activity) -> Poll<Expiry> {
        let phase = activity.phase();
        if phase != self.phase {
            (self.phase, self.since) = (phase, Instant::now());
        }
        loop {
            let (limit, expiry) = match phase {
                Phase::Headers { .. } => (self.limits.header_timeout, Some(Expiry::Stuck)),
                Phase::Sending { .. } => (self.limits.stall_timeout, Some(Expiry::Stuck)),
                Phase::Idle { .. } => (self.limits.idle_timeout, Some(Expiry::Idle)),
                // HTTP/2 streams run in tasks of their own, and can back up without waking this one.
                Phase::Busy => (self.limits.stall_timeout, None),
            };
            ready!(self.alarm.poll_until(cx, self.since + limit));
            self.since = Instant::now();
            if let Some(expiry) = expiry {
                return Poll::Ready(expiry);
            }
        }
    }
}

const SMALL_WRITE: usize = 4096;

thread_local! {
    static JOINED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// A socket that counts the reads and writes that got somewhere.
pub struct Observed {
    stream: TcpStream,
    traffic: Arc<Traffic>,
}

fn count<T>(counter: &AtomicU32, poll: Poll<T>) -> Poll<T> {
    if poll.is_ready() {
        counter.store(counter.load(Relaxed).wrapping_add(1), Relaxed);
    }
    poll
}

impl AsyncRead for Observed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_read(cx, buffer);
        count(&self.traffic.reads, poll)
    }
}

impl AsyncWrite for Observed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write(cx, bytes);
        count(&self.traffic.writes, poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // `writev` goes through the file layer, which costs more than `send` and a small copy.
        let stream = Pin::new(&mut self.stream);
        let poll = if slices.iter().map(|slice| slice.len()).sum::<usize>() <= SMALL_WRITE {
            JOINED.with_borrow_mut(|joined| {
                joined.clear();
                slices.iter().for_each(|slice| joined.extend_from_slice(slice));
                stream.poll_write(cx, joined)
            })
        } else {
            stream.poll_write_vectored(cx, slices)
        };
        count(&self.traffic.writes, poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
