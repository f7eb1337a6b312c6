//! Connections over pipes in memory, on a clock that is paused. No test here sleeps, and each can
//! say how late a timeout may be as well as how early.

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

use super::{
    Connection, ConnectionLimits, Handler, OpenRequest, TrackedBody,
    accept::{ERROR_PAUSE, accept_from, bounded_client, serve},
    handshake::{Opened, Peer, accept_tls},
    limits::{MAX_WAIT, TurnedAway},
    state::ConnectionState,
    timer::{CHECK_EVERY, ConnectionTimer, SLOW_STEP},
};
use crate::{
    config::{Config, Origin},
    proxy::{
        capacity::{Capacity, Resource, ThreadCapacity},
        transport::Io,
    },
};

// They differ, so that no test passes on another's timeout.
const HEADER: Duration = Duration::from_secs(10);
const STALL: Duration = Duration::from_secs(60);
const IDLE: Duration = Duration::from_secs(75);

/// A little more than the window that an HTTP/2 client starts with.
const LARGE: usize = 70_000;

/// Long enough for the timer to find a connection idle, and ending between two of its checks.
const UNTIL_IDLE: Duration = Duration::from_millis(1_700);

const PROXY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));

const GET: &str = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";

/// Answers `/endless` without end, `/slow` after an hour, `/large` with [`LARGE`] bytes, and all else with the length of the request's body.
struct App {
    config: Arc<Config>,
    limits: Arc<ConnectionLimits>,
    capacity: Rc<ThreadCapacity>,
    client_tls: Arc<ClientConfig>,
    /// Where connections come from.
    next_peer: Cell<IpAddr>,
    unreadable_heads: Cell<u32>,
    accept_errors: Cell<u32>,
}

struct Endless;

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
struct Pipe {
    stream: Box<dyn Io>,
    served: JoinHandle<()>,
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
            unreadable_heads: Cell::new(0),
            accept_errors: Cell::new(0),
        })
    }

    /// Waits for room, and has the server's end opened by `open`.
    async fn connect_by(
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

    async fn connect(self: &Rc<Self>, is_http2: bool) -> Pipe {
        let (client, served) = self
            .connect_by(async move |stream, peer, _| Some(Opened { stream: Box::new(stream), peer, is_http2 }))
            .await;
        Pipe { stream: Box::new(client), served }
    }

    async fn connect_to_tls_port(self: &Rc<Self>) -> (DuplexStream, JoinHandle<()>) {
        self.connect_by(async |stream, peer, config| accept_tls(stream, peer, config).await.ok()).await
    }

    async fn http1(self: &Rc<Self>) -> Pipe {
        self.connect(false).await
    }

    async fn https(self: &Rc<Self>) -> Pipe {
        let (client, served) = self.connect_to_tls_port().await;
        let stream = TlsConnector::from(self.client_tls.clone()).connect("localhost".try_into().unwrap(), client).await;
        Pipe { stream: Box::new(stream.unwrap()), served }
    }

    async fn http2(self: &Rc<Self>) -> (h2::client::SendRequest<Bytes>, JoinHandle<()>) {
        let pipe = self.connect(true).await;
        let (sender, connection) = h2::client::handshake(pipe.stream).await.unwrap();
        spawn_local(connection);
        (sender, pipe.served)
    }
}

impl Pipe {
    async fn write(&mut self, text: &str) {
        self.stream.write_all(text.as_bytes()).await.unwrap();
        self.stream.flush().await.unwrap();
    }

    /// The body of the next response.
    async fn read(&mut self) -> String {
        let mut response = String::new();
        while !response.ends_with('.') || !response.contains("got") {
            response.push(self.stream.read_u8().await.unwrap().into());
        }
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    async fn ask(&mut self, text: &str) -> String {
        self.write(text).await;
        self.read().await
    }

    /// All that comes until the server closes.
    async fn rest(&mut self) -> String {
        let mut rest = String::new();
        self.stream.read_to_string(&mut rest).await.unwrap();
        rest
    }
}

fn run(test: impl AsyncFnOnce(Rc<App>)) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build_local(LocalOptions::default());
    runtime.unwrap().block_on(async { timeout(Duration::from_secs(2 * 3600), test(App::new())).await.unwrap() });
}

/// Awaits `work`, which must take `limit`, and at most two of the timer's checks more.
async fn takes<T>(limit: Duration, work: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let result = work.await;
    assert!((limit..=limit + 2 * CHECK_EVERY).contains(&started.elapsed()), "it took {:?}", started.elapsed());
    result
}

/// Awaits `work`, which must not wait for the timer's next check.
async fn at_once<T>(work: impl Future<Output = T>) -> T {
    timeout(CHECK_EVERY / 10, work).await.expect("it is done at once")
}

async fn get_over_http2(sender: &h2::client::SendRequest<Bytes>, path: &str) -> h2::RecvStream {
    let request = Request::get(format!("https://a{path}")).body(()).unwrap();
    let (response, _) = sender.clone().ready().await.unwrap().send_request(request, true).unwrap();
    response.await.unwrap().into_body()
}

#[test]
fn a_connection_that_sends_no_request_is_closed_without_a_word() {
    run(async |app| {
        assert_eq!(takes(HEADER, app.http1().await.rest()).await, "");
        let (_sender, served) = app.http2().await;
        takes(HEADER, served).await.unwrap();
        let (mut client, served) = app.connect_to_tls_port().await;
        client.write_all(b"\x16\x03\x01").await.unwrap();
        takes(HEADER, served).await.unwrap();
        assert_eq!(app.unreadable_heads.get(), 0);
    });
}

#[test]
fn a_head_that_trickles_gets_408_however_steadily_it_comes() {
    run(async |app| {
        let mut pipe = app.http1().await;
        pipe.ask(GET).await;
        sleep(IDLE / 2).await;
        let trickle = async {
            pipe.write("GET /").await;
            for _ in 1..HEADER.as_secs() {
                sleep(Duration::from_secs(1)).await;
                pipe.write("a").await;
            }
            pipe.rest().await
        };
        assert!(takes(HEADER, trickle).await.starts_with("HTTP/1.1 408"));
        assert_eq!(app.unreadable_heads.get(), 1);
    });
}

#[test]
fn an_idle_connection_is_closed_and_each_request_starts_that_time_again() {
    run(async |app| {
        let mut pipe = app.http1().await;
        for _ in 0..3 {
            pipe.ask(GET).await;
            sleep(IDLE - Duration::from_secs(1)).await;
        }
        pipe.ask(GET).await;
        assert_eq!(takes(IDLE, pipe.rest()).await, "");

        let (sender, served) = app.http2().await;
        drop(get_over_http2(&sender, "/").await);
        takes(IDLE, served).await.unwrap();
    });
}

#[test]
fn a_connection_works_again_after_it_has_given_up_its_buffers() {
    run(async |app| {
        for mut pipe in [app.http1().await, app.https().await] {
            // The second request has begun when the first is answered.
            assert_eq!(pipe.ask(&format!("{GET}POST /next HT")).await, "got 0.");
            sleep(UNTIL_IDLE).await;
            assert_eq!(pipe.ask("TP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nab").await, "got 2.");
            sleep(UNTIL_IDLE).await;
            pipe.write("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n\r\n").await;
            assert_eq!(pipe.ask(&"x".repeat(100_000)).await, "got 100000.");
        }
    });
}

#[test]
fn a_request_that_the_app_is_working_on_has_no_timeout_here() {
    run(async |app| assert_eq!(app.http1().await.ask(&GET.replace("/ ", "/slow ")).await, "got 0."));
}

#[test]
fn a_client_is_cut_off_when_it_stops_reading_and_not_while_it_reads_slowly() {
    run(async |app| {
        for is_secure in [false, true] {
            let mut pipe = if is_secure { app.https().await } else { app.http1().await };
            pipe.write(&GET.replace("/ ", "/endless ")).await;
            for _ in 0..5 {
                sleep(STALL / 2).await;
                pipe.stream.read_exact(&mut vec![0; 100_000]).await.unwrap();
            }
            takes(STALL, pipe.served).await.unwrap();
        }
    });
}

#[test]
fn a_stream_that_opens_no_window_is_reset_and_its_connection_goes_on() {
    run(async |app| {
        let (sender, _served) = app.http2().await;
        let mut stream = get_over_http2(&sender, "/endless").await;
        let until_reset = async { while stream.data().await.unwrap().is_ok() {} };
        takes(STALL, until_reset).await;
        drop(stream);
        assert_eq!(get_over_http2(&sender, "/").await.data().await.unwrap().unwrap(), "got 0.");
    });
}

#[test]
fn at_the_bound_the_longest_idle_connection_makes_room() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 2);
        let mut newer = app.http1().await;
        let mut oldest = app.http1().await;
        for pipe in [&mut oldest, &mut newer] {
            pipe.ask(GET).await;
            sleep(UNTIL_IDLE).await;
        }
        assert_eq!(at_once(app.http1()).await.ask(GET).await, "got 0.");
        assert_eq!(at_once(oldest.rest()).await, "");
        assert_eq!(newer.ask(GET).await, "got 0.");
    });
}

#[test]
fn at_the_bound_with_none_idle_a_new_connection_waits_without_spinning() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 1);
        app.next_peer.set(PROXY);
        let mut busy = app.http1().await;
        busy.write(&GET.replace("/ ", "/slow ")).await;
        let mut polls = 0;
        let mut connecting = std::pin::pin!(app.http1());
        let counted = std::future::poll_fn(|cx| {
            polls += 1;
            assert!(polls < 1000, "it spins");
            connecting.as_mut().poll(cx)
        });
        assert!(timeout(Duration::from_secs(10), counted).await.is_err());
        drop(busy);
        assert_eq!(at_once(connecting).await.ask(GET).await, "got 0.");
    });
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_ends_accepting() {
    run(async |app| {
        let failing = accept_from(async || Err(io::Error::other("too many open files")), false, app.clone());
        assert!(timeout(10 * ERROR_PAUSE + ERROR_PAUSE / 2, failing).await.is_err());
        assert_eq!(app.accept_errors.get(), 11);
    });
}

#[test]
fn a_drain_closes_idle_connections_at_once_and_lets_a_request_finish() {
    run(async |app| {
        let mut idle = app.http1().await;
        idle.ask(GET).await;
        let mut busy = app.http1().await;
        busy.write(&GET.replace("/ ", "/slow ")).await;
        sleep(UNTIL_IDLE).await;
        app.limits.drain();
        assert_eq!(at_once(idle.rest()).await, "");
        let response = busy.rest().await;
        assert!(response.contains("Connection: close"), "{response}");
        assert!(response.ends_with("got 0."), "{response}");
    });
}

#[test]
fn a_drain_waits_for_the_end_of_a_response_that_http2_has_buffered() {
    run(async |app| {
        let (sender, served) = app.http2().await;
        let mut stream = get_over_http2(&sender, "/large").await;
        app.limits.drain();
        sleep(STALL / 2).await;
        let mut received = 0;
        while let Some(data) = stream.data().await.transpose().unwrap() {
            received += data.len();
            stream.flow_control().release_capacity(data.len()).unwrap();
        }
        assert_eq!(received, LARGE);
        at_once(served).await.unwrap();
    });
}

#[test]
fn an_http2_client_that_is_told_to_go_has_the_stall_timeout_to_take_what_is_buffered() {
    run(async |app| {
        let (sender, served) = app.http2().await;
        let _unread = get_over_http2(&sender, "/large").await;
        app.limits.drain();
        takes(STALL, served).await.unwrap();
    });
}

#[test]
fn a_trusted_proxys_idle_connection_outlasts_a_balancers() {
    let timeouts = |text: &str| {
        Origin::Text(format!("upstream = 'app:80'\nrule.a.limit = '1/s'\n{text}")).load(&[]).unwrap().timeouts
    };
    assert!(timeouts("timeouts.stall = '5s'").proxy_idle > Duration::from_secs(900));
    assert_eq!(timeouts("timeouts.idle = '5s'").proxy_idle, Duration::from_secs(5));
    run(async |app| {
        let mut direct = app.http1().await;
        direct.ask(GET).await;
        takes(IDLE, direct.rest()).await;
        app.next_peer.set(PROXY);
        let mut balancer = app.http1().await;
        balancer.ask(GET).await;
        takes(app.config.timeouts.proxy_idle, balancer.rest()).await;
    });
}

/// Opens HTTP/2 by hand and makes one request. It then answers nothing, not even a ping.
async fn deaf_http2(app: &Rc<App>) -> Pipe {
    let mut pipe = app.connect(true).await;
    let settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let get = b"\0\0\x06\x01\x05\0\0\0\x01\x82\x87\x84\x01\x01a";
    pipe.stream.write_all(&[&settings[..], get].concat()).await.unwrap();
    sleep(UNTIL_IDLE).await;
    pipe
}

#[test]
fn an_idle_http2_client_that_answers_no_ping_goes_as_quickly_as_any() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 1);
        let mut deaf = deaf_http2(&app).await;
        let newcomer = at_once(app.http1()).await;
        let mut frames = Vec::new();
        at_once(deaf.stream.read_to_end(&mut frames)).await.unwrap();
        assert!(frames.windows(9).any(|header| header == b"\0\0\x08\x07\0\0\0\0\0"), "it was sent GOAWAY");
        drop(newcomer);

        let deaf = deaf_http2(&app).await;
        app.limits.drain();
        at_once(deaf.served).await.unwrap();
    });
}

#[test]
fn room_is_made_by_the_ending_then_the_idle_then_the_stalled_then_the_largest() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 6);
        let slow = GET.replace("/ ", "/slow ");
        let mut pipes = Vec::new();
        // They are opened in the opposite order, so that age alone would pick wrongly.
        for (client, text) in [(1, &*slow), (2, &slow), (2, &slow), (3, "GET / HT"), (4, GET), (5, "\0\r\n\r\n")] {
            app.next_peer.set([192, 0, 2, client].into());
            let mut pipe = app.http1().await;
            pipe.write(text).await;
            sleep(Duration::from_millis(1300)).await;
            pipes.push(pipe);
        }
        let mut newcomers = Vec::new();
        for (client, victim) in (10..).zip([5, 4, 3, 1]) {
            app.next_peer.set([192, 0, 2, client].into());
            assert!(!pipes[victim].served.is_finished());
            newcomers.push(at_once(app.http1()).await);
            assert!(pipes[victim].served.is_finished(), "{victim}");
        }
        assert!(pipes[1].rest().await.starts_with("HTTP/1.1 503"));
        assert!(!pipes[0].served.is_finished());
        assert!(!pipes[2].served.is_finished());
        assert!(app.capacity.shared.evictions().all(|(_, count)| count == 1));
    });
}

#[test]
fn a_client_that_holds_every_connection_waits_for_a_while_and_is_then_turned_away() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 1);
        let mut busy = app.http1().await;
        busy.write(&GET.replace("/ ", "/slow ")).await;
        let client = Some(app.next_peer.get().into());
        let another = async || app.limits.acquire(app.capacity.open_account(client), client, usize::MAX).await.err();
        assert_eq!(takes(MAX_WAIT, another()).await, Some(TurnedAway::NoRoom));
        assert_eq!(at_once(another()).await, Some(TurnedAway::NoRoom));
    });
}

#[test]
fn a_slow_reader_is_not_taken_for_a_stalled_one() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 2);
        let mut slow = app.http1().await;
        slow.write(&GET.replace("/ ", "/endless ")).await;
        sleep(UNTIL_IDLE).await;
        slow.stream.read_exact(&mut vec![0; 20_000]).await.unwrap();
        sleep(UNTIL_IDLE).await;
        let mut stalled = app.http1().await;
        stalled.write(&GET.replace("/ ", "/endless ")).await;
        sleep(UNTIL_IDLE).await;
        let mut newcomer = at_once(app.http1()).await;
        newcomer.write(&GET.replace("/ ", "/slow ")).await;
        assert!(stalled.served.is_finished());
        assert!(!slow.served.is_finished());

        sleep(SLOW_STEP).await;
        at_once(app.http1()).await;
        assert!(slow.served.is_finished());
    });
}

#[test]
fn memory_that_is_over_its_limit_closes_the_largest_and_all_of_it_is_given_back() {
    run(async |app| {
        let capacity = &app.capacity.shared;
        capacity.set_limit(Resource::Memory, 2_000_000);
        let mut small = app.http1().await;
        small.write(&GET.replace("/ ", "/slow ")).await;
        let mut large = Vec::new();
        for client in 10..110 {
            app.next_peer.set([192, 0, 2, client].into());
            let mut pipe = app.http1().await;
            let _ = pipe.stream.write_all(format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(60_000)).as_bytes()).await;
            large.push(pipe);
            assert!(capacity.used(Resource::Memory) < 2_400_000);
        }
        assert!((5..20).contains(&large.iter().filter(|pipe| !pipe.served.is_finished()).count()));
        assert_eq!(small.read().await, "got 0.");
        drop((small, large));
        sleep(UNTIL_IDLE).await;
        app.capacity.report();
        let used =
            [Resource::Memory, Resource::Descriptors, Resource::Connections].map(|resource| capacity.used(resource));
        assert_eq!(used, [0; 3]);
    });
}

#[test]
fn an_idle_websocket_does_not_wake_and_one_that_is_not_read_is_cut_off() {
    run(async |app| {
        let account = app.capacity.open_account(None);
        let registration = account.register().await;
        let state = Rc::new(ConnectionState::new(&account));
        let _request = state.on_request(false);
        let mut timer = ConnectionTimer::new(state.clone(), &registration, app.limits.clone(), app.config.timeouts);
        let mut polls = 0;
        let mut expired = std::pin::pin!(timer.tunnel_expired());
        let counted = std::future::poll_fn(|cx| {
            polls += 1;
            expired.as_mut().poll(cx)
        });
        assert!(timeout(10 * IDLE, counted).await.is_err());
        assert_eq!(polls, 2, "once to begin, and once for the test's own timeout");
        state.on_write(&Poll::Pending);
        takes(STALL, expired).await;
    });
}

#[test]
fn an_ordinary_request_is_not_closed_for_being_a_little_larger_than_a_flood_of_heads() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Memory, 2_000_000);
        app.next_peer.set(PROXY);
        let mut ordinary = app.http1().await;
        ordinary.write(&GET.replace("/ ", "/slow ")).await;
        let mut heads = Vec::new();
        for _ in 0..300 {
            let mut pipe = app.http1().await;
            pipe.write("GET /").await;
            tokio::task::yield_now().await;
            heads.push(pipe);
        }
        assert!(heads.iter().filter(|pipe| pipe.served.is_finished()).count() > 200);
        assert_eq!(ordinary.read().await, "got 0.");
    });
}
