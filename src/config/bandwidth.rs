//! `bandwidth`, and its `burst`.

use super::{
    node::{Node, Section},
    size,
};
use crate::algorithm::{Bandwidth, Rate, Span};

/// A burst makes up for timers that are late. A longer one would let short transfers go far over the speed.
const DEFAULT_BURST: Span = Span::from_millis(100);

pub(super) fn read(table: &Section<'_>, node: Node<'_>) -> Option<Bandwidth> {
    const BURST_FORM: &str = "this `burst` is a size, such as \"1MB\" or \"512KiB\"";
    let (bytes, period) = node.with(speed)?;
    let mut bandwidth = Bandwidth { bytes, period, burst: DEFAULT_BURST };
    if let Some(burst) = table.read("burst", |node| node.with(|text| size::parse(text).ok_or(BURST_FORM))) {
        bandwidth.burst = bandwidth.time_for(burst);
    }
    Some(bandwidth)
}

pub(super) fn speed(text: &str) -> Result<(u64, Span), &'static str> {
    const FORM: &str = "`bandwidth` is SIZE/PERIOD, such as \"1MB/s\" or \"500KB/s\"";
    if text.to_ascii_lowercase().contains("bit") || text.contains('b') {
        return Err(
            "a small `b` can mean bits, and `bandwidth` is in bytes, with a capital: 8 megabits a second are \"1MB/s\"",
        );
    }
    let (size, period) = Rate::split(text).ok().filter(|(_, period)| !period.is_zero()).ok_or(FORM)?;
    Ok((size::parse(size).ok_or(FORM)?, period))
}
