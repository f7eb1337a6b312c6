//! Answering the check page's form.

use bytes::Bytes;
use http::{Method, Response, StatusCode, request::Parts};

use super::{error::ProxyError, request_body::RequestBody};
use crate::{
    limiter::{ActiveChallenge, Limiter, MAX_FORM, NoPass, Submission},
    request::{Client, forwarded_proto_is},
};

/// `has_tls` is whether the connection that the form came on has.
pub async fn answer(
    limiter: &Limiter,
    challenge: &ActiveChallenge,
    head: &Parts,
    mut body: RequestBody,
    client: Client,
    has_tls: bool,
) -> Result<Response<Bytes>, ProxyError> {
    let headers = &head.headers;
    if let Some(ban) = limiter.ban_on(client, limiter.now()) {
        return Ok(limiter.refusal_response("ban", ban.remaining, headers));
    }
    if head.method != Method::POST {
        return Err(ProxyError::OnlyPost);
    }
    body.limit_to(Some(MAX_FORM))?;
    body.read_ahead().await?;
    let is_secure = has_tls || (client.is_relayed && forwarded_proto_is(headers, "https"));
    let form = Submission { body: body.ahead(), headers, client, is_secure };
    match challenge.redeem(&form).await {
        Ok(response) => Ok(response),
        Err(NoPass::Invalid(Some(new_form))) => Ok(*new_form),
        Err(NoPass::Invalid(None)) => {
            Err(ProxyError::Malformed("the form is not valid from this address at this time"))
        }
        Err(NoPass::Exhausted(wait)) => Ok(limiter.refusal_response("challenge", wait, headers)),
        Err(NoPass::Unavailable) => Ok(limiter.error_response(StatusCode::SERVICE_UNAVAILABLE, None, headers)),
    }
}
