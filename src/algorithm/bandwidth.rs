//! A speed in bytes.

use super::Span;

/// `bytes` in every `period`. Neither is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth {
    pub bytes: u64,
    pub period: Span,
    /// How long a key can save up for.
    pub burst: Span,
}

impl Bandwidth {
    /// Rounded up, so that no more passes than the speed allows.
    pub fn time_for(&self, bytes: u64) -> Span {
        let micros = (u128::from(bytes) * u128::from(self.period.as_micros())).div_ceil(self.bytes.into());
        Span::from_micros(micros.try_into().unwrap_or(u64::MAX))
    }

    /// Rounded down, likewise.
    pub fn bytes_in(&self, span: Span) -> u64 {
        let bytes = u128::from(span.as_micros()) * u128::from(self.bytes) / u128::from(self.period.as_micros());
        bytes.try_into().unwrap_or(u64::MAX)
    }
}
