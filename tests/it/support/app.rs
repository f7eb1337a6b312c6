//! An app to put behind the proxy.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Instant,
};

use super::{Message, Wire, eventually, pause};

/// Gives each connection to `handle`, on a thread of its own, until it is dropped.
pub struct Server {
    pub address: SocketAddr,
    stop: Arc<AtomicBool>,
    acceptor: Option<thread::JoinHandle<()>>,
}

impl Server {
    pub fn start(handle: impl Fn(Wire) + Send + Sync + 'static) -> Self {
        Self::on(0, handle)
    }

    pub fn on(port: u16, handle: impl Fn(Wire) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        socket2::SockRef::from(&listener).listen(1024).unwrap();
        let (address, stop, handle) = (listener.local_addr().unwrap(), Arc::<AtomicBool>::default(), Arc::new(handle));
        let stopped = stop.clone();
        let acceptor = thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !stopped.load(SeqCst)) {
                let handle = handle.clone();
                thread::spawn(move || handle(Wire::over(stream)));
            }
        });
        Self { address, stop, acceptor: Some(acceptor) }
    }

    /// Answers every request with these bytes, and closes.
    pub fn saying(bytes: &'static str) -> Self {
        Self::start(move |mut wire| {
            if wire.try_read().is_ok() {
                wire.write(bytes);
            }
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
        let _ = self.acceptor.take().map(thread::JoinHandle::join);
    }
}

/// Notes what it gets, and answers as the query says: `status`, `sleep` in milliseconds, `size` of the
/// body, `cost` for an `X-Cost` header, and `gate`, which holds the answer until [`App::open_gate`].
///
/// With `parts`, it works on while it writes that many, one `every` so many milliseconds, and as `events` if
/// that is there. As a worker that only writes, it notices a client's leaving only when a write fails.
/// It takes any upgrade as a WebSocket, on which it sends each line back.
pub struct App {
    pub address: SocketAddr,
    pub state: Arc<AppState>,
    _server: Server,
}

#[derive(Default)]
pub struct AppState {
    /// Each request, when its head came, and the number of its connection. Long bodies are cut.
    pub seen: Mutex<Vec<(Message, Instant, usize)>>,
    pub running: AtomicUsize,
    pub most_running: AtomicUsize,
    connections: AtomicUsize,
    gate_is_open: AtomicBool,
}

impl App {
    pub fn start() -> Self {
        Self::on(0)
    }

    pub fn on(port: u16) -> Self {
        let state = Arc::<AppState>::default();
        let shared = state.clone();
        let server = Server::on(port, move |wire| shared.serve(wire));
        Self { address: server.address, state, _server: server }
    }

    pub fn requests(&self) -> Vec<Message> {
        self.state.seen.lock().unwrap().iter().map(|(request, ..)| request.clone()).collect()
    }

    pub fn last(&self) -> Message {
        self.requests().pop().unwrap()
    }

    pub fn times(&self) -> Vec<Instant> {
        self.state.seen.lock().unwrap().iter().map(|(_, time, _)| *time).collect()
    }

    pub fn wait_for_running(&self, count: usize) {
        eventually("the app is at work", || self.state.running.load(SeqCst) == count);
    }

    pub fn open_gate(&self) {
        self.state.gate_is_open.store(true, SeqCst);
    }
}

impl Drop for App {
    fn drop(&mut self) {
        self.open_gate();
    }
}

impl AppState {
    pub fn serve<S: Read + Write>(&self, mut wire: Wire<S>) {
        let connection = self.connections.fetch_add(1, SeqCst);
        while self.answer(&mut wire, connection).is_ok() {}
    }

    fn answer<S: Read + Write>(&self, wire: &mut Wire<S>, connection: usize) -> io::Result<()> {
        let (mut request, time, mut body) = (wire.head()?, Instant::now(), Vec::new());
        let long = request.header("content-length").is_some() && request.number("content-length") > 1 << 24;
        let received = if long { wire.body(&request, &mut io::sink()) } else { wire.body(&request, &mut body) }?;
        request.body = body;
        self.seen.lock().unwrap().push((request.clone(), time, connection));
        let asked = |name: &str| {
            let mut pairs = request.word(1).split(['?', '&']).filter_map(|pair| pair.strip_prefix(name));
            pairs.next().map(|value| value.trim_start_matches('=').parse::<u64>().unwrap_or(0))
        };
        self.most_running.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        pause(asked("sleep").unwrap_or(0));
        while asked("gate").is_some() && !self.gate_is_open.load(SeqCst) {
            pause(5);
        }
        if let Some(parts) = asked("parts") {
            let content_type = if asked("events").is_some() { "text/event-stream" } else { "text/csv" };
            let streamed = stream(wire.0.get_mut(), content_type, parts, asked("every").unwrap_or(0));
            self.running.fetch_sub(1, SeqCst);
            return streamed.and_then(|()| wire.0.get_mut().write_all(b"0\r\n\r\n"));
        }
        self.running.fetch_sub(1, SeqCst);

        if request.header("upgrade").is_some() {
            wire.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
            loop {
                let line = wire.line()?;
                wire.write(line);
            }
        }

        let (status, size) = (asked("status").unwrap_or(200), asked("size").unwrap_or(2));
        let mut head = format!("HTTP/1.1 {status} Fine\r\nX-Received: {received}\r\n");
        head.extend(asked("cost").map(|cost| format!("X-Cost: {cost}\r\n")));
        head.extend((status != 204).then(|| format!("Content-Length: {size}\r\n")));
        let size = if request.word(0) == "HEAD" || [204, 304].contains(&status) { 0 } else { size };
        let mut output = io::BufWriter::with_capacity(1 << 16, wire.0.get_mut());
        io::copy(&mut (head + "\r\n").as_bytes().chain(io::repeat(b'x').take(size)), &mut output)?;
        output.flush()
    }
}

fn stream(output: &mut impl Write, content_type: &str, parts: u64, every: u64) -> io::Result<()> {
    output.write_all(chunked_head(content_type).as_bytes())?;
    for _ in 0..parts {
        pause(every);
        output.write_all(&chunk(b"data: {}\n\n"))?;
    }
    Ok(())
}

pub fn chunked_head(content_type: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked\r\n\r\n")
}

pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

pub const WEBSOCKET: &str = "GET /ws\nConnection: Upgrade\nUpgrade: websocket";
