//! Visitors beside floods, through an upstream's own queue and regulars. The app only sleeps.

use std::{cell::Cell, net::Ipv4Addr, rc::Rc, time::Duration};

use futures_util::future::join_all;
use http::{HeaderMap, Method, StatusCode, Uri};
use tokio::{
    runtime,
    task::{LocalSet, spawn_local},
    time::{Instant, sleep},
};

use crate::{
    algorithm::Span,
    config::Origin,
    limiter::{Limiter, Reply},
    proxy::{
        request_body::RequestBody,
        upstream::{ActiveUpstream, Class},
    },
    request::PassId,
};

const SEARCH: Duration = Duration::from_millis(220);
const PAGE: Duration = Duration::from_millis(60);
const ASSET: Duration = Duration::from_millis(1);

/// A page has five assets on each of six connections.
const CONNECTIONS: usize = 6;
const ASSETS_EACH: usize = 5;

const VISITORS: u32 = 5;
const FIRST_BOT: u32 = 1000;

struct Site {
    limiter: Limiter,
    upstream: ActiveUpstream,
    searches_answered: Cell<u32>,
}

#[derive(Clone, Copy)]
struct Who {
    address: u32,
    pass: Option<u32>,
}

fn at(address: u32) -> Who {
    Who { address, pass: None }
}

fn with_pass(number: u32) -> Who {
    Who { address: number, pass: Some(number) }
}

/// Runs `test` on a site with four places, with tokio's clock paused.
fn on_site(settings: &str, test: impl AsyncFnOnce(&Rc<Site>)) {
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let text = format!("[upstream]\nurl = 'app:80'\nconcurrency = 4\n{settings}");
        let config = Origin::Text(text).load(&[]).unwrap();
        let limiter = Limiter::detached(config.policy);
        let upstream = ActiveUpstream::new(config.routes[0].clone(), config.timeouts, &limiter, None);
        test(&Rc::new(Site { limiter, upstream, searches_answered: 0.into() })).await;
    });
}

impl Site {
    /// False if it found no place.
    async fn fetch(&self, who: Who, takes: Duration) -> bool {
        let Self { limiter, upstream, .. } = self;
        let (uri, headers) = (Uri::default(), HeaderMap::new());
        let client = limiter.identify(Ipv4Addr::from_bits(who.address).into(), &headers);
        let mut facts = limiter.facts(&Method::GET, &uri, &headers, Some(client)).unwrap();
        facts.pass = who.pass.map(|number| PassId(number.into()));
        let client = upstream.queue_client(&facts, client, limiter.now()).unwrap();
        let has_alternative = client.can_be_challenged && takes != ASSET;
        let place = upstream.wait_for_place(client, has_alternative, &mut RequestBody::default(), limiter).await;
        let Some(mut place) = place.unwrap() else { return false };
        sleep(takes).await;
        place.on_reply(Reply::Answered(StatusCode::OK, &headers), limiter.now());
        place.end(Span::ZERO);
        self.searches_answered.update(|count| count + u32::from(takes == SEARCH));
        true
    }

    /// How long a page and its assets take. `None` if any of them finds no place.
    async fn load_page(&self, who: Who) -> Option<Duration> {
        let started = Instant::now();
        let connection = async || {
            for _ in 0..ASSETS_EACH {
                self.fetch(who, ASSET).await.then_some(())?;
            }
            Some(())
        };
        self.fetch(who, PAGE).await.then_some(())?;
        join_all((0..CONNECTIONS).map(|_| connection())).await.into_iter().collect::<Option<()>>()?;
        Some(started.elapsed())
    }

    /// Has each of `clients` become a regular.
    async fn befriend(&self, clients: impl Iterator<Item = Who>) {
        for who in clients {
            for _ in 0..5 {
                assert!(self.fetch(who, ASSET).await);
            }
        }
    }

    /// Starts searches at `per_second`, each by the bot that its number gives, and waits until they have taken hold.
    async fn flood(self: &Rc<Self>, per_second: u32, bot: fn(u32) -> Who) {
        let site = self.clone();
        spawn_local(async move {
            for number in 0.. {
                let site = site.clone();
                spawn_local(async move { site.fetch(bot(FIRST_BOT + number), SEARCH).await });
                if number % (per_second / 100) == 0 {
                    sleep(Duration::from_millis(10)).await;
                }
            }
        });
        sleep(Duration::from_secs(3)).await;
    }

    /// The median time of visitors' pages, all of which must load, in times that of a quiet site.
    async fn slowdown(&self, visitor: fn(u32) -> Who, pages: u32) -> f64 {
        // The assets take eight rounds on four places.
        let quiet = PAGE + 8 * ASSET;
        let mut times = Vec::new();
        for number in 0..pages {
            sleep(Duration::from_millis(437)).await;
            times.push(self.load_page(visitor(1 + number % VISITORS)).await.expect("a page did not load"));
        }
        times.sort();
        times[times.len() / 2].div_duration_f64(quiet)
    }

    /// The places that searches have on average, during `work`.
    async fn places_of_bots<T>(&self, work: impl Future<Output = T>) -> (f64, T) {
        let (started, before) = (Instant::now(), self.searches_answered.get());
        let result = work.await;
        ((SEARCH * (self.searches_answered.get() - before)).div_duration_f64(started.elapsed()), result)
    }

    fn regulars(&self) -> usize {
        self.upstream.regulars.as_ref().unwrap().count()
    }
}

#[test]
fn regulars_hardly_notice_strangers_who_still_get_three_places_and_never_become_regulars() {
    for bot in [at, |number| at(FIRST_BOT + number % 300)] {
        on_site("", async |site| {
            site.befriend((1..=VISITORS).map(at)).await;
            site.flood(100, bot).await;
            let (places, slowdown) = site.places_of_bots(site.slowdown(at, 200)).await;
            assert!(slowdown <= 1.5, "{slowdown}");
            assert!(places >= 2.9, "{places}");
            assert_eq!(site.regulars(), VISITORS as usize);
        });
    }
}

#[test]
fn strangers_have_every_place_once_nobody_else_has_come_for_thirty_seconds() {
    on_site("", async |site| {
        site.befriend([at(1)].into_iter()).await;
        site.load_page(at(1)).await.unwrap();
        site.flood(100, at).await;
        let running = || site.upstream.queue_status().unwrap().running[Class::Stranger.index()];
        sleep(Duration::from_secs(26)).await;
        assert_eq!(running(), 3);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(running(), 4);
        assert!(site.load_page(at(1)).await.unwrap() < 2 * SEARCH);
    });
}

#[test]
fn a_newcomer_with_a_pass_does_as_well_and_becomes_a_regular_only_when_nobody_waits() {
    on_site("challenge = true", async |site| {
        site.flood(100, at).await;
        let slowdown = site.slowdown(with_pass, 50).await;
        assert!(slowdown <= 1.5, "{slowdown}");
        assert_eq!(site.regulars(), 0);
    });
    on_site("challenge = true", async |site| {
        site.befriend([with_pass(1)].into_iter()).await;
        assert_eq!(site.regulars(), 2, "both its pass and its address are regulars");
    });
}

#[test]
fn a_stranger_whose_page_finds_a_place_has_its_assets_in_within_five_seconds() {
    on_site("challenge = true", async |site| {
        site.flood(100, at).await;
        let mut times = Vec::new();
        for address in 1..100 {
            sleep(Duration::from_millis(7)).await;
            times.extend(site.load_page(at(address)).await);
        }
        assert!(times.len() >= 5, "{times:?}");
        assert!(times.iter().all(|time| time.as_secs() < 4), "{times:?}");
    });
}

#[test]
fn regulars_pages_load_when_bots_have_passes_or_share_one_or_a_regular_floods() {
    for bot in [with_pass, |address| Who { address, pass: Some(FIRST_BOT) }, |_| at(FIRST_BOT)] {
        on_site("challenge = true", async |site| {
            site.befriend((1..=VISITORS).map(at).chain([at(FIRST_BOT), with_pass(FIRST_BOT)])).await;
            site.flood(100, bot).await;
            let slowdown = site.slowdown(at, 100).await;
            assert!(slowdown <= 5.0, "{slowdown}");
        });
    }
}

#[test]
fn a_regular_that_gets_a_pass_is_not_put_among_bots_that_have_passes() {
    on_site("challenge = true", async |site| {
        site.befriend((1..=VISITORS).map(at)).await;
        site.flood(100, with_pass).await;
        let slowdown = site.slowdown(with_pass, 50).await;
        assert!(slowdown <= 1.5, "{slowdown}");
    });
}

#[test]
fn a_pass_gets_visitors_past_bots_that_became_regulars() {
    on_site("challenge = true", async |site| {
        site.befriend((1..=VISITORS).chain(FIRST_BOT..FIRST_BOT + 300).map(at)).await;
        site.flood(100, |number| at(FIRST_BOT + number % 300)).await;
        let slowdown = site.slowdown(with_pass, 100).await;
        assert!(slowdown <= 1.5, "{slowdown}");
    });
}

#[test]
fn ten_thousand_new_addresses_a_second_take_no_more_memory_and_none_of_a_regulars_time() {
    on_site("", async |site| {
        site.befriend((1..=VISITORS).map(at)).await;
        site.flood(10_000, at).await;
        let slowdown = site.slowdown(at, 10).await;
        assert!(slowdown <= 1.5, "{slowdown}");
        // The queue's thousand, and those that the app has served lately.
        let remembered = site.upstream.queue.state.lock().scheduler.clients();
        assert!(remembered < 1200, "{remembered}");
    });
}

#[test]
fn a_client_that_had_to_wait_is_no_regular_even_if_it_waited_alone() {
    on_site("", async |site| {
        for round in 0..5 {
            let others = (0..4).map(|number| at(FIRST_BOT + 4 * round + number));
            join_all(others.chain([at(1)]).map(|who| site.fetch(who, PAGE))).await;
        }
        assert_eq!(site.regulars(), 0);
    });
}

#[test]
fn a_light_stranger_is_hardly_slowed_by_a_few_heavy_ones() {
    on_site("", async |site| {
        site.flood(100, |number| at(FIRST_BOT + number % 20)).await;
        let started = Instant::now();
        assert!(site.fetch(at(1), PAGE).await);
        assert!(started.elapsed() < PAGE + SEARCH);
    });
}
