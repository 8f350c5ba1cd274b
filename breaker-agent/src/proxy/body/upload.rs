//! This is a request's body on its way to the endpoint. It records whom it is waiting for, so that
//! a slow client is not held against the endpoint.
//!
//! It is streamed, so in general it can be sent only once. But an HTTP/2 server may turn a request
//! away unseen after part of its body has left. For that, what was sent is kept until the answer.

use std::{
    cell::{Cell, RefCell},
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
use tokio::{
    sync::{Notify, Semaphore, SemaphorePermit},
    time::Instant,
};

use crate::net::{Failure, Meter};

/// How long to wait for `100 Continue` from a server that may not know it, as curl does.
const CONTINUE_WAIT: Duration = Duration::from_secs(1);
/// If the client has kept the endpoint waiting this long, what the endpoint does next is not its fault.
pub const CLIENT_DELAY: Duration = Duration::from_millis(500);
pub const BROKEN_UPLOAD: Failure =
    Failure::Client(StatusCode::BAD_REQUEST, "the request's body broke off or stalled");
/// A server that has not taken a request lets in no more than its first window of the body.
const MAX_KEPT: usize = 4 << 20;

/// One permit for each byte that all requests together may keep.
static KEPT_BYTES: Semaphore = Semaphore::const_new(32 << 20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    AwaitingEndpoint,
    AwaitingClient,
    Done,
    /// The client hung up or sent nonsense.
    Broken,
}

/// The body as the client sends it. Each attempt reads it through an [`Upload`].
pub struct RequestBody {
    incoming: RefCell<Incoming>,
    length: Option<u64>,
    /// The stage that it is in, and since when.
    progress: Cell<(Stage, Instant)>,
    /// All that has been read so far. `None` once some of that is gone.
    kept: RefCell<Option<Vec<(Bytes, SemaphorePermit<'static>)>>>,
    /// The number of the attempt that may read it.
    reader: Cell<u32>,
    /// The meter of the client's connection.
    client: Arc<Meter>,
}

impl RequestBody {
    /// `None` if there is no body.
    pub fn new(incoming: Incoming, client: &Arc<Meter>) -> Option<Rc<Self>> {
        (!incoming.is_end_stream()).then(|| {
            Rc::new(Self {
                length: incoming.size_hint().exact(),
                incoming: incoming.into(),
                progress: Cell::new((Stage::AwaitingEndpoint, Instant::now())),
                kept: RefCell::new(Some(Vec::new())),
                reader: Cell::new(0),
                client: client.clone(),
            })
        })
    }

    /// Returns the stage that it is in, and since when.
    pub fn progress(&self) -> (Stage, Instant) {
        self.progress.get()
    }

    fn enter(&self, stage: Stage) {
        self.progress.set((stage, Instant::now()));
    }

    /// Says whether the client broke it off, or has kept the endpoint waiting for it.
    pub fn blames_client(&self) -> bool {
        let (stage, since) = self.progress();
        stage == Stage::Broken
            || (stage == Stage::AwaitingClient && since.elapsed() >= CLIENT_DELAY)
    }

    /// Whether it can still be sent from its start.
    pub fn is_whole(&self) -> bool {
        self.kept.borrow().is_some()
    }

    /// The answer has begun. A later attempt may still be reading what an earlier one kept.
    pub fn stop_keeping_unless_replayed(&self) {
        if self.reader.get() == 1 {
            self.stop_keeping();
        }
    }

    fn stop_keeping(&self) {
        self.kept.take();
    }

    fn keep(&self, data: &Bytes, so_far: u64) {
        let room =
            (so_far <= MAX_KEPT as u64).then(|| KEPT_BYTES.try_acquire_many(data.len() as u32));
        match (&mut *self.kept.borrow_mut(), room) {
            // A copy, since the piece itself would pin the whole buffer that it was read into.
            (Some(kept), Some(Ok(permit))) => kept.push((Bytes::copy_from_slice(data), permit)),
            (kept, _) => *kept = None,
        }
    }
}

#[derive(Default)]
pub struct Upload {
    body: Option<Rc<RequestBody>>,
    reader: u32,
    /// The pieces and the bytes that this attempt has taken.
    taken: (usize, u64),
    /// The meter of its HTTP/1 connection. In HTTP/2 there is none, and the body is kept instead.
    meter: Option<Arc<Meter>>,
    /// Trailers can hold credentials just as headers can.
    sends_trailers: bool,
    /// Reading the body is what tells the client to continue.
    go_ahead: Option<LocalBoxFuture<'static, ()>>,
}

impl Upload {
    /// Reads the body from its start. An earlier attempt gets no more of it.
    pub fn new(body: &Rc<RequestBody>, meter: Option<Arc<Meter>>, sends_trailers: bool) -> Self {
        body.reader.set(body.reader.get() + 1);
        body.enter(Stage::AwaitingEndpoint);
        Self {
            body: Some(body.clone()),
            reader: body.reader.get(),
            meter,
            sends_trailers,
            ..Self::default()
        }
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

    /// The next piece that an earlier attempt has read already.
    fn replayed(&self) -> Option<Bytes> {
        Some(self.body.as_ref()?.kept.borrow().as_ref()?.get(self.taken.0)?.0.clone())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let this = self.get_mut();
        if let Some(go_ahead) = &mut this.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            this.go_ahead = None;
        }
        let Some(body) = &this.body else { return Poll::Ready(None) };
        if body.reader.get() != this.reader {
            return Poll::Ready(Some(Err(BROKEN_UPLOAD)));
        }
        if this.meter.as_ref().is_some_and(|meter| meter.is_blocked()) {
            return Poll::Pending;
        }
        let replayed = this.replayed();
        let poll = match replayed.clone() {
            Some(data) => Poll::Ready(Some(Ok(Frame::data(data)))),
            None => Pin::new(&mut *body.incoming.borrow_mut()).poll_frame(cx),
        };
        let Poll::Ready(frame) = poll else {
            if body.progress().0 != Stage::AwaitingClient {
                body.enter(Stage::AwaitingClient);
            }
            return Poll::Pending;
        };
        let stage = match frame.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            Some(Err(_)) => Stage::Broken,
            Some(Ok(Some(data))) => {
                this.taken = (this.taken.0 + 1, this.taken.1 + data.len() as u64);
                match (replayed, &this.meter) {
                    (Some(_), _) => {}
                    (None, None) => body.keep(data, this.taken.1),
                    (None, Some(_)) => body.stop_keeping(),
                }
                if this.is_end_stream() { Stage::Done } else { Stage::AwaitingEndpoint }
            }
            // Trailers are not kept.
            Some(Ok(None)) => {
                body.stop_keeping();
                Stage::Done
            }
            None => Stage::Done,
        };
        if stage == Stage::Done {
            body.client.set_lingering(false);
        }
        body.enter(stage);
        let frame = frame
            .filter(|frame| this.sends_trailers || !frame.as_ref().is_ok_and(Frame::is_trailers));
        Poll::Ready(frame.map(|frame| frame.map_err(|_| BROKEN_UPLOAD)))
    }

    fn is_end_stream(&self) -> bool {
        self.body
            .as_ref()
            .is_none_or(|body| body.incoming.borrow().is_end_stream() && self.replayed().is_none())
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.body.as_ref().map_or(Some(0), |body| body.length);
        length.map_or(SizeHint::new(), |length| {
            SizeHint::with_exact(length.saturating_sub(self.taken.1))
        })
    }
}
