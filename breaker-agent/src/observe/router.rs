//! The admin routes.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Frame, Incoming},
    header::{self, HeaderValue},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Mutex, mpsc, oneshot, watch},
    task::spawn_local,
};

use super::{
    access::{self, Denial, Listener},
    commands, dashboard,
    explain::explain,
    metrics::metrics,
    overview::overview,
    renderings::{Renderings, Text},
    safety,
    scrape::Scrape,
    state_file::Saver,
    status::status,
    waits::waits,
};
use crate::{
    api,
    config::Config,
    event::Events,
    holds::{self, Terms},
    snapshot::{Published, Snapshot},
};

/// For how long `/api/events?wait=true` waits.
const LONG_POLL: Duration = Duration::from_secs(25);
const JSON: &str = "application/json";
const MAX_WAITS: usize = 1_000;
const MAX_BODY_BYTES: usize = 16 * 1024;
/// `/api/authorize` does nothing, and so tells whether a token is right.
const COMMANDS: [&str; 6] =
    ["/api/force", "/api/reset", "/api/pause", "/api/resume", "/api/reload", "/api/authorize"];
/// The page may load its own files and call its own API, and nothing may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Asks the agent to reload, and takes its answer.
pub type Reload = oneshot::Sender<Result<api::Done, String>>;

/// What the routes are given by the rest of the agent.
pub struct Shared {
    pub events: Events,
    pub published: Published,
    pub config: watch::Receiver<Arc<Config>>,
    pub ready: watch::Receiver<bool>,
    pub reload: mpsc::Sender<Reload>,
    /// `None` if there is no state file.
    pub saver: Option<Saver>,
}

pub struct Router {
    agent: Shared,
    /// Whoever takes a snapshot to read it holds this, so that there is only one in memory.
    pages: Mutex<Pages>,
}

struct Pages {
    /// The metrics are written from a snapshot while they are sent.
    metrics: Renderings<Box<Snapshot>>,
    status: Renderings<Vec<u8>>,
}

impl Router {
    pub fn new(agent: Shared) -> Self {
        let metrics = Renderings::<Box<Snapshot>>::new(|it| it.rough_size());
        let pages = Mutex::new(Pages { metrics, status: Renderings::new(Vec::len) });
        Self { agent, pages }
    }

    pub async fn respond(&self, request: Request<Incoming>, listener: Listener) -> Reply {
        self.route(request, listener).await.unwrap_or_else(|(status, error)| {
            let mut reply = json(&api::Problem { error });
            *reply.status_mut() = status;
            if status == StatusCode::UNAUTHORIZED {
                reply
                    .headers_mut()
                    .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            reply
        })
    }

    async fn route(&self, request: Request<Incoming>, listener: Listener) -> Result<Reply, Denial> {
        let path = request.uri().path();
        // An open circuit fails neither. They tell nothing, so any `Host` may ask.
        match path {
            "/healthz" => return Ok(reply("text/plain", "ok\n")),
            "/readyz" if *self.agent.ready.borrow() => return Ok(reply("text/plain", "ready\n")),
            "/readyz" => {
                return Err((StatusCode::SERVICE_UNAVAILABLE, "starting or stopping".into()));
            }
            _ => {}
        }
        let config = self.agent.config.borrow().clone();
        access::may_read(listener, request.headers(), &config.admin)?;
        match (request.method(), COMMANDS.contains(&path)) {
            (&Method::GET | &Method::HEAD, false) => {
                self.read(path, request.uri().query().unwrap_or_default()).await
            }
            (&Method::POST, true) => {
                access::may_control(listener, request.headers(), &config.admin)?;
                self.control(request).await.map(|done| json(&done))
            }
            (_, command) => Err((
                StatusCode::METHOD_NOT_ALLOWED,
                format!("use {}", if command { "POST" } else { "GET" }),
            )),
        }
    }

    async fn read(&self, path: &str, query: &str) -> Result<Reply, Denial> {
        let (Shared { events, published, .. }, asked) = (&self.agent, Instant::now());
        if let Some((content_type, text)) = dashboard::file(path) {
            return Ok(reply(content_type, text));
        }
        if matches!(path, "/api/status" | "/api/report" | "/api/history" | "/api/waits") {
            parse_query::<api::Nothing>(query)?;
        }
        Ok(match path {
            "/metrics" => {
                let snapshot = self.pages.lock().await.metrics.get(asked, events.snapshot()).await;
                let ((sender, mut pieces), dropped) = (mpsc::channel(1), events.dropped());
                spawn_local(async move { metrics(Scrape::new(sender), &snapshot, dropped).await });
                let body = futures_util::stream::poll_fn(move |cx| {
                    pieces.poll_recv(cx).map(|piece| piece.map(Frame::data).map(Ok))
                });
                reply(prometheus::TEXT_FORMAT, "").map(|_| StreamBody::new(body).boxed_unsync())
            }
            "/api/status" => {
                let render = async { to_json(&status(&*events.snapshot().await)) };
                let text = self.pages.lock().await.status.get(asked, render).await;
                reply(JSON, Bytes::from_owner(Text(text)))
            }
            "/api/report" => {
                let _turn = self.pages.lock().await;
                json(&safety::report(&*events.snapshot().await))
            }
            "/api/overview" => {
                let api::OverviewQuery { filter } = parse_query(query)?;
                let _turn = self.pages.lock().await;
                let snapshot = events.snapshot().await;
                let last_event = published.journal.borrow().back().map_or(0, |event| event.id);
                json(&overview(&snapshot, &filter, last_event))
            }
            "/api/waits" => {
                let _turn = self.pages.lock().await;
                json(&waits(&*events.snapshot().await, MAX_WAITS))
            }
            "/api/history" => json(&published.history.borrow().clone()),
            "/api/events" => json(&self.events(parse_query(query)?).await),
            "/api/explain" => {
                let api::Target { target } = parse_query(query)?;
                let _turn = self.pages.lock().await;
                let snapshot = events.snapshot().await;
                let selection =
                    snapshot.select(&target).map_err(|why| (StatusCode::NOT_FOUND, why))?;
                json(&explain(&snapshot, published, &selection))
            }
            _ => return Err((StatusCode::NOT_FOUND, "no such route; try /api/status".into())),
        })
    }

    async fn events(&self, api::EventQuery { after, wait }: api::EventQuery) -> Vec<api::Event> {
        self.agent.events.flush().await;
        let mut journal = self.agent.published.journal.clone();
        let newest = |events: &VecDeque<api::Event>| events.back().map_or(0, |event| event.id);
        if wait {
            _ = tokio::time::timeout(LONG_POLL, journal.wait_for(|it| newest(it) != after)).await;
        }
        let events = journal.borrow();
        // An id from the future is from before a restart.
        let after = if after > newest(&events) { 0 } else { after };
        events.iter().filter(|event| event.id > after).cloned().collect()
    }

    /// A command that is not understood in full changes nothing. To ignore a misspelt duration would
    /// turn a short hold into one with no end.
    async fn control(&self, request: Request<Incoming>) -> Result<api::Done, Denial> {
        let (head, body) = request.into_parts();
        let body =
            Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(bad_request)?.to_bytes();
        if head.uri.query().is_some_and(|query| !query.is_empty()) {
            return Err(bad_request("a command takes no query; put its fields in a JSON body"));
        }
        let terms = |for_ms: Option<u64>, reason| {
            let by = head.headers.get(header::FROM);
            let by = by.map(|name| String::from_utf8_lossy(name.as_bytes()).into());
            Terms { lasts: for_ms.map(Duration::from_millis), reason, by }
        };
        let request = match head.uri.path() {
            "/api/force" => {
                let api::Force { target, state, for_ms, reason } = parse_body(&body)?;
                holds::Request::Force { target, state, terms: terms(for_ms, reason) }
            }
            "/api/reset" => holds::Request::Reset(parse_body::<api::Target>(&body)?.target),
            "/api/pause" => {
                let api::Pause { for_ms, reason } = parse_body(&body)?;
                holds::Request::Pause(terms(for_ms, reason))
            }
            path => {
                parse_body::<api::Nothing>(&body)?;
                match path {
                    "/api/resume" => holds::Request::Resume,
                    "/api/reload" => return self.reload().await,
                    _ => {
                        return Ok(api::Done {
                            message: "the token is right".into(),
                            notes: Vec::new(),
                        });
                    }
                }
            }
        };
        commands::give(request, &self.agent.events, self.agent.saver.as_ref()).await
    }

    async fn reload(&self) -> Result<api::Done, Denial> {
        let stopping = || (StatusCode::SERVICE_UNAVAILABLE, "the agent is stopping".to_owned());
        let (request, answer) = oneshot::channel();
        self.agent.reload.send(request).await.map_err(|_| stopping())?;
        let result = answer.await.map_err(|_| stopping())?;
        result.map_err(|error| {
            (StatusCode::UNPROCESSABLE_ENTITY, format!("{error}\nThe old config runs on."))
        })
    }
}

/// No body counts as an empty object. Left to itself, serde would take an array for a struct too.
fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, Denial> {
    let object = match body.trim_ascii() {
        [] => b"{}",
        object @ [b'{', ..] => object,
        _ => return Err(bad_request("the body is not a JSON object")),
    };
    serde_json::from_slice(object).map_err(|error| bad_request(format!("in the body: {error}")))
}

fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T, Denial> {
    serde_urlencoded::from_str(query).map_err(|error| bad_request(format!("in the query: {error}")))
}

fn bad_request(error: impl ToString) -> Denial {
    (StatusCode::BAD_REQUEST, error.to_string())
}

fn json(value: &impl Serialize) -> Reply {
    reply(JSON, to_json(value))
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the API's types are plain data")
}

fn reply(content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()).boxed_unsync());
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
    ];
    reply
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    reply
}
