//! One scrape of the metrics, encoded by the `prometheus` crate and sent in batches.
//!
//! With 10,000 endpoints the metrics are some 14 MB of text. A registry was rejected, since it builds
//! an object for every series before it encodes the first, which took 90 MiB. Here only one batch of
//! series exists at a time, and the next is built when the reader has taken it.

use std::{mem::take, slice, time::Duration};

use bytes::Bytes;
use prometheus::{
    TextEncoder,
    proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType},
};
use tokio::sync::mpsc;

use crate::routes::Latency;

/// The series that are encoded at a time. As text they are some 20 kB, or 200 kB of histograms.
const BATCH: usize = 256;

type Labels<'a> = &'a [(&'a str, &'a str)];

/// The format wants the series of one name together, so each family is written in one go.
pub struct Scrape {
    /// The current family, with the series that have not been encoded yet.
    family: MetricFamily,
    /// An earlier batch has had this family's `HELP` and `TYPE`.
    is_continued: bool,
    text: String,
    batches: mpsc::Sender<Bytes>,
}

impl Scrape {
    /// The text goes to `batches`.
    pub fn new(batches: mpsc::Sender<Bytes>) -> Self {
        Self { family: MetricFamily::default(), is_continued: false, text: String::new(), batches }
    }

    /// Begins a family. A name that ends in `_total` is a counter, one that ends in `_seconds` a
    /// histogram, and any other a gauge. A family that gets no series is left out.
    pub fn family(&mut self, name: &str, help: &str) -> &mut Self {
        self.encode();
        self.family.set_name(name.into());
        self.family.set_help(help.into());
        self.family.set_field_type(match name.rsplit('_').next() {
            Some("total") => MetricType::COUNTER,
            Some("seconds") => MetricType::HISTOGRAM,
            _ => MetricType::GAUGE,
        });
        self.is_continued = false;
        self
    }

    /// Adds a series to a counter or a gauge.
    pub fn add(&mut self, labels: Labels, value: u64) {
        let mut series = series(labels);
        if self.family.get_field_type() == MetricType::COUNTER {
            let mut counter = Counter::default();
            counter.set_value(value as f64);
            series.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value as f64);
            series.set_gauge(gauge);
        }
        self.family.mut_metric().push(series);
    }

    /// Adds a series to a histogram.
    pub fn add_histogram(&mut self, labels: Labels, latency: &Latency) {
        let mut so_far = 0;
        // The encoder adds the bucket that has no bound.
        let cumulate = |(bound, count): (Option<Duration>, u64)| {
            so_far += count;
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound?.as_secs_f64());
            bucket.set_cumulative_count(so_far);
            Some(bucket)
        };
        let (mut series, mut histogram) = (series(labels), Histogram::default());
        histogram.set_bucket(latency.buckets().filter_map(cumulate).collect());
        histogram.set_sample_count(so_far);
        histogram.set_sample_sum(latency.sum().as_secs_f64());
        series.set_histogram(histogram);
        self.family.mut_metric().push(series);
    }

    /// Adds the series of each item, and waits for the reader whenever a batch is full.
    pub async fn each<T>(&mut self, items: impl Iterator<Item = T>, add: impl Fn(&mut Self, T)) {
        for item in items {
            add(self, item);
            if self.family.get_metric().len() >= BATCH && !self.send().await {
                return;
            }
        }
    }

    /// Sends what is left.
    pub async fn finish(mut self) {
        self.send().await;
    }

    /// Says whether the reader is still there.
    async fn send(&mut self) -> bool {
        self.encode();
        self.batches.send(take(&mut self.text).into()).await.is_ok()
    }

    fn encode(&mut self) {
        if self.family.get_metric().is_empty() {
            return;
        }
        let text = TextEncoder.encode_to_string(slice::from_ref(&self.family));
        let text = text.expect("a family with a name and a series can be encoded");
        // The encoder begins every batch with `HELP` and `TYPE`, which a scrape may have only once.
        let repeated_lines = if self.is_continued { 2 } else { 0 };
        self.text.extend(text.splitn(repeated_lines + 1, '\n').last());
        self.family.mut_metric().clear();
        self.is_continued = true;
    }
}

fn series(labels: Labels) -> Metric {
    let pair = |&(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    Metric::from_label(labels.iter().map(pair).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_of_many_batches_has_one_header_and_every_series_once() {
        let (sender, mut batches) = mpsc::channel(16);
        crate::task::runtime().unwrap().block_on(async {
            let mut scrape = Scrape::new(sender);
            scrape.family("empty", "It has no series.");
            let add = |scrape: &mut Scrape, count| scrape.add(&[("name", "a\"\n")], count);
            scrape.family("calls_total", "Calls.").each(0..1_000, add).await;
            scrape.family("size", "The size.").add(&[], 7);
            scrape.finish().await;
        });
        let batches: Vec<_> = std::iter::from_fn(|| batches.try_recv().ok()).collect();
        let calls: String =
            (0..1_000).map(|count| format!("calls_total{{name=\"a\\\"\\n\"}} {count}\n")).collect();
        let expected = format!(
            "# HELP calls_total Calls.\n# TYPE calls_total counter\n{calls}\
             # HELP size The size.\n# TYPE size gauge\nsize 7\n"
        );
        assert_eq!((batches.len(), String::from_utf8(batches.concat()).unwrap()), (4, expected));
    }
}
