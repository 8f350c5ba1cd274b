//! The cluster's Services, by name and by address.
//!
//! A tenant chooses these names, so they explain addresses and never decide anything about one.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, hash_map::Entry},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use breaker_core::{Event, ServicePort, Tables};

use crate::config::Origins;

/// What an Event needs to know of its object. A large cluster has tens of thousands, so it is one string.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectName(Arc<str>);

impl ObjectName {
    pub fn new(namespace: &str, name: &str, uid: &str) -> Self {
        Self(format!("{namespace}/{name} {uid}").into())
    }

    /// `namespace/name`
    pub fn name(&self) -> &str {
        self.0.rsplit_once(' ').unwrap_or_default().0
    }

    pub fn uid(&self) -> &str {
        self.0.rsplit_once(' ').unwrap_or_default().1
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub object: ObjectName,
    /// Each TCP port of each of its ClusterIPs.
    pub addresses: Vec<SocketAddr>,
    /// `None` if it has opted out.
    pub opted_in: Option<OptedIn>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OptedIn {
    /// One for each of the Service's addresses.
    pub ports: Vec<Arc<ServicePort>>,
    pub origins: Origins,
    /// Why its clients are not steered, and whether that holds for every Service.
    pub left_alone: Option<(Arc<str>, bool)>,
    /// Its endpoints that are pods, whether or not they serve.
    pub pods: Vec<(IpAddr, ObjectName)>,
}

/// Services by `service.namespace`. `None` for one that is gone.
pub type ServiceChanges = Vec<(Arc<str>, Option<Service>)>;

#[derive(Clone, Debug, Default)]
pub struct Directory {
    services: BTreeMap<Arc<str>, Arc<Service>>,
    by_cluster_ip: HashMap<IpAddr, Arc<str>>,
    /// With the number of Services that it is a backend of.
    pods: HashMap<IpAddr, (ObjectName, u32)>,
    opted_in: usize,
}

impl Directory {
    /// Returns what the model has to be told.
    pub fn update(&mut self, mut changes: ServiceChanges) -> [Event; 2] {
        changes.retain(|(name, new)| self.services.get(name).map(Arc::as_ref) != new.as_ref());
        // The pods of a Service that is deleted or opts out may well live on.
        let staying =
            changes.iter().filter(|(_, new)| new.as_ref().is_some_and(|it| it.opted_in.is_some()));
        let before = staying.filter_map(|(name, _)| self.services.get(name)?.opted_in.as_ref());
        let mut departed: Vec<_> = before.flat_map(|old| &old.pods).map(|&(ip, _)| ip).collect();
        // All leave first, since one Service may have taken over the address of another.
        let mut ports = BTreeMap::new();
        for (name, _) in &changes {
            ports.extend(self.remove(name).into_iter().map(|at| (at, None)));
        }
        for (name, service) in changes {
            let Some(service) = service else { continue };
            self.by_cluster_ip.extend(service.addresses.iter().map(|at| (at.ip(), name.clone())));
            if let Some(opted_in) = &service.opted_in {
                self.opted_in += 1;
                let own = opted_in.ports.iter().cloned().map(Some);
                ports.extend(service.addresses.iter().copied().zip(own));
                for (ip, pod) in &opted_in.pods {
                    let count = self.pods.get(ip).map_or(0, |it| it.1);
                    self.pods.insert(*ip, (pod.clone(), count + 1));
                }
            }
            self.services.insert(name, service.into());
        }
        departed.retain(|ip| !self.pods.contains_key(ip));
        [Event::Services(ports.into_iter().collect()), Event::Departed(departed)]
    }

    /// Returns the addresses that it had opted in.
    fn remove(&mut self, name: &str) -> Vec<SocketAddr> {
        let Some(service) = self.services.remove(name) else { return Vec::new() };
        let mut own = service.addresses.clone();
        own.retain(|at| self.by_cluster_ip.get(&at.ip()).is_some_and(|it| **it == *name));
        own.iter().for_each(|at| _ = self.by_cluster_ip.remove(&at.ip()));
        let Some(opted_in) = &service.opted_in else { return Vec::new() };
        self.opted_in -= 1;
        for (ip, _) in &opted_in.pods {
            match self.pods.entry(*ip) {
                Entry::Occupied(last) if last.get().1 == 1 => _ = last.remove(),
                entry => _ = entry.and_modify(|it| it.1 -= 1),
            }
        }
        own
    }

    /// Its Service or else its pod, and then what the guarded programs have looked up to get it.
    pub fn names_of(&self, ip: IpAddr, tables: &Tables) -> Vec<String> {
        let own = self.by_cluster_ip.get(&ip).map(Arc::as_ref);
        let own = own.or(self.pod_at(ip).map(ObjectName::name));
        own.into_iter().chain(tables.names_of(ip)).map(String::from).collect()
    }

    /// `name` is `service.namespace`, or the whole name that the cluster's DNS knows.
    pub fn named(&self, name: &str) -> Option<&Service> {
        let mut labels = name.splitn(4, '.');
        let short = format!("{}.{}", labels.next()?, labels.next()?);
        let service = self.services.get(short.as_str()).map(Arc::as_ref);
        service.filter(|_| labels.next().is_none_or(|it| it == "svc"))
    }

    /// The addresses at which a pod is a backend. It is given as `namespace/name`, or by its IP address.
    pub fn backend_named(&self, name: &str) -> Option<Vec<SocketAddr>> {
        let wanted = name.parse::<IpAddr>().ok();
        let own =
            self.pods.iter().filter(|(ip, (pod, _))| pod.name() == name || Some(**ip) == wanted);
        let ips: Vec<_> = own.map(|(&ip, _)| ip).collect();
        ips.first()?;
        let ports = self.services.values().flat_map(|it| &it.opted_in).flat_map(|it| &it.ports);
        let all = ports.flat_map(|port| &port.backends).filter(|at| ips.contains(&at.ip()));
        Some(all.copied().collect::<BTreeSet<_>>().into_iter().collect())
    }

    /// The pod that has the address, if it is an endpoint of some Service.
    pub fn pod_at(&self, ip: IpAddr) -> Option<&ObjectName> {
        self.pods.get(&ip).map(|(pod, _)| pod)
    }

    /// Whether the address is a Service's, or such a pod's.
    pub fn knows(&self, ip: IpAddr) -> bool {
        self.by_cluster_ip.contains_key(&ip) || self.pods.contains_key(&ip)
    }

    pub fn at(&self, address: SocketAddr) -> Option<(&str, &Service)> {
        let name = self.by_cluster_ip.get(&address.ip())?;
        Some((name, self.services.get(name)?))
    }

    pub fn opted_in(&self) -> usize {
        self.opted_in
    }

    /// The Services that have opted in, by name.
    pub fn all_opted_in(&self) -> impl Iterator<Item = (&str, &OptedIn)> {
        self.services.iter().filter_map(|(name, it)| Some((&**name, it.opted_in.as_ref()?)))
    }

    /// Each with the reason. Where one reason holds for them all, they make one entry.
    pub fn left_alone(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.services.iter();
        let all = all
            .filter_map(|(name, it)| Some((&**name, it.opted_in.as_ref()?.left_alone.as_ref()?)));
        let shared = all.clone().find(|(_, (_, is_shared))| *is_shared);
        let own = all.filter(|(_, (_, is_shared))| !is_shared);
        shared
            .map(|(_, why)| ("every Service", why))
            .into_iter()
            .chain(own)
            .map(|(name, (why, _))| (name, &**why))
    }
}
