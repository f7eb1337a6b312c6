//! The most frequent items of a stream, in bounded memory (Misra and Gries, 1982).

use std::hash::Hash;

use foldhash::HashMap;

/// Keeps at most `N` items, among them every one that makes up more than 1/`N` of the stream.
pub struct Frequent<K, V, const N: usize>(HashMap<K, (u64, V)>);

impl<K, V, const N: usize> Default for Frequent<K, V, N> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, V, const N: usize> Frequent<K, V, N> {
    /// Notes one occurrence, and gives the item's value if there is room for it.
    pub fn note(&mut self, key: K, new: impl FnOnce() -> V) -> Option<&mut V> {
        self.note_many(key, 1, new)
    }

    /// As [`Self::note`], for `count` occurrences.
    pub fn note_many(&mut self, key: K, mut count: u64, new: impl FnOnce() -> V) -> Option<&mut V> {
        if self.0.len() >= N && !self.0.contains_key(&key) {
            let cancelled = self.0.values().map(|(weight, _)| *weight).fold(count, u64::min);
            self.0.retain(|_, (weight, _)| {
                *weight -= cancelled;
                *weight > 0
            });
            count -= cancelled;
            if count == 0 {
                return None;
            }
        }
        let (weight, value) = self.0.entry(key).or_insert_with(|| (0, new()));
        *weight += count;
        Some(value)
    }

    pub fn retain(&mut self, keep: impl Fn(&K, &V) -> bool) {
        self.0.retain(|key, (_, value)| keep(key, value));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.0.iter().map(|(key, (_, value))| (key, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_item_outlasts_any_number_of_rare_ones() {
        let mut frequent = Frequent::<u32, u32, 8>::default();
        for n in 1..=10_000 {
            if let Some(count) = frequent.note(if n % 4 == 0 { 0 } else { n }, || 0) {
                *count += 1;
            }
        }
        assert!(frequent.iter().count() <= 8);
        assert!(frequent.iter().any(|(&key, &count)| key == 0 && count > 2400));
    }
}
