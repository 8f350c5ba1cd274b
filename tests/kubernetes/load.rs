//! A pod that makes 20 connections a second, and what became of them.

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

#[derive(Debug)]
pub struct Call {
    pub began: f64,
    /// The page, or else `hung` after 2 s, `refused`, or the client's error.
    pub result: Result<String, String>,
}

pub struct Load<'a> {
    name: &'a str,
    node: &'a Node,
}

impl<'a> Load<'a> {
    /// `node` counts from 1.
    pub fn start(cluster: &'a Cluster, name: &'a str, node: usize, target: &str) -> Self {
        let script = format!(
            "while sleep 0.048; do (read began _ </proc/uptime
             page=$(timeout 2 wget -q -O - http://{target}/ 2>&1); echo $began $? $page) 2>/dev/null & done"
        );
        cluster.start_pods_on(&format!("node{node}"), &[json!({"name": name})], &script);
        Self { name, node: &cluster.nodes[node - 1] }
    }

    /// It reads the pod's log on the node, so it needs no API server.
    fn calls(&self) -> Vec<Call> {
        let log = self.node.sh(&format!("cat /var/log/pods/default_{}_*/app/0.log", self.name));
        let call = |line: &str| {
            let fields: Vec<_> = line.split_once(" stdout F ")?.1.splitn(3, ' ').collect();
            let text = fields.get(2).copied().unwrap_or_default();
            let result = match *fields.get(1)? {
                "0" => Ok(text.into()),
                "143" => Err("hung".into()),
                _ if text.contains("Connection refused") => Err("refused".into()),
                _ => Err(text.into()),
            };
            Some(Call { began: fields[0].parse().unwrap(), result })
        };
        let mut calls: Vec<_> =
            log.split_inclusive('\n').filter_map(|it| call(it.strip_suffix('\n')?)).collect();
        calls.sort_by(|a, b| a.began.total_cmp(&b.began));
        calls
    }

    /// The calls that began in that time. It waits for their ends.
    pub fn during(&self, time: Range<f64>) -> Vec<Call> {
        std::thread::sleep(std::time::Duration::from_secs_f64((time.end + 2.2 - now()).max(0.0)));
        let calls: Vec<_> =
            self.calls().into_iter().filter(|it| time.contains(&it.began)).collect();
        assert!(
            calls.len() as f64 > (time.end - time.start) * 5.0,
            "the load has stalled: {calls:?}"
        );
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
        eventually(&format!("{} gets the result that is wanted", self.name), || {
            found = self.calls().into_iter().find(|it| {
                it.began >= since && wanted(it.result.as_deref().map_err(String::as_str))
            });
            found.is_some()
        });
        found.unwrap().began - since
    }
}

pub fn failures(calls: &[Call]) -> Vec<&Call> {
    calls.iter().filter(|it| it.result.is_err()).collect()
}
