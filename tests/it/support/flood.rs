//! Loads that try to use up Penstock's memory or descriptors, and heavy use that must be left alone.
//!
//! Each client has an address of its own in 127.0.0.0/8.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::{Builder, Runtime},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{Certificate, TIMEOUT, connect, connect_from, head_of, http2_request, pause, source};

/// Small kernel buffers for the test's own sockets, since there are thousands.
const SOCKET_BUFFER: usize = 64 * 1024;

/// How many connections a load opens at the same time.
const AT_ONCE: usize = 200;

/// How long a request to `/slow` takes.
const SLOW: Duration = Duration::from_secs(4);

/// An app for thousands of connections. `/endless` never ends, `/slow` takes [`SLOW`], `/socket`
/// becomes a WebSocket that echoes, and all else is answered at once.
pub struct BusyApp {
    pub address: SocketAddr,
    _runtime: Runtime,
}

impl BusyApp {
    pub fn start() -> Self {
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        let runtime = runtime();
        let listener = runtime.block_on(async {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_send_buffer_size(SOCKET_BUFFER as u32).unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            socket.listen(4096).unwrap()
        });
        let address = listener.local_addr().unwrap();
        runtime.spawn(serve_all(listener));
        Self { address, _runtime: runtime }
    }
}

async fn serve_all(listener: TcpListener) {
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(BufReader::with_capacity(2048, stream)));
        }
    }
}

async fn serve(mut stream: BufReader<TcpStream>) -> std::io::Result<()> {
    static FILLER: [u8; SOCKET_BUFFER] = [b'x'; SOCKET_BUFFER];
    loop {
        let head = read_head(&mut stream).await?;
        if let Some((_, rest)) = head.split_once("Content-Length: ") {
            let length = rest.lines().next().unwrap().parse().unwrap();
            tokio::io::copy(&mut (&mut stream).take(length), &mut tokio::io::sink()).await?;
        }
        match head.split(' ').nth(1).unwrap_or_default() {
            "/endless" => {
                stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 100000000000\r\n\r\n").await?;
                loop {
                    stream.write_all(&FILLER).await?;
                }
            }
            "/socket" => {
                stream
                    .write_all(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
                    .await?;
                loop {
                    let byte = stream.read_u8().await?;
                    stream.write_u8(byte).await?;
                }
            }
            "/slow" => sleep(SLOW).await,
            _ => {}
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await?;
    }
}

async fn read_head(stream: &mut (impl AsyncBufReadExt + Unpin)) -> std::io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head).await? == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

/// The settings that the floods need, around the WordPress recipe. `head` has top-level keys.
pub fn flooded_config(head: &str, app: &BusyApp, certificate: &Certificate) -> String {
    let recipe = std::fs::read_to_string(source("config/wordpress.toml")).unwrap();
    let recipe = recipe.replace("http://localhost:8000", &app.address.to_string()).replace("; ", ", ");
    format!(
        "{head}; {}; client.trusted_proxies = '127.0.0.1'; \
         route.slow = {{ path = '/slow', upstream = '{}' }}; {recipe}; \
         [rule.held]; match.path = '/held'; limit = '1/min'; algorithm = 'leaky-bucket'; max_wait = '12h'; \
         [rule.refused]; match.path = '/refused'; deny = true",
        certificate.config(),
        app.address
    )
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flood {
    /// 9,900 heads of 60 KB that never end.
    UnfinishedHeads,
    /// 1,000 downloads that are not read.
    UnreadDownloads,
    /// 5,000 uploads of 200 KB that a rule holds.
    HeldUploads,
    /// 1,500 HTTP/2 connections that open no window, each with 100 refused streams.
    ClosedWindows,
    /// 150,000 new addresses under each rule of the recipe.
    NewKeys,
    /// 41 HTTP/2 clients with 100 streams each on a slow route.
    SlowStreams,
    /// 2,700 connections from nine addresses that send a bad head, and then a byte a second.
    BadHeads,
}

/// Sends loads to a proxy. Their connections stay open until it is dropped.
pub struct Flooder<'a> {
    pub plain: SocketAddr,
    pub secure: SocketAddr,
    pub certificate: &'a Certificate,
    /// Each load is divided by this.
    pub divisor: usize,
    runtime: Runtime,
}

impl Flood {
    pub const ALL: [Self; 7] = [
        Self::UnfinishedHeads,
        Self::UnreadDownloads,
        Self::HeldUploads,
        Self::ClosedWindows,
        Self::NewKeys,
        Self::SlowStreams,
        Self::BadHeads,
    ];
}

impl<'a> Flooder<'a> {
    pub fn new(plain: SocketAddr, secure: SocketAddr, certificate: &'a Certificate) -> Self {
        Self { plain, secure, certificate, divisor: 1, runtime: runtime() }
    }

    /// Sends the floods at the same time. It returns when all has been sent.
    pub fn send(&self, floods: &[Flood]) {
        self.runtime.block_on(join_all(floods.iter().map(|&flood| self.send_one(flood))));
    }

    async fn send_one(&self, flood: Flood) {
        let group = flood as u8 + 1;
        match flood {
            Flood::UnfinishedHeads => {
                let head = format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(60_000));
                self.open_and_leave(9_900, group, 100, head.as_bytes()).await;
            }
            Flood::UnreadDownloads => self.open_and_leave(1_000, group, 20, head_of("GET /endless").as_bytes()).await,
            Flood::HeldUploads => {
                let upload = head_of("POST /held\nContent-Length: 200000") + &"a".repeat(200_000);
                self.open_and_leave(5_000, group, 50, upload.as_bytes()).await;
            }
            Flood::ClosedWindows => self.each(1_500, |number| self.refused_streams(from(group, number % 30))).await,
            Flood::NewKeys => self.each(30 * self.divisor, |number| self.new_keys(number)).await,
            Flood::SlowStreams => drop(self.slow_streams().await),
            Flood::BadHeads => self.each(2_700, |number| self.bad_head(from(group, number % 9))).await,
        }
    }

    async fn each<F: Future<Output = Option<()>>>(&self, count: usize, one: impl Fn(usize) -> F) {
        stream::iter(0..count / self.divisor)
            .for_each_concurrent(AT_ONCE, |number| {
                let sent = timeout(TIMEOUT, one(number));
                async { drop(sent.await) }
            })
            .await;
    }

    /// Opens connections from so many addresses, which send `bytes` and read nothing.
    async fn open_and_leave(&self, count: usize, group: u8, addresses: usize, bytes: &[u8]) {
        let bytes = Bytes::copy_from_slice(bytes);
        self.each(count, async |number| {
            let mut stream = dial(from(group, number % addresses), self.plain).await?;
            let bytes = bytes.clone();
            tokio::spawn(async move {
                // It keeps its descriptor only until the proxy closes, which is all that wakes these interests.
                if stream.write_all(&bytes).await.is_ok() {
                    let _ = stream.ready(Interest::PRIORITY | Interest::ERROR).await;
                }
            });
            tokio::task::yield_now().await;
            Some(())
        })
        .await;
    }

    async fn http2(&self, address: [u8; 4], window: u32) -> Option<h2::client::SendRequest<Bytes>> {
        let stream = self.certificate.secure(dial(address, self.secure).await?, "h2").await.ok()?;
        let (sender, connection) =
            h2::client::Builder::new().initial_window_size(window).handshake(stream).await.ok()?;
        tokio::spawn(connection);
        sender.ready().await.ok()
    }

    async fn refused_streams(&self, address: [u8; 4]) -> Option<()> {
        let mut sender = self.http2(address, 0).await?;
        let mut responses = Vec::new();
        for _ in 0..100 {
            sender = sender.ready().await.ok()?;
            responses.push(sender.send_request(http2_request("GET /refused\naccept: text/html"), true).ok()?.0);
        }
        let mut bodies: Vec<_> =
            join_all(responses).await.into_iter().flatten().map(|response| response.into_body()).collect();
        // The streams are kept until the connection ends.
        tokio::spawn(async move { bodies.first_mut()?.data().await });
        Some(())
    }

    /// The status of each stream. `None` for one that got no response.
    pub async fn slow_streams(&self) -> Vec<Option<u16>> {
        let client = async |number| {
            let sender = self.http2(from(Flood::SlowStreams as u8 + 1, number), 65_535).await;
            let ask = async |_| {
                let mut sender = sender.clone()?.ready().await.ok()?;
                Some(sender.send_request(http2_request("GET /slow"), true).ok()?.0.await.ok()?.status().as_u16())
            };
            join_all((0..100).map(ask)).await
        };
        join_all((0..41 / self.divisor).map(client)).await.concat()
    }

    /// Sends as a trusted proxy, which names another client in each request.
    async fn new_keys(&self, connection: usize) -> Option<()> {
        let mut stream = BufReader::new(dial([127, 0, 0, 1], self.plain).await?);
        for number in 0..5_000 / self.divisor {
            let path = ["/wp-login.php?action=lostpassword", "/xmlrpc.php"][number % 2];
            let client = format!("10.{connection}.{}.{}", number / 256, number % 256);
            let request = head_of(&format!("POST {path}\nX-Forwarded-For: {client}"));
            let answered = async {
                stream.write_all(request.as_bytes()).await?;
                read_head(&mut stream).await
            };
            if answered.await.is_err() {
                stream = BufReader::new(dial([127, 0, 0, 1], self.plain).await?);
            }
        }
        Some(())
    }

    async fn bad_head(&self, address: [u8; 4]) -> Option<()> {
        let mut stream = dial(address, self.plain).await?;
        stream.write_all(b"GET / HTTP/1.1\r\nA : b\r\n\r\n").await.ok()?;
        tokio::spawn(async move {
            while stream.write_all(b"a").await.is_ok() {
                sleep(Duration::from_secs(1)).await;
            }
        });
        Some(())
    }

    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    /// Opens WebSockets over TLS, and gives how many of them echo once all are open.
    pub fn websockets(&self, count: usize) -> usize {
        let open = async |number| {
            let stream = dial(from(20, number), self.secure).await.unwrap();
            let mut stream = BufReader::with_capacity(256, self.certificate.secure(stream, "http/1.1").await.unwrap());
            let request = head_of("GET /socket\nConnection: Upgrade\nUpgrade: websocket");
            stream.write_all(request.as_bytes()).await.unwrap();
            stream.flush().await.unwrap();
            let head = read_head(&mut stream).await.unwrap();
            assert!(head.starts_with("HTTP/1.1 101"), "{head}");
            stream
        };
        self.run(async {
            let mut sockets: Vec<_> = stream::iter(0..count).map(open).buffer_unordered(AT_ONCE).collect().await;
            sleep(Duration::from_secs(2)).await;
            let mut echoed = 0;
            for socket in &mut sockets {
                let _ = socket.write_u8(7).await;
                let _ = socket.flush().await;
                echoed += usize::from(timeout(TIMEOUT, socket.read_u8()).await.is_ok_and(|byte| byte.is_ok()));
            }
            echoed
        })
    }

    /// Starts downloads that each read 100 KB a second, and gives how many go on for ten seconds.
    pub fn steady_downloads(&self, count: usize) -> usize {
        let plain = self.plain;
        let download = move |number| async move {
            let mut stream = dial(from(21, number), plain).await?;
            stream.write_all(head_of("GET /endless").as_bytes()).await.ok()?;
            let mut part = vec![0; 10_000];
            for _ in 0..100 {
                timeout(TIMEOUT, stream.read_exact(&mut part)).await.ok()?.ok()?;
                sleep(Duration::from_millis(100)).await;
            }
            Some(stream)
        };
        self.run(async { (0..count).map(download).collect::<JoinSet<_>>().join_all().await.iter().flatten().count() })
    }
}

/// The address of one client of a group.
fn from(group: u8, number: usize) -> [u8; 4] {
    [127, group, (number / 250) as u8, (1 + number % 250) as u8]
}

async fn dial(from: [u8; 4], to: SocketAddr) -> Option<TcpStream> {
    let socket = TcpSocket::new_v4().ok()?;
    socket.set_recv_buffer_size(SOCKET_BUFFER as u32).ok()?;
    socket.set_send_buffer_size(SOCKET_BUFFER as u32).ok()?;
    socket.bind((from, 0).into()).ok()?;
    let stream = socket.connect(to).await.ok()?;
    stream.set_nodelay(true).ok()?;
    // Otherwise its close would wait behind an upload that is not being read.
    stream.set_zero_linger().ok()?;
    Some(stream)
}

/// Runs `work` while a client asks for a page twenty times a second, each time on a new connection,
/// and the health check is asked too. Every answer must be 200. Gives how many pages were asked for.
pub fn with_a_polite_client(proxy: SocketAddr, admin: SocketAddr, work: impl FnOnce()) -> usize {
    /// Ends the client even if `work` panics.
    struct Stop(Arc<AtomicBool>);
    impl Drop for Stop {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let stop = Stop(Arc::default());
    let is_done = stop.0.clone();
    let asked = AtomicUsize::new(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let status = connect_from(2, proxy).try_ask("GET /style.css").map(|response| response.status());
                assert!(matches!(status, Ok(200)), "the polite client got {status:?}");
                assert_eq!(connect(admin).ask("GET /healthz").status(), 200);
                asked.fetch_add(1, SeqCst);
                pause(50);
            }
        });
        let _stop = stop;
        work();
    });
    asked.into_inner()
}
