//! Patterns for paths, hosts and values.

use std::{fmt, str::FromStr};

use memchr::{memchr, memrchr};

use super::{glob::Glob, path::fold};

/// Patterns for a header's or a query parameter's value, in any letter case. Any of them may hold.
#[derive(Clone, Debug, PartialEq)]
pub struct ValuePatterns(Vec<Glob>);

impl ValuePatterns {
    pub fn new(patterns: &[String]) -> Self {
        Self(patterns.iter().map(|pattern| Glob::new(&lower_case(pattern))).collect())
    }

    pub fn matches(&self, value: &str) -> bool {
        let value = lower_case(value);
        self.0.iter().any(|glob| glob.matches(&value))
    }
}

/// Letter by letter, so that a piece of a word folds as it does in the whole word.
fn lower_case(text: &str) -> String {
    if text.is_ascii() { text.to_ascii_lowercase() } else { text.chars().flat_map(char::to_lowercase).collect() }
}

/// A host name, or all names beneath one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPattern(String);

impl HostPattern {
    /// `host` is as [`super::Facts`] has it.
    pub fn matches(&self, host: &str) -> bool {
        self.0.strip_prefix('*').map_or(self.0 == host, |suffix| host.ends_with(suffix))
    }

    /// Greater for a pattern that covers less.
    pub fn specificity(&self) -> usize {
        if self.0.starts_with('*') { self.0.len() } else { usize::MAX }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
        let authority = name
            .parse::<http::uri::Authority>()
            .ok()
            .filter(|_| !name.contains(['*', '@', ',', ';']) && !name.starts_with('.'));
        let authority = authority
            .ok_or("a host is a name such as example.com or *.example.com, in ASCII, with no scheme or path")?;
        Ok(Self(format!("{wildcard}{}", authority.host().trim_end_matches('.').to_ascii_lowercase())))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A pattern for one reading of a path.
#[derive(Clone, Debug)]
pub struct PathPattern {
    text: String,
    /// What comes before the first wildcard. Most paths are turned down on this alone.
    prefix: String,
    /// `None` is `**`.
    segments: Vec<Option<Glob>>,
    /// The last segment with a format suffix: `login.*`.
    suffixed: Option<Glob>,
    /// The pattern ends where the path does.
    anchored: bool,
}

impl PathPattern {
    /// Whether the pattern covers `path`. With `suffix`, `/login` also covers `/login.json`.
    pub fn matches(&self, path: &str, suffix: bool) -> bool {
        if !path.starts_with(&self.prefix) {
            return false;
        }
        let path = path.strip_suffix('/').unwrap_or(path);
        let suffixed = self.suffixed.as_ref().filter(|_| suffix);
        let is_last = |glob: &Glob, name| glob.matches(name) || suffixed.is_some_and(|glob| glob.matches(name));
        // Wildcard matching with one point to return to: the latest `**`, and what it has taken.
        // `rest` is empty, or starts with the slash before the next name.
        let mut rest = path.find('/').map_or("", |slash| &path[slash..]);
        let mut segments = &self.segments[..];
        let mut retry = None;
        loop {
            match segments {
                [] if rest.is_empty() || !self.anchored => return true,
                // Only the last name can match, so the others are not looked at.
                [None, Some(glob)] if self.anchored => {
                    let may_match = suffixed.is_some() || rest.ends_with(glob.ending());
                    return may_match && last_name(rest).is_some_and(|name| is_last(glob, name));
                }
                [None, later @ ..] => {
                    segments = later;
                    retry = Some((later, rest));
                    continue;
                }
                [Some(glob), later @ ..] => {
                    if let Some((name, after)) = first_name(rest)
                        && if later.is_empty() { is_last(glob, name) } else { glob.matches(name) }
                    {
                        segments = later;
                        rest = after;
                        continue;
                    }
                }
                [] => {}
            }
            let Some((later, taken_to)) = retry else { return false };
            let Some((_, after)) = first_name(taken_to) else { return false };
            segments = later;
            rest = after;
            retry = Some((later, after));
        }
    }

    /// What every path that it covers starts with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Greater for a pattern that spells out more.
    pub fn specificity(&self) -> usize {
        2 * self.text.trim_end_matches(['/', '$']).replace('*', "").len() + usize::from(self.anchored)
    }
}

/// The name that follows the leading slash of `path`, and what follows that.
fn first_name(path: &str) -> Option<(&str, &str)> {
    let path = path.strip_prefix('/')?;
    Some(path.split_at(memchr(b'/', path.as_bytes()).unwrap_or(path.len())))
}

fn last_name(path: &str) -> Option<&str> {
    Some(&path[memrchr(b'/', path.as_bytes())? + 1..])
}

/// By what they cover, however they are spelled.
impl PartialEq for PathPattern {
    fn eq(&self, other: &Self) -> bool {
        (&self.segments, self.anchored) == (&other.segments, other.anchored)
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (body, anchored) = text.strip_suffix('$').map_or((text, false), |body| (body, true));
        let rooted = body.starts_with('/');
        if body.contains(['?', '#']) {
            return Err("a path has no query: match that with `query = { name = \"value\" }`".into());
        } else if body.starts_with(['^', '~']) || body.ends_with("/.*") {
            return Err(
                "a path is not a regular expression: \"/api\" covers all beneath it, and `*` is part of a segment"
                    .into(),
            );
        } else if body.contains(['{', '|']) || ["/:", ",/", ", "].iter().any(|sign| body.contains(sign)) {
            return Err("write `*` for a segment that varies, and several paths as a list: [\"/a\", \"/b\"]".into());
        } else if body.is_empty()
            || (!rooted && (body.contains('/') || !body.contains(['*', '.'])) && !body.starts_with("**/"))
        {
            return Err(
                "a path starts with `/`; only a pattern for the last segment, such as \"*.css\", does not".into()
            );
        }
        let body = fold(&if rooted { body.to_owned() } else { format!("/**/{body}") });
        // `/api/*` is meant to cover `/api/` too, as `/api` does.
        let whole = body.strip_suffix("/*").filter(|_| rooted && !anchored).unwrap_or(&body);
        let names: Vec<&str> = whole.split('/').filter(|name| !name.is_empty()).collect();
        if names.iter().any(|name| matches!(*name, "." | "..")) {
            return Err("write the path without `.` and `..` segments".into());
        }
        let spelled: String = names.iter().map(|name| format!("/{name}")).collect();
        Ok(Self {
            text: text.into(),
            prefix: spelled.split('*').next().unwrap_or_default().trim_end_matches('/').into(),
            segments: names.iter().map(|&name| (name != "**").then(|| Glob::new(name))).collect(),
            suffixed: names.last().map(|name| Glob::new(&format!("{name}.*"))),
            anchored: anchored || (!rooted && !body.ends_with("/**")),
        })
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_match_by_whole_segments() {
        for (pattern, path, expected) in [
            ("/login", "/login/reset", true),
            ("/login/", "/login", true),
            ("/login", "/login.json", true),
            ("/login", "/loginx", false),
            ("/", "/anything", true),
            ("/*", "/", true),
            ("/api/*", "/api/", true),
            ("/$", "/", true),
            ("/$", "/a", false),
            ("/login$", "/login/", true),
            ("/login$", "/login/x", false),
            ("/users/*/keys", "/users/7/keys/1", true),
            ("/users/*/keys", "/users/7/8/keys", false),
            ("/a/**/z$", "/a/z/b/z", true),
            ("/a/**/z", "/a/z", true),
            ("*.css", "/a/b.css", true),
            ("*.css", "/a.css/b", false),
            ("*.css", "/a/b.css.map", true),
            ("*.css", "/", false),
            ("/a/**/b/**/*.z$", "/a/x/b/b/y.z", true),
            ("/a/**/b/**/*.z$", "/a/x/y.z/b", false),
            ("/a/**/b/c", "/a/b/b/c/d", true),
            ("/a/**$", "/a/b/c", true),
            ("/Caf%C3%A9", "/café", true),
        ] {
            assert_eq!(pattern.parse::<PathPattern>().unwrap().matches(path, true), expected, "{pattern} on {path}");
        }
        assert!(!"/static".parse::<PathPattern>().unwrap().matches("/static.php", false));
    }

    #[test]
    fn a_wildcard_host_covers_names_beneath_it_only() {
        let pattern: HostPattern = "*.Example.com.".parse().unwrap();
        assert!(pattern.matches("a.b.example.com"));
        assert!(!pattern.matches("example.com"));
        assert!(!pattern.matches("badexample.com"));
    }
}
