//! Passes signals on to the job, so that each reaches it once, as it would without us.
//!
//! A signal to the whole process group, such as Ctrl-C or a CI runner's SIGTERM, reaches the job by
//! itself, and a second copy often means "force". Nothing in a signal says how it was addressed.
//! So a helper process waits in the same group: if it got the signal too, so did the job. Giving
//! the job a group of its own was rejected, since that would take the terminal from its pipeline.

use std::{
    io::{self, Read, Write, stdin, stdout},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, MutexGuard},
    thread::JoinHandle,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, SigmaskHow, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Pid, getpgid, getpgrp},
};

use crate::{bpf::sys, cli::args::SIGNAL_HELPER};

/// `timeout` and systemd signal a process first, and the rest of its group a moment later.
const GRACE: Duration = Duration::from_millis(20);
const HELPER_TIMEOUT: Duration = Duration::from_secs(2);
/// These are about our own children and our own use of the terminal.
const NOT_PASSED_ON: [Signal; 4] =
    [Signal::SIGCHLD, Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU];

/// These ask a job to end.
const END_REQUESTS: [Signal; 4] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
/// How often signals are looked for while no job runs.
const IDLE_POLL: Duration = Duration::from_millis(50);

pub struct Signals {
    /// The mask that we were started with, which the job is to have too.
    pub inherited_mask: SigSet,
    /// While a job runs, the thread that passes signals on holds the lock.
    inbox: Arc<Mutex<Inbox>>,
}

struct Inbox {
    received: SignalFd,
    /// `None` once the helper has failed to answer.
    helper: Option<UnixStream>,
    /// The first of [`END_REQUESTS`] that came.
    end_request: Option<i32>,
}

/// A job, and the thread that passes signals on to it until `stop` is closed.
pub struct Running {
    child: tokio::process::Child,
    relay: JoinHandle<()>,
    stop: UnixStream,
}

impl Running {
    /// Waits for the job's end.
    pub async fn wait(mut self) -> io::Result<ExitStatus> {
        let status = self.child.wait().await;
        drop(self.stop);
        _ = self.relay.join();
        status
    }
}

impl Signals {
    /// Call it before any thread starts, so that all inherit the mask. The helper ends with us.
    pub fn block() -> io::Result<(Self, Child)> {
        let mut blocked = SigSet::all();
        NOT_PASSED_ON.into_iter().for_each(|signal| blocked.remove(signal));
        let inherited_mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let received =
            SignalFd::with_flags(&blocked, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;

        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(HELPER_TIMEOUT))?;
        let mut command = Command::new("/proc/self/exe");
        // Under another name, so that `pkill breaker-agent` does not look like a signal to the group.
        command.arg0(SIGNAL_HELPER).arg(SIGNAL_HELPER).env_clear().stderr(Stdio::null());
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        let signal_mask = Some(SigSet::all());
        sys::ChildSetup { signal_mask, dies_with: Some(Pid::this()), ..Default::default() }
            .apply_to(&mut command);
        let inbox = Mutex::new(Inbox { received, helper: Some(ours), end_request: None }).into();
        Ok((Self { inherited_mask, inbox }, command.spawn()?))
    }

    /// Starts the job, and from then on passes signals on from a thread of their own.
    pub fn spawn(&self, command: Command) -> io::Result<Running> {
        // The job was not in the group yet when these came.
        let early: Vec<_> = std::iter::from_fn(|| lock(&self.inbox).next()).collect();
        let ((stop, stopped), inbox) = (UnixStream::pair()?, self.inbox.clone());
        let child = tokio::process::Command::from(command).spawn()?;
        let job = Pid::from_raw(child.id().ok_or(io::ErrorKind::NotFound)? as i32);
        let relay = std::thread::Builder::new().name("signals".into()).spawn(move || {
            let mut inbox = lock(&inbox);
            for signal in early {
                sys::send_signal(job, signal.into());
                inbox.reached_the_group(signal);
            }
            inbox.pass_on(job, &stopped);
        })?;
        Ok(Running { child, relay, stop })
    }

    /// The signal that has asked the job to end, if any has. Call it only while no job runs.
    pub fn end_request(&self) -> Option<i32> {
        let mut inbox = lock(&self.inbox);
        while let Some(signal) = inbox.next() {
            // The helper must not keep its copy, and take it for one of the next run's.
            inbox.reached_the_group(signal);
        }
        inbox.end_request
    }

    /// Waits for an [`end_request`](Self::end_request).
    pub async fn await_end(&self) -> i32 {
        loop {
            match self.end_request() {
                Some(signal) => return signal,
                None => tokio::time::sleep(IDLE_POLL).await,
            }
        }
    }
}

fn lock(inbox: &Mutex<Inbox>) -> MutexGuard<'_, Inbox> {
    inbox.lock().expect("a panic ends the process")
}

impl Inbox {
    fn pass_on(&mut self, job: Pid, stopped: &UnixStream) {
        loop {
            let mut watched = [stopped.as_fd(), self.received.as_fd()]
                .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
            if poll(&mut watched, PollTimeout::NONE).is_ok() && watched[0].any() == Some(true) {
                return;
            }
            while let Some(signal) = self.next() {
                if !(self.reached_the_group(signal) && getpgid(Some(job)) == Ok(getpgrp())) {
                    sys::send_signal(job, signal.into());
                }
            }
        }
    }

    /// Leaves out what we caused ourselves, such as SIGPIPE.
    fn next(&mut self) -> Option<u8> {
        let mut pending = std::iter::from_fn(|| self.received.read_signal().ok()?);
        let signal = pending.find(|info| info.ssi_pid != std::process::id())?.ssi_signo as i32;
        if END_REQUESTS.iter().any(|&request| request as i32 == signal) {
            self.end_request.get_or_insert(signal);
        }
        Some(signal as u8)
    }

    fn reached_the_group(&mut self, signal: u8) -> bool {
        let mut answer = [0];
        self.helper = self.helper.take().filter(|mut helper| {
            helper.write_all(&[signal]).and_then(|()| helper.read_exact(&mut answer)).is_ok()
        });
        answer == [1]
    }
}

/// Is asked a signal's number, and answers whether it has got that signal. All are blocked here.
pub fn serve_as_helper() -> io::Result<()> {
    let mut signal = [0];
    while stdin().read_exact(&mut signal).is_ok() {
        stdout().write_all(&[sys::take_signal(signal[0].into(), GRACE).into()])?;
        stdout().flush()?;
    }
    Ok(())
}
