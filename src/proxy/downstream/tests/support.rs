//! An app to serve, and clients that reach it through pipes.

use std::{
    cell::Cell,
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr},
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    runtime::{Builder, LocalOptions},
    task::{JoinHandle, spawn_local},
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsConnector;

use crate::{
    config::{Config, Origin},
    proxy::{
        capacity::{Capacity, Resource, ThreadCapacity},
        downstream::{
            Connection, ConnectionLimits, Handler, OpenRequest, TrackedBody,
            accept::{bounded_client, serve},
            handshake::{Opened, Peer, accept_tls},
            timer::CHECK_EVERY,
        },
        transport::Io,
    },
};

// They differ, so that no test passes on another's timeout.
pub const HEADER: Duration = Duration::from_secs(10);
pub const STALL: Duration = Duration::from_secs(60);
pub const IDLE: Duration = Duration::from_secs(75);

/// A little more than the window that an HTTP/2 client starts with.
pub const LARGE: usize = 70_000;

/// Long enough for the timer to find a connection idle, and ending between two of its checks.
pub const UNTIL_IDLE: Duration = Duration::from_millis(1_700);

pub const PROXY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));

pub const GET: &str = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";

/// Answers `/endless` without end, `/slow` after an hour, `/large` with [`LARGE`] bytes, and all else with the length of the request's body.
pub struct App {
    pub config: Arc<Config>,
    pub limits: Arc<ConnectionLimits>,
    pub capacity: Rc<ThreadCapacity>,
    client_tls: Arc<ClientConfig>,
    /// Where connections come from.
    pub next_peer: Cell<IpAddr>,
    /// How many the handler has begun.
    pub requests: Cell<usize>,
    pub unreadable_heads: Cell<u32>,
    pub accept_errors: Cell<u32>,
}

pub struct Endless;

impl Body for Endless {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(&[b'x'; 4096])))))
    }
}

impl Handler for App {
    type PerConnection = ();
    type Body = Either<Full<Bytes>, Endless>;

    async fn handle(
        connection: Rc<Connection<Self>>,
        request: Request<Incoming>,
        open_request: OpenRequest,
    ) -> Result<Response<TrackedBody<Self::Body>>, Infallible> {
        connection.handler.requests.update(|count| count + 1);
        let (head, body) = request.into_parts();
        let body = connection.request_body(&head, body, STALL);
        let length = body.collect().await.unwrap().to_bytes().len();
        if head.uri.path() == "/slow" {
            sleep(Duration::from_secs(3600)).await;
        }
        let body = match head.uri.path() {
            "/endless" => Either::Right(Endless),
            "/large" => Either::Left(vec![0; LARGE].into()),
            _ => Either::Left(format!("got {length}.").into()),
        };
        Ok(connection.respond(open_request, Response::new(body), true))
    }

    fn config(&self) -> Arc<Config> {
        self.config.clone()
    }

    fn connection_limits(&self) -> &Arc<ConnectionLimits> {
        &self.limits
    }

    fn capacity(&self) -> &Rc<ThreadCapacity> {
        &self.capacity
    }

    fn on_unexpected_proxy_header(&self, _: IpAddr) {}

    fn on_unreadable_head(&self) {
        self.unreadable_heads.update(|count| count + 1);
    }

    fn on_accept_error(&self, _: &io::Error) {
        self.accept_errors.update(|count| count + 1);
        assert!(self.accept_errors.get() < 1000, "it spins");
    }
}

/// The client's end of a connection, and the task that serves the other.
pub struct Pipe {
    pub stream: Box<dyn Io>,
    pub served: JoinHandle<()>,
}

impl App {
    fn new() -> Rc<Self> {
        let pair = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, pair.cert.pem() + &pair.signing_key.serialize_pem()).unwrap();
        let text = format!(
            "upstream = 'app:80'\nrule.a.limit = '1/s'\nclient.trusted_proxies = '{PROXY}'\ntls.certificates = [{{ cert = {:?} }}]
             timeouts = {{ header = '{HEADER:?}', stall = '{STALL:?}', idle = '{IDLE:?}' }}",
            file.path()
        );
        let mut roots = RootCertStore::empty();
        roots.add(pair.cert.der().clone()).unwrap();
        let client_tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut config = Origin::Text(text).load(&[]).unwrap();
        config.timeouts.proxy_idle = 10 * IDLE;
        let capacity = Arc::<Capacity>::default();
        capacity.set_limit(Resource::Connections, 1000);
        capacity.set_limit(Resource::Descriptors, 2000);
        capacity.set_limit(Resource::Memory, 100_000_000);
        Rc::new(Self {
            config: config.into(),
            limits: ConnectionLimits::new(capacity.clone()).into(),
            capacity: ThreadCapacity::new(capacity),
            client_tls: client_tls.into(),
            next_peer: Cell::new([192, 0, 2, 1].into()),
            requests: Cell::new(0),
            unreadable_heads: Cell::new(0),
            accept_errors: Cell::new(0),
        })
    }

    /// Waits for room, and has the server's end opened by `open`.
    pub async fn connect_by(
        self: &Rc<Self>,
        open: impl AsyncFnOnce(DuplexStream, Peer, &Config) -> Option<Opened> + 'static,
    ) -> (DuplexStream, JoinHandle<()>) {
        let (client, server) = duplex(16 * 1024);
        let peer = Peer { address: self.next_peer.get(), is_secure: false };
        let network = bounded_client(peer.address, &self.config);
        let counted = self.limits.acquire(self.capacity.open_account(network), network, usize::MAX).await.unwrap();
        (
            client,
            spawn_local(serve(self.clone(), async move |config, _| open(server, peer, config).await, false, counted)),
        )
    }

    pub async fn connect(self: &Rc<Self>, is_http2: bool) -> Pipe {
        let (client, served) = self
            .connect_by(async move |stream, peer, _| Some(Opened { stream: Box::new(stream), peer, is_http2 }))
            .await;
        Pipe { stream: Box::new(client), served }
    }

    pub async fn connect_to_tls_port(self: &Rc<Self>) -> (DuplexStream, JoinHandle<()>) {
        self.connect_by(async |stream, peer, config| accept_tls(stream, peer, config).await.ok()).await
    }

    pub async fn http1(self: &Rc<Self>) -> Pipe {
        self.connect(false).await
    }

    pub async fn https(self: &Rc<Self>) -> Pipe {
        let (client, served) = self.connect_to_tls_port().await;
        let stream = TlsConnector::from(self.client_tls.clone()).connect("localhost".try_into().unwrap(), client).await;
        Pipe { stream: Box::new(stream.unwrap()), served }
    }

    pub async fn http2(self: &Rc<Self>) -> (h2::client::SendRequest<Bytes>, JoinHandle<()>) {
        let pipe = self.connect(true).await;
        let (sender, connection) = h2::client::handshake(pipe.stream).await.unwrap();
        spawn_local(connection);
        (sender, pipe.served)
    }
}

impl Pipe {
    pub async fn write(&mut self, text: &str) {
        self.stream.write_all(text.as_bytes()).await.unwrap();
        self.stream.flush().await.unwrap();
    }

    /// The body of the next response.
    pub async fn read(&mut self) -> String {
        let mut response = String::new();
        while !response.ends_with('.') || !response.contains("got") {
            response.push(self.stream.read_u8().await.unwrap().into());
        }
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    pub async fn ask(&mut self, text: &str) -> String {
        self.write(text).await;
        self.read().await
    }

    /// All that comes until the server closes.
    pub async fn rest(&mut self) -> String {
        let mut rest = String::new();
        self.stream.read_to_string(&mut rest).await.unwrap();
        rest
    }
}

pub fn run(test: impl AsyncFnOnce(Rc<App>)) {
    let runtime = Builder::new_current_thread().enable_all().start_paused(true).build_local(LocalOptions::default());
    runtime.unwrap().block_on(async { timeout(Duration::from_secs(2 * 3600), test(App::new())).await.unwrap() });
}

/// Awaits `work`, which must take `limit`, and at most two of the timer's checks more.
pub async fn takes<T>(limit: Duration, work: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let result = work.await;
    assert!((limit..=limit + 2 * CHECK_EVERY).contains(&started.elapsed()), "it took {:?}", started.elapsed());
    result
}

/// Awaits `work`, which must not wait for the timer's next check.
pub async fn at_once<T>(work: impl Future<Output = T>) -> T {
    timeout(CHECK_EVERY / 10, work).await.expect("it is done at once")
}

pub async fn get_over_http2(sender: &h2::client::SendRequest<Bytes>, path: &str) -> h2::RecvStream {
    let request = Request::get(format!("https://a{path}")).body(()).unwrap();
    let (response, _) = sender.clone().ready().await.unwrap().send_request(request, true).unwrap();
    response.await.unwrap().into_body()
}
