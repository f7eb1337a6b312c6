//! Several logs as one stream of requests, in order of time.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use flate2::bufread::MultiGzDecoder;

use super::{logged::LoggedRequest, reader::LineReader};
use crate::{
    algorithm::{MINUTE, Span, Timestamp},
    request::printable,
};

/// A longer line is skipped.
const MAX_LINE: u64 = 1 << 20;

/// How far out of order a line may be, and still be put in its place.
const DISORDER: Span = MINUTE;

/// The most requests that wait to be put in order, whatever their times.
const MAX_PENDING: usize = 1_000_000;

const BUFFER: usize = 64 * 1024;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub lines: u64,
    pub skipped: u64,
    /// Requests that came too late to be put in order.
    pub late: u64,
    /// Gzip files that end early.
    pub cut: u64,
}

pub struct Inputs {
    logs: Vec<LogFile>,
    pending: BTreeMap<(Timestamp, u64), Box<LoggedRequest>>,
    counts: Counts,
    latest: Timestamp,
}

struct LogFile {
    path: PathBuf,
    input: Box<dyn BufRead>,
    reader: LineReader,
    text: Vec<u8>,
    /// The time of the last request read.
    reached: Option<Timestamp>,
    first_line: Option<String>,
}

fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

/// A file, or standard input for `-`.
pub fn open_log(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path.as_os_str() == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path).map_err(about(path))?) })
}

impl Inputs {
    /// `watch` may wrap each log as it is stored, to follow progress.
    pub fn open(paths: &[PathBuf], watch: impl Fn(Box<dyn Read>) -> Box<dyn Read>) -> io::Result<Self> {
        let open = |path: &PathBuf| {
            let mut stored = BufReader::with_capacity(BUFFER, watch(open_log(path)?));
            let input: Box<dyn BufRead> = match stored.fill_buf().map_err(about(path))? {
                [0x1f, 0x8b, ..] => Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(stored))),
                _ => Box::new(stored),
            };
            Ok(LogFile {
                path: path.clone(),
                input,
                reader: LineReader::default(),
                text: Vec::new(),
                reached: None,
                first_line: None,
            })
        };
        Ok(Self {
            logs: paths.iter().map(open).collect::<io::Result<_>>()?,
            pending: BTreeMap::new(),
            counts: Counts::default(),
            latest: Timestamp::EPOCH,
        })
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub(super) fn next(&mut self) -> io::Result<Option<LoggedRequest>> {
        // Reads from whichever log is furthest behind, until none can hold an earlier request.
        while let Some((index, log)) = self.logs.iter_mut().enumerate().min_by_key(|(_, log)| log.reached) {
            let earliest = self.pending.first_key_value().map(|(&(time, _), _)| time);
            if earliest.is_some_and(|time| Some(time + DISORDER) < log.reached) || self.pending.len() >= MAX_PENDING {
                break;
            }
            match log.next(&mut self.counts)? {
                Some(line) => drop(self.pending.insert((line.time, self.counts.lines), line.into())),
                None => drop(self.logs.remove(index)),
            }
        }
        let Some((_, line)) = self.pending.pop_first() else {
            return if self.counts.lines == 0 { Err(io::Error::other("the log is empty")) } else { Ok(None) };
        };
        self.counts.late += u64::from(line.time < self.latest);
        self.latest = self.latest.max(line.time);
        Ok(Some(*line))
    }
}

impl LogFile {
    fn next(&mut self, counts: &mut Counts) -> io::Result<Option<LoggedRequest>> {
        loop {
            self.text.clear();
            match self.input.by_ref().take(MAX_LINE + 1).read_until(b'\n', &mut self.text) {
                // A gzip file that was cut has given all that it can.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && self.reached.is_some() => {
                    counts.cut += 1;
                    return Ok(None);
                }
                Err(error) => return Err(about(&self.path)(error)),
                Ok(0) => return self.end().map(|()| None),
                Ok(_) => counts.lines += 1,
            }
            let too_long = self.text.len() as u64 > MAX_LINE && !self.text.ends_with(b"\n");
            if too_long {
                self.input.skip_until(b'\n').map_err(about(&self.path))?;
            } else if let Some(line) = self.reader.read(&self.text) {
                self.reached = Some(line.time);
                return Ok(Some(line));
            }
            self.first_line.get_or_insert_with(|| printable(self.text.trim_ascii_end()));
            counts.skipped += 1;
        }
    }

    fn end(&self) -> io::Result<()> {
        let Some(first) = self.first_line.as_ref().filter(|_| self.reached.is_none()) else {
            return Ok(());
        };
        Err(io::Error::other(format!(
            "no line of {} is a request. Its first line is:\n  {first}\nKnown formats, in UTF-8 with LF or CRLF, plain or gzipped: common and \
             combined (nginx, Apache, Traefik), and the JSON lines of Caddy, Traefik and Penstock",
            self.path.display()
        )))
    }
}
