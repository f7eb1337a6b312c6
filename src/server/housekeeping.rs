//! The thread that sweeps, saves and reloads, so that no request waits for any of that.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
};

use super::{Reloader, limit_connections};
use crate::{limiter::Keeper, proxy::Hub};

pub struct Housekeeping {
    /// A message asks for a reload. Dropping the sender ends the thread.
    hangups: mpsc::Sender<()>,
    thread: thread::JoinHandle<()>,
}

impl Housekeeping {
    pub fn start(
        hub: Arc<Hub>,
        mut keeper: Keeper,
        mut reloader: Option<Reloader>,
        threads: usize,
    ) -> io::Result<Self> {
        let (hangups, received) = mpsc::channel();
        let thread = thread::Builder::new().name("housekeeping".into()).spawn(move || {
            loop {
                let hangup = match received.recv_timeout(Keeper::TICK) {
                    Ok(()) => true,
                    Err(RecvTimeoutError::Timeout) => false,
                    Err(RecvTimeoutError::Disconnected) => {
                        return keeper.save(&hub.site.load().limiter);
                    }
                };
                if hangup && let Err(error) = hub.site.load().reopen_log() {
                    tracing::error!("{error}");
                }
                if let Some(reloader) = &mut reloader
                    && (hangup || reloader.change_has_stood())
                {
                    reloader.reload(&hub);
                    limit_connections(&hub, threads);
                }
                keeper.tick(&hub.site.load_full().limiter);
            }
        })?;
        Ok(Self { hangups, thread })
    }

    pub fn reload(&self) {
        let _ = self.hangups.send(());
    }

    /// Saves the state once more, and waits for that.
    pub fn stop(self) {
        drop(self.hangups);
        let _ = self.thread.join();
    }
}
