//! This module checks a client's request, and makes it ready for any endpoint. It builds a fresh
//! copy for each attempt, and knows whether the request may be sent again.

use std::{rc::Rc, time::Duration};

use hyper::{
    HeaderMap, Method, Request, StatusCode, Version,
    body::{Body, Incoming},
    header::{self, HeaderName, HeaderValue},
    http::uri::PathAndQuery,
    upgrade::OnUpgrade,
};

use crate::{
    config::Upstream,
    net::{Failure, Sender},
    proxy::{
        body::{RequestBody, Upload},
        client::Client,
        http::{grpc::Call, headers, paths},
        upstream::Blame,
    },
    routes::Endpoint,
};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
/// A sidecar may call its node's agent, and that a central one. This many is a loop.
const MAX_HOPS: usize = 5;

pub struct Outbound<'a> {
    pub upstream: &'a Upstream,
    method: Method,
    pub path: PathAndQuery,
    headers: HeaderMap,
    /// `None` if there is no body.
    body: Option<Rc<RequestBody>>,
    /// An endpoint may have acted on it.
    sent: bool,
    pub call: Option<Call>,
    /// How long the client may keep its upload waiting. `None` for a stream.
    pub stall_timeout: Option<Duration>,
    /// The host that the client called the proxy by.
    pub host: Option<HeaderValue>,
    /// The client's connection, if it asks to switch protocols.
    pub upgrade: Option<OnUpgrade>,
}

impl<'a> Outbound<'a> {
    /// Checks the request, and gives it the headers that a proxy adds.
    pub fn new(
        mut request: Request<Incoming>,
        call: Option<Call>,
        client: &Client,
        upstream: &'a Upstream,
    ) -> Result<Self, Failure> {
        // TRACE would echo the endpoint's credentials.
        if matches!(*request.method(), Method::CONNECT | Method::TRACE) {
            return Err(Failure::Client(
                StatusCode::METHOD_NOT_ALLOWED,
                "CONNECT and TRACE are not proxied; use this port as the server's URL",
            ));
        }
        let switches =
            headers::has_hop_by_hop(request.headers()) && strip_connection_headers(&mut request)?;
        let upgrade = switches.then(|| hyper::upgrade::on(&mut request));
        let (parts, body) = request.into_parts();
        let mut headers = parts.headers;
        let host = match parts.uri.authority() {
            Some(authority) => {
                authority.as_str().rsplit('@').next().and_then(|host| host.parse().ok())
            }
            None => headers.get(header::HOST).cloned(),
        };
        let path = match parts.uri.into_parts().path_and_query {
            Some(path)
                if path.as_str().starts_with('/')
                    || (path == "*" && parts.method == Method::OPTIONS) =>
            {
                path
            }
            // `http://host?query` has a query and no path.
            Some(path) if path.as_str().starts_with('?') => {
                format!("/{}", path.as_str()).parse().unwrap_or(path)
            }
            _ => {
                return Err(Failure::Client(
                    StatusCode::BAD_REQUEST,
                    "the request's target must be a path",
                ));
            }
        };

        if parts.version == Version::HTTP_2 && headers.contains_key(header::COOKIE) {
            // HTTP/2 may split cookies, and HTTP/1 may not.
            headers.insert(
                header::COOKIE,
                headers::join(headers.get_all(header::COOKIE).iter(), "; "),
            );
        }
        if headers::items(&headers, header::VIA)
            .filter(|hop| hop.ends_with(" breaker-agent"))
            .count()
            >= MAX_HOPS
        {
            return Err(Failure::Client(
                StatusCode::LOOP_DETECTED,
                "the request keeps coming back to breaker-agent; an endpoint leads to a proxy port",
            ));
        }
        let via = HeaderValue::from_static(match parts.version {
            Version::HTTP_10 => "1.0 breaker-agent",
            Version::HTTP_2 => "2 breaker-agent",
            _ => "1.1 breaker-agent",
        });
        headers::append(&mut headers, header::VIA, &via, ", ");
        headers::append(&mut headers, FORWARDED_FOR, &client.peer, ", ");
        headers.insert(FORWARDED_PROTO, HeaderValue::from_static("http"));
        match &host {
            Some(host) => headers.insert(FORWARDED_HOST, host.clone()),
            None => headers.remove(FORWARDED_HOST),
        };
        let body = RequestBody::new(body, &client.activity.meter);
        let is_stream = body.is_some() && headers::is_endless(&headers);
        let stall_timeout = (!is_stream).then_some(client.limits.stall_timeout);
        Ok(Self {
            upstream,
            method: parts.method,
            path,
            headers,
            body,
            sent: false,
            call,
            stall_timeout,
            host,
            upgrade,
        })
    }

    /// Whether no endpoint has seen it, or sending it twice does no harm.
    pub fn can_be_sent(&self) -> bool {
        !self.sent || self.is_repeatable()
    }

    /// Says whether sending it twice does no harm.
    pub fn is_repeatable(&self) -> bool {
        self.body.is_none() && self.method.is_idempotent()
    }

    /// Says whether it only reads (RFC 9110, section 9.2.1).
    pub fn is_safe(&self) -> bool {
        self.body.is_none() && self.method.is_safe()
    }

    /// The endpoint has certainly not acted on it.
    pub fn take_back(&mut self) {
        self.sent &= !self.body.as_ref().is_none_or(|body| body.is_whole());
    }

    /// For the time until the response's headers.
    pub fn blame(&self, timeout: Duration) -> Blame {
        Blame { body: self.body.clone(), call: self.call, fair_deadline: Some(timeout) }
    }

    /// For the time after them.
    pub fn into_blame(self) -> Blame {
        self.body.iter().for_each(|body| body.stop_keeping_unless_replayed());
        Blame { body: self.body, call: self.call, fair_deadline: None }
    }

    /// Builds the request for one attempt, and from then on counts it as sent.
    pub fn request_for(
        &mut self,
        endpoint: &Endpoint,
        sender: &Sender<Upload>,
    ) -> Result<Request<Upload>, Failure> {
        let meter = if let Sender::Http1(_, meter) = sender { Some(meter) } else { None };
        let upload = self
            .body
            .as_ref()
            .map(|body| Upload::new(body, meter.cloned(), endpoint.gets_credentials));
        let mut request = Request::new(upload.unwrap_or_default());
        *request.method_mut() = self.method.clone();
        *request.headers_mut() = self.headers.clone();
        endpoint.withhold_credentials(request.headers_mut());
        let (base, path) = (&endpoint.connector.location.base, self.path.as_str());
        let target = match paths::after_base(self.upstream, path, &self.headers) {
            rest if path == "*" || (base.is_empty() && rest == path) => self.path.clone(),
            rest => format!("{base}{rest}")
                .try_into()
                .map_err(|_| Failure::Client(StatusCode::URI_TOO_LONG, "the path is too long"))?,
        };
        endpoint.connector.address(&mut request, target, sender)?;
        endpoint.connector.authorize(&mut request);
        self.sent = true;
        if self.body.is_none() {
            return Ok(request);
        }
        if meter.is_none() {
            // hyper shows no interim response of HTTP/2, whose flow control does the same job.
            request.headers_mut().remove(header::EXPECT);
            return Ok(request);
        }
        if request.body().size_hint().exact().is_none() {
            request
                .headers_mut()
                .insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if headers::has_item(request.headers(), header::EXPECT, "100-continue") {
            Upload::await_continue(&mut request);
        }
        Ok(request)
    }
}

/// Leaves only what the next hop needs too. Says whether the request asks to switch protocols.
fn strip_connection_headers(request: &mut Request<Incoming>) -> Result<bool, Failure> {
    let is_http11 = request.version() == Version::HTTP_11;
    let headers = request.headers_mut();
    if headers::items(headers, header::TRANSFER_ENCODING)
        .any(|coding| !coding.eq_ignore_ascii_case("chunked"))
    {
        return Err(Failure::Client(
            StatusCode::NOT_IMPLEMENTED,
            "the only transfer coding is chunked",
        ));
    }
    let takes_trailers = headers::has_item(headers, header::TE, "trailers");
    // A tunnel of h2c would carry requests past every rule here.
    let switches = is_http11
        && headers::has_item(headers, header::CONNECTION, "upgrade")
        && !headers::has_item(headers, header::UPGRADE, "h2c");
    let protocol = headers.get(header::UPGRADE).filter(|_| switches).cloned();
    headers::remove_hop_by_hop(headers);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    Ok(protocol.map(|protocol| keep_upgrade(headers, protocol)).is_some())
}

/// Puts back the two hop-by-hop headers that a switch of protocols needs.
pub fn keep_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}
