//! Floods of searches, from addresses in 127.0.0.0/8.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    runtime::{Builder, Runtime},
    time::{interval, sleep, timeout},
};

use super::{AS_BROWSER, Message, cookie_from, form_in, head_of};

/// How long a bot waits for an answer.
const GIVE_UP_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub enum Bots {
    /// Each search is from an address of its own, as it is for all the kinds that follow the next.
    NewAddresses,
    /// The first so many addresses of [`bot_address`], in turn.
    Returning(u32),
    ForgingCookies,
    /// They go through the check page, and search again.
    GettingPasses,
    /// They all send this header line.
    Sharing(String),
    /// They start an upload, and send a byte of it every second.
    Trickling,
}

pub struct SearchFlood {
    answered: Arc<AtomicUsize>,
    _runtime: Runtime,
}

pub fn bot_address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(127, 16, 0, 1).to_bits() + number)
}

impl SearchFlood {
    pub fn start(server: SocketAddr, per_second: u32, bots: Bots) -> Self {
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let answered = Arc::<AtomicUsize>::default();
        let counter = answered.clone();
        runtime.spawn(async move {
            let mut ticks = interval(Duration::from_secs(1) / per_second);
            for number in 0.. {
                ticks.tick().await;
                let (bots, counter) = (bots.clone(), counter.clone());
                tokio::spawn(async move {
                    if let Ok(Ok(answer)) = timeout(GIVE_UP_AFTER, act(server, number, bots)).await {
                        counter.fetch_add((answer.word(1) == "200").into(), SeqCst);
                    }
                });
            }
        });
        Self { answered, _runtime: runtime }
    }

    /// The searches that the app has answered so far.
    pub fn answered(&self) -> usize {
        self.answered.load(SeqCst)
    }
}

async fn act(server: SocketAddr, number: u32, bots: Bots) -> io::Result<Message> {
    let from = bot_address(if let Bots::Returning(count) = bots { number % count } else { number });
    let search = format!("GET /?s=word{number}\n{AS_BROWSER}");
    let ask = async |request: &str, body: &str| read_answer(send(from, server, request, body.as_bytes()).await?).await;
    match bots {
        Bots::NewAddresses | Bots::Returning(_) => ask(&search, "").await,
        Bots::ForgingCookies => ask(&format!("{search}\nCookie: penstock_pass={number:042}A"), "").await,
        Bots::Sharing(cookie) => ask(&format!("{search}\n{cookie}"), "").await,
        Bots::GettingPasses => {
            let answer = ask(&search, "").await?;
            let Some(form) = form_in(&answer.text()) else { return Ok(answer) };
            sleep(Duration::from_millis(1050)).await;
            let redirect = ask(&format!("POST /.penstock/pass\nContent-Length: {}", form.len()), &form).await?;
            ask(&format!("{search}\n{}", cookie_from(&redirect).ok_or(io::ErrorKind::InvalidData)?), "").await
        }
        Bots::Trickling => {
            let mut stream = send(from, server, "POST /\nContent-Length: 1000000", &[b'x'; 70_000]).await?;
            loop {
                sleep(Duration::from_secs(1)).await;
                stream.write_all(b"x").await?;
            }
        }
    }
}

async fn send(from: Ipv4Addr, server: SocketAddr, request: &str, body: &[u8]) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((from, 0).into())?;
    let mut stream = socket.connect(server).await?;
    let head = head_of(&format!("{request}\nHost: {server}\nConnection: close"));
    stream.write_all(&[head.as_bytes(), body].concat()).await?;
    Ok(stream)
}

async fn read_answer(mut stream: TcpStream) -> io::Result<Message> {
    let mut text = String::new();
    stream.read_to_string(&mut text).await?;
    let (head, body) = text.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(Message { head: head.into(), body: body.into() })
}
