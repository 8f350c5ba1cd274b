//! `kubectl breaker`

use std::{
    io,
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use breaker_tests::{Dial, Host, PROXY, Raw, assert_contains};
use serde_json::json;

use crate::{
    cluster::{AGENT, Cluster, SERVER, SLEEP, enforcing, eventually},
    load::{Load, now},
};

#[test]
fn a_hold_reaches_every_node_outlasts_restarts_and_needs_a_right() {
    let mut cluster = Cluster::start();
    let mut values = enforcing();
    values["config"]["upstreams"] = json!({"web": {"endpoints": [SERVER]}});
    cluster.install(&values);
    assert_contains!(cluster.sh("kubectl breaker status"), "Guarding nothing: node1");
    assert_contains!(cluster.attempt("kubectl breaker force open wbe"), "wbe");
    cluster.sh("kubectl breaker force open web --reason 'a drill'");

    cluster.add_node();
    cluster.await_agents();
    let clients =
        [("one", 1), ("two", 2)].map(|(name, node)| Load::start(&cluster, name, node, SERVER));
    let longest = |since, wanted: fn(Result<&str, &str>) -> bool| {
        clients.iter().map(|it| it.first(since, wanted)).fold(0.0, f64::max)
    };
    longest(now(), |it| it == Err("refused"));
    eventually("the status has both nodes and both pods", || {
        let fleet = cluster.fleet();
        fleet["down"][0]["nodes"] == json!(["node1", "node2"])
            && fleet["callers"].as_array().unwrap().len() >= 2
    });
    let status = cluster.sh("kubectl breaker status");
    println!("{status}");
    for part in ["a drill", "admin", "2 of 2", "default/one", "default/two"] {
        assert_contains!(status, part);
    }

    cluster.sh(
        "kubectl create serviceaccount on-call
         cp $KUBECONFIG $HOME/on-call
         kubectl --kubeconfig $HOME/on-call config set-credentials admin --token $(kubectl create token on-call)",
    );
    let on_call = "kubectl breaker --kubeconfig $HOME/on-call -n breaker";
    assert_contains!(cluster.attempt(&format!("{on_call} pause")), "forbidden");
    cluster.sh("kubectl create -n breaker rolebinding on-call --role breaker-agent-operator --serviceaccount default:on-call");
    eventually("the right is granted", || {
        cluster.attempt(&format!("{on_call} status")).contains("2 of 2 agents")
    });
    // The fleet's pause beats what a team has chosen.
    cluster.sh("kubectl annotate namespace default breaker-agent/mode=enforce");
    let paused = now();
    cluster.sh(&format!("{on_call} pause --for 1h"));
    let waited = longest(paused, |it| it.is_ok());
    println!("the pause held on both nodes after {waited:.2} s");
    assert!(waited < 10.0);

    cluster.sh(&format!("kubectl rollout restart {AGENT}"));
    cluster.await_agents();
    let restarted = now();
    for client in &clients {
        assert_eq!(client.tally(paused + waited..restarted + 2.0).get("refused"), None);
    }
    assert_eq!(cluster.fleet()["modes"], json!({"paused": ["node1", "node2"]}));
    assert_contains!(cluster.sh("kubectl breaker status"), "default:on-call");

    let report = cluster.json("kubectl breaker report --json");
    let rows = Vec::from_iter(
        report["upstreams"].as_array().unwrap().iter().filter(|row| row["name"] == "web"),
    );
    assert!(rows.len() == 1 && rows[0]["held"].as_u64() > Some(0), "{report}");
    let events = cluster.sh("kubectl breaker events");
    assert!(["node1  ", "node2  "].iter().all(|node| events.contains(node)), "{events}");
    cluster.sh("kubectl breaker resume");
    longest(now(), |it| it == Err("refused"));
    cluster.sh("kubectl breaker reset web");
    longest(now(), |it| it.is_ok());
    assert_eq!(cluster.fleet()["holds"], json!([]));

    cluster.nodes[1].filter_at("forward", "tcp dport 9464 drop");
    let status = cluster.sh("kubectl breaker status");
    assert_contains!(status, "1 of 2 agents answered");
    assert_contains!(status, "No answer from node2");
}

#[test]
fn holds_that_cannot_be_read_pause_the_fleet_until_it_is_resumed() {
    let cluster = Cluster::start();
    cluster.install(&enforcing());
    cluster.start_pods(&[json!({"name": "a"})], SLEEP);
    cluster.sh("kubectl breaker pause");
    cluster.sh("kubectl get -n breaker configmap breaker-agent-holds -o json | sed s/paused/dozing/ | kubectl replace -f -");
    eventually("the agent says so", || cluster.fleet()["problems"].as_array().unwrap().len() >= 2);
    assert_eq!(cluster.status(AGENT)["enforcing"], false);
    assert_contains!(cluster.attempt("kubectl breaker pause"), "`resume` empties it");
    cluster.sh("kubectl breaker resume");
    eventually("it enforces", || cluster.status(AGENT)["enforcing"] == true);
    assert_eq!(cluster.dial("a", SERVER), Dial::Connected);

    // The plugin reaches the API server through a proxy too, and with an OIDC token that is still valid.
    let tunnels = Host::of_process(&cluster.pid()).run(start_proxy);
    let claims = URL_SAFE_NO_PAD.encode(json!({"exp": 9_999_999_999_u64}).to_string());
    cluster.sh(&format!(
        "cp $KUBECONFIG $HOME/proxied; cp $KUBECONFIG $HOME/oidc; cp $KUBECONFIG $HOME/remote
         kubectl --kubeconfig $HOME/proxied config set-cluster node --proxy-url http://{PROXY}
         kubectl --kubeconfig $HOME/remote config set-cluster node --server https://10.77.0.1:6443
         kubectl --kubeconfig $HOME/oidc config unset users.admin.token
         kubectl --kubeconfig $HOME/oidc config set-credentials admin --auth-provider oidc --auth-provider-arg id-token=e30.{claims}.e30"
    ));
    for way in [
        "KUBECONFIG=$HOME/proxied".into(),
        format!("KUBECONFIG=$HOME/remote HTTPS_PROXY=http://{PROXY}"),
    ] {
        tunnels.store(0, Relaxed);
        assert_contains!(
            cluster.sh(&format!("{way} kubectl breaker status")),
            "1 of 1 agent answered"
        );
        assert!(tunnels.load(Relaxed) > 0, "{way}");
    }
    // This cluster has no OIDC issuer, so it is the server that turns the token away.
    assert_contains!(
        cluster.attempt("kubectl breaker --kubeconfig $HOME/oidc status"),
        "Unauthorized"
    );
}

/// A forward proxy whose every tunnel leads to the API server. Returns their count.
fn start_proxy() -> Arc<AtomicUsize> {
    let (listener, tunnels) = (TcpListener::bind(PROXY).unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = tunnels.clone();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten().map(Raw::over) {
            assert_contains!(client.read_head(), "CONNECT ");
            counted.fetch_add(1, Relaxed);
            client.write("HTTP/1.1 200 OK\r\n\r\n");
            let server = TcpStream::connect("127.0.0.1:6443").unwrap();
            for (from, to) in [(&client.0, &server), (&server, &client.0)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    tunnels
}
