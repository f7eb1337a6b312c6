//! Real apps that production and a sandbox share, and clients that abuse the sandbox.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use super::{Process, Signal, WEBSOCKET, Wire, command, connect_as, free_port, local, pause, source, wait_for_port};

const HOST: &str = "Host: sandbox.example.com";

pub struct SharedApp {
    pub address: SocketAddr,
    process: Process,
}

impl SharedApp {
    /// Debian's gunicorn with four workers.
    pub fn workers() -> Self {
        let address = local(free_port());
        let app = Self::start(&format!("-m gunicorn -w 4 -b {address} shared_workers:app"), address);
        super::eventually("all workers have started", || app.process.output().matches("Booting worker").count() == 4);
        app
    }

    /// aiohttp, which takes a quarter of a millisecond over each of a WebSocket's messages.
    pub fn event_loop() -> Self {
        let address = local(free_port());
        Self::start(&format!("shared_loop.py {}", address.port()), address)
    }

    fn start(arguments: &str, address: SocketAddr) -> Self {
        let mut python = command(&format!("/usr/bin/python3 -B {arguments}"));
        let process = Process::spawn(python.current_dir(source("tests/it/fixtures")));
        wait_for_port(address.port());
        Self { address, process }
    }

    /// The seconds so far in which at least so many workers have worked for the sandbox.
    pub fn seconds_with(&self, workers: i32) -> f64 {
        let output = self.process.output();
        let notes = output.lines().filter_map(|line| line.strip_prefix("sandbox ")?.split_once(' '));
        let mut changes: Vec<(f64, i32)> =
            notes.map(|(time, change)| (time.parse().unwrap(), change.parse().unwrap())).collect();
        changes.sort_by(|one, other| one.0.total_cmp(&other.0));
        let mut busy = 0;
        let mut seconds = 0.0;
        for pair in changes.windows(2) {
            busy += pair[0].1;
            if busy >= workers {
                seconds += pair[1].0 - pair[0].0;
            }
        }
        seconds
    }
}

impl Drop for SharedApp {
    /// Killing gunicorn would leave its workers running.
    fn drop(&mut self) {
        self.process.signal(Signal::INT);
        self.process.wait();
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Abuse {
    SlowDownloads,
    FastDownloads,
    StreamedCsvs,
    /// Streamed CSVs, each of which is left after its head.
    HangUps,
    SlowUploads,
    SlowRequests,
}

impl Abuse {
    pub const ALL: [Self; 6] = [
        Self::SlowDownloads,
        Self::FastDownloads,
        Self::StreamedCsvs,
        Self::HangUps,
        Self::SlowUploads,
        Self::SlowRequests,
    ];

    /// Does `work` while fifty clients, from so many addresses, abuse the sandbox.
    pub fn during<T>(self, proxy: SocketAddr, addresses: u8, work: impl FnOnce() -> T) -> T {
        let clients = (0..50).map(|client| {
            move |is_done: &AtomicBool| {
                while !is_done.load(SeqCst) {
                    let _ = self.once(connect_as(Ipv4Addr::new(127, 2, 0, 1 + client % addresses), proxy), is_done);
                    pause(200);
                }
            }
        });
        beside(clients, work)
    }

    fn once(self, mut wire: Wire, is_done: &AtomicBool) -> io::Result<()> {
        let request = match self {
            Self::SlowDownloads | Self::FastDownloads => "GET /download",
            Self::StreamedCsvs | Self::HangUps => "GET /csv",
            Self::SlowUploads => "POST /upload\nContent-Length: 100000000",
            Self::SlowRequests => "GET /slow",
        };
        wire.send(&format!("{request}\n{HOST}\nConnection: close"));
        if let Self::SlowUploads = self {
            wire.write([b'x'; 100_000]);
            while !is_done.load(SeqCst) {
                wire.0.get_mut().write_all(&[b'x'; 100])?;
                pause(100);
            }
            return Ok(());
        }
        wire.head()?;
        let mut buffer = vec![0; 64 * 1024];
        while !is_done.load(SeqCst) {
            let (length, then_pause) = match self {
                Self::HangUps => break,
                Self::SlowDownloads => (1000, 100),
                _ => (buffer.len(), 0),
            };
            if wire.0.read(&mut buffer[..length])? == 0 {
                break;
            }
            pause(then_pause);
        }
        Ok(())
    }
}

/// Does `work` while each of `others` runs on a thread of its own, until the flag that it is given is set.
fn beside<T>(others: impl IntoIterator<Item = impl FnOnce(&AtomicBool) + Send>, work: impl FnOnce() -> T) -> T {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_done = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _done = SetOnDrop(is_done);
        for other in others {
            scope.spawn(move || other(is_done));
        }
        work()
    })
}

/// What has come of a WebSocket that sends 5,000 messages a second.
#[derive(Default)]
pub struct BusyWebSocket {
    bytes_echoed: AtomicU64,
    pub is_closed: AtomicBool,
}

impl BusyWebSocket {
    pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 2, 0, 1);

    pub fn during<T>(proxy: SocketAddr, work: impl FnOnce(&Self) -> T) -> T {
        // The text `ping`, with a mask of zeros.
        const MESSAGE: &[u8] = b"\x81\x84\0\0\0\0ping";
        let mut wire = connect_as(Self::ADDRESS, proxy);
        let key = "Sec-WebSocket-Version: 13\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
        assert_eq!(wire.ask(&format!("{WEBSOCKET}\n{HOST}\n{key}")).status(), 101);
        let (socket, state) = (wire.0.get_ref(), &Self::default());
        socket.set_write_timeout(None).unwrap();
        let send = |_: &AtomicBool| {
            let started = Instant::now();
            for batch in 1.. {
                if { socket }.write_all(&MESSAGE.repeat(50)).is_err() {
                    break;
                }
                thread::sleep((batch * Duration::from_millis(10)).saturating_sub(started.elapsed()));
            }
        };
        let receive = |_: &AtomicBool| {
            while let Ok(length @ 1..) = { socket }.read(&mut [0; 4096]) {
                state.bytes_echoed.fetch_add(length as u64, SeqCst);
            }
            state.is_closed.store(true, SeqCst);
        };
        let close = |is_done: &AtomicBool| {
            while !is_done.load(SeqCst) {
                pause(20);
            }
            let _ = socket.shutdown(Shutdown::Both);
        };
        beside([&send as &(dyn Fn(&AtomicBool) + Sync), &receive, &close], || work(state))
    }

    pub fn messages_echoed(&self) -> u64 {
        self.bytes_echoed.load(SeqCst) / b"\x81\x04ping".len() as u64
    }
}
