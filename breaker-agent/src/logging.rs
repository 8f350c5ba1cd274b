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

pub fn start(format: Format, level: Level) -> io::Result<Log> {
    let (sender, lines) = mpsc::sync_channel::<Vec<u8>>(QUEUED_LINES);
    std::thread::Builder::new().name("log".into()).spawn(move || {
        for line in lines {
            if stderr().write_all(&line).is_err() {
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
