//! This module writes one line to the log for each request, where the upstream has `access_log`.
//! The line says who answered, or why the proxy did so itself.

use hyper::{Method, Request, Response};
use tokio::time::Instant;

use super::payload::Payload;
use crate::proxy::client::Client;

/// The line is written when this is dropped, so a request whose client hangs up gets one too.
pub struct Entry<'a> {
    upstream: &'a str,
    client: &'a Client,
    method: Method,
    /// It has no query, which often holds a token.
    path: String,
    began: Instant,
    status: Option<u16>,
    endpoint: Option<String>,
    /// Why the answer is our own.
    reason: Option<String>,
}

impl<'a> Entry<'a> {
    /// Notes what was asked, and starts the clock.
    pub fn new<B>(upstream: &'a str, client: &'a Client, request: &Request<B>) -> Self {
        let (method, path) = (request.method().clone(), request.uri().path().into());
        let reason = Some("the client hung up".into());
        Self {
            upstream,
            client,
            method,
            path,
            began: Instant::now(),
            status: None,
            endpoint: None,
            reason,
        }
    }

    /// Writes the line, with the response.
    pub fn finish(mut self, response: &Response<Payload>) {
        self.status = Some(response.status().as_u16());
        self.endpoint =
            response.body().endpoint().map(|endpoint| endpoint.connector.location.label.clone());
        self.reason = response
            .body()
            .own_text()
            .map(|text| String::from_utf8_lossy(text.trim_ascii()).into());
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        tracing::info!(
            upstream = self.upstream,
            client = self.client.peer.to_str().ok(),
            method = self.method.as_str(),
            path = self.path,
            status = self.status,
            ms = self.began.elapsed().as_millis() as u64,
            endpoint = self.endpoint,
            reason = self.reason,
            "request"
        );
    }
}
