//! nginx with one worker and no access log: a mirror, an origin, or a peer.

use crate::{Lab, Process};

impl Lab {
    /// `servers` goes into its `http` block, and listens at `address`.
    pub fn nginx(&self, address: &str, servers: &str) -> Process {
        let name = format!("nginx-{address}");
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"));
        let config = format!(
            "daemon off; master_process off; pid pid; events {{ worker_connections 4096; }}
             http {{ access_log off; sendfile on; keepalive_requests 1000000000; {} {servers} }}",
            temporary.concat()
        );
        let (config, mut command) = (
            self.write(&format!("{name}/nginx.conf"), config),
            Self::command_in(&self.cgroup, "nginx"),
        );
        command
            .args(["-e", "stderr", "-g", "error_log stderr emerg;", "-p"])
            .arg(self.path(&name))
            .arg("-c")
            .arg(config);
        Process::serve(&mut command, address)
    }
}
