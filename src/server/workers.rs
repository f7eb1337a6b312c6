//! The serving threads, each with a runtime of its own.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
};

use tokio::{
    runtime::{Builder, LocalOptions},
    sync::watch,
    task::{JoinSet, spawn_local},
};

use crate::proxy::{Listener, Shared, Worker, accept};

#[derive(PartialEq)]
enum Lifecycle {
    Accepting,
    Draining,
    Stopped,
}

pub struct Workers {
    lifecycle: watch::Sender<Lifecycle>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Workers {
    pub fn start(shared: &Arc<Shared>, count: usize, listeners: &[Listener]) -> io::Result<Self> {
        let lifecycle = watch::Sender::new(Lifecycle::Accepting);
        let start_one = |number| {
            let listeners = listeners.iter().map(Listener::try_clone).collect::<io::Result<Vec<_>>>()?;
            let (shared, lifecycle, (failure, started)) = (shared.clone(), lifecycle.subscribe(), mpsc::channel());
            let thread = thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                match Builder::new_current_thread().enable_all().build_local(LocalOptions::default()) {
                    Ok(runtime) => {
                        drop(failure);
                        runtime.block_on(work(shared, listeners, lifecycle));
                        // A name that is still being resolved must not keep the process alive.
                        runtime.shutdown_background();
                    }
                    Err(error) => drop(failure.send(error)),
                }
            })?;
            started.recv().map_or(Ok(thread), Err)
        };
        Ok(Self { threads: (0..count).map(start_one).collect::<io::Result<_>>()?, lifecycle })
    }

    pub fn stop_accepting(&self) {
        self.lifecycle.send_replace(Lifecycle::Draining);
    }

    /// Drops every connection, and waits for the threads to end.
    pub fn stop(self) {
        self.lifecycle.send_replace(Lifecycle::Stopped);
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

async fn work(shared: Arc<Shared>, listeners: Vec<Listener>, mut lifecycle: watch::Receiver<Lifecycle>) {
    let (worker, mut accepting) = (Worker::new(shared), JoinSet::new());
    for listener in listeners {
        let worker = worker.clone();
        accepting.spawn_local(async {
            accept(listener, worker).await.inspect_err(|error| tracing::error!("cannot accept: {error}"))
        });
    }
    spawn_local(worker.clone().watch_streams());
    spawn_local(worker.maintain());
    drop(lifecycle.wait_for(|lifecycle| *lifecycle != Lifecycle::Accepting).await);
    drop(accepting);
    drop(lifecycle.wait_for(|lifecycle| *lifecycle == Lifecycle::Stopped).await);
}
