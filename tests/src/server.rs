//! An upstream that speaks HTTP/1 and HTTP/2, notes what it is asked, and misbehaves on request.
//!
//! | Path ends in | Answer |
//! |---|---|
//! | `/status/N` | that status |
//! | `/delay/MS` | 200, that much later |
//! | `/bytes/N` | N bytes of [`pattern`] |
//! | `/digest` | the SHA-256 of the request's body |
//! | `/events/N` | an event stream of N events, 300 ms apart |
//! | `/broken/0` | a body that breaks off; with 1, one that stalls |
//! | `/hollow/0` | a length and then no body, but a break; with 1, a stall; with 2, a stall and no length |
//! | `/trailers` | the names of the request's trailers |
//! | `/grpc/N` | that gRPC status, in trailers |
//! | `/header/N` | a header of N bytes |
//! | `/reset` | none: the stream is reset |
//! | `/ws` | a switch to a protocol that echoes |
//! | anything else | its own address, with the status and delay last set |
//!
//! A request's `x-reply-NAME` headers come back as `NAME`.

use std::{
    io,
    net::Shutdown,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap, Request, Response, Version,
    body::{Frame, Incoming},
    header::{CONNECTION, HeaderValue},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use sha2::{Digest, Sha256};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpSocket,
    sync::{Notify, oneshot},
    time::sleep,
};
use tokio_rustls::TlsAcceptor;

use crate::{address, ms, pattern};

type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub server_name: Option<String>,
}

impl Seen {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

/// How it treats HTTP/2.
#[derive(Clone, Copy, Default)]
pub struct Tuning {
    pub max_streams: Option<u32>,
    /// It shuts each connection down gracefully after this many requests.
    pub goaway_after: Option<usize>,
    /// Of this many requests on a connection, the last gets REFUSED_STREAM and is not noted.
    pub refuse_every: Option<usize>,
}

pub fn digest(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

struct State {
    tuning: Tuning,
    /// Each request holds a clone until its response begins.
    running: Arc<()>,
    /// Each connection holds a clone until it closes.
    open: Arc<()>,
    name: String,
    /// The status and the delay.
    usual: Mutex<(u16, Duration)>,
    /// What ordinary paths are answered as instead.
    alias: Mutex<Option<String>>,
    seen: Mutex<Vec<Seen>>,
    connections: AtomicUsize,
}

/// It stops listening, and closes its connections, when dropped.
pub struct Server {
    pub url: String,
    state: Arc<State>,
    running: Option<(OwnedFd, oneshot::Sender<()>, std::thread::JoinHandle<()>)>,
}

/// Closing a listener is not enough: a child that another test is just starting has a copy of it.
pub fn stop_listening(listener: impl AsFd) {
    socket2::SockRef::from(&listener).shutdown(Shutdown::Read).unwrap();
}

impl Server {
    pub fn start(at: &str) -> Self {
        Self::start_with(at, None)
    }

    pub fn start_with(at: &str, tls: Option<TlsAcceptor>) -> Self {
        Self::start_tuned(at, tls, Tuning::default())
    }

    pub fn start_tuned(at: &str, tls: Option<TlsAcceptor>, tuning: Tuning) -> Self {
        let url = format!("{}://{at}", if tls.is_some() { "https" } else { "http" });
        let (alias, seen, connections) = Default::default();
        let state = Arc::new(State {
            tuning,
            running: Arc::default(),
            open: Arc::default(),
            name: at.into(),
            usual: Mutex::new((200, Duration::ZERO)),
            alias,
            seen,
            connections,
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(async {
            let socket =
                if address(at).is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
                    .unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.set_nodelay(true).unwrap();
            socket.bind(address(at)).unwrap();
            socket.listen(4096).unwrap()
        });
        let (stop, stopped) = oneshot::channel();
        let (shared, copy) = (state.clone(), listener.as_fd().try_clone_to_owned().unwrap());
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                shared.connections.fetch_add(1, Relaxed);
                let (state, tls) = (shared.clone(), tls.clone());
                tokio::spawn(async move {
                    let Some(tls) = tls else { return serve(stream, state, None).await };
                    if let Ok(stream) = tls.accept(stream).await {
                        let name = stream.get_ref().1.server_name().map(String::from);
                        serve(stream, state, name).await;
                    }
                });
            }
        });
        let thread = std::thread::spawn(move || _ = runtime.block_on(stopped));
        Self { url, state, running: Some((copy, stop, thread)) }
    }

    pub fn answer(&self, status: u16) {
        self.answer_after(status, Duration::ZERO);
    }

    pub fn answer_after(&self, status: u16, delay: Duration) {
        *self.state.usual.lock().unwrap() = (status, delay);
    }

    /// It still accepts connections.
    pub fn hang(&self) {
        self.answer_after(200, Duration::from_secs(3600));
    }

    /// Answers every request as if it were for `path`.
    pub fn answer_as(&self, path: Option<&str>) {
        *self.state.alias.lock().unwrap() = path.map(String::from);
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().unwrap().clone()
    }

    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.state.seen.lock().unwrap())
    }

    pub fn last(&self) -> Seen {
        self.seen().pop().expect("the server got no request")
    }

    pub fn requests(&self) -> usize {
        self.state.seen.lock().unwrap().len()
    }

    /// The requests that it is still working on.
    pub fn running(&self) -> usize {
        Arc::strong_count(&self.state.running) - 1
    }

    /// The connections that are open now.
    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.state.open) - 1
    }

    /// The connections that it has ever accepted.
    pub fn connections(&self) -> usize {
        self.state.connections.load(Relaxed)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((listener, stop, thread)) = self.running.take() {
            stop_listening(listener);
            drop(stop);
            thread.join().unwrap();
        }
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    state: Arc<State>,
    server_name: Option<String>,
) {
    let _open = state.open.clone();
    let (Tuning { max_streams, goaway_after, refuse_every }, count, enough) =
        (state.tuning, AtomicUsize::new(0), Notify::new());
    let service = service_fn(|request: Request<Incoming>| {
        let count = count.fetch_add(1, Relaxed) + 1;
        let is_last = goaway_after == Some(count);
        if is_last {
            enough.notify_one();
        }
        let (method, target) = (request.method().to_string(), request.uri().to_string());
        let (version, headers) = (request.version(), request.headers().clone());
        let seen = Seen { method, target, version, headers, server_name: server_name.clone() };
        let refused = refuse_every.is_some_and(|every| count.is_multiple_of(every));
        state.seen.lock().unwrap().extend((!refused).then_some(seen));
        let state = state.clone();
        async move {
            if refused {
                return Err(h2::Error::from(h2::Reason::REFUSED_STREAM));
            }
            let mut response = respond(request, state).await?;
            // HTTP/1 has no GOAWAY. A close without this warning could meet a POST on its way, which
            // no proxy may send again.
            if is_last && version < Version::HTTP_2 {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok(response)
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http2()
        .max_concurrent_streams(max_streams.unwrap_or(200))
        .max_header_list_size(1 << 16);
    let mut connection =
        std::pin::pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = enough.notified() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}

async fn respond(
    mut request: Request<Incoming>,
    state: Arc<State>,
) -> Result<Response<Body>, h2::Error> {
    let _running = state.running.clone();
    let mut response = Response::builder();
    for (name, value) in request.headers() {
        if let Some(name) = name.as_str().strip_prefix("x-reply-") {
            response = response.header(name, value);
        }
    }
    let path = state.alias.lock().unwrap().clone().unwrap_or(request.uri().path().into());
    let mut segments = path.rsplit('/');
    let last = segments.next().unwrap_or_default();
    let (word, number) = last
        .parse::<usize>()
        .map_or((last, 0), |number| (segments.next().unwrap_or_default(), number));
    let data = |bytes: Bytes| Ok(Frame::data(bytes));
    let response = match word {
        "status" => response.status(number as u16).body(text(&state.name)),
        "header" => response.header("x-large", "x".repeat(number)).body(text("")),
        "reset" => return Err(h2::Reason::INTERNAL_ERROR.into()),
        "bytes" => response
            .header("content-length", number)
            .body(frames(stream::iter(pattern(number).map(data)))),
        "digest" => {
            let mut digest = Sha256::new();
            while let Some(frame) = request.frame().await {
                digest
                    .update(frame.map_err(|_| h2::Reason::CANCEL)?.into_data().unwrap_or_default());
            }
            response.body(text(&format!("{:x}", digest.finalize())))
        }
        "events" => {
            let event = move |index| async move {
                sleep(ms(300) * u32::from(index > 0)).await;
                data(format!("data: {index}\n\n").into())
            };
            response
                .header("content-type", "text/event-stream")
                .body(frames(stream::iter(0..number).then(event)))
        }
        "broken" => {
            let end = async move {
                sleep(if number == 0 { ms(50) } else { Duration::from_secs(3600) }).await;
                Err(io::Error::other("broken on purpose"))
            };
            response
                .header("content-length", 100)
                .body(frames(stream::iter([data("part".into())]).chain(stream::once(end))))
        }
        "hollow" => {
            let end = async move {
                sleep(if number == 0 { ms(50) } else { Duration::from_secs(3600) }).await;
                Err(io::Error::other("broken on purpose"))
            };
            let response =
                if number < 2 { response.header("content-length", 100) } else { response };
            response.body(frames(stream::once(end)))
        }
        "trailers" => {
            let body = request.into_body().collect().await.map_err(|_| h2::Reason::CANCEL)?;
            let names = body.trailers().into_iter().flat_map(HeaderMap::keys);
            response.body(text(&names.map(|name| name.as_str()).collect::<String>()))
        }
        "grpc" => {
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), number.into())]);
            let body =
                frames(stream::iter([data("message".into()), Ok(Frame::trailers(trailers))]));
            response
                .header("content-type", "application/grpc")
                .header("trailer", "grpc-status")
                .body(body)
        }
        "ws" => {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                _ = tokio::io::copy(&mut from, &mut to).await;
            });
            response
                .status(101)
                .header("connection", "upgrade")
                .header("upgrade", "websocket")
                .body(text(""))
        }
        _ => {
            let (status, delay) = if word == "delay" {
                (200, ms(number as u64))
            } else {
                *state.usual.lock().unwrap()
            };
            request.into_body().collect().await.map_err(|_| h2::Reason::CANCEL)?;
            if !delay.is_zero() {
                sleep(delay).await;
            }
            response.status(status).body(text(&state.name))
        }
    };
    Ok(response.unwrap())
}

fn text(text: &str) -> Body {
    Full::from(text.to_owned()).map_err(|never| match never {}).boxed_unsync()
}

fn frames(frames: impl Stream<Item = io::Result<Frame<Bytes>>> + Send + 'static) -> Body {
    StreamBody::new(frames).boxed_unsync()
}
