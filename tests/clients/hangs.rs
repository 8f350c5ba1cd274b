//! Real clients with their default timeouts, under `exec` with no config. Left alone, each waits for
//! minutes on a connection that a NAT has dropped, or on a mirror that never answers.

use std::{process::Command, thread::sleep, time::Duration};

use breaker_tests::*;

const SERVER: &str = "192.0.2.10:80";
const DATABASE: &str = "192.0.2.10:5432";

/// Runs `script`, drops its connections to `target` once `is_ready`, and returns what it printed. It
/// has to fail at about the default `stall_timeout`.
fn fails_after_its_flow_is_dropped(
    lab: &Lab,
    target: &str,
    script: &str,
    is_ready: impl FnMut() -> bool,
) -> String {
    let mut env = lab.exec(None);
    env.arg("env");
    let mut job = Process::captured(&mut lab.in_new_home(env, script, &format!("http://{target}")));
    until_within(PATIENCE * 3, "the client is connected", is_ready);
    sleep(ms(1_000));
    Firewall::dropping_flows_to(target);
    let waited = until_within(Duration::from_secs(30), "the client ends", || job.has_ended());
    let output = job.finish();
    assert!(waited > ms(15_000) && !job.wait().success(), "after {waited:?}: {output}");
    output
}

fn download_fails(script: &str) -> String {
    let lab = Lab::new();
    Answering::Partly.serve_first(1, SERVER);
    let is_connected = || !sh(&format!("ss -Htn state established dst {SERVER}")).is_empty();
    fails_after_its_flow_is_dropped(&lab, SERVER, script, is_connected)
}

#[test]
fn curl_is_told_of_a_dropped_download() {
    assert_contains!(download_fails("curl -sSo file $URL"), "Connection timed out");
}

#[test]
fn git_is_told_of_a_dropped_download() {
    assert_contains!(download_fails("git clone $URL/demo.git"), "Connection timed out");
}

#[test]
fn nodes_fetch_is_told_of_a_dropped_download() {
    let script = "node -e 'fetch(process.argv[1]).then((reply) => reply.text())' $URL";
    assert_contains!(download_fails(script), "ETIMEDOUT");
}

#[test]
fn maven_is_told_of_a_dropped_download() {
    let mirror = "<mirror><id>lab</id><mirrorOf>*</mirrorOf><url>$URL</url></mirror>";
    let script = format!(
        "echo \"<settings><mirrors>{mirror}</mirrors></settings>\" > settings.xml
         mvn -B -s settings.xml -gs settings.xml -Dmaven.repo.local=repository com.example:demo:1:run"
    );
    assert_contains!(download_fails(&script), "timed out");
}

#[test]
fn psql_is_told_of_a_dropped_flow_in_a_query_and_between_two() {
    let sessions = [
        "-c '\\! touch ../ready' -c 'select pg_sleep(5)'",
        "-c '\\! touch ../ready; sleep 5' -c 'select 1'",
    ];
    together(2, |index| {
        let lab = Lab::new();
        let _server = postgres(&lab);
        let script = format!("psql -h 192.0.2.10 -U app postgres {}", sessions[index]);
        let is_ready = || lab.path("ready").exists();
        let output = fails_after_its_flow_is_dropped(&lab, DATABASE, &script, is_ready);
        assert_contains!(output, "Connection timed out");
    });
}

fn postgres(lab: &Lab) -> Process {
    let script = "PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH
        initdb --no-sync --auth trust --username app database
        echo 'host all all all trust' >> database/pg_hba.conf
        exec postgres -D database -h 192.0.2.10 -k '' -c dynamic_shared_memory_type=mmap";
    let mut server = Lab::command_in(&lab.cgroup, "setpriv");
    server.args(["--reuid=65534", "--regid=65534", "--clear-groups", "sh", "-ec", script]);
    let server = Process::quiet(server.current_dir(lab.path("")));
    until_within(PATIENCE * 3, "the database is ready", || {
        run(Command::new("pg_isready").args(["-h", "192.0.2.10"])).0 == 0
    });
    server
}

#[test]
fn with_max_wait_apt_leaves_a_mirror_that_accepts_and_stalls_for_its_second() {
    let (lab, second) = (Lab::new(), "192.0.2.11:80");
    Answering::Never.serve(SERVER);
    let (content, file) = ("a package", "demo_1.0_all.deb");
    lab.write(&format!("www/{file}"), content);
    let index = format!(
        "Package: demo\nVersion: 1.0\nArchitecture: all\nFilename: {file}\nSize: {}\nSHA256: {}\n",
        content.len(),
        digest(content)
    );
    lab.write("www/Packages", index);
    let root = lab.path("www");
    let _second = lab.nginx(second, &format!("server {{ listen {second}; root {root:?}; }}"));
    // With `Dir`, apt reads none of this machine's settings, sources or lists.
    let script = format!(
        r#"mkdir -p etc/apt/apt.conf.d etc/apt/preferences.d var/lib/apt/lists/partial var/cache/apt
        echo "deb [trusted=yes] mirror+file:$PWD/mirrors ./" > etc/apt/sources.list
        echo "Dir \"$PWD\"; APT::Sandbox::User root;" > apt.conf
        export APT_CONFIG=$PWD/apt.conf
        echo http://{second} > mirrors; apt-get update
        printf 'http://{SERVER}\tpriority:1\nhttp://{second}\tpriority:2\n' > mirrors
        timeout 60 apt-get download demo; cat {file}"#
    );
    let mut env = lab.launch(Launch::Root);
    env.args(["exec", "--max-wait", "2s", "--", "env"]);
    let first_mirror = Firewall::counting(SERVER);
    assert_contains!(succeed(&mut lab.in_new_home(env, &script, "")), content);
    assert!(first_mirror.syns() > 0, "apt never met the first mirror");
}
