//! Package managers with `exec --mirror`, against two mirrors whose URLs have different paths.

use breaker_tests::*;

const FIRST: &str = "192.0.2.10:80";
const SECOND: &str = "192.0.2.11:80";
const SITES: [&str; 2] = ["http://a.example.com/one", "http://b.example.com/repo/two"];

const GO_MODULE: &str = r#"
mkdir -p example.com/demo@v1.0.0 www/example.com/demo/@v
echo 'module example.com/demo' | tee example.com/demo@v1.0.0/go.mod > www/example.com/demo/@v/v1.0.0.mod
echo '{"Version": "v1.0.0"}' > www/example.com/demo/@v/v1.0.0.info
python3 -c 'import zipfile; zipfile.ZipFile("www/example.com/demo/@v/v1.0.0.zip", "w").write("example.com/demo@v1.0.0/go.mod")'
"#;
const NPM_INSTALL: &str = r#"echo '{"dependencies": {"demo": "1.0.0"}}' > package.json
npm install --no-audit --no-fund --no-update-notifier --fetch-retries 0"#;

/// As real ones do, each links to its tarballs by `X-Forwarded-Host`, or else by its own name.
fn mirrors() -> (Lab, Process) {
    let lab = Lab::new();
    lab.write("hosts", "192.0.2.10 a.example.com\n192.0.2.11 b.example.com\n");
    let root = lab.packages();
    sh(&format!("cd {:?}\n{GO_MODULE}", lab.path("")));
    let server = |at, path| {
        format!(
            "server {{ listen {at}; root {root:?}; location / {{ return 404; }}
               location {path}/ {{ rewrite ^{path}(/.*[^/])/?$ $1 break; try_files $uri $uri/index.html =404;
                 sub_filter_types *; sub_filter {ORIGIN} $site{path}; }} }}"
        )
    };
    let site = "map $http_x_forwarded_host $site { '' $host; default $http_x_forwarded_host; }";
    let nginx = lab
        .nginx(FIRST, &[site.into(), server(FIRST, "/one"), server(SECOND, "/repo/two")].concat());
    (lab, nginx)
}

/// Runs `script` with both mirrors healthy, and then with the first black-holed, which may cost it
/// one `connect_timeout`.
fn works_with_either_mirror(tool: &str, suffix: &str, script: &str) {
    let (lab, _nginx) = mirrors();
    let mirror = format!("{tool}={}", SITES.map(|site| format!("{site}{suffix}")).join(","));
    let timeouts = || {
        let exec = format!(
            "{:?} exec --mirror {mirror} --report ../out.json -- sh -ec \"$URL\"",
            lab.binary
        );
        succeed(&mut lab.in_new_home(
            lab.guarded("env"),
            &format!("{exec}; ! grep -r 127.0.0.1 *lock* go.*"),
            script,
        ));
        let report: serde_json::Value =
            serde_json::from_slice(&std::fs::read(lab.path("out.json")).unwrap()).unwrap();
        report["upstreams"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["failures"].as_u64().unwrap())
            .sum::<u64>()
    };
    assert_eq!(timeouts(), 0);
    lab.black_hole(FIRST);
    assert_eq!(timeouts(), 1);
}

#[test]
fn pip_follows_relative_links_out_of_either_index() {
    let pip = "PIP_CONFIG_FILE=/dev/null pip3 install --retries 0 --disable-pip-version-check --target . demo";
    works_with_either_mirror("pip", "/simple", &format!("{pip}; test -e demo.py"));
}

#[test]
fn npm_installs_and_its_lockfile_names_a_mirror() {
    works_with_either_mirror(
        "npm",
        "/",
        &format!("{NPM_INSTALL}; grep example.com package-lock.json"),
    );
}

#[test]
fn go_downloads_a_module() {
    let go = "go mod init app; GONOSUMDB=example.com GOFLAGS=-modcacherw go mod download example.com/demo@v1.0.0";
    works_with_either_mirror("go", "", go);
}

#[test]
fn npm_ci_gets_past_the_dead_mirror_that_its_lockfile_names() {
    let (lab, _nginx) = mirrors();
    let agent = &lab.binary;
    let config = lab.write("npm.toml", Lab::proxied(&SITES, "", ""));
    let ci = "npm ci --no-audit --no-fund --no-update-notifier --fetch-retries 0 --cache $(mktemp -d -p .)";
    let script = format!(
        "{NPM_INSTALL} --registry {}; grep a.example.com/one package-lock.json
         nft 'table inet t {{ chain c {{ type filter hook input priority 0; ip daddr 192.0.2.10 drop; }}; }}'
         {agent:?} exec --mirror npm={} -- {ci}
         {agent:?} exec --config {config:?} -- {ci} --registry http://{PROXY} --replace-registry-host always
         test -e node_modules/demo/package.json",
        SITES[0],
        SITES.join(","),
    );
    succeed(&mut lab.in_new_home(lab.guarded("env"), &script, ""));
}
