//! A request's body on its way to the endpoint, and whom it is waiting for.

use std::{
    cell::Cell,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::future::LocalBoxFuture;
use hyper::{
    Request, StatusCode,
    body::{Body, Bytes, Frame, Incoming, SizeHint},
};
use tokio::{sync::Notify, time::Instant};

use crate::net::Meter;

/// How long to wait for `100 Continue` from a server that may not know it, as curl does.
const CONTINUE_WAIT: Duration = Duration::from_secs(1);
/// If the client has kept the endpoint waiting this long, what the endpoint does next is not its fault.
pub const CLIENT_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    AwaitingEndpoint,
    AwaitingClient,
    Done,
    /// The client hung up or sent nonsense.
    Broken,
}

/// The stage that an upload is in, and since when.
#[derive(Debug)]
pub struct Progress(Cell<(Stage, Instant)>);

impl Progress {
    pub fn get(&self) -> (Stage, Instant) {
        self.0.get()
    }

    pub fn enter(&self, stage: Stage) {
        self.0.set((stage, Instant::now()));
    }

    pub fn blames_client(&self) -> bool {
        let (stage, since) = self.get();
        stage == Stage::Broken
            || (stage == Stage::AwaitingClient && since.elapsed() >= CLIENT_DELAY)
    }
}

#[derive(Default)]
pub struct Upload {
    body: Option<(Incoming, Rc<Progress>)>,
    /// Reading the body is what tells the client to continue.
    go_ahead: Option<LocalBoxFuture<'static, ()>>,
    /// The meter of the HTTP/1 connection that it is sent on.
    pub meter: Option<Arc<Meter>>,
}

impl Upload {
    pub fn new(body: Incoming) -> Self {
        let progress = || Rc::new(Progress(Cell::new((Stage::AwaitingEndpoint, Instant::now()))));
        Self { body: (!body.is_end_stream()).then(|| (body, progress())), ..Self::default() }
    }

    /// `None` if there is no body.
    pub fn progress(&self) -> Option<&Rc<Progress>> {
        self.body.as_ref().map(|(_, progress)| progress)
    }

    /// Holds the body back until the endpoint asks for it, so that a refusal saves the upload.
    pub fn await_continue(request: &mut Request<Self>) {
        let asked = Arc::new(Notify::new());
        let notify = asked.clone();
        hyper::ext::on_informational(request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                notify.notify_one();
            }
        });
        let wait = async move { _ = tokio::time::timeout(CONTINUE_WAIT, asked.notified()).await };
        request.body_mut().go_ahead = Some(Box::pin(wait));
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(go_ahead) = &mut self.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            self.go_ahead = None;
        }
        if self.meter.as_ref().is_some_and(|meter| meter.is_blocked()) {
            return Poll::Pending;
        }
        let Some((body, progress)) = &mut self.body else { return Poll::Ready(None) };
        let poll = Pin::new(&mut *body).poll_frame(cx);
        match &poll {
            Poll::Pending if progress.get().0 == Stage::AwaitingClient => {}
            Poll::Pending => progress.enter(Stage::AwaitingClient),
            Poll::Ready(Some(Err(_))) => progress.enter(Stage::Broken),
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !body.is_end_stream() => {
                progress.enter(Stage::AwaitingEndpoint)
            }
            Poll::Ready(_) => progress.enter(Stage::Done),
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}
