//! What a host name resolves to. The DNS source writes it, and dials and the control loop read it.

use std::net::IpAddr;

use tokio::sync::watch;

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// Sorted, and never empty.
    Found(Vec<IpAddr>),
    NoSuchName,
    ResolverDown,
}

#[derive(Default)]
pub struct Name {
    /// The last good answer, which stands while the resolver is down, and whether it is down.
    latest: watch::Sender<Option<(Answer, bool)>>,
}

impl Name {
    pub fn set(&self, answer: Answer) {
        let down = answer == Answer::ResolverDown;
        self.latest.send_modify(|latest| {
            let last_good = latest.take().filter(|_| down).map(|(answer, _)| answer);
            *latest = Some((last_good.unwrap_or(answer), down));
        });
    }

    /// It is empty until the name is found.
    pub fn ips(&self) -> Vec<IpAddr> {
        match &*self.latest.borrow() {
            Some((Answer::Found(ips), _)) => ips.clone(),
            _ => Vec::new(),
        }
    }

    /// Waits for the first look-up to end.
    pub async fn answer(&self) -> Answer {
        let mut changes = self.latest.subscribe();
        let latest = changes.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        latest.map_or(Answer::ResolverDown, |(answer, _)| answer)
    }

    pub fn problem(&self) -> Option<&'static str> {
        match *self.latest.borrow() {
            None => Some("not looked up yet"),
            Some((Answer::NoSuchName, _)) => Some("no such name"),
            Some((Answer::ResolverDown, _)) => Some("the resolver does not answer"),
            Some((Answer::Found(_), down)) => {
                down.then_some("the resolver does not answer; using its last answer")
            }
        }
    }
}
