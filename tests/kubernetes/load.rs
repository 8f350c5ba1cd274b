//! The clients of `workload.rs`, and what became of their calls.

use std::{collections::BTreeMap, fs, ops::Range};

use serde_json::json;

use crate::{
    cluster::{Cluster, eventually},
    node::Node,
};

/// Seconds since the machine started, which pods read too.
pub fn now() -> f64 {
    fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse().unwrap()
}

pub fn sleep_until(time: f64) {
    std::thread::sleep(std::time::Duration::from_secs_f64((time - now()).max(0.0)));
}

#[derive(Debug)]
pub struct Call {
    pub began: f64,
    pub took: f64,
    /// The page, or else `hung` after 3 s, `refused`, or the client's error.
    pub result: Result<String, String>,
}

impl Call {
    /// `None` unless the line is from the client of this name.
    pub fn parse(line: &str, name: &str) -> Option<Self> {
        let fields: Vec<_> = line.strip_prefix(name)?.strip_prefix(' ')?.splitn(4, ' ').collect();
        let text = fields.get(3).copied().unwrap_or_default().into();
        let result = if fields[2] == "ok" { Ok(text) } else { Err(text) };
        Some(Self { began: fields[0].parse().unwrap(), took: fields[1].parse().unwrap(), result })
    }
}

pub struct Load<'a> {
    pod: String,
    name: String,
    node: &'a Node,
}

impl<'a> Load<'a> {
    /// Starts a pod that makes 20 connections a second. `node` counts from 1.
    pub fn start(cluster: &'a Cluster, name: &str, node: usize, target: &str) -> Self {
        let script = format!("exec workload call load {target} --every 0.05");
        cluster.start_workloads(&[(json!({"name": name}), node, script)]);
        Self::of(&cluster.nodes[node - 1], name, "load")
    }

    /// The client of this name in a pod that runs already.
    pub fn of(node: &'a Node, pod: &str, name: &str) -> Self {
        Self { pod: pod.into(), name: name.into(), node }
    }

    /// It reads the pod's log on the node, so it needs no API server.
    pub fn calls(&self) -> Vec<Call> {
        let log = self.node.sh(&format!("cat /var/log/pods/default_{}_*/app/0.log", self.pod));
        let call = |line: &str| Call::parse(line.split_once(" stdout F ")?.1, &self.name);
        let mut calls: Vec<_> =
            log.split_inclusive('\n').filter_map(|it| call(it.strip_suffix('\n')?)).collect();
        calls.sort_by(|a, b| a.began.total_cmp(&b.began));
        calls
    }

    /// The calls that began in that time. It waits for their ends.
    pub fn during(&self, time: Range<f64>) -> Vec<Call> {
        sleep_until(time.end + 3.2);
        let calls: Vec<_> =
            self.calls().into_iter().filter(|it| time.contains(&it.began)).collect();
        assert!(!calls.is_empty(), "{} in {} has stalled", self.name, self.pod);
        calls
    }

    /// How often each page and each failure came in that time.
    pub fn tally(&self, time: Range<f64>) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for Call { result: Ok(text) | Err(text), .. } in self.during(time) {
            *counts.entry(text).or_default() += 1;
        }
        counts
    }

    /// Waits for a call with such a result, and returns how long after `since` it began.
    pub fn first(&self, since: f64, wanted: impl Fn(Result<&str, &str>) -> bool) -> f64 {
        let mut found = None;
        eventually(
            &format!("{} in {} gets the result that is wanted", self.name, self.pod),
            || {
                found = self.calls().into_iter().find(|it| {
                    it.began >= since && wanted(it.result.as_deref().map_err(String::as_str))
                });
                found.is_some()
            },
        );
        found.unwrap().began - since
    }
}

pub fn failures(calls: &[Call]) -> Vec<&Call> {
    calls.iter().filter(|it| it.result.is_err()).collect()
}
