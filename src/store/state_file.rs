//! The files that carry counts and bans over a restart.
//!
//! A save appends what has changed to the [`Journal`]. Once that is as long as the state file, the
//! state file is written anew and the journal dropped, so each change is written about twice.

use std::{
    env,
    fs::{self, File},
    io::{self, Seek},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    Health, StateLock, Store,
    files::{beside, private, replace},
    format::{Reader, Unreadable},
    journal::Journal,
    late_counts,
    load::Loader,
    random_id,
    save::{Part, save_all},
};
use crate::algorithm::{SECOND, Span, Timestamp};

/// It leaves a slow disk most of the five seconds that a crash may lose.
const SAVE_EVERY: Span = SECOND;

/// The least time between two rewrites that can wait. A slow one is followed by ten times as long.
const REWRITE_PAUSE: Span = Span::from_secs(4);

/// A disk writes no less than this, so a state file that is smaller costs no more than a change.
const BLOCK: u64 = 4096;

/// A rewrite waits for the disk after so many bytes, so that the journal never waits behind much of it.
const SYNC_BYTES: u64 = 8 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot keep state in {}: {cause}", path.display())]
pub struct StateError {
    path: PathBuf,
    cause: io::Error,
}

/// A state file that this process has locked.
pub struct StateFile {
    path: PathBuf,
    /// A file beside it, because saving replaces the state file itself.
    lock: Arc<StateLock>,
    journal: Journal,
    /// Of the state file. `None` if there is none.
    length: Option<u64>,
    /// An older release would open the state file, and not look for its journal.
    is_old: bool,
    appended_at: Timestamp,
    next_rewrite_at: Timestamp,
    rewrite_has_failed: bool,
}

/// A rewrite that could wait was given up, because a new process is waiting for the lock.
#[derive(Debug, thiserror::Error)]
#[error("another process is waiting")]
struct Preempted;

/// A state file that another process has taken over.
pub struct HandedOver {
    path: PathBuf,
    file_id: u64,
}

impl StateFile {
    /// Where a proxy on `port` keeps its state unless told otherwise.
    pub fn default_path(port: u16) -> Option<PathBuf> {
        let folder = match folder_from_env("STATE_DIRECTORY") {
            Some(folder) => folder,
            None => {
                let users = folder_from_env("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
                users?.join("penstock")
            }
        };
        Some(folder.join(format!("state-{port}")))
    }

    /// Locks the file and restores `store` from it. A corrupt file is set aside.
    pub fn open(path: &Path, store: &Store, now: Timestamp) -> Result<Self, StateError> {
        let error = |cause| StateError { path: path.into(), cause };
        let lock = acquire(path).map_err(error)?;
        let mut file = Self {
            path: path.into(),
            lock: lock.into(),
            journal: Journal::new(beside(path, "journal"), random_id()),
            length: None,
            is_old: false,
            appended_at: now,
            next_rewrite_at: now,
            rewrite_has_failed: false,
        };
        store.seed_tables(file.journal.file_id);
        file.restore(store, now).map_err(error)?;
        file.journal.start_from(store);
        store.note_changes();
        *store.saves.lock() = Some(Health { up: true, errors: 0 });
        file.receive_late_counts(store, now);
        Ok(file)
    }

    fn restore(&mut self, store: &Store, now: Timestamp) -> io::Result<()> {
        match self.load(store, now) {
            Ok(()) => Ok(()),
            Err(Unreadable::Io(error)) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(Unreadable::Io(error)) => Err(error),
            Err(newer @ Unreadable::Newer(_)) => Err(io::Error::other(newer)),
            Err(Unreadable::Corrupt) => {
                let aside = beside(&self.path, &format!("corrupt-{}", now.since_epoch() / SECOND));
                tracing::warn!(
                    "{} is corrupt: it is set aside as {}, and counts start afresh",
                    self.path.display(),
                    aside.display()
                );
                fs::rename(&self.path, aside)
            }
        }
    }

    fn load(&mut self, store: &Store, now: Timestamp) -> Result<(), Unreadable> {
        let file = File::open(&self.path)?;
        let length = file.metadata()?.len();
        let reader = Reader::open(file)?;
        let is_old = reader.is_old;
        let mut journal = Journal::new(beside(&self.path, "journal"), reader.header.file_id);
        let mut last_saved_at = reader.header.saved_at;
        let damaged = journal.read(|batch| {
            last_saved_at = batch.header.saved_at;
            Ok(())
        })?;
        if damaged > 0 {
            tracing::warn!(
                "the journal of {} has damaged parts, whose counts are lost: {damaged}",
                self.path.display()
            );
        }
        store.seed_tables(journal.file_id);
        let mut loader = Loader::new(store, Part::Whole, last_saved_at, now);
        loader.read(reader)?;
        journal.read(|batch| loader.read(batch))?;
        loader.finish();
        // Later batches must be on the same clock as these.
        if last_saved_at > now {
            store.needs_rewrite.store(true, Relaxed);
        }
        self.journal = journal;
        self.length = Some(length);
        self.is_old = is_old;
        Ok(())
    }

    pub fn lock(&self) -> &Arc<StateLock> {
        &self.lock
    }

    /// Adds what the process before this one has counted since it handed the state over.
    pub fn receive_late_counts(&self, store: &Store, now: Timestamp) {
        let path = beside(&self.path, "late");
        if fs::metadata(&path).is_ok_and(|file| file.len() > 0)
            && let Err(cause) = private().read(true).open(&path).and_then(|file| late_counts::receive(file, store, now))
        {
            tracing::debug!("cannot read {}: {cause}", path.display());
        }
    }

    /// Saves the store, and lets another process have the files. Each change is either saved or still noted.
    pub fn hand_over(mut self, store: &Store, clock: &impl Fn() -> Timestamp) -> HandedOver {
        self.receive_late_counts(store, clock());
        let appended = self.append(store, clock());
        if appended.is_err() || self.is_old || self.lacks_something(store) {
            let rewritten = self.rewrite(store, clock, false).and_then(|()| self.append(store, clock()));
            self.report(store, rewritten);
        }
        self.lock.release();
        HandedOver { path: self.path, file_id: self.journal.file_id }
    }

    /// Saves what has changed, if it is time to. A failure keeps what is on the disk, and is logged once.
    pub fn save_if_due(&mut self, store: &Store, clock: &impl Fn() -> Timestamp) {
        if clock() >= self.appended_at + SAVE_EVERY {
            self.save(store, clock);
        }
    }

    pub(super) fn save(&mut self, store: &Store, clock: &impl Fn() -> Timestamp) {
        let appended = self.append(store, clock());
        let is_needed = appended.is_err() || self.rewrite_has_failed || self.lacks_something(store);
        let is_long = self.length.is_some_and(|length| self.journal.length().next_multiple_of(BLOCK) >= length);
        let must_pause = clock() < self.next_rewrite_at && (!is_needed || appended.is_err() || self.rewrite_has_failed);
        if (is_needed || is_long) && !must_pause {
            let rewritten = self.rewrite(store, clock, !is_needed);
            self.report(store, rewritten.and(appended));
        } else if !self.rewrite_has_failed {
            self.report(store, appended);
        }
    }

    /// Saves for the last time. The state file is then whole without its journal, unless a new process cannot wait for that.
    pub fn close(mut self, store: &Store, clock: &impl Fn() -> Timestamp) {
        let appended = self.append(store, clock());
        let is_incomplete = appended.is_err() || self.lacks_something(store);
        if is_incomplete || self.journal.length() > 0 {
            let is_needed = is_incomplete || self.is_old;
            let rewritten = self.rewrite(store, clock, !is_needed);
            self.report(store, rewritten);
        }
    }

    fn append(&mut self, store: &Store, now: Timestamp) -> io::Result<()> {
        self.appended_at = now;
        if !self.journal.is_intact() {
            self.journal.start_again();
            store.needs_rewrite.store(true, Relaxed);
        }
        self.journal.append(store, now)
    }

    /// Whether the files would not give the store back as it is.
    fn lacks_something(&self, store: &Store) -> bool {
        let is_missing = match self.length {
            Some(_) => !self.path.exists(),
            None => self.journal.length() > 0,
        };
        is_missing || store.needs_rewrite.load(Relaxed)
    }

    /// Writes the state file anew. Changes go on into the journal meanwhile, and only those are kept there.
    fn rewrite(&mut self, store: &Store, clock: &impl Fn() -> Timestamp, can_wait: bool) -> io::Result<()> {
        let started = clock();
        let was_needed = store.needs_rewrite.swap(false, Relaxed);
        let kept_from = self.journal.length();
        let path = self.path.clone();
        let mut length = 0;
        let result = replace(&path, &beside(&path, "new"), |new| {
            let mut synced = 0;
            let new = save_all(store, self.journal.file_id, started, new, |new| {
                if can_wait && self.lock.is_asked_for() {
                    return Err(io::Error::other(Preempted));
                }
                if clock() >= self.appended_at + SAVE_EVERY {
                    self.appended_at = clock();
                    // If that fails, the next save finds out.
                    let _ = self.journal.append(store, self.appended_at);
                }
                let written = new.stream_position()?;
                if written - synced >= SYNC_BYTES {
                    synced = written;
                    new.sync_data()?;
                }
                Ok(())
            })?;
            length = new.stream_position()?;
            Ok(())
        });
        if result.is_ok() {
            self.length = Some(length);
            self.is_old = false;
        } else if was_needed {
            store.needs_rewrite.store(true, Relaxed);
        }
        let result = match result {
            Err(error) if error.get_ref().is_some_and(|cause| cause.is::<Preempted>()) => return Ok(()),
            other => other.and_then(|()| self.journal.drop_before(kept_from)),
        };
        self.rewrite_has_failed = result.is_err();
        self.next_rewrite_at = clock() + REWRITE_PAUSE.max(10 * (clock() - started));
        result
    }

    fn report(&self, store: &Store, result: io::Result<()>) {
        let Some(saves) = &mut *store.saves.lock() else { return };
        let path = self.path.display();
        match &result {
            Ok(()) if !saves.up => tracing::info!("saving {path} works again"),
            Err(cause) if saves.up => tracing::error!("cannot save {path}: {cause}; the last good file stays"),
            _ => {}
        }
        saves.up = result.is_ok();
        saves.errors += u64::from(result.is_err());
    }
}

impl HandedOver {
    /// Passes on what has been counted since the last call.
    pub fn send_late_counts(&self, store: &Store, now: Timestamp) {
        let path = beside(&self.path, "late");
        if let Err(cause) = late_counts::send(|| private().append(true).open(&path), store, self.file_id, now) {
            tracing::error!("cannot write {}: {cause}; the new process misses some counts", path.display());
        }
    }
}

fn acquire(path: &Path) -> io::Result<StateLock> {
    if let Some(folder) = path.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let lock = StateLock::acquire(private().read(true).open(beside(path, "lock"))?)?;
    // Saving needs a folder that can be written, which a lock file left there does not prove.
    let trial = beside(path, "new");
    private().truncate(true).open(&trial)?;
    fs::remove_file(trial)?;
    Ok(lock)
}

/// The first of the folders that a variable lists, if it is absolute.
fn folder_from_env(variable: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os(variable)?).next().filter(|path| path.is_absolute())
}
