//! The bounds on requests that are being held.

use std::sync::Arc;

use super::client_counts::{ClientCountGuard, ClientCounts};
use crate::request::Client;

const MAX_HELD: usize = 10_000;
const MAX_HELD_FOR_ONE: usize = 256;

#[derive(Default)]
pub struct HoldLimits {
    counts: Arc<ClientCounts>,
}

/// Room for one held request. Dropping it gives the room back.
pub struct HoldSlot {
    _counted: ClientCountGuard,
}

impl HoldLimits {
    pub fn try_take(&self, client: Option<Client>) -> Option<HoldSlot> {
        let counted = self.counts.try_add(client.map(|client| client.network), MAX_HELD, MAX_HELD_FOR_ONE)?;
        Some(HoldSlot { _counted: counted })
    }

    pub fn held(&self) -> usize {
        self.counts.total()
    }
}
