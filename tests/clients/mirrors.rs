//! Package managers behind the proxy, with the settings that `docs/proxy.md` gives.

use std::fs;

use breaker_tests::*;

const FIRST: &str = "192.0.2.10:80";
const SECOND: &str = "192.0.2.11:443";

/// Each run is its client's first, on a new agent, which has yet to learn that a mirror is bad.
fn succeeds_with_one_bad_mirror(client: &str, settings: impl Fn(&Lab) -> String) {
    let lab = Lab::new();
    lab.write("hosts", format!("192.0.2.10 {ORIGIN}\n192.0.2.11 mirror.example.com\n"));
    let (root, authority) = (lab.packages(), Authority::new());
    let (certificate, key) = authority.issue("mirror.example.com");
    let pem = lab.write("mirror.pem", certificate + &key);
    lab.write("ca.pem", authority.pem());
    let _first = lab.nginx(FIRST, &format!("server {{ listen {FIRST}; return 502; }}"));
    let tls = format!("ssl_certificate {pem:?}; ssl_certificate_key {pem:?};");
    let _second =
        lab.nginx(SECOND, &format!("server {{ listen {SECOND} ssl http2; {tls} root {root:?}; }}"));
    let config = Lab::proxied(
        &[&format!("http://{ORIGIN}"), "https://mirror.example.com"],
        "",
        "ca_file = 'ca.pem'",
    );

    let fetch_despite = |class: &str| {
        let agent = lab.agent(&config);
        succeed(&mut lab.fetch(
            lab.guarded("env"),
            client,
            &format!("http://{PROXY}"),
            &settings(&lab),
        ));
        assert!(
            agent.metric("breaker_outcomes_total", &[class]) > 0.0,
            "it never met the bad mirror"
        );
    };
    lab.black_hole(FIRST);
    fetch_despite("class=timeout");
    lab.heal(FIRST);
    fetch_despite("class=http_5xx");
}

#[test]
fn pip_installs_a_wheel() {
    succeeds_with_one_bad_mirror("pip", |_| "PIP_RETRIES=0".into());
}

#[test]
fn npm_ci_takes_its_lockfiles_absolute_links_to_the_proxy() {
    succeeds_with_one_bad_mirror("npm", |_| "npm_config_fetch_retries=0".into());
}

#[test]
fn cargo_takes_http_links_to_the_bad_mirror_through_the_proxy() {
    succeeds_with_one_bad_mirror("cargo", |_| {
        format!("CARGO_NET_RETRY=0 CARGO_HTTP_PROXY={PROXY}")
    });
}

#[test]
fn cargo_follows_https_links_to_the_mirror_that_answered() {
    succeeds_with_one_bad_mirror("cargo", |lab| {
        fs::write(
            lab.path("www/index/config.json"),
            r#"{"dl": "https://mirror.example.com/crates"}"#,
        )
        .unwrap();
        format!("CARGO_NET_RETRY=0 CARGO_HTTP_CAINFO={}", lab.path("ca.pem").display())
    });
}

#[test]
fn git_clones() {
    succeeds_with_one_bad_mirror("git", |_| String::new());
}
