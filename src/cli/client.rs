//! One HTTP request on a connection of its own, for the admin commands and the demo.

use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

const TIMEOUT: Duration = Duration::from_secs(10);

/// `server` is `host:port`.
pub async fn fetch(server: &str, request: http::request::Builder, body: String) -> anyhow::Result<Response<Bytes>> {
    let request: Request<Full<Bytes>> = request.header(header::HOST, server).body(body.into())?;
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(TcpStream::connect(server).await?)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        anyhow::Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    timeout(TIMEOUT, exchange).await.ok().context("no answer came within ten seconds")?
}
