//! The GitHub Action and the GitLab template. The test plays the runner, as a plain user.

use std::fs;

use breaker_tests::*;

use crate::SERVER;

const MIRROR: &str = "192.0.2.11:80";
const SIX_TRIES: &str =
    "for i in 1 2 3 4 5 6; do curl -sm 0.7 192.0.2.10 || echo $?; sleep 0.1; done | tail -1";

/// Copies the action and the release to where any user can read them.
fn lab_with_a_release() -> (Lab, [Server; 2]) {
    let lab = Lab::new();
    let (source, dist) = (repository(""), variable("DIST"));
    sh(&format!(
        "cd {:?}; mkdir -p action work/app temp site/our/agent/releases/download site/our/agent/releases/latest
         (cd {source:?}; cp -r Cargo.toml deploy $OLDPWD/action)
         cp -r {dist} site/our/agent/releases/download/v{}; cp -r {dist} site/our/agent/releases/latest/download
         install $(which node) node; chown -R nobody work temp",
        lab.path(""),
        env!("CARGO_PKG_VERSION"),
    ));
    let servers = [SERVER, MIRROR].map(Server::start);
    lab.black_hole(SERVER);
    (lab, servers)
}

/// Runs the action's steps as `action.yml` has them, then `step`, and then the action's post step.
/// Returns the job's log and its summary.
fn github_job(lab: &Lab, may_sudo: bool, inputs: &[(&str, &str)], step: &str) -> (String, String) {
    let action = fs::read_to_string(repository("action.yml")).unwrap();
    let value = |key| action.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap();
    let mut worker = lab.as_plain_user(may_sudo);
    for (name, expression) in action.lines().filter_map(|line| line.trim().split_once(": ${{ ")) {
        let given = inputs.iter().find(|(input, _)| expression == format!("inputs.{input} }}}}"));
        let usual =
            if expression.starts_with("github.action_repository") { "our/agent" } else { "" };
        worker.arg(format!("{name}={}", given.map_or(usual, |(_, value)| value)));
    }
    let runner = r#"
        export GITHUB_ACTION_PATH=$PWD/action GITHUB_WORKSPACE=$PWD/work/app RUNNER_TEMP=$PWD/temp
        export GITHUB_ENV=$PWD/temp/env GITHUB_STEP_SUMMARY=$PWD/temp/summary GITHUB_SERVER_URL=file://$PWD/site
        node=$PWD/node; cd $GITHUB_WORKSPACE; touch $GITHUB_ENV $GITHUB_STEP_SUMMARY; before=$(cat /proc/$$/cgroup)
        bash -ec "$1" 2>&1 | cat
        while read -r line; do export "$line"; done < $GITHUB_ENV
        $node $2/$(sed -n 's/ *main: //p' $2/action.yml)
        bash -ec "$3"
        $node $2/$(sed -n 's/ *post: //p' $2/action.yml)
        test "$before" = "$(cat /proc/$$/cgroup)""#;
    fs::copy("/bin/bash", lab.path("Runner.Worker")).unwrap();
    worker.args([
        "./Runner.Worker",
        "-eo",
        "pipefail",
        "-c",
        runner,
        "worker",
        value("run: "),
        value("uses: "),
        step,
    ]);
    (succeed(&mut worker), fs::read_to_string(lab.path("temp/summary")).unwrap())
}

#[test]
fn the_action_guards_later_steps_sets_their_mirrors_and_writes_a_summary() {
    let (lab, _servers) = lab_with_a_release();
    let mirrors = format!("\r\n go=http://{MIRROR}\r\nnpm=http://{MIRROR}\n");
    let step = format!("curl -s $GOPROXY $npm_config_registry; {SIX_TRIES}");
    let (log, summary) = github_job(&lab, true, &[("mirrors", &mirrors)], &step);
    assert!(log.starts_with(&format!("{MIRROR}{MIRROR}7\n")), "{log}");
    assert_contains!(log, "::warning title=breaker-agent::An upstream failed");
    assert_contains!(summary, "| curl | refused 1 connection |");
}

#[test]
fn a_step_can_end_the_guard_and_read_the_report() {
    let (lab, _servers) = lab_with_a_release();
    let (log, summary) =
        github_job(&lab, true, &[], "$BREAKER_FINISH; grep outage $BREAKER_REPORT");
    assert_eq!(
        (log.trim(), summary.matches("No upstream failed").count()),
        ("\"outage\": false,", 1)
    );
}

#[test]
fn without_sudo_or_with_a_damaged_release_the_action_warns_and_the_job_runs() {
    let (lab, _servers) = lab_with_a_release();
    let (log, summary) = github_job(&lab, false, &[], "echo built");
    assert_contains!(log, "::warning title=breaker-agent::the job runs unguarded");
    assert_contains!(log, "built");
    assert_contains!(summary, "The job was not guarded");

    sh(&format!(
        "cd {:?}; rm temp/env; echo >> $(ls site/*/*/*/download/*/*.tar.gz | grep {})",
        lab.path(""),
        crate::ARCHITECTURE
    ));
    assert_contains!(github_job(&lab, true, &[], "echo built").0, "could not be installed.\nbuilt");
}

#[test]
fn the_gitlab_template_guards_a_command_or_runs_it_anyway() {
    let (lab, _servers) = lab_with_a_release();
    let template = fs::read_to_string(repository("deploy/gitlab/breaker.yml")).unwrap();
    let before = template.split_once("- |\n").unwrap().1.split_once("  artifacts:").unwrap().0;
    let job = |repository: &str, command: &str| {
        let script = format!(
            "export TMPDIR=$PWD/temp CI_PROJECT_DIR=$PWD/work BREAKER_REPOSITORY=file://$PWD/site/{repository}\n{before}\nguard sh -c '{command}'"
        );
        succeed(lab.as_plain_user(true).args(["sh", "-ec", &script]))
    };
    assert!(job("our/agent", SIX_TRIES).ends_with("\n7\n"));
    assert_contains!(
        fs::read_to_string(lab.path("work/breaker.md")).unwrap(),
        "refused 1 connection"
    );
    assert_eq!(job("gone", "echo built"), "built\n");
}
