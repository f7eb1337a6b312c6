//! The file of changes beside a state file.
//!
//! It is a series of batches, each with keys as they then were, and a later one wins. Since every
//! change is in it, it can be read over a state file that is newer than its start. So a rewrite of
//! that file and the shortening of this one need not be one atomic step.

use std::{
    fs::{self, File},
    io::{self, BufReader, Cursor, Seek, SeekFrom},
    mem,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
};

use super::{
    Store,
    bans::BanList,
    files::{beside, private, replace, sync_folder_of},
    format::{Reader, Unreadable, read_batch},
    save::{Part, save_ban_changes, save_changes},
};
use crate::algorithm::Timestamp;

pub struct Journal {
    path: PathBuf,
    /// That of its state file. A batch with another is left over from a file that has been replaced by hand.
    pub file_id: u64,
    /// Where its last whole batch ends.
    length: u64,
    /// A batch that could not be written. No more changes are taken until it has been.
    unwritten: Option<Vec<u8>>,
    saved_bans: Arc<BanList>,
}

impl Journal {
    /// It takes itself to be empty until [`Self::read`] finds otherwise.
    pub fn new(path: PathBuf, file_id: u64) -> Self {
        Self { path, file_id, length: 0, unwritten: None, saved_bans: Arc::default() }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Whether the file still has all that was written to it.
    pub fn is_intact(&self) -> bool {
        fs::metadata(&self.path).map_or(0, |file| file.len()) >= self.length
    }

    /// Takes the file to be empty.
    pub fn start_again(&mut self) {
        self.length = 0;
    }

    /// Shows each sound batch to `visit`, and gives the number of damaged ones that came before the last of those.
    pub fn read(
        &mut self,
        mut visit: impl FnMut(Reader<Cursor<Vec<u8>>>) -> Result<(), Unreadable>,
    ) -> Result<usize, Unreadable> {
        let mut input = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
            other => BufReader::new(other?),
        };
        let mut damaged = 0;
        let mut passed_over = 0;
        while let Some(batch) = read_batch(&mut input)? {
            match Reader::open(Cursor::new(batch)) {
                Ok(reader) if reader.header.file_id == self.file_id => {
                    visit(reader)?;
                    self.length = input.stream_position()?;
                    damaged += mem::take(&mut passed_over);
                }
                _ => passed_over += 1,
            }
        }
        Ok(damaged)
    }

    /// Takes the store's bans to be saved as they are.
    pub fn start_from(&mut self, store: &Store) {
        self.saved_bans = store.bans.current();
    }

    /// Appends all that has changed since the last call.
    pub fn append(&mut self, store: &Store, now: Timestamp) -> io::Result<()> {
        let mut file = None;
        if let Some(batch) = self.unwritten.take() {
            self.write(&mut file, batch)?;
        }
        let bans = store.bans.current();
        let before = mem::replace(&mut self.saved_bans, bans.clone());
        if !Arc::ptr_eq(&before, &bans)
            && let Some(batch) = save_ban_changes(store, [&before, &bans], self.file_id, now)?
        {
            self.write(&mut file, batch)?;
        }
        save_changes(store, Part::Whole, self.file_id, now, |batch| self.write(&mut file, batch))?;
        file.map_or(Ok(()), |file| file.sync_data())
    }

    /// Writes a batch, or keeps it for the next time. `file` is opened at the first.
    fn write(&mut self, file: &mut Option<File>, batch: Vec<u8>) -> io::Result<()> {
        let written = match file {
            Some(file) => file.write_all_at(&batch, self.length),
            None => self.open().and_then(|opened| file.insert(opened).write_all_at(&batch, self.length)),
        };
        match written {
            Ok(()) => self.length += batch.len() as u64,
            Err(_) => self.unwritten = Some(batch),
        }
        written
    }

    /// Opens the file, and cuts off anything after its last whole batch.
    fn open(&self) -> io::Result<File> {
        let file = private().open(&self.path)?;
        if file.metadata()?.len() > self.length {
            file.set_len(self.length)?;
        }
        if self.length == 0 {
            sync_folder_of(&self.path);
        }
        Ok(file)
    }

    /// Drops the batches before `offset`, which the state file now has.
    pub fn drop_before(&mut self, offset: u64) -> io::Result<()> {
        if offset == self.length {
            match fs::remove_file(&self.path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        } else {
            let mut old = File::open(&self.path)?;
            old.seek(SeekFrom::Start(offset))?;
            replace(&self.path, &beside(&self.path, "new"), |new| io::copy(&mut old, new).map(drop))?;
        }
        self.length -= offset;
        Ok(())
    }
}
