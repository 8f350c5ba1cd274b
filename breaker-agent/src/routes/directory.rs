//! The cluster's Services, by name and by address.
//!
//! A tenant chooses these names, so they explain addresses and never decide anything about one.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use breaker_core::{ServicePort, Tables};

use crate::config::Origins;

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// Each TCP port of each of its ClusterIPs.
    pub addresses: Vec<SocketAddr>,
    pub opted_in: Option<OptedIn>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OptedIn {
    /// One for each of the Service's addresses.
    pub ports: Vec<Arc<ServicePort>>,
    pub origins: Origins,
    /// Why its backends have no circuits.
    pub left_alone: Option<Arc<str>>,
    /// The backends that are pods, each as `namespace/name`.
    pub pods: Vec<(IpAddr, Arc<str>)>,
}

/// Services by `service.namespace`. `None` for one that is gone.
pub type ServiceChanges = Vec<(Arc<str>, Option<Service>)>;

#[derive(Clone, Debug, Default)]
pub struct Directory {
    services: BTreeMap<Arc<str>, Arc<Service>>,
    by_cluster_ip: HashMap<IpAddr, Arc<str>>,
    /// With the number of Services that it is a backend of.
    pods: HashMap<IpAddr, (Arc<str>, u32)>,
    opted_in: usize,
}

impl Directory {
    /// Returns what the model has to be told.
    pub fn update(
        &mut self,
        mut changes: ServiceChanges,
    ) -> Vec<(SocketAddr, Option<Arc<ServicePort>>)> {
        changes.retain(|(name, new)| self.services.get(name).map(Arc::as_ref) != new.as_ref());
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
        ports.into_iter().collect()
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
        let own = self.by_cluster_ip.get(&ip).or(self.pods.get(&ip).map(|it| &it.0));
        own.map(Arc::as_ref).into_iter().chain(tables.names_of(ip)).map(String::from).collect()
    }

    /// `name` is `service.namespace`, or the whole name that the cluster's DNS knows.
    pub fn named(&self, name: &str) -> Option<&Service> {
        let mut labels = name.splitn(4, '.');
        let short = format!("{}.{}", labels.next()?, labels.next()?);
        let service = self.services.get(short.as_str()).map(Arc::as_ref);
        service.filter(|_| labels.next().is_none_or(|it| it == "svc"))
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

    /// Each with the reason.
    pub fn left_alone(&self) -> impl Iterator<Item = (&str, &str)> {
        self.services
            .iter()
            .filter_map(|(name, it)| Some((&**name, &**it.opted_in.as_ref()?.left_alone.as_ref()?)))
    }
}
