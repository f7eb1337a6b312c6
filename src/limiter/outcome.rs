//! The words that logs and metrics use for what became of a request.

/// A rule has one of the first four, of which the later are worse. A request as a whole can have any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Allowed,
    Held,
    Refused,
    /// A rule in a dry run would have refused it.
    WouldRefuse,
    /// An operator banned its address.
    Banned,
    /// Redis is down and `on_error` is "refuse", or Penstock is shutting down.
    Unavailable,
    /// It was rejected before the rules decided it, or its client left before then.
    Undecided,
}

impl Outcome {
    /// The outcomes that each rule counts.
    pub const OF_RULES: [Self; 4] = [Self::Allowed, Self::Held, Self::Refused, Self::WouldRefuse];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Held => "held",
            Self::Refused => "refused",
            Self::WouldRefuse => "would_refuse",
            Self::Banned => "banned",
            Self::Unavailable => "unavailable",
            Self::Undecided => "undecided",
        }
    }

    /// Whether a rule refused the request, or would have.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Refused | Self::WouldRefuse)
    }
}
