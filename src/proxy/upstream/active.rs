//! A route's upstream as all threads see it: its members, its queue and its metrics.

use std::{io, sync::Arc};

use super::{
    member::MemberState,
    queue::{FairQueue, QueueStatus},
    stats::UpstreamStats,
};
use crate::{
    algorithm::Timestamp,
    config::{Route, Timeouts, Upstream},
    limiter::{Limiter, Regulars},
    proxy::transport::Io,
    store::Clock,
};

pub struct ActiveUpstream {
    pub route: Route,
    pub stats: Arc<UpstreamStats>,
    /// Present if it has a `concurrency`.
    pub regulars: Option<Arc<Regulars>>,
    pub(super) timeouts: Timeouts,
    pub(super) clock: Clock,
    pub(super) queue: Arc<FairQueue>,
    /// One for each of the route's members.
    members: Vec<Arc<MemberState>>,
}

impl ActiveUpstream {
    /// The queue, the metrics and members' addresses carry over from `previous`, which had this route's name before a reload.
    pub fn new(route: Route, timeouts: Timeouts, limiter: &Limiter, previous: Option<&Self>) -> Self {
        let clock = limiter.clock();
        let (queue, stats) = match previous {
            Some(previous) => (previous.queue.clone(), previous.stats.clone()),
            None => (Arc::new(FairQueue::new(clock)), Arc::default()),
        };
        queue.configure(route.upstream.concurrency, route.upstream.queue);
        let state_of = |member| {
            let previous = previous?;
            let index = previous.settings().members.iter().position(|known| known == member)?;
            Some(previous.members[index].clone())
        };
        let members = route.upstream.members.iter().map(|member| state_of(member).unwrap_or_default()).collect();
        let regulars = limiter.regulars(route.name()).cloned();
        Self { route, stats, regulars, timeouts, clock, queue, members }
    }

    pub fn settings(&self) -> &Upstream {
        &self.route.upstream
    }

    /// `None` if it has no `concurrency`.
    pub fn queue_status(&self) -> Option<QueueStatus> {
        self.settings().concurrency.map(|_| self.queue.status())
    }

    /// It is to be called every second.
    pub fn on_tick(&self) {
        let now = self.clock.now();
        self.queue.on_tick(now);
        self.stats.on_tick(self.route.name(), self.queue.longest_wait(now), now);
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
