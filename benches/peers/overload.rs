//! Visitors' pages during floods of searches, and what the check page and a pass cost.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use crate::{lab::*, support::*};

const SEARCHES_A_SECOND: u32 = 100;
const VISITORS: u8 = 5;

/// A flood has this long to take hold, and visitors then browse for as long as the second.
const HEAD_START: u64 = 3000;
const BROWSING: Duration = Duration::from_secs(15);

/// `/check` always gives the check page, so that a bot can get a pass beforehand.
const CHECK_PATH: &str = "rule.check = { deny = true, challenge = true, match.path = '/check' }";

/// Visitors who have browsed a quiet site.
struct Crowd {
    server: SocketAddr,
    visitors: Vec<Visitor>,
    quiet: f64,
}

impl Crowd {
    fn gather(server: SocketAddr) -> Self {
        let mut visitors: Vec<_> =
            (1..=VISITORS).map(|number| Visitor::new(Ipv4Addr::new(127, 1, 0, number), server)).collect();
        visitors.iter_mut().for_each(Visitor::browse);
        let times = (0..15).map(|number| {
            pause(100);
            visitors[number % usize::from(VISITORS)].load_page().unwrap().as_secs_f64()
        });
        let quiet = median(times.collect());
        Self { server, visitors, quiet }
    }

    fn flood(&self, bots: Bots) -> SearchFlood {
        let flood = SearchFlood::start(self.server, SEARCHES_A_SECOND, bots);
        pause(HEAD_START);
        flood
    }

    /// Has each visitor load a page about every two seconds, and prints how that went.
    fn report(&mut self, name: &str, flood: Option<&SearchFlood>) {
        let started = Instant::now();
        let answered = || flood.map_or(0, SearchFlood::answered);
        let answered_before = answered();
        let browse = |visitor: &mut Visitor| {
            let mut random = fastrand::Rng::with_seed(visitor.address.to_bits().into());
            let mut pages = Vec::new();
            while started.elapsed() < BROWSING {
                pause(random.u64(500..3500));
                pages.push(visitor.load_page());
            }
            pages
        };
        let pages: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = self.visitors.iter_mut().map(|visitor| scope.spawn(|| browse(visitor))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        let times: Vec<_> = pages.iter().flatten().map(Duration::as_secs_f64).collect();
        print!("  {name:44}{:2} of {:2} pages", times.len(), pages.len());
        if !times.is_empty() {
            let median = median(times);
            print!(
                ", median {:.0} ms = {:.2} times {:.0} ms",
                median * 1000.0,
                median / self.quiet,
                self.quiet * 1000.0
            );
        }
        let checks = self.visitors.iter().map(|visitor| visitor.checks_met).max().unwrap();
        if flood.is_some() {
            print!(
                "; {:.1} searches a second",
                (answered() - answered_before) as f64 / started.elapsed().as_secs_f64()
            );
        }
        println!("; check pages for one visitor: {checks}");
    }

    fn during(mut self, name: &str, bots: Bots) {
        let flood = self.flood(bots);
        self.report(name, Some(&flood));
    }
}

fn upstream(app: SocketAddr, settings: &str) -> String {
    format!("upstream = {{ url = '{app}', {settings} }}; {ADMIN}; {CHECK_PATH}")
}

/// How long a browser that has never been there takes to the page that it asks for.
fn newcomers(server: SocketAddr) {
    for blocked in [&[][..], &["javascript"]] {
        let browser = Browser::start(blocked);
        // Chromium goes on starting for a while.
        browser.go_to("data:,");
        pause(3000);
        let url = format!("http://{server}/?from=outside");
        let started = Instant::now();
        browser.go_to(&url);
        browser.pass_check(!blocked.is_empty());
        let took = started.elapsed().as_secs_f64();
        assert_eq!(browser.evaluate("location.href"), url);
        assert!(browser.evaluate("document.title").as_str().unwrap().contains("Site"));
        println!(
            "    Chromium {} JavaScript is in after {took:.1} s",
            if blocked.is_empty() { "with" } else { "without" }
        );
    }
}

/// Every kind of flood, each before a new proxy.
fn floods(app: SocketAddr) {
    const CHALLENGE: &str = "concurrency = 4, challenge = true";
    let with = |settings: &str, run: &dyn Fn(&Proxy, Crowd)| {
        let proxy = Proxy::start(&upstream(app, settings));
        run(&proxy, Crowd::gather(proxy.address));
    };
    let as_newcomers = |crowd: &mut Crowd| {
        for visitor in &mut crowd.visitors {
            *visitor = Visitor::new(Ipv4Addr::from_bits(visitor.address.to_bits() + 256), crowd.server);
        }
    };
    let befriend = |server, bots| {
        for bot in 0..bots {
            let mut wire = connect_as(bot_address(bot), server);
            (0..5).for_each(|_| drop(wire.ask("GET /readme.html")));
        }
    };

    with("concurrency = 4", &|proxy, mut crowd| {
        let flood = crowd.flood(Bots::NewAddresses);
        crowd.report("concurrency = 4", Some(&flood));
        let places = (0..9).map(|_| proxy.metric("places_in_use{route='default',class='stranger'}"));
        println!("    strangers hold {} places", median(places.inspect(|_| pause(100)).collect()));
    });
    with(CHALLENGE, &|proxy, mut crowd| {
        let flood = crowd.flood(Bots::NewAddresses);
        as_newcomers(&mut crowd);
        crowd.report("and challenge: newcomers", Some(&flood));
        newcomers(proxy.address);
    });
    with("max_body = '1GB'", &|proxy, mut crowd| {
        let flood = crowd.flood(Bots::NewAddresses);
        proxy.reload(&upstream(app, CHALLENGE));
        let reloaded = Instant::now();
        eventually("the app has caught up", || proxy.metric("upstream_in_flight{route='default'}") <= 4.0);
        let backlog = reloaded.elapsed().as_secs_f64();
        as_newcomers(&mut crowd);
        crowd.report("both by a reload: newcomers", Some(&flood));
        println!("    the app first took {backlog:.0} s for what it had been sent before");
        newcomers(proxy.address);
    });
    for (name, bots) in [
        ("forged cookies", Bots::ForgingCookies),
        ("300 addresses", Bots::Returning(300)),
        ("all bots get passes", Bots::GettingPasses),
        ("trickled uploads", Bots::Trickling),
    ] {
        with(CHALLENGE, &|_, crowd| crowd.during(name, bots.clone()));
    }
    with(CHALLENGE, &|proxy, crowd| {
        let mut bot = Visitor::new(bot_address(0), proxy.address);
        bot.open("/check");
        bot.browse();
        crowd.during("bots share a regular's pass", Bots::Sharing(bot.cookie.unwrap()));
    });
    with("concurrency = 4", &|proxy, crowd| {
        befriend(proxy.address, 1);
        crowd.during("a regular turns flooder", Bots::Returning(1));
    });
    with(CHALLENGE, &|proxy, crowd| {
        befriend(proxy.address, 300);
        assert_eq!(proxy.metric("regulars{route='default'}"), 305.0);
        crowd.during("300 bots that are regulars", Bots::Returning(300));
    });
    with("concurrency = 'auto'", &|proxy, mut crowd| {
        let flood = crowd.flood(Bots::NewAddresses);
        for name in ["auto, at first", "auto, after 20 s", "auto, after 40 s"] {
            crowd.report(name, Some(&flood));
            println!("    it has chosen {} places", proxy.metric("places{route='default'}"));
        }
    });
}

pub fn scripted(lab: &Lab) {
    floods(ScriptedSite::start().address);
    // A peer leaves the app with a backlog, so each has its own.
    let site = ScriptedSite::start();
    let nginx = lab.nginx_with(Setup::default(), site.address, "");
    Crowd::gather(local(nginx.port)).during("nginx, limit_req by address", Bots::NewAddresses);
    let site = ScriptedSite::start();
    let haproxy = lab.haproxy_to(Setup::default(), &format!("{} maxconn 4", site.address));
    Crowd::gather(local(haproxy.port)).during("HAProxy, maxconn 4", Bots::NewAddresses);
}

pub fn wordpress(_: &Lab) {
    let site = WordPress::start();
    floor(site.address);
    floods(site.address);
    Crowd::gather(site.address).during("without Penstock", Bots::NewAddresses);
}

/// What pages take with no proxy and no queue while three workers search, as they do for strangers.
fn floor(app: SocketAddr) {
    let mut crowd = Crowd::gather(app);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    connect(app).ask(&format!("GET /?s=word{}\nHost: {app}", fastrand::u32(..)));
                }
            });
        }
        crowd.report("no proxy, and only three searches at a time", None);
        is_over.store(true, SeqCst);
    });
}

/// About 10,000 new addresses a second, on enough connections to keep the queue full.
pub fn new_addresses(lab: &Lab) {
    let site = ScriptedSite::start();
    for settings in ["concurrency = 4", "concurrency = 4, challenge = true"] {
        let config = format!("{TRUST_LOOPBACK}; {}", upstream(site.address, settings));
        let subject = lab.penstock_with("Penstock", BINARY, &config);
        let mut crowd = Crowd::gather(local(subject.port));
        // The queue holds a thousand of the connections, and each of the others pauses between its requests.
        let addresses = fs::read_to_string(lab.addresses(1 << 24, 0).trim_start_matches("-s ")).unwrap();
        let script = lab.file(&format!("{addresses}\nfunction delay() return 17 end"), "lua");
        let line = format!("wrk -t1 -c1200 -d90s --timeout 20s -s {script} http://{}/?s=word", local(subject.port));
        let report = thread::scope(|scope| {
            let flood = scope.spawn(|| load(&line));
            for _ in 0..5 {
                crowd.report(settings, None);
                println!("    {:.1} MB", subject.process.memory("VmRSS") as f64 / 1e6);
            }
            flood.join().unwrap()
        });
        let rate = report.split_once("Requests/sec:").unwrap().1.split_whitespace().next().unwrap().to_owned();
        println!("    {rate} new addresses a second");
    }
}

pub fn check_page(lab: &Lab) {
    let refusing = |name, challenge| {
        lab.penstock_with(name, BINARY, &format!("rule.a = {{ limit = '1/day', challenge = {challenge} }}"))
    };
    compare_cpu(&[refusing("the check page", true), refusing("a plain refusal", false)], |subject| {
        wrk_report(&format!("http://{}/articles/rate-limits", local(subject.port)), "", true).0
    });

    // Both are sent the cookie, as a browser would. Only the first looks at it.
    let passing = |name, challenge| {
        let upstream =
            format!("upstream = {{ url = '{}', concurrency = 1000, challenge = {challenge} }}", local(lab.origin));
        let rule = format!("rule.a = {{ limit = '1000000/s', challenge = {challenge} }}");
        let check = CHECK_PATH.replace("challenge = true", &format!("challenge = {challenge}"));
        lab.penstock_with(name, BINARY, &format!("{upstream}; {rule}; {check}"))
    };
    let subjects = [passing("with a pass", true), passing("without challenge", false)];
    let mut visitor = Visitor::new(Ipv4Addr::LOCALHOST, local(subjects[0].port));
    visitor.open("/check");
    let cookie = visitor.cookie.unwrap().replace("Cookie: ", "");
    let script = lab.file(&format!("wrk.headers['Cookie'] = wrk.headers['Cookie'] .. '; {cookie}'"), "lua");
    // This would be refused if the pass did not arrive.
    wrk(&subjects[0], "/check", &format!("-s {script}"));
    compare_cpu(&subjects, |subject| wrk(subject, "/", &format!("-s {script}")));
}
