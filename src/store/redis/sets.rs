//! Keeping this node's expiring sets and its secret the same as Redis's, away from any request.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{sync::Mutex, time::sleep};

use super::{
    layout,
    session::{Failure, Session},
};
use crate::{
    algorithm::Span,
    store::{ExpiringSet, Sets, secret::Secret},
};

const SYNC_EVERY: Duration = Duration::from_millis(500);

/// The most changes that go each way in one script, which then takes Redis a few milliseconds.
const PAGE: usize = 500;

pub struct SetSync {
    session: Arc<Session>,
    sets: Sets,
    secret: Arc<Secret>,
    /// Held during a pass, so that changes are applied in their order.
    pass: Mutex<()>,
}

impl SetSync {
    pub fn new(session: Arc<Session>, sets: Sets, secret: Arc<Secret>) -> Self {
        Self { session, sets, secret, pass: Mutex::default() }
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            sleep(SYNC_EVERY).await;
            self.sync_all().await;
        }
    }

    /// A failure has been counted and logged, and the next pass tries again.
    pub async fn sync_all(&self) {
        let _only_pass = self.pass.lock().await;
        let _ = self.sync_secret().await;
        let sets = self.sets.lock().clone();
        for set in sets {
            while self.sync_page(&set).await == Ok(true) {}
        }
    }

    /// The first node's secret becomes everybody's. If Redis loses it, any node puts it back.
    async fn sync_secret(&self) -> Result<(), Failure> {
        let Some(own) = self.secret.key().clone() else { return Ok(()) };
        let name = layout::secret_name(&self.session.config.prefix);
        let server = self.session.server_of_tag(&name)?;
        let mut command = redis::cmd("EVAL");
        command.arg(layout::SECRET_SCRIPT).arg(1).arg(name).arg(&own.bytes);
        let shared: Vec<u8> = self.session.in_background(&server, &command).await?;
        if shared != own.bytes {
            self.secret.restore(&shared);
        }
        Ok(())
    }

    /// True if there may be more to send or to fetch.
    async fn sync_page(&self, set: &ExpiringSet) -> Result<bool, Failure> {
        let session = &self.session;
        let server = session.server_of_tag(&set.name)?;
        let sent = set.take_changes(PAGE, session.clock.now());
        let mut command = redis::cmd("EVAL");
        command.arg(layout::SETS_SCRIPT).arg(2).arg(&layout::set_names(&session.config.prefix, &set.name));
        // Nodes that fill up at the same moment can have different members.
        command.arg(set.fetched_up_to.load(Relaxed)).arg(PAGE).arg(2 * set.capacity());
        for (member, span) in &sent {
            command.arg(member.to_string()).arg(span.as_micros());
        }
        let reply = session.in_background(&server, &command).await;
        let (was_there, up_to, fetched): (bool, u64, Vec<(String, u64)>) =
            reply.inspect_err(|_| set.note_changes(&sent))?;

        let now = session.clock.now();
        if set.fetched_up_to.swap(up_to, Relaxed) > 0 && !was_there {
            set.note_changes(&set.list(usize::MAX, now));
        }
        for (member, micros) in &fetched {
            if let Ok(member) = member.parse() {
                set.restore(member, Span::from_micros(*micros), now);
            }
        }
        Ok(sent.len() == PAGE || fetched.len() == PAGE)
    }
}
