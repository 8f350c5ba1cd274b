//! HTTP clients: a proper one, and one that sends whatever bytes it is given.

use std::{
    convert::Infallible,
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Frame, Incoming},
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::runtime::{Builder, Runtime};

use crate::{PATIENCE, PROXY};

pub type Body = BoxBody<Bytes, Infallible>;

/// `length` bytes that do not repeat at any power of two, so a misplaced block changes their digest.
pub fn pattern(length: usize) -> impl Iterator<Item = Bytes> + Send + Sync {
    const BLOCK: usize = 65_521;
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Bytes =
        std::iter::repeat_with(|| random.u8(..)).take(length.min(BLOCK) + 251).collect();
    (0..length)
        .step_by(BLOCK)
        .map(move |start| noise.slice(start % 251..start % 251 + BLOCK.min(length - start)))
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Reply {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

/// On a new connection.
#[track_caller]
pub fn get(host: &str, path: &str) -> Reply {
    Http::connect(host).request("GET", path, &[], "")
}

#[track_caller]
pub fn proxy_get(path: &str) -> Reply {
    get(PROXY, path)
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

/// One connection.
pub struct Http {
    host: String,
    sender: Sender,
    patience: Duration,
    runtime: Runtime,
}

impl Http {
    #[track_caller]
    pub fn connect(host: &str) -> Self {
        Self::over(TcpStream::connect(host).unwrap(), false)
    }

    pub fn connect_http2(host: &str) -> Self {
        Self::over(TcpStream::connect(host).unwrap(), true)
    }

    pub fn over(stream: TcpStream, http2: bool) -> Self {
        Self::try_over(stream, http2).unwrap()
    }

    /// HTTP/2 begins with a write, which fails if the server has gone meanwhile.
    pub fn try_over(stream: TcpStream, http2: bool) -> hyper::Result<Self> {
        let host = stream.peer_addr().map_or("gone".into(), |address| address.to_string());
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let sender = runtime.block_on(async {
            let io = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
            if http2 {
                let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
                tokio::spawn(connection);
                hyper::Result::Ok(Sender::Http2(sender))
            } else {
                let (sender, connection) = http1::handshake(io).await?;
                tokio::spawn(connection);
                Ok(Sender::Http1(sender))
            }
        })?;
        // An upload of a gigabyte is all in one wait.
        Ok(Self { host, sender, patience: PATIENCE * 6, runtime })
    }

    /// Gives up if the response's headers, or then its body, take longer than this.
    pub fn patient_for(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    #[track_caller]
    pub fn request(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Reply {
        self.try_request(method, path, headers, body).unwrap()
    }

    pub fn try_request(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<Reply, String> {
        let (head, body) =
            self.send(method, path, headers, Full::from(body.to_owned()).boxed())?.into_parts();
        let collected = self.within_patience(body.collect())?;
        let trailers = collected.trailers().cloned().unwrap_or_default();
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: collected.to_bytes(),
            trailers,
        })
    }

    /// Sends a body of unknown length, and passes each piece of the answer to `receive`.
    pub fn stream(
        &mut self,
        method: &str,
        path: &str,
        pieces: impl Iterator<Item = Bytes> + Send + Sync + 'static,
        mut receive: impl FnMut(Bytes),
    ) {
        let frames = futures_util::stream::iter(pieces.map(|piece| Ok(Frame::data(piece))));
        let mut body = self
            .send(method, path, &[], BodyExt::boxed(StreamBody::new(frames)))
            .unwrap()
            .into_body();
        while let Some(frame) =
            self.within_patience(async { body.frame().await.transpose() }).unwrap()
        {
            receive(frame.into_data().unwrap());
        }
    }

    fn send(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Body,
    ) -> Result<Response<Incoming>, String> {
        let mut request = Request::builder().method(method);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let sending = async {
            match &mut self.sender {
                Sender::Http1(sender) => {
                    let named = headers.iter().any(|(name, _)| *name == "host");
                    let request = if named { request } else { request.header("host", &self.host) };
                    sender.ready().await?;
                    sender.send_request(request.uri(path).body(body).unwrap()).await
                }
                Sender::Http2(sender) => {
                    sender
                        .send_request(
                            request.uri(format!("http://{}{path}", self.host)).body(body).unwrap(),
                        )
                        .await
                }
            }
        };
        let result =
            self.runtime.block_on(async { tokio::time::timeout(self.patience, sending).await });
        result.map_err(|_| "no response".to_owned())?.map_err(|error| format!("{error:?}"))
    }

    fn within_patience<T>(
        &self,
        work: impl Future<Output = hyper::Result<T>>,
    ) -> Result<T, String> {
        let result =
            self.runtime.block_on(async { tokio::time::timeout(self.patience, work).await });
        result.map_err(|_| "the body stalled".to_owned())?.map_err(|error| format!("{error:?}"))
    }
}

pub struct Raw(pub TcpStream);

impl Raw {
    /// Connects to the proxy and sends `text`.
    pub fn send(text: &str) -> Self {
        let mut raw = Self::over(TcpStream::connect(PROXY).unwrap());
        raw.write(text);
        raw
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    /// The peer may rightly have hung up on it.
    pub fn write(&mut self, text: &str) {
        _ = self.0.write_all(text.as_bytes());
    }

    /// Up to and including `end`, or all that comes before the peer closes.
    #[track_caller]
    pub fn read_until(&mut self, end: &str) -> String {
        let (mut bytes, mut byte) = (Vec::new(), [0]);
        while !bytes.ends_with(end.as_bytes()) {
            match self.0.read(&mut byte) {
                Ok(1) => bytes.push(byte[0]),
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    panic!("nothing more came after {:?}", String::from_utf8_lossy(&bytes))
                }
                _ => break,
            }
        }
        String::from_utf8_lossy(&bytes).into()
    }

    #[track_caller]
    pub fn read_head(&mut self) -> String {
        self.read_until("\r\n\r\n")
    }

    #[track_caller]
    pub fn read_to_end(&mut self) -> String {
        self.read_until("\0never\0")
    }
}
