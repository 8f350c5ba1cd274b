//! Gathers the small frames of an HTTP/2 connection into one write.
//!
//! h2 flushes after nearly every DATA frame, so each small message would cost a system call and a
//! packet, however many streams are ready. Here a small write is kept, and wakes the connection's
//! task again. h2 begins each turn by reading, and that is when the gathered bytes leave.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A write of this size is worth a system call of its own.
const LARGE_WRITE: usize = 8 * 1024;
const MOST_GATHERED: usize = 32 * 1024;

pub struct Gather<S> {
    stream: S,
    /// Until it is set, every write passes straight through.
    pub is_on: bool,
    /// It has memory only while it has bytes.
    gathered: BytesMut,
}

impl<S: AsyncWrite + Unpin> Gather<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, is_on: false, gathered: BytesMut::new() }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.gathered))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.gathered.advance(length),
            }
        }
        self.gathered = BytesMut::new();
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Gather<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A connection that cannot be written to is broken, and the read says so after the last
        // of what the peer has sent.
        if self.is_on && matches!(self.poll_send(cx), Poll::Ready(Ok(()))) {
            _ = Pin::new(&mut self.stream).poll_flush(cx);
        }
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gather<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.is_on {
            self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
        } else {
            Pin::new(&mut self.stream).poll_write(cx, bytes)
        }
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = slices.iter().map(|slice| slice.len()).sum();
        let passes = !self.is_on || length >= LARGE_WRITE;
        if passes || self.gathered.len() + length > MOST_GATHERED {
            ready!(self.poll_send(cx))?;
        }
        if passes {
            return Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        }
        if self.gathered.is_empty() {
            self.gathered.reserve(MOST_GATHERED);
            cx.waker().wake_by_ref();
        }
        slices.iter().for_each(|slice| self.gathered.extend_from_slice(slice));
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    fn pair(room: usize) -> (Gather<DuplexStream>, DuplexStream) {
        let (ours, theirs) = duplex(room);
        (Gather { is_on: true, ..Gather::new(ours) }, theirs)
    }

    fn arrived(peer: &mut DuplexStream) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(2 * MOST_GATHERED);
        peer.read_buf(&mut bytes).now_or_never();
        bytes
    }

    fn write(ours: &mut Gather<DuplexStream>, bytes: &[u8]) -> bool {
        ours.write_all(bytes).now_or_never().is_some()
    }

    #[test]
    fn small_writes_leave_in_order_at_the_next_read_or_large_write_or_at_the_end() {
        let (mut ours, mut theirs) = pair(MOST_GATHERED);
        assert!(write(&mut ours, b"a") && write(&mut ours, b"b"));
        assert_eq!(arrived(&mut theirs), b"");
        assert!(ours.read_u8().now_or_never().is_none());
        assert_eq!(arrived(&mut theirs), b"ab");

        assert!(write(&mut ours, b"c") && write(&mut ours, &[0; LARGE_WRITE]));
        assert_eq!(arrived(&mut theirs), [&b"c"[..], &[0; LARGE_WRITE]].concat());

        assert!(write(&mut ours, b"d") && ours.shutdown().now_or_never().is_some());
        assert_eq!(arrived(&mut theirs), b"d");
    }

    #[test]
    fn a_peer_that_takes_nothing_stops_the_writer() {
        let (mut ours, _theirs) = pair(1);
        let taken = (0..1_000).take_while(|_| write(&mut ours, &[0; 1024])).count();
        assert_eq!(taken * 1024, MOST_GATHERED);
    }
}
