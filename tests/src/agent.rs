//! The agent under test.

use std::{
    fs::{self, File},
    net::TcpStream,
    path::PathBuf,
    process::Command,
};

use serde_json::Value;

use crate::{Http, Lab, Process, get, succeed, until};

const ADMIN: &str = "127.0.0.1:9464";
const NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
const TWO_CAPABILITIES: [&str; 2] =
    ["--inh-caps=+bpf,+net_admin", "--ambient-caps=+bpf,+net_admin"];

/// How to start it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launch {
    /// As root, or as `TwoCapabilities` if BREAKER_TEST_TWO_CAPABILITIES is set.
    Usual,
    Root,
    TwoCapabilities,
    Unprivileged,
    /// Inside the guarded cgroup, and in a PID namespace of its own.
    Sidecar,
    /// With two capabilities, inside the cgroup of a [`crate::Node`].
    OnNode,
    /// The same as root, which may enter the pods' network namespaces.
    RootOnNode,
}

pub struct Agent {
    pub process: Process,
    pub config: PathBuf,
    pub socket: PathBuf,
    binary: PathBuf,
    log: PathBuf,
}

impl Lab {
    /// The agent's command line, up to its subcommand.
    pub fn launch(&self, how: Launch) -> Command {
        let restricted = std::env::var_os("BREAKER_TEST_TWO_CAPABILITIES").is_some();
        let wrapper = match how {
            Launch::Usual if restricted => return self.launch(Launch::TwoCapabilities),
            Launch::Usual | Launch::Root | Launch::RootOnNode => vec!["env"],
            Launch::TwoCapabilities | Launch::OnNode => [&NOBODY[..], &TWO_CAPABILITIES].concat(),
            Launch::Unprivileged => NOBODY.into(),
            Launch::Sidecar => vec!["unshare", "--pid", "--kill-child", "--mount-proc"],
        };
        let cgroup = match how {
            Launch::Sidecar => self.guarded.clone(),
            Launch::OnNode | Launch::RootOnNode => self.cgroup.join("kubepods/agent"),
            _ => self.cgroup.join("agent"),
        };
        let mut command = Self::command_in(&cgroup, wrapper[0]);
        command.args(&wrapper[1..]).arg(&self.binary).current_dir(self.path(""));
        command
    }

    /// Runs the agent on the guarded cgroup, unless `config` names another.
    pub fn agent(&self, config: &str) -> Agent {
        self.agent_with(config, Launch::Usual, |_| {})
    }

    pub fn agent_with(
        &self,
        config: &str,
        how: Launch,
        adjust: impl FnOnce(&mut Command),
    ) -> Agent {
        let (socket, log) = (self.path("admin.sock"), self.path("agent.log"));
        let mut command = self.launch(how);
        command
            .args(["run", "--config"])
            .arg(self.write("breaker.toml", config))
            .arg("--socket")
            .arg(&socket);
        if !config.contains("cgroup =") {
            command.arg("--cgroup").arg(&self.guarded);
        }
        adjust(command.stderr(File::create(&log).unwrap()));
        let process = Process::spawn(&mut command);
        let mut agent = Agent {
            process,
            config: self.path("breaker.toml"),
            socket,
            binary: self.binary.clone(),
            log,
        };
        until("the agent is ready", || {
            assert!(!agent.process.has_ended(), "the agent ended at once");
            let reply = |stream| {
                Http::over(stream, false).try_request("GET", "/readyz", &[("host", ADMIN)], "").ok()
            };
            TcpStream::connect(ADMIN).ok().and_then(reply).is_some_and(|reply| reply.status == 200)
        });
        agent
    }

    /// A command of a plain user, who may use sudo for anything if `may_sudo`. It is `env`, so its
    /// first arguments may be `NAME=value`s.
    pub fn as_plain_user(&self, may_sudo: bool) -> Command {
        let rights = if may_sudo { "nobody ALL=(ALL) NOPASSWD: ALL" } else { "" };
        let policy =
            format!("Defaults env_reset, use_pty, !fqdn, secure_path=/usr/bin:/bin\n{rights}\n");
        let mut command = Self::command_in(&self.cgroup.join("agent"), "unshare");
        let script = r#"mount --bind "$0" /etc/sudoers && exec "$@""#;
        command
            .args(["--mount", "sh", "-c", script])
            .arg(self.write(&format!("sudoers-{may_sudo}"), policy));
        command.args(NOBODY).arg("env").current_dir(self.path(""));
        command
    }

    /// `breaker-agent exec`, up to and including the `--`.
    pub fn exec(&self, config: Option<&str>) -> Command {
        let mut command = self.launch(Launch::Root);
        command.arg("exec");
        if let Some(config) = config {
            command.arg("--config").arg(self.write("exec.toml", config));
        }
        command.arg("--");
        command
    }
}

impl Agent {
    pub const ADMIN: &str = ADMIN;

    pub fn status(&self) -> Value {
        get(ADMIN, "/api/status").json()
    }

    /// All that is known about one target.
    pub fn explain(&self, target: &str) -> Value {
        serde_json::from_str(&self.cli(&["status", target, "--json"])).unwrap()
    }

    /// An endpoint of the first upstream.
    pub fn endpoint(&self, index: usize) -> Value {
        self.status()["upstreams"][0]["endpoints"][index].take()
    }

    pub fn state(&self, index: usize) -> String {
        self.endpoint(index)["state"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn await_state(&self, index: usize, state: &str) -> std::time::Duration {
        until(&format!("endpoint {index} is {state}"), || self.state(index) == state)
    }

    /// Every address in the status, listed or discovered.
    pub fn addresses(&self) -> Vec<Value> {
        let status = self.status();
        let items = |list: &Value| list.as_array().unwrap().clone();
        let endpoints = items(&status["upstreams"])
            .into_iter()
            .flat_map(|upstream| items(&upstream["endpoints"]));
        endpoints
            .flat_map(|endpoint| items(&endpoint["addresses"]))
            .chain(items(&status["discovered"]))
            .collect()
    }

    /// `Null` if it has no circuit.
    pub fn address(&self, address: &str) -> Value {
        self.addresses().into_iter().find(|entry| entry["address"] == address).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_address(&self, address: &str, state: &str) {
        until(&format!("{address} is {state}"), || self.address(address)["state"] == state);
    }

    /// The sum of the series of `name` that have all of `labels`. There has to be one.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = get(ADMIN, "/metrics").text();
        let series = text.lines().filter(|line| {
            line.strip_prefix(name).is_some_and(|rest| rest.starts_with([' ', '{']))
        });
        let has = |line: &str, label: &str| line.contains(&(label.replacen('=', "=\"", 1) + "\""));
        let values = series.filter(|line| labels.iter().all(|label| has(line, label)));
        let values = values.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values
            .reduce(|a, b| a + b)
            .unwrap_or_else(|| panic!("there is no series {name} {labels:?} in:\n{text}"))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).env("BREAKER_SOCKET", &self.socket);
        command
    }

    /// Runs a command that has to succeed, and returns what it printed.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> String {
        succeed(&mut self.command(arguments))
    }

    /// Replaces the config in one step, and reloads.
    #[track_caller]
    pub fn reload(&self, config: &str) -> String {
        self.rewrite(config);
        self.cli(&["reload"])
    }

    pub fn rewrite(&self, config: &str) {
        let draft = self.config.with_extension("new");
        fs::write(&draft, config).unwrap();
        fs::rename(draft, &self.config).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_log(&self, part: &str) {
        until(&format!("the log says {part:?}"), || self.log().contains(part));
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- the end of the agent's log:\n{}",
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        }
    }
}
