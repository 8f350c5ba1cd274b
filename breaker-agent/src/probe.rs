//! The agent's own periodic checks: one task for each endpoint, so a slow probe delays no other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use breaker_core::{EndpointId, Fault, Observation, Probe as Verdict};
use http_body_util::Empty;
use hyper::{
    Request, StatusCode,
    body::Bytes,
    header::{HeaderValue, USER_AGENT},
    http::uri::PathAndQuery,
};
use tokio::{
    task::spawn_local,
    time::{Instant, sleep_until},
};

use crate::{
    alarm::within,
    clock,
    config::{Probe, Scheme},
    engine::{Endpoint, Engine},
    task::Task,
    transport::{self, Failure, Purpose},
};

const AGENT: HeaderValue =
    HeaderValue::from_static(concat!("breaker-agent/", env!("CARGO_PKG_VERSION")));

pub struct Probes {
    engine: Arc<Engine>,
    running: HashMap<EndpointId, Running>,
}

struct Running {
    endpoint: Arc<Endpoint>,
    probe: Probe,
    _task: Task,
}

impl Probes {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, running: HashMap::new() }
    }

    /// Catches up with the engine's config. A probe that has not changed keeps its rhythm.
    pub fn follow(&mut self) {
        let mut wanted = Vec::new();
        for upstream in self.engine.upstreams() {
            let routing = upstream.routing.load();
            if let Some(probe) = &routing.config.probe {
                wanted.extend(
                    routing.endpoints.iter().map(|endpoint| (endpoint.clone(), probe.clone())),
                );
            }
        }
        let mut before = std::mem::take(&mut self.running);
        let count = wanted.len() as f64;
        for (index, (endpoint, probe)) in wanted.into_iter().enumerate() {
            let unchanged = before.remove(&endpoint.id).filter(|old| {
                old.probe == probe
                    && old.endpoint.connector.id == endpoint.connector.id
                    && old.endpoint.policy == endpoint.policy
            });
            let running = unchanged.unwrap_or_else(|| {
                let delay = probe.interval.mul_f64(index as f64 / count);
                let task = spawn_local(repeat(
                    self.engine.clone(),
                    endpoint.clone(),
                    probe.clone(),
                    delay,
                ));
                Running { endpoint, probe, _task: task.into() }
            });
            self.running.insert(running.endpoint.id, running);
        }
    }
}

async fn repeat(engine: Arc<Engine>, endpoint: Arc<Endpoint>, probe: Probe, delay: Duration) {
    let mut due = Instant::now() + delay;
    let mut warned = false;
    loop {
        sleep_until(due).await;
        // Boxed, so that thousands of sleeping probes stay small.
        let verdict = Box::pin(check(&engine, &endpoint, &probe)).await;
        let now = Instant::now();
        due = (due + probe.interval).max(now);
        let Some(verdict) = verdict else { continue };
        let mistaken = engine.on_probe(&endpoint, &verdict, clock::now() + (due - now));
        if let Verdict::Failed(fault) = verdict
            && mistaken
            && !std::mem::replace(&mut warned, true)
        {
            let message = format!(
                "the probe has only ever got {fault}, so it opens nothing; mend its path or headers, or list the status in `expect`"
            );
            engine.warn(Some(endpoint.target.clone()), message);
        }
    }
}

/// `None` if the fault was this machine's.
async fn check(engine: &Engine, endpoint: &Endpoint, probe: &Probe) -> Option<Verdict> {
    let mut connected = false;
    let result = within(probe.timeout, exchange(engine, endpoint, probe, &mut connected)).await;
    let resolved =
        matches!(*endpoint.live.resolution.borrow(), crate::engine::Resolution::Found(_));
    let late = match (connected, resolved) {
        (true, _) => Failure::Timeout,
        (false, true) => Failure::ConnectTimeout,
        (false, false) => Failure::ResolverDown,
    };
    match result.unwrap_or(Err(late)) {
        Ok(Some(status)) if !is_expected(status, probe) => {
            Some(Verdict::Failed(Fault::Status { code: status.as_u16(), retry_after: None }))
        }
        Ok(_) => Some(Verdict::Passed),
        Err(failure) => match failure.observation() {
            Observation::Fault(fault) if failure.is_unreachable() => {
                Some(Verdict::Unreachable(fault))
            }
            Observation::Fault(fault) => Some(Verdict::Failed(fault)),
            Observation::Success | Observation::Void => None,
        },
    }
}

fn is_expected(status: StatusCode, probe: &Probe) -> bool {
    if probe.expect.is_empty() {
        (200..400).contains(&status.as_u16())
    } else {
        probe.expect.contains(&status)
    }
}

/// Always on a new connection, as a direct client's would be. A TCP endpoint gives no status.
async fn exchange(
    engine: &Engine,
    endpoint: &Endpoint,
    probe: &Probe,
    connected: &mut bool,
) -> Result<Option<StatusCode>, Failure> {
    let connector = &endpoint.connector;
    let (stream, _) = transport::dial(engine, endpoint).await?;
    *connected = true;
    if connector.location.scheme == Scheme::Tcp {
        return Ok(None);
    }
    let unverified = !probe.verify && connector.location.scheme == Scheme::Https;
    let purpose = if unverified { Purpose::Unverified } else { Purpose::Request };
    let mut sender = transport::handshake(stream, endpoint, purpose).await?;

    let mut request = Request::new(Empty::<Bytes>::new());
    *request.method_mut() = probe.method.clone();
    request.headers_mut().insert(USER_AGENT, AGENT);
    let path = PathAndQuery::try_from(probe.path.as_str())
        .map_err(|error| Failure::Local(error.to_string()))?;
    connector.address(&mut request, &path, &sender)?;
    // A server that has not proved its name does not get the endpoint's password.
    if !unverified {
        connector.authorize(&mut request);
    }
    request.headers_mut().extend(probe.headers.clone());
    let response =
        sender.send(request).await.map_err(|error| Failure::of_http(&error.into_error()))?;
    Ok(Some(response.status()))
}
