//! `penstock demo`: real requests through the real proxy to a built-in app, all on loopback.

mod flood;

use std::{convert::Infallible, fmt::Write, net::TcpListener, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep, sleep_until};

use super::{client::fetch, print};
use crate::{
    algorithm::{SECOND, Span},
    config::{Algorithm, Origin},
    server::{Inherited, Server},
    store::Clock,
};

/// Each algorithm gets bursts of this size at these times, in milliseconds.
const BURST: usize = 8;
const BURSTS_AT: [u64; 3] = [0, 600, 1500];

/// The first burst comes this far into a second, so that the next is in another fixed window.
const START_IN_SECOND: Span = Span::from_millis(600);

/// The picture's columns, and the milliseconds in each.
const COLUMNS: usize = 26;
const COLUMN: u64 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// Exit after the picture and the flood
    #[arg(long)]
    once: bool,
}

pub fn run(args: &Args) -> anyhow::Result<String> {
    let app = TcpListener::bind("127.0.0.1:0")?;
    app.set_nonblocking(true)?;
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).ok().context("the system gives no random numbers")?;
    let token = hex::encode(secret);
    let config = Origin::Text(configuration(&app.local_addr()?.to_string(), &token)).load(&[])?;
    let server = Server::start(config, Inherited::default(), None)?;
    let (proxy, admin) = (server.address.to_string(), server.admin_address.context("the demo has no admin port")?);

    let mut result = Ok(());
    server.run_while(async {
        tokio::spawn(serve_app(app));
        print(&format!("Each algorithm has a limit of 5/s, and gets the same three bursts of {BURST} requests."));
        result = async {
            print(&picture(&proxy).await?);
            print(flood::INTRODUCTION);
            print(&flood::compare(&proxy).await?);
            anyhow::Ok(())
        }
        .await;
        if result.is_ok() && !args.once {
            print(&format!(
                "\nThe proxy is still serving, with 3/min on /try. The fourth of these is refused:\n\n  \
                 curl -i http://{proxy}/try\n\nThe flood goes on. A browser meets the check page here:\n\n  \
                 http://{proxy}/protected\n\nThe dashboard, with some made-up visitors:\n\n  \
                 http://{admin}/#token={token}\n\nCtrl-C stops it."
            ));
            tokio::join!(visitors(&proxy), flood::go_on(&proxy));
        }
    });
    result.map(|()| String::new())
}

fn configuration(app: &str, token: &str) -> String {
    let mut text = format!(
        "listen = '127.0.0.1:0'\nupstream = '{app}'\nstore.file = false\nclient.trusted_proxies = '127.0.0.1'\n\
         admin = {{ listen = '127.0.0.1:0', token = '{token}' }}\nrule.try = {{ match.path = '/try', limit = '3/min' }}\n\
         rule.login = {{ match.path = '/login', limit = '5/15min', ban_for = '1h' }}\n"
    );
    for name in Algorithm::ALL.map(Algorithm::name) {
        let _ = writeln!(text, "rule.{name} = {{ match.path = '/{name}', limit = '5/s', algorithm = '{name}' }}");
    }
    text + &flood::routes(app)
}

async fn serve_app(listener: TcpListener) -> std::io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let sites = Arc::new(flood::Sites::default());
    let hello = service_fn(move |request: Request<Incoming>| {
        let sites = sites.clone();
        async move {
            sites.work_on(request.uri()).await;
            Ok::<_, Infallible>(Response::new(String::from("Hello from the app.\n")))
        }
    });
    loop {
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(listener.accept().await?.0), hello.clone()));
    }
}

/// Whether a request from `client` reached the app.
async fn passes(proxy: &str, path: &str, client: &str) -> anyhow::Result<bool> {
    let request = Request::get(format!("/{path}")).header("x-forwarded-for", client);
    Ok(fetch(proxy, request, String::new()).await?.status().is_success())
}

async fn picture(proxy: &str) -> anyhow::Result<String> {
    let start = Instant::now()
        + Duration::from((SECOND + START_IN_SECOND - Clock::start().now().since_epoch() % SECOND) % SECOND);
    let send = async |name: &str, at: u64| {
        sleep_until(start + Duration::from_millis(at)).await;
        anyhow::Ok(passes(proxy, name, "192.0.2.1").await?.then(|| start.elapsed().as_millis() as u64))
    };
    let sent = || BURSTS_AT.into_iter().flat_map(|at| [at; BURST]);
    let results =
        join_all(Algorithm::ALL.map(|algorithm| join_all(sent().map(move |at| send(algorithm.name(), at))))).await;

    let mut text = format!("\n{:16}{:20}{:20}2 s\n{:16}{}\n\n", "", "0 s", "1 s", "sent", row(sent()));
    for (algorithm, results) in Algorithm::ALL.into_iter().zip(results) {
        let passed: Vec<u64> = results.into_iter().filter_map(Result::transpose).collect::<anyhow::Result<_>>()?;
        let (count, refused) = (passed.len(), sent().count() - passed.len());
        let _ =
            writeln!(text, "{:16}{} {count:2} passed, {refused:2} refused", algorithm.name(), row(passed.into_iter()));
    }
    Ok(text
        + "\nA digit is how many reached the app in that tenth of a second.\n\
           \x20 token-bucket    passes a burst, then what has dripped back since\n\
           \x20 leaky-bucket    holds requests, and lets one go every 200 ms\n\
           \x20 fixed-window    starts afresh each second, so two bursts can pass close together\n\
           \x20 sliding-window  never passes more than 5 in any one second")
}

/// How many of `times` fall in each column.
fn row(times: impl Iterator<Item = u64>) -> String {
    let mut counts = [0; COLUMNS];
    times.for_each(|time| counts[((time / COLUMN) as usize).min(COLUMNS - 1)] += 1);
    counts
        .into_iter()
        .flat_map(|count| [if count == 0 { '·' } else { char::from_digit(count, 10).unwrap_or('+') }, ' '])
        .collect()
}

/// Traffic for the dashboard, from addresses that are reserved for documentation.
async fn visitors(proxy: &str) {
    for tick in 0_u32.. {
        let mut requests = vec![("login", "203.0.113.66".to_owned()); usize::from(tick % 7 == 0)];
        for (phase, name) in (0..).zip(Algorithm::ALL.map(Algorithm::name)) {
            requests.extend((tick % 3 == 0).then(|| (name, format!("192.0.2.{}", 10 + tick % 20))));
            // A scraper that comes in waves.
            requests.extend(((tick / 10 + 4 * phase) % 17 < 7).then(|| (name, format!("198.51.100.{}", 7 + phase))));
        }
        for (path, client) in requests {
            let proxy = proxy.to_owned();
            tokio::spawn(async move { passes(&proxy, path, &client).await });
        }
        sleep(Duration::from_millis(100)).await;
    }
}
