//! Keeps the endpoints' names resolved, each by its TTL.

use std::{
    collections::HashMap,
    net::IpAddr,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_resolver::{
    Hosts, TokioResolver,
    config::{LookupIpStrategy, ResolveHosts},
    proto::{
        op::Query,
        rr::{Name, RecordType},
    },
};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_local,
};

use super::file::version;
use crate::{
    event::{Event, Events},
    net::{self, Answer},
    routes::Catalog,
    task::Task,
};

const SYSTEM_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];
const SHORTEST_TTL: Duration = Duration::from_secs(1);
const LONGEST_TTL: Duration = Duration::from_secs(300);
/// After a failure. Clients that resolve for themselves go unguarded until we have the address.
const RETRY: Duration = Duration::from_secs(1);
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const CONCURRENT_LOOKUPS: usize = 32;
const MAX_ADDRESSES: usize = 64;

/// What the system's files said when they were last read.
struct System {
    hosts: Hosts,
    resolver: Option<TokioResolver>,
}

pub struct Dns {
    events: Events,
    /// There is none until a name needs it.
    system: Option<(watch::Receiver<Rc<System>>, Task)>,
    names: HashMap<String, Task>,
    lookups: Rc<Semaphore>,
}

impl Dns {
    pub fn new(events: Events) -> Self {
        Self {
            events,
            system: None,
            names: HashMap::new(),
            lookups: Rc::new(Semaphore::new(CONCURRENT_LOOKUPS)),
        }
    }

    /// Follows exactly the names in `catalog` from now on.
    pub fn follow(&mut self, catalog: &Catalog) {
        let mut before = std::mem::take(&mut self.names);
        for (host, name) in catalog.names() {
            let task = before.remove(host).unwrap_or_else(|| {
                let system = self.system.get_or_insert_with(watch_system).0.clone();
                let (lookups, events) = (self.lookups.clone(), self.events.clone());
                spawn_local(keep_fresh(host.clone(), name.clone(), system, lookups, events)).into()
            });
            self.names.insert(host.clone(), task);
        }
    }
}

fn watch_system() -> (watch::Receiver<Rc<System>>, Task) {
    let versions = || SYSTEM_FILES.map(|path| version(path.as_ref()));
    let mut read = versions();
    let (sender, receiver) = watch::channel(Rc::new(System::read()));
    let task = spawn_local(async move {
        loop {
            tokio::time::sleep(SHORTEST_TTL).await;
            let current = versions();
            // Out of descriptors the files cannot be read, and what they said before must stand.
            if current != read && std::fs::File::open("/").is_ok() {
                read = current;
                sender.send_replace(Rc::new(System::read()));
            }
        }
    });
    (receiver, task.into())
}

async fn keep_fresh(
    name: String,
    published: Arc<net::Name>,
    mut system: watch::Receiver<Rc<System>>,
    lookups: Rc<Semaphore>,
    events: Events,
) {
    let mut last = None;
    loop {
        let current = system.borrow_and_update().clone();
        let (answer, ttl) = current.look_up(&name, &lookups).await;
        if last.as_ref() != Some(&answer) {
            match &answer {
                Answer::Found(addresses) => tracing::debug!(name, ?addresses, "resolved"),
                Answer::NoSuchName => {
                    events.warn(None, format!("the name {name} does not exist")).await
                }
                Answer::ResolverDown => {
                    events
                        .warn(None, format!("cannot look up {name}: the resolver does not answer"))
                        .await
                }
            }
            published.set(answer.clone());
            events.send(Event::Resolved(name.clone())).await;
            last = Some(answer);
        }
        _ = tokio::time::timeout(ttl.clamp(SHORTEST_TTL, LONGEST_TTL), system.changed()).await;
    }
}

impl System {
    fn read() -> Self {
        let resolver = TokioResolver::builder_tokio().and_then(|mut builder| {
            let options = builder.options_mut();
            options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
            options.use_hosts_file = ResolveHosts::Never;
            options.timeout = options.timeout.min(QUERY_TIMEOUT);
            options.attempts = 1;
            // Each name is asked for only when its TTL has run out.
            options.cache_size = 0;
            builder.build()
        });
        let resolver = resolver.inspect_err(|error| tracing::debug!("no resolver: {error}")).ok();
        Self { hosts: Hosts::from_system().unwrap_or_default(), resolver }
    }

    /// The answer, and for how long it holds.
    async fn look_up(&self, name: &str, lookups: &Semaphore) -> (Answer, Duration) {
        // As in libc, a name in /etc/hosts is not asked of DNS, even for the other family.
        if let Some(answer) = found(self.listed(name)) {
            return (answer, LONGEST_TTL);
        }
        let Some(resolver) = &self.resolver else { return (Answer::ResolverDown, RETRY) };
        let _turn = lookups.acquire().await;
        match resolver.lookup_ip(name).await {
            Ok(lookup) => {
                let ttl = lookup.valid_until().saturating_duration_since(Instant::now());
                (found(lookup.iter().collect()).unwrap_or(Answer::NoSuchName), ttl)
            }
            Err(error) if error.is_no_records_found() => (Answer::NoSuchName, RETRY * 2),
            Err(_) => (Answer::ResolverDown, RETRY),
        }
    }

    fn listed(&self, name: &str) -> Vec<IpAddr> {
        let lookup =
            |kind| self.hosts.lookup_static_host(&Query::query(Name::from_ascii(name).ok()?, kind));
        let lookups = [RecordType::A, RecordType::AAAA].into_iter().filter_map(lookup);
        lookups
            .flat_map(|lookup| lookup.answers().to_vec())
            .filter_map(|record| record.data.ip_addr())
            .collect()
    }
}

fn found(addresses: Vec<IpAddr>) -> Option<Answer> {
    let mut addresses: Vec<_> = addresses.iter().map(IpAddr::to_canonical).collect();
    addresses.sort();
    addresses.dedup();
    addresses.truncate(MAX_ADDRESSES);
    (!addresses.is_empty()).then_some(Answer::Found(addresses))
}
