//! Mistakes in a file, shown with their line and a caret.

use std::{fmt, ops::Range, path::Path};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::Serialize;

/// The most mistakes that are shown.
const MAX_SHOWN: usize = 50;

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
    /// A fault with no place in the text.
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

/// The text with passwords, tokens and listed keys starred out, byte for byte so that spans hold.
///
/// It works on the text alone, because a file that does not parse must not show them either.
fn mask_secrets(text: &str) -> String {
    let mut in_keys = false;
    let mask_line = |line: &str| {
        let end = line.trim_end().len();
        let value_of = |name| line.find(name).filter(|&at| line[at + str::len(name)..].trim_start().starts_with('='));
        let listed = value_of("keys").filter(|&at| !line[..at].ends_with('_'));
        let secret = match (listed.or(value_of("token")), line.find("://"), line.rfind('@')) {
            _ if in_keys => 0..end,
            (Some(name), ..) => line[name..].find('=').map_or(end, |equals| name + equals + 1)..end,
            (_, Some(scheme), Some(at)) if scheme < at => scheme + 3..at,
            _ => 0..0,
        };
        in_keys = (in_keys || (listed.is_some() && line.contains('['))) && !line.contains(']');
        let hide = |(at, c): (usize, char)| match secret.contains(&at) && !" \"',[]".contains(c) {
            true => "*".repeat(c.len_utf8()),
            false => c.into(),
        };
        line.char_indices().map(hide).collect::<String>()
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
