//! A route's upstream as all threads see it: its members, its queue and its metrics.

use std::{io, sync::Arc};

use super::{
    fair_queue::{FairQueue, UpstreamPlace},
    member::MemberState,
};
use crate::{
    algorithm::Timestamp,
    config::{Route, Timeouts, Upstream},
    limiter::Limiter,
    metrics::{Histogram, StatusCounters},
    proxy::{error::ProxyError, request_body::RequestBody, transport::Io},
    request::Client,
    store::Clock,
};

pub struct ActiveUpstream {
    pub route: Route,
    pub stats: Arc<UpstreamStats>,
    pub(super) timeouts: Timeouts,
    pub(super) clock: Clock,
    queue: Arc<FairQueue>,
    /// One for each of the route's members.
    members: Vec<Arc<MemberState>>,
}

#[derive(Default)]
pub struct UpstreamStats {
    pub responses: StatusCounters,
    pub latency: Histogram,
    pub queue_wait: Histogram,
}

impl ActiveUpstream {
    /// The queue, the metrics and members' addresses carry over from `previous`, which had this route's name before a reload.
    pub fn new(route: Route, timeouts: Timeouts, clock: Clock, previous: Option<&Self>) -> Self {
        let (queue, stats) = match previous {
            Some(previous) => (previous.queue.clone(), previous.stats.clone()),
            None => (Arc::new(FairQueue::new(clock)), Arc::default()),
        };
        queue.resize(route.upstream.concurrency.unwrap_or(usize::MAX), route.upstream.queue);
        let state_of = |member| {
            let previous = previous?;
            let index = previous.settings().members.iter().position(|known| known == member)?;
            Some(previous.members[index].clone())
        };
        let members = route.upstream.members.iter().map(|member| state_of(member).unwrap_or_default()).collect();
        Self { route, stats, timeouts, clock, queue, members }
    }

    pub fn settings(&self) -> &Upstream {
        &self.route.upstream
    }

    /// Whether a request needs a place before it is sent.
    pub fn has_places(&self) -> bool {
        self.settings().concurrency.is_some()
    }

    pub fn queue_depth(&self) -> usize {
        self.queue.depth()
    }

    /// Waits for the body or its start, so that a slow client holds no place, and then for a place.
    pub(in crate::proxy) async fn wait_for_place(
        &self,
        client: Client,
        body: &mut RequestBody,
        limiter: &Limiter,
    ) -> Result<UpstreamPlace, ProxyError> {
        let is_uploading = !body.read_ahead().await?;
        let entered = self.clock.now();
        let mut place = self.queue.enter(client.network, is_uploading);
        if is_uploading {
            let upload = place.unfinished_upload();
            body.on_received(move || upload.finish());
        }
        let granted = limiter.timeout_at(entered + self.settings().max_wait, place.granted()).await;
        self.stats.queue_wait.observe(self.clock.now() - entered);
        if granted == Some(true) { Ok(place) } else { Err(ProxyError::Overloaded) }
    }

    pub(super) fn member_count(&self) -> usize {
        self.members.len()
    }

    pub(super) fn is_up(&self, member: usize, now: Timestamp) -> bool {
        self.members[member].is_up(now)
    }

    /// Opens a connection to a member. A failure has it passed over for a while.
    pub(super) async fn connect(&self, index: usize) -> io::Result<Box<dyn Io>> {
        let member = &self.settings().members[index];
        let state = &self.members[index];
        match state.connect(member, self.settings().tls.as_ref(), self.timeouts.connect).await {
            Ok(stream) => {
                state.on_connected();
                Ok(stream)
            }
            Err(error) => {
                let now = self.clock.now();
                if state.is_up(now) && self.members.len() > 1 {
                    tracing::warn!(route = %self.route.name(), "passing over {member} for a few seconds: {error}");
                }
                state.on_unreachable(now);
                Err(io::Error::new(error.kind(), format!("{member}: {error}")))
            }
        }
    }
}
