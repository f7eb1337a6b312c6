//! A route's upstream as all threads see it: its members, its queue and its metrics.

use std::{io, sync::Arc};

use super::{
    member::MemberState,
    queue::{FairQueue, QueueStatus},
    retry_after::requested_pause,
    stats::UpstreamStats,
};
use crate::{
    algorithm::{Span, Timestamp},
    config::{Route, Timeouts, Upstream},
    limiter::{Limiter, Pause, Regulars, Reply, go_duration},
    proxy::transport::Io,
    store::Clock,
};

pub struct ActiveUpstream {
    pub route: Route,
    pub stats: Arc<UpstreamStats>,
    /// Present if it has a `concurrency`.
    pub regulars: Option<Arc<Regulars>>,
    /// Present with `obey_retry_after`.
    pub pause: Option<Arc<Pause>>,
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
        queue.configure(route.upstream.concurrency, route.upstream.queue, route.upstream.streams);
        let state_of = |member| {
            let previous = previous?;
            let index = previous.settings().members.iter().position(|known| known == member)?;
            Some(previous.members[index].clone())
        };
        let members = route.upstream.members.iter().map(|member| state_of(member).unwrap_or_default()).collect();
        let regulars = limiter.regulars(route.name()).cloned();
        let pause = pause_for(&route, limiter, previous);
        Self { route, stats, regulars, pause, timeouts, clock, queue, members }
    }

    pub fn settings(&self) -> &Upstream {
        &self.route.upstream
    }

    /// `None` if it has no `concurrency`.
    pub fn queue_status(&self) -> Option<QueueStatus> {
        self.settings().concurrency.map(|_| self.queue.status())
    }

    /// How much longer nothing is to be sent to it.
    pub fn paused_for(&self, now: Timestamp) -> Option<Span> {
        self.pause.as_ref()?.remaining(now)
    }

    /// Starts the pause that a reply asks for, if it has `obey_retry_after`.
    pub fn obey(&self, reply: Reply<'_>, now: Timestamp) {
        if let Some(pause) = &self.pause
            && let Reply::Answered(status, headers) = reply
            && let Some(span) = requested_pause(status, headers)
            && let Some(span) = pause.extend(span, now)
        {
            let status = status.as_u16();
            tracing::info!(route = %self.route.name(), status, "paused for {}, as the upstream asks", go_duration(span));
        }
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

/// A reload that removes `obey_retry_after` ends the pause, which is how an operator does that.
fn pause_for(route: &Route, limiter: &Limiter, previous: Option<&ActiveUpstream>) -> Option<Arc<Pause>> {
    let name = pause_name(route);
    let known =
        previous.filter(|previous| pause_name(&previous.route) == name).and_then(|previous| previous.pause.clone());
    if route.upstream.obey_retry_after {
        return known.or_else(|| limiter.pause_of(&name).map(Arc::new));
    }
    if known.is_some_and(|pause| pause.end(limiter.now())) {
        tracing::info!(route = %route.name(), "no longer paused, since `obey_retry_after` is off");
    }
    None
}

/// A pause does not pass to another app that takes over the route. Stored pauses are found by this text.
fn pause_name(route: &Route) -> String {
    route.upstream.members.iter().fold(route.name().into(), |name, member| format!("{name} {member}"))
}
