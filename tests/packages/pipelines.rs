//! The GitHub Action and the GitLab template. The test plays the runner, as a plain user.

use std::fs;

use breaker_tests::*;

use crate::{ARCHITECTURE, SERVER};

const MIRROR: &str = "192.0.2.11:80";
const SIX_TRIES: &str =
    "for i in 1 2 3 4 5 6; do curl -sm 0.7 192.0.2.10 || echo $?; sleep 0.1; done | tail -1";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Runs the action's steps, `$1` and, if that asks for it, `$2`. Then come the job's own step `$3`,
/// and the action's post step. The context names another action, as it does inside a composite one.
const RUNNER: &str = r#"
export GITHUB_ACTIONS=true GITHUB_ACTION_PATH=$PWD/_actions/our/agent/v1 GITHUB_ACTION_REPOSITORY=their/action
export GITHUB_REPOSITORY=their/app GITHUB_SERVER_URL=file://$PWD/site GITHUB_API_URL=http://192.0.2.12
export GITHUB_WORKSPACE=$PWD/work/app RUNNER_TEMP=$PWD/temp
export GITHUB_ENV=$PWD/temp/env GITHUB_OUTPUT=$PWD/temp/output GITHUB_STEP_SUMMARY=$PWD/temp/summary
node=$PWD/node; cd $GITHUB_WORKSPACE; before=$(cat /proc/$$/cgroup)
: > $GITHUB_ENV; : > $GITHUB_OUTPUT; : > $GITHUB_STEP_SUMMARY
PATH=${STEP_PATH:-$PATH} sh -ec "$1" 2>&1 | cat
while read -r line; do export "$line"; done < $GITHUB_ENV
script() { ! grep -qx finish=true $GITHUB_OUTPUT || $node $1/$(sed -n "s/ *$2: //p" $1/action.yml); }
script $2 main
bash -ec "$3"
script $2 post
test "$before" = "$(cat /proc/$$/cgroup)"
test -z "$(ls -A)""#;

/// Copies the action and the release to where any user can read them.
fn lab_with_a_release() -> (Lab, [Server; 2]) {
    let lab = Lab::new();
    let (source, dist) = (repository(""), variable("DIST"));
    sh(&format!(
        "cd {:?}; mkdir -p _actions/our/agent/v1 work/app temp site/our/agent/releases/download
         mkdir -p site/our/agent/releases/latest site/on/gitlab/-/releases/permalink/latest
         (cd {source:?}; cp -r Cargo.toml deploy $OLDPWD/_actions/our/agent/v1)
         cp -r {dist} site/our/agent/releases/download/v{VERSION}
         ln -s $PWD/site/our/agent/releases/download/* site/our/agent/releases/latest/download
         ln -s $PWD/site/our/agent/releases/download/* site/on/gitlab/-/releases/permalink/latest/downloads
         install $(which node) node; install /bin/bash Runner.Worker; chown -R nobody work temp",
        lab.path(""),
    ));
    let servers = [SERVER, MIRROR].map(Server::start);
    lab.black_hole(SERVER);
    (lab, servers)
}

/// A job with the action as `action.yml` has it. `worker` starts the runner's shell. Returns the
/// job's status, its log and its summary.
fn job_of(
    lab: &Lab,
    (may_sudo, worker): (bool, &[&str]),
    inputs: &[(&str, &str)],
    step: &str,
) -> (i32, String, String) {
    let action = fs::read_to_string(repository("action.yml")).unwrap();
    let value = |key| action.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap();
    assert_eq!((value("shell: "), value("- if: ")), ("sh", "steps.start.outputs.finish == 'true'"));
    let mut command = lab.as_plain_user(may_sudo);
    for (name, input) in action.lines().filter_map(|line| line.trim().split_once(": ${{ inputs.")) {
        let given = inputs.iter().find(|(given, _)| input == format!("{given} }}}}"));
        command.arg(format!("{name}={}", given.map_or("", |(_, value)| value)));
    }
    command.args(worker).args(["-eo", "pipefail", "-c", RUNNER, "worker"]);
    let (code, log, errors) = run(command.args([value("run: "), value("uses: "), step]));
    (code, log + &errors, fs::read_to_string(lab.path("temp/summary")).unwrap())
}

/// One on the runner's own machine, which has to pass.
fn github_job(lab: &Lab, may_sudo: bool, inputs: &[(&str, &str)], step: &str) -> (String, String) {
    let (code, log, summary) = job_of(lab, (may_sudo, &["./Runner.Worker"]), inputs, step);
    assert_eq!(code, 0, "{log}");
    (log, summary)
}

#[test]
fn the_action_guards_later_steps_sets_their_mirrors_and_writes_a_summary() {
    let (lab, _servers) = lab_with_a_release();
    let mirrors =
        format!("\r\n go=http://{MIRROR}\r\npip=http://{SERVER},http://ci:a%40b@{MIRROR}\n");
    let step = format!("curl -s $GOPROXY $PIP_INDEX_URL; {SIX_TRIES}");
    let (log, summary) = github_job(&lab, true, &[("mirrors", &mirrors)], &step);
    assert_contains!(log, format!("\n{MIRROR}{MIRROR}7\n"));
    assert_contains!(log, "::add-mask::ci:a%2540b\n");
    for annotation in ["pip uses http://192.0.2.11", &format!("{SERVER} failed at")] {
        assert_eq!(log.matches(&format!("::warning title=breaker-agent::{annotation}")).count(), 1);
    }
    assert_contains!(summary, "| curl | refused 1 connection |");
}

#[test]
fn with_observe_the_action_stops_nothing_and_only_a_wrong_input_fails_it() {
    let (lab, _servers) = lab_with_a_release();
    let (log, summary) = github_job(&lab, true, &[("observe", "True")], SIX_TRIES);
    assert!(log.starts_with("28\n"), "{log}");
    assert_contains!(summary, "would have refused 1 connection");
    for input in [("observe", "yes"), ("mirrors", "pip"), ("max-wait", "soon")] {
        let (code, log, _) = job_of(&lab, (true, &["./Runner.Worker"]), &[input], "true");
        assert_eq!(code, 1, "{log}");
        assert_contains!(log, input.0.trim_end_matches('s'));
    }
}

#[test]
fn a_step_can_end_the_guard_and_read_the_report() {
    let (lab, _servers) = lab_with_a_release();
    let (log, summary) =
        github_job(&lab, true, &[], "$BREAKER_FINISH; grep outage $BREAKER_REPORT");
    assert_eq!(
        (log.trim(), summary.matches("No failure was seen").count()),
        ("\"outage\": false,", 1)
    );
}

#[test]
fn the_mirrors_settings_outlast_the_guard() {
    let (lab, _servers) = lab_with_a_release();
    let mirrors = format!("npm=http://ci:secret@{MIRROR}\nmaven=http://{MIRROR}/maven");
    let step = "$BREAKER_FINISH; cat $npm_config_globalconfig ${MAVEN_OPTS#*=}/settings.xml";
    let (log, _) = github_job(&lab, true, &[("mirrors", &mirrors)], step);
    assert_contains!(log, ":_auth=\"Y2k6c2VjcmV0\"");
    assert_contains!(log, "<url>http://192.0.2.11/maven</url>");
}

#[test]
fn the_action_ends_a_wait_at_max_wait() {
    let (lab, [_, mirror]) = lab_with_a_release();
    mirror.hang();
    let inputs = [("max-wait", "1s, slow.example.com=10m")];
    let (log, _) =
        github_job(&lab, true, &inputs, &format!("curl -sm 15 {MIRROR} || echo curl $?"));
    assert_contains!(log, "curl 56\n");
}

#[test]
fn without_sudo_or_with_a_damaged_release_the_action_warns_and_the_job_runs() {
    let (lab, _servers) = lab_with_a_release();
    let (log, summary) = github_job(&lab, false, &[], "echo built");
    assert_contains!(log, "::warning title=breaker-agent::the job runs unguarded");
    assert_contains!(log, "built");
    assert_contains!(summary, "The job was not guarded");

    sh(&format!("echo >> $(ls {:?}/our/*/*/download/*/*-{ARCHITECTURE}.tar.gz)", lab.path("site")));
    assert_contains!(github_job(&lab, true, &[], "echo built").0, "could not be installed.\nbuilt");
}

#[test]
fn a_private_release_is_read_with_the_token() {
    let (lab, _servers) = lab_with_a_release();
    let tarball = format!("breaker-agent-{VERSION}-linux-{ARCHITECTURE}.tar.gz");
    let asset = |(number, name): (u8, &str)| {
        format!(
            r#"{{"url":"http://192.0.2.12/repos/our/agent/releases/assets/{number}","id":{number},"name":"{name}","uploader":{{"url":"x"}}}}"#
        )
    };
    let assets = [(7, "other"), (8, &*tarball), (9, "SHA256SUMS")].map(asset).join(",");
    let releases = "api/repos/our/agent/releases";
    lab.write(
        &format!("{releases}/tags/v{VERSION}"),
        format!(r#"{{"name":"v","assets":[{assets}]}}"#),
    );
    sh(&format!(
        "cd {:?}; mkdir {releases}/assets; mv site/our/agent/releases/download/* private
         mv private/{tarball} {releases}/assets/8; mv private/SHA256SUMS {releases}/assets/9",
        lab.path("")
    ));
    let (at, root) = ("192.0.2.12:80", lab.path("api"));
    let login = "if ($http_authorization != 'Bearer secret') { return 404; }";
    let _api = lab.nginx(at, &format!("server {{ listen {at}; root {root:?}; {login} }}"));
    assert_contains!(
        github_job(&lab, true, &[("token", "secret")], "true").1,
        "No failure was seen"
    );
    assert_contains!(github_job(&lab, true, &[("token", "other")], "true").0, "not be installed");
}

#[test]
fn above_a_workspace_that_cannot_be_written_the_job_is_still_guarded() {
    let (lab, _servers) = lab_with_a_release();
    sh(&format!("chown root {:?}", lab.path("work")));
    let (log, summary) = github_job(&lab, true, &[], &format!("{SIX_TRIES}; $BREAKER_FINISH"));
    assert_contains!(log, "cannot be written.\n7\n");
    assert_contains!(summary, "refused 1 connection");
}

#[test]
fn in_a_container_with_only_busybox_the_action_warns_and_still_chooses_mirrors() {
    let (lab, _servers) = lab_with_a_release();
    let (tools, agent) = (lab.path("busybox"), lab.binary.to_str().unwrap());
    sh(&format!("mkdir {tools:?}; $(which busybox) --install -s {tools:?}"));
    let path = format!("STEP_PATH={}", tools.display());
    let container = [path.as_str(), "bash"];
    let mirrors = format!("pip=http://{SERVER},http://{MIRROR}");
    let job = |binary| {
        let inputs = [("mirrors", &*mirrors), ("binary", binary)];
        let (code, log, _) =
            job_of(&lab, (false, &container), &inputs, "echo index $PIP_INDEX_URL");
        assert_eq!(
            (code, sh(&format!("cat {:?}", lab.path("temp/output")))),
            (0, "".into()),
            "{log}"
        );
        assert_contains!(log, "::warning title=breaker-agent::The job runs unguarded");
        log
    };
    assert_contains!(job(agent), format!("index http://{MIRROR}\n"));
    assert_contains!(job("/bin/false"), "which Alpine lacks.\nindex\n");
}

#[test]
fn the_gitlab_template_guards_a_command_or_runs_it_anyway_and_leaves_the_checkout_clean() {
    let (lab, _servers) = lab_with_a_release();
    let template = fs::read_to_string(repository("deploy/gitlab/breaker.yml")).unwrap();
    let keys = template.lines().filter_map(|line| line.strip_prefix("  ")?.strip_suffix(':'));
    assert_eq!(Vec::from_iter(keys), ["script", "after_script"]);
    let (_, lists) = template.split_once("- |\n").unwrap();
    let (script, after) = lists.split_once("  after_script:\n    - |\n").unwrap();
    let shell = |lines: &str| {
        let start = "export TMPDIR=$PWD/temp CI_JOB_ID=7 SITE=file://$PWD/site; cd work/app; CI_PROJECT_DIR=$PWD";
        succeed(lab.as_plain_user(true).args(["sh", "-euc", &format!("{start}\n{lines}")]))
    };
    let job = |repository: &str, command: &str| {
        shell(&format!(
            "BREAKER_REPOSITORY=$SITE/{repository}\n{script}\nguard ls -A; guard sh -c 'ls -A; {command}'"
        ))
    };
    for repository in ["our/agent", "on/gitlab"] {
        assert_eq!(job(repository, SIX_TRIES), "7\n");
    }
    assert_eq!(job("gone", "echo built"), "built\n");
    assert_contains!(shell(&format!("{after}\ncat breaker.md")), "refused 1 connection");
}
