//! Clients that lean on uploads, redirects and HTTP/2.

use std::{fs, path::Path, process::Stdio};

use breaker_tests::*;

const UPSTREAM: &str = "192.0.2.10:5000";

fn registry(lab: &Lab, address: &str, storage: &Path) -> Process {
    let config = format!(
        "{{version: 0.1, http: {{addr: '{address}'}}, storage: {{filesystem: {{rootdirectory: {storage:?}}}}}}}"
    );
    let mut registry = Lab::command_in(&lab.cgroup, "docker-registry");
    registry.arg("serve").arg(lab.write(&format!("{address}.yaml"), config));
    Process::serve(registry.stdout(Stdio::null()).stderr(Stdio::null()), address)
}

#[test]
fn skopeo_pushes_an_image_through_a_pool_and_pulls_it_back() {
    let (lab, pool) = (Lab::new(), [UPSTREAM, "192.0.2.11:5000"]);
    // They share their blobs, but each signs its upload sessions with a secret of its own.
    let _registries = pool.map(|address| registry(&lab, address, &lab.path("storage")));
    let [a, b] = pool.map(|address| format!("http://{address}"));
    let agent = lab.agent(&Lab::proxied(&[&a, &b], "", ""));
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
    for upstream in ["", "protocol = 'http2'"] {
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

/// nghttp2 checks what it receives against RFC 9113, and these options strain a server's framing.
#[test]
fn nghttp_gets_whole_answers_however_it_frames_its_requests() {
    let (lab, body) = (Lab::new(), "abc".repeat(100_000));
    let (server, file) = (Server::start(UPSTREAM), lab.write("body", &body));
    let agent = lab.agent(&Lab::proxied(&[&server.url], "", ""));
    let options = [
        "--no-dep",
        "--continuation",
        "--padding=255",
        "--window-bits=4 --connection-window-bits=4",
        "--header-table-size=0 --encoder-header-table-size=0",
        "--no-content-length --trailer=x-sum:1",
        "--expect-continue",
        "--multiply=300",
    ];
    for upstream in ["protocol = 'http1'", "protocol = 'http2'"] {
        agent.reload(&Lab::proxied(&[&server.url], "", upstream));
        for option in options {
            let mut nghttp = lab.guarded("nghttp");
            nghttp.args(option.split(' ')).args(["--timeout=20", "--data"]).arg(&file);
            let (_, output, errors) = run(nghttp.arg(format!("http://{PROXY}/digest")));
            let times = if option.contains("multiply") { 300 } else { 1 };
            assert!(
                output == digest(&body).repeat(times),
                "{upstream} {option}: {output:.200}{errors}"
            );
        }
    }
}
