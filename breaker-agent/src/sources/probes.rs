//! The agent's own periodic checks: one task for each endpoint, so a slow probe delays no other.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use breaker_core::{EndpointId, Fault, Observation, Outcome, Probe as Verdict};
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
    clock,
    config::{Probe, Scheme},
    english,
    event::{Event, Events},
    net::{AGENT, Failure, Offer},
    routes::{Catalog, Endpoint, EndpointState},
    task::Task,
    timer::within,
};

pub struct Probes {
    events: Events,
    running: HashMap<EndpointId, Running>,
}

struct Running {
    endpoint: Arc<Endpoint>,
    probe: Probe,
    _task: Task,
}

impl Probes {
    pub fn new(events: Events) -> Self {
        Self { events, running: HashMap::new() }
    }

    /// A probe that has not changed keeps its rhythm.
    pub fn follow(&mut self, catalog: &Catalog) {
        let wanted: Vec<_> = catalog
            .endpoints()
            .filter_map(|(listed, it)| Some((it.clone(), listed.config.probe.as_deref().cloned()?)))
            .collect();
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
                    self.events.clone(),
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

async fn repeat(events: Events, endpoint: Arc<Endpoint>, probe: Probe, delay: Duration) {
    let mut due = Instant::now() + delay;
    let mut warned = false;
    loop {
        sleep_until(due).await;
        // Boxed, so that thousands of sleeping probes stay small.
        let verdict = Box::pin(check(&events, &endpoint, &probe)).await;
        let now = Instant::now();
        due = (due + probe.interval).max(now);
        let verdict = match verdict {
            Ok(verdict) => verdict,
            Err(Some(failure)) if !std::mem::replace(&mut warned, true) => {
                let message = format!(
                    "the probe fails for a reason on our side, so it opens nothing: {failure}"
                );
                events.warn(Some(endpoint.target.clone()), message).await;
                continue;
            }
            Err(_) => continue,
        };
        let EndpointState { probes_passed, probes_failed, .. } = &*endpoint.state;
        let count = if verdict == Verdict::Passed { probes_passed } else { probes_failed };
        count.fetch_add(1, Relaxed);
        if let Verdict::Failed(fault) = &verdict
            && verdict.looks_mistaken(probes_passed.load(Relaxed) > 0)
            && !std::mem::replace(&mut warned, true)
        {
            let message = format!(
                "the probe has only ever got {}, so it opens nothing; mend its path or headers, or list the status in `expect`",
                english::fault(fault)
            );
            events.warn(Some(endpoint.target.clone()), message).await;
        }
        let (probe, next_due) = (verdict, clock::now() + (due - now));
        let probed = breaker_core::Event::Probed { endpoint: endpoint.id, probe, next_due };
        events.send(Event::Model(probed, None)).await;
    }
}

/// There is no verdict if the fault was this machine's, which the error then has, or only that of
/// one among several addresses.
async fn check(
    events: &Events,
    endpoint: &Endpoint,
    probe: &Probe,
) -> Result<Verdict, Option<Failure>> {
    let mut reached = None;
    let result = within(probe.timeout, exchange(events, endpoint, probe, &mut reached)).await;
    let late = match reached {
        Some(_) => Failure::Timeout,
        None if endpoint.connector.first_hops().is_empty() => Failure::ResolverDown,
        None => Failure::ConnectTimeout,
    };
    let verdict = match result.unwrap_or(Err(late)) {
        Ok(Some(status)) if !is_expected(status, probe) => {
            Verdict::Failed(Fault::Status { code: status.as_u16(), retry_after: None })
        }
        Ok(_) => return Ok(Verdict::Passed),
        Err(failure) => match failure.observation() {
            Observation::Fault(fault) if failure.is_unreachable() => Verdict::Unreachable(fault),
            Observation::Fault(fault) => Verdict::Failed(fault),
            // The resolver's trouble has a warning of its own.
            _ => return Err(Some(failure).filter(|it| !matches!(it, Failure::ResolverDown))),
        },
    };
    let mistaken = verdict.looks_mistaken(endpoint.state.probes_passed.load(Relaxed) > 0);
    let spared =
        !mistaken && reached.is_some_and(|at| endpoint.judge_address(at, Outcome::Failure));
    if spared { Err(None) } else { Ok(verdict) }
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
    events: &Events,
    endpoint: &Endpoint,
    probe: &Probe,
    reached: &mut Option<SocketAddr>,
) -> Result<Option<StatusCode>, Failure> {
    let connector = &endpoint.connector;
    let (stream, address) = endpoint.dial(endpoint.pick_address(None, true)).await?;
    events.report_reached(endpoint, address);
    *reached = Some(address);
    if connector.location.scheme == Scheme::Tcp {
        return Ok(None);
    }
    let unverified = !probe.verify && connector.location.scheme == Scheme::Https;
    let offer = Offer { http2: connector.offers_http2(true), verified: !unverified };
    let (mut sender, _) = connector.handshake(stream, offer, &endpoint.policy).await?;

    let mut request = Request::new(Empty::<Bytes>::new());
    *request.method_mut() = probe.method.clone();
    request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(AGENT));
    let path = PathAndQuery::try_from(connector.location.base.clone() + &probe.path)
        .map_err(|error| Failure::Local(error.to_string()))?;
    connector.address(&mut request, path, &sender)?;
    // A server that has not proved its name does not get the endpoint's password.
    if !unverified {
        connector.authorize(&mut request);
    }
    request.headers_mut().extend(probe.headers.clone());
    let response =
        sender.send(request).await.map_err(|error| sender.meter().failure(&error.into_error()))?;
    Ok(Some(response.status()))
}
