//! Servers whose kernel is healthy and whose program is slow or stuck. They listen until the test's
//! process ends.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    thread::{sleep, spawn},
    time::Duration,
};

use socket2::SockRef;

use crate::{Raw, ms};

/// How an HTTP server answers a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answering {
    Never,
    /// It sends the headers and a part of the body, and then nothing.
    Partly,
    /// It resets the connection after a part of the body.
    WithReset,
    /// It sends two bytes a second.
    InATrickle,
    /// It sends [`Answering::LENGTH`] bytes in 10 s, which is a healthy download on a poor link.
    Slowly,
}

impl Answering {
    /// The length that each answer's headers promise.
    pub const LENGTH: usize = 200_000;

    /// Answers every connection to `at` in this way.
    pub fn serve(self, at: &str) {
        self.serve_first(usize::MAX, at);
    }

    /// Answers the first `count` connections in this way, and the later ones with 404.
    pub fn serve_first(self, count: usize, at: &str) {
        let listener = TcpListener::bind(at).unwrap();
        spawn(move || {
            for (index, stream) in listener.incoming().flatten().enumerate() {
                spawn(move || {
                    let mut client = Raw(stream);
                    client.read_head();
                    if index < count {
                        _ = self.answer(client.0);
                    } else {
                        client.write("HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
                    }
                });
            }
        });
    }

    fn answer(self, mut stream: TcpStream) -> io::Result<()> {
        let (pieces, size, gap) = match self {
            Self::Never => (0, 0, ms(0)),
            Self::Partly | Self::WithReset => (1, 1_000, ms(300)),
            Self::InATrickle => (Self::LENGTH, 1, ms(500)),
            Self::Slowly => (100, Self::LENGTH / 100, ms(100)),
        };
        if self != Self::Never {
            let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", Self::LENGTH);
            stream.write_all(head.as_bytes())?;
        }
        for _ in 0..pieces {
            stream.write_all(&vec![b'x'; size])?;
            sleep(gap);
        }
        if self == Self::WithReset {
            return SockRef::from(&stream).set_linger(Some(Duration::ZERO));
        }
        io::copy(&mut stream, &mut io::sink()).map(drop)
    }
}

/// A server with a queue. After each of `pauses` it accepts one connection, reads its ClientHello and
/// answers with a byte. Then it stops listening.
pub fn answer_hellos_after(at: &str, pauses: Vec<Duration>) {
    let listener = TcpListener::bind(at).unwrap();
    spawn(move || {
        for pause in pauses {
            sleep(pause);
            let (mut stream, _) = listener.accept().unwrap();
            _ = stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(b"\x16"));
        }
    });
}
