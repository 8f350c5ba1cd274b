//! Works out from a Service's EndpointSlices where kube-proxy on this node sends its clients.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

/// A round of dials to so many takes a second.
const MAX_BACKENDS: usize = 1_024;

#[derive(Debug, PartialEq)]
pub struct Slice {
    /// The TCP ports, by the name that the Service gives each. Named target ports are resolved.
    ports: Vec<(String, u16)>,
    pub backends: Vec<Backend>,
}

/// An endpoint that is ready, or still serves while it terminates.
#[derive(Debug, PartialEq)]
pub struct Backend {
    pub ip: IpAddr,
    /// `namespace/name`
    pub pod: Option<Arc<str>>,
    pub node: Option<Box<str>>,
    is_terminating: bool,
    has_hints: bool,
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

/// A condition that is missing counts as kube-proxy counts it.
fn backend(endpoint: Endpoint, namespace: &str) -> Option<Backend> {
    let conditions = endpoint.conditions.unwrap_or_default();
    let is_terminating = conditions.terminating == Some(true);
    let serves = if is_terminating { conditions.serving } else { conditions.ready };
    let pod =
        endpoint.target_ref.filter(|it| it.kind.as_deref() == Some("Pod")).and_then(|it| it.name);
    let backend = Backend {
        ip: endpoint.addresses.first()?.parse().ok()?,
        pod: pod.map(|name| format!("{namespace}/{name}").into()),
        node: endpoint.node_name.map(Into::into),
        is_terminating,
        has_hints: endpoint.hints.is_some_and(|it| it != Default::default()),
    };
    (serves != Some(false)).then_some(backend)
}

/// The backends, in order, of the Service's port of this `name` at `cluster_ip`. With `only_on`, they
/// are that node's. The error says why the Service has to be left alone.
pub fn backends_of(
    slices: &[&Slice],
    (cluster_ip, name): (IpAddr, &str),
    only_on: Option<&str>,
) -> Result<Vec<SocketAddr>, String> {
    let mut all = Vec::new();
    for slice in slices {
        let Some((_, port)) = slice.ports.iter().find(|it| it.0 == name) else { continue };
        let usable = slice.backends.iter().filter(|it| {
            it.ip.is_ipv4() == cluster_ip.is_ipv4()
                && (only_on.is_none() || only_on == it.node.as_deref())
        });
        all.extend(usable.map(|it| (SocketAddr::new(it.ip, *port), it)));
    }
    if only_on.is_none() && all.iter().any(|(_, it)| it.has_hints) {
        return Err("its endpoints have topology hints, which steering would not keep to".into());
    }
    // Those that terminate get traffic only when there is no other.
    let has_ready = all.iter().any(|(_, it)| !it.is_terminating);
    let mut backends: Vec<_> =
        all.iter().filter(|(_, it)| it.is_terminating != has_ready).map(|it| it.0).collect();
    backends.sort();
    backends.dedup();
    if backends.len() > MAX_BACKENDS {
        return Err(format!("it has more than {MAX_BACKENDS} backends"));
    }
    Ok(backends)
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
        let found = backends_of(slices, ("10.96.0.1".parse().unwrap(), name), only_on)?;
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
