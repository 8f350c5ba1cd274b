//! A socket as hyper gets it: one that keeps the proxy's memory within its budget, counts its reads
//! and writes, and loses no response to the way that a connection ends.
//!
//! hyper grows a connection's buffers for as long as reads fill them, and queues more of a body
//! while the peer takes none. A peer that stops reading would then pin most of a megabyte. So reads
//! are small, except on the few connections that hold a permit for large ones, and a body asks
//! [`Meter::is_blocked`] before it hands over another piece.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    os::fd::RawFd,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take},
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, Sleep, sleep},
};

use super::{failure::Failure, gather::Gather};
use crate::bpf::sys;

/// A read of 16 KiB would make hyper double its buffer.
const SMALL_READ: u64 = 16 * 1024 - 1;
const SMALL_WRITE: usize = 4096;
/// For how long a connection that is ending is still read, once nothing more arrives.
const LINGER: Duration = Duration::from_secs(2);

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
    lingering: AtomicBool,
    http2: AtomicBool,
    /// The socket while it is open, and otherwise 0.
    socket: AtomicI32,
    /// In TLS 1.3 a server objects to a client's certificate only after the handshake, when there
    /// may be no request yet that hyper could give the error to.
    objection: OnceLock<Failure>,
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

    /// Says whether the client may still be sending a body that nobody will read. Closing on that
    /// would reset the connection, and take our response with it (RFC 9112, section 9.6).
    pub fn set_lingering(&self, lingering: bool) {
        self.lingering.store(lingering, Relaxed);
    }

    /// A client's protocol is known only from its first request.
    pub fn set_http2(&self, http2: bool) {
        self.http2.store(http2, Relaxed);
    }

    pub fn is_http2(&self) -> bool {
        self.http2.load(Relaxed)
    }

    /// What an error of hyper's on this connection means.
    pub fn failure(&self, error: &hyper::Error) -> Failure {
        self.objection.get().cloned().unwrap_or_else(|| Failure::of_http(error))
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

/// Notices a peer that reads slowly. The kernel lets us write again only when a third of its buffer
/// is free, which may take minutes, so this looks at the buffer itself.
pub struct Drain {
    queued: Option<u32>,
    moved: Instant,
}

impl Drain {
    pub fn new(now: Instant) -> Self {
        Self { queued: None, moved: now }
    }

    pub fn sample(&mut self, meter: &Meter) {
        let queued = Some(meter.socket.load(Relaxed))
            .filter(|&it| it != 0)
            .and_then(sys::unacknowledged_bytes);
        if std::mem::replace(&mut self.queued, queued).is_some_and(|before| Some(before) != queued)
        {
            self.moved = Instant::now();
        }
    }

    /// When the peer was last seen to take something.
    pub fn moved(&self) -> Instant {
        self.moved
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Client,
    Endpoint,
}

pub struct Metered<S> {
    stream: Take<Gather<S>>,
    meter: Arc<Meter>,
    large_reads: Option<SemaphorePermit<'static>>,
    peer: Peer,
    linger: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Metered<S> {
    /// `socket` is the one under `stream`.
    pub fn new(stream: S, socket: RawFd, peer: Peer, meter: Arc<Meter>) -> Self {
        meter.socket.store(socket, Relaxed);
        Self { stream: Gather::new(stream).take(0), meter, peer, large_reads: None, linger: None }
    }

    /// A server that turns an upload down answers and closes, and our next write fails. hyper would
    /// give up with the answer unread, so the error is held back for a while.
    fn after_reading<T>(
        &mut self,
        poll: Poll<io::Result<T>>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<T>> {
        if self.peer != Peer::Client && matches!(poll, Poll::Ready(Err(_))) {
            ready!(self.poll_linger(cx));
        }
        poll
    }

    fn poll_linger(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.linger.get_or_insert_with(|| Box::pin(sleep(LINGER))).as_mut().poll(cx)
    }

    fn inner(&mut self) -> Pin<&mut Gather<S>> {
        let stream = self.stream.get_mut();
        stream.is_on = self.meter.is_http2();
        Pin::new(stream)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Metered<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Flow control bounds what an endpoint may send in HTTP/2.
        let is_bounded = self.peer == Peer::Endpoint && self.meter.is_http2();
        let limit = if is_bounded || self.large_reads.is_some() { u64::MAX } else { SMALL_READ };
        self.stream.set_limit(limit);
        let result = match ready!(Pin::new(&mut self.stream).poll_read(cx, buffer)) {
            // Many servers close without TLS's close_notify. HTTP's own framing shows what is missing.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            result => result,
        };
        if let Err(error) = &result
            && let objection @ Failure::Unwelcome(_) = Failure::of_tls(error)
        {
            _ = self.meter.objection.set(objection);
        }
        if self.stream.limit() == 0 {
            self.large_reads = LARGE_READS.try_acquire().ok();
        }
        self.linger = None;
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
        let poll = self.after_reading(poll, cx);
        self.meter.on_write(poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // `writev` goes through the file layer, which costs more than `send` and a small copy.
        let is_small = slices.iter().map(|slice| slice.len()).sum::<usize>() <= SMALL_WRITE;
        let poll = if is_small && !self.meter.is_http2() {
            JOINED.with_borrow_mut(|joined| {
                joined.clear();
                slices.iter().for_each(|slice| joined.extend_from_slice(slice));
                self.inner().poll_write(cx, joined)
            })
        } else {
            self.inner().poll_write_vectored(cx, slices)
        };
        let poll = self.after_reading(poll, cx);
        self.meter.on_write(poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = self.inner().poll_flush(cx);
        let poll = self.after_reading(poll, cx);
        if self.meter.is_blocked() && poll.is_ready() {
            cx.waker().wake_by_ref();
        }
        self.meter.blocked.store(poll.is_pending(), Relaxed);
        poll
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.linger.is_none() {
            ready!(self.inner().poll_shutdown(cx))?;
        }
        while self.meter.lingering.load(Relaxed) {
            let mut space = [0; 16 * 1024];
            let mut discarded = ReadBuf::new(&mut space);
            match self.inner().poll_read(cx, &mut discarded) {
                Poll::Ready(Ok(())) if !discarded.filled().is_empty() => {
                    self.linger = Some(Box::pin(sleep(LINGER)))
                }
                Poll::Ready(_) => break,
                Poll::Pending => return self.poll_linger(cx).map(Ok),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S> Drop for Metered<S> {
    fn drop(&mut self) {
        self.meter.socket.store(0, Relaxed);
    }
}
