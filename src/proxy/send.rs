//! From a request that may go to the head of the app's answer.

use std::{net::IpAddr, rc::Rc};

use http::{Request, Response, StatusCode, Uri, header};
use http_body::Body;
use hyper::body::Incoming;
use tokio::time::sleep_until;

use super::{
    Backend, Local,
    access::Journal,
    connection::Connection,
    download::Download,
    fault::Fault,
    headers,
    pool::{Lease, Link},
    upload::{Progress, Upload},
};
use crate::{
    algorithm::Micros,
    config::HostHeader,
    limiter::{Place, Reply, Ticket},
};

/// A request's trip to the app.
pub struct Dispatch {
    pub connection: Rc<Connection>,
    pub local: Rc<Local>,
    pub client: IpAddr,
    pub route: usize,
    pub websocket: bool,
    pub ticket: Ticket,
    pub journal: Journal,
    pub departed: Micros,
}

impl Dispatch {
    /// As [`Self::run`], but it goes on to the response head if this future is dropped.
    pub fn run_to_the_end(
        self,
        request: Request<Upload>,
        place: Option<Place>,
    ) -> impl Future<Output = Result<Response<Download>, Fault>> {
        let task = tokio::task::spawn_local(async move {
            let _held = (place, self.connection.follow_request());
            self.run(request).await
        });
        async { task.await.unwrap_or_else(|panic| Err(Fault::BadAnswer(panic.into()))) }
    }

    /// Sends the request, and settles its ticket with what comes back.
    pub async fn run(mut self, request: Request<Upload>) -> Result<Response<Download>, Fault> {
        self.ticket.depart(self.departed);
        let (mut sent, upload) = (false, request.body().progress().as_ref().map(Rc::downgrade).unwrap_or_default());
        let result = self.send(request, &mut sent).await;
        let now = self.local.site.limiter.shared.clock.now();
        let reply = match &result {
            Ok((response, _)) => Reply::Answered(response.status(), response.headers()),
            Err(_) if sent => Reply::Unanswered,
            Err(_) => Reply::Unsent,
        };
        self.journal.forwarded(self.departed, now, reply);
        self.ticket.settle(reply, now).await;

        let (mut response, link) = result?;
        self.backend().stats.latency.observe(now.saturating_sub(self.departed));
        headers::prepare_response(&mut response, self.websocket)?;
        self.ticket.amend(response.headers_mut(), now);
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let upstream = hyper::upgrade::on(&mut response).await.map_err(|error| Fault::BadAnswer(error.into()))?;
            self.connection.tunnel.set(Some(Box::new((upstream, self.ticket))));
            return Ok(response.map(|_| Download::own(Default::default())));
        }
        let lease = Lease { link, local: self.local, route: self.route, connection: self.connection, upload };
        Ok(response.map(|body| Download::forwarded(body, lease, self.ticket, now)))
    }

    fn backend(&self) -> &Backend {
        &self.local.site.backends[self.route]
    }

    /// Tries again on another connection if a kept one turns out to be closed, where that is safe.
    async fn send(&self, mut request: Request<Upload>, sent: &mut bool) -> Result<(Response<Incoming>, Link), Fault> {
        let (target, progress) = (request.uri().clone(), request.body().progress());
        let repeatable = request.method().is_safe() && request.body().is_end_stream();
        let mut kept = self.connection.take_own_link(&self.local, self.route, self.client);
        kept = kept.or_else(|| self.local.pools[self.route].take(self.backend(), repeatable, self.departed));
        loop {
            let reused = kept.is_some();
            let mut link = match kept.take() {
                Some(link) => link,
                None => Box::pin(self.local.pools[self.route].connect(self.backend(), &self.local.site))
                    .await
                    .map_err(Fault::Unreachable)?,
            };
            if headers::logs_in_connection(request.headers()) {
                link.owner = Some(self.client);
            }
            self.address(&mut request, &target, &link)?;
            let spare = (reused && repeatable).then(|| copy_head(&request));
            let sent_before = std::mem::replace(sent, true);
            let mut failure = tokio::select! {
                biased;
                result = link.sender.try_send_request(request) => match result {
                    Ok(response) => return Ok((response, link)),
                    Err(failure) => failure,
                },
                () = self.overdue(progress.as_deref()) => return Err(Fault::Late),
            };
            let unwritten = failure.take_message();
            *sent = sent_before || unwritten.is_none();
            let error = failure.into_error();
            match unwritten.or(spare).filter(|_| reused && !error.is_parse()) {
                Some(again) => request = again,
                None => {
                    return Err(progress
                        .and_then(|progress| progress.take_fault())
                        .unwrap_or(Fault::BadAnswer(error.into())));
                }
            }
        }
    }

    /// Sets the target and `Host` for the member that the link leads to.
    fn address(&self, request: &mut Request<Upload>, target: &Uri, link: &Link) -> Result<(), Fault> {
        let route = &self.backend().route;
        let member = &route.upstream.members[link.member];
        if route.upstream.is_confined() && target.path() != "*" {
            *request.uri_mut() = format!("{}{target}", member.prefix).parse().map_err(|_| Fault::Tangled)?;
        }
        let host = match &route.upstream.host_header {
            HostHeader::Client if request.headers().contains_key(header::HOST) => return Ok(()),
            HostHeader::Client | HostHeader::Upstream => &member.authority,
            HostHeader::Named(name) => name,
        };
        request.headers_mut().insert(header::HOST, host.clone());
        Ok(())
    }

    /// Ends when the app has had `response_timeout` since it last took a part of the request.
    async fn overdue(&self, progress: Option<&Progress>) {
        let allowed = std::time::Duration::from_micros(self.backend().route.upstream.response_timeout);
        let mut deadline = tokio::time::Instant::now() + allowed;
        loop {
            sleep_until(deadline).await;
            match progress.map(|progress| progress.apps_turn_since() + allowed) {
                Some(later) if later > deadline => deadline = later,
                _ => return,
            }
        }
    }
}

fn copy_head(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::default());
    (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
    (*copy.headers_mut(), *copy.extensions_mut()) = (request.headers().clone(), request.extensions().clone());
    copy
}
