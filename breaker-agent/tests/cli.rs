//! The commands that need neither privileges nor a network.

use std::{fs, path::Path, process::Command};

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

/// A registry that fetches a large file from its own upstream sends its headers late.
#[test]
fn compose_waits_for_a_slow_registry_as_long_as_the_default_does() {
    let config = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/compose/breaker.toml");
    let output = agent(&["check"], Some(&config)).1;
    assert!(output.contains(" timeout=30"), "{output}");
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
