//! The file that carries counts and bans over a restart.

use std::{
    env,
    fs::{self, File, OpenOptions},
    io::{self, BufWriter},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    StateLock, Store, late_counts,
    snapshot::{self, Purpose, Unreadable},
};
use crate::algorithm::{SECOND, Timestamp};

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
}

/// A state file that another process has taken over.
pub struct HandedOver {
    path: PathBuf,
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
        let file = Self::acquire(path).map_err(error)?;
        restore(path, store, now).map_err(error)?;
        file.receive_late_counts(store, now);
        Ok(file)
    }

    fn acquire(path: &Path) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let lock = StateLock::acquire(private().read(true).open(beside(path, "lock"))?)?;
        let file = Self { path: path.into(), lock: lock.into() };
        // Saving needs a folder that can be written, which a lock file left there does not prove.
        let trial = beside(path, "new");
        create_private(&trial)?;
        fs::remove_file(trial)?;
        Ok(file)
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

    /// Saves the store, and lets another process have the file.
    pub fn hand_over(self, store: &Store, now: Timestamp) -> HandedOver {
        self.receive_late_counts(store, now);
        self.save_for(Purpose::Handover, store, now);
        self.lock.release();
        HandedOver { path: self.path }
    }

    /// Saves the store if it has changed. A failure keeps the old file, and is logged once.
    pub fn save(&self, store: &Store, now: Timestamp) {
        self.save_for(Purpose::Keeping, store, now);
    }

    fn save_for(&self, purpose: Purpose, store: &Store, now: Timestamp) {
        let was_failing = !store.saves.lock().up;
        let mut changed = store.bans.changed.swap(false, Relaxed);
        for table in store.tables() {
            changed |= table.changed.swap(false, Relaxed);
        }
        if !changed && !was_failing && purpose == Purpose::Keeping {
            return;
        }
        let new = beside(&self.path, "new");
        match self.replace_through(&new, purpose, store, now) {
            Ok(()) => {
                store.saves.lock().up = true;
                if was_failing {
                    tracing::info!("saving {} works again", self.path.display());
                }
            }
            Err(cause) => {
                let _ = fs::remove_file(&new);
                let mut saves = store.saves.lock();
                saves.up = false;
                saves.errors += 1;
                if !was_failing {
                    tracing::error!("cannot save {}: {cause}; the last good file stays", self.path.display());
                }
            }
        }
    }

    /// Writes the file `new`, and moves it into place once it is on the disk.
    fn replace_through(&self, new: &Path, purpose: Purpose, store: &Store, now: Timestamp) -> io::Result<()> {
        let mut output = BufWriter::new(create_private(new)?);
        snapshot::save(store, purpose, now, &mut output)?;
        output.into_inner()?.sync_all()?;
        fs::rename(new, &self.path)
    }
}

impl HandedOver {
    /// Passes on what has been counted since the last call.
    pub fn send_late_counts(&self, store: &Store, now: Timestamp) {
        let path = beside(&self.path, "late");
        if let Err(cause) = late_counts::send(|| private().append(true).open(&path), store, now) {
            tracing::error!("cannot write {}: {cause}; the new process misses some counts", path.display());
        }
    }
}

/// The first of the folders that a variable lists, if it is absolute.
fn folder_from_env(variable: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os(variable)?).next().filter(|path| path.is_absolute())
}

fn restore(path: &Path, store: &Store, now: Timestamp) -> io::Result<()> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    match snapshot::restore(store, &bytes, now) {
        Ok(()) => Ok(()),
        Err(Unreadable::Newer(version)) => Err(io::Error::other(format!(
            "a newer Penstock wrote it, in format {version}, so it is left untouched; upgrade, or move it away"
        ))),
        Err(Unreadable::Corrupt) => {
            let aside = beside(path, &format!("corrupt-{}", now.since_epoch() / SECOND));
            tracing::warn!(
                "{} is corrupt: it is set aside as {}, and counts start afresh",
                path.display(),
                aside.display()
            );
            fs::rename(path, aside)
        }
    }
}

fn beside(path: &Path, ending: &str) -> PathBuf {
    path.with_added_extension(ending)
}

/// Options for writing a file that only this user can read.
fn private() -> OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}

fn create_private(path: &Path) -> io::Result<File> {
    private().truncate(true).open(path)
}
