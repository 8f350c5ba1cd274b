//! One node, from `node.sh`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use breaker_tests::{repository, run, succeed, variable};
use tempfile::TempDir;

pub struct Node(TempDir);

impl Node {
    /// `node.sh` explains the `variables`.
    pub fn start(variables: &[(&str, &str)]) -> Self {
        let node = Self(tempfile::Builder::new().prefix("breaker-k8s-").tempdir().unwrap());
        succeed(node.script(&["up", &variable("BREAKER_IMAGE")]).envs(variables.iter().copied()));
        node
    }

    fn script(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(repository("tests/kubernetes/node.sh"));
        command.args(arguments).env("K8S_DIR", self.0.path());
        for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
            command.env_remove(name);
        }
        command
    }

    /// The node's first process, as this machine numbers it.
    pub fn pid(&self) -> String {
        succeed(&mut self.script(&["pid"])).trim().into()
    }

    /// Runs a shell line on the node. It has to succeed.
    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        succeed(&mut self.script(&["run", "sh", "-ec", line]))
    }

    /// What it prints, whether it succeeds or not.
    pub fn attempt(&self, line: &str) -> String {
        let (_, output, errors) = run(&mut self.script(&["run", "sh", "-ec", line]));
        output + &errors
    }

    /// The node's files have the same path on it as here. On it, their folder is `$HOME`.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// Returns its path.
    pub fn write(&self, name: &str, content: &str) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// Replaces the node's rules at one of netfilter's hooks. With none, all gets by.
    pub fn filter_at(&self, hook: &str, rules: &str) {
        let table = format!("table inet faults_{hook}");
        let chain = format!("chain faults {{ type filter hook {hook} priority -10; {rules}\n}}");
        self.sh(&format!("nft '{table} {{}}; delete {table}; {table} {{ {chain}; }}'"));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                self.attempt("tail -n 30 /var/log/pods/*/agent/* /var/log/pods/*/breaker/*")
            );
        }
        run(&mut self.script(&["down"]));
    }
}
