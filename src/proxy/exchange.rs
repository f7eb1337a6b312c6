//! One request's whole way: identify, decide, wait, forward, settle.

use std::{convert::Infallible, rc::Rc};

use http::{HeaderValue, Request, Response, Version, header, request::Parts};
use hyper::body::Incoming;

use super::{
    Local,
    access::Journal,
    connection::Connection,
    download::Download,
    fault::{Asker, Fault},
    head, headers,
    send::Dispatch,
    upload::Upload,
};
use crate::{
    algorithm::Micros,
    limiter::{Answer, Place, Ticket, Verdict},
    request::{Client, View, choose_route},
};

/// Why a request gets an answer from Penstock, and not from the app.
enum Stop {
    Fault(Fault),
    Answer(Box<Answer>),
}

impl<T: Into<Fault>> From<T> for Stop {
    fn from(fault: T) -> Self {
        Self::Fault(fault.into())
    }
}

/// What is known about a request so far.
struct Exchange {
    connection: Rc<Connection>,
    local: Rc<Local>,
    client: Client,
    /// The index of its route, once one is chosen.
    route: Option<usize>,
    journal: Journal,
}

impl Exchange {
    async fn run(&mut self, mut head: Parts, mut upload: Upload) -> Result<Response<Download>, Stop> {
        let site = &*self.local.site;
        let limiter = &site.limiter;

        // Identify. The head is checked first, so that rules and the app see the same host.
        head::normalise(&mut head, &upload)?;
        if let Some(redirect) = head::redirect(&head, &self.connection, site) {
            return Err(Stop::Answer(redirect.into()));
        }
        let mut view = View::new(&head.method, &head.uri, &head.headers, Some(self.client))?;
        let route = *self.route.insert(choose_route(&site.config.routes, &view)?);
        let backend = &site.backends[route];
        view.route = &backend.route.name;
        // A request that can never be forwarded is turned away before it is charged.
        upload.limit_to(backend.route.upstream.max_body)?;
        self.connection.check_room()?;

        // Decide, and wait out any hold. Meanwhile the body is read ahead, or a client that leaves
        // would go unnoticed behind it.
        let claims = limiter.claims(&view).map_err(|bad| Stop::Answer(bad.answer(view.headers).into()))?;
        let admission = limiter.admit(view.client, &claims, |decision| self.journal.decided(route, &claims, decision));
        let decision = upload.beside(admission).await?;
        let (ticket, mut now) = match decision.verdict {
            Verdict::Pass { at, ticket } => (ticket, at),
            Verdict::Refuse(refused) | Verdict::Wait { otherwise: refused, .. } => {
                return Err(Stop::Answer(limiter.refuse(&view, &claims, refused, decision.time).into()));
            }
        };
        drop(claims);
        drop(view);

        // The fair queue comes after every hold, so that no place is spent on waiting.
        let mut place = None;
        if backend.route.upstream.concurrency.is_some() {
            place = Some(Box::pin(backend.wait_for_place(self.client, &mut upload, &limiter.shared)).await?);
            now = limiter.shared.clock.now();
        }

        // Forward and settle.
        self.forward(Request::from_parts(head, upload), route, ticket, place, now).await
    }

    async fn forward(
        &mut self,
        mut request: Request<Upload>,
        route: usize,
        ticket: Ticket,
        place: Option<Place>,
        now: Micros,
    ) -> Result<Response<Download>, Stop> {
        let websocket = headers::prepare_request(&mut request, &self.connection, self.client, &self.local.site, route);
        // Where places, answers or time are counted, hanging up must dodge nothing. Hyper drops this
        // future when the client leaves, so such a request goes on in a task of its own.
        let follow = place.is_some() || ticket.must_follow();
        let (connection, local, client, journal) =
            (self.connection.clone(), self.local.clone(), self.client.address, self.journal.clone());
        let dispatch = Dispatch { connection, local, client, route, websocket, ticket, journal, departed: now };
        Ok(if follow { dispatch.run_to_the_end(request, place).await } else { dispatch.run(request).await }?)
    }
}

/// Answers one request.
pub async fn handle(connection: Rc<Connection>, request: Request<Incoming>) -> Result<Response<Download>, Infallible> {
    let busy = connection.begin_request();
    let (local, worker) = (connection.worker.local(), &connection.worker);
    let (head, body) = request.into_parts();
    let client = local.site.limiter.client.identify(connection.peer, &head.headers);
    worker.hidden_clients.observe(connection.peer, &head.headers, &local.site, &worker.hub);
    let (asker, version) = (Asker::of(&head), head.version);
    let journal = Journal::begin(&local, &head, client);
    let upload = Upload::new(body, &head, &connection, local.site.config.timeouts.stall);

    let mut exchange = Exchange { connection, local, client, route: None, journal };
    let result = exchange.run(head, upload).await;
    let Exchange { connection, local, route, journal, .. } = exchange;
    let (hub, backend) = (&connection.worker.hub, route.map(|route| &local.site.backends[route]));

    // A body that we leave unread cannot be told from the next request.
    let closes = hub.is_draining() || (result.is_err() && connection.activity.unread.get());
    let mut response = result.unwrap_or_else(|stop| {
        asker.shape(match stop {
            Stop::Answer(answer) => *answer,
            Stop::Fault(fault) => fault.answer(&asker, backend, &local.site, hub),
        })
    });
    if closes && version < Version::HTTP_2 && response.status() != 101 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let class = usize::from(response.status().as_u16() / 100).clamp(1, 5) - 1;
    backend.map_or(&hub.unrouted, |backend| &backend.stats.responses).add(class, 1);
    journal.answered(response.status());
    response.body_mut().attach(busy, journal);
    Ok(response)
}
