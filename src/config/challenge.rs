//! `[challenge]`.

use std::fmt;

use super::{fields, node::Node};
use crate::algorithm::{DAY, Rate, Span};

/// What stands for the form in a page.
pub const FORM_PLACEHOLDER: &str = "{form}";

/// The page is sent to every client of a flood, so it must be cheap.
const MAX_PAGE: usize = 64 * 1024;

/// The settings of the check page, and of the passes that it gives.
#[derive(Clone, Debug)]
pub struct Challenge {
    pub lasts: Span,
    /// The passes that one address can get.
    pub per_address: Rate,
    /// `None` is the one that the store keeps.
    pub secret: Option<SecretText>,
    /// `None` is the built-in one.
    pub page: Option<String>,
}

#[derive(Clone)]
pub struct SecretText(pub String);

impl fmt::Debug for SecretText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

impl Default for Challenge {
    fn default() -> Self {
        Self { lasts: DAY, per_address: Rate { count: 50, period: DAY }, secret: None, page: None }
    }
}

impl Challenge {
    /// The most valid passes that one address can have got.
    pub fn most_passes_at_once(&self) -> u64 {
        self.per_address.count.saturating_mul(self.lasts.div_ceil(self.per_address.period))
    }
}

pub(super) fn read(node: Node<'_>) -> Option<Challenge> {
    node.require(
        node.is_table(),
        "`challenge = true` belongs under [upstream], beside `concurrency`, or under a [rule.NAME] heading",
    )?;
    let table = node.table(fields::CHALLENGE)?;
    let default = Challenge::default();
    Some(Challenge {
        lasts: table.read("lasts", lasts).unwrap_or(default.lasts),
        per_address: table.read("per_address", |node| node.parse()).unwrap_or(default.per_address),
        secret: table.read("secret", |node| node.with(secret)),
        page: table.read("page", page),
    })
}

fn lasts(node: Node<'_>) -> Option<Span> {
    let span = node.span()?;
    node.require(span >= Span::from_secs(2), "a pass lasts from when its check page was made, so at least \"2s\"")?;
    Some(span)
}

fn secret(text: &str) -> Result<SecretText, &'static str> {
    if text.is_empty() {
        return Err("`secret` is empty: give one, or leave it out to have one made");
    }
    Ok(SecretText(text.into()))
}

fn page(node: Node<'_>) -> Option<String> {
    let page = node.file()?;
    node.require(page.len() <= MAX_PAGE, "the page is larger than 64 KB, and would be sent to every bot")?;
    node.require(
        page.matches(FORM_PLACEHOLDER).count() == 1,
        format!("the page needs {FORM_PLACEHOLDER} exactly once, where the form is to be"),
    )?;
    Some(page)
}
