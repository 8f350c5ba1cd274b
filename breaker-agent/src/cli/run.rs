//! `run`

use std::time::Duration;

use anyhow::Result;
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::interval,
};

use super::args::{AgentOptions, Global, UsageError};
use crate::{
    agent::{Agent, Chore},
    bpf::cgroup,
    config::Mode,
    logging, task,
};

const SHORTEST_PING: Duration = Duration::from_millis(10);

pub fn run(global: &Global, options: &AgentOptions, shutdown_delay: Duration) -> Result<()> {
    let source = options.source(global, Mode::Run)?;
    let config = source.load()?;
    let choice = config.kernel.cgroup.as_ref().ok_or_else(|| {
        UsageError("`run` needs to know whose connections to guard; set kernel.cgroup or --cgroup to pod, pods, host, off or a cgroup v2 directory".into())
    })?;
    let cgroup = cgroup::resolve(choice)?;
    let _log = logging::start(options.log_format, options.log_level)?;
    task::runtime()?.block_on(async {
        let mut hangup = signal(SignalKind::hangup())?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let guarded = cgroup.as_ref().map_or("off".into(), |path| path.display().to_string());
        let (enforcing, observe_only) = (config.is_enabled(), config.observe_only);
        let mut agent = Agent::start(source, config, cgroup, options.workers).await?;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), cgroup = guarded, enforcing, "ready");
        if observe_only {
            tracing::info!("observing only, since `observe_only` is on");
        } else if !enforcing {
            tracing::info!(
                "observing only; set `enabled = true` under [circuit_breaker] to stop traffic"
            );
        }
        notify_systemd(NotifyState::Ready);
        let mut microseconds = 0;
        let is_watched = sd_notify::watchdog_enabled(false, &mut microseconds);
        let mut pings = interval(Duration::from_micros(microseconds / 3).max(SHORTEST_PING));
        loop {
            tokio::select! {
                chore = agent.next_chore() => agent.attend(chore).await,
                _ = pings.tick(), if is_watched => {
                    agent.ping().await;
                    notify_systemd(NotifyState::Watchdog);
                }
                _ = hangup.recv() => agent.attend(Chore::Reload(None)).await,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
        }
        tracing::info!("stopping: nothing is refused any more, and running requests may finish");
        notify_systemd(NotifyState::Stopping);
        // Draining may take longer than the watchdog allows, and has a limit of its own.
        if is_watched {
            notify_systemd(NotifyState::WatchdogUsec(0));
        }
        // A second signal does not wait.
        tokio::select! {
            () = agent.drain(shutdown_delay) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    })
}

/// It does nothing outside systemd.
fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
