//! Mistakes in a file, shown with their line and a caret.

use std::{fmt, net::SocketAddr, ops::Range, path::Path};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::Serialize;

use crate::algorithm::{Rate, parse_span};

/// The most mistakes that are shown.
pub(super) const MAX_SHOWN: usize = 50;

/// Why a configuration was not accepted. It displays every mistake with its line and the fix.
#[derive(Clone)]
pub struct ConfigError {
    pub(crate) mistakes: Vec<Mistake>,
    rendered: String,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Mistake {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub message: String,
}

impl ConfigError {
    /// A mistake with no place in the text.
    pub(crate) fn unreadable(message: String) -> Self {
        let rendered = format!("error: {message}");
        Self { mistakes: vec![Mistake { file: None, line: None, column: None, message }], rendered }
    }

    pub(super) fn new(path: Option<&Path>, text: &str, mut found: Vec<(Range<usize>, String)>) -> Self {
        found.sort_by_key(|(span, _)| span.start);
        found.dedup();
        found.truncate(MAX_SHOWN);
        let file = path.map(|path| path.display().to_string());
        let shown = mask_secrets(text);
        let (mut mistakes, mut rendered) = (Vec::new(), Vec::new());
        for (span, message) in found {
            let before = text.get(..span.start).unwrap_or_default();
            let column = 1 + before.rsplit('\n').next().unwrap_or_default().chars().count();
            let span = span.start.min(shown.len())..span.end.min(shown.len());
            let snippet = Snippet::source(&shown).path(file.as_deref()).annotation(AnnotationKind::Primary.span(span));
            rendered.push(Renderer::plain().render(&[Level::ERROR.primary_title(&message).element(snippet)]));
            mistakes.push(Mistake {
                file: file.clone(),
                line: Some(1 + before.matches('\n').count()),
                column: Some(column),
                message,
            });
        }
        Self { mistakes, rendered: rendered.join("\n\n") }
    }
}

/// The text with whatever may be a secret starred out, byte for byte so that spans hold.
///
/// It goes by words and not by keys, because a file that is misspelt or does not parse must not
/// show them either.
fn mask_secrets(text: &str) -> String {
    const SIGNS: [&str; 15] = [
        "redis",
        "store",
        "admin",
        "tier",
        "token",
        "pass",
        "secret",
        "keys",
        "@",
        "header=",
        "header.",
        "headers",
        "authorization",
        "query=",
        "query.",
    ];
    let signals = |text: &str| {
        SIGNS.iter().any(|sign| text.to_lowercase().replace(' ', "").replace("_header", "").contains(sign))
    };
    let mut heading = "";
    // Of an inline table that began on a line with a sign.
    let mut open_braces = 0;
    let mask_line = |line| {
        let name =
            str::trim(line).strip_prefix('[').filter(|rest| rest.starts_with(|c: char| c.is_alphabetic() || c == '['));
        heading = name.unwrap_or(heading);
        // A line with no `=` goes on with a list, which may be of keys.
        let value = line.find('=').map_or(0, |equals| equals + 1);
        let matches_values = heading.contains(".header") || heading.contains(".query");
        if name.is_some() || !(value == 0 || matches_values || open_braces > 0 || signals(line) || signals(heading)) {
            return line.to_owned();
        }
        open_braces = (open_braces + line.matches('{').count()).saturating_sub(line.matches('}').count());
        let quoted = line.contains(['"', '\'']);
        let pieces = line[value..].split_inclusive(['"', '\'']).enumerate().map(|(index, piece)| {
            let inside = piece.trim_end_matches(['"', '\'', '\r', '\n']);
            let refers = inside.starts_with("file:")
                || (inside.starts_with("${") && inside.ends_with('}') && !inside.contains(":-"));
            let harmless = refers
                || inside.parse::<Rate>().is_ok()
                || parse_span(inside).is_ok()
                || inside.parse::<SocketAddr>().is_ok();
            if harmless || (quoted && index % 2 == 0) {
                piece.into()
            } else {
                "*".repeat(inside.len()) + &piece[inside.len()..]
            }
        });
        pieces.fold(line[..value].to_owned(), |line, piece| line + &piece)
    };
    text.split_inclusive('\n').map(mask_line).collect()
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rendered)
    }
}

/// As `Display`, so that the error reads well when `main` returns it.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rendered)
    }
}

impl std::error::Error for ConfigError {}
