//! Lists of addresses and keys, written in place or kept in files.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use super::{Kind, Policy, crawlers, node::Node};
use crate::request::{AddressSet, parse_ranges};

/// Entries that end like this are more likely files than keys.
const FILE_ENDINGS: [&str; 6] = ["txt", "csv", "tsv", "list", "lst", "keys"];

/// How many odd lines of a file are named.
const ODD_LINES_NAMED: usize = 5;

/// What was found in a list. It has none of the entries, which may be secrets.
#[derive(Clone, Debug, PartialEq)]
pub struct List {
    pub owner: Owner,
    pub entries: usize,
    /// Each file, and how many of the entries it has.
    pub files: Vec<(PathBuf, usize)>,
    /// What is valid and may not be meant, in words.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    TrustedProxies,
    Exempt,
    Matcher,
    Tier { rule: String, tier: String },
}

/// What a reader makes of an entry that it accepts.
pub(super) enum Entry {
    Usual,
    /// It may not be meant, because it has this.
    Odd(&'static str),
}

/// Gives each entry to `add`, reading `file:PATH` as one entry a line or as a crawler's ranges. A file's first mistake is reported.
pub(super) fn for_each(node: Node<'_>, owner: Owner, mut add: impl FnMut(&str) -> Result<Entry, String>) {
    let mut list = List { owner, entries: 0, files: Vec::new(), warnings: Vec::new() };
    for (index, item) in node.items().into_iter().enumerate() {
        item.with(|entry| {
            if let Some(name) = entry.strip_prefix("file:") {
                let path = item.source.resolve(name.trim());
                let text = item.source.text_of(&path)?;
                let read = if crawlers::is_json(&text) { List::read_ranges } else { List::read_lines };
                return read(&mut list, &text, path, &mut add);
            }
            list.entries += 1;
            let has_file_ending =
                Path::new(entry).extension().is_some_and(|found| FILE_ENDINGS.iter().any(|ending| found == *ending));
            match add(entry)? {
                _ if has_file_ending || item.source.resolve(entry).is_file() => {
                    list.warn(format_args!(
                        "`{entry}` is taken as a key. For the keys in that file, write \"file:{entry}\""
                    ));
                }
                Entry::Odd(what) => {
                    list.warn(format_args!("entry {} has {what}, and is taken whole as one key", index + 1))
                }
                Entry::Usual => {}
            }
            Ok(())
        });
    }
    if list.owner != Owner::Matcher || !list.files.is_empty() {
        node.source.note_list(list);
    }
}

impl List {
    fn read_ranges(
        &mut self,
        json: &str,
        path: PathBuf,
        add: &mut dyn FnMut(&str) -> Result<Entry, String>,
    ) -> Result<(), String> {
        let in_file = |mistake| format!("{}: {mistake}", path.display());
        let ranges = crawlers::ranges(json).map_err(in_file)?;
        for range in &ranges {
            parse_ranges(range.trim()).and_then(|_| add(range.trim())).map_err(in_file)?;
        }
        self.entries += ranges.len();
        self.files.push((path, ranges.len()));
        Ok(())
    }

    fn read_lines(
        &mut self,
        text: &str,
        path: PathBuf,
        add: &mut dyn FnMut(&str) -> Result<Entry, String>,
    ) -> Result<(), String> {
        let mut entries = 0;
        let mut first_oddity = None;
        let mut odd_lines = Vec::new();
        for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1_usize..) {
            let entry = without_comment(line).trim();
            if entry.is_empty() {
                continue;
            }
            entries += 1;
            if let Entry::Odd(what) =
                add(entry).map_err(|mistake| format!("{}, line {number}: {mistake}", path.display()))?
            {
                first_oddity.get_or_insert(what);
                odd_lines.push(number);
            }
        }
        if let (Some(what), [first, others @ ..]) = (first_oddity, &odd_lines[..]) {
            let named: Vec<_> = others.iter().take(ODD_LINES_NAMED - 1).map(usize::to_string).collect();
            let also = match others.len() - named.len() {
                _ if others.is_empty() => String::new(),
                0 => format!(". See also line {}", named.join(", ")),
                more => format!(". See also line {} and {more} more", named.join(", ")),
            };
            self.warn(format_args!(
                "line {first} of {} has {what}, and is taken whole as one key{also}",
                path.display()
            ));
        }
        self.entries += entries;
        self.files.push((path, entries));
        Ok(())
    }

    fn warn(&mut self, what: fmt::Arguments<'_>) {
        self.warnings.push(format!("{}: {what}.", self.owner));
    }

    /// A file that is empty now, and was not in `before`.
    fn emptied_since(&self, before: &Self) -> Option<&Path> {
        let had_entries = |path| before.files.iter().any(|(known, entries)| known == path && *entries > 0);
        self.files.iter().find(|(path, entries)| *entries == 0 && had_entries(path)).map(|(path, _)| path.as_path())
    }
}

impl Policy {
    /// Keeps the old list of a tier or of `trusted_proxies` if one of its files has become empty, as it is while a
    /// script rewrites it. Gives what to say about each.
    pub fn keep_emptied_lists(&mut self, old: &Self) -> Vec<String> {
        let mut notes = Vec::new();
        for list in self.lists.iter_mut().filter(|list| list.files.iter().any(|(_, entries)| *entries == 0)) {
            let Some(before) = old.lists.iter().find(|before| before.owner == list.owner) else { continue };
            let Some(path) = list.emptied_since(before) else { continue };
            match &list.owner {
                Owner::TrustedProxies => self.client.trusted_proxies.clone_from(&old.client.trusted_proxies),
                Owner::Tier { rule, tier } => {
                    let old_tiers = old.rules.iter().find(|known| known.name == *rule).and_then(|rule| rule.budget());
                    if let Some(old_tier) =
                        old_tiers.and_then(|budget| budget.tiers.iter().find(|known| known.name == *tier))
                        && let Some(rule) = self.rules.iter_mut().find(|known| known.name == *rule)
                        && let Kind::Budget(budget) = &mut rule.kind
                        && let Some(new_tier) = budget.tiers.iter_mut().find(|known| known.name == *tier)
                    {
                        new_tier.values.clone_from(&old_tier.values);
                        new_tier.addresses.clone_from(&old_tier.addresses);
                    }
                }
                Owner::Exempt | Owner::Matcher => continue,
            }
            notes.push(format!(
                "{} has become empty, so {} keeps its list as it was. If that is meant, send SIGHUP",
                path.display(),
                list.owner
            ));
            list.clone_from(before);
        }
        notes
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TrustedProxies => f.write_str("`trusted_proxies`"),
            Self::Exempt => f.write_str("`exempt`"),
            Self::Matcher => f.write_str("a matcher's `ip`"),
            Self::Tier { rule, tier } => write!(f, "tier {tier} of rule {rule}"),
        }
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} has {} {}", self.owner, self.entries, if self.entries == 1 { "entry" } else { "entries" })?;
        for (path, entries) in &self.files {
            write!(f, ", {entries} from {}", path.display())?;
        }
        Ok(())
    }
}

/// A `#` starts a comment unless it is inside a word, where it may be part of a key.
fn without_comment(line: &str) -> &str {
    let starts_comment = |&at: &usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    line.match_indices('#').map(|(at, _)| at).find(starts_comment).map_or(line, |at| &line[..at])
}

pub(super) fn addresses(list: Node<'_>, owner: Owner) -> Option<AddressSet> {
    let mut ranges = Vec::new();
    for_each(list, owner, |entry| {
        ranges.extend(parse_ranges(entry)?);
        Ok(Entry::Usual)
    });
    Some(ranges.into_iter().collect())
}
