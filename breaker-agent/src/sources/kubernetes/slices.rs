//! Works out from a Service's EndpointSlices where kube-proxy on this node sends its clients.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

use crate::routes::ObjectName;

/// Each pod that is steered takes an entry of a kernel map for each backend.
const MAX_BACKENDS: usize = 1_024;

#[derive(Debug, PartialEq)]
pub struct Slice {
    /// The TCP ports, by the name that the Service gives each. Named target ports are resolved.
    ports: Vec<(String, u16)>,
    pub backends: Vec<Backend>,
}

/// An endpoint. It is listed for as long as its pod exists.
#[derive(Debug, PartialEq)]
pub struct Backend {
    pub ip: IpAddr,
    pub pod: Option<ObjectName>,
    pub node: Option<Box<str>>,
    /// `None` unless kube-proxy may send it connections.
    rank: Option<Rank>,
    /// Its pod's own readiness, which `publishNotReadyAddresses` does not change.
    is_serving: bool,
    has_hints: bool,
}

/// kube-proxy uses the first of these that any endpoint has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Ready,
    Terminating,
}

/// The key is `service.namespace/slice`, so the slices of one Service sort together.
pub fn digest(slice: EndpointSlice) -> (String, Option<Slice>) {
    let EndpointSlice { metadata, ports, endpoints, .. } = slice;
    let service = metadata.labels.as_ref().and_then(|it| it.get("kubernetes.io/service-name"));
    let [service, namespace, name] = [service, metadata.namespace.as_ref(), metadata.name.as_ref()]
        .map(|it| it.map_or("", String::as_str));
    let ports = ports.into_iter().flatten().filter(|it| is_tcp(it.protocol.as_deref()));
    let ports =
        ports.filter_map(|it| Some((it.name.unwrap_or_default(), it.port?.try_into().ok()?)));
    let mut backends: Vec<_> =
        endpoints.into_iter().filter_map(|it| backend(it, namespace)).collect();
    backends.shrink_to_fit();
    (format!("{service}.{namespace}/{name}"), Some(Slice { ports: ports.collect(), backends }))
}

pub fn is_tcp(protocol: Option<&str>) -> bool {
    protocol.is_none_or(|it| it == "TCP")
}

/// A condition that is missing counts as kube-proxy counts it. With `publishNotReadyAddresses` every
/// endpoint is `ready`, even one that terminates, and kube-proxy goes by that.
fn backend(endpoint: Endpoint, namespace: &str) -> Option<Backend> {
    let conditions = endpoint.conditions.unwrap_or_default();
    let is_leaving = conditions.terminating == Some(true) && conditions.serving != Some(false);
    let rank = (conditions.ready != Some(false)).then_some(Rank::Ready);
    let pod = endpoint.target_ref.filter(|it| it.kind.as_deref() == Some("Pod"));
    Some(Backend {
        ip: endpoint.addresses.first()?.parse().ok()?,
        pod: pod.and_then(|it| {
            Some(ObjectName::new(namespace, &it.name?, &it.uid.unwrap_or_default()))
        }),
        node: endpoint.node_name.map(Into::into),
        rank: rank.or(is_leaving.then_some(Rank::Terminating)),
        is_serving: conditions.serving != Some(false),
        has_hints: endpoint.hints.is_some_and(|it| it != Default::default()),
    })
}

/// Where one port of a Service leads.
pub struct Backends {
    /// In order.
    pub all: Vec<SocketAddr>,
    pub unready: Vec<SocketAddr>,
    /// Why its clients may not be steered among them.
    pub obstacle: Option<String>,
}

/// Those of the port of this `name` at `cluster_ip`. With `only_on`, they are that node's.
pub fn backends_of(
    slices: &[&Slice],
    (cluster_ip, name): (IpAddr, &str),
    only_on: Option<&str>,
) -> Backends {
    let mut all = Vec::new();
    for slice in slices {
        let Some((_, port)) = slice.ports.iter().find(|it| it.0 == name) else { continue };
        let usable = slice.backends.iter().filter(|it| {
            it.rank.is_some()
                && it.ip.is_ipv4() == cluster_ip.is_ipv4()
                && (only_on.is_none() || only_on == it.node.as_deref())
        });
        all.extend(usable.map(|it| (SocketAddr::new(it.ip, *port), it)));
    }
    let best = all.iter().filter_map(|(_, it)| it.rank).min();
    let mut backends: Vec<_> =
        all.iter().filter(|(_, it)| it.rank == best).map(|it| it.0).collect();
    backends.sort();
    backends.dedup();
    backends.shrink_to_fit();
    let obstacle = if only_on.is_none() && all.iter().any(|(_, it)| it.has_hints) {
        Some("its endpoints have topology hints, which steering would not keep to".into())
    } else {
        (backends.len() > MAX_BACKENDS).then(|| format!("it has more than {MAX_BACKENDS} backends"))
    };
    let unready = all.iter().filter(|(_, it)| !it.is_serving).map(|it| it.0).collect();
    Backends { all: backends, unready, obstacle }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn slice(port: u16, endpoints: Value) -> Slice {
        let ports =
            json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "web", "port": port}]);
        let slice =
            json!({"addressType": "IPv4", "metadata": {}, "ports": ports, "endpoints": endpoints});
        digest(serde_json::from_value(slice).unwrap()).1.unwrap()
    }

    fn backends(slices: &[&Slice], name: &str, only_on: Option<&str>) -> Result<String, String> {
        let Backends { all: found, obstacle, .. } =
            backends_of(slices, ("10.96.0.1".parse().unwrap(), name), only_on);
        obstacle.map_or(Ok(()), Err)?;
        Ok(found.iter().map(|it| it.to_string()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_named_port_may_have_another_number_in_each_slice() {
        let old = slice(80, json!([{"addresses": ["10.0.0.2"]}, {"addresses": ["fd00::2"]}]));
        let new = slice(8080, json!([{"addresses": ["10.0.0.1"]}]));
        assert_eq!(
            backends(&[&old, &new, &new], "web", None).unwrap(),
            "10.0.0.1:8080 10.0.0.2:80"
        );
        assert_eq!(backends(&[&old, &new], "dns", None).unwrap(), "");
    }

    #[test]
    fn a_terminating_backend_is_used_only_while_it_serves_and_none_is_ready() {
        let leaving = |serving| json!({"ready": false, "serving": serving, "terminating": true});
        let old = slice(
            80,
            json!([
                {"addresses": ["10.0.0.1"], "conditions": leaving(true)},
                {"addresses": ["10.0.0.2"], "conditions": leaving(false)},
                {"addresses": ["10.0.0.3"], "conditions": {"ready": false}},
            ]),
        );
        let new = slice(80, json!([{"addresses": ["10.0.0.4"], "conditions": {"ready": true}}]));
        assert_eq!(backends(&[&old], "web", None).unwrap(), "10.0.0.1:80");
        assert_eq!(backends(&[&old, &new], "web", None).unwrap(), "10.0.0.4:80");
    }

    #[test]
    fn an_endpoint_that_is_published_though_not_ready_is_a_backend_and_known_to_be_unready() {
        let published =
            |terminating| json!({"ready": true, "serving": false, "terminating": terminating});
        let endpoints = json!([
            {"addresses": ["10.0.0.1"], "conditions": published(false)},
            {"addresses": ["10.0.0.2"], "conditions": published(true)},
            {"addresses": ["10.0.0.3"]},
        ]);
        let found = backends_of(&[&slice(80, endpoints)], ([10, 96, 0, 1].into(), "web"), None);
        assert_eq!((found.all.len(), &found.unready[..]), (3, &found.all[..2]));
    }

    #[test]
    fn a_local_service_has_only_this_nodes_backends_and_hints_leave_any_other_alone() {
        let hinted = slice(
            80,
            json!([
                {"addresses": ["10.0.0.1"], "nodeName": "a", "hints": {"forZones": [{"name": "z"}]}},
                {"addresses": ["10.0.0.2"], "nodeName": "b"},
            ]),
        );
        assert_eq!(backends(&[&hinted], "web", Some("a")).unwrap(), "10.0.0.1:80");
        assert!(backends(&[&hinted], "web", None).unwrap_err().contains("topology hints"));
    }
}
