//! Folds the agents' statuses into one, as they arrive, so that none has to be kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use crate::{
    api::{Circuit, Down, Fleet, OnNode, Remark, State, Status, WaitState, Waits},
    english::named,
    holds::describe,
};

const CALLERS_SHOWN: usize = 50;
const HANGING_SHOWN: usize = 10;

type Remarks = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
pub struct Merger {
    fleet: Fleet,
    down: BTreeMap<(String, Option<String>), Down>,
    /// The addresses that are down, and the Services that have a backend that is.
    in_trouble: BTreeSet<SocketAddr>,
    silent: Remarks,
    problems: Remarks,
    /// During an upgrade a node has two agents.
    answered: BTreeSet<String>,
}

impl Merger {
    pub fn add_silent(&mut self, node: String, why: String) {
        self.silent.entry(why).or_default().insert(node);
    }

    pub fn add(&mut self, node: String, status: Status) {
        self.fleet.modes.entry(status.mode.to_string()).or_default().insert(node.clone());
        if status.xdp.is_empty()
            && (status.cgroup.is_none() || status.pods.as_ref().is_some_and(Vec::is_empty))
        {
            self.fleet.guarding_nothing.insert(node.clone());
        }
        let broken = status
            .config_error
            .iter()
            .map(|it| format!("the config is broken, and an older one runs: {it}"));
        let own_holds = status.holds.iter().filter(|it| !it.fleet);
        let own_holds =
            own_holds.map(|it| format!("by a command to the agent alone, {}", describe(&it.hold)));
        let left_alone = status.services.iter().flat_map(|it| &it.left_alone);
        let left_alone = left_alone
            .map(|it| format!("the backends of {} are left alone, since {}", it.name, it.why));
        for text in status.problems.iter().cloned().chain(broken).chain(own_holds).chain(left_alone)
        {
            self.problems.entry(text).or_default().insert(node.clone());
        }
        let mut addresses: Vec<_> = status.discovered.iter().collect();
        for upstream in &status.upstreams {
            for endpoint in &upstream.endpoints {
                if endpoint.circuit.state != State::Closed {
                    self.add_down(
                        &node,
                        (format!("{}:{}", upstream.name, endpoint.url), None),
                        &[],
                        &endpoint.circuit,
                    );
                }
                addresses.extend(&endpoint.addresses);
            }
        }
        let backends = addresses.iter().flat_map(|it| &it.backends).flat_map(|it| &it.failed);
        let failed_backends: BTreeSet<_> = backends.map(|it| it.address).collect();
        self.in_trouble.extend(&failed_backends);
        for it in addresses {
            let is_down = it.circuit.state != State::Closed || it.backends.is_some();
            self.in_trouble.extend(is_down.then_some(it.address));
            if it.stale {
                self.fleet.untried.insert(named(it.address, &it.names));
            } else if it.circuit.state != State::Closed && !failed_backends.contains(&it.address) {
                self.add_down(&node, (it.address.to_string(), None), &it.names, &it.circuit);
            }
            for backend in it.backends.iter().flat_map(|it| &it.failed) {
                let key = (backend.address.to_string(), Some(named(it.address, &it.names)));
                self.add_down(&node, key, &backend.names, &backend.circuit);
            }
        }
        let callers = &mut self.fleet.callers;
        callers.extend(status.callers.into_iter().map(|item| OnNode { node: node.clone(), item }));
        callers.sort_by(|a, b| b.item.last.cmp(&a.item.last));
        callers.truncate(CALLERS_SHOWN);
        self.answered.insert(node);
    }

    pub fn has_answered(&self, node: &str) -> bool {
        self.answered.contains(node)
    }

    /// Keeps the waits whose packets are not acknowledged, and those for something that is down. Any
    /// other may be a long poll.
    pub fn add_waits(&mut self, node: &str, Waits { mut waits, .. }: Waits) {
        waits.retain(|it| {
            matches!(it.state, WaitState::Connecting | WaitState::Unacknowledged)
                || (!it.may_be_idle && self.in_trouble.contains(&it.address))
        });
        let hanging = &mut self.fleet.hanging;
        hanging.extend(waits.into_iter().map(|item| OnNode { node: node.into(), item }));
        hanging.sort_by_key(|it| std::cmp::Reverse(it.item.waited_ms));
        hanging.truncate(HANGING_SHOWN);
    }

    fn add_down(
        &mut self,
        node: &str,
        key: (String, Option<String>),
        names: &[String],
        circuit: &Circuit,
    ) {
        let (Circuit { state, reason, since, .. }, (target, backend_of)) =
            (circuit.clone(), key.clone());
        let seen = Down {
            target,
            names: names.into(),
            backend_of,
            state,
            reason,
            since,
            nodes: BTreeSet::new(),
        };
        let mut down = match self.down.remove(&key) {
            Some(known) if known.since <= seen.since => known,
            Some(known) => Down { nodes: known.nodes, ..seen },
            None => seen,
        };
        down.nodes.insert(node.into());
        self.down.insert(key, down);
    }

    /// `wanted` is how many agents should be running.
    pub fn finish(mut self, wanted: usize) -> Fleet {
        self.silent.values_mut().for_each(|nodes| nodes.retain(|it| !self.answered.contains(it)));
        let silent: BTreeSet<_> = self.silent.values().flatten().collect();
        let agents = wanted.max(self.answered.len() + silent.len());
        let remarks = |all: Remarks| {
            all.into_iter()
                .filter(|it| !it.1.is_empty())
                .map(|(text, nodes)| Remark { text, nodes })
                .collect()
        };
        let mut down: Vec<_> = self.down.into_values().collect();
        down.sort_by_key(|it| std::cmp::Reverse(it.nodes.len()));
        let (silent, problems) = (remarks(self.silent), remarks(self.problems));
        Fleet { agents, answered: self.answered.len(), down, silent, problems, ..self.fleet }
    }
}
