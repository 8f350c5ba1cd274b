//! Posts transitions to the webhook.
//!
//! It reads them from the journal, as any other reader does, so a receiver that is slow or down can
//! only make it miss some. No message names the URL, which is often the secret.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use hyper::StatusCode;
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    api::{Batch, EventKind},
    config::Config,
    event::{Event, Events},
    net::{self, Dialer, Failure},
    snapshot::{Part, Published},
};

/// Transitions that come within this time of the first go in one batch.
const GATHER: Duration = Duration::from_secs(1);
const MAX_BATCH: usize = 100;
/// The seconds to wait before each try.
const WAITS: [u64; 5] = [0, 1, 2, 4, 8];
const TIMEOUT: Duration = Duration::from_secs(10);

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// The events that were given up on, or had left the journal before their turn came.
pub fn dropped() -> u64 {
    DROPPED.load(Relaxed)
}

pub struct Webhook {
    /// The node's or the host's name.
    pub agent: String,
    pub config: watch::Receiver<Arc<Config>>,
    pub dialer: Dialer,
    pub events: Events,
}

impl Webhook {
    pub async fn follow(mut self, Published { mut journal, .. }: Published) {
        let (started, mut sent) = (format!("{:.3}", Timestamp::now()), 0);
        loop {
            if self.config.borrow().admin.webhook.is_none() {
                self.events.send(Event::Trouble(Part::Webhook, None)).await;
                if self.config.wait_for(|it| it.admin.webhook.is_some()).await.is_err() {
                    return;
                }
                sent = journal.borrow().back().map_or(0, |it| it.id);
            }
            if journal.wait_for(|all| all.back().is_some_and(|it| it.id > sent)).await.is_err() {
                return;
            }
            sleep(GATHER).await;
            let mut events = Vec::new();
            let after = sent;
            for event in journal.borrow().iter().filter(|it| it.id > after) {
                if events.len() == MAX_BATCH {
                    break;
                }
                DROPPED.fetch_add(event.id - sent - 1, Relaxed);
                sent = event.id;
                events.extend((event.kind == EventKind::Transition).then(|| event.clone()));
            }
            if !events.is_empty() {
                let batch =
                    Batch { version: 1, agent: &self.agent, started: &started, events: &events };
                if !self
                    .deliver(serde_json::to_vec(&batch).expect("events are plain data").into())
                    .await
                {
                    DROPPED.fetch_add(events.len() as u64, Relaxed);
                }
            }
        }
    }

    /// Says whether the batch has arrived.
    async fn deliver(&self, json: Bytes) -> bool {
        for wait in WAITS {
            sleep(Duration::from_secs(wait)).await;
            let Some(webhook) = self.config.borrow().admin.webhook.clone() else { break };
            let answer = timeout(TIMEOUT, net::post(&self.dialer, &webhook, json.clone())).await;
            let answer = answer.unwrap_or(Err(Failure::Timeout));
            let trouble =
                problem(&answer).map(|why| format!("the webhook takes no transitions: {why}"));
            self.events.send(Event::Trouble(Part::Webhook, trouble)).await;
            match answer {
                Ok(StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) | Err(_) => {}
                Ok(status) if status.is_server_error() => {}
                Ok(status) => return status.is_success(),
            }
        }
        false
    }
}

/// The text of a TLS error may hold the host's name, so that is left out.
fn problem(answer: &Result<StatusCode, Failure>) -> Option<String> {
    Some(match answer {
        Ok(status) if status.is_success() => return None,
        Ok(status) => format!("HTTP {}", status.as_u16()),
        Err(
            it @ (Failure::NoSuchName
            | Failure::Refused
            | Failure::ConnectTimeout
            | Failure::Timeout),
        ) => it.to_string(),
        Err(Failure::Certificate(_) | Failure::Untrusted(_)) => {
            "its certificate is not valid, or not trusted".into()
        }
        Err(_) => "the connection failed".into(),
    })
}
