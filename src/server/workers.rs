//! The serving threads, each with a runtime of its own.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use tokio::{
    runtime::{Builder, LocalOptions},
    sync::watch,
    task::{JoinSet, spawn_local},
};

use crate::proxy::{Hub, Listener, Worker, accept};

#[derive(PartialEq)]
enum Stage {
    Accepting,
    Draining,
    Stopped,
}

pub struct Workers {
    stage: watch::Sender<Stage>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Workers {
    pub fn start(hub: &Arc<Hub>, count: usize, listeners: &[Listener]) -> io::Result<Self> {
        let stage = watch::Sender::new(Stage::Accepting);
        let start_one = |number| {
            let listeners = listeners.iter().map(Listener::try_clone).collect::<io::Result<Vec<_>>>()?;
            let (hub, stage, (failure, started)) = (hub.clone(), stage.subscribe(), mpsc::channel());
            let thread = thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                match Builder::new_current_thread().enable_all().build_local(LocalOptions::default()) {
                    Ok(runtime) => {
                        drop(failure);
                        runtime.block_on(work(hub, listeners, stage));
                        // A name that is still being resolved must not keep the process alive.
                        runtime.shutdown_background();
                    }
                    Err(error) => drop(failure.send(error)),
                }
            })?;
            started.recv().map_or(Ok(thread), Err)
        };
        Ok(Self { threads: (0..count).map(start_one).collect::<io::Result<_>>()?, stage })
    }

    pub fn stop_accepting(&self) {
        self.stage.send_replace(Stage::Draining);
    }

    /// Drops every connection, and waits for the threads to end.
    pub fn stop(self) {
        self.stage.send_replace(Stage::Stopped);
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

async fn work(hub: Arc<Hub>, listeners: Vec<Listener>, mut stage: watch::Receiver<Stage>) {
    let (worker, mut accepting) = (Worker::new(hub), JoinSet::new());
    for listener in listeners {
        let worker = worker.clone();
        accepting.spawn_local(async {
            accept(listener, worker).await.inspect_err(|error| tracing::error!("cannot accept: {error}"))
        });
    }
    spawn_local(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            worker.tidy();
        }
    });
    drop(stage.wait_for(|stage| *stage != Stage::Accepting).await);
    drop(accepting);
    drop(stage.wait_for(|stage| *stage == Stage::Stopped).await);
}
