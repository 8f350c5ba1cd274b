//! Posts transitions to the webhook, or keeps Alertmanager's alerts up to date.
//!
//! It reads the journal as any other reader does, on a thread of its own, so a receiver that is slow
//! or down can only make it miss some events. No message names the URL, which is often the secret.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use bytes::Bytes;
use hyper::StatusCode;
use jiff::Timestamp;
use serde::Serialize;
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use super::{
    alerts::{self, Alerts, RENEWAL},
    status::status,
};
use crate::{
    api::EventKind,
    config::{self, Config},
    event::{Event, Events},
    net::{self, Dialer, Failure},
    snapshot::{Part, Published},
    task,
};

/// Transitions that come within this time of the first go in one batch.
const GATHER: Duration = Duration::from_secs(1);
const MAX_BATCH: usize = 100;
/// The seconds to wait before each try.
const WAITS: [u64; 5] = [0, 1, 2, 4, 8];
const TIMEOUT: Duration = Duration::from_secs(10);
/// For how long the agent's exit waits for what has not been posted yet.
const LAST_CHANCE: Duration = Duration::from_secs(3);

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

/// Has the rest posted, however the agent comes to its end.
pub struct FlushOnDrop {
    /// To drop it asks for that.
    running: Option<oneshot::Sender<()>>,
    done: mpsc::Receiver<()>,
}

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        self.running = None;
        if self.done.recv_timeout(LAST_CHANCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("the webhook has not answered, so the last transitions may be lost");
        }
    }
}

impl Webhook {
    /// Posts until the result is dropped.
    pub fn start(self, published: Published) -> io::Result<FlushOnDrop> {
        let ((running, ended), (is_done, done)) = (oneshot::channel::<()>(), mpsc::channel());
        let started = format!("{:.3}", Timestamp::now());
        let mut poster = Poster { to: self, published, started, sent: 0, firing: Alerts::new() };
        task::spawn_thread("webhook", move || {
            Ok(async move {
                tokio::select! {
                    () = poster.follow() => {}
                    _ = ended => poster.flush().await,
                }
                _ = is_done.send(());
            })
        })?;
        Ok(FlushOnDrop { running: Some(running), done })
    }
}

struct Poster {
    to: Webhook,
    published: Published,
    started: String,
    /// The id of the last event that was posted or given up on.
    sent: u64,
    /// What Alertmanager was last told.
    firing: Alerts,
}

impl Poster {
    fn webhook(&self) -> Option<config::Webhook> {
        self.to.config.borrow().admin.webhook.clone()
    }

    fn newest(&self) -> u64 {
        self.published.journal.borrow().back().map_or(0, |event| event.id)
    }

    async fn follow(&mut self) {
        loop {
            if self.webhook().is_none() {
                self.to.events.send(Event::Trouble(Part::Webhook, None)).await;
                if self.to.config.wait_for(|it| it.admin.webhook.is_some()).await.is_err() {
                    return;
                }
                self.sent = self.newest();
            }
            let (journal, sent) = (&mut self.published.journal, self.sent);
            let news = journal.wait_for(|all| all.back().is_some_and(|event| event.id > sent));
            if matches!(timeout(RENEWAL, news).await, Ok(Err(_))) {
                return;
            }
            sleep(GATHER).await;
            self.post_next(&WAITS).await;
        }
    }

    /// Posts what is left at once, with one try for each batch.
    async fn flush(&mut self) {
        if self.webhook().is_some() {
            self.to.events.flush().await;
            let last = self.newest();
            while self.sent < last && self.post_next(&[0]).await {}
        }
    }

    /// Says whether it has arrived. If this is cancelled, the same is posted the next time.
    async fn post_next(&mut self, waits: &[u64]) -> bool {
        match self.webhook().map(|webhook| webhook.is_alertmanager()) {
            Some(true) => self.post_alerts(waits).await,
            Some(false) => self.post_events(waits).await,
            None => false,
        }
    }

    async fn post_events(&mut self, waits: &[u64]) -> bool {
        let (mut events, mut last, mut missed) = (Vec::new(), self.sent, 0);
        for event in self.published.journal.borrow().iter().filter(|event| event.id > self.sent) {
            if events.len() == MAX_BATCH {
                break;
            }
            (missed, last) = (missed + event.id - last - 1, event.id);
            events.extend((event.kind == EventKind::Transition).then(|| event.clone()));
        }
        let batch = alerts::batch(&self.to.agent, &self.started, &events);
        let has_arrived = events.is_empty() || self.deliver(&batch, waits).await;
        DROPPED.fetch_add(missed + if has_arrived { 0 } else { events.len() as u64 }, Relaxed);
        self.sent = last;
        has_arrived
    }

    /// If this does not arrive, the next post says it all again, and what is over lapses by itself.
    async fn post_alerts(&mut self, waits: &[u64]) -> bool {
        let (last, snapshot) = (self.newest(), self.to.events.snapshot().await);
        let now = Timestamp::now();
        let firing = alerts::firing(&self.to.agent, &status(&snapshot).down, now);
        drop(snapshot);
        let update = alerts::update(&firing, &self.firing, now);
        // Should this be cancelled or fail, Alertmanager may have taken the alerts even so.
        self.firing.extend(firing.clone());
        let has_arrived = update.is_empty() || self.deliver(&update, waits).await;
        if has_arrived {
            self.firing = firing;
        } else {
            self.firing.retain(|target, _| firing.contains_key(target));
        }
        self.sent = last;
        has_arrived
    }

    /// Tries after each of the `waits`, and says whether the body has arrived.
    async fn deliver(&self, body: &impl Serialize, waits: &[u64]) -> bool {
        let json = Bytes::from(serde_json::to_vec(body).expect("it is plain data"));
        for &wait in waits {
            sleep(Duration::from_secs(wait)).await;
            let Some(webhook) = self.webhook() else { break };
            let answer = timeout(TIMEOUT, net::post(&self.to.dialer, &webhook, json.clone())).await;
            let answer = answer.unwrap_or(Err(Failure::Timeout));
            let trouble =
                problem(&answer).map(|why| format!("the webhook takes no transitions: {why}"));
            self.to.events.send(Event::Trouble(Part::Webhook, trouble)).await;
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
