//! Moments and lengths of time, in whole microseconds.
//!
//! That is the finest unit in which today's date is exact in a double, which is all Redis's Lua has.
//! Sums and differences saturate, so no number from a file, a log or Redis can make them overflow.

use std::{
    fmt,
    num::NonZeroU64,
    ops::{Add, AddAssign, Div, Mul, Rem, Sub},
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub const MICROSECOND: Span = Span::from_micros(1);
pub const MILLISECOND: Span = Span::from_millis(1);
pub const SECOND: Span = Span::from_secs(1);
pub const MINUTE: Span = Span::from_secs(60);
pub const HOUR: Span = Span::from_secs(60 * 60);
pub const DAY: Span = Span::from_days(1);

/// A length of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Span(u64);

impl Span {
    pub const ZERO: Self = Self(0);

    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis.saturating_mul(1_000))
    }

    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds.saturating_mul(1_000_000))
    }

    pub const fn from_days(days: u64) -> Self {
        Self::from_secs(days.saturating_mul(24 * 60 * 60))
    }

    pub const fn as_micros(self) -> u64 {
        self.0
    }

    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / SECOND.0 as f64
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }

    /// How many of `unit` it takes to cover this span.
    pub fn div_ceil(self, unit: Self) -> u64 {
        self.0.div_ceil(unit.0)
    }

    /// This span times a factor that may have a fraction. A negative factor gives zero.
    pub fn mul_f64(self, factor: f64) -> Self {
        Self((factor * self.0 as f64) as u64)
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self::from_secs(duration.as_secs()) + Self(duration.subsec_micros().into())
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Self::from_micros(span.0)
    }
}

impl Add for Span {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

/// Zero if `other` is longer.
impl Sub for Span {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<Span> for u64 {
    type Output = Span;

    fn mul(self, span: Span) -> Span {
        Span(self.saturating_mul(span.0))
    }
}

/// How many whole times `unit` fits.
impl Div for Span {
    type Output = u64;

    fn div(self, unit: Self) -> u64 {
        self.0 / unit.0
    }
}

impl Rem for Span {
    type Output = Self;

    fn rem(self, unit: Self) -> Self {
        Self(self.0 % unit.0)
    }
}

/// A moment, as the time since 1970.
///
/// It is kept one higher than that, so that an `Option` of it takes no more room in a key's record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "u64", into = "u64")]
pub struct Timestamp(NonZeroU64);

impl Timestamp {
    pub const EPOCH: Self = Self(NonZeroU64::MIN);
    pub const MAX: Self = Self(NonZeroU64::MAX);

    /// The moment that is `span` after the start of 1970.
    pub const fn after_epoch(span: Span) -> Self {
        Self(NonZeroU64::MIN.saturating_add(span.0))
    }

    pub const fn from_micros(micros: u64) -> Self {
        Self::after_epoch(Span(micros))
    }

    /// Reads a stored time, in which zero stands for none.
    pub fn from_micros_or_none(micros: u64) -> Option<Self> {
        if micros == 0 { None } else { Some(Self::from_micros(micros)) }
    }

    pub const fn as_micros(self) -> u64 {
        self.0.get() - 1
    }

    pub const fn since_epoch(self) -> Span {
        Span(self.as_micros())
    }

    /// The time that is left at `now` until this moment. `None` once it has come.
    pub fn remaining(self, now: Self) -> Option<Span> {
        if self > now { Some(self - now) } else { None }
    }
}

impl From<u64> for Timestamp {
    fn from(micros: u64) -> Self {
        Self::from_micros(micros)
    }
}

impl From<Timestamp> for u64 {
    fn from(time: Timestamp) -> Self {
        time.as_micros()
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timestamp({})", self.as_micros())
    }
}

impl Add<Span> for Timestamp {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl AddAssign<Span> for Timestamp {
    fn add_assign(&mut self, span: Span) {
        *self = *self + span;
    }
}

impl Sub<Span> for Timestamp {
    type Output = Self;

    fn sub(self, span: Span) -> Self {
        Self::after_epoch(self.since_epoch() - span)
    }
}

/// Zero if `earlier` is in fact later. Threads read the clock before they take a lock, so it can be.
impl Sub for Timestamp {
    type Output = Span;

    fn sub(self, earlier: Self) -> Span {
        Span(self.0.get().saturating_sub(earlier.0.get()))
    }
}

/// How far one clock is ahead of another, or behind it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offset(i64);

impl Offset {
    /// What is to be added to `from` to give `to`.
    pub fn between(from: Timestamp, to: Timestamp) -> Self {
        Self(to.as_micros().wrapping_sub(from.as_micros()) as i64)
    }

    pub fn distance_to(self, other: Self) -> Span {
        Span(self.0.abs_diff(other.0))
    }
}

impl Sub for Offset {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Add<Offset> for Timestamp {
    type Output = Self;

    fn add(self, offset: Offset) -> Self {
        Self::from_micros(self.as_micros().saturating_add_signed(offset.0))
    }
}

/// An offset that threads share.
pub struct SharedOffset(AtomicI64);

impl SharedOffset {
    pub const fn zero() -> Self {
        Self(AtomicI64::new(0))
    }

    pub fn get(&self) -> Offset {
        Offset(self.0.load(Relaxed))
    }

    pub fn set(&self, offset: Offset) {
        self.0.store(offset.0, Relaxed);
    }

    /// Takes a new measurement, unless it differs by no more than `noise`.
    pub fn follow(&self, measured: Offset, noise: Span) {
        if self.get().distance_to(measured) > noise {
            self.set(measured);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_stops_at_the_ends() {
        let noon = Timestamp::after_epoch(12 * HOUR);
        assert_eq!(noon + HOUR - noon, HOUR);
        assert_eq!(noon - (noon + HOUR), Span::ZERO);
        assert_eq!(noon - DAY, Timestamp::EPOCH);
        assert_eq!(noon + u64::MAX * DAY, Timestamp::MAX);
        assert_eq!(noon.remaining(noon - MICROSECOND), Some(MICROSECOND));
        assert_eq!(noon.remaining(noon), None);
    }

    #[test]
    fn a_timestamp_is_stored_as_plain_microseconds_and_its_option_is_no_larger() {
        for micros in [0, 1, 1_728_000_000_000_000_u64] {
            let stored = postcard::to_stdvec(&micros).unwrap();
            assert_eq!(postcard::to_stdvec(&Timestamp::from_micros(micros)).unwrap(), stored);
            assert_eq!(postcard::from_bytes(&stored), Ok(Timestamp::from_micros(micros)));
        }
        assert_eq!(size_of::<Option<Timestamp>>(), size_of::<u64>());
    }
}
