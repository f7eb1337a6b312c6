//! Counts that a process makes after it has handed its state over, on their way to the new owner.
//!
//! They pass through a file beside the state file. Each batch in it is its length as a little-endian
//! `u32`, and then has the form of a state file.

use std::{
    fs::File,
    io::{self, Read, Write},
};

use super::{Store, snapshot};
use crate::algorithm::Timestamp;

/// Appends what has been counted since the last call. `open` is called only if that is anything.
pub fn send(open: impl FnOnce() -> io::Result<File>, store: &Store, now: Timestamp) -> io::Result<()> {
    let Some(batch) = snapshot::save_changes(store, now)? else { return Ok(()) };
    let length = u32::try_from(batch.len()).map_err(io::Error::other)?;
    let mut file = open()?;
    file.lock()?;
    let written = file.write_all(&[&length.to_le_bytes()[..], &batch].concat());
    file.unlock().and(written)
}

/// Adds the file's counts to the store, and empties it. A batch that a crash has cut short is passed over.
pub fn receive(mut file: File, store: &Store, now: Timestamp) -> io::Result<()> {
    let mut bytes = Vec::new();
    file.lock()?;
    let taken = file.read_to_end(&mut bytes).and_then(|_| file.set_len(0));
    file.unlock().and(taken)?;
    let mut rest = &bytes[..];
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some((batch, after)) = after.split_at_checked(u32::from_le_bytes(*length) as usize)
        && snapshot::add(store, batch, now).is_ok()
    {
        rest = after;
    }
    Ok(())
}
