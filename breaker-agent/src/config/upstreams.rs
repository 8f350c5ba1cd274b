//! This module builds the upstreams from their tables and from the overrides that name them. An
//! override for `name:url` declares an upstream that has no table, as in NORA.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use hyper::{
    HeaderMap, Method,
    header::{HeaderName, HeaderValue},
    http::uri::PathAndQuery,
};
use toml::Spanned;

use super::{
    Endpoint, Location, Probe, Protocol, Scheme, Source, Upstream,
    document::Problem,
    forward_proxy::ForwardProxy,
    keys::PolicyTable,
    lint, nearest,
    origins::Origin,
    policy::Layered,
    raw::{self, get, list},
    trust,
};

/// With discovered addresses and pods' circuits, this many still fit the kernel's map.
const MAX_ENDPOINTS: usize = 16_384;
/// When one of them falls, the agent dials all the others.
const MAX_STEERED_ENDPOINTS: usize = 64;
const MAX_NAME_BYTES: usize = 128;

/// All that the file says about one name.
#[derive(Default)]
struct Draft<'a> {
    table: Option<(&'a Spanned<String>, &'a raw::Upstream)>,
    bare: Option<(&'a Spanned<String>, &'a PolicyTable)>,
    exact: Vec<Exact<'a>>,
}

/// A `name:url` override.
struct Exact<'a> {
    key: &'a Spanned<String>,
    name: &'a str,
    location: Location,
    policy: &'a PolicyTable,
}

pub fn resolve(
    source: &Source,
    file: &raw::File,
    global: &Layered,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<Arc<Upstream>>, Problem> {
    let drafts = gather(source, file)?;
    let mut upstreams = Vec::new();
    let (mut endpoints, usual) = (0, Arc::new(global.clone().finish()));
    let (mut unused, forward_proxy) = (Vec::new(), ForwardProxy::of(&source.environment));
    let add_forward_proxy = |upstream: &mut Upstream| {
        let is_dialled = upstream.listen.is_some() || upstream.probe.is_some();
        if let Some(proxy) = forward_proxy.as_ref().filter(|_| is_dialled) {
            for endpoint in &mut upstream.endpoints {
                endpoint.via = proxy.for_endpoint(&endpoint.location)?;
            }
        }
        Ok::<_, &str>(())
    };
    for draft in drafts.values() {
        let place = draft.table.map(|(key, _)| key).or(draft.exact.first().map(|exact| exact.key));
        let Some(place) = place else {
            unused.extend(draft.bare.map(|(key, _)| key));
            continue;
        };
        let mut upstream = build(source, draft, place, global)?;
        // Thousands of upstreams with no override need only one copy of their policy.
        let alike = upstream.endpoints.iter_mut().filter(|endpoint| endpoint.policy == usual);
        alike.for_each(|endpoint| endpoint.policy = usual.clone());
        add_forward_proxy(&mut upstream).map_err(|why| Problem::at(place, why))?;
        endpoints += upstream.endpoints.len();
        if endpoints > MAX_ENDPOINTS {
            return Err(Problem::at(
                place,
                format!("one agent guards at most {MAX_ENDPOINTS} endpoints; split the config"),
            ));
        }
        let overrides = draft
            .bare
            .iter()
            .map(|(_, policy)| *policy)
            .chain(draft.exact.iter().map(|exact| exact.policy));
        let tables: Vec<_> = overrides.chain([&file.circuit_breaker]).collect();
        warnings.extend(
            lint::upstream(&upstream, &tables)
                .into_iter()
                .map(|message| Problem::at(place, message)),
        );
        upstreams.push(Arc::new(upstream));
    }
    upstreams.sort_by(|a, b| a.name.cmp(&b.name));
    for key in unused.into_iter().take(lint::MAX_WARNINGS) {
        let hint = nearest(key.get_ref(), upstreams.iter().map(|upstream| upstream.name.as_str()))
            .map_or("list it under [upstreams], or write \"name:url\"".into(), |name| {
                format!("did you mean {name}?")
            });
        warnings.push(Problem::at(
            key,
            format!("no upstream has this name, so the override has no effect; {hint}"),
        ));
    }
    Ok(upstreams)
}

/// Groups tables and overrides by name, whatever its letter case.
fn gather<'a>(
    source: &Source,
    file: &'a raw::File,
) -> Result<BTreeMap<String, Draft<'a>>, Problem> {
    let twice =
        |key| Err(Problem::at(key, "this name is given twice, in different letter case; keep one"));
    let mut drafts = BTreeMap::<String, Draft<'a>>::new();
    for (key, table) in &file.upstreams {
        if drafts
            .entry(key.get_ref().to_lowercase())
            .or_default()
            .table
            .replace((key, table))
            .is_some()
        {
            return twice(key);
        }
    }
    let mut overrides: Vec<_> = file.circuit_breaker.overrides.iter().collect();
    overrides.sort_by_key(|(key, _)| key.span().start);
    for (key, policy) in overrides {
        if let Some(nested) = policy.overrides.keys().next() {
            return Err(Problem::at(
                nested,
                "overrides do not nest; put this one under [circuit_breaker.overrides]",
            ));
        }
        if let Some(place) = &policy.observe_only {
            return Err(Problem::at(
                place,
                "this is one switch for all, under [circuit_breaker]; here, use enabled",
            ));
        }
        let (name, url) = key
            .get_ref()
            .split_once(':')
            .map_or((key.get_ref().as_str(), None), |(name, url)| (name.trim(), Some(url)));
        let draft = drafts.entry(name.to_lowercase()).or_default();
        match url {
            None if draft.bare.replace((key, policy)).is_some() => return twice(key),
            None => {}
            Some(url) if url.starts_with("//") => {
                return Err(Problem::at(
                    key,
                    "the upstream's name is missing; write \"name:url\", such as \"npm:https://npm.example.com\"",
                ));
            }
            Some(url) => {
                let location = Location::parse(url, &source.environment)
                    .map_err(|why| Problem::at(key, why))?;
                draft.exact.push(Exact { key, name, location, policy });
            }
        }
    }
    Ok(drafts)
}

fn build(
    source: &Source,
    draft: &Draft<'_>,
    place: &Spanned<String>,
    global: &Layered,
) -> Result<Upstream, Problem> {
    let unlisted = raw::Upstream::default();
    let (name, table) = match (draft.table, draft.exact.first()) {
        (None, Some(exact)) => (exact.name, &unlisted),
        (table, _) => (place.get_ref().as_str(), table.map_or(&unlisted, |(_, table)| table)),
    };
    if name.is_empty()
        || name.len() > MAX_NAME_BYTES
        || name.starts_with('(')
        || name.contains(|c: char| c == ':' || c.is_control())
    {
        let message = format!(
            "a name has 1 to {MAX_NAME_BYTES} bytes, no colon or control character, and no ( at its start; rename it"
        );
        return Err(Problem::at(place, message));
    }
    let locations = match draft.table {
        Some(_) => listed_locations(source, place, table)?,
        None => draft.exact.iter().map(|exact| (exact.location.clone(), false)).collect(),
    };
    if let Some(steer) = table.steer.as_ref().filter(|steer| steer.get_ref().0)
        && locations.len() > MAX_STEERED_ENDPOINTS
    {
        let message = format!(
            "an upstream that steers has at most {MAX_STEERED_ENDPOINTS} endpoints; list fewer, or use the proxy"
        );
        return Err(Problem::at(steer, message));
    }
    Ok(Upstream {
        name: name.to_owned(),
        listen: get(&table.listen),
        endpoints: with_policies(locations, draft, global)?,
        min_pool_size: get(&table.min_pool_size).map_or(1, |count| count.0 as usize),
        retries: get(&table.retries).map_or(1, |count| count.0 as usize),
        max_in_flight: get(&table.max_in_flight).map(|count| count.0 as usize),
        retry_budget_percent: get(&table.retry_budget_percent).map(|percent| percent.0),
        max_open_percent: get(&table.max_open_percent).map(|percent| percent.0),
        slow_start: get(&table.slow_start).map(|ramp| ramp.0),
        credentials_to_fallback: get(&table.credentials_to_fallback).unwrap_or(false),
        access_log: get(&table.access_log).unwrap_or(false),
        steer: get(&table.steer).unwrap_or(false),
        trust: trust::resolve(source, table)?,
        protocol: get(&table.protocol).unwrap_or(Protocol::Auto),
        probe: table.probe.as_ref().map(|table| probe(source, table).map(Box::new)).transpose()?,
    })
}

/// Each with whether it is a fallback.
fn listed_locations(
    source: &Source,
    place: &Spanned<String>,
    table: &raw::Upstream,
) -> Result<Vec<(Location, bool)>, Problem> {
    if table.endpoints.is_empty() {
        return Err(Problem::at(
            place,
            "an upstream needs endpoints; add endpoints = [\"https://mirror.example.com\"]",
        ));
    }
    let pools = table
        .endpoints
        .iter()
        .map(|text| (text, false))
        .chain(table.fallback.iter().map(|text| (text, true)));
    let mut labels = HashSet::new();
    let parse = |(text, fallback): (&Spanned<String>, bool)| {
        let location = Location::parse(text.get_ref(), &source.environment)
            .map_err(|why| Problem::at(text, why))?;
        let label = &location.label;
        if !labels.insert(label.clone()) {
            return Err(Problem::at(
                text,
                format!("{label} is listed twice in this upstream; keep one"),
            ));
        }
        match get(&table.listen) {
            Some(_) if location.scheme == Scheme::Tcp => Err(Problem::at(
                text,
                format!("the proxy speaks only HTTP; write http://{label}, or remove listen"),
            )),
            Some(listen) if lint::points_at(&location, listen) => Err(Problem::at(
                text,
                format!("{label} is this upstream's own proxy port; name the real server"),
            )),
            _ => Ok((location, fallback)),
        }
    };
    pools.map(parse).collect()
}

fn with_policies(
    locations: Vec<(Location, bool)>,
    draft: &Draft<'_>,
    global: &Layered,
) -> Result<Vec<Endpoint>, Problem> {
    let named = draft
        .bare
        .map_or(Ok(global.clone()), |(_, table)| global.clone().with(table, Origin::Upstream))?;
    let labels: HashSet<_> =
        locations.iter().map(|(location, _)| location.label.as_str()).collect();
    let mut own = HashMap::new();
    let finish = |layered: Layered| (layered.origins, Arc::new(layered.finish()));
    for exact in &draft.exact {
        let label = exact.location.label.as_str();
        if !labels.contains(label) {
            let closest = nearest(label, labels.iter().copied()).unwrap_or(&locations[0].0.label);
            let message = format!(
                "the upstream has no endpoint {label}; list it there, or name one that it has, such as {closest}"
            );
            return Err(Problem::at(exact.key, message));
        }
        if own.insert(label, finish(named.clone().with(exact.policy, Origin::Endpoint)?)).is_some()
        {
            return Err(Problem::at(
                exact.key,
                format!("{label} has another override already; merge the two"),
            ));
        }
    }
    let common = finish(named);
    let endpoint = |(location, fallback): (Location, bool)| {
        let (origins, policy) = own.get(location.label.as_str()).unwrap_or(&common).clone();
        Endpoint { location: location.into(), via: None, fallback, policy, origins }
    };
    // Collecting would keep the allocation of `locations`, which is several times as large.
    let mut endpoints = Vec::with_capacity(locations.len());
    endpoints.extend(locations.into_iter().map(endpoint));
    Ok(endpoints)
}

fn probe(source: &Source, table: &raw::Probe) -> Result<Probe, Problem> {
    let path = get(&table.path).unwrap_or("/".into());
    if let Some(place) = &table.path
        && !(path.starts_with('/') && PathAndQuery::try_from(path.as_str()).is_ok())
    {
        return Err(Problem::at(
            place,
            "a path starts with / and has no spaces, such as \"/health\"",
        ));
    }
    let mut headers = HeaderMap::new();
    for (key, template) in &table.headers {
        let name = HeaderName::try_from(key.get_ref()).map_err(|_| {
            Problem::at(key, "that is not a header's name; use letters, digits and -")
        })?;
        let text = source
            .environment
            .expand(&template.0, str::to_owned)
            .map_err(|why| Problem::at(key, why))?;
        let mut value = HeaderValue::try_from(text).map_err(|_| {
            Problem::at(key, "a header's value has no line break or control character; remove it")
        })?;
        value.set_sensitive(true);
        headers.append(name, value);
    }
    let usual = Duration::from_secs(10);
    Ok(Probe {
        method: get(&table.method).unwrap_or(Method::GET),
        path,
        headers,
        interval: get(&table.interval).map_or(usual, |interval| interval.0),
        timeout: get(&table.timeout).map_or(usual, |timeout| timeout.0),
        verify: get(&table.verify).unwrap_or(true),
        expect: list(&table.expect).unwrap_or_default(),
    })
}
