use std::{
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use super::{snapshot::Unreadable, *};
use crate::{
    algorithm::{Bucket, DAY, HOUR, MINUTE, Meter, SECOND, Window},
    config::{Location, Origin},
};

const START: Micros = 20_000 * DAY;
const OPEN: Terms = Terms { may_pass: true, may_hold: true };

fn bucket(rate: &str, size: u64, quantum: u64) -> Meter {
    Meter::Bucket(Bucket::new(rate.parse().unwrap(), size, quantum).unwrap())
}

fn gauge(name: &str, max_keys: usize, meter: Meter) -> Gauge {
    Arc::new(Table::new(name, "test", max_keys)).configure(max_keys, &[("", meter)]).remove(0)
}

fn charge(gauge: &Gauge, key: u64, cost: u64) -> Charge<'_> {
    Charge { gauge, key: Key(key), cost, mode: Mode::Take { max_wait: 0 }, ban_for: 0, dry_run: false, common: false }
}

fn standing(charge: Charge<'_>, now: Micros) -> Standing {
    table::decide(&[charge], OPEN, now)[0].standing
}

#[test]
fn racing_threads_pass_exactly_the_limit_whatever_the_order_of_rules() {
    let (one, other) = (gauge("a", 10, bucket("500/day", 500, 1)), gauge("b", 10, bucket("900/day", 900, 1)));
    let passed: usize = thread::scope(|scope| {
        let race = |charges: [_; 2]| {
            scope.spawn(move || {
                (0..1000).filter(|_| OPEN.passes(&charges, &table::decide(&charges, OPEN, START))).count()
            })
        };
        let (a, b) = (charge(&one, 1, 1), charge(&other, 1, 1));
        [[a, b], [b, a], [a, b], [b, a]].map(race).map(|racer| racer.join().unwrap()).iter().sum()
    });
    assert_eq!((passed, other.balance(Key(1), START).remaining), (500, 400));
}

#[test]
fn a_flood_of_keys_pushes_out_neither_the_refused_nor_the_heavy() {
    for max_keys in [8, 5000] {
        let gauge = gauge("a", max_keys, bucket("10/day", 10, 1));
        assert_eq!([10, 1].map(|cost| standing(charge(&gauge, 1, cost), START)), [Standing::Pass, Standing::Exhausted]);
        standing(charge(&gauge, 2, 9), START);
        for key in 3..10 * max_keys as u64 {
            standing(charge(&gauge, key, 1), START + key);
            assert!(gauge.table.keys() <= max_keys);
        }
        assert_eq!([1, 2].map(|key| gauge.balance(Key(key), START + MINUTE).remaining), [0, 1]);
        assert_eq!((gauge.table.keys(), gauge.table.evictions() > 0), (gauge.table.map.len(), true));
    }
}

#[test]
fn refused_keys_cannot_fill_the_table() {
    let gauge = gauge("a", 100, bucket("2/day", 2, 1));
    for key in 0..1000 {
        assert_eq!(
            [2, 1].map(|cost| standing(charge(&gauge, key, cost), START)),
            [Standing::Pass, Standing::Exhausted]
        );
    }
    (1000..1020).for_each(|key| assert_eq!(standing(charge(&gauge, key, 1), START), Standing::Pass));
    assert!((1000..1020).all(|key| gauge.balance(Key(key), START).remaining == 1));
}

#[test]
fn a_sweep_forgets_a_key_only_once_it_is_fresh() {
    let gauge = gauge("a", 100, bucket("2/min", 2, 1));
    standing(charge(&gauge, 1, 1), START);
    standing(charge(&gauge, 2, 2), START);
    standing(Charge { ban_for: HOUR, ..charge(&gauge, 2, 1) }, START);
    let keys_after = |span| {
        gauge.table.sweep(1, START + span);
        gauge.table.keys()
    };
    assert_eq!([30 * SECOND - 1, 30 * SECOND, HOUR - 1, HOUR].map(keys_after), [2, 1, 1, 0]);
}

/// A store with a bucket and a window, as the fixture has them.
fn two_rules() -> (Store, [Gauge; 2]) {
    let gauges = [
        gauge("bucket", 100, bucket("10/day", 10, 1)),
        gauge("window", 100, Meter::Window(Window { count: 5, period: DAY })),
    ];
    let store = Store::default();
    store.set_tables(gauges.iter().map(|gauge| gauge.table.clone()).collect());
    (store, gauges)
}

fn saved_example() -> Vec<u8> {
    let (store, [bucket, window]) = two_rules();
    standing(charge(&bucket, 1, 7), START);
    standing(charge(&window, 2, 2), START);
    standing(charge(&window, 3, 5), START);
    standing(Charge { ban_for: 2 * DAY, ..charge(&window, 3, 1) }, START);
    store.bans.set("192.0.2.0/24".parse().unwrap(), START + 3 * DAY, START);
    let mut bytes = Vec::new();
    save(&store, START, &mut bytes).unwrap();
    bytes
}

/// What is left of two keys, a rule's ban and an operator's, if the file is opened at `now`.
fn reopened(bytes: &[u8], now: Micros) -> (u64, u64, Micros, Option<Micros>) {
    let (store, [bucket, window]) = two_rules();
    restore(&store, bytes, now).unwrap();
    let of = |gauge: &Gauge, key| gauge.balance(Key(key), now);
    (
        of(&bucket, 1).remaining,
        of(&window, 2).remaining,
        of(&window, 3).banned,
        store.ban_on([192, 0, 2, 9].into(), now),
    )
}

#[test]
fn state_opens_whole_and_time_spent_down_counts() {
    for bytes in [&saved_example(), &include_bytes!("fixtures/state-v1")[..]] {
        assert_eq!(reopened(bytes, START), (3, 3, 2 * DAY, Some(3 * DAY)));
        assert_eq!(reopened(bytes, START + 12 * HOUR), (8, 3, 36 * HOUR, Some(60 * HOUR)));
        assert_eq!(reopened(bytes, START - 30 * DAY), (3, 3, 2 * DAY, Some(3 * DAY)), "the clock was set back");
    }
}

#[test]
fn any_cut_or_flipped_byte_is_found() {
    let (bytes, (store, _gauges)) = (saved_example(), two_rules());
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1;
        assert_eq!(
            [&flipped[..], &bytes[..at]].map(|bad| restore(&store, bad, START)),
            [Err(Unreadable::Corrupt), Err(Unreadable::Corrupt)]
        );
    }
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A store on a Redis of its own, which takes its time from the caller.
fn on_redis() -> (Server, Store) {
    // An address of this process's own, so that the port is free.
    let [_, _, high, low] = std::process::id().to_be_bytes();
    let host = format!("127.77.{high}.{}", low.max(1));
    let mut command = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.args(["--bind", &host, "--port", "16379", "--save", "", "--protected-mode", "no"]);
    let server = Server(command.stdout(Stdio::null()).spawn().unwrap());
    let text = format!(
        "rule.a.limit = '1/s'\nstore = {{ redis = 'redis://{host}:16379', timeout = '30s', on_error = 'refuse' }}"
    );
    let Location::Redis(config) = Origin::Text(text).load_policy().unwrap().store.location else { panic!("no Redis") };
    let store = Store::shared(&config, Clock::start()).unwrap();
    store.redis.as_ref().unwrap().use_callers_clock();
    assert!((0..300).any(|_| {
        thread::sleep(Duration::from_millis(100));
        store.health().0
    }));
    (server, store)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_script_and_the_tables_agree_on_random_histories() {
    let (_server, redis) = on_redis();
    let memory = Store::default();
    // Each pair is one rule's numbers before and after a change. Redis expires keys by its own clock,
    // so all of them keep a key for longer than this test takes.
    let fixed = |rate: &str| Meter::Bucket(Bucket::fixed_window(rate.parse().unwrap()));
    let window = |count, period| Meter::Window(Window { count, period });
    let rules = [
        [bucket("7/day", 7, 1), bucket("11/day", 4, 1)],
        [bucket("10/day", 10, 5), bucket("10/day", 10, 1)],
        [bucket("3/365day", 3, 1), bucket("6/365day", 6, 1)],
        [fixed("9/day"), fixed("4/2day")],
        [bucket("5/day", 5, 1), window(5, 3 * DAY)],
        [window(6, DAY), window(4, 2 * DAY)],
        [window(100, 30 * DAY), window(70, 30 * DAY)],
    ];
    let mut seen = std::collections::BTreeSet::new();
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let tables = || {
            rules.iter().enumerate().map(|(index, [a, b])| {
                Arc::new(Table::new(&format!("{seed}-{index}"), "test", 100)).configure(100, &[("a", *a), ("b", *b)])
            })
        };
        let (in_memory, in_redis): (Vec<_>, Vec<_>) = (tables().collect(), tables().collect());
        let (mut hours, mut tier) = (0, 0);
        for step in 0..300 {
            // Never in the last half of an hour, so no window is about to end.
            hours += random.choice([0, 0, 0, 1, 1, 2, 30]).unwrap();
            let now = START + hours * HOUR + step * (SECOND + 7);
            tier ^= usize::from(random.u8(..60) == 0);
            let terms = Terms { may_pass: true, may_hold: random.u8(..10) > 0 };
            let asks: Vec<_> = (0..rules.len())
                .map(|rule| {
                    let modes = [
                        Mode::Take { max_wait: 0 },
                        Mode::Take { max_wait: if rule < 2 { DAY / 2 } else { 0 } },
                        Mode::Fit { reserved: random.u64(..5) },
                        Mode::Prepaid,
                    ];
                    (
                        random.u8(..3),
                        rule,
                        random.u64(..2),
                        random.u64(1..4),
                        random.choice(modes).unwrap(),
                        random.u8(..8),
                    )
                })
                .filter(|ask| ask.0 == 0)
                .collect();
            let mut results = Vec::new();
            for (store, gauges) in [(&memory, &in_memory), (&redis, &in_redis)] {
                let charges: Vec<_> = asks
                    .iter()
                    .map(|&(_, rule, key, cost, mode, odd)| Charge {
                        mode,
                        ban_for: if odd == 0 { 5 * HOUR } else { 0 },
                        dry_run: odd == 1,
                        ..charge(&gauges[rule][tier], key, cost)
                    })
                    .collect();
                let rulings = store.decide(&charges, terms, now).await.unwrap();
                for charge in charges.iter().filter(|charge| matches!(charge.mode, Mode::Fit { reserved: 0 })) {
                    if let Some(settled) = store.settle(charge.gauge, charge.key, charge.cost * charge.cost, now, ()) {
                        settled.await.unwrap();
                    }
                }
                for charge in charges.iter().filter(|charge| charge.mode == Mode::Prepaid && charge.cost == 1) {
                    if let Some(refunded) = store.refund(charge.gauge, charge.key, 1, now - HOUR / 2, now) {
                        refunded.await.unwrap();
                    }
                }
                let balances = charges.iter().map(|charge| store.balance(charge.gauge, charge.key, now));
                let outcomes = rulings
                    .iter()
                    .zip(balances)
                    .map(|(ruling, left)| ((ruling.standing, left.remaining), [ruling.wait, left.reset, left.banned]));
                results.push(outcomes.collect::<Vec<_>>());
            }
            for (ours, theirs) in results[0].iter().zip(&results[1]) {
                // Lua restates a fraction of a token in doubles, which can round a microsecond differently.
                let times_agree = ours.1.iter().zip(theirs.1).all(|(ours, theirs)| ours.abs_diff(theirs) < 20);
                assert!(ours.0 == theirs.0 && times_agree, "seed {seed}, step {step}: {asks:?}\n{results:?}");
                seen.insert(ours.0.0);
            }
        }
    }
    assert_eq!(seen.len(), 5, "the histories reach every standing");
}
