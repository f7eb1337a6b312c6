//! The thread that sweeps the tables in small steps and saves them, so that no request waits for either.

use std::{
    io, mem,
    path::Path,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
};

use super::{ruleset::Limiter, stats::TRACKED};
use crate::{
    algorithm::{MINUTE, Span, Timestamp},
    store::{HandedOver, StateError, StateFile, StateLock},
};

const TICK: Span = Span::from_millis(250);

/// While a process shuts down, and for as long after a start as the one before may still run, the
/// thread wakes this often to pass counts between them.
const HANDOVER_TICK: Span = Span::from_millis(10);
const HANDOVER_AFTER_START: Span = Span::from_secs(10);

/// A table is swept in so many ticks, so about twice a minute.
const SWEEP_STEPS: usize = 128;

/// How often a full table is mentioned in the log.
const WARN_EVERY: Span = MINUTE;

/// Dropping it saves the state once more, and waits for that.
pub struct Maintenance {
    messages: mpsc::Sender<Message>,
    lock: Option<Arc<StateLock>>,
    thread: Option<thread::JoinHandle<()>>,
}

enum Message {
    Offer { on_handover: Box<dyn FnOnce() + Send> },
    Stop,
}

/// Where the counts go.
enum Destination {
    Nowhere,
    File(StateFile),
    /// The process is shutting down, and a new one may ask for the file.
    Offered(StateFile, Box<dyn FnOnce() + Send>),
    HandedOver(HandedOver),
}

/// What the thread keeps from one tick to the next.
struct Schedule {
    destination: Destination,
    started_at: Timestamp,
    swept_at: Timestamp,
    warned_at: Option<Timestamp>,
    evictions_reported: u64,
}

impl Limiter {
    /// Locks a state file and restores the counts from it. [`Maintenance`] saves them there.
    pub fn open_state_file(&self, path: &Path) -> Result<StateFile, StateError> {
        let store = &self.state.store;
        let file = StateFile::open(path, store, self.now())?;
        let now = self.now();
        for rule in self.rules().iter().filter(|rule| rule.config.bans_keys()) {
            rule.stats.list_bans(store.banned_keys(&rule.table, TRACKED, now), now);
        }
        Ok(file)
    }
}

impl Maintenance {
    /// `limiter` gives the limiter that is in force.
    pub fn start(file: Option<StateFile>, limiter: impl Fn() -> Arc<Limiter> + Send + 'static) -> io::Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let lock = file.as_ref().map(|file| file.lock().clone());
        let mut schedule = Schedule::new(file, limiter().now());
        let thread = thread::Builder::new().name("maintenance".into()).spawn(move || {
            loop {
                let pause = schedule.pause(limiter().now());
                match inbox.recv_timeout(pause.into()) {
                    Err(RecvTimeoutError::Timeout) => schedule.tick(&limiter()),
                    Ok(Message::Offer { on_handover }) => schedule.offer(on_handover),
                    Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return schedule.finish(&limiter()),
                }
            }
        })?;
        Ok(Self { messages, lock, thread: Some(thread) })
    }

    /// From now on, a process that starts is given the state file, and then all that is counted here.
    /// `on_handover` is called just before that.
    pub fn offer_state(&self, on_handover: impl FnOnce() + Send + 'static) {
        // It is said from this thread, since the other may be in the middle of a long save.
        if let Some(lock) = &self.lock {
            lock.offer();
        }
        let _ = self.messages.send(Message::Offer { on_handover: Box::new(on_handover) });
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
    fn new(file: Option<StateFile>, now: Timestamp) -> Self {
        let destination = file.map_or(Destination::Nowhere, Destination::File);
        Self { destination, started_at: now, swept_at: now, warned_at: None, evictions_reported: 0 }
    }

    fn pause(&self, now: Timestamp) -> Span {
        match self.destination {
            Destination::File(_) if now < self.started_at + HANDOVER_AFTER_START => HANDOVER_TICK,
            Destination::Nowhere | Destination::File(_) => TICK,
            Destination::Offered(..) | Destination::HandedOver(_) => HANDOVER_TICK,
        }
    }

    fn tick(&mut self, limiter: &Limiter) {
        let now = limiter.now();
        limiter.state.store.set_step(limiter.clock().step(), now);
        self.hand_over_if_asked(limiter);
        self.pass_late_counts(limiter);
        if now >= self.swept_at + TICK {
            self.swept_at = now;
            limiter.sweep(SWEEP_STEPS, now);
        }
        if let Destination::File(file) | Destination::Offered(file, _) = &mut self.destination {
            file.save_if_due(&limiter.state.store, &|| limiter.now());
        }
        if self.warned_at.is_none_or(|warned_at| now >= warned_at + WARN_EVERY) {
            self.report_evictions(limiter, now);
        }
    }

    fn finish(self, limiter: &Limiter) {
        let store = &limiter.state.store;
        let now = limiter.now();
        store.set_step(limiter.clock().step(), now);
        store.finish();
        self.pass_late_counts(limiter);
        if let Destination::File(file) | Destination::Offered(file, _) = self.destination {
            file.close(store, &|| limiter.now());
        }
    }

    fn offer(&mut self, on_handover: Box<dyn FnOnce() + Send>) {
        self.destination = match mem::replace(&mut self.destination, Destination::Nowhere) {
            Destination::File(file) => Destination::Offered(file, on_handover),
            other => other,
        };
    }

    fn hand_over_if_asked(&mut self, limiter: &Limiter) {
        self.destination = match mem::replace(&mut self.destination, Destination::Nowhere) {
            Destination::Offered(file, on_handover) if file.lock().is_asked_for() => {
                on_handover();
                let handed_over = file.hand_over(&limiter.state.store, &|| limiter.now());
                tracing::info!("a new process has taken over the counts");
                Destination::HandedOver(handed_over)
            }
            other => other,
        };
    }

    fn pass_late_counts(&self, limiter: &Limiter) {
        let store = &limiter.state.store;
        match &self.destination {
            Destination::Nowhere => {}
            Destination::File(file) | Destination::Offered(file, _) => file.receive_late_counts(store, limiter.now()),
            Destination::HandedOver(file) => file.send_late_counts(store, limiter.now()),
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
