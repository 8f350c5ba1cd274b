//! What we ship, under a real systemd, dpkg and Docker. These tests change the whole machine, so they
//! run only in the one that `cargo xtask test --machine` boots.

use std::{fs, process::Command, time::Duration};

use breaker_tests::*;

const SERVER: &str = "192.0.2.10:8080";
const DEAD: &str = "192.0.2.11";
/// Everything is slow under emulation.
const LIMIT: Duration = Duration::from_secs(120);

fn machine() {
    assert!(fs::exists("/lab/command").unwrap(), "run this with `cargo xtask test --machine`");
    sh(&format!(
        "ip address replace 192.0.2.1/24 dev lo
         nft 'table inet faults {{ chain c {{ type filter hook input priority 0; ip daddr {DEAD} drop; }}; }}'"
    ));
}

/// The block of shell in a page of the manual that holds `part`.
fn from_the_manual(page: &str, part: &str) -> String {
    let page = fs::read_to_string(format!("docs/{page}")).unwrap();
    let mut blocks = page.split("```sh\n").skip(1).map(|it| it.split("```").next().unwrap());
    blocks.find(|block| block.contains(part)).unwrap().into()
}

/// Runs lines of the manual in a new folder, with a repository that has this release.
fn as_typed(lines: &str) -> String {
    sh(&format!(
        "mkdir -p /srv/releases/latest; ln -sfT /lab/dist /srv/releases/latest/download
         cd $(mktemp -d); chmod 755 .; export REPOSITORY=file:///srv\n{lines}"
    ))
}

fn property(name: &str) -> String {
    sh(&format!("systemctl show --value --property {name} breaker-agent")).trim().into()
}

fn await_other_agent(than: &str) -> String {
    until_within(LIMIT, "another agent runs", || {
        ![than, "0"].contains(&property("MainPID").as_str()) && property("ActiveState") == "active"
    });
    property("MainPID")
}

#[test]
fn the_deb_guards_outlives_failures_is_replaced_by_an_upgrade_and_stops_on_removal() {
    machine();
    let _server = Server::start(SERVER);
    let is_refused = || Dial::of(std::net::TcpStream::connect(SERVER)) == Dial::Refused;
    let refuse = || sh(&format!("breaker-agent force open {SERVER}"));
    as_typed(&from_the_manual("installing.md", "apt install"));
    sh(
        "sed -i 's/^enabled = false/enabled = true/' /etc/breaker/breaker.toml; systemctl reload breaker-agent",
    );
    refuse();
    assert!(is_refused());

    let mut agent = property("MainPID");
    std::thread::sleep(Duration::from_secs(20));
    assert_eq!(property("MainPID"), agent, "the watchdog leaves a healthy agent alone");
    sh(&format!("kill -STOP {agent}"));
    agent = await_other_agent(&agent);
    assert_contains!(sh("journalctl --unit breaker-agent"), "Watchdog timeout");
    until_within(LIMIT, "the forced state has outlived the agent", is_refused);

    // It fails at once while this is in the way.
    sh("sed -i '/^.admin.$/a socket = \"/nowhere/admin.sock\"' /etc/breaker/breaker.toml");
    sh(&format!("kill -KILL {agent}"));
    until_within(LIMIT, "it has failed often", || {
        property("NRestarts").parse::<u32>().unwrap() > 8
    });
    sh("sed -i /nowhere/d /etc/breaker/breaker.toml");
    agent = await_other_agent(&agent);

    sh("dpkg --install dist/*_amd64.deb");
    await_other_agent(&agent);
    refuse();
    assert!(is_refused(), "the edited config has outlived the upgrade");
    sh("dpkg --remove breaker-agent");
    assert_eq!((is_refused(), property("MainPID").as_str()), (false, "0"));
    sh("dpkg --purge breaker-agent");
    assert_eq!(sh("find /etc -name 'breaker*'"), "");
}

#[test]
fn compose_serves_again_after_a_restart() {
    machine();
    let _server = Server::start(SERVER);
    sh("docker load --input dist/*-image.tar");
    let compose = |words: &str| {
        sh(&format!("cd deploy/compose; UPSTREAM_URL=http://{SERVER} docker-compose {words}"))
    };
    compose("up --detach");
    for _ in 0..2 {
        until_within(LIMIT, "it serves", || {
            run(Command::new("curl").args(["-sm", "5", PROXY])).1 == SERVER
        });
        assert_contains!(sh("docker exec compose_breaker_1 breaker-agent status"), SERVER);
        sh("docker exec compose_breaker_1 breaker-agent pause");
        sh("docker restart compose_breaker_1");
    }
    until_within(LIMIT, "the pause is back", || {
        let status = ["exec", "compose_breaker_1", "breaker-agent", "status"];
        run(Command::new("docker").args(status)).1.contains("Hold: paused")
    });
    sh("docker rm --force compose_breaker_1");
}

#[test]
fn the_docker_recipe_guards_a_pull_and_a_builds_steps() {
    machine();
    as_typed(&from_the_manual("installing.md", "tar -C"));
    let recipe = from_the_manual("ci.md", "--whole-cgroup");
    let (guard, _) = recipe.split_once(" -- ").unwrap();
    let job = format!("docker pull {DEAD}:5000/app; DOCKER_BUILDKIT=1 docker build .");
    sh(&format!(
        "cd $(mktemp -d); cp /bin/busybox wget
         printf 'FROM scratch\\nCOPY wget /\\nRUN [\"/wget\", \"http://{DEAD}\"]\\n' > Dockerfile
         {guard} --report /tmp/report.md -- sh -c '{job}' || true; rm /usr/local/bin/breaker-agent"
    ));
    let report = fs::read_to_string("/tmp/report.md").unwrap();
    for (place, told) in
        [(":5000 ", "| dockerd | "), (":80 ", "| wget | freed 1 waiting connection |")]
    {
        assert!(report.lines().any(|row| row.contains(place) && row.contains(told)), "{report}");
    }
}
