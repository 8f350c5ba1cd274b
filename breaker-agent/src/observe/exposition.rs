//! Prometheus's text format, sent piece by piece as it is written.
//!
//! With 10,000 endpoints the metrics are some 14 MB of text, which would double the agent's memory
//! for each scrape. The `prometheus` crate builds an object for every series first, and took 90 MiB.

use std::fmt::{Display, Write};

use bytes::Bytes;
use tokio::sync::mpsc;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4";
const PIECE: usize = 60 * 1024;
/// Room for the line that fills a piece.
const SPARE: usize = 4 * 1024;

/// The format wants the series of one name together, so each family is written in one go.
pub struct Exposition {
    text: String,
    pieces: mpsc::Sender<Bytes>,
    name: &'static str,
    /// The help of the current family, until its first series is written.
    help: Option<&'static str>,
}

impl Exposition {
    pub fn new(pieces: mpsc::Sender<Bytes>) -> Self {
        Self { text: String::with_capacity(PIECE + SPARE), pieces, name: "", help: None }
    }

    /// A name that ends in `_total` is a counter, and one that ends in `_seconds` a histogram.
    pub fn family(&mut self, name: &'static str, help: &'static str) -> &mut Self {
        (self.name, self.help) = (name, Some(help));
        self
    }

    pub fn add(&mut self, labels: &[(&str, &str)], value: u64) {
        self.begin_series("", labels);
        self.text.push_str(itoa::Buffer::new().format(value));
        self.text.push('\n');
    }

    /// A histogram's `_bucket`, `_sum` or `_count`.
    pub fn add_part(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        self.begin_series(suffix, labels);
        _ = writeln!(self.text, "{value}");
    }

    fn begin_series(&mut self, suffix: &str, labels: &[(&str, &str)]) {
        let Self { text, name, help, .. } = self;
        if let Some(help) = help.take() {
            let kind = match name.rsplit('_').next() {
                Some("total") => "counter",
                Some("seconds") => "histogram",
                _ => "gauge",
            };
            _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        }
        text.push_str(name);
        text.push_str(suffix);
        for (index, (label, value)) in labels.iter().enumerate() {
            text.push(if index == 0 { '{' } else { ',' });
            text.push_str(label);
            text.push_str("=\"");
            if value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
                text.push_str(
                    &value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"),
                );
            } else {
                text.push_str(value);
            }
            text.push('"');
        }
        text.push_str(if labels.is_empty() { " " } else { "} " });
    }

    /// Writes the series of each item, and waits for the reader whenever a piece is full.
    pub async fn each<T>(&mut self, items: impl Iterator<Item = T>, write: impl Fn(&mut Self, T)) {
        for item in items {
            write(self, item);
            if self.text.len() >= PIECE {
                let piece = std::mem::replace(&mut self.text, String::with_capacity(PIECE + SPARE));
                if self.pieces.send(piece.into()).await.is_err() {
                    return;
                }
            }
        }
    }

    pub async fn finish(self) {
        // The reader may have hung up.
        _ = self.pieces.send(self.text.into()).await;
    }
}
