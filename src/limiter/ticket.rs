//! A request that has passed, from then until its exchange ends.

use http::{HeaderMap, header};
use smallvec::SmallVec;
use tokio::task::JoinHandle;

use super::{
    answer::Answer,
    app_work::AppWork,
    bandwidth::{Direction, Pacer, Transfer},
    hold_limits::HoldSlot,
    permit::{Permit, PermitKind},
    quota::Quota,
    reply::Reply,
    rule::ActiveRule,
};
use crate::{
    algorithm::{Span, Timestamp},
    config::Rule,
    request::remove_header,
};

/// Holds a request's permits, and is told of each event of its exchange, in this order:
///
/// 1. [`Self::on_send`] spends its turns and tokens. A ticket that ends before that, or is
///    [withdrawn](Self::withdraw), gives them back.
/// 2. [`Self::on_reply`] makes the charges that the head decides. If it ends before that, it counts as unanswered.
/// 3. [`Self::on_poll`] and [`Self::on_data`] follow the response body.
/// 4. [`Self::on_body_end`] makes the charges that the body decides. If it ends before that, the body counts as cut short.
/// 5. Dropping it frees its places.
pub struct Ticket {
    permits: Vec<Permit>,
    /// When it may be sent, and then when it was.
    send_at: Timestamp,
    is_complete: bool,
    progress: Progress,
}

enum Progress {
    /// Not yet sent. A request that rules hold takes up a slot.
    Waiting {
        slot: Option<HoldSlot>,
    },
    Sent,
    /// `None` if nothing depends on the body.
    Replied(Option<Box<Answer>>),
}

impl Ticket {
    pub(super) fn new(permits: Vec<Permit>, send_at: Timestamp, slot: Option<HoldSlot>, is_complete: bool) -> Self {
        Self { permits, send_at, is_complete, progress: Progress::Waiting { slot } }
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.progress, Progress::Waiting { slot: Some(_) })
    }

    /// False if the request is to be decided once more after its hold, for places and reservations.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub(super) fn has_permit_on(&self, rule: &ActiveRule) -> bool {
        self.permits.iter().any(|permit| permit.rule.index == rule.index)
    }

    /// Gives up the room for a held request, which that second decision may need.
    pub fn on_hold_end(&mut self) {
        self.progress = Progress::Waiting { slot: None };
    }

    /// Takes over what that second decision granted.
    pub fn complete(&mut self, mut rest: Self) {
        self.permits.append(&mut rest.permits);
        self.send_at = rest.send_at;
        self.is_complete = true;
    }

    /// When the request may be sent: the time of its decision, or the end of its hold.
    pub fn send_at(&self) -> Timestamp {
        self.send_at
    }

    /// Whether a rule needs the app's answer, or its end, even if the client leaves.
    pub fn must_follow(&self) -> bool {
        self.enforced().any(|permit| {
            permit.kind == PermitKind::Place || permit.is_unsettled() || permit.rule.config.cost_source().is_some()
        })
    }

    /// Whether no rule depends on how the exchange goes.
    pub fn is_empty(&self) -> bool {
        self.permits.is_empty()
    }

    /// What slows a transfer of this exchange. `None` if no `bandwidth` rule applies.
    pub fn pacer(&self, direction: Direction, transfer: Transfer) -> Option<Box<Pacer>> {
        let clock = self.permits.first()?.rule.state.clock;
        let shares: SmallVec<_> =
            self.permits.iter().filter_map(|permit| Some(permit.rule.transfers.as_ref()?.share(permit.key))).collect();
        (!shares.is_empty()).then(|| Pacer::new(shares, direction, transfer, clock).into())
    }

    /// Asks for an answer that is not compressed, if its cost is to be read from it.
    pub fn amend_request(&self, headers: &mut HeaderMap) {
        if self.enforced().any(|permit| permit.rule.cost_fields.is_some()) {
            remove_header(headers, &header::ACCEPT_ENCODING);
        }
    }

    /// The request is on its way to the app.
    pub fn on_send(&mut self, now: Timestamp) {
        self.send_at = now;
        self.progress = Progress::Sent;
    }

    /// It is not sent after all, and is to be charged nothing.
    pub fn withdraw(&mut self) {
        self.progress = Progress::Waiting { slot: None };
    }

    /// The response head has come, or never will.
    ///
    /// The charges are made even if the future is dropped. Awaiting it waits for Redis to have them.
    pub fn on_reply(&mut self, reply: Reply<'_>, now: Timestamp) -> impl Future<Output = ()> + use<> {
        let tasks = self.settle_head(reply, now);
        async {
            for task in tasks {
                let _ = task.await;
            }
        }
    }

    /// Removes the cost that the app stated from its response, and adds quota headers.
    pub fn amend_response(&self, headers: &mut HeaderMap, now: Timestamp) {
        for permit in self.enforced() {
            if let Some(name) = permit.rule.config.cost_header() {
                headers.remove(name);
            }
        }
        let keys = self.permits.iter().map(|permit| (&*permit.rule, permit.key, permit.tier));
        if let Some(quota) = Quota::tightest(keys, now) {
            quota.write(headers);
        }
    }

    /// Whether a rule is waiting for the response body.
    pub fn needs_body(&self) -> bool {
        self.answer().is_some()
    }

    /// Has `work` decide when the app's time ends, which is otherwise with the body.
    pub fn watch_work(&mut self, work: AppWork) {
        if let Progress::Replied(answer) = &mut self.progress {
            answer.get_or_insert_with(|| Answer::new(self.send_at).into()).watch(work);
        }
    }

    /// Whether the app still counts as working on the body. Its time is charged as soon as it does not.
    pub fn check_work(&mut self, now: Timestamp) -> bool {
        self.answer_mut().is_some_and(|(answer, permits)| answer.check_work(permits, now))
    }

    /// The client has taken all of the body so far, so the app is asked for more.
    pub fn on_poll(&mut self) {
        if let Some((answer, permits)) = self.answer_mut() {
            answer.on_poll(permits);
        }
    }

    /// The app has given the next part of the body.
    pub fn on_data(&mut self, data: &[u8]) {
        if let Some((answer, permits)) = self.answer_mut() {
            answer.on_data(permits, data);
        }
    }

    /// The rest of the body, if it is read, goes to nobody.
    pub fn on_client_left(&mut self) {
        if let Some((answer, _)) = self.answer_mut() {
            answer.on_client_left();
        }
    }

    /// The app has given all of the body.
    pub fn on_body_end(&mut self, now: Timestamp) {
        if let Some((answer, permits)) = self.answer_mut() {
            answer.on_body_end();
            answer.settle(permits, now);
        }
    }

    /// As [`Self::on_body_end`], for a body that is not there to read. `logged` gives what it cost under a rule.
    pub fn on_logged_body_end(&mut self, logged: impl Fn(&Rule) -> Option<u64>, now: Timestamp) {
        if let Some((answer, permits)) = self.answer_mut() {
            answer.settle_as_logged(permits, |permit| logged(&permit.rule.config), now);
        }
    }

    /// No more of the body is read, so it is charged by what has come.
    pub fn settle_body(&mut self, now: Timestamp) {
        if let Some((answer, permits)) = self.answer_mut() {
            answer.settle(permits, now);
        }
    }

    /// How long the body has waited for the client, while the app counts as working on it.
    pub fn client_wait(&self) -> Option<Span> {
        self.answer()?.client_wait()
    }

    /// How long the app has worked, if that was followed beyond the head and is over.
    pub fn app_time(&self) -> Option<Span> {
        self.answer()?.app_time()
    }

    /// What each rule with `cost_field` has charged.
    pub fn body_costs(&self) -> impl Iterator<Item = (&Rule, u64)> {
        let costs = self.answer().into_iter().flat_map(Answer::body_costs);
        costs.map(|(permit, cost)| (&self.permits[permit].rule.config, cost))
    }

    /// The exchange is over, however far it got. It is what dropping does, on the caller's clock.
    pub fn on_end_at(&mut self, now: Timestamp) {
        self.settle_head(Reply::Unanswered, now);
        self.settle_body(now);
        self.progress = Progress::Replied(None);
        for permit in self.permits.drain(..) {
            permit.give_back_at(now);
        }
    }

    /// Makes the charges that the reply decides, if the request was sent and has had none yet.
    /// Gives the tasks that are taking those charges to Redis.
    fn settle_head(&mut self, reply: Reply<'_>, now: Timestamp) -> Vec<JoinHandle<()>> {
        let mut tasks = Vec::new();
        let Progress::Sent = self.progress else { return tasks };
        self.permits.iter_mut().for_each(Permit::commit);
        let mut needs_body = false;
        for permit in self.permits.iter_mut().filter(|permit| permit.is_unsettled()) {
            match reply.cost(permit, now - self.send_at) {
                Some(cost) => tasks.extend(permit.settle(cost, now)),
                None => needs_body = true,
            }
        }
        self.progress = Progress::Replied(None);
        if needs_body && let Reply::Answered(status, headers) = reply {
            let mut answer = Box::new(Answer::new(self.send_at));
            answer.read_costs(&self.permits, status, headers);
            self.progress = Progress::Replied(Some(answer));
        }
        tasks
    }

    fn answer(&self) -> Option<&Answer> {
        if let Progress::Replied(answer) = &self.progress { answer.as_deref() } else { None }
    }

    fn answer_mut(&mut self) -> Option<(&mut Answer, &mut [Permit])> {
        if let Progress::Replied(Some(answer)) = &mut self.progress { Some((answer, &mut self.permits)) } else { None }
    }

    fn enforced(&self) -> impl Iterator<Item = &Permit> {
        self.permits.iter().filter(|permit| !permit.rule.config.dry_run)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(permit) = self.permits.first() {
            self.on_end_at(permit.rule.state.clock.now());
        }
    }
}
