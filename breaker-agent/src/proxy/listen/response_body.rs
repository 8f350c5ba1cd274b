//! This is a response's body as hyper's server gets it. It hands over no more while the client
//! takes nothing, and tells the watchdog who is being waited for.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use hyper::body::{Body, Bytes, Frame, SizeHint};

use crate::{
    net::Failure,
    proxy::{client::Serving, route::Payload},
};

pub struct ResponseBody {
    payload: Payload,
    serving: Serving,
    /// It has given hyper a frame, and has not been asked for the next.
    backed_up: bool,
}

impl ResponseBody {
    /// The request counts as running until this is dropped.
    pub fn new(payload: Payload, serving: Serving) -> Self {
        Self { payload, serving, backed_up: false }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let this = self.get_mut();
        if this.backed_up && this.serving.0.activity.is_blocked() {
            return Poll::Pending;
        }
        let poll = Pin::new(&mut this.payload).poll_frame(cx);
        this.serving.0.activity.set_backed_up(&mut this.backed_up, poll.is_ready());
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.payload.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.payload.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.serving.0.activity.set_backed_up(&mut self.backed_up, false);
    }
}
