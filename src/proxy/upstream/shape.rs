//! What a request asks for, without whatever may be an id or a secret: `/post/*` with the parameter `page`.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use http::Uri;

/// Further segments and parameters are left out.
const MAX_SEGMENTS: usize = 3;
const MAX_PARAMETERS: usize = 8;

const LONGEST_WORD: usize = 24;

const MASK: &str = "*";

pub fn path(uri: &Uri) -> String {
    let mut segments = uri.path().split('/').skip(1);
    let mut shape = String::new();
    for segment in segments.by_ref().take(MAX_SEGMENTS) {
        shape.push('/');
        shape.push_str(masked(segment));
    }
    if segments.any(|segment| !segment.is_empty()) {
        shape.push_str("/**");
    }
    shape
}

/// The names of the query's parameters, each once. A value is never among them, even one with no name.
pub fn parameters(uri: &Uri) -> Vec<&str> {
    let mut names: Vec<_> = parameter_names(uri).collect();
    names.sort_unstable();
    names.dedup();
    names
}

fn parameter_names(uri: &Uri) -> impl Iterator<Item = &str> {
    let pairs = uri.query().unwrap_or_default().split('&').take(MAX_PARAMETERS);
    // `filter[colour]` is `filter`.
    pairs
        .filter_map(|pair| pair.split_once('=')?.0.split(['[', '%']).next())
        .filter(|name| !name.is_empty())
        .map(masked)
}

/// A hash that requests of a like cost have in common, as far as their targets show that.
pub fn kind(uri: &Uri) -> u64 {
    let hasher = FixedState::default();
    let mut segments = uri.path().split('/').skip(1);
    let first = masked(segments.next().unwrap_or_default());
    let ending = segments.last().map(|last| last.rsplit_once('.').map(|(_, ending)| masked(ending)));
    parameter_names(uri).fold(hasher.hash_one((first, ending)), |hash, name| hash.wrapping_add(hasher.hash_one(name)))
}

/// A name that a person chose has few digits and capitals, and one that a machine made has many.
fn masked(text: &str) -> &str {
    let count = |test: fn(&u8) -> bool| text.bytes().filter(test).count();
    let is_word = text.len() <= LONGEST_WORD
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        && !text.starts_with(|first: char| first.is_ascii_digit())
        && count(u8::is_ascii_digit) <= 1
        && count(u8::is_ascii_uppercase) <= 2;
    if is_word { text } else { MASK }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_has_no_value_id_or_token() {
        for (target, shape, names) in [
            ("/", "/", &[][..]),
            ("/?s=secret&s=other&paged=2", "/", &["paged", "s"]),
            ("/wp-admin/admin-ajax.php?action=x", "/wp-admin/admin-ajax.php", &["action"]),
            ("/api/v2/orders/7/lines", "/api/v2/orders/**", &[]),
            ("/wiki/Special:Search/", "/wiki/Special:Search/", &[]),
            ("/post/7", "/post/*", &[]),
            ("/reset/9f86d081884c7d65?sk_live_a1b2c3=1&bare-token", "/reset/*", &["*"]),
            ("/u/ann@example.com/xKqPzRtw", "/u/*/*", &[]),
            ("/shop?filter%5Bcolour%5D=red&filter[size]=9&=x", "/shop", &["filter"]),
        ] {
            let uri = Uri::from_static(target);
            assert_eq!((&*path(&uri), &*parameters(&uri)), (shape, names));
        }
    }

    #[test]
    fn a_kind_goes_by_the_first_segment_the_ending_and_the_parameters() {
        let kind = |target| kind(&Uri::from_static(target));
        assert_eq!(kind("/?s=one&page=1"), kind("/?page=2&s=two"));
        assert_eq!(kind("/static/a/one.css"), kind("/static/two.css"));
        let different = ["/", "/?s=one", "/fast", "/slow", "/static/one.css", "/static/one.php"].map(kind);
        assert_eq!(std::collections::HashSet::from(different).len(), different.len());
    }
}
