//! The demo's flood: two sites of four workers each, of which one has a `concurrency` and the check page.

use std::{net::Ipv6Addr, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri, header, request::Builder};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, interval, sleep, timeout},
};

use crate::{cli::client::fetch, limiter::FORM_PATH};

pub const INTRODUCTION: &str = "\nNow two sites with four workers each get 100 slow searches a second, each from a new address.\n\
    A page takes 60 ms when they are quiet. One site has `concurrency = 4` and `challenge = true`.";

const WORKERS: usize = 4;
const PAGE: Duration = Duration::from_millis(60);
const SEARCH: Duration = Duration::from_millis(220);
const SEARCH_EVERY: Duration = Duration::from_millis(10);

/// How long the flood has before the visitors come, and how long they then wait.
const HEAD_START: Duration = Duration::from_secs(1);
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);

const REGULAR: &str = "192.0.2.100";

/// The workers of each site.
pub struct Sites {
    unprotected: Semaphore,
    protected: Semaphore,
}

impl Default for Sites {
    fn default() -> Self {
        Self { unprotected: Semaphore::new(WORKERS), protected: Semaphore::new(WORKERS) }
    }
}

impl Sites {
    /// Takes a worker's time, if the request is for one of the sites.
    pub async fn work_on(&self, target: &Uri) {
        let workers = match target.path() {
            "/unprotected" => &self.unprotected,
            "/protected" => &self.protected,
            _ => return,
        };
        let _worker = workers.acquire().await;
        sleep(if target.query().is_some() { SEARCH } else { PAGE }).await;
    }
}

pub fn routes(app: &str) -> String {
    format!(
        "route.unprotected = {{ path = '/unprotected', upstream = '{app}' }}\n\
         route.protected = {{ path = '/protected', upstream = {{ url = '{app}', concurrency = {WORKERS}, challenge = true }} }}\n"
    )
}

/// A table of how a regular and a new visitor fare on each site.
pub async fn compare(proxy: &str) -> anyhow::Result<String> {
    let on_site = async |path: &'static str| {
        // Five answers make a regular, and a place is kept free from its next request on.
        for _ in 0..6 {
            visit(proxy, path, REGULAR).await?;
        }
        let visitors = async {
            sleep(HEAD_START).await;
            tokio::try_join!(outcome(visit(proxy, path, REGULAR)), outcome(visit(proxy, path, "192.0.2.101")))
        };
        tokio::select! {
            outcomes = visitors => outcomes,
            () = searches(proxy, path) => anyhow::bail!("the flood ran out of addresses"),
        }
    };
    let (without, with) = tokio::try_join!(on_site("/unprotected"), on_site("/protected"))?;
    let rows = [
        ("", "without", "with the two lines"),
        ("a regular visitor", &without.0, &with.0),
        ("a new visitor", &without.1, &with.1),
    ];
    Ok(rows.map(|(who, without, with)| format!("\n{who:20}{without:22}{with}")).concat())
}

/// The flood on the protected site, and a regular that comes every two seconds.
pub async fn go_on(proxy: &str) {
    let regular = async {
        while visit(proxy, "/protected", REGULAR).await.is_ok() {
            sleep(Duration::from_secs(2)).await;
        }
    };
    tokio::join!(searches(proxy, "/protected"), regular);
}

async fn outcome(visit: impl Future<Output = anyhow::Result<Visit>>) -> anyhow::Result<String> {
    let started = Instant::now();
    let Ok(visit) = timeout(GIVE_UP_AFTER, visit).await else { return Ok(format!("no page after {GIVE_UP_AFTER:?}")) };
    let Visit { response, was_checked } = visit?;
    let what = if response.status().is_success() { "page".into() } else { response.status().to_string() };
    let how = if was_checked { ", through the check page" } else { "" };
    Ok(format!("{what} in {} ms{how}", started.elapsed().as_millis()))
}

struct Visit {
    response: Response<Bytes>,
    was_checked: bool,
}

fn as_browser(request: Builder, client: &str) -> Builder {
    request.header("x-forwarded-for", client).header(header::ACCEPT, "text/html")
}

/// Asks for a page, and goes through the check page if that comes instead.
async fn visit(proxy: &str, path: &str, client: &str) -> anyhow::Result<Visit> {
    let response = fetch(proxy, as_browser(Request::get(path), client), String::new()).await?;
    let page = String::from_utf8_lossy(response.body());
    let Some((token, _)) = page.split_once(r#"name="token" value=""#).and_then(|(_, rest)| rest.split_once('"')) else {
        return Ok(Visit { response, was_checked: false });
    };
    sleep(Duration::from_millis(1050)).await;
    let redirect =
        fetch(proxy, as_browser(Request::post(FORM_PATH), client), format!("token={token}&to={path}")).await?;
    let cookie =
        redirect.headers().get(header::SET_COOKIE).map(HeaderValue::to_str).context("the form got no pass")??;
    let request = Request::get(path).header(header::COOKIE, cookie.split(';').next().unwrap_or_default());
    Ok(Visit { response: fetch(proxy, as_browser(request, client), String::new()).await?, was_checked: true })
}

/// Each comes from another network of the range that is reserved for documentation. They end when this is dropped.
async fn searches(proxy: &str, path: &str) {
    let mut open = JoinSet::new();
    let mut ticks = interval(SEARCH_EVERY);
    for number in 0..u32::MAX {
        ticks.tick().await;
        let client = Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(number) << 64).to_string();
        let request = as_browser(Request::get(format!("{path}?s={number}")), &client);
        let proxy = proxy.to_owned();
        open.spawn(async move { fetch(&proxy, request, String::new()).await });
        while open.try_join_next().is_some() {}
    }
}
