//! Talks to a running agent through its control socket.

use std::{io::ErrorKind, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, StatusCode,
    body::Bytes,
    client::conn::http1,
    header::{FROM, HOST},
};
use hyper_util::rt::TokioIo;
use nix::unistd::{Uid, User};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{net::UnixStream, runtime::LocalRuntime, task::spawn_local, time::timeout};

use super::args::{Cgroup, Global, UsageError};
use crate::{
    api,
    config::{DEFAULT_SOCKET, Mode},
    task,
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the agent holds a request for events.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(35);

pub struct Client {
    socket: PathBuf,
    runtime: LocalRuntime,
}

impl Client {
    pub fn new(global: &Global) -> Result<Self> {
        let source = global.source(Mode::Check, Cgroup::default())?;
        let socket = source
            .socket
            .clone()
            .or_else(|| source.socket_in_file())
            .unwrap_or(DEFAULT_SOCKET.into());
        Ok(Self { socket, runtime: task::runtime()? })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        self.call(
            Method::GET,
            &format!("{path}?{}", serde_urlencoded::to_string(query)?),
            Vec::new(),
        )
    }

    pub fn post(&self, path: &str, body: &impl Serialize) -> Result<api::Done> {
        self.call(Method::POST, path, serde_json::to_vec(body)?)
    }

    fn call<T: DeserializeOwned>(&self, method: Method, target: &str, body: Vec<u8>) -> Result<T> {
        let mut request = Request::builder().method(&method).uri(target).header(HOST, "localhost");
        if method == Method::POST {
            request = request.header(FROM, operator());
        }
        let request = request.body(Full::from(body))?;
        let limit = if target.contains("wait=true") { LONG_POLL_TIMEOUT } else { TIMEOUT };
        let (status, body) = self.runtime.block_on(async { timeout(limit, self.exchange(request)).await }).with_context(|| {
            format!("the agent at {} does not answer; if it is frozen, its lease has run out and it refuses nothing", self.socket.display())
        })??;
        if status.is_success() {
            return serde_json::from_slice(&body)
                .context("cannot read the agent's answer; use the same version as the agent");
        }
        let api::Problem { error } = serde_json::from_slice(&body)?;
        let is_users_slip = matches!(
            status,
            StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND | StatusCode::UNPROCESSABLE_ENTITY
        );
        Err(if is_users_slip { UsageError(error).into() } else { anyhow!(error) })
    }

    async fn exchange(&self, request: Request<Full<Bytes>>) -> Result<(StatusCode, Bytes)> {
        let socket = self.socket.display();
        let stream = UnixStream::connect(&self.socket).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                anyhow!("no agent is running at {socket}; start one with `breaker-agent run`, or name its socket with --socket")
            }
            ErrorKind::PermissionDenied => anyhow!("only the agent's own user may use {socket}; try again with sudo"),
            _ => anyhow!("cannot reach the agent at {socket}: {error}"),
        })?;
        let gone = |error| anyhow!("the agent at {socket} went away: {error}");
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(gone)?;
        spawn_local(connection);
        let response = sender.send_request(request).await.map_err(gone)?;
        Ok((response.status(), response.into_body().collect().await.map_err(gone)?.to_bytes()))
    }
}

/// The person who gives a command: the one behind sudo, if there is one.
fn operator() -> String {
    let account = || Some(User::from_uid(Uid::current()).ok()??.name);
    let name = std::env::var("SUDO_USER").ok().or_else(account);
    name.unwrap_or_else(|| format!("user {}", Uid::current())).replace(char::is_control, "")
}
