//! Real package managers under `exec --mirror`, against mirrors whose URLs have different paths.
//!
//! On a healthy day a job has to leave the same files and make the same requests as with the tool's
//! variable set by hand. On a bad one it has to pass.

use std::fs;

use breaker_tests::*;
use nix::sys::signal::Signal;

const FIRST: &str = "192.0.2.10:80";
const SITES: [&str; 2] = ["http://a.example.com/one", "http://b.example.com/repo/two"];
/// It wants `ci:p&a=ss`, or the Bearer token `token`.
const PRIVATE: &str = "c.example.com/private";

/// Adds Go's, Maven's and conda's packages to the registry, and what Yarn and uv need of an index.
const MORE_PACKAGES: &str = r#"
mkdir -p example.com/demo@v1.0.0 www/example.com/demo/@v www/com/example/demo/1 www/main/noarch info
echo 'module example.com/demo' | tee example.com/demo@v1.0.0/go.mod > www/example.com/demo/@v/v1.0.0.mod
echo '{"Version": "v1.0.0"}' > www/example.com/demo/@v/v1.0.0.info
python3 -c 'import zipfile; zipfile.ZipFile("www/example.com/demo/@v/v1.0.0.zip", "w").write("example.com/demo@v1.0.0/go.mod")'

pom=www/com/example/demo/1/demo-1.pom
echo '<project><modelVersion>4.0.0</modelVersion><groupId>com.example</groupId><artifactId>demo</artifactId>
  <version>1</version><packaging>pom</packaging></project>' > $pom
sha1sum $pom | cut -c1-40 > $pom.sha1

record='"name": "demo", "version": "1", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"'
echo "{$record}" > info/index.json; echo demo.py > info/files
tar -cjf www/main/noarch/demo-1-0.tar.bz2 info demo.py
size=$(stat -c %s www/main/noarch/demo-1-0.tar.bz2)
echo "{\"packages\": {\"demo-1-0.tar.bz2\": {$record, \"size\": $size}}}" > www/main/noarch/repodata.json

sum=$(sha1sum www/demo/-/demo-1.0.0.tgz | cut -c1-40)
sed -i "s/\"tarball\"/\"shasum\": \"$sum\", &/" www/demo/index.html
sed -i 's/"versions"/"time": {"1.0.0": "2020-01-01T00:00:00Z"}, &/' www/demo/index.html
echo '<!doctype html><a href="../../files/demo-1.0-py3-none-any.whl">demo-1.0-py3-none-any.whl</a>' > www/simple/demo/index.html
"#;

/// Keeps the tools from asking other hosts, and from waiting long for one that fails.
const QUIET: &str = "
export PIP_CONFIG_FILE=/dev/null PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_RETRIES=0 UV_HTTP_RETRIES=0
export PIP_TRUSTED_HOST='a.example.com b.example.com c.example.com' CARGO_NET_RETRY=0
export npm_config_audit=false npm_config_update_notifier=false npm_config_fetch_retries=0
export YARN_ENABLE_TELEMETRY=0 YARN_HTTP_RETRY=0 GONOSUMDB=example.com GOFLAGS=-modcacherw
export CONDA_REMOTE_MAX_RETRIES=0 CONDA_NUMBER_CHANNEL_NOTICES=0 CONDA_PKGS_DIRS=$HOME/pkgs
export MAVEN_OPTS=\"-Duser.home=$HOME -XX:TieredStopAtLevel=1\"";
/// These hold the time of the run.
const DATED: &str = "modules.yaml|workspace-state|install-state|conda-meta";
const PACKAGE_JSON: &str = r#"echo '{"dependencies": {"demo": "1.0.0"}}' > package.json"#;

struct Tool<'a> {
    /// What `--mirror` calls it.
    name: &'a str,
    /// Its URL, where `SITE` stands for a mirror's.
    url: &'a str,
    /// What a user would do without us, with that URL in `$URL`.
    by_hand: &'a str,
    script: &'a str,
}

struct Mirrors {
    lab: Lab,
    first: Process,
    _others: Process,
}

impl Mirrors {
    /// As real ones do, each links to its files by its own name.
    fn new() -> Self {
        let lab = Lab::new();
        lab.write("hosts", "192.0.2.10 a.example.com\n192.0.2.11 b.example.com c.example.com\n");
        let (root, log, dead) = (lab.packages(), lab.path("requests"), lab.path("dead"));
        sh(&format!("cd {:?}\n{MORE_PACKAGES}", lab.path("")));
        let server = |at: &str, site: &str, guard: &str| {
            let site = site.trim_start_matches("http://");
            let (host, path) = site.split_at(site.find('/').unwrap());
            format!(
                "server {{ listen {at}; server_name {host}; root {root:?}; access_log {log:?} brief; {guard}
                   if ($request_method = PUT) {{ return 201 '{{}}'; }}
                   location / {{ return 404; }}
                   location {path}/ {{ rewrite ^{path}(/.*[^/])/?$ $1 break; try_files $uri $uri/index.html =404;
                     sub_filter_types text/plain; sub_filter {ORIGIN} {site}; }} }}"
            )
        };
        let common = "log_format brief '$host $request $status $http_authorization';
            types { text/html html; text/plain json; } default_type application/octet-stream;";
        let dying = format!("if (-f {dead:?}) {{ return 503; }}");
        let first = lab.nginx(FIRST, &(common.to_owned() + &server(FIRST, SITES[0], &dying)));
        let login = "add_header WWW-Authenticate 'Basic realm=\"private\"' always;
            if ($http_authorization !~ '^(Basic Y2k6cCZhPXNz|Bearer token)$') { return 401; }";
        let at = "192.0.2.11:80";
        let others = [common.into(), server(at, SITES[1], ""), server(at, PRIVATE, login)];
        Self { first, _others: lab.nginx(at, &others.concat()), lab }
    }

    /// Runs `line` in an empty project, with an empty home, no settings, and the agent as `$AGENT`.
    /// Returns the project's files with their digests, and the mirrors' requests.
    fn job(&self, line: &str) -> (String, Vec<String>) {
        let lab = &self.lab;
        lab.write("requests", "");
        let script = format!(
            "rm -rf home project; mkdir home project; export HOME=$PWD/home; cd project{QUIET}
             {{ {line}\n}} >&2; find . -type f | grep -Ev '{DATED}' | sort | xargs -r sha256sum"
        );
        let mut command = lab.guarded("env");
        command.arg("-i").arg(format!("PATH={}:{}", variable("PATH"), variable("TOOLS")));
        command.args(
            ["NPM_11", "CLASSIC_YARN", "MODERN_YARN"]
                .map(|name| format!("{name}={}", variable(name))),
        );
        command
            .arg(concat!("CARGO=", env!("CARGO")))
            .arg(format!("AGENT={}", lab.binary.display()));
        let files = succeed(command.args(["sh", "-ec", &script]).current_dir(lab.path("")));
        let log = fs::read_to_string(lab.path("requests")).unwrap();
        let mut requests: Vec<_> = log.lines().map(String::from).collect();
        requests.sort();
        (files, requests)
    }

    /// The same for a tool's script under `exec`, with `before` at the start of the job.
    fn guarded(&self, tool: &Tool, sites: &[&str], before: &str) -> (String, Vec<String>) {
        self.lab.write("script", tool.script);
        let urls = Vec::from_iter(sites.iter().map(|site| tool.url.replace("SITE", site)));
        self.job(&format!(
            "export TOKEN='p&a=ss'
             $AGENT exec --retry 1 --mirror '{}={}' -- sh -ec '{before} find . -mindepth 1 -delete; . ../script'",
            tool.name,
            urls.join(",")
        ))
    }

    fn is_unchanged_on_a_healthy_day_and_rescued_on_a_bad_one(&self, tool: &Tool) {
        self.lab.write("script", tool.script);
        let url = tool.url.replace("SITE", SITES[0]);
        let (files, requests) = self.job(&format!("URL={url}; {}; sh -e ../script", tool.by_hand));
        assert!(!files.is_empty() && !requests.is_empty());
        let (our_files, mut ours) = self.guarded(tool, &SITES, "");
        // A loaded machine may be slow enough for the second mirror to be asked too.
        let asks = |site: &str| {
            let path = tool.url.replace("SITE", site).splitn(4, '/').nth(3).unwrap().to_owned();
            format!(" GET /{}/ ", path.trim_end_matches('/'))
        };
        ours.retain(|request| !request.contains(&asks(SITES[1])));
        ours.remove(ours.iter().position(|request| request.contains(&asks(SITES[0]))).unwrap());
        assert_eq!((our_files, ours), (files, requests));

        let is_rescued = |before: &str| {
            let (_, requests) = self.guarded(tool, &SITES, before);
            let is_download = |line: &String| line.starts_with("b.") && line.contains(" 200 ");
            assert!(requests.iter().any(is_download), "{requests:?}");
        };
        self.lab.black_hole(FIRST);
        is_rescued("");
        self.lab.heal(FIRST);
        self.first.signal(Signal::SIGSTOP);
        is_rescued("");
        self.first.signal(Signal::SIGCONT);
        is_rescued("touch ../dead;");
    }

    fn takes_credentials_from_the_url(&self, tool: &Tool) {
        let (_, requests) = self.guarded(tool, &[&format!("http://ci:${{TOKEN}}@{PRIVATE}")], "");
        assert!(requests.iter().any(|line| line.contains(" 200 Basic ")), "{requests:?}");
    }
}

fn works_with_mirrors(tool: Tool) {
    let mirrors = Mirrors::new();
    mirrors.takes_credentials_from_the_url(&tool);
    mirrors.is_unchanged_on_a_healthy_day_and_rescued_on_a_bad_one(&tool);
}

fn works_with_an_npm_mirror(by_hand: &str, install: &str) {
    let script = &format!("{PACKAGE_JSON}; {install}");
    works_with_mirrors(Tool { name: "npm", url: "SITE/", by_hand, script });
}

#[test]
fn pip_installs() {
    works_with_mirrors(Tool {
        name: "pip",
        url: "SITE/simple",
        by_hand: "export PIP_INDEX_URL=$URL",
        script: "pip3 install --no-compile --target . demo",
    });
}

/// The other tests have their first mirror die in mid-job by answering with errors.
#[test]
fn pip_installs_when_its_mirror_hangs_or_goes_dark_in_mid_job() {
    let mirrors = Mirrors::new();
    let script = "pip3 install --timeout 2 --no-compile --target . demo";
    let pip = Tool { name: "pip", url: "SITE/simple", by_hand: "", script };
    let rule = "chain c { type filter hook input priority 0; ip daddr 192.0.2.10 drop; }";
    mirrors.lab.write("dark", format!("table inet dark {{\n{rule}\n}}"));
    for death in [format!("kill -STOP {};", mirrors.first.id()), "nft -f ../dark;".into()] {
        let (files, requests) = mirrors.guarded(&pip, &SITES, &death);
        assert_contains!(files, "demo.py");
        assert!(requests[0].starts_with("a."), "the first mirror worked at the start");
        mirrors.first.signal(Signal::SIGCONT);
    }
}

#[test]
fn uv_adds_a_dependency_and_syncs_its_lockfile_from_elsewhere() {
    works_with_mirrors(Tool {
        name: "uv",
        url: "SITE/simple",
        by_hand: "export UV_DEFAULT_INDEX=$URL",
        script: "export UV_PROJECT_ENVIRONMENT=$HOME/venv; uv init --bare --name app app
            uv add --directory app demo; uv sync --locked --project app",
    });
}

#[test]
fn npm_installs() {
    works_with_an_npm_mirror("export npm_config_registry=$URL", "npm install");
}

#[test]
fn pnpm_installs() {
    works_with_an_npm_mirror("export npm_config_registry=$URL", "pnpm install");
}

#[test]
fn yarn_1_installs() {
    works_with_mirrors(Tool {
        name: "yarn",
        url: "SITE/",
        by_hand: "export npm_config_registry=$URL",
        script: &format!("{PACKAGE_JSON}; node $CLASSIC_YARN install"),
    });
}

#[test]
fn yarn_4_installs() {
    works_with_an_npm_mirror(
        "export YARN_NPM_REGISTRY_SERVER=$URL YARN_UNSAFE_HTTP_WHITELIST=a.example.com",
        "touch yarn.lock; node $MODERN_YARN install",
    );
}

/// Go refuses to send credentials over plain HTTP.
#[test]
fn go_downloads_a_module() {
    Mirrors::new().is_unchanged_on_a_healthy_day_and_rescued_on_a_bad_one(&Tool {
        name: "go",
        url: "SITE",
        by_hand: "export GOPROXY=$URL",
        script: "go mod init app; go mod download example.com/demo@v1.0.0",
    });
}

#[test]
fn conda_makes_an_environment() {
    works_with_mirrors(Tool {
        name: "conda",
        url: "SITE",
        by_hand: "export CONDA_CHANNEL_ALIAS=$URL",
        script: "conda create --yes --quiet --prefix ./env --override-channels --channel main demo",
    });
}

#[test]
fn maven_resolves_a_parent() {
    works_with_mirrors(Tool {
        name: "maven",
        url: "SITE",
        by_hand: "mkdir ~/.m2; echo \"<settings><mirrors><mirror><id>m</id><mirrorOf>central</mirrorOf>
            <url>$URL</url></mirror></mirrors></settings>\" > ~/.m2/settings.xml",
        script: "echo '<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId><parent>
            <groupId>com.example</groupId><artifactId>demo</artifactId><version>1</version></parent></project>' > pom.xml
            mvn --batch-mode validate",
    });
}

/// cargo needs a line in its config, which then takes the URL from a variable.
#[test]
fn cargo_fetches_from_the_registry_that_its_config_names() {
    Mirrors::new().is_unchanged_on_a_healthy_day_and_rescued_on_a_bad_one(&Tool {
        name: "CARGO_REGISTRIES_MIRROR_INDEX",
        url: "sparse+SITE/index/",
        by_hand: "export CARGO_REGISTRIES_MIRROR_INDEX=$URL",
        script: r#"mkdir src .cargo; touch src/lib.rs
            printf '[package]\nname = "app"\nedition = "2021"\n[dependencies]\ndemo = "1"\n' > Cargo.toml
            printf '[source.crates-io]\nreplace-with = "mirror"\n' > .cargo/config.toml
            RUSTC=${CARGO%/*}/rustc $CARGO fetch"#,
    });
}

#[test]
fn npm_installs_and_publishes_with_the_users_own_bearer_token() {
    let (_, requests) = Mirrors::new().job(&format!(
        r#"echo //{PRIVATE}/:_authToken=token > ~/.npmrc; echo '{{"name": "app", "version": "1.0.0"}}' > package.json
           $AGENT exec --mirror npm=http://{PRIVATE}/,{} -- sh -ec 'npm install demo; npm publish'"#,
        SITES[1]
    ));
    assert_contains!(requests.join("\n"), "demo-1.0.0.tgz HTTP/1.1 200 Bearer token");
    assert_contains!(requests.join("\n"), "PUT /private/app HTTP/1.1 201 Bearer token");
}

#[test]
fn npm_ci_gets_past_the_dead_mirror_that_its_lockfile_names() {
    let mirrors = Mirrors::new();
    let config = mirrors.lab.write("npm.toml", Lab::proxied(&SITES, "", ""));
    let ci = "npm ci --prefix app --cache $(mktemp -d -p ~)";
    // Only a recent npm can move a link to another path.
    mirrors.job(&format!(
        "mkdir app; cd app; {PACKAGE_JSON}; npm install --registry {}; cd ..; cp app/package-lock.json locked
         grep a.example.com/one locked; touch ../dead
         $AGENT exec --mirror npm={} -- node $NPM_11 {}
         $AGENT exec --config {config:?} -- {ci} --registry http://{PROXY} --replace-registry-host always
         cmp locked app/package-lock.json",
        SITES[0],
        SITES.join(","),
        ci.trim_start_matches("npm "),
    ));
}
