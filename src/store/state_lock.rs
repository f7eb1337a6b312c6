//! The lock on a state file, and how it passes from a process that is shutting down to a new one.
//!
//! The locked file also holds one word. Its owner writes `serving`, and `closing` when it begins to
//! shut down. A new process then writes `waiting`, at which the owner saves and lets go.

use std::{
    fs::{File, TryLockError},
    io,
    os::unix::fs::FileExt,
    thread,
    time::{Duration, Instant},
};

type Word = [u8; 8];

const SERVING: Word = *b"serving\n";
const CLOSING: Word = *b"closing\n";
const WAITING: Word = *b"waiting\n";

/// How long an owner that is serving has to begin shutting down. Its signal may only just have been sent.
const WAIT_FOR_CLOSING: Duration = Duration::from_secs(1);

/// How long any other owner has to let go. One of version 0.1.0 writes no word, and holds on until it exits.
const WAIT_FOR_RELEASE: Duration = Duration::from_secs(30);

const RETRY_EVERY: Duration = Duration::from_millis(5);

pub struct StateLock(File);

impl StateLock {
    /// Locks `file`, as soon as an owner that is shutting down has let go.
    pub(super) fn acquire(file: File) -> io::Result<Self> {
        let started = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error),
            }
            let mut patience = WAIT_FOR_CLOSING;
            if word_in(&file) != Some(SERVING) {
                file.write_all_at(&WAITING, 0)?;
                patience = WAIT_FOR_RELEASE;
            }
            if started.elapsed() >= patience {
                return Err(io::Error::other("another Penstock is using it; give each its own `file`"));
            }
            thread::sleep(RETRY_EVERY);
        }
        // On a full disk the word stays unwritten. The lock holds all the same.
        let _ = file.write_all_at(&SERVING, 0);
        Ok(Self(file))
    }

    /// Tells a process that starts from now on to ask for the state, and not to give up.
    pub fn offer(&self) {
        let _ = self.0.write_all_at(&CLOSING, 0);
    }

    pub fn is_asked_for(&self) -> bool {
        word_in(&self.0) == Some(WAITING)
    }

    pub(super) fn release(&self) {
        let _ = self.0.unlock();
    }
}

/// Closing alone would leave the lock with a child that another thread is just forking.
impl Drop for StateLock {
    fn drop(&mut self) {
        self.release();
    }
}

fn word_in(file: &File) -> Option<Word> {
    let mut word = Word::default();
    file.read_exact_at(&mut word, 0).ok()?;
    Some(word)
}
