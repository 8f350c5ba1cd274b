//! Child processes.

use std::{
    io::Read,
    net::TcpStream,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    time::clock_getcpuclockid,
    unistd::Pid,
};

use crate::until;

/// Its exit code, standard output and standard error.
#[track_caller]
pub fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code().unwrap_or(-1), text(&output.stdout), text(&output.stderr))
}

/// Runs a command that has to succeed, and returns what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let (code, output, errors) = run(command);
    assert_eq!(code, 0, "{command:?}\n{output}{errors}");
    output
}

#[track_caller]
pub fn sh(script: &str) -> String {
    succeed(Command::new("sh").args(["-ec", script]))
}

/// The number after `name:` in a file of `/proc`.
pub(crate) fn field(file: &Path, name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")))
    }

    /// Starts a server, and waits until it listens.
    #[track_caller]
    pub fn serve(command: &mut Command, address: &str) -> Self {
        let mut server = Self::spawn(command);
        until(&format!("{address} listens"), || {
            assert!(!server.has_ended(), "{command:?} ended at once");
            TcpStream::connect(address).is_ok()
        });
        server
    }

    pub fn quiet(command: &mut Command) -> Self {
        Self::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()))
    }

    /// Starts a command whose output [`Process::finish`] returns.
    pub fn captured(command: &mut Command) -> Self {
        Self::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    /// Closes its input, waits for its end, and returns its standard output and then its errors.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        self.0.stdin.take();
        self.wait();
        let both = self.0.stdout.take().unwrap().chain(self.0.stderr.take().unwrap());
        std::io::read_to_string(both).unwrap()
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) -> ExitStatus {
        until("the process ends", || self.has_ended());
        self.0.wait().unwrap()
    }

    /// A number from `/proc/PID/status`, such as `VmRSS` in KiB.
    pub fn status_field(&self, name: &str) -> u64 {
        field(format!("/proc/{}/status", self.id()).as_ref(), name).unwrap()
    }

    /// `VmHWM` starts again from what is resident now.
    pub fn reset_peak_memory(&self) {
        std::fs::write(format!("/proc/{}/clear_refs", self.id()), "5").unwrap();
    }

    /// User and system time, of all its threads.
    pub fn cpu_time(&self) -> Duration {
        clock_getcpuclockid(Pid::from_raw(self.id() as i32)).unwrap().now().unwrap().into()
    }

    pub fn wake_ups(&self) -> u64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        threads
            .filter_map(|thread| field(&thread.path().join("status"), "voluntary_ctxt_switches"))
            .sum()
    }

    pub fn open_files(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
