//! A payload is the body of a response that the router returns. It is either a short text of the
//! proxy's own, or an endpoint's body that is still arriving.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use hyper::body::{Body, Bytes, Frame, SizeHint};

use crate::{net::Failure, proxy::upstream::Relay, routes::Endpoint};

/// The proxy's own text, or an endpoint's body.
#[derive(Default)]
pub struct Payload {
    text: Option<Bytes>,
    /// A response is moved several times on its way out, so this is boxed.
    relay: Option<Box<Relay>>,
}

impl Payload {
    /// Returns the text, if the response is the proxy's own.
    pub fn own_text(&self) -> Option<&Bytes> {
        self.text.as_ref()
    }

    /// Returns the endpoint, if the response is relayed from one.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.relay.as_ref().map(|relay| relay.endpoint())
    }
}

impl From<Bytes> for Payload {
    fn from(text: Bytes) -> Self {
        Self { text: Some(text), relay: None }
    }
}

impl From<Relay> for Payload {
    fn from(relay: Relay) -> Self {
        Self { text: None, relay: Some(Box::new(relay)) }
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        match &mut self.relay {
            Some(relay) => relay.poll_frame(cx),
            None => Poll::Ready(self.text.take().map(|text| Ok(Frame::data(text)))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.relay.as_ref().map_or(self.text.is_none(), |relay| relay.body().is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.relay {
            Some(relay) => relay.body().size_hint(),
            None => SizeHint::with_exact(self.text.as_ref().map_or(0, |text| text.len() as u64)),
        }
    }
}
