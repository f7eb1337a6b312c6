//! Patterns for paths, hosts and values.

use std::{fmt, str::FromStr};

use smallvec::SmallVec;
use wildmatch::WildMatchPattern;

use super::path::fold;

/// Text in which `*` stands for anything. No other character is special.
type Glob = WildMatchPattern<'*', '\0'>;

/// A pattern for a header's or a query parameter's value, in any letter case.
#[derive(Clone, Debug, PartialEq)]
pub struct ValuePattern(Glob);

impl ValuePattern {
    pub fn new(text: &str) -> Self {
        Self(Glob::new_case_insensitive(text))
    }

    pub fn matches(&self, value: &str) -> bool {
        self.0.matches(value)
    }
}

impl fmt::Display for ValuePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A host name, or all names beneath one.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPattern(String);

impl HostPattern {
    /// `host` is as [`super::Facts::host`] gives it.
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
        let names: SmallVec<[&str; 8]> = path.split('/').skip(1).collect();
        let suffixed = self.suffixed.as_ref().filter(|_| suffix);
        // Wildcard matching with one point to return to: the latest `**`, and what it has taken.
        let (mut segment, mut name, mut retry) = (0, 0, None);
        loop {
            let last = segment + 1 == self.segments.len();
            match (self.segments.get(segment), names.get(name)) {
                (None, rest) if rest.is_none() || !self.anchored => return true,
                (Some(None), _) => (segment, retry) = (segment + 1, Some((segment, name))),
                (Some(Some(glob)), Some(text))
                    if glob.matches(text) || (last && suffixed.is_some_and(|glob| glob.matches(text))) =>
                {
                    (segment, name) = (segment + 1, name + 1);
                }
                _ => match retry {
                    Some((any, taken)) if taken < names.len() => (segment, name) = (any, taken + 1),
                    _ => return false,
                },
            }
        }
    }

    /// Greater for a pattern that spells out more.
    pub fn specificity(&self) -> usize {
        2 * self.text.trim_end_matches(['/', '$']).replace('*', "").len() + usize::from(self.anchored)
    }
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
