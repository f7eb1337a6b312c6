//! Lists of addresses and keys, written in place or kept in files.

use super::node::Node;
use crate::request::{AddressSet, parse_ranges};

/// Gives each entry to `add`, reading `file:PATH` as one entry a line. A file's first mistake is reported.
pub(super) fn for_each(list: Node<'_>, mut add: impl FnMut(&str) -> Result<(), String>) {
    for item in list.items() {
        item.with(|entry| {
            let Some(name) = entry.strip_prefix("file:") else { return add(entry) };
            let path = item.source.resolve(name.trim());
            for (index, line) in item.source.text_of(&path)?.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
                let entry = without_comment(line).trim();
                if !entry.is_empty() {
                    add(entry).map_err(|mistake| format!("{}, line {}: {mistake}", path.display(), index + 1))?;
                }
            }
            Ok(())
        });
    }
}

/// A `#` starts a comment unless it is inside a word, where it may be part of a key.
fn without_comment(line: &str) -> &str {
    let starts_comment = |&at: &usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    line.match_indices('#').map(|(at, _)| at).find(starts_comment).map_or(line, |at| &line[..at])
}

pub(super) fn addresses(list: Node<'_>) -> Option<AddressSet> {
    let mut ranges = Vec::new();
    for_each(list, |entry| parse_ranges(entry).map(|more| ranges.extend(more)));
    Some(ranges.into_iter().collect())
}
