//! The admin port: health, metrics, the API and the dashboard's files.

mod api;
mod exposition;
pub mod messages;
mod status;

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use subtle::ConstantTimeEq;
use tokio::{net::TcpListener, task::JoinHandle, time::timeout};

use self::api::ApiError;
use crate::{proxy::Shared, request::digest};

const MAX_HEAD: usize = 32 * 1024;
const MAX_BODY: usize = 128 * 1024;

/// For a request's head, and for its body.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// The page runs only its own script, talks only to us, and cannot be framed.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const TEXT: &str = "text/plain; charset=utf-8";

const DASHBOARD: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("admin/dashboard/index.html")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("admin/dashboard/dashboard.css")),
    ("/dashboard.js", "text/javascript; charset=utf-8", include_str!("admin/dashboard/dashboard.js")),
];

pub async fn serve(listener: TcpListener, shared: Arc<Shared>, max_connections: usize) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // The oldest makes room, so that idle connections never keep a health check waiting.
        open.retain(|connection| !connection.is_finished());
        open.drain(..(open.len() + 1).saturating_sub(max_connections.max(1))).for_each(|oldest| oldest.abort());
        let shared = shared.clone();
        open.push_back(tokio::spawn(async move {
            let service = service_fn(|request| async { Ok::<_, Infallible>(answer(request, &shared).await) });
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT).max_buf_size(MAX_HEAD);
            let _ = builder.serve_connection(TokioIo::new(stream), service).await;
        }));
    }
}

async fn answer(request: Request<Incoming>, shared: &Shared) -> Response<Full<Bytes>> {
    let (status, content_type, body) = match route(request, shared).await {
        Ok((content_type, body)) => (StatusCode::OK, content_type, body),
        Err(ApiError(status, cause)) => (status, "application/json", serde_json::json!({ "error": cause }).to_string()),
    };
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some((header::WWW_AUTHENTICATE, "Bearer"));
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response
        .headers_mut()
        .extend(headers.into_iter().chain(challenge).map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// A content type and a body.
async fn route(request: Request<Incoming>, shared: &Shared) -> Result<(&'static str, String), ApiError> {
    let (generation, (head, body)) = (shared.generation.load_full(), request.into_parts());
    let (path, reads) = (head.uri.path(), matches!(head.method, Method::GET | Method::HEAD));
    match path {
        "/readyz" if reads && shared.connections.is_draining() => {
            return Err(ApiError(StatusCode::SERVICE_UNAVAILABLE, "shutting down".into()));
        }
        "/healthz" | "/readyz" if reads => return Ok((TEXT, "ok\n".into())),
        "/metrics" if reads => {
            return Ok(("text/plain; version=0.0.4; charset=utf-8", exposition::render(shared, &generation)));
        }
        _ => {}
    }
    let Some(token) = generation.config.ports.admin.as_ref().and_then(|admin| admin.token.as_ref()) else {
        return Err(ApiError(
            StatusCode::NOT_FOUND,
            "without a `token` in [admin], only /healthz, /readyz and /metrics exist".into(),
        ));
    };
    if let Some(&(_, content_type, file)) = DASHBOARD.iter().find(|(name, ..)| reads && *name == path) {
        return Ok((content_type, file.into()));
    }
    // Only a header carries the token, and no answer has CORS headers, so another site's page can
    // neither send nor read anything. Digests are compared, so that not even the length shows.
    let credentials = head.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let offered = credentials
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, offered)| offered.trim());
    if !bool::from(digest(offered.as_bytes()).ct_eq(&digest(token.as_bytes()))) {
        return Err(ApiError(StatusCode::UNAUTHORIZED, "the token is missing or wrong".into()));
    }
    let body = match timeout(READ_TIMEOUT, Limited::new(body, MAX_BODY).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(_)) => {
            return Err(ApiError(StatusCode::PAYLOAD_TOO_LARGE, "the body is incomplete, or over 128 KB".into()));
        }
        Err(_) => {
            return Err(ApiError(StatusCode::REQUEST_TIMEOUT, "the body did not arrive".into()));
        }
    };
    api::call(&head.method, path, &body, shared, &generation).await.map(|json| ("application/json", json))
}
