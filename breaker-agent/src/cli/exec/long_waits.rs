//! Tells a job's log what the job is stuck on, while it is stuck.
//!
//! It is handed the waits about once a second, and returns the lines that are due. A healthy job
//! must stay quiet, so a connection that may only be idle is left out, and so is one to the job's own
//! servers on loopback. The report lists those too.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use super::summary;
use crate::api::{Wait, WaitState};

/// A wait gets a line when it has lasted so long, and again each time that has doubled.
const FIRST_LINE: Duration = Duration::from_secs(30);
const MAX_LINES_AT_ONCE: usize = 5;

/// When each program's wait for each address is next told. A crowd of connections gets one line.
#[derive(Default)]
pub struct LongWaits(HashMap<(Option<String>, SocketAddr), Duration>);

impl LongWaits {
    /// `waits` has the longest first. The lines suggest `--max-wait` if the job is `without_limit`.
    pub fn lines(&mut self, waits: &[Wait], without_limit: bool) -> Vec<String> {
        let (before, mut lines) = (std::mem::take(&mut self.0), Vec::new());
        for wait in
            waits.iter().filter(|wait| !wait.may_be_idle && !wait.address.ip().is_loopback())
        {
            let (key, waited) =
                ((wait.program.clone(), wait.address), Duration::from_millis(wait.waited_ms));
            if waited < FIRST_LINE || self.0.contains_key(&key) {
                continue;
            }
            let mut due = before.get(&key).copied().unwrap_or(FIRST_LINE);
            if waited >= due && lines.len() < MAX_LINES_AT_ONCE {
                let suggests = without_limit && wait.state != WaitState::Connecting;
                let hint =
                    if suggests { "; --max-wait DURATION would end such a wait" } else { "" };
                lines.push(summary::wait_line(wait) + hint);
            }
            while due <= waited {
                due *= 2;
            }
            self.0.insert(key, due);
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(address: &str, seconds: u64, may_be_idle: bool) -> Wait {
        Wait {
            program: Some("curl".into()),
            pid: Some(7),
            pod: None,
            names: vec!["a.example.com".into()],
            address: address.parse().unwrap(),
            waited_ms: seconds * 1_000,
            state: WaitState::Unanswered,
            bytes_per_second: None,
            may_be_idle,
        }
    }

    #[test]
    fn a_crowd_gets_one_line_at_30_s_and_at_each_doubling_and_idle_or_local_connections_get_none() {
        let mut long_waits = LongWaits::default();
        let mut told = Vec::new();
        for second in 5..250 {
            let waits = [
                ("192.0.2.1:80", false),
                ("192.0.2.1:80", false),
                ("192.0.2.2:80", true),
                ("127.0.0.1:80", false),
            ];
            let lines = long_waits.lines(&waits.map(|(at, idle)| wait(at, second, idle)), true);
            told.extend(lines.into_iter().map(|line| (second, line)));
        }
        assert_eq!(told.iter().map(|(second, _)| *second).collect::<Vec<_>>(), [30, 60, 120, 240]);
        let expected = "curl (pid 7) has waited 30 s for a.example.com (192.0.2.1:80): acknowledged, \
            and not answered; --max-wait DURATION would end such a wait";
        assert_eq!(told[0].1, expected);
    }
}
