//! The log, on standard error.

use std::io::stderr;

use tracing::{Level, level_filters::LevelFilter};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

/// Past this many waiting lines, more are dropped: a stuck log reader must not stall the circuits.
const QUEUED_LINES: usize = 1_024;

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// The queue is flushed when the guard is dropped.
pub fn start(format: Format, level: Level) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(QUEUED_LINES)
        .thread_name("log")
        .finish(stderr());
    let layer = fmt::layer().with_writer(writer);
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
    guard
}
