//! This is a response's body as it comes from the endpoint. Its first frame can be read before the
//! headers go on to the client, since a request can move to another endpoint only until they do.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};

pub struct Download {
    /// The frame that was read ahead. Few responses have one, and a frame is large.
    first: Option<Box<Frame<Bytes>>>,
    /// `None` if it ended while it was read ahead.
    rest: Option<Incoming>,
}

impl From<Incoming> for Download {
    fn from(body: Incoming) -> Self {
        Self { first: None, rest: Some(body) }
    }
}

impl Download {
    /// Waits until the body has begun or ended. Nothing is lost if this is cancelled.
    pub async fn read_ahead(&mut self) -> hyper::Result<()> {
        while let (None, Some(rest)) = (&self.first, &mut self.rest) {
            match poll_fn(|cx| Pin::new(&mut *rest).poll_frame(cx)).await.transpose()? {
                Some(frame) if frame.data_ref().is_some_and(Bytes::is_empty) => {}
                Some(frame) => self.first = Some(Box::new(frame)),
                None => self.rest = None,
            }
        }
        Ok(())
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match (self.first.take(), &mut self.rest) {
            (Some(first), _) => Poll::Ready(Some(Ok(*first))),
            (None, Some(rest)) => Pin::new(rest).poll_frame(cx),
            (None, None) => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.as_ref().and_then(|frame| frame.data_ref()).map_or(0, Bytes::len);
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or(SizeHint::new(), |rest| SizeHint::with_exact(rest + first as u64))
    }
}
