//! The periodic checks that the user has configured: one task for each endpoint, so a slow probe
//! delays no other.
//!
//! A name's addresses are probed in turn. Only when one fails are the others probed at once, and the
//! endpoint has passed if any of them does.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use breaker_core::{EndpointId, Event as Fact, Fault, Observation, ProbeResult};
use futures_util::future::join_all;
use http_body_util::Empty;
use hyper::{
    Request, StatusCode,
    body::Bytes,
    header::{HeaderValue, USER_AGENT},
    http::uri::PathAndQuery,
};
use tokio::{
    net::TcpStream,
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
    /// No probe runs until [`Self::follow`] is called.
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
    let (mut failing, mut has_warned) = (HashSet::new(), false);
    for turn in 0.. {
        sleep_until(due).await;
        // Boxed, so that thousands of sleeping probes stay small.
        let results = Box::pin(check_endpoint(&events, &endpoint, &probe, turn)).await;
        let EndpointState { probes_passed, probes_failed, addresses, .. } = &*endpoint.state;
        let is_mistaken =
            |result: &ProbeResult| result.looks_mistaken(probes_passed.load(Relaxed) > 0);
        for (address, result) in
            results.iter().filter_map(|(at, result)| at.zip(result.as_ref().ok()))
        {
            let failed = *result != ProbeResult::Passed && !is_mistaken(result);
            // A passing `/health` says little about real requests, so it undoes only what probes did.
            let had_failed =
                if failed { !failing.insert(address) } else { failing.remove(&address) };
            if (failed || had_failed) && addresses.are_several() {
                events.send(Event::Model(Fact::Served { address, failed }, None)).await;
            }
        }
        let best =
            results.into_iter().map(|(_, result)| result).min_by_key(|result| match result {
                Ok(ProbeResult::Passed) => 0,
                Ok(ProbeResult::Failed(_)) => 1,
                Ok(_) => 2,
                Err(_) => 3,
            });
        let best = best.unwrap_or(Err(Failure::ResolverDown));
        let warning = match &best {
            // The resolver's trouble has a warning of its own.
            Err(Failure::ResolverDown) => None,
            Err(failure) => Some(format!(
                "the probe fails for a reason on our side, so it opens nothing: {failure}"
            )),
            Ok(result @ ProbeResult::Failed(fault)) if is_mistaken(result) => Some(format!(
                "the probe has only ever got {}, so it opens nothing; mend its path or headers, or list the status in `expect`",
                english::fault(fault)
            )),
            Ok(_) => None,
        };
        if let Some(warning) = warning.filter(|_| !has_warned) {
            has_warned = true;
            events.warn(Some(endpoint.target.clone()), warning).await;
        }
        if let Ok(result) = &best {
            if *result == ProbeResult::Passed { probes_passed } else { probes_failed }
                .fetch_add(1, Relaxed);
        }
        let now = Instant::now();
        due = (due + probe.interval).max(now);
        let (probe, next_due) = (best.unwrap_or(ProbeResult::Void), clock::now() + (due - now));
        events
            .send(Event::Model(Fact::Probed { endpoint: endpoint.id, probe, next_due }, None))
            .await;
    }
}

/// What a probe came to, or else the fault of this machine's that kept it from telling.
type Checked = Result<ProbeResult, Failure>;

/// The result for each address that was probed, or for none if the name gave none.
async fn check_endpoint(
    events: &Events,
    endpoint: &Endpoint,
    probe: &Probe,
    turn: usize,
) -> Vec<(Option<SocketAddr>, Checked)> {
    let resolved = within(probe.timeout, endpoint.connector.resolve(&endpoint.policy)).await;
    let mut addresses = match resolved.unwrap_or(Err(Failure::ResolverDown)) {
        Ok(addresses) => addresses,
        Err(failure) => return vec![(None, judge(Err(failure), probe))],
    };
    let check = async |at| (Some(at), check_address(events, endpoint, probe, at).await);
    let Some(first) = turn.checked_rem(addresses.len()) else { return Vec::new() };
    let mut results = vec![check(addresses.remove(first)).await];
    if !matches!(results[0].1, Ok(ProbeResult::Passed)) {
        results.extend(join_all(addresses.into_iter().map(check)).await);
    }
    results
}

async fn check_address(
    events: &Events,
    endpoint: &Endpoint,
    probe: &Probe,
    at: SocketAddr,
) -> Checked {
    let (connector, policy) = (&endpoint.connector, &endpoint.policy);
    let mut late = Failure::ConnectTimeout;
    let check = async {
        // A server may block a host for connections that say nothing, as MariaDB does after a hundred.
        if connector.location.scheme == Scheme::Tcp {
            let dialled = connector.dialer.half_connect(at, policy.connect_timeout).await;
            dialled.map_err(|error| Failure::of_connect(&error, at))?;
            events.report_reached(endpoint, at);
            return Ok(None);
        }
        let (stream, _) = connector.dial(policy, &[at]).await?;
        events.report_reached(endpoint, at);
        late = Failure::Timeout;
        exchange(endpoint, probe, stream).await.map(Some)
    };
    let result = within(probe.timeout, check).await;
    judge(result.unwrap_or(Err(late)), probe)
}

/// A TCP endpoint gives no status.
fn judge(result: Result<Option<StatusCode>, Failure>, probe: &Probe) -> Checked {
    match result {
        Ok(Some(status)) if !is_expected(status, probe) => {
            Ok(ProbeResult::Failed(Fault::Status { code: status.as_u16(), retry_after: None }))
        }
        Ok(_) => Ok(ProbeResult::Passed),
        Err(failure) => match failure.observation() {
            Observation::Fault(fault) if failure.is_unreachable() => {
                Ok(ProbeResult::Unreachable(fault))
            }
            Observation::Fault(fault) => Ok(ProbeResult::Failed(fault)),
            _ => Err(failure),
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

/// Always on a new connection, as a direct client's would be.
async fn exchange(
    endpoint: &Endpoint,
    probe: &Probe,
    stream: TcpStream,
) -> Result<StatusCode, Failure> {
    let connector = &endpoint.connector;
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
    Ok(response.status())
}
