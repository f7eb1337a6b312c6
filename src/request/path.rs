//! The ways in which an app might read a path.
//!
//! Apps differ in what they normalise and in what order. So each step here is optional, and the
//! readings are the results of every choice. Nearly every real path has just one.

use std::{borrow::Cow, sync::LazyLock};

use memchr::{memchr, memchr_iter, memmem::Finder, memrchr};
use percent_encoding::percent_decode_str;
use smallvec::{SmallVec, smallvec};

/// The most bytes in all readings of a path.
const MAX_BYTES: usize = 256 * 1024;

/// The most marks that the steps may meet in all readings of a path. Searching and copying are quick,
/// so it is marks that take the time. With [`MAX_BYTES`] it bounds the work that a request can cause.
const MAX_MARKS: usize = 6000;

/// What making a reading, and later matching it, counts as among those marks.
const MARKS_FOR_A_READING: usize = 32;

/// The same for a capital sigma, whose lower case is found by looking at the letters around it.
const MARKS_FOR_A_SIGMA: usize = 16;

/// Something that apps do to a path, or skip.
struct Step {
    /// A path without this is left as it is.
    mark: Mark,
    /// Takes the path, and where in it the marks are.
    apply: fn(&str, &[usize]) -> String,
}

enum Mark {
    Text(Box<Finder<'static>>),
    /// White space or control characters at the end.
    BlankEnd,
}

/// Most can come before decoding or after it.
static STEPS: LazyLock<[Step; 11]> = LazyLock::new(|| {
    [
        Step::new(";", drop_parameters),
        Step::new("//", merge_slashes),
        Step::new("/.", resolve_dots),
        Step::new("%", decode),
        Step::new("\\", turn_backslashes),
        Step::new(";", drop_parameters),
        Step { mark: Mark::BlankEnd, apply: cut_at_mark },
        Step::new("//", merge_slashes),
        Step::new("/.", resolve_dots),
        Step::new("/index.php", drop_front_controller),
        Step::new(".php/", cut_after_script),
    ]
});

impl Step {
    fn new(mark: &'static str, apply: fn(&str, &[usize]) -> String) -> Self {
        Self { mark: Mark::Text(Finder::new(mark).into()), apply }
    }

    fn marks_in(&self, path: &str) -> Vec<usize> {
        match &self.mark {
            Mark::Text(text) => text.find_iter(path.as_bytes()).collect(),
            Mark::BlankEnd => {
                let end = path.trim_end_matches(|last: char| last == ' ' || last.is_ascii_control()).len();
                if end < path.len() { vec![end] } else { Vec::new() }
            }
        }
    }
}

/// The path has more readings than are worth working through.
#[derive(Debug)]
pub struct PathTooComplex;

/// All readings of one path, in lower case. The last has had every step.
#[derive(Debug)]
pub struct Readings<'a>(SmallVec<[Cow<'a, str>; 1]>);

impl<'a> Readings<'a> {
    pub fn of(path: &'a str) -> Result<Self, PathTooComplex> {
        if is_plain(path) {
            return Ok(Self::unread(path));
        }
        let decoded = decode_all_but_structure(path);
        let mut marks_met = if decoded.is_ascii() { 0 } else { MARKS_FOR_A_SIGMA * decoded.matches('Σ').count() };
        if marks_met > MAX_MARKS {
            return Err(PathTooComplex);
        }
        let mut readings: SmallVec<[Cow<'_, str>; 1]> = smallvec![decoded.to_lowercase().into()];
        let mut bytes = path.len();
        // The index of the reading that has had every step so far.
        let mut normal = 0;
        for step in &*STEPS {
            let normal_before = normal;
            for index in 0..readings.len() {
                let marks = step.marks_in(&readings[index]);
                if marks.is_empty() {
                    continue;
                }
                marks_met += marks.len() + MARKS_FOR_A_READING;
                if marks_met > MAX_MARKS {
                    return Err(PathTooComplex);
                }
                let stepped = (step.apply)(&readings[index], &marks);
                let position = readings.iter().position(|known| *known == stepped).unwrap_or(readings.len());
                if position == readings.len() {
                    bytes += stepped.len();
                    readings.push(stepped.into());
                }
                if bytes > MAX_BYTES {
                    return Err(PathTooComplex);
                }
                if index == normal_before {
                    normal = position;
                }
            }
        }
        readings[normal..].rotate_left(1);
        Ok(Self(readings))
    }

    /// The path as it came, for a configuration in which nothing reads it.
    pub(super) fn unread(path: &'a str) -> Self {
        Self(smallvec![path.into()])
    }

    /// Adds the readings of another path that the app may be given. The normal form stays.
    pub(super) fn add(&mut self, other: Readings<'_>) {
        for reading in other.0 {
            if self.iter().all(|known| known != reading) {
                self.0.insert(0, reading.into_owned().into());
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(AsRef::as_ref)
    }

    /// The memory that they take beyond the request's own.
    pub fn heap_bytes(&self) -> usize {
        self.0.iter().map(|reading| if let Cow::Owned(owned) = reading { owned.capacity() } else { 0 }).sum()
    }

    /// The one spelling that all spellings of this path share.
    pub fn normal(&self) -> &str {
        let last = self.0.last().map_or("", |reading| reading.trim_end_matches('/'));
        if last.is_empty() { "/" } else { last }
    }

    /// Whether an app might resolve the path to somewhere above where it starts.
    pub fn climbs(&self) -> bool {
        self.iter().any(|reading| reading.starts_with('/') && reading.contains("/..") && goes_above_root(reading))
    }
}

fn goes_above_root(path: &str) -> bool {
    let mut depth = 0_usize;
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." if depth == 0 => return true,
            ".." => depth -= 1,
            _ => depth += 1,
        }
    }
    false
}

/// Whether no step would change the path.
fn is_plain(path: &str) -> bool {
    let bytes = path.as_bytes();
    let odd = bytes.iter().enumerate().any(|(at, byte)| match byte {
        b'/' => matches!(bytes.get(at + 1), Some(b'/' | b'.')),
        b'.' => bytes[at..].starts_with(b".php/"),
        b'%' | b';' | b'\\' | b'A'..=b'Z' | 0x80.. => true,
        _ => false,
    });
    !odd && path != "/index.php"
}

/// Lower case, with every escape decoded that cannot change the path's structure.
pub(super) fn fold(path: &str) -> String {
    decode_all_but_structure(path).to_lowercase()
}

fn decode_all_but_structure(path: &str) -> String {
    let bytes = path.as_bytes();
    let mut decoded = Vec::with_capacity(bytes.len());
    let mut done = 0;
    for at in memchr_iter(b'%', bytes) {
        if let Some(byte) = escape_at(bytes, at)
            && !b"/.;\\%".contains(&byte)
        {
            decoded.extend_from_slice(&bytes[done..at]);
            decoded.push(byte);
            done = at + 3;
        }
    }
    decoded.extend_from_slice(&bytes[done..]);
    String::from_utf8_lossy(&decoded).into()
}

/// The byte that an escape at `at` stands for.
fn escape_at(bytes: &[u8], at: usize) -> Option<u8> {
    let &[b'%', high, low] = bytes.get(at..at + 3)? else { return None };
    Some((char::from(high).to_digit(16)? * 16 + char::from(low).to_digit(16)?) as u8)
}

/// Copies `path`, except that `edit` writes what stands for each mark. It gives where copying goes on.
fn rewrite(path: &str, marks: &[usize], mut edit: impl FnMut(&mut String, usize) -> usize) -> String {
    let mut result = String::with_capacity(path.len());
    let mut done = 0;
    for &at in marks {
        if at >= done {
            result.push_str(&path[done..at]);
            done = edit(&mut result, at);
        }
    }
    result + &path[done..]
}

fn decode(path: &str, percents: &[usize]) -> String {
    rewrite(path, percents, |result, at| {
        // Escapes in a row may spell one character together.
        let mut end = at;
        while escape_at(path.as_bytes(), end).is_some() {
            end += 3;
        }
        match escape_at(path.as_bytes(), at) {
            Some(byte) if byte.is_ascii() && end == at + 3 => result.push(byte.to_ascii_lowercase().into()),
            Some(_) => result.push_str(&percent_decode_str(&path[at..end]).decode_utf8_lossy().to_lowercase()),
            None => {}
        }
        end
    })
}

fn turn_backslashes(path: &str, backslashes: &[usize]) -> String {
    rewrite(path, backslashes, |result, at| {
        result.push('/');
        at + 1
    })
}

fn drop_parameters(path: &str, semicolons: &[usize]) -> String {
    rewrite(path, semicolons, |_, at| memchr(b'/', &path.as_bytes()[at..]).map_or(path.len(), |length| at + length))
}

fn merge_slashes(path: &str, pairs: &[usize]) -> String {
    rewrite(path, pairs, |result, at| {
        result.push('/');
        path.len() - path[at..].trim_start_matches('/').len()
    })
}

fn resolve_dots(path: &str, dots: &[usize]) -> String {
    if !path.starts_with('/') {
        return path.into();
    }
    rewrite(path, dots, |result, at| {
        let end = match path.as_bytes()[at + 2..] {
            [] | [b'/', ..] => at + 2,
            [b'.'] | [b'.', b'/', ..] => {
                result.truncate(memrchr(b'/', result.as_bytes()).unwrap_or(0));
                at + 3
            }
            // It is a name that starts with a dot.
            _ => return at,
        };
        if end == path.len() {
            result.push('/');
        }
        end
    })
}

/// A regular expression's `$` matches before a last line break, and some routers trim a path.
fn cut_at_mark(path: &str, marks: &[usize]) -> String {
    marks.first().map_or(path, |&at| &path[..at]).into()
}

/// PHP runs `/a.php` for `/a.php/b`.
fn cut_after_script(path: &str, scripts: &[usize]) -> String {
    scripts.first().map_or(path, |at| &path[..at + ".php".len()]).into()
}

fn drop_front_controller(path: &str, _: &[usize]) -> String {
    match path.strip_prefix("/index.php") {
        Some("") => "/".into(),
        Some(rest) if rest.starts_with('/') => rest.into(),
        _ => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_share_one_normal_form() {
        for path in [
            "/login",
            "//login",
            "/%6cogin",
            "/a/../login",
            "/LOGIN/",
            "/login;x=1",
            "/index.php/login",
            "/a/%2e%2e%2flogin",
            "/login%0a",
            "/login%20%09%00",
        ] {
            assert_eq!(Readings::of(path).unwrap().normal(), "/login", "{path}");
        }
        assert_eq!(Readings::of("/wp-login.php/x.css").unwrap().normal(), "/wp-login.php");
    }

    #[test]
    fn a_path_that_leaves_its_root_climbs() {
        for path in [
            "/../admin",
            "/%2e%2e/admin",
            "/a/..%2f..%2fadmin",
            "/..;/admin",
            "/a//../../admin",
            "/..\\admin",
            "/../floor/x",
            "/..",
        ] {
            assert!(Readings::of(path).unwrap().climbs(), "{path}");
        }
        for path in ["/", "/a/../b", "/a..b/...", "/projects/a%2Fb", "/a/..", "*"] {
            assert!(!Readings::of(path).unwrap().climbs(), "{path}");
        }
    }

    #[test]
    fn a_long_path_with_many_readings_is_refused() {
        assert!(Readings::of(&"/a;b//./%2f..%3b/../x\\y".repeat(2000)).is_err());
        assert!(Readings::of(&"/a;b//./%2f".repeat(700)).is_err());
        assert!(Readings::of(&"/Long".repeat(12_000)).is_ok());
        assert!(Readings::of(&"/%e8%aa%9e".repeat(6_000)).is_ok());
        assert!(Readings::of(&("/a".repeat(3900) + "//b/./c;d/e%2ff\\g")).is_ok());
        assert!(Readings::of(&("/resize/https://example.com/a;b".to_owned() + &"%2Fphoto".repeat(500))).is_ok());
    }

    /// The steps said in the simplest way, segment by segment.
    const MODEL: [fn(&str) -> String; 8] = [
        |path| path.split('/').map(|segment| segment.split(';').next().unwrap()).collect::<Vec<_>>().join("/"),
        |path| (0..8).fold(path.to_owned(), |path, _| path.replace("//", "/")),
        |path| {
            let mut kept = Vec::new();
            for segment in path[1..].split('/') {
                match segment {
                    "." => {}
                    ".." => drop(kept.pop()),
                    name => kept.push(name),
                }
            }
            if path.ends_with("/.") || path.ends_with("/..") {
                kept.push("");
            }
            format!("/{}", kept.join("/"))
        },
        |path| percent_decode_str(path).decode_utf8_lossy().to_lowercase(),
        |path| path.replace('\\', "/"),
        |path| drop_front_controller(path, &[]),
        |path| path.find(".php/").map_or(path, |at| &path[..at + 4]).into(),
        |path| path.trim_end_matches(|last| last <= ' ' || last == '\x7f').into(),
    ];

    #[test]
    fn the_readings_are_those_of_every_choice_of_steps() {
        let pieces = "/ / / . .. ; \\ % %2e %2F %3b %5C %25 %32 %34 1 f a É %c3 %89 %0a index.php .php";
        let pieces: Vec<&str> = pieces.split(' ').collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let rest: String = (0..random.usize(..12)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let path = format!("/{rest}");
            let protected = ["%25", "%2e", "%2F", "%2f", "%3b", "%5C"]
                .iter()
                .fold(path.clone(), |path, escape| path.replace(escape, &escape.replace('%', "%25")));
            let mut expected = vec![MODEL[3](&protected)];
            for step in [0, 1, 2, 3, 4, 0, 7, 1, 2, 5, 6] {
                let stepped: Vec<String> = expected.iter().map(|reading| MODEL[step](reading)).collect();
                for reading in stepped {
                    expected.retain(|earlier| *earlier != reading);
                    expected.push(reading);
                }
            }
            let readings = Readings::of(&path).unwrap();
            let mut found: Vec<&str> = readings.iter().collect();
            assert_eq!(found.last().copied(), expected.last().map(String::as_str), "{path}");
            found.sort_unstable();
            expected.sort_unstable();
            assert_eq!(found, expected, "{path}");
        }
    }
}
