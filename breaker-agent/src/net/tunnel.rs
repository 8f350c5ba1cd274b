//! Reaches an endpoint through a company's HTTP proxy, with `CONNECT` (RFC 9110, section 9.3.6).

use http_body_util::Empty;
use hyper::{
    Request, StatusCode,
    body::Bytes,
    client::conn::http1,
    header::{HOST, PROXY_AUTHORIZATION},
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, task::spawn_local};

use super::failure::Failure;
use crate::{config::Location, task::Task};

/// `stream` leads to `proxy`. Only what the proxy says of the endpoint is the endpoint's fault.
pub async fn open(
    stream: TcpStream,
    proxy: &Location,
    to: &Location,
) -> Result<TcpStream, Failure> {
    let ours = |error: &dyn std::fmt::Display| Failure::of_forward_proxy(proxy, error);
    let (mut sender, connection) =
        http1::handshake(TokioIo::new(stream)).await.map_err(|it| ours(&it))?;
    let _driving = Task::from(spawn_local(async { _ = connection.with_upgrades().await }));
    let target = format!("{}:{}", to.authority.host(), to.port);
    let mut request = Request::connect(&target).header(HOST, &target);
    if let Some(credentials) = &proxy.authorization {
        request = request.header(PROXY_AUTHORIZATION, credentials);
    }
    let request = request.body(Empty::<Bytes>::new()).map_err(|it| ours(&it))?;
    let response = sender.send_request(request).await.map_err(|it| ours(&it))?;
    match response.status() {
        status if status.is_success() => {}
        StatusCode::GATEWAY_TIMEOUT => return Err(Failure::ConnectTimeout),
        status if status.is_server_error() => {
            return Err(Failure::Unreachable(format!("{} answered {status}", proxy.label)));
        }
        status => return Err(ours(&format!("it answered {status}"))),
    }
    // In TLS the client speaks first, so nothing has been read beyond the answer.
    let upgraded = hyper::upgrade::on(response).await.map_err(|it| ours(&it))?;
    let parts = upgraded.downcast::<TokioIo<TcpStream>>().map_err(|_| ours(&"no tunnel"))?;
    Ok(parts.io.into_inner())
}
