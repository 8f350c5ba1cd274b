//! Keeps the endpoints' names resolved.
//!
//! It asks the system's own resolver, so a name means the same here as to the guarded programs,
//! whatever `/etc/nsswitch.conf`, the search list and the nameservers make of it. The price is that
//! no TTL is known, so each name is simply asked for again every few seconds.

use std::{
    collections::HashMap,
    fs::File,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType, getaddrinfo};
use tokio::{
    sync::{Semaphore, oneshot},
    task::spawn_local,
    time::{Instant, sleep},
};

use crate::{
    event::{Event, Events},
    net::{self, Answer, Name},
    routes::Catalog,
    task::Task,
};

/// Between look-ups of a name that has changed lately, or is not found.
const SOON: Duration = Duration::from_millis(1_500);
/// Between look-ups of a name whose answer has stood for [`SETTLED`].
const LATER: Duration = Duration::from_secs(5);
const SETTLED: Duration = Duration::from_secs(60);
/// With many names, each gets this share of a round, which makes at most 50 look-ups a second.
const SHARE: Duration = Duration::from_millis(20);
const CONCURRENT_LOOKUPS: usize = 32;
const MAX_ADDRESSES: usize = 64;

pub struct Dns {
    events: Events,
    names: HashMap<String, Task>,
    /// Each name's task holds a clone, so the count of those is the number of names.
    lookups: Rc<Semaphore>,
}

impl Dns {
    pub fn new(events: Events) -> Self {
        Self { events, names: HashMap::new(), lookups: Rc::new(Semaphore::new(CONCURRENT_LOOKUPS)) }
    }

    /// Follows exactly the names in `catalog` from now on.
    pub fn follow(&mut self, catalog: &Catalog) {
        let mut before = std::mem::take(&mut self.names);
        for (host, name) in catalog.names() {
            let task = before.remove(host).unwrap_or_else(|| {
                let (lookups, events) = (self.lookups.clone(), self.events.clone());
                spawn_local(keep_fresh(host.clone(), name.clone(), lookups, events)).into()
            });
            self.names.insert(host.clone(), task);
        }
    }
}

async fn keep_fresh(host: String, name: Arc<Name>, lookups: Rc<Semaphore>, events: Events) {
    let (mut last, mut changed) = (None, Instant::now());
    loop {
        let answer = match look_up(&host, &lookups).await {
            // If the query for one family fails, the resolver gives the other's addresses alone.
            Answer::Found(ips) if !any_has_route(&ips) && any_has_route(&name.ips()) => {
                Answer::ResolverDown
            }
            answer => answer,
        };
        let is_found = matches!(answer, Answer::Found(_));
        if last.as_ref() != Some(&answer) {
            match &answer {
                Answer::Found(addresses) => tracing::debug!(name = host, ?addresses, "resolved"),
                Answer::NoSuchName => {
                    events.warn(None, format!("the name {host} does not exist")).await
                }
                Answer::ResolverDown => {
                    events
                        .warn(None, format!("cannot look up {host}: the resolver does not answer"))
                        .await;
                }
            }
            name.set(answer.clone());
            events.send(Event::Resolved(host.clone())).await;
            (last, changed) = (Some(answer), Instant::now());
        }
        let usual = if is_found && changed.elapsed() > SETTLED { LATER } else { SOON };
        sleep(usual.max(SHARE.saturating_mul(Rc::strong_count(&lookups) as u32))).await;
    }
}

fn any_has_route(ips: &[IpAddr]) -> bool {
    ips.iter().any(|&ip| net::has_route(SocketAddr::new(ip, 1)))
}

/// The call blocks and cannot be cancelled. On a thread of its own it does not delay our exit, as
/// it would in the runtime's pool.
async fn look_up(host: &str, lookups: &Semaphore) -> Answer {
    let (_turn, host, (reply, answer)) =
        (lookups.acquire().await, host.to_owned(), oneshot::channel());
    _ = std::thread::Builder::new()
        .name("dns".into())
        .spawn(move || _ = reply.send(resolve(&host)));
    answer.await.unwrap_or(Answer::ResolverDown)
}

fn resolve(host: &str) -> Answer {
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    let mut ips: Vec<_> = match getaddrinfo(Some(host), None, Some(hints)).map_err(|it| it.kind()) {
        Ok(found) => found.flatten().map(|it| it.sockaddr.ip().to_canonical()).collect(),
        // Out of descriptors, the resolver can read no file and ask no server, and may say this too.
        Err(LookupErrorKind::NoName | LookupErrorKind::NoData) if File::open("/").is_ok() => {
            Vec::new()
        }
        Err(_) => return Answer::ResolverDown,
    };
    ips.sort();
    ips.dedup();
    ips.truncate(MAX_ADDRESSES);
    if ips.is_empty() { Answer::NoSuchName } else { Answer::Found(ips) }
}
