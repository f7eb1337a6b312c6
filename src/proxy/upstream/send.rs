//! Sending a request to an app, as far as the head of its response.

use std::{net::IpAddr, rc::Rc, time::Duration};

use http::{Request, Response, StatusCode, Uri, header};
use http_body::Body;
use hyper::body::Incoming;
use tokio::time::{Instant, sleep_until};

use super::{
    headers::logs_in_connection,
    lease::{Affinity, Lease},
    pool::Pool,
};
use crate::{
    algorithm::Timestamp,
    config::{HostHeader, Route},
    proxy::{
        capacity::Account,
        error::ProxyError,
        request_body::{BodyProgress, RequestBody},
    },
};

pub struct SendError {
    pub error: ProxyError,
    /// False only if it is certain that the app never got the request.
    pub may_have_arrived: bool,
}

/// The client's connection, as far as sending its request depends on it.
pub struct Sender<'a> {
    pub client: IpAddr,
    pub affinity: &'a Affinity,
    pub account: &'a Rc<Account>,
}

/// Tries again on a new connection if an idle one turns out to be closed, where that is safe.
pub async fn send(
    pool: &Rc<Pool>,
    mut request: Request<RequestBody>,
    Sender { client, affinity, account }: Sender<'_>,
    now: Timestamp,
) -> Result<(Response<Incoming>, Lease), SendError> {
    let route = &pool.upstream.route;
    let target = request.uri().clone();
    let progress = request.body().progress();
    let is_repeatable = request.method().is_safe() && request.body().is_end_stream();
    let mut idle = affinity.take(pool, client).or_else(|| pool.take_idle(is_repeatable, now));
    let mut may_have_arrived = false;
    let error = loop {
        let is_reused = idle.is_some();
        let mut connection = match idle.take() {
            Some(connection) => {
                connection.socket.move_to(account);
                connection
            }
            None => match Box::pin(pool.connect(account)).await {
                Ok(connection) => connection,
                Err(error) => break error,
            },
        };
        // Connecting takes time, in which another answer can have asked for a pause.
        if !is_reused && let Some(remaining) = pool.upstream.paused_for(pool.upstream.clock.now()) {
            break ProxyError::Paused(remaining);
        }
        if logs_in_connection(request.headers()) {
            connection.owner = Some(client);
        }
        if let Err(error) = address(&mut request, &target, route, connection.member) {
            break error;
        }
        let copy = (is_reused && is_repeatable).then(|| copy_head(&request));
        connection.socket.on_request(progress.as_ref());
        let mut failure = tokio::select! {
            biased;
            result = connection.sender.try_send_request(request) => match result {
                Ok(response) => {
                    let lease = Lease::new(connection, pool.clone(), affinity, !may_have_stray_body(&response));
                    return Ok((response, lease));
                }
                Err(failure) => failure,
            },
            () = response_timeout(route.upstream.response_timeout.into(), progress.as_deref()) => {
                return Err(SendError { error: ProxyError::ResponseTimeout, may_have_arrived: true });
            }
        };
        let unwritten = failure.take_message();
        may_have_arrived |= unwritten.is_none();
        let cause = failure.into_error();
        match unwritten.or(copy) {
            Some(again) if is_reused && !cause.is_parse() && !connection.socket.has_bad_framing() => request = again,
            _ => break ProxyError::BadResponse(cause.into()),
        }
    };
    Err(SendError { error, may_have_arrived })
}

/// A 204 has no body, but some apps state one and send it. It would be read as the next response's start.
fn may_have_stray_body(response: &Response<Incoming>) -> bool {
    let headers = response.headers();
    response.status() == StatusCode::NO_CONTENT
        && (headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0")
            || headers.contains_key(header::TRANSFER_ENCODING))
}

/// Sets the target and `Host` for one member of the route's upstream.
fn address(request: &mut Request<RequestBody>, target: &Uri, route: &Route, member: usize) -> Result<(), ProxyError> {
    let member = &route.upstream.members[member];
    if route.selector.confined && target.path() != "*" {
        *request.uri_mut() = format!("{}{target}", member.prefix).parse().map_err(|_| ProxyError::PathTooLong)?;
    }
    let host = match &route.upstream.host_header {
        HostHeader::Client if request.headers().contains_key(header::HOST) => return Ok(()),
        HostHeader::Client | HostHeader::Upstream => &member.authority,
        HostHeader::Named(name) => name,
    };
    request.headers_mut().insert(header::HOST, host.clone());
    Ok(())
}

/// Ends when the app has had `allowed` since it last took a part of the request.
async fn response_timeout(allowed: Duration, progress: Option<&BodyProgress>) {
    let mut deadline = Instant::now() + allowed;
    loop {
        sleep_until(deadline).await;
        match progress.map(|progress| progress.waiting_for_app_since() + allowed) {
            Some(later) if later > deadline => deadline = later,
            _ => return,
        }
    }
}

fn copy_head(request: &Request<RequestBody>) -> Request<RequestBody> {
    let mut copy = Request::new(RequestBody::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    *copy.extensions_mut() = request.extensions().clone();
    copy
}
