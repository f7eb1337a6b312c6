//! Text in which `*` stands for anything. No other character is special.

use memchr::memmem::Finder;

/// Matching takes one pass over the text, whatever the pattern.
#[derive(Clone, Debug)]
pub(super) struct Glob {
    /// What comes before the first `*`.
    start: String,
    /// What comes between one `*` and the next.
    middle: Vec<Finder<'static>>,
    /// What comes after the last `*`. `None` if there is no `*`.
    end: Option<String>,
}

impl Glob {
    pub fn new(pattern: &str) -> Self {
        let mut pieces = pattern.split('*');
        let start = pieces.next().unwrap_or_default().into();
        let end = pieces.next_back().map(String::from);
        let middle = pieces.filter(|piece| !piece.is_empty()).map(|piece| Finder::new(piece).into_owned()).collect();
        Self { start, middle, end }
    }

    pub fn matches(&self, text: &str) -> bool {
        let Some(end) = &self.end else { return text == self.start };
        let Some(rest) = text.strip_prefix(&self.start).and_then(|rest| rest.strip_suffix(end)) else { return false };
        // Taking each piece where it first occurs leaves the most text for the others.
        let mut rest = rest.as_bytes();
        for piece in &self.middle {
            let Some(at) = piece.find(rest) else { return false };
            rest = &rest[at + piece.needle().len()..];
        }
        true
    }

    /// What every text that it matches ends with.
    pub fn ending(&self) -> &str {
        self.end.as_ref().unwrap_or(&self.start)
    }
}

impl PartialEq for Glob {
    fn eq(&self, other: &Self) -> bool {
        self.start == other.start
            && self.end == other.end
            && self.middle.iter().map(Finder::needle).eq(other.middle.iter().map(Finder::needle))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_trying_every_split(pattern: &[u8], text: &[u8]) -> bool {
        match pattern.split_first() {
            None => text.is_empty(),
            Some((b'*', rest)) => (0..=text.len()).any(|taken| by_trying_every_split(rest, &text[taken..])),
            Some((first, rest)) => text.first() == Some(first) && by_trying_every_split(rest, &text[1..]),
        }
    }

    #[test]
    fn it_matches_what_some_split_of_the_text_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = |letters: &[char]| -> String {
            (0..random.usize(..7)).map(|_| letters[random.usize(..letters.len())]).collect()
        };
        for _ in 0..20_000 {
            let pattern = word(&['a', 'b', '*']);
            let text = word(&['a', 'b']);
            let expected = by_trying_every_split(pattern.as_bytes(), text.as_bytes());
            assert_eq!(Glob::new(&pattern).matches(&text), expected, "{pattern} on {text}");
        }
    }
}
