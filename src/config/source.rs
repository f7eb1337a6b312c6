//! The text being read, the files that it names, and the mistakes found so far.

use std::{
    cell::{Cell, RefCell},
    env, fs, io,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    ConfigError, Origin,
    databases::GeoFields,
    fields,
    lists::List,
    mistake::MAX_SHOWN,
    node::{Node, Section},
};

/// The largest file that is read. A list of a million keys fits.
const MAX_FILE: u64 = 128 << 20;

/// Files, and what each looked like. Two differ once a file is written, replaced or relinked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stamps(Vec<(PathBuf, Option<Stamp>)>);

/// Inode, length, and the time of the last change to it in seconds and nanoseconds.
type Stamp = (u64, u64, i64, i64);

impl Stamps {
    /// The same files as they are now.
    pub fn again(&self) -> Self {
        Self(self.0.iter().map(|(path, _)| Self::of(path)).collect())
    }

    fn of(path: &Path) -> (PathBuf, Option<Stamp>) {
        (path.into(), fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }
}

pub(super) struct Source {
    pub geo_fields: Cell<GeoFields>,
    folder: PathBuf,
    stamps: RefCell<Stamps>,
    lists: RefCell<Vec<List>>,
    mistakes: RefCell<Vec<(Range<usize>, String)>>,
}

impl Source {
    /// Parses `origin` and gives its top table to `read`, whose result counts if it finds no mistake.
    pub fn read<T>(origin: &Origin, read: impl FnOnce(&Section<'_>) -> T) -> (Result<T, ConfigError>, Stamps) {
        let source = Self::new(origin);
        let result = source.text(origin).and_then(|text| {
            let value = match DeTable::parse(&text) {
                Ok(table) => source.visit(table, read),
                Err(error) => {
                    let span = error.span().unwrap_or_default();
                    source.reject(span.clone(), with_fix(error.message(), text.get(span.start..).unwrap_or_default()));
                    None
                }
            };
            let mistakes = source.mistakes.take();
            value.filter(|_| mistakes.is_empty()).ok_or_else(|| ConfigError::new(origin.path(), &text, mistakes))
        });
        (result, source.stamps.take())
    }

    /// Gives `read` whatever can be made of `origin`, mistakes and all.
    pub fn skim<T>(origin: &Origin, read: impl FnOnce(&Section<'_>) -> T) -> Result<T, ConfigError> {
        let source = Self::new(origin);
        let text = source.text(origin)?;
        source
            .visit(DeTable::parse_recoverable(&text).0, read)
            .ok_or_else(|| ConfigError::unreadable("the file is not TOML".into()))
    }

    fn new(origin: &Origin) -> Self {
        let folder = origin.path().and_then(Path::parent).unwrap_or(Path::new("")).into();
        Self {
            geo_fields: Cell::default(),
            folder,
            stamps: RefCell::default(),
            lists: RefCell::default(),
            mistakes: RefCell::default(),
        }
    }

    fn text(&self, origin: &Origin) -> Result<String, ConfigError> {
        match origin {
            Origin::File(path) => self.text_of(path).map_err(ConfigError::unreadable),
            Origin::Text(text) => Ok(text.clone()),
        }
    }

    fn visit<T>(&self, table: Spanned<DeTable<'_>>, read: impl FnOnce(&Section<'_>) -> T) -> Option<T> {
        let document = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        Node::root(self, &document).table(fields::FILE).map(|file| read(&file))
    }

    pub fn reject(&self, span: Range<usize>, message: String) {
        self.mistakes.borrow_mut().push((span, message));
    }

    pub fn note_list(&self, list: List) {
        self.lists.borrow_mut().push(list);
    }

    /// The lists that have been read.
    pub fn take_lists(&self) -> Vec<List> {
        self.lists.take()
    }

    /// False once there are more than will be shown.
    pub fn has_room_for_mistakes(&self) -> bool {
        self.mistakes.borrow().len() <= MAX_SHOWN
    }

    /// A path from the file, made relative to it.
    pub fn resolve(&self, path: &str) -> PathBuf {
        self.folder.join(path)
    }

    /// Reads a file, and notes it as one whose change means a reload.
    pub fn bytes_of(&self, path: &Path) -> Result<Vec<u8>, String> {
        let stamp = Stamps::of(path);
        let too_large = stamp.1.is_some_and(|(_, length, ..)| length > MAX_FILE);
        self.stamps.borrow_mut().0.push(stamp);
        let bytes = if too_large { Err(io::Error::other("it is larger than 128 MB")) } else { fs::read(path) };
        bytes.map_err(|error| {
            let cause = match error.kind() {
                io::ErrorKind::IsADirectory => "it is a folder. Docker mounts one where the host has no such file: \
                    mount a file that exists, or set PENSTOCK_UPSTREAM and PENSTOCK_LIMIT instead"
                    .into(),
                _ => error.to_string(),
            };
            format!("cannot read {}: {cause}", path.display())
        })
    }

    /// As [`Self::bytes_of`], for text.
    pub fn text_of(&self, path: &Path) -> Result<String, String> {
        let text = String::from_utf8(self.bytes_of(path)?)
            .map_err(|_| format!("cannot read {}: it is not UTF-8 text; save it as UTF-8", path.display()))?;
        Ok(text.trim_start_matches('\u{feff}').into())
    }
}

/// The parser's message, and what to do where it does not say. `rest` is the text from the mistake on.
fn with_fix(message: &str, rest: &str) -> String {
    match rest.chars().next() {
        _ if message == "duplicate key" && rest.starts_with("upstream") => {
            "this is given twice: keep one. With an [upstream] table, the URL goes in it as `url`".into()
        }
        _ if message == "duplicate key" => "this is given twice: keep one".into(),
        Some(odd @ ('\u{a0}' | '“' | '”' | '‘' | '’')) => {
            format!("this is {}, as a word processor writes it: type a plain space or quote", odd.escape_unicode())
        }
        _ => message.into(),
    }
}

/// Replaces `${NAME}` and `${NAME:-default}` from the environment. `$${` is a literal `${`.
pub(super) fn expand(text: &str) -> Result<String, String> {
    expand_noting(text, |_| {})
}

/// As [`expand`], and shows each variable's value to `note`.
pub(super) fn expand_noting(mut text: &str, mut note: impl FnMut(&str)) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (inside, rest) =
            after.split_once('}').ok_or("`${` has no closing `}`; write `$${` for the characters themselves")?;
        let value = match inside.split_once(":-") {
            Some((name, default)) => {
                env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| default.into())
            }
            None => env::var(inside)
                .map_err(|_| format!("the variable {inside} is not set: set it, or write ${{{inside}:-default}}"))?,
        };
        note(&value);
        expanded.push_str(&value);
        text = rest;
    }
    Ok(expanded + text)
}
