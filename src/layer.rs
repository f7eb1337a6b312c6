//! The limiter as tower middleware.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    panic::{AssertUnwindSafe, resume_unwind},
    path::Path,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Extensions, Request, Response, StatusCode, request::Parts};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{Either, Full};
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    ConfigError,
    config::{Location, Origin, Policy, Streams},
    limiter::{AppWork, Limiter, Maintenance, Reply, Ticket},
    store::Clock,
};

/// Applies Penstock's rules to a service. Clones share one set of counts.
///
/// It needs a tokio runtime with timers. Counts outlive the process only if `[store]` names a
/// `file` or `redis`; a file is saved every second, and when the last clone is dropped.
#[derive(Clone)]
pub struct RateLimitLayer {
    limiter: Arc<Limiter>,
    /// Whoever drops the last clone waits for the last save, so the end of the process cannot outrun it.
    _maintenance: Arc<Maintenance>,
    peer_address: fn(&Extensions) -> Option<IpAddr>,
}

impl RateLimitLayer {
    /// Reads the rules from a file.
    ///
    /// # Errors
    ///
    /// If the file has a mistake or a setting that only the proxy can honour, or names a state
    /// file that cannot be used.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::load(&Origin::File(path.as_ref().into()))
    }

    /// Reads the rules from text. Paths in it are relative to the working directory.
    ///
    /// # Errors
    ///
    /// As for [`Self::from_file`].
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        Self::load(&Origin::Text(text.into()))
    }

    /// Says where the server puts a request's peer address. By default it is a [`SocketAddr`]
    /// extension. A request without one gets 500 under any rule that needs it.
    #[must_use]
    pub fn with_peer_address(self, peer_address: fn(&Extensions) -> Option<IpAddr>) -> Self {
        Self { peer_address, ..self }
    }

    fn load(origin: &Origin) -> Result<Self, ConfigError> {
        Self::start(origin.load_policy()?).map_err(|error| ConfigError::unreadable(error.to_string()))
    }

    fn start(policy: Policy) -> io::Result<Self> {
        let location = policy.store.location.clone();
        let limiter = Arc::new(Limiter::new(policy)?);
        let file = match &location {
            Location::File(path) => Some(limiter.open_state_file(path).map_err(io::Error::other)?),
            _ => None,
        };
        let maintained = limiter.clone();
        let maintenance = Maintenance::start(file, move || maintained.clone())?;
        Ok(Self {
            limiter,
            _maintenance: maintenance.into(),
            peer_address: |extensions| extensions.get::<SocketAddr>().map(SocketAddr::ip),
        })
    }

    async fn admit(&self, head: &Parts) -> Result<Ticket, Response<Bytes>> {
        let limiter = &self.limiter;
        let client = (self.peer_address)(&head.extensions).map(|peer| limiter.identify(peer, &head.headers));
        let Ok(facts) = limiter.facts(&head.method, &head.uri, &head.headers, client) else {
            return Err(limiter.error_response(StatusCode::URI_TOO_LONG, None, &head.headers));
        };
        limiter.admit(&facts, |_| {}).await.map_err(|rejection| rejection.to_response())
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, layer: self.clone().into() }
    }
}

/// The service that [`RateLimitLayer`] makes.
#[derive(Clone)]
pub struct RateLimit<S> {
    inner: S,
    /// Each request clones this, so services that are made apart share no count of references.
    layer: Arc<RateLimitLayer>,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send, Error: Send> + Clone + Send + 'static,
    In: Send + 'static,
    Out: Send + 'static,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    /// Always ready. The inner service is made ready after the verdict, so that a held or refused
    /// request takes none of its capacity.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        Box::pin(async move {
            let clock = layer.limiter.clock();
            let (mut head, body) = request.into_parts();
            let mut ticket = match layer.admit(&head).await {
                Ok(ticket) => ticket,
                Err(response) => {
                    return Ok(response.map(|body| ResponseBody {
                        body: Either::Right(body.into()),
                        ticket: None,
                        clock,
                    }));
                }
            };
            std::future::poll_fn(|cx| inner.poll_ready(cx)).await?;
            ticket.amend_request(&mut head.headers);
            let follow = ticket.must_follow();
            let work = async move {
                ticket.on_send(clock.now());
                let call = async { inner.call(Request::from_parts(head, body)).await };
                let result = AssertUnwindSafe(call).catch_unwind().await;
                let settled = ticket.on_reply(
                    match &result {
                        Ok(Ok(response)) => Reply::Answered(response.status(), response.headers()),
                        _ => Reply::Failed(StatusCode::INTERNAL_SERVER_ERROR),
                    },
                    clock.now(),
                );
                settled.await;
                let mut response = result.unwrap_or_else(|panic| resume_unwind(panic))?;
                let now = clock.now();
                ticket.amend_response(response.headers_mut(), now);
                if ticket.needs_body() {
                    ticket.watch_work(AppWork::new(&response, Streams::Release, clock, now));
                }
                Ok(response.map(|body| ResponseBody { body: Either::Left(body), ticket: Some(ticket), clock }))
            };
            if !follow {
                return work.await;
            }
            // A task of its own, so that hanging up dodges no count.
            match tokio::spawn(work).await.map_err(tokio::task::JoinError::try_into_panic) {
                Ok(result) => result,
                Err(Ok(panic)) => resume_unwind(panic),
                // The runtime is shutting down, and takes this future with it.
                Err(Err(_)) => std::future::pending().await,
            }
        })
    }
}

pin_project_lite::pin_project! {
    /// The inner service's body, or a refusal's. It holds the request's places until it ends or is dropped.
    pub struct ResponseBody<B> {
        #[pin]
        body: Either<B, Full<Bytes>>,
        ticket: Option<Ticket>,
        clock: Clock,
    }
}

impl<B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let mut this = self.project();
        let Some(ticket) = this.ticket.as_mut().filter(|ticket| !ticket.is_empty()) else {
            return this.body.poll_frame(cx);
        };
        ticket.on_poll();
        let next = ready!(this.body.as_mut().poll_frame(cx));
        if let Some(Ok(frame)) = &next
            && let Some(data) = frame.data_ref()
        {
            ticket.on_data(data);
        }
        if next.as_ref().is_none_or(|frame| frame.is_ok() && this.body.is_end_stream()) {
            ticket.on_body_end(this.clock.now());
            *this.ticket = None;
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
