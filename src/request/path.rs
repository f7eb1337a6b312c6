//! The ways in which an app might read a path.
//!
//! Apps differ in what they normalise and in what order. So each step here is optional, and the
//! readings are the results of every choice. Nearly every real path has just one.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use smallvec::{SmallVec, smallvec};

/// The most bytes in all readings of a path. It bounds the work that one request can cause.
const MAX_BYTES: usize = 256 * 1024;

/// Steps that apps take or skip. Most can come before decoding or after it.
const STEPS: [fn(&str) -> String; 10] = [
    drop_parameters,
    merge_slashes,
    resolve_dots,
    decode,
    turn_backslashes,
    drop_parameters,
    merge_slashes,
    resolve_dots,
    drop_front_controller,
    cut_after_script,
];

/// The path has more readings than are worth working through.
#[derive(Debug)]
pub struct PathTooComplex;

/// All readings of one path, in lower case. The last has had every step.
#[derive(Debug)]
pub struct Readings<'a>(SmallVec<[Cow<'a, str>; 1]>);

impl<'a> Readings<'a> {
    pub fn of(path: &'a str) -> Result<Self, PathTooComplex> {
        if is_plain(path) {
            return Ok(Self(smallvec![path.into()]));
        }
        let mut readings = vec![fold(path)];
        for step in STEPS {
            let stepped: Vec<String> = readings.iter().map(|reading| step(reading)).collect();
            for reading in stepped {
                readings.retain(|earlier| *earlier != reading);
                readings.push(reading);
            }
            if readings.iter().map(String::len).sum::<usize>() > MAX_BYTES {
                return Err(PathTooComplex);
            }
        }
        Ok(Self(readings.into_iter().map(Cow::Owned).collect()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(AsRef::as_ref)
    }

    /// The one spelling that all spellings of this path share.
    pub fn normal(&self) -> &str {
        let last = self.0.last().map_or("", |reading| reading.trim_end_matches('/'));
        if last.is_empty() { "/" } else { last }
    }

    /// Whether an app might resolve `path` to somewhere above where it starts.
    pub fn climbs(path: &str) -> bool {
        // The floor's name is one that no reading can spell, since readings are in lower case.
        let escapes = |reading: &str| !resolve_dots(&merge_slashes(&format!("/FLOOR{reading}"))).starts_with("/FLOOR/");
        path.starts_with('/') && !is_plain(path) && Readings::of(path).map_or(true, |all| all.iter().any(escapes))
    }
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
    let mut pieces = path.split('%');
    let mut protected = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let structural = ["2f", "2e", "3b", "5c", "25"]
            .iter()
            .any(|code| piece.get(..2).is_some_and(|hex| hex.eq_ignore_ascii_case(code)));
        protected.push_str(if structural { "%25" } else { "%" });
        protected.push_str(piece);
    }
    decode(&protected)
}

fn decode(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().to_lowercase()
}

fn turn_backslashes(path: &str) -> String {
    path.replace('\\', "/")
}

fn drop_parameters(path: &str) -> String {
    path.split('/')
        .map(|segment| segment.split_once(';').map_or(segment, |(name, _)| name))
        .collect::<Vec<_>>()
        .join("/")
}

fn merge_slashes(path: &str) -> String {
    let mut previous = ' ';
    path.chars().filter(|&c| (std::mem::replace(&mut previous, c), c) != ('/', '/')).collect()
}

fn resolve_dots(path: &str) -> String {
    let Some(rest) = path.strip_prefix('/') else { return path.into() };
    let mut kept = Vec::new();
    for segment in rest.split('/') {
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
}

/// PHP runs `/a.php` for `/a.php/b`.
fn cut_after_script(path: &str) -> String {
    path.find(".php/").map_or(path, |at| &path[..at + 4]).into()
}

fn drop_front_controller(path: &str) -> String {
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
            assert!(Readings::climbs(path), "{path}");
        }
        for path in ["/", "/a/../b", "/a..b/...", "/projects/a%2Fb", "/a/..", "*"] {
            assert!(!Readings::climbs(path), "{path}");
        }
    }

    #[test]
    fn a_long_path_with_many_readings_is_refused() {
        assert!(Readings::of(&"/a;b//./%2f..%3b/../x\\y".repeat(2000)).is_err());
        assert!(Readings::of(&"/Long".repeat(12_000)).is_ok());
    }
}
