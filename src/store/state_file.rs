//! The file that carries counts and bans over a restart.

use std::{
    env,
    fs::{self, File, TryLockError},
    io::{self, BufWriter},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
};

use super::{
    Store,
    snapshot::{self, Unreadable},
};
use crate::algorithm::{Micros, SECOND};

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
    lock: File,
}

/// Closing alone would leave the lock with a child that another thread is just forking.
impl Drop for StateFile {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

impl StateFile {
    /// Where a proxy on `port` keeps its state unless told otherwise.
    pub fn default_path(port: u16) -> Option<PathBuf> {
        let variable = |name| {
            env::var_os(name).and_then(|value| env::split_paths(&value).next()).filter(|path| path.is_absolute())
        };
        let user = || variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
        Some(variable("STATE_DIRECTORY").or_else(|| Some(user()?.join("penstock")))?.join(format!("state-{port}")))
    }

    /// Locks the file and restores `store` from it. A corrupt file is set aside.
    pub fn open(path: &Path, store: &Store, now: Micros) -> Result<Self, StateError> {
        let open = || {
            if let Some(folder) = path.parent() {
                fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            }
            let lock = create_private(&beside(path, "lock"))?;
            lock.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => io::Error::other("another Penstock is using it; give each its own `file`"),
                TryLockError::Error(error) => error,
            })?;
            // Saving needs a folder that can be written, which a lock file left there does not prove.
            let trial = beside(path, "new");
            create_private(&trial).and_then(|_| fs::remove_file(trial))?;
            restore(path, store, now)?;
            Ok(Self { path: path.into(), lock })
        };
        open().map_err(|cause| StateError { path: path.into(), cause })
    }

    /// Saves the store if it has changed. A failure keeps the old file, and is logged once.
    pub fn save(&self, store: &Store, now: Micros) {
        let behind = store.unsaved.load(Relaxed);
        let changed_tables = store.tables().iter().filter(|table| table.changed.swap(false, Relaxed)).count();
        if !store.bans.changed.swap(false, Relaxed) && changed_tables == 0 && !behind {
            return;
        }
        let new = beside(&self.path, "new");
        let result = create_private(&new).and_then(|file| {
            let mut output = BufWriter::new(file);
            snapshot::save(store, now, &mut output)?;
            output.into_inner()?.sync_all()?;
            fs::rename(&new, &self.path)
        });
        match &result {
            Err(cause) => {
                let _ = fs::remove_file(&new);
                if !behind {
                    tracing::error!("cannot save {}: {cause}; the last good file stays", self.path.display());
                }
            }
            Ok(()) if behind => tracing::info!("saving {} works again", self.path.display()),
            Ok(()) => {}
        }
        store.unsaved.store(result.is_err(), Relaxed);
        store.failed_saves.fetch_add(result.is_err().into(), Relaxed);
    }
}

fn restore(path: &Path, store: &Store, now: Micros) -> io::Result<()> {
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
            let aside = beside(path, &format!("corrupt-{}", now / SECOND));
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

fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}
