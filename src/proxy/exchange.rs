//! One request's whole way, from a client's connection through the limiter to an app and back.

use std::{
    cell::OnceCell,
    convert::Infallible,
    future::poll_fn,
    io,
    net::IpAddr,
    pin::{Pin, pin},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header, request::Parts};
use hyper::body::{Body, Incoming};

use super::{
    access::AccessEntry,
    capacity::ThreadCapacity,
    download::Download,
    downstream::{self, Connection, ConnectionLimits, Handler, OpenRequest, TrackedBody, Tunnel},
    error::ProxyError,
    error_format::ErrorFormat,
    open_streams::BanWatch,
    pass_form,
    proxy_hint::proxy_header_advice,
    request_body::{BodyProgress, RequestBody},
    response_body::{OnAbandoned, ResponseBody},
    transport::Upgraded,
    upstream::{self, ActiveUpstream, Affinity, ClientHop, Place, QueueClient, SendError, Sender},
    worker::{Worker, WorkerGeneration},
};
use crate::{
    algorithm::{Span, Timestamp},
    config::Config,
    limiter::{AppWork, Direction, FORM_PATH, PageRequest, Reply, Ticket, Transfer},
    request::Client,
};

/// What is known about a request so far.
#[derive(Clone)]
struct Exchange {
    connection: Rc<Connection<Worker>>,
    current: Rc<WorkerGeneration>,
    client: Client,
    /// The index of its route, once one is chosen.
    route: Option<usize>,
    entry: AccessEntry,
}

/// Why a request gets its response from Penstock, and not from the app.
enum NotForwarded {
    Error(ProxyError),
    /// A rejection, a redirect or the check page.
    Response(Box<Response<Bytes>>),
}

/// What a client connection's exchanges keep from one to the next.
#[derive(Default)]
pub struct PerConnection {
    /// The peer's address, as forwarding headers have it.
    peer_value: OnceCell<HeaderValue>,
    affinity: Affinity,
}

impl Exchange {
    async fn run(&mut self, mut head: Parts, mut body: RequestBody) -> Result<Response<ResponseBody>, NotForwarded> {
        let generation = &*self.current.generation;
        let limiter = &*generation.limiter;

        // The head is put in one form first, so that rules and the app see the same host.
        downstream::normalise(&mut head, &body)?;
        if let Some(redirect) = downstream::https_redirect(&head, self.connection.peer, &generation.config) {
            return Err(NotForwarded::Response(redirect.into()));
        }
        if let Some(challenge) = limiter.challenge()
            && head.uri.path() == FORM_PATH
        {
            let answer =
                pass_form::answer(limiter, challenge, &head, body, self.client, self.connection.peer.is_secure);
            return Err(NotForwarded::Response(Box::pin(answer).await?.into()));
        }

        // A pause can start while the request is held or queued. It then gives back all that it was
        // granted and starts over, so that afterwards the rules set the pace again.
        let mut waited_for_pauses = Span::ZERO;
        let (route, ticket, place, now) = loop {
            let mut facts = limiter.facts(&head.method, &head.uri, &head.headers, Some(self.client))?;
            facts.has_body = body.size_hint().exact() != Some(0);
            let readings = self.connection.account.memory(facts.path.heap_bytes());
            let route = facts.route?.index;
            self.route = Some(route);
            let upstream = &generation.upstreams[route];

            // A request that can never be forwarded is turned away before it is charged.
            body.limit_to(upstream.settings().max_body)?;
            self.connection.check_room_to_follow()?;

            // While the request waits its body is read ahead, or a client that leaves would go
            // unnoticed behind it.
            if let Some(pause) = &upstream.pause {
                let wait = pause.wait(self.client, upstream.settings().max_wait, &mut waited_for_pauses);
                facts.pausing = Box::pin(body.read_ahead_during(wait)).await?;
            }
            let admit = limiter.admit(&facts, |decision| self.entry.on_decision(upstream.route.name(), decision));
            let admitted = body.read_ahead_during(admit).await?;
            let ticket = admitted.map_err(|rejection| NotForwarded::Response(rejection.to_response().into()))?;
            let mut now = ticket.send_at();
            let queue_client = upstream.queue_client(&facts, self.client, now);
            drop((facts, readings));
            body.on_admitted(|| ticket.pacer(Direction::ToApp, Transfer::Body), || self.watch_for_ban());

            // The fair queue comes after every hold, so that no place is spent on waiting.
            let mut place = None;
            if let Some(client) = queue_client {
                place = Some(Box::pin(self.queue(upstream, client, &head, &mut body)).await?);
                now = limiter.now();
            }
            if upstream.paused_for(now).is_none() {
                break (route, ticket, place, now);
            }
            self.entry.on_withdrawn();
        };

        // If places, answers or time are counted, a client must not escape the count by hanging up.
        let progress = body.progress();
        let request = Request::from_parts(head, body);
        if place.is_some() || ticket.must_follow() {
            let forward = pin!(self.forward_even_if_dropped(request, route, ticket, place, now));
            Ok(unless_body_fails(progress.as_deref(), forward).await?)
        } else {
            let forward = pin!(self.forward(request, route, ticket, None, now));
            Ok(unless_body_fails(progress.as_deref(), forward).await?)
        }
    }

    /// Waits for a place. A request that finds none gets the check page if it can, and else a plain 503.
    async fn queue(
        &self,
        upstream: &ActiveUpstream,
        client: QueueClient,
        head: &Parts,
        body: &mut RequestBody,
    ) -> Result<Box<Place>, NotForwarded> {
        let limiter = &*self.current.generation.limiter;
        let class = client.class;
        let mut page_request = None;
        if client.can_be_challenged {
            page_request = PageRequest::new(&head.method, &head.uri, &head.headers, self.client);
        }
        // A POST would be lost by the check page, so it waits as long as it can.
        let has_alternative = page_request.as_ref().is_some_and(|request| request.is_get);
        if let Some(place) = upstream.wait_for_place(client, has_alternative, body, limiter).await? {
            return Ok(place.into());
        }
        let check_page = page_request.and_then(|request| limiter.challenge()?.busy_response(&request));
        upstream.stats.count_turned_away(class, check_page.is_some());
        self.entry.on_turned_away(check_page.is_some());
        // An overload is logged when it starts and ends, and not as an error of each request.
        let plain = || ErrorFormat::of(head).render(&ProxyError::Overloaded, limiter);
        Err(NotForwarded::Response(check_page.unwrap_or_else(plain).into()))
    }

    /// Hyper drops an exchange whose client leaves. This goes on to the response head, in a task of its own.
    fn forward_even_if_dropped(
        &self,
        request: Request<RequestBody>,
        route: usize,
        ticket: Ticket,
        place: Option<Box<Place>>,
        now: Timestamp,
    ) -> impl Future<Output = Result<Response<ResponseBody>, ProxyError>> + use<> {
        let exchange = self.clone();
        let task = tokio::task::spawn_local(async move {
            let followed = exchange.connection.follow_request();
            let has_place = place.is_some();
            tokio::select! {
                biased;
                result = exchange.forward(request, route, ticket, place, now) => result,
                // An upstream's places are few, and what keeps the app up. They are never given up early.
                () = followed.evicted(), if !has_place => Err(ProxyError::NoRoom),
            }
        });
        async { task.await.unwrap_or_else(|panic| Err(ProxyError::BadResponse(panic.into()))) }
    }

    /// Sends the request, and tells its ticket and its place what comes back.
    async fn forward(
        &self,
        mut request: Request<RequestBody>,
        route: usize,
        mut ticket: Ticket,
        mut place: Option<Box<Place>>,
        sent_at: Timestamp,
    ) -> Result<Response<ResponseBody>, ProxyError> {
        let generation = &*self.current.generation;
        let pool = &self.current.pools[route];
        let host = request.headers().get(header::HOST).cloned();
        let is_websocket = upstream::prepare_request(
            &mut request,
            &self.client_hop(host.as_ref()),
            &pool.upstream.route,
            &generation.header_policy,
        );
        ticket.amend_request(request.headers_mut());

        let progress = request.body().progress();
        let stats = &pool.upstream.stats;
        let target = generation.notes_costly_paths.then(|| Box::new(request.uri().clone()));
        ticket.on_send(sent_at);
        let in_flight = stats.on_send();
        let result = upstream::send(pool, request, self.sender(), sent_at).await;
        drop(in_flight);
        if let Err(SendError { error: error @ ProxyError::Paused(_), may_have_arrived: false }) = result {
            ticket.withdraw();
            self.entry.on_paused();
            return Err(error);
        }
        let now = generation.limiter.now();
        let reply = match &result {
            Ok((response, _)) => Reply::Answered(response.status(), response.headers()),
            Err(failure) if !failure.may_have_arrived => Reply::Unsent,
            Err(_) if progress.is_some_and(|body| body.has_failed()) => Reply::Unanswered,
            Err(failure) => Reply::Failed(failure.error.status()),
        };
        pool.upstream.obey(reply, now);
        stats.on_reply(reply, target.as_deref(), now - sent_at);
        self.entry.on_reply(reply, sent_at, now);
        if let Some(place) = &mut place {
            place.on_reply(reply, now);
        }
        let settled = ticket.on_reply(reply, now);

        // The app's work goes on after the head, unless it has failed or the answer is a stream.
        let clock = generation.limiter.clock();
        let mut is_working = false;
        if let Ok((response, _)) = &result
            && (place.is_some() || ticket.needs_body())
        {
            ticket.watch_work(AppWork::new(response, pool.upstream.settings().streams, clock, now));
            is_working = ticket.check_work(now);
        }
        if !is_working && let Some(place) = place.take() {
            place.end(Span::ZERO);
        }
        settled.await;

        let (mut response, lease) = result.map_err(|failure| failure.error)?;
        upstream::prepare_response(&mut response, is_websocket, pool.upstream.settings(), host.as_ref())?;
        ticket.amend_response(response.headers_mut(), now);
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let app = Box::pin(lease.upgrade())
                .await
                .ok_or_else(|| ProxyError::BadResponse("it closed after its 101".into()))?;
            self.open_tunnel(app, ticket, place);
            return Ok(response.map(|_| ResponseBody::own(Bytes::new(), self.entry.clone())));
        }
        let must_follow = is_working && (place.is_some() || ticket.must_follow());
        let on_abandoned =
            must_follow.then(|| self.follower(pool.upstream.settings().response_timeout, place.is_some()));
        Ok(response.map(|body| {
            let download = Download::new(lease.carry(body, now), ticket, place, self.entry.clone(), clock);
            ResponseBody::forwarded(download, on_abandoned, self.client, &self.connection.handler.streams)
        }))
    }

    /// What follows a download to the end of the app's work, in a task of its own, if its client leaves.
    fn follower(&self, timeout: Span, has_place: bool) -> OnAbandoned {
        let followed = self.connection.follow_request();
        Box::new(move |download| {
            tokio::task::spawn_local(async move {
                tokio::select! {
                    () = download.follow(timeout.into()) => {}
                    () = followed.evicted(), if !has_place => {}
                }
            });
        })
    }

    fn open_tunnel(&self, app: Upgraded, ticket: Ticket, place: Option<Box<Place>>) {
        self.connection.switch_to(Tunnel {
            app,
            to_app: ticket.pacer(Direction::ToApp, Transfer::WebSocket),
            to_client: ticket.pacer(Direction::ToClient, Transfer::WebSocket),
            ban: self.watch_for_ban(),
            held: Box::new((ticket, place)),
        });
    }

    fn watch_for_ban(&self) -> BanWatch {
        self.connection.handler.streams.watch_for_ban(self.client)
    }

    fn sender(&self) -> Sender<'_> {
        Sender {
            client: self.client.address,
            affinity: &self.connection.per_connection.affinity,
            account: &self.connection.account,
        }
    }

    fn client_hop<'a>(&'a self, host: Option<&'a HeaderValue>) -> ClientHop<'a> {
        let peer = self.connection.peer;
        ClientHop {
            client: self.client.address,
            peer: peer.address,
            host,
            peer_value: self.connection.per_connection.peer_value.get_or_init(|| upstream::address_value(peer.address)),
            is_trusted: self.client.is_relayed,
            is_secure: peer.is_secure,
        }
    }

    fn own_response(&self, cause: NotForwarded, format: &ErrorFormat) -> Response<ResponseBody> {
        let mut response = match cause {
            NotForwarded::Response(response) => *response,
            NotForwarded::Error(error) => {
                self.log_error(&error);
                format.render(&error, &self.current.generation.limiter)
            }
        };
        format.fit_to_method(&mut response);
        response.map(|body| ResponseBody::own(body, self.entry.clone()))
    }

    fn log_error(&self, error: &ProxyError) {
        let generation = &self.current.generation;
        let status = error.status().as_u16();
        let route = self.route.map(|route| tracing::field::display(generation.upstreams[route].route.name()));
        if error.is_clients_doing() {
            tracing::debug!(status, route, "{error}");
        } else if self.connection.handler.shared.error_lines.allows(generation.limiter.now()) {
            tracing::warn!(status, route, "{}", error.with_causes());
        }
    }

    fn count_response(&self, status: StatusCode) {
        match self.route {
            Some(route) => self.current.generation.upstreams[route].stats.responses.count(status),
            None => self.connection.handler.shared.unrouted.count(status),
        }
    }
}

/// The result of `forward`, unless the client breaks its body first. It is then told so at once.
fn unless_body_fails<T>(
    body: Option<&BodyProgress>,
    mut forward: Pin<&mut impl Future<Output = Result<T, ProxyError>>>,
) -> impl Future<Output = Result<T, ProxyError>> {
    poll_fn(move |cx| match body.map(|body| body.poll_failure(cx)) {
        Some(Poll::Ready(error)) => Poll::Ready(Err(error)),
        _ => forward.as_mut().poll(cx),
    })
}

impl<T: Into<ProxyError>> From<T> for NotForwarded {
    fn from(error: T) -> Self {
        Self::Error(error.into())
    }
}

impl Handler for Worker {
    type PerConnection = PerConnection;
    type Body = ResponseBody;

    async fn handle(
        connection: Rc<Connection<Self>>,
        request: Request<Incoming>,
        open_request: OpenRequest,
    ) -> Result<Response<TrackedBody<ResponseBody>>, Infallible> {
        let worker = &connection.handler;
        let current = worker.current();
        let generation = &current.generation;
        let (head, body) = request.into_parts();
        let body = connection.request_body(&head, body, generation.config.timeouts.stall);

        let peer = connection.peer.address;
        let client = generation.limiter.identify(peer, &head.headers);
        worker.shared.proxy_hint.observe(&current.requests, client, &head.headers, &generation.config.policy);
        let format = ErrorFormat::of(&head);
        let entry = match &current.access_log {
            Some(log) => AccessEntry::begin(log.clone(), generation.limiter.clock(), &head, client),
            None => AccessEntry::default(),
        };

        let mut exchange = Exchange { connection, current, client, route: None, entry };
        let result = exchange.run(head, body).await;
        let was_forwarded = result.is_ok();
        let response = result.unwrap_or_else(|cause| exchange.own_response(cause, &format));
        exchange.count_response(response.status());
        exchange.entry.on_response(response.status());
        Ok(exchange.connection.respond(open_request, response, was_forwarded))
    }

    fn config(&self) -> Arc<Config> {
        self.current().generation.config.clone()
    }

    fn connection_limits(&self) -> &Arc<ConnectionLimits> {
        &self.shared.connections
    }

    fn capacity(&self) -> &Rc<ThreadCapacity> {
        &self.capacity
    }

    fn on_unexpected_proxy_header(&self, peer: IpAddr) {
        if !self.shared.proxy_header_hint_given.swap(true, Relaxed) {
            tracing::warn!("{}", proxy_header_advice(peer, &self.config().policy));
        }
    }

    fn on_unreadable_head(&self) {
        // Only the class is counted, and each status that such a head gets is a 4xx.
        self.shared.unrouted.count(StatusCode::BAD_REQUEST);
    }

    fn on_accept_error(&self, error: &io::Error) {
        if self.shared.error_lines.allows(self.current().generation.limiter.now()) {
            tracing::warn!("cannot accept a connection: {error}");
        }
    }
}
