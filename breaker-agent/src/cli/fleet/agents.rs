//! Finds the cluster's agents, and asks them.

use std::{
    collections::BTreeSet,
    io::{Write, stderr},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{Stream, StreamExt, stream};
use http_body_util::BodyExt;
use hyper::{Request, StatusCode};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Pod},
};
use kube::{Api, Client, ResourceExt, api::ListParams, client::Body};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::{
    api::{CLIENT_HEADER, Problem},
    holds::{FLEET_KEY, Holds},
};

pub const TIMEOUT: Duration = Duration::from_secs(5);
/// The agents that are asked at a time.
const AT_ONCE: usize = 32;
/// The chart gives its DaemonSet this label, and this annotation with the name of the ConfigMap.
const LABEL: &str = "app.kubernetes.io/name=breaker-agent";
const HOLDS: &str = "breaker-agent/holds";

/// The usual cause, when the API server does not get through to a running agent.
const BLOCKED: &str = "a NetworkPolicy or a firewall may keep the API server from the admin port \
    (9464 by default), as on a private GKE cluster until a firewall rule allows that port";
/// A sentence names so many nodes, and `status TARGET` shows so many.
pub const NODES_SHOWN: usize = 5;

pub struct Agents {
    pub client: Client,
    /// There are several where some nodes are a canary.
    sets: Vec<DaemonSet>,
}

#[derive(Clone)]
pub struct Agent {
    pub node: String,
    /// The path that the API server passes on to its admin port, or why it cannot be asked.
    proxy: Result<String, String>,
}

pub enum Unanswered {
    /// The agent has answered, but knows no such target.
    NotFound(String),
    Silent(String),
}

impl Agents {
    pub async fn find(client: Client, namespace: Option<&str>) -> Result<Self> {
        let api: Api<DaemonSet> = match namespace {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        };
        let hint = if namespace.is_none() { "; name the agents' namespace with -n" } else { "" };
        let sets = api.list(&ListParams::default().labels(LABEL)).await.map_err(plain);
        let sets = sets.with_context(|| format!("cannot list the DaemonSets{hint}"))?.items;
        ensure!(
            !sets.is_empty(),
            "no DaemonSet there has the label {LABEL}; install the chart first"
        );
        // Anybody who may make a DaemonSet can give it the label, and must not be taken for the fleet.
        let mut namespaces: Vec<_> = sets.iter().filter_map(ResourceExt::namespace).collect();
        namespaces.dedup();
        ensure!(
            namespaces.len() == 1,
            "agents run in {}; choose one with -n",
            namespaces.join(" and ")
        );
        Ok(Self { client, sets })
    }

    fn api<K>(&self) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &self.sets[0].namespace().unwrap_or_default())
    }

    pub fn config_maps(&self) -> Api<ConfigMap> {
        self.api()
    }

    /// Each DaemonSet's name, with that of its ConfigMap of holds if it has one.
    pub fn holds(&self) -> impl Iterator<Item = (String, Option<&String>)> {
        self.sets.iter().map(|it| (it.name_any(), it.annotations().get(HOLDS)))
    }

    pub fn wanted(&self) -> usize {
        self.sets
            .iter()
            .filter_map(|it| it.status.as_ref())
            .map(|it| it.desired_number_scheduled as usize)
            .sum()
    }

    pub async fn list(&self) -> Result<Vec<Agent>> {
        let (mut agents, mut page) = (Vec::new(), ListParams::default().labels(LABEL).limit(500));
        loop {
            let pods = self
                .api::<Pod>()
                .list(&page)
                .await
                .map_err(plain)
                .context("cannot list the agents' pods")?;
            agents.extend(
                pods.items.iter().filter(|it| it.metadata.deletion_timestamp.is_none()).map(agent),
            );
            page.continue_token = pods.metadata.continue_.filter(|it| !it.is_empty());
            if page.continue_token.is_none() {
                return Ok(agents);
            }
        }
    }

    /// Each agent's node with its answer, as they come.
    pub fn ask<T: DeserializeOwned>(
        &self,
        agents: Vec<Agent>,
        route: &str,
    ) -> impl Stream<Item = (String, Result<T, Unanswered>)> {
        let ask = async move |Agent { node, proxy }| {
            let answer = async { self.get(&(proxy.map_err(Unanswered::Silent)? + route)).await };
            let late =
                || Err(Unanswered::Silent(format!("no answer within {TIMEOUT:?}; {BLOCKED}")));
            (node, timeout(TIMEOUT, answer).await.unwrap_or_else(|_| late()))
        };
        stream::iter(agents).map(ask).buffer_unordered(AT_ONCE)
    }

    /// Hands over each agent's answer, and names on standard error the nodes that gave none.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        route: &str,
        mut add: impl FnMut(String, T),
    ) -> Result<()> {
        let (mut answers, mut silent, mut is_answered) =
            (pin!(self.ask(self.list().await?, route)), BTreeSet::new(), false);
        while let Some((node, answer)) = answers.next().await {
            is_answered |= answer.is_ok();
            match answer {
                Ok(answer) => add(node, answer),
                Err(_) => _ = silent.insert(node),
            }
        }
        ensure!(is_answered, "no agent has answered; `kubectl breaker status` says why");
        if !silent.is_empty() {
            writeln!(
                stderr(),
                "warning: this leaves out {}; `kubectl breaker status` says why",
                some(&silent)
            )?;
        }
        Ok(())
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Unanswered> {
        let exchange = async {
            let request = Request::get(path).header(CLIENT_HEADER, "kubectl").body(Body::empty())?;
            let response = self.client.send(request).await?;
            anyhow::Ok((response.status(), response.into_body().collect().await?.to_bytes()))
        };
        let (status, body) =
            exchange.await.map_err(|error| Unanswered::Silent(format!("{error:#}")))?;
        Err(match (status, serde_json::from_slice(&body)) {
            (StatusCode::OK, _) => match serde_json::from_slice(&body) {
                Ok(answer) => return Ok(answer),
                Err(error) => Unanswered::Silent(format!("its answer cannot be read: {error}")),
            },
            (StatusCode::NOT_FOUND, Ok(Problem { error })) => Unanswered::NotFound(error),
            (_, Ok(Problem { error })) => Unanswered::Silent(error),
            (StatusCode::FORBIDDEN, _) => {
                Unanswered::Silent("you lack the right to get pods/proxy".into())
            }
            _ => Unanswered::Silent(format!(
                "the API server cannot reach its admin port (HTTP {}); {BLOCKED}",
                status.as_u16()
            )),
        })
    }
}

fn agent(pod: &Pod) -> Agent {
    let spec = pod.spec.as_ref();
    let ports = spec.iter().flat_map(|it| &it.containers).flat_map(|it| it.ports.iter().flatten());
    let port =
        ports.filter(|it| it.name.as_deref() == Some("admin")).map(|it| it.container_port).next();
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    let proxy = match (pod.status.as_ref().and_then(|it| it.phase.as_deref()), port) {
        (Some("Running"), Some(port)) => {
            Ok(format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy"))
        }
        (Some("Running"), None) => Err("its pod has no port named admin".into()),
        (phase, _) => Err(format!("its pod is {}", phase.unwrap_or("Pending"))),
    };
    Agent { node: spec.and_then(|it| it.node_name.clone()).unwrap_or(name), proxy }
}

/// Such as `a, b and 3 more`.
pub fn some(names: &BTreeSet<String>) -> String {
    let first: Vec<_> = names.iter().take(NODES_SHOWN).map(String::as_str).collect();
    match names.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

pub fn holds_in(config_map: &ConfigMap) -> Result<Holds, String> {
    let text = config_map.data.as_ref().and_then(|data| data.get(FLEET_KEY));
    text.map_or(Ok(Holds::default()), |text| Holds::parse(text))
}

/// The API server's own sentence, without the rest of its answer.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        error => anyhow!("{error}"),
    }
}
