//! Holds that version 0.1.0 has stored still open, and mean the same. That version wrote the files in
//! `stored/`, so they are never edited. The test of its job report is beside that type, in `api`.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    os::unix::process::CommandExt,
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

const BINARY: &str = env!("CARGO_BIN_EXE_breaker-agent");

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// These fields of each item.
fn columns(items: &Value, fields: &[&str]) -> Value {
    let row = |item: &Value| Value::from_iter(fields.iter().map(|field| item[field].clone()));
    items.as_array().unwrap().iter().map(row).collect()
}

/// The file has a hold on `web`, which was then reset on its second endpoint, and one on an address.
#[test]
fn a_state_file_of_version_1_holds_what_it_held() {
    let folder = tempfile::tempdir().unwrap();
    let config = "[kernel]\ncgroup = 'off'\n\
        [admin]\nlisten = 'off'\nsocket = 'admin.sock'\nstate_file = 'state.json'\n\
        [upstreams.web]\nendpoints = ['192.0.2.10:80', '192.0.2.11:80']";
    fs::write(folder.path().join("breaker.toml"), config).unwrap();
    fs::write(folder.path().join("state.json"), include_str!("stored/state.json")).unwrap();
    let agent = |arguments: &[&str]| {
        let mut command = Command::new(BINARY);
        command
            .args(arguments)
            .env_clear()
            .env("BREAKER_CONFIG", folder.path().join("breaker.toml"));
        command
    };
    let (_agent, started) = (Running(agent(&["run"]).spawn().unwrap()), Instant::now());
    let status: Value = loop {
        let output = agent(&["status", "--json"]).output().unwrap();
        if output.status.success() {
            break serde_json::from_slice(&output.stdout).unwrap();
        }
        assert!(started.elapsed() < Duration::from_secs(60), "{output:?}");
        thread::sleep(Duration::from_millis(50));
    };
    // The file's third hold is a pause that ends by the wall clock.
    let holds = columns(&status["holds"], &["state", "target", "reason", "by"]);
    assert_eq!(holds[0], json!(["open", "web", "retired", "on-call"]));
    assert_eq!(holds[1], json!(["open", "192.0.2.12:80", null, "on-call"]));
    assert_eq!(
        columns(&status["upstreams"][0]["endpoints"], &["forced"]),
        json!([[true], [false]])
    );
    assert_eq!(
        columns(&status["discovered"], &["address", "forced"]),
        json!([["192.0.2.12:80", true]])
    );
    assert_eq!(status["problems"], json!([]));
}

/// Stands in for an API server that has one DaemonSet with no pods, and its ConfigMap of holds.
fn serve_cluster(listener: &TcpListener, holds: &str) {
    for mut stream in listener.incoming().map(Result::unwrap) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        let set = json!({"name": "agent", "namespace": "breaker", "annotations": {"breaker-agent/holds": "holds"}});
        let body = if head.contains("/daemonsets") {
            json!({"metadata": {}, "items": [{"metadata": set}]})
        } else if head.contains("/configmaps/holds") {
            json!({"metadata": {}, "data": {"holds.json": holds}})
        } else {
            json!({"metadata": {}, "items": []})
        };
        _ = write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}");
    }
}

#[test]
fn a_fleets_holds_of_version_1_are_in_force() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || serve_cluster(&listener, include_str!("stored/fleet-holds.json")));
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let access = json!({
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": server}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
    });
    fs::write(&kubeconfig, access.to_string()).unwrap();
    let mut plugin = Command::new(BINARY);
    plugin
        .arg0("kubectl-breaker")
        .args(["status", "--json", "--kubeconfig"])
        .arg(kubeconfig.path());
    let output = plugin.env_clear().output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let fleet: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        columns(&fleet["holds"], &["state", "target", "reason", "ends_in_ms"]),
        json!([
            ["open", "web", "retired", null],
            ["closed", "192.0.2.12:80", null, null],
            ["paused", null, "false alarm", null]
        ])
    );
}
