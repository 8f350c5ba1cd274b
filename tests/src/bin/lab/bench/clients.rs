//! The real clients of the outage table, and their servers. Each client asks for two things, so
//! that it uses a connection twice if it can.

use std::{path::Path, process::Command};

use breaker_tests::{Lab, ORIGIN, Process, address, sh, succeed, until};
use tempfile::TempDir;

pub const PSQL: &str = "psql";
pub const CLIENTS: [&str; 8] = ["curl", "git", "pip", "npm", "cargo", "Go", "JVM", PSQL];

const GO: &str = r#"package main
import ("io"; "log"; "net/http"; "os")
func main() {
    for _, url := range os.Args[1:] {
        reply, err := http.Get(url)
        if err == nil { _, err = io.ReadAll(reply.Body) }
        if err != nil { log.Fatal(err) }
    }
}"#;
const JAVA: &str = "class Get { public static void main(String[] urls) throws Exception {
    for (var url : urls) try (var body = java.net.URI.create(url).toURL().openStream()) { body.readAllBytes(); } } }";
const TWO_URLS: &str = "$URL/index/config.json $URL/index/de/mo/demo";
const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// A folder with the two programs, and an empty database.
pub fn build() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("get.go"), GO).unwrap();
    std::fs::write(folder.path().join("Get.java"), JAVA).unwrap();
    let script = format!(
        "chmod 777 .; GOCACHE=$PWD/cache go build get.go; javac Get.java
         {AS_NOBODY} {}/initdb --no-sync --auth trust --username app database
         echo 'host all all all trust' >> database/pg_hba.conf",
        postgres_programs()
    );
    succeed(Command::new("sh").args(["-ec", &script]).current_dir(folder.path()));
    folder
}

fn postgres_programs() -> String {
    sh("ls -d /usr/lib/postgresql/*/bin | tail -1").trim().into()
}

/// The server that `client` speaks to.
pub fn serve(lab: &Lab, client: &str, at: &str, programs: &Path) -> Process {
    if client != PSQL {
        let root = lab.packages();
        return lab.nginx(at, &format!("server {{ listen {at}; sendfile off; root {root:?}; try_files $uri $uri/index.html =404; }}"));
    }
    let (ip, port, data) = (address(at).ip(), address(at).port(), lab.path("database"));
    let script = format!(
        "cp -a {programs:?}/database {data:?}
         exec {AS_NOBODY} {}/postgres -D {data:?} -h {ip} -p {port} -k '' -c shared_buffers=1MB -c dynamic_shared_memory_type=mmap",
        postgres_programs()
    );
    let server = Process::quiet(Lab::command_in(&lab.cgroup, "sh").args(["-ec", &script]));
    let mut is_ready = Command::new("pg_isready");
    is_ready.args(["-q", "-h", &ip.to_string(), "-p", &port.to_string()]);
    until("the database is ready", || is_ready.status().unwrap().success());
    server
}

/// Has `env`, however it is wrapped, run the client.
pub fn fetch(lab: &Lab, env: Command, client: &str, url: &str, programs: &Path) -> Command {
    let script = match client {
        "curl" => format!("curl --fail --fail-early --silent {TWO_URLS}"),
        "npm" => {
            "npm install --no-audit --no-fund --no-update-notifier --registry $URL demo".into()
        }
        "Go" => format!("{programs:?}/get {TWO_URLS}"),
        "JVM" => format!("java -cp {programs:?} Get {TWO_URLS}"),
        PSQL => format!(
            "psql -h {ORIGIN} -U app postgres -v ON_ERROR_STOP=1 -c \"select 'answer'\" -c 'select 2'"
        ),
        _ => return lab.fetch(env, client, url, ""),
    };
    lab.in_new_home(env, &script, url)
}
