//! Clients that lean on uploads, redirects and HTTP/2.

use std::{fs, process::Stdio};

use breaker_tests::*;

const UPSTREAM: &str = "192.0.2.10:5000";

#[test]
fn skopeo_pushes_an_image_and_pulls_it_back() {
    let lab = Lab::new();
    let storage = lab.path("storage");
    let config = format!(
        "{{version: 0.1, http: {{addr: '{UPSTREAM}'}}, storage: {{filesystem: {{rootdirectory: {storage:?}}}}}}}"
    );
    let mut registry = Lab::command_in(&lab.cgroup, "docker-registry");
    registry
        .arg("serve")
        .arg(lab.write("registry.yaml", config))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let _registry = Process::serve(&mut registry, UPSTREAM);
    let agent = lab.agent(&Lab::proxied(&[&format!("http://{UPSTREAM}")], "", ""));
    // Only the agent may reach the registry, so a Location that named it would fail the push.
    sh(
        "nft 'table inet only { chain c { type filter hook output priority 0; tcp dport 5000 meta skgid 65533 reject; }; }'",
    );

    lab.write("content", pattern(20 << 20).collect::<Vec<_>>().concat());
    let copy = "setpriv --regid 65533 --clear-groups skopeo --insecure-policy copy --src-tls-verify=false --dest-tls-verify=false";
    let script = format!(
        "tar -czf layer.tgz content; {copy} tarball:layer.tgz docker://{PROXY}/demo:1; {copy} docker://{PROXY}/demo:1 dir:pulled
         sha256sum layer.tgz"
    );
    let output = succeed(lab.guarded("sh").args(["-ec", &script]).current_dir(lab.path("")));
    let digest = &output.lines().last().unwrap()[..64];
    assert!(
        fs::read(lab.path("pulled").join(digest)).unwrap()
            == fs::read(lab.path("layer.tgz")).unwrap()
    );
    assert_eq!(agent.state(0), "closed");
}

#[test]
fn h2load_meets_no_error() {
    for upstream in ["", "http2 = true"] {
        let lab = Lab::new();
        let server = Server::start(UPSTREAM);
        let _agent = lab.agent(&Lab::proxied(&[&server.url], "", upstream));
        let url = format!("http://{PROXY}/bytes/3000");
        let report = succeed(lab.guarded("h2load").args(["-n5000", "-c4", "-m32", &url]));
        assert_contains!(report, "Application protocol: h2c");
        assert_contains!(report, "5000 succeeded, 0 failed, 0 errored, 0 timeout");
        assert_contains!(report, "5000 2xx");
    }
}
