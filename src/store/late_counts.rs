//! Counts that a process makes after it has handed its state over, on their way to the new owner.
//!
//! They pass in batches through a file beside the state file.

use std::{
    fs::File,
    io::{self, Cursor, Read, Write},
};

use super::{
    Store,
    format::{Reader, read_batch},
    load::Loader,
    save::{Part, save_changes},
};
use crate::algorithm::Timestamp;

/// Appends what has been counted since the last call. `open` is called only if that is anything.
pub fn send(open: impl Fn() -> io::Result<File>, store: &Store, file_id: u64, now: Timestamp) -> io::Result<()> {
    save_changes(store, Part::Added, file_id, now, |batch| {
        let mut file = open()?;
        file.lock()?;
        let written = file.write_all(&batch);
        file.unlock().and(written)
    })
}

/// Adds the file's counts to the store, and empties it. A batch that a crash has cut short is passed over.
pub fn receive(mut file: File, store: &Store, now: Timestamp) -> io::Result<()> {
    let mut bytes = Vec::new();
    file.lock()?;
    let taken = file.read_to_end(&mut bytes).and_then(|_| file.set_len(0));
    file.unlock().and(taken)?;
    let mut loader = Loader::new(store, Part::Added, Timestamp::EPOCH, now);
    let mut rest = &bytes[..];
    while let Some(batch) = read_batch(&mut rest)? {
        Reader::open(Cursor::new(batch)).and_then(|reader| loader.read(reader)).map_err(io::Error::other)?;
    }
    Ok(())
}
