//! Large reads under TLS.
//!
//! rustls asks its socket for 4 KiB at a time, so a download would take 260,000 system calls for
//! each GiB. A fixed buffer in between would cost every idle connection its size. This one exists
//! only while it holds bytes.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::TcpStream,
};

const LARGE_READ: usize = 64 * 1024;

pub struct ReadAhead {
    pub stream: TcpStream,
    ahead: BytesMut,
    /// The last read filled its buffer, so more is probably waiting.
    is_behind: bool,
}

impl ReadAhead {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, ahead: BytesMut::new(), is_behind: false }
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, ahead, is_behind } = self.get_mut();
        if ahead.is_empty() && !*is_behind {
            ready!(Pin::new(stream).poll_read(cx, buffer))?;
            *is_behind = buffer.remaining() == 0;
            return Poll::Ready(Ok(()));
        }
        if ahead.is_empty() {
            let mut space = BytesMut::with_capacity(LARGE_READ);
            let length = ready!(pin!(stream.read_buf(&mut space)).poll(cx))?;
            (*ahead, *is_behind) = (space, length > buffer.remaining());
        }
        let length = ahead.len().min(buffer.remaining());
        buffer.put_slice(&ahead[..length]);
        ahead.advance(length);
        if ahead.is_empty() {
            *ahead = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ReadAhead {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices {
            // `send` costs less than `writev`, and a request is one record.
            [only] => self.poll_write(cx, only),
            _ => Pin::new(&mut self.stream).poll_write_vectored(cx, slices),
        }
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
