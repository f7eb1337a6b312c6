//! The words that logs and metrics use for what became of a request.

/// A rule has one of the first four, of which the later are worse. A request as a whole can have any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Allowed,
    Held,
    Refused,
    /// A rule in a dry run would have refused it.
    WouldRefuse,
    /// Its address is banned from the whole site.
    Banned,
    /// It got the check page, from a rule or a queue.
    Challenged,
    /// An upstream's queue was full, or it waited there too long.
    Shed,
    /// Its upstream had asked for a pause that was too long to wait for.
    Paused,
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
            Self::Challenged => "challenged",
            Self::Shed => "shed",
            Self::Paused => "paused",
            Self::Unavailable => "unavailable",
            Self::Undecided => "undecided",
        }
    }

    /// Whether a rule refused the request, or would have.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Refused | Self::WouldRefuse)
    }
}
