//! The limiter as tower middleware.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    thread,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Extensions, Request, Response, StatusCode, request::Parts};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{Either, Full};
use parking_lot::Mutex;
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    ConfigError,
    config::{Location, Origin},
    limiter::{Answer, Keeper, Limiter, Reply, Ticket, Verdict, own_answer},
    request::View,
};

/// Applies Penstock's rules to a service. Clones share one set of counts.
///
/// It needs a tokio runtime with timers. Counts outlive the process only if `[store]` names a
/// `file` or `redis`; a file is saved every five seconds, and when the last clone is dropped.
#[derive(Clone)]
pub struct RateLimitLayer {
    engine: Arc<Engine>,
    peer_address: fn(&Extensions) -> Option<IpAddr>,
}

/// The housekeeping thread has weak references to the fields, and none to this. So the last save
/// is made by whoever drops the last layer, and cannot be outrun by the end of the process.
struct Engine {
    limiter: Arc<Limiter>,
    keeper: Arc<Mutex<Keeper>>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        std::mem::take(&mut *self.keeper.lock()).save(&self.limiter);
    }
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
        let policy = origin.load_policy()?;
        let location = policy.store.location.clone();
        let limiter = Limiter::new(policy).map_err(|error| ConfigError::unreadable(error.to_string()))?;
        let keeper = match &location {
            Location::File(path) => {
                Keeper::with_file(&limiter, path).map_err(|error| ConfigError::unreadable(error.to_string()))?
            }
            _ => Keeper::default(),
        };
        let engine = Arc::new(Engine { limiter: limiter.into(), keeper: Arc::new(keeper.into()) });
        let (limiter, keeper) = (Arc::downgrade(&engine.limiter), Arc::downgrade(&engine.keeper));
        thread::spawn(move || {
            while keeper
                .upgrade()
                .zip(limiter.upgrade())
                .map(|(keeper, limiter)| keeper.lock().tick(&limiter))
                .is_some()
            {
                thread::sleep(Keeper::TICK);
            }
        });
        Ok(Self { engine, peer_address: |extensions| extensions.get::<SocketAddr>().map(SocketAddr::ip) })
    }

    async fn admit(&self, head: &Parts) -> Result<Ticket, Answer> {
        let limiter = &self.engine.limiter;
        let client = (self.peer_address)(&head.extensions).map(|peer| limiter.client.identify(peer, &head.headers));
        let view = View::new(&head.method, &head.uri, &head.headers, client)
            .map_err(|_| own_answer(StatusCode::URI_TOO_LONG, None, &head.headers, &limiter.refusal.cors))?;
        let claims = limiter.claims(&view).map_err(|bad| bad.answer(&head.headers))?;
        let decision = limiter.admit(client, &claims, |_| {}).await;
        match decision.verdict {
            Verdict::Pass { ticket, .. } => Ok(ticket),
            Verdict::Refuse(refused) | Verdict::Wait { otherwise: refused, .. } => {
                Err(limiter.refuse(&view, &claims, refused, decision.time))
            }
        }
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
            let (head, body) = request.into_parts();
            let mut ticket = match layer.admit(&head).await {
                Ok(ticket) => ticket,
                Err(answer) => {
                    return Ok(answer
                        .map(|body| ResponseBody { body: Either::Right(body.into()), _ticket: Ticket::default() }));
                }
            };
            std::future::poll_fn(|cx| inner.poll_ready(cx)).await?;
            let (clock, follow) = (layer.engine.limiter.shared.clock, ticket.must_follow());
            let work = async move {
                ticket.depart(clock.now());
                let mut response = inner.call(Request::from_parts(head, body)).await?;
                let settled = ticket.settle(Reply::Answered(response.status(), response.headers()), clock.now());
                settled.await;
                ticket.amend(response.headers_mut(), clock.now());
                Ok(response.map(|body| ResponseBody { body: Either::Left(body), _ticket: ticket }))
            };
            if !follow {
                return work.await;
            }
            // A task of its own, so that hanging up dodges no count.
            match tokio::spawn(work).await.map_err(tokio::task::JoinError::try_into_panic) {
                Ok(result) => result,
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                // The runtime is shutting down, and takes this future with it.
                Err(Err(_)) => std::future::pending().await,
            }
        })
    }
}

pin_project_lite::pin_project! {
    /// The inner service's body, or a refusal's. It holds the request's places until it is dropped.
    pub struct ResponseBody<B> {
        #[pin]
        body: Either<B, Full<Bytes>>,
        _ticket: Ticket,
    }
}

impl<B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        self.project().body.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
