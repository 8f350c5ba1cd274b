//! Finds the backend that a pod's connection to a Service went to, and moves a waiting connect to
//! another. The socket, in the pod's network namespace, gives the flow, and the conntrack table of
//! the node's namespace gives the backend.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use breaker_core::{Trace, Traced};

use super::conntrack::{Conntrack, Entry, Flow};
use crate::{
    bpf::{cgroup, sys},
    net::inside,
    sources::connections::{Diag, Handle, Owners},
};

/// With the host's PID namespace, process 1 is the node's own.
const NODE_NAMESPACE: &str = "/proc/1/ns/net";

/// What has come of some traces.
pub struct Findings {
    pub traced: Vec<Traced>,
    /// Why connects cannot be moved on this node, if one of them has shown that.
    pub obstacle: Option<String>,
}

/// Carries out the traces of the pod that has this network namespace and cgroup.
pub fn trace(namespace: &File, pod: &Path, traces: &[Trace]) -> io::Result<Findings> {
    let wanted: HashSet<_> = traces.iter().map(|trace| trace.connection.id).collect();
    let mut sockets = HashMap::new();
    inside(Some(namespace), || Diag::open(None))??.list(|entry| {
        let id = Some(entry.handle.cookie()).filter(|id| wanted.contains(id))?;
        sockets.insert(id, (entry.handle, entry.is_connecting)).map(drop)
    })?;
    inside(Some(&File::open(NODE_NAMESPACE)?), || {
        let mut tracer = Tracer { table: Conntrack::open()?, pod, obstacle: None };
        let traced = traces.iter().map(|trace| match sockets.get(&trace.connection.id) {
            Some(&(handle, is_connecting)) => tracer.trace(trace, &handle, is_connecting),
            None => Ok(Traced::Closed),
        });
        Ok(Findings { traced: traced.collect::<io::Result<_>>()?, obstacle: tracer.obstacle })
    })?
}

/// It works in the node's network namespace.
struct Tracer<'a> {
    table: Conntrack,
    pod: &'a Path,
    obstacle: Option<String>,
}

impl Tracer<'_> {
    fn trace(&mut self, trace: &Trace, handle: &Handle, is_connecting: bool) -> io::Result<Traced> {
        let flow = Flow { client: handle.local(), server: trace.connection.address };
        let is_direct = flow.server != trace.service;
        // A pod that has dialled a backend by its own address wants that one and no other.
        if is_direct && self.asked_for(handle) != Some(trace.service) {
            return Ok(Traced::Closed);
        }
        let entry = self.table.get(flow)?;
        // Without an entry the node has dropped the SYN itself. Its rule may be about the ClusterIP,
        // so that connect has to stay where it is. kube-proxy chooses anew for each SYN of it anyway.
        let backend = entry.map(|entry| entry.backend).or(is_direct.then_some(flow.server));
        let Some(backend) = backend.filter(|&backend| backend != trace.service) else {
            return Ok(Traced::Unknown);
        };
        if !is_connecting || entry.is_some_and(|entry| entry.is_established) {
            return Ok(Traced::Accepted(backend));
        }
        let mut moved = false;
        if !is_direct && entry.is_some_and(|entry| !entry.is_translating) {
            self.obstacle = Some("conntrack does not choose the backend here, as with IPVS".into());
        } else if let Some(&other) = trace.move_to.iter().find(|&&other| other != backend) {
            moved = self.redirect(flow, entry, other)?;
        }
        Ok(Traced::Waiting { backend, moved })
    }

    /// Says whether it has moved the flow, which may have ended or sent another SYN meanwhile.
    fn redirect(&self, flow: Flow, entry: Option<Entry>, to: SocketAddr) -> io::Result<bool> {
        let source = source_for(flow, entry, to)?;
        let removed = entry.map_or(Ok(()), |entry| self.table.remove(flow, &entry));
        match removed.and_then(|()| self.table.insert(flow, to, source)) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists
                ) =>
            {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// The address that the socket's owner has dialled, which the hooks show in place of the one that
    /// they have steered it to.
    fn asked_for(&self, handle: &Handle) -> Option<SocketAddr> {
        let found = cgroup::find_by_id(self.pod, &HashSet::from([handle.cgroup]));
        let wanted = [(found.get(&handle.cgroup)?.as_path(), handle.inode)];
        let holder = Owners::default().find(wanted.into_iter()).remove(&handle.inode)?;
        sys::intended_peer(&holder.copy(handle.inode)?).ok()
    }
}

/// The address that a moved flow has to come from, if not its client's own.
///
/// A pod that is its own backend would answer itself directly, so kube-proxy gives such a hairpin
/// the node's address. No other flow may inherit that, since a NetworkPolicy always admits the node.
fn source_for(flow: Flow, entry: Option<Entry>, to: SocketAddr) -> io::Result<Option<IpAddr>> {
    let client = flow.client.ip();
    if to.ip() == client {
        return crate::net::source_towards(to).map(Some);
    }
    let masqueraded = entry.filter(|entry| entry.source != client && entry.backend.ip() != client);
    Ok(masqueraded.map(|entry| entry.source))
}
