//! A folder that is a registry of one package for each real client, and the clients' commands.

use std::{path::PathBuf, process::Command};

use crate::{Lab, succeed};

/// As real indexes do, npm's lockfile and cargo's `dl` name the files by absolute links to here.
pub const ORIGIN: &str = "registry.example.com";

const MAKE: &str = r#"
mkdir -p www/simple/demo www/files www/demo/- www/index/de/mo www/crates/demo/1.0.0
mkdir -p demo-1.0.dist-info package demo-1.0.0/src repository

printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' > demo-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > demo-1.0.dist-info/WHEEL
touch demo.py demo-1.0.dist-info/RECORD
python3 -m zipfile -c www/files/demo-1.0-py3-none-any.whl demo.py demo-1.0.dist-info
echo '<!doctype html><a href="../../files/demo-1.0-py3-none-any.whl">demo</a>' > www/simple/demo/index.html

echo '{"name": "demo", "version": "1.0.0"}' > package/package.json
tar -czf www/demo/-/demo-1.0.0.tgz package
echo '{"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "demo", "version": "1.0.0",
  "dist": {"tarball": "http://'$ORIGIN'/demo/-/demo-1.0.0.tgz"}}}}' > www/demo/index.html

printf '[package]\nname = "demo"\nversion = "1.0.0"\n' > demo-1.0.0/Cargo.toml
touch demo-1.0.0/src/lib.rs
tar -czf www/crates/demo/1.0.0/download demo-1.0.0
sum=$(sha256sum www/crates/demo/1.0.0/download | cut -c1-64)
echo '{"name":"demo","vers":"1.0.0","deps":[],"features":{},"cksum":"'$sum'"}' > www/index/de/mo/demo
echo '{"dl": "http://'$ORIGIN'/crates"}' > www/index/config.json

git init -q repository
git -C repository -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m first
git clone -q --bare repository www/demo.git
git -C www/demo.git update-server-info
"#;

const NPM: &str = r#"
echo '{"dependencies": {"demo": "1.0.0"}}' > package.json
echo '{"lockfileVersion": 3, "packages": {"": {"dependencies": {"demo": "1.0.0"}}, "node_modules/demo":
  {"version": "1.0.0", "resolved": "https://'$ORIGIN'/demo/-/demo-1.0.0.tgz"}}}' > package-lock.json
npm ci --no-audit --no-fund --no-update-notifier --registry $URL --replace-registry-host always
test -e node_modules/demo/package.json
"#;

const CARGO: &str = r#"
mkdir src .cargo && touch src/lib.rs
printf '[package]\nname = "app"\nedition = "2021"\n[dependencies]\ndemo = "1"\n' > Cargo.toml
printf '[source.crates-io]\nreplace-with = "ours"\n[source.ours]\nregistry = "sparse+%s/index/"\n' $URL > .cargo/config.toml
RUSTC=${CARGO%/*}/rustc $CARGO fetch
test -e .cargo/registry/cache/*/demo-1.0.0.crate
"#;

const PIP: &str = "PIP_CONFIG_FILE=/dev/null pip3 install --disable-pip-version-check --target . \
    --index-url $URL/simple/ --trusted-host $ORIGIN demo && test -e demo.py";

/// Each client's name, and a script that fetches the package from `$URL` with its default timeouts.
pub const FETCHERS: [(&str, &str); 5] = [
    ("curl", "curl --fail --silent --show-error --remote-name $URL/index/config.json"),
    ("git", "git clone --quiet $URL/demo.git"),
    ("pip", PIP),
    ("cargo", CARGO),
    ("npm", NPM),
];

impl Lab {
    /// Makes the registry, and returns the folder to serve.
    pub fn packages(&self) -> PathBuf {
        succeed(&mut self.script(Command::new("env"), MAKE, ""));
        self.path("www")
    }

    /// Has `env`, however it is wrapped, run a client in a new home, with none of this user's settings.
    pub fn fetch(&self, env: Command, client: &str, url: &str, settings: &str) -> Command {
        let (_, script) = FETCHERS.iter().find(|(name, _)| *name == client).unwrap();
        self.in_new_home(env, &format!("export URL {settings}\n{script}"), url)
    }

    pub fn in_new_home(&self, env: Command, script: &str, url: &str) -> Command {
        self.script(env, &format!("cd $(mktemp -d -p .); export HOME=$PWD\n{script}"), url)
    }

    fn script(&self, mut env: Command, script: &str, url: &str) -> Command {
        let path = std::env::var("PATH").unwrap();
        env.args([
            "-i",
            &format!("PATH={path}"),
            &format!("ORIGIN={ORIGIN}"),
            &format!("URL={url}"),
        ]);
        env.args([concat!("CARGO=", env!("CARGO")), "sh", "-ec", script])
            .current_dir(self.path(""));
        env
    }
}
