//! The four classes of a queue's clients.

/// In the order in which they win a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    RegularWithPass,
    Regular,
    /// It has a pass, and is not yet a regular.
    Newcomer,
    Stranger,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::RegularWithPass, Self::Regular, Self::Newcomer, Self::Stranger];

    pub fn of(is_regular: bool, has_pass: bool) -> Self {
        match (is_regular, has_pass) {
            (true, true) => Self::RegularWithPass,
            (true, false) => Self::Regular,
            (false, true) => Self::Newcomer,
            (false, false) => Self::Stranger,
        }
    }

    /// Its position in [`Self::ALL`].
    pub fn index(self) -> usize {
        self as usize
    }

    pub fn is_regular(self) -> bool {
        matches!(self, Self::RegularWithPass | Self::Regular)
    }

    /// Classes that are waiting share the app's time in this proportion.
    pub(super) fn weight(self) -> u64 {
        match self {
            Self::RegularWithPass | Self::Regular => 4,
            Self::Newcomer => 2,
            Self::Stranger => 1,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::RegularWithPass => "regular_with_pass",
            Self::Regular => "regular",
            Self::Newcomer => "newcomer",
            Self::Stranger => "stranger",
        }
    }
}
