//! The admin routes.

use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{self, HeaderValue},
};
use prometheus::{TEXT_FORMAT, TextEncoder};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use super::{
    Admin,
    access::{self, Denial, Door},
};
use crate::{api, engine::ControlError};

const MAX_BODY_BYTES: usize = 16 * 1024;
const COMMANDS: [&str; 5] =
    ["/api/force", "/api/reset", "/api/pause", "/api/resume", "/api/reload"];
/// The page may load its own two files and call its own API, and nothing may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

type Reply = Response<Full<Bytes>>;

impl Admin {
    pub(super) async fn respond(&self, request: Request<Incoming>, door: Door) -> Reply {
        self.route(request, door).await.unwrap_or_else(|(status, error)| {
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

    async fn route(&self, request: Request<Incoming>, door: Door) -> Result<Reply, Denial> {
        let path = request.uri().path();
        // An open circuit fails neither. They tell nothing, so any `Host` may ask.
        match path {
            "/healthz" => return Ok(reply("text/plain", "ok\n")),
            "/readyz" if self.ready.get() => return Ok(reply("text/plain", "ready\n")),
            "/readyz" => {
                return Err((StatusCode::SERVICE_UNAVAILABLE, "starting or stopping".into()));
            }
            _ => {}
        }
        let config = self.engine.config();
        access::may_read(door, request.headers(), &config.admin)?;
        match (request.method(), COMMANDS.contains(&path)) {
            (&Method::GET | &Method::HEAD, false) => {
                self.read(path, request.uri().query().unwrap_or_default()).await
            }
            (&Method::POST, true) => {
                access::may_control(door, request.headers(), &config.admin)?;
                self.control(request).await.map(|done| json(&done))
            }
            (_, command) => Err((
                StatusCode::METHOD_NOT_ALLOWED,
                format!("use {}", if command { "POST" } else { "GET" }),
            )),
        }
    }

    async fn read(&self, path: &str, query: &str) -> Result<Reply, Denial> {
        let engine = &self.engine;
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
                let text = TextEncoder::new().encode_to_string(&engine.metrics());
                reply(
                    TEXT_FORMAT,
                    text.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?,
                )
            }
            "/api/status" => json(&engine.status()),
            "/api/history" => json(&engine.history()),
            "/api/events" => {
                json(&engine.events(&serde_urlencoded::from_str(query).map_err(bad_request)?).await)
            }
            "/api/explain" => {
                let api::Target { target } =
                    serde_urlencoded::from_str(query).map_err(bad_request)?;
                json(&engine.explain(&target).map_err(refused)?)
            }
            _ => return Err((StatusCode::NOT_FOUND, "no such route; try /api/status".into())),
        })
    }

    async fn control(&self, request: Request<Incoming>) -> Result<api::Done, Denial> {
        let (head, body) = request.into_parts();
        match head.uri.path() {
            "/api/force" => self.engine.force(&parse(body).await?).map_err(refused),
            "/api/reset" => {
                self.engine.reset(&parse::<api::Target>(body).await?.target).map_err(refused)
            }
            "/api/reload" => self.reload().await,
            path => Ok(self.engine.set_paused(path == "/api/pause")),
        }
    }

    async fn reload(&self) -> Result<api::Done, Denial> {
        let stopping = || (StatusCode::SERVICE_UNAVAILABLE, "the agent is stopping".to_owned());
        let (request, answer) = oneshot::channel();
        self.reloads.send(request).await.map_err(|_| stopping())?;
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

fn refused(error: ControlError) -> Denial {
    let status = match error {
        ControlError::UnknownTarget(_) => StatusCode::NOT_FOUND,
        ControlError::NeverRefused(_) => StatusCode::CONFLICT,
    };
    (status, error.to_string())
}

fn json(value: &impl Serialize) -> Reply {
    reply("application/json", serde_json::to_vec(value).expect("the API's types are plain data"))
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
