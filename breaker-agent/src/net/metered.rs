//! A socket that keeps the proxy's memory within its budget, and counts its reads and writes.
//!
//! hyper grows a connection's buffers for as long as reads fill them, and queues more of a body
//! while the peer takes none. A peer that stops reading would then pin most of a megabyte. So reads
//! are small, except on the few connections that hold a permit for large ones, and a body asks
//! [`Meter::is_blocked`] before it hands over another piece.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take},
    sync::{Semaphore, SemaphorePermit},
};

/// A read of 16 KiB would make hyper double its buffer.
const SMALL_READ: u64 = 16 * 1024 - 1;
const SMALL_WRITE: usize = 4096;

/// Large reads halve the CPU that a big body costs. A connection keeps its permit until it closes,
/// since its buffers stay large.
static LARGE_READS: Semaphore = Semaphore::const_new(32);

thread_local! {
    static JOINED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// These are atomic only because hyper wants an upgradable socket to be `Send`.
#[derive(Debug, Default)]
pub struct Meter {
    reads: AtomicU32,
    writes: AtomicU32,
    blocked: AtomicBool,
}

impl Meter {
    pub fn reads(&self) -> u32 {
        self.reads.load(Relaxed)
    }

    pub fn writes(&self) -> u32 {
        self.writes.load(Relaxed)
    }

    /// Whether written bytes are waiting for the peer. The connection's task is woken when that ends.
    pub fn is_blocked(&self) -> bool {
        self.blocked.load(Relaxed)
    }

    fn count(counter: &AtomicU32) {
        counter.store(counter.load(Relaxed).wrapping_add(1), Relaxed);
    }

    fn on_write<T>(&self, poll: Poll<T>) -> Poll<T> {
        match poll {
            Poll::Ready(_) => Self::count(&self.writes),
            Poll::Pending => self.blocked.store(true, Relaxed),
        }
        poll
    }
}

pub struct Metered<S> {
    stream: Take<S>,
    meter: Arc<Meter>,
    large_reads: Option<SemaphorePermit<'static>>,
}

impl<S: AsyncRead + Unpin> Metered<S> {
    pub fn new(stream: S, meter: Arc<Meter>) -> Self {
        Self { stream: stream.take(0), meter, large_reads: None }
    }

    fn inner(&mut self) -> Pin<&mut S> {
        Pin::new(self.stream.get_mut())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let limit = if self.large_reads.is_some() { u64::MAX } else { SMALL_READ };
        self.stream.set_limit(limit);
        let result = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer));
        if self.stream.limit() == 0 {
            self.large_reads = LARGE_READS.try_acquire().ok();
        }
        Meter::count(&self.meter.reads);
        Poll::Ready(result)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = self.inner().poll_write(cx, bytes);
        self.meter.on_write(poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // `writev` goes through the file layer, which costs more than `send` and a small copy.
        let poll = if slices.iter().map(|slice| slice.len()).sum::<usize>() <= SMALL_WRITE {
            JOINED.with_borrow_mut(|joined| {
                joined.clear();
                slices.iter().for_each(|slice| joined.extend_from_slice(slice));
                self.inner().poll_write(cx, joined)
            })
        } else {
            self.inner().poll_write_vectored(cx, slices)
        };
        self.meter.on_write(poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = self.inner().poll_flush(cx);
        if self.meter.is_blocked() && poll.is_ready() {
            cx.waker().wake_by_ref();
        }
        self.meter.blocked.store(poll.is_pending(), Relaxed);
        poll
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner().poll_shutdown(cx)
    }
}
