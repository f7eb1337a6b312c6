//! A request's way through its upstream's queue: who it is there, its wait, and what its answer shows.

use std::sync::Arc;

use http::StatusCode;

use super::{
    active::ActiveUpstream,
    queue::{Class, Request, UpstreamPlace},
    shape,
};
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    config::Concurrency,
    limiter::{Limiter, Regulars, Reply},
    proxy::{error::ProxyError, request_body::RequestBody},
    request::{Client, Facts, Key},
};

/// A GET that can get the check page waits no longer than this for a place.
const WAIT_BEFORE_CHECK: Span = SECOND;

/// A request's client, as a queue sees it.
pub struct QueueClient {
    /// What it is known by: its pass if it has one, and else its `fair_by` key.
    key: Key,
    /// The other of the two, if it has a pass.
    other_key: Option<Key>,
    pub class: Class,
    /// Whether it gets the check page, if it asks for a page and finds no place.
    pub can_be_challenged: bool,
    regulars: Arc<Regulars>,
    /// What `auto` is to count the request as, if the upstream has that.
    kind: Option<u64>,
}

/// A place that a request has. Dropping it frees the place.
pub struct Place {
    place: UpstreamPlace,
    client: QueueClient,
    /// Whether the time of its answer says anything about the app's load.
    shows_load: bool,
}

impl ActiveUpstream {
    /// `None` if a request needs no place here.
    pub fn queue_client(&self, facts: &Facts<'_>, client: Client, now: Timestamp) -> Option<QueueClient> {
        let regulars = self.regulars.clone()?;
        let settings = self.settings();
        let own = settings.fair_by.one_key(facts, client);
        let pass = facts.pass.map(Key::from);
        // A regular that gets a pass stays a regular, and stays one client however many passes it gets.
        let regular_as = pass.into_iter().chain([own]).find(|&key| regulars.contains(key, now));
        let key = regular_as.or(pass).unwrap_or(own);
        Some(QueueClient {
            key,
            other_key: pass.map(|pass| if key == pass { own } else { pass }),
            // Monitors and crawlers are made exempt so that they get through, and cannot fetch a pass.
            class: Class::of(regular_as.is_some() || client.exempt, pass.is_some()),
            can_be_challenged: settings.challenge && facts.pass.is_none() && !client.exempt,
            regulars,
            kind: (settings.concurrency == Some(Concurrency::Auto)).then(|| shape::kind(facts.uri)),
        })
    }

    /// Waits for the body or its start, so that a slow client holds no place, and then for a place.
    ///
    /// `None` if it is shed, or has waited too long. That is sooner if it has the check page as an alternative.
    pub(in crate::proxy) async fn wait_for_place(
        &self,
        client: QueueClient,
        has_alternative: bool,
        body: &mut RequestBody,
        limiter: &Limiter,
    ) -> Result<Option<Place>, ProxyError> {
        let is_uploading = !body.read_ahead().await?;
        let entered = self.clock.now();
        let mut place = self
            .queue
            .enter(Request { client: client.key, class: client.class, is_uploading, has_alternative }, entered);
        if is_uploading {
            let upload = place.unfinished_upload();
            body.on_received(move || upload.finish());
        }
        let mut now = entered;
        let mut is_granted = place.is_at_once;
        if !is_granted {
            let max_wait = self.settings().max_wait;
            let deadline = entered + if has_alternative { max_wait.min(WAIT_BEFORE_CHECK) } else { max_wait };
            is_granted = limiter.timeout_at(deadline, place.granted()).await == Some(true);
            now = self.clock.now();
        }
        self.stats.queue_wait.observe(now - entered);
        // An upload's time is its client's.
        if is_granted && client.kind.is_some() && !is_uploading {
            place.track(now);
        }
        Ok(is_granted.then_some(Place { place, client, shows_load: false }))
    }
}

impl Place {
    /// The response head has come, or never will.
    pub fn on_reply(&mut self, reply: Reply<'_>, now: Timestamp) {
        // An error is often quick whatever the load, but a late answer is as slow as any.
        self.shows_load = match reply {
            Reply::Answered(status, _) | Reply::Failed(status) => {
                !status.is_server_error() || status == StatusCode::GATEWAY_TIMEOUT
            }
            Reply::Unanswered | Reply::Unsent => false,
        };
        if self.place.is_at_once && matches!(reply, Reply::Answered(..)) {
            // While others wait, a place that was kept free is no sign of anything. It only keeps a regular one.
            let QueueClient { key, other_key, class, regulars, .. } = &self.client;
            if !self.place.has_overtaken || class.is_regular() {
                regulars.note_answer(*key, now);
            }
            if let Some(other_key) = other_key.filter(|_| !self.place.has_overtaken) {
                regulars.note_answer(other_key, now);
            }
        }
    }

    /// Frees the place at the end of the app's work. Unlike dropping it, this lets `auto` learn from its time,
    /// less what it has waited for its client.
    pub fn end(mut self, client_wait: Span) {
        if self.shows_load
            && let Some(kind) = self.client.kind
        {
            self.place.count_time(kind, client_wait);
        }
    }
}
