//! The log, on standard error.
//!
//! Standard error may be a pipe that nobody reads. So one thread does all the writing, lines that
//! find its queue full are dropped and counted, and the process waits only briefly for it to finish.

use std::{
    io::{self, Write, stderr},
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    time::{Duration, Instant},
};

use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

const QUEUED_LINES: usize = 1_024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static DROPPED: AtomicU64 = AtomicU64::new(0);
/// The lines that are queued, or being written.
static UNWRITTEN: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Dropping it waits for the queue to be written, up to [`FLUSH_TIMEOUT`].
pub struct Log(Queue);

#[derive(Clone)]
struct Queue(SyncSender<Vec<u8>>);

/// Starts the log of a service, which names each endpoint by its whole URL.
pub fn start(format: Format, level: Level) -> io::Result<Log> {
    start_with(format, level, |line| line)
}

/// Starts the log of a job. Many more people read that, so it has [`origins_only`].
pub fn start_for_job(format: Format, level: Level) -> io::Result<Log> {
    start_with(format, level, |line| origins_only(&String::from_utf8_lossy(&line)).into())
}

/// `text` with each URL cut down to its scheme, host and port, since a token may be anywhere else.
pub fn origins_only(mut text: &str) -> String {
    let mut shown = String::new();
    while let Some((before, rest)) = text.split_once("://") {
        // A quote ends a field of the log, and a backslash begins an escape in one.
        let length = rest.find(|c: char| c.is_whitespace() || "\"\\\x1b".contains(c));
        let url = rest[..length.unwrap_or(rest.len())].trim_end_matches([',', ';', ':', '.', ')']);
        let authority = url.split(['/', '?', '#']).next().unwrap_or_default();
        shown.extend([before, "://", authority.rsplit('@').next().unwrap_or_default()]);
        text = &rest[url.len()..];
    }
    shown + text
}

fn start_with(format: Format, level: Level, edit: fn(Vec<u8>) -> Vec<u8>) -> io::Result<Log> {
    let (sender, lines) = mpsc::sync_channel::<Vec<u8>>(QUEUED_LINES);
    std::thread::Builder::new().name("log".into()).spawn(move || {
        for line in lines {
            if stderr().write_all(&edit(line)).is_err() {
                DROPPED.fetch_add(1, Relaxed);
            }
            UNWRITTEN.fetch_sub(1, Relaxed);
        }
    })?;
    let log = Log(Queue(sender));
    let queue = log.0.clone();
    let layer = fmt::layer().with_writer(move || queue.clone());
    let layer = match format {
        Format::Text => layer.boxed(),
        Format::Json => {
            layer.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
        }
    };
    // Libraries stay silent: their debug lines hold headers, and we report their errors ourselves.
    let ours =
        ["breaker_agent", "breaker_ebpf"].map(|target| (target, LevelFilter::from_level(level)));
    tracing_subscriber::registry().with(layer).with(Targets::new().with_targets(ours)).init();
    Ok(log)
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

impl Log {
    /// Adds a line as it is, whatever the log's format and level.
    pub fn print(&self, line: &str) {
        self.0.push(format!("{line}\n").into());
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let start = Instant::now();
        while UNWRITTEN.load(Relaxed) > 0 && start.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Queue {
    fn push(&self, line: Vec<u8>) {
        UNWRITTEN.fetch_add(1, Relaxed);
        if self.0.try_send(line).is_err() {
            UNWRITTEN.fetch_sub(1, Relaxed);
            DROPPED.fetch_add(1, Relaxed);
        }
    }
}

/// The formatter hands over each line in one call.
impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_origin_and_the_text_round_it() {
        for (text, shown) in [
            ("web (https://a.example.com/tok_1/x, b)", "web (https://a.example.com, b)"),
            (r#"{"a":"http://u:p@[::1]:81/t,u?v","b":1}"#, r#"{"a":"http://[::1]:81","b":1}"#),
            (r#"\"http://a/@t/(u)v\": http://b?t."#, r#"\"http://a\": http://b."#),
            ("not an http:// URL", "not an http:// URL"),
        ] {
            assert_eq!(origins_only(text), shown);
        }
    }
}
