//! The JSON in which Google, Bing and others publish their crawlers' ranges.

use serde::Deserialize;

#[derive(Deserialize)]
struct Published {
    prefixes: Vec<Prefix>,
}

#[derive(Deserialize)]
struct Prefix {
    #[serde(rename = "ipv4Prefix", alias = "ipv6Prefix")]
    range: String,
}

/// Whether a list's file is a JSON object. A key in braces, as Windows writes a GUID, is not.
pub(super) fn is_json(text: &str) -> bool {
    text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(['"', '}']))
}

pub(super) fn ranges(json: &str) -> Result<Vec<String>, String> {
    let published: Published = serde_json::from_str(json).map_err(|error| {
        format!("it is not a crawler's ranges, with `ipv4Prefix` or `ipv6Prefix` in each of its `prefixes`: {error}")
    })?;
    Ok(published.prefixes.into_iter().map(|prefix| prefix.range).collect())
}
