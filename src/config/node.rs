//! Typed reading of TOML values.
//!
//! A reader that finds a mistake records it and returns `None`. Its caller goes on with a default,
//! so one pass finds every mistake, and the result is thrown away if there was any.

use std::{
    fmt::Display,
    ops::{Range, RangeInclusive},
    path::PathBuf,
    str::FromStr,
};

use toml::{Spanned, de::DeValue};

use super::{
    fields::{Field, home_of},
    source::{Source, expand, expand_noting},
};
use crate::algorithm::{Span, parse_span};

/// A value, and the name that it was given under.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    pub name: &'a str,
    pub source: &'a Source,
    name_span: (usize, usize),
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Node<'a> {
    pub fn root(source: &'a Source, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { name: "the file", source, name_span: (0, 0), value }
    }

    /// Records a mistake in the value. For a table it points at the name.
    pub fn reject(&self, message: impl Display) {
        self.source.reject(if self.is_table() { self.name_span() } else { self.value.span() }, message.to_string());
    }

    fn name_span(&self) -> Range<usize> {
        self.name_span.0..self.name_span.1
    }

    /// The value of `result`, or its error as a mistake here.
    pub fn check<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|error| self.reject(error)).ok()
    }

    /// Records a mistake unless `holds`.
    pub fn require(&self, holds: bool, message: impl Display) -> Option<()> {
        self.check(if holds { Ok(()) } else { Err(message) })
    }

    pub fn is_table(&self) -> bool {
        self.value.get_ref().is_table()
    }

    pub fn has_empty_variable(&self) -> bool {
        let mut has_any = false;
        let text = self.value.get_ref().as_str().unwrap_or_default();
        expand_noting(text, |value| has_any |= value.trim().is_empty()).is_ok() && has_any
    }

    /// The value as text. Numbers and booleans count, so `8` and `"${WORKERS}"` read alike.
    pub fn text(&self) -> Option<String> {
        self.check(match self.value.get_ref() {
            DeValue::String(text) => expand(text),
            DeValue::Integer(number) => Ok(number.to_string()),
            DeValue::Float(number) => Ok(number.to_string()),
            DeValue::Boolean(flag) => Ok(flag.to_string()),
            other => Err(format!(
                "`{}` takes one value here, not {}",
                self.name,
                if other.is_array() { "a list" } else { "a table or date" }
            )),
        })
    }

    pub fn with<T, E: Display>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        self.check(parse(self.text()?.trim()))
    }

    pub fn parse<T: FromStr<Err: Display>>(&self) -> Option<T> {
        self.with(str::parse)
    }

    pub fn integer<T: FromStr + PartialOrd + Display>(&self, range: RangeInclusive<T>) -> Option<T> {
        self.with(|text| {
            let number = text.replace('_', "").parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| format!("`{}` is a whole number from {} to {}", self.name, range.start(), range.end()))
        })
    }

    pub fn boolean(&self) -> Option<bool> {
        self.choice(&[("true", true), ("false", false)])
    }

    pub fn span(&self) -> Option<Span> {
        self.with(parse_span)
    }

    pub fn positive_span(&self) -> Option<Span> {
        self.span()
            .filter(|&span| self.require(!span.is_zero(), format!("`{}` must be more than zero", self.name)).is_some())
    }

    /// One of some words, in any letter case and with `_` for `-`.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        self.with(|text| {
            let word = text.to_lowercase().replace(['_', ' '], "-");
            choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value).ok_or_else(|| {
                let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
                format!("`{}` cannot be `{}`: {}", self.name, text.escape_debug(), suggest(&word, &names))
            })
        })
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.text().map(|text| self.source.resolve(&text))
    }

    /// The text of the file that the value names.
    pub fn file(&self) -> Option<String> {
        self.check(self.source.text_of(&self.path()?))
    }

    /// The items of a list, or the one value that stands for a list.
    pub fn items(&self) -> Vec<Self> {
        match self.value.get_ref() {
            DeValue::Array(items) => items.iter().map(|value| Self { value, ..*self }).collect(),
            _ => vec![*self],
        }
    }

    /// Reads each item of a list that must not be empty.
    pub fn each<T>(&self, read: impl FnMut(Self) -> Option<T>) -> Option<Vec<T>> {
        let items = self.items();
        self.require(!items.is_empty(), format!("`{}` is an empty list: give a value, or leave it out", self.name))?;
        items.into_iter().map(read).collect::<Vec<_>>().into_iter().collect()
    }

    /// The values of a table whose names the user chooses.
    pub fn entries(&self) -> Vec<Self> {
        let table = self.check(self.value.get_ref().as_table().ok_or_else(|| {
            format!(
                "`{0}` is a table: write a heading in single brackets, such as [{0}{1}]",
                self.name,
                if ["rule", "route", "tier"].contains(&self.name) { ".NAME" } else { "" }
            )
        }));
        let entry = |(name, value): (&'a Spanned<toml::de::DeString<'a>>, _)| Self {
            name: name.get_ref(),
            source: self.source,
            name_span: (name.span().start, name.span().end),
            value,
        };
        table.into_iter().flatten().map(entry).collect()
    }

    pub fn child(&self, name: &str) -> Option<Self> {
        self.is_table().then(|| self.entries().into_iter().find(|entry| entry.name == name))?
    }

    /// A table that has only the given fields.
    pub fn table(&self, fields: &'static [Field]) -> Option<Section<'a>> {
        let names: Vec<&str> = fields.iter().map(|field| field.name).collect();
        let (entries, unknown): (Vec<_>, Vec<_>) =
            self.entries().into_iter().partition(|entry| names.contains(&entry.name));
        for entry in &unknown {
            let is_singular = names.iter().any(|name| name.strip_suffix('s') == Some(entry.name));
            let fix = match home_of(entry.name) {
                Some(home) if !is_singular => format!("it belongs {home}"),
                _ => suggest(entry.name, &names),
            };
            let message = format!("unknown key `{}`: {fix}", entry.name.escape_debug());
            self.source.reject(entry.name_span(), message);
        }
        self.is_table().then_some(Section { node: *self, fields, entries, misspelt: !unknown.is_empty() })
    }

    /// The name of a rule, route or tier. It appears in logs, labels and Redis keys as it is.
    pub fn label(&self) -> Option<String> {
        let plain = (1..=64).contains(&self.name.len())
            && self.name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        self.require(plain, "a name has up to 64 letters, digits, `-`, `_` and `.`").map(|()| self.name.into())
    }
}

/// The nearest of `names` to `word`, or all of them if none is near.
pub(super) fn suggest(word: &str, names: &[&str]) -> String {
    let scored = names.iter().map(|name| (strsim::jaro_winkler(&word.to_lowercase(), name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.84 => format!("did you mean `{name}`?"),
        Some(_) => format!("write one of {}", names.join(", ")),
        None => "there is none to choose from".into(),
    }
}

/// A table with known fields.
pub(super) struct Section<'a> {
    pub node: Node<'a>,
    fields: &'static [Field],
    entries: Vec<Node<'a>>,
    misspelt: bool,
}

impl<'a> Section<'a> {
    pub fn get(&self, name: &str) -> Option<Node<'a>> {
        debug_assert!(self.fields.iter().any(|field| field.name == name), "`{name}` is missing from fields.rs");
        self.entries.iter().find(|entry| entry.name == name).copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn read<T>(&self, name: &str, read: impl FnOnce(Node<'a>) -> Option<T>) -> Option<T> {
        self.get(name).and_then(read)
    }

    /// A field that must be there.
    pub fn need(&self, name: &str) -> Option<Node<'a>> {
        self.get(name).or_else(|| {
            self.reject(format!("`{}` needs `{name}`", self.node.name));
            None
        })
    }

    /// Records that something is missing, unless a misspelt key is the likelier cause.
    pub fn reject(&self, message: impl Display) {
        if !self.misspelt {
            self.node.reject(message);
        }
    }

    /// Rejects any of `names` that is there.
    pub fn forbid(&self, names: &[&str], why: &str) {
        self.reject_where(|name| names.contains(&name), why);
    }

    /// Rejects all but `names`.
    pub fn allow_only(&self, names: &[&str], why: &str) {
        self.reject_where(|name| !names.contains(&name), why);
    }

    fn reject_where(&self, unwanted: impl Fn(&str) -> bool, why: &str) {
        for entry in self.entries.iter().filter(|entry| unwanted(entry.name)) {
            entry.source.reject(entry.name_span(), format!("`{}` does not apply here: {why}", entry.name));
        }
    }
}
