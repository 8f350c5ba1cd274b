//! Every thread runs a single-threaded runtime, so tasks share plain `Rc` and `Cell`.

use std::io;

use tokio::{
    runtime::{Builder, LocalOptions, LocalRuntime},
    task::{JoinHandle, spawn_local},
};

pub fn runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}

/// Runs the future that `start` makes on a new thread, and returns once `start` has succeeded.
pub fn spawn_thread<F: Future<Output = ()>>(
    name: &str,
    start: impl FnOnce() -> io::Result<F> + Send + 'static,
) -> io::Result<()> {
    let (started, has_started) = std::sync::mpsc::channel();
    std::thread::Builder::new().name(name.into()).spawn(move || {
        let run = |runtime: LocalRuntime| {
            runtime.block_on(async {
                let work = start()?;
                _ = started.send(Ok(()));
                work.await;
                Ok(())
            })
        };
        _ = started.send(runtime().and_then(run));
    })?;
    has_started.recv().map_err(io::Error::other)?
}

/// A task that ends when this is dropped.
#[derive(Debug)]
pub struct Task(JoinHandle<()>);

impl Task {
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl From<JoinHandle<()>> for Task {
    fn from(handle: JoinHandle<()>) -> Self {
        Self(handle)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Lets hyper spawn HTTP/2 streams on the current thread.
#[derive(Clone, Copy, Debug)]
pub struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, future: F) {
        spawn_local(future);
    }
}
