//! The thread that sweeps the tables in small steps and saves them, so that no request waits for either.

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use super::ruleset::Limiter;
use crate::{
    algorithm::{MINUTE, Span, Timestamp},
    store::{StateError, StateFile},
};

const TICK: Duration = Duration::from_millis(250);

/// A table is swept in so many ticks, so about twice a minute.
const SWEEP_STEPS: usize = 128;

/// A little under five seconds, so that a save has finished within five of any change.
const SAVE_EVERY: Span = Span::from_millis(4_500);

/// How often a full table is mentioned in the log.
const WARN_EVERY: Span = MINUTE;

/// Dropping it saves the state once more, and waits for that.
pub struct Maintenance {
    messages: mpsc::Sender<Message>,
    thread: Option<thread::JoinHandle<()>>,
}

/// Why the thread has woken.
#[derive(Clone, Copy, PartialEq)]
pub enum Wakeup {
    Tick,
    /// By [`Maintenance::wake`].
    Requested,
}

enum Message {
    Wake,
    Stop,
}

/// What the thread keeps from one tick to the next.
struct Schedule {
    file: Option<StateFile>,
    saved_at: Timestamp,
    warned_at: Option<Timestamp>,
    evictions_reported: u64,
}

impl Limiter {
    /// Locks a state file and restores the counts from it. [`Maintenance`] saves them there.
    pub fn open_state_file(&self, path: &Path) -> Result<StateFile, StateError> {
        StateFile::open(path, &self.state.store, self.now())
    }
}

impl Maintenance {
    /// `limiter` gives the limiter that is in force. `on_wakeup` is for other work that belongs on
    /// this thread, such as a reload, which may replace it.
    pub fn start(
        file: Option<StateFile>,
        limiter: impl Fn() -> Arc<Limiter> + Send + 'static,
        mut on_wakeup: impl FnMut(Wakeup) + Send + 'static,
    ) -> io::Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let mut schedule = Schedule { file, saved_at: limiter().now(), warned_at: None, evictions_reported: 0 };
        let thread = thread::Builder::new().name("maintenance".into()).spawn(move || {
            loop {
                match inbox.recv_timeout(TICK) {
                    Err(RecvTimeoutError::Timeout) => on_wakeup(Wakeup::Tick),
                    Ok(Message::Wake) => on_wakeup(Wakeup::Requested),
                    Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return schedule.save(&limiter()),
                }
                schedule.tick(&limiter());
            }
        })?;
        Ok(Self { messages, thread: Some(thread) })
    }

    pub fn wake(&self) {
        let _ = self.messages.send(Message::Wake);
    }
}

impl Drop for Maintenance {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Schedule {
    fn tick(&mut self, limiter: &Limiter) {
        let now = limiter.now();
        limiter.sweep(SWEEP_STEPS, now);
        if now >= self.saved_at + SAVE_EVERY {
            self.save(limiter);
        }
        if self.warned_at.is_none_or(|warned_at| now >= warned_at + WARN_EVERY) {
            self.report_evictions(limiter, now);
        }
    }

    fn save(&mut self, limiter: &Limiter) {
        self.saved_at = limiter.now();
        if let Some(file) = &self.file {
            file.save(&limiter.state.store, self.saved_at);
        }
    }

    fn report_evictions(&mut self, limiter: &Limiter, now: Timestamp) {
        let evictions = limiter.rules().iter().map(|rule| rule.table.evictions()).sum();
        if evictions == self.evictions_reported {
            return;
        }
        self.evictions_reported = evictions;
        self.warned_at = Some(now);
        for rule in limiter.rules() {
            let evicted = rule.table.evictions();
            if evicted > 0 {
                tracing::warn!(rule = %rule.name(), evicted, "max_keys was reached; the keys that spent least were forgotten");
            }
        }
    }
}
