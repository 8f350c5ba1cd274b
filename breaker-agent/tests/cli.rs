//! The commands that need neither privileges nor a network.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

/// Its exit code, standard output and standard error.
fn agent(arguments: &[&str], config: Option<&Path>) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_breaker-agent"));
    command.args(arguments).env_clear().envs(config.map(|path| ("BREAKER_CONFIG", path)));
    let output = command
        .env("UPSTREAM_URL", "https://registry.example.com")
        .env("API_TOKEN", "token")
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn every_shipped_config_is_valid_and_draws_no_warning() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let files = ["examples", "deploy/systemd", "deploy/compose"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let configs: Vec<_> = files
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|end| end == "toml"))
        .collect();
    assert!(configs.len() >= 5);
    for config in configs {
        let (code, output, errors) = agent(&["check"], Some(&config));
        assert_eq!((code, errors.as_str()), (0, ""), "{}", config.display());
        assert!(output.contains("failure_threshold="), "{output}");
    }
}

#[test]
fn a_wrong_config_exits_with_2_from_every_command_that_reads_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "[circuit_breaker]\nfailure_threshold = 0\n").unwrap();
    for command in
        [&["check"][..], &["doctor"], &["run", "--cgroup", "off"], &["exec", "--", "echo", "ran"]]
    {
        let (code, output, errors) = agent(command, Some(file.path()));
        assert_eq!((code, output.as_str()), (2, ""));
        assert!(
            errors.contains(&format!(
                "{}:2: circuit_breaker.failure_threshold",
                file.path().display()
            )),
            "{errors}"
        );
    }
    assert_eq!(agent(&["check"], Some("/no/such.toml".as_ref())).0, 2);
}

#[test]
fn run_asks_for_a_cgroup() {
    let (code, _, errors) = agent(&["run"], None);
    assert!(code == 2 && errors.contains("--cgroup"), "{errors}");
}

#[test]
fn with_no_agent_running_it_says_so_even_if_the_config_is_broken() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("breaker.toml");
    fs::write(&config, "[admin]\nsocket = 'gone.sock'\n[circuit_breaker]\nenabled = \n").unwrap();
    for command in ["status", "events", "pause", "reload"] {
        let (code, _, errors) = agent(&[command], Some(&config));
        assert_eq!(code, 1);
        assert!(
            errors.contains(&format!(
                "no agent is running at {}",
                folder.path().join("gone.sock").display()
            )),
            "{errors}"
        );
    }
}

#[test]
fn help_completions_and_the_man_page_know_the_commands() {
    for arguments in [
        &["--help"][..],
        &["completions", "bash"],
        &["completions", "zsh"],
        &["completions", "fish"],
        &["man"],
    ] {
        let (code, output, _) = agent(arguments, None);
        assert!(
            code == 0
                && ["doctor", "force", "resume"].iter().all(|command| output.contains(command)),
            "{arguments:?}"
        );
    }
}

#[test]
fn empty_variables_count_as_unset() {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_breaker-agent"));
    let names = ["CONFIG", "ENABLED", "WORKERS", "LOG_FORMAT", "LOG_LEVEL"];
    command.envs(names.map(|name| (format!("BREAKER_{name}"), "")));
    let output = command.args(["exec", "--cgroup", "off", "--", "true"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Whether `now` has all that `then` had. It may have more fields.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (_, Value::Object(then)) => then.iter().all(|(key, then)| keeps(&now[key], then)),
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

/// `tests/released` has a folder for each release, with configs, what that release's `check --json`
/// made of them, and the flags of each of its commands.
#[test]
fn every_release_keeps_its_configs_and_its_flags() {
    let entries = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut checked = 0;
    for release in entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released")) {
        for config in entries(&release).filter(|it| it.extension().is_some_and(|end| end == "toml"))
        {
            let (_, output, errors) = agent(&["check", "--json"], Some(&config));
            let then = fs::read_to_string(config.with_extension("json")).unwrap();
            let [mut now, mut then] =
                [&output, &then].map(|it| serde_json::from_str::<Value>(it).expect(&errors));
            // Warnings are sentences for people, and hold the file's path.
            (now["warnings"], then["warnings"]) = (now["warnings"].is_array().into(), true.into());
            assert!(keeps(&now, &then), "{}:\n{now}\n{then}", config.display());
            checked += 1;
        }
        for line in fs::read_to_string(release.join("flags.txt")).unwrap().lines() {
            let (command, flags) = line.split_once(' ').unwrap();
            let help = agent(&[command, "--help"], None).1;
            let words: Vec<_> = help.split([' ', ',', '\n']).collect();
            assert!(flags.split(' ').all(|flag| words.contains(&flag)), "{line}:\n{help}");
        }
    }
    assert!(checked >= 6);
}
