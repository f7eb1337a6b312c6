//! Housekeeping: sweeping the tables in small steps, and saving them.

use std::{path::Path, time::Duration};

use super::Limiter;
use crate::{
    algorithm::{MINUTE, Micros, SECOND},
    store::{StateError, StateFile},
};

/// A table is swept in so many steps, so about twice a minute.
const SWEEP_STEPS: usize = 128;

/// A little under five seconds, so that a save has finished within five of any change.
const SAVE_EVERY: Micros = 9 * SECOND / 2;

/// How often a full table is mentioned in the log.
const WARN_EVERY: Micros = MINUTE;

#[derive(Default)]
pub struct Keeper {
    file: Option<StateFile>,
    saved_at: Micros,
    warned_at: Micros,
    evictions_reported: u64,
}

impl Keeper {
    /// How often [`Self::tick`] is to be called.
    pub const TICK: Duration = Duration::from_millis(250);

    /// A keeper that restores the limiter from `path`, and saves it there.
    pub fn with_file(limiter: &Limiter, path: &Path) -> Result<Self, StateError> {
        let now = limiter.shared.clock.now();
        let file = StateFile::open(path, &limiter.shared.store, now)?;
        Ok(Self { file: Some(file), saved_at: now, ..Self::default() })
    }

    pub fn tick(&mut self, limiter: &Limiter) {
        let now = limiter.shared.clock.now();
        limiter.sweep(SWEEP_STEPS, now);
        if now >= self.saved_at + SAVE_EVERY {
            self.save(limiter);
        }
        let evictions = limiter.rules.iter().map(|enforcer| enforcer.table.evictions()).sum();
        if evictions != self.evictions_reported && now >= self.warned_at + WARN_EVERY {
            (self.evictions_reported, self.warned_at) = (evictions, now);
            for table in limiter.rules.iter().map(|enforcer| &enforcer.table).filter(|table| table.evictions() > 0) {
                tracing::warn!(rule = %table.name, evicted = table.evictions(), "max_keys was reached; the keys that spent least were forgotten");
            }
        }
    }

    pub fn save(&mut self, limiter: &Limiter) {
        self.saved_at = limiter.shared.clock.now();
        if let Some(file) = &self.file {
            file.save(&limiter.shared.store, self.saved_at);
        }
    }
}
