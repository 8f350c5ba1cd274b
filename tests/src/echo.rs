//! A TCP server that sends back what it gets, and can freeze as a stopped process does.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{sleep, spawn},
};

use crate::{lab::sockets_in_lab, ms, until};

#[derive(Default)]
struct State {
    frozen: AtomicBool,
    echoes: AtomicUsize,
    connections: Mutex<Vec<TcpStream>>,
}

/// It listens until the test's process ends.
pub struct Echo(Arc<State>);

impl Echo {
    pub fn start(at: &str) -> Self {
        let (listener, echo) = (TcpListener::bind(at).unwrap(), Self(Arc::default()));
        let state = echo.0.clone();
        spawn(move || {
            for mut stream in listener.incoming().flatten() {
                state.connections.lock().unwrap().push(stream.try_clone().unwrap());
                let state = state.clone();
                spawn(move || {
                    let mut buffer = [0; 4096];
                    while let Ok(length @ 1..) = stream.read(&mut buffer) {
                        while state.frozen.load(SeqCst) {
                            sleep(ms(10));
                        }
                        _ = stream.write_all(&buffer[..length]);
                        state.echoes.fetch_add(1, SeqCst);
                    }
                });
            }
        });
        echo
    }

    /// While it is frozen, its kernel still accepts and acknowledges.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.store(frozen, SeqCst);
    }

    pub fn connections(&self) -> usize {
        self.0.connections.lock().unwrap().len()
    }

    /// Returns once `count` messages have been sent back, and no packet of the lab waits for its
    /// acknowledgement.
    #[track_caller]
    pub fn await_echoes(&self, count: usize) {
        until("the messages are echoed and acknowledged", || {
            self.0.echoes.load(SeqCst) >= count
                && sockets_in_lab().iter().all(|socket| socket.unacknowledged == 0)
        });
    }

    /// Sends `text` unasked to every client, and then ends their connections.
    pub fn say_and_close(&self, text: &str) {
        for mut stream in self.0.connections.lock().unwrap().iter() {
            _ = stream.write_all(text.as_bytes());
            _ = stream.shutdown(std::net::Shutdown::Write);
        }
    }
}
