//! The servers and clients that run in the pods of the Kubernetes tests.
//!
//! A client prints a line for each call: its own name, when the call began, how long it took, and
//! `ok` with the page or else `failed` with the reason. A page is the backend's name.

use std::{
    fs,
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    thread,
    time::Duration,
};

use breaker_tests::{Authority, client_hello};
use bytes::Bytes;
use clap::{Parser, ValueEnum};
use http_body_util::{BodyExt, Empty, Full};
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{net::TcpListener, time::sleep};

#[derive(Parser)]
enum Role {
    /// Serves HTTP/1 and HTTP/2, or only the handshake of TLS
    Serve {
        port: u16,
        #[arg(long)]
        tls: bool,
    },
    /// Makes each call on a connection of its own
    Call {
        name: String,
        target: SocketAddr,
        #[arg(long, default_value_t = 0.1)]
        every: f64,
        #[arg(long, default_value_t = 3.0)]
        timeout: f64,
        /// `tls` sends a ClientHello instead
        #[arg(long, default_value = "/")]
        path: String,
    },
    /// Dials until it meets `backend`, and then keeps that one connection until it ends
    Pin { name: String, target: SocketAddr, backend: String, kind: Pinned },
}

#[derive(Clone, Copy, ValueEnum)]
enum Pinned {
    /// Ten requests a second, by HTTP/2
    Http2,
    /// One request that is never answered
    Query,
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    match Role::parse() {
        Role::Serve { port, tls } => runtime.block_on(serve(port, tls)),
        Role::Call { name, target, every, timeout, path } => thread::scope(|scope| {
            loop {
                scope.spawn(|| {
                    print(&name, now(), call(target, &path, Duration::from_secs_f64(timeout)))
                });
                thread::sleep(Duration::from_secs_f64(every));
            }
        }),
        Role::Pin { name, target, backend, kind } => {
            let error = match kind {
                Pinned::Http2 => runtime.block_on(stream(&name, target, &backend)),
                Pinned::Query => query(&name, target, &backend),
            };
            print(&name, now(), Err(io::Error::other(format!("ended: {error}"))));
        }
    }
}

/// Seconds since the machine started, which the tests read too.
fn now() -> f64 {
    fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse().unwrap()
}

fn print(name: &str, began: f64, result: io::Result<String>) {
    let result = match result {
        Ok(page) => format!("ok {page}"),
        Err(error) => match error.kind() {
            ErrorKind::TimedOut | ErrorKind::WouldBlock => "failed hung".into(),
            ErrorKind::ConnectionRefused => "failed refused".into(),
            _ => format!("failed {error}"),
        },
    };
    let line = format!("{name} {began} {:.2} {result}\n", now() - began);
    io::stdout().write_all(line.as_bytes()).unwrap();
}

async fn serve(port: u16, tls: bool) {
    fs::write(format!("/tmp/{port}.pid"), std::process::id().to_string()).unwrap();
    let listener = TcpListener::bind(("::", port)).await.unwrap();
    let acceptor = tls.then(|| Authority::new().acceptor("example.com", &[]));
    while let Ok((stream, peer)) = listener.accept().await {
        let (acceptor, builder) = (acceptor.clone(), auto::Builder::new(TokioExecutor::new()));
        let service = service_fn(move |request| answer(request, port, peer));
        tokio::spawn(async move {
            match acceptor {
                Some(acceptor) => _ = acceptor.accept(stream).await,
                None => _ = builder.serve_connection(TokioIo::new(stream), service).await,
            }
        });
    }
}

/// The file `/tmp/PORT.slow` makes every answer slow.
async fn answer(
    request: Request<Incoming>,
    port: u16,
    peer: SocketAddr,
) -> io::Result<Response<Full<Bytes>>> {
    let mut page = fs::read_to_string("/proc/sys/kernel/hostname")?.trim().to_owned();
    match request.uri().path() {
        "/never" => std::future::pending().await,
        "/peer" => page += &format!(" from {}", peer.ip().to_canonical()),
        _ if Path::new(&format!("/tmp/{port}.slow")).exists() => {
            sleep(Duration::from_secs(2)).await
        }
        _ => {}
    }
    Ok(Response::new(page.into()))
}

fn call(target: SocketAddr, path: &str, timeout: Duration) -> io::Result<String> {
    let began = std::time::Instant::now();
    let stream = TcpStream::connect_timeout(&target, timeout)?;
    stream.set_read_timeout(Some(
        timeout.saturating_sub(began.elapsed()).max(Duration::from_millis(1)),
    ))?;
    if path != "tls" {
        return get(&stream, path);
    }
    (&stream).write_all(&client_hello("example.com"))?;
    (&stream).read_exact(&mut [0]).map(|()| "tls".into())
}

/// The page, or the status if that is not 200. A page is never empty, and comes in one segment.
fn get(mut stream: &TcpStream, path: &str) -> io::Result<String> {
    stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: example.com\r\n\r\n").as_bytes())?;
    let (mut answer, mut buffer) = (String::new(), [0; 4_096]);
    while answer.split_once("\r\n\r\n").is_none_or(|(_, page)| page.is_empty()) {
        match stream.read(&mut buffer)? {
            0 => break,
            length => answer += &String::from_utf8_lossy(&buffer[..length]),
        }
    }
    let (head, page) = answer.split_once("\r\n\r\n").ok_or(ErrorKind::UnexpectedEof)?;
    let status = head.lines().next().unwrap_or_default();
    if status.contains(" 200") { Ok(page.trim().into()) } else { Err(io::Error::other(status)) }
}

fn query(name: &str, target: SocketAddr, backend: &str) -> io::Error {
    loop {
        if let Ok(stream) = TcpStream::connect(target)
            && get(&stream, "/").is_ok_and(|page| page == backend)
        {
            print(name, now(), Ok(backend.into()));
            return get(&stream, "/never").unwrap_err();
        }
        thread::sleep(Duration::from_millis(100));
    }
}

async fn ask(
    mut sender: hyper::client::conn::http2::SendRequest<Empty<Bytes>>,
) -> io::Result<String> {
    let request = Request::get("http://example.com/").body(Empty::new()).unwrap();
    let exchange = async { sender.send_request(request).await?.collect().await };
    let page = tokio::time::timeout(Duration::from_secs(3), exchange).await?;
    Ok(String::from_utf8_lossy(&page.map_err(io::Error::other)?.to_bytes()).into_owned())
}

async fn stream(name: &str, target: SocketAddr, backend: &str) -> io::Error {
    loop {
        sleep(Duration::from_millis(100)).await;
        let Ok(socket) = tokio::net::TcpStream::connect(target).await else { continue };
        let handshake =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket));
        let Ok((sender, connection)) = handshake.await else { continue };
        tokio::spawn(connection);
        if ask(sender.clone()).await.is_ok_and(|page| page == backend) {
            while !sender.is_closed() {
                let (name, began, answer) = (name.to_owned(), now(), ask(sender.clone()));
                tokio::spawn(async move { print(&name, began, answer.await) });
                sleep(Duration::from_millis(100)).await;
            }
            return ErrorKind::ConnectionAborted.into();
        }
    }
}
