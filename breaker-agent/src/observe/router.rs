//! The admin routes.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{self, HeaderValue},
};
use prometheus::TEXT_FORMAT;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{Mutex, mpsc, oneshot, watch};

use super::{
    access::{self, Denial, Listener},
    commands,
    explain::explain,
    metrics::metrics,
    renderings::Renderings,
    status::status,
};
use crate::{api, config::Config, event::Events, routes::select, snapshot::Published};

/// For how long `/api/events?wait=true` waits.
const LONG_POLL: Duration = Duration::from_secs(25);
const JSON: &str = "application/json";
const MAX_BODY_BYTES: usize = 16 * 1024;
const COMMANDS: [&str; 5] =
    ["/api/force", "/api/reset", "/api/pause", "/api/resume", "/api/reload"];
/// The page may load its own two files and call its own API, and nothing may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

type Reply = Response<Full<Bytes>>;

/// Asks the agent to reload, and takes its answer.
pub type Reload = oneshot::Sender<Result<api::Done, String>>;

/// What the routes are given by the rest of the agent.
pub struct Shared {
    pub events: Events,
    pub published: Published,
    pub config: watch::Receiver<Arc<Config>>,
    pub ready: watch::Receiver<bool>,
    pub reload: mpsc::Sender<Reload>,
}

pub struct Router {
    agent: Shared,
    /// Whoever takes a snapshot holds this, so that there is only ever one in memory.
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    metrics: Renderings,
    status: Renderings,
}

impl Router {
    pub fn new(agent: Shared) -> Self {
        Self { agent, pages: Mutex::default() }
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
        Ok(match path {
            "/" => reply("text/html; charset=utf-8", include_str!("../../dashboard/index.html")),
            "/dashboard.css" => {
                reply("text/css; charset=utf-8", include_str!("../../dashboard/dashboard.css"))
            }
            "/dashboard.js" => reply(
                "text/javascript; charset=utf-8",
                include_str!("../../dashboard/dashboard.js"),
            ),
            "/metrics" => {
                let render = async { metrics(&*events.snapshot().await, events.dropped()) };
                reply(TEXT_FORMAT, self.pages.lock().await.metrics.get(asked, render).await)
            }
            "/api/status" => {
                let render = async { to_json(&status(&*events.snapshot().await)) };
                reply(JSON, self.pages.lock().await.status.get(asked, render).await)
            }
            "/api/history" => json(&published.history.borrow().clone()),
            "/api/events" => {
                json(&self.events(serde_urlencoded::from_str(query).map_err(bad_request)?).await)
            }
            "/api/explain" => {
                let api::Target { target } =
                    serde_urlencoded::from_str(query).map_err(bad_request)?;
                let _turn = self.pages.lock().await;
                let snapshot = events.snapshot().await;
                let selection = select(&snapshot.catalog, &snapshot.tables, &target);
                json(&explain(&snapshot, &selection.map_err(|why| (StatusCode::NOT_FOUND, why))?))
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

    async fn control(&self, request: Request<Incoming>) -> Result<api::Done, Denial> {
        let (events, (head, body)) = (&self.agent.events, request.into_parts());
        match head.uri.path() {
            "/api/force" => {
                let (force, _turn) = (parse(body).await?, self.pages.lock().await);
                commands::force(events, &force).await
            }
            "/api/reset" => {
                let (api::Target { target }, _turn) = (parse(body).await?, self.pages.lock().await);
                commands::reset(events, &target).await
            }
            "/api/reload" => self.reload().await,
            path => {
                let enabled = self.agent.config.borrow().is_enabled();
                Ok(commands::set_paused(events, path == "/api/pause", enabled).await)
            }
        }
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

async fn parse<T: DeserializeOwned>(body: Incoming) -> Result<T, Denial> {
    let bytes = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(bad_request)?.to_bytes();
    serde_json::from_slice(&bytes).map_err(bad_request)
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
    let mut reply = Response::new(Full::new(body.into()));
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
