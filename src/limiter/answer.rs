//! The charges that wait for the end of an answer's body: `app_time` and `cost_field`.

use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderMap, StatusCode};

use super::{app_work::AppWork, cost::CostReader, permit::Permit};
use crate::{
    algorithm::{Span, Timestamp},
    config::APP_TIME_TOKEN,
};

/// Its methods take the ticket's permits, which keep their order.
pub struct Answer {
    sent_at: Timestamp,
    work: Work,
    /// One for each permit whose cost is read from the body.
    costs: Vec<BodyCost>,
    /// The app is expected to state a cost.
    is_success: bool,
    has_ended: bool,
    has_client_left: bool,
}

enum Work {
    /// It lasts until it is said to have ended.
    Unwatched,
    Watched(AppWork),
    /// After this long.
    Ended(Span),
}

struct BodyCost {
    permit: usize,
    reader: CostReader,
    charged: Option<u64>,
}

impl Answer {
    pub fn new(sent_at: Timestamp) -> Self {
        Self {
            sent_at,
            work: Work::Unwatched,
            costs: Vec::new(),
            is_success: false,
            has_ended: false,
            has_client_left: false,
        }
    }

    /// Starts to read the body for the permits that have `cost_field`, and are not yet charged.
    pub fn read_costs(&mut self, permits: &[Permit], status: StatusCode, headers: &HeaderMap) {
        self.is_success = status == StatusCode::OK;
        for (index, permit) in permits.iter().enumerate().filter(|(_, permit)| permit.is_unsettled()) {
            if let Some(fields) = &permit.rule.cost_fields {
                self.costs.push(BodyCost { permit: index, reader: CostReader::new(fields, headers), charged: None });
            }
        }
    }

    pub fn watch(&mut self, work: AppWork) {
        self.work = Work::Watched(work);
    }

    /// Whether the app still counts as working. If that has just ended, its time is charged.
    pub fn check_work(&mut self, permits: &mut [Permit], now: Timestamp) -> bool {
        if let Work::Watched(work) = &self.work
            && work.released_at(now).is_some()
        {
            self.end_work(permits, now);
        }
        !matches!(self.work, Work::Ended(_))
    }

    pub fn on_poll(&mut self, permits: &mut [Permit]) {
        let Work::Watched(work) = &self.work else { return };
        let now = work.now();
        if self.check_work(permits, now)
            && let Work::Watched(work) = &mut self.work
        {
            work.wait_for_app(now);
        }
    }

    pub fn on_data(&mut self, permits: &mut [Permit], data: &[u8]) {
        if let Work::Watched(work) = &mut self.work {
            work.wait_for_client(work.now());
        }
        for cost in self.costs.iter_mut().filter(|cost| cost.charged.is_none()) {
            let permit = &mut permits[cost.permit];
            if let Some(fields) = &permit.rule.cost_fields {
                cost.reader.read(fields, data);
            }
            if cost.reader.is_whole() {
                cost.charge(permit, self.is_success, self.has_client_left, permit.rule.state.clock.now());
            }
        }
    }

    pub fn on_client_left(&mut self) {
        self.has_client_left = true;
    }

    /// The body has ended where the app meant it to.
    pub fn on_body_end(&mut self) {
        self.has_ended = true;
        for cost in &mut self.costs {
            cost.reader.finish();
        }
    }

    /// Charges all that has not been charged yet.
    pub fn settle(&mut self, permits: &mut [Permit], now: Timestamp) {
        self.end_work(permits, now);
        for cost in self.costs.iter_mut().filter(|cost| cost.charged.is_none()) {
            cost.charge(&mut permits[cost.permit], self.is_success && self.has_ended, self.has_client_left, now);
        }
    }

    /// Charges what a log says that the body cost, in place of reading it.
    pub fn settle_as_logged(
        &mut self,
        permits: &mut [Permit],
        logged: impl Fn(&Permit) -> Option<u64>,
        now: Timestamp,
    ) {
        for cost in self.costs.drain(..) {
            let permit = &mut permits[cost.permit];
            permit.settle(logged(permit).unwrap_or(permit.cost), now);
        }
        self.end_work(permits, now);
    }

    fn end_work(&mut self, permits: &mut [Permit], now: Timestamp) {
        let ended_at = match &self.work {
            Work::Ended(_) => return,
            Work::Watched(work) => work.released_at(now).unwrap_or(now),
            Work::Unwatched => now,
        };
        let took = ended_at - self.sent_at;
        self.work = Work::Ended(took);
        for permit in permits.iter_mut().filter(|permit| permit.is_unsettled() && permit.rule.config.counts_app_time())
        {
            permit.settle(took.div_ceil(APP_TIME_TOKEN), now);
        }
    }

    /// How long the work has waited for the client, unless it has ended.
    pub fn client_wait(&self) -> Option<Span> {
        if let Work::Watched(work) = &self.work { Some(work.waited) } else { None }
    }

    /// How long the app has worked, once that is over.
    pub fn app_time(&self) -> Option<Span> {
        if let Work::Ended(took) = self.work { Some(took) } else { None }
    }

    /// The index of each permit that has been charged by the body, and its cost.
    pub fn body_costs(&self) -> impl Iterator<Item = (usize, u64)> {
        self.costs.iter().filter_map(|cost| Some((cost.permit, cost.charged?)))
    }
}

impl BodyCost {
    fn charge(&mut self, permit: &mut Permit, expects_cost: bool, has_client_left: bool, now: Timestamp) {
        let rule = &permit.rule;
        if expects_cost
            && self.reader.stated().is_none()
            && let Some(source) = rule.config.cost_source()
            && !rule.has_logged_bad_cost.swap(true, Relaxed)
        {
            tracing::warn!(rule = %rule.name(), "an answer states no cost in {source}, so at least `cost` is charged");
        }
        let cost = self.reader.cost(permit.cost, has_client_left);
        self.charged = Some(cost);
        permit.settle(cost, now);
    }
}
