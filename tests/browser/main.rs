//! The dashboard, in a real browser. The screenshots go to `target/screenshots`.

mod cluster;
mod controls;
mod driver;
mod stale;
mod telling;

use breaker_tests::{Lab, Server};

const PAGE: &str = "http://127.0.0.1:9464/";
const REGISTRY: &str = "192.0.2.10:80";
const DATABASE: &str = "192.0.2.12:5432";
const TOKEN: &str = "0123456789abcdef";
const CONFIG: &str = r#"
[admin]
token_file = "token"
[upstreams.pypi]
listen = "127.0.0.1:4000"
endpoints = ["http://pypi.example.com"]
fallback = ["http://mirror.example.com"]
[upstreams.postgres]
endpoints = ["db.example.com:5432"]
[circuit_breaker]
enabled = true
failure_threshold = 3
reset_timeout = 30
"#;

/// A lab with the names and the servers of [`CONFIG`].
fn lab() -> ([Server; 3], Lab) {
    let lab = Lab::new();
    let hosts = "127.0.0.1 localhost\n192.0.2.10 pypi.example.com\n192.0.2.11 mirror.example.com\n192.0.2.12 db.example.com\n";
    lab.write("hosts", hosts);
    lab.write("token", TOKEN);
    ([REGISTRY, "192.0.2.11:80", DATABASE].map(Server::start), lab)
}
