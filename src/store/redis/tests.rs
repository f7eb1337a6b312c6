//! `decide.lua` against its twin in Rust, on a real Redis.

use std::{
    collections::HashSet,
    process::{Child, Command, Stdio},
    time::Duration,
};

use fastrand::Rng;

use super::{connection::RedisConnection, *};
use crate::{
    algorithm::{Bucket, DAY, HOUR, MINUTE, Meter, Window},
    config::{Location, Origin},
    store::{
        Balance, Store,
        tests::{START, bucket, charge},
    },
};

/// The shipped script, behind lines that answer its `TIME` from a key, so that days pass in a moment.
const SCRIPT_ON_A_SET_CLOCK: &str = concat!(
    "local real = redis
     local redis = { call = function(name, ...)
       if name == 'TIME' then return { 0, real.call('GET', 'now') } end
       return real.call(name, ...)
     end }\n",
    include_str!("decide.lua")
);

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A store on a Redis of its own, and the connection on which to set its clock. Nothing probes it.
async fn store_on_redis() -> (Server, Store, Arc<RedisConnection>) {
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
    let connect = async {
        loop {
            match RedisConnection::open(&config).await {
                Ok(connection) => return Arc::new(connection),
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    let connection = tokio::time::timeout(Duration::from_secs(60), connect).await.unwrap();
    let bans = Arc::<Bans>::default();
    let session = Session::new(config, SCRIPT_ON_A_SET_CLOCK, Clock::start(), bans.clone());
    session.connection.store(Some(connection.clone()));
    let redis = Redis { session: session.into(), thread: SessionThread::start().unwrap() };
    (server, Store::new(redis, bans), connection)
}

/// For each rule, a handle for its numbers before a change and one for those after.
///
/// Redis expires keys by its real clock, so all of them keep a key for longer than this test takes.
fn tables(seed: u64) -> Vec<[TableHandle; 2]> {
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
    let handles = |(rule, [before, after]): (usize, [Meter; 2])| {
        let table = Arc::new(Table::new(&format!("{seed}-{rule}"), "test", 100));
        [TableHandle::new(&table, "a", before), TableHandle::new(&table, "b", after)]
    };
    rules.into_iter().enumerate().map(handles).collect()
}

/// One request's charges. The same generator gives the same charges on other tables.
fn random_charges<'a>(random: &mut Rng, tables: &'a [[TableHandle; 2]], tier: usize) -> Vec<Charge<'a>> {
    let mut charges = Vec::new();
    for (rule, handles) in tables.iter().enumerate() {
        if random.u8(..3) > 0 {
            continue;
        }
        let modes = [
            Mode::Take { max_wait: Span::ZERO },
            Mode::Take { max_wait: if rule < 2 { 12 * HOUR } else { Span::ZERO } },
            Mode::Fit { reserved: random.u64(..5) },
            Mode::Prepaid,
        ];
        let odd = random.u8(..8);
        charges.push(Charge {
            mode: random.choice(modes).unwrap(),
            ban_for: (odd == 0).then_some(5 * HOUR),
            dry_run: odd == 1,
            ..charge(&handles[tier], random.u64(..2), random.u64(1..4))
        });
    }
    charges
}

/// Decides a request, settles or refunds some of its charges, and gives each result and balance.
async fn play(store: &Store, charges: &[Charge<'_>], terms: Terms, now: Timestamp) -> Vec<(CheckResult, Balance)> {
    let results = store.decide(charges, terms, now).await.unwrap();
    for charge in charges {
        let adjustment = match charge.mode {
            Mode::Fit { reserved: 0 } => Adjustment::Settle { cost: charge.cost * charge.cost },
            Mode::Prepaid if charge.cost == 1 => Adjustment::Refund { cost: 1, charged: now - 30 * MINUTE },
            _ => continue,
        };
        if let Some(task) = store.adjust(charge.handle, charge.key, adjustment, now, ()) {
            task.await.unwrap();
        }
    }
    results.into_iter().zip(charges.iter().map(|charge| store.balance(charge.handle, charge.key, now))).collect()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_script_and_the_tables_agree_on_random_histories() {
    let (_server, redis, connection) = store_on_redis().await;
    let memory = Store::in_memory();
    let mut seen = HashSet::new();
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let [in_memory, in_redis] = [tables(seed), tables(seed)];
        let mut hours = 0;
        let mut tier = 0;
        for step in 0..300 {
            // Never in the last half of an hour, so no window is about to end.
            hours += random.choice([0, 0, 0, 1, 1, 2, 30]).unwrap();
            let now = START + hours * HOUR + step * Span::from_micros(1_000_007);
            connection.query::<()>(redis::cmd("SET").arg("now").arg(now.as_micros())).await.unwrap();
            if random.u8(..60) == 0 {
                tier = 1 - tier;
            }
            let terms = Terms { may_pass: true, may_hold: random.u8(..10) > 0 };
            let ours = play(&memory, &random_charges(&mut random.clone(), &in_memory, tier), terms, now).await;
            let theirs = play(&redis, &random_charges(&mut random, &in_redis, tier), terms, now).await;

            let context = format!("seed {seed}, step {step}:\n{ours:?}\n{theirs:?}");
            assert_eq!(ours.len(), theirs.len(), "{context}");
            for (ours, theirs) in ours.into_iter().zip(theirs) {
                assert_eq!(ours.0.status, theirs.0.status, "{context}");
                assert_eq!(ours.1.remaining, theirs.1.remaining, "{context}");
                let spans = |(result, left): (CheckResult, Balance)| {
                    [result.wait, left.reset, left.banned.unwrap_or_default()].map(Span::as_micros)
                };
                // Lua restates a fraction of a token in doubles, which can round a microsecond differently.
                assert!(spans(ours).into_iter().zip(spans(theirs)).all(|(a, b)| a.abs_diff(b) < 20), "{context}");
                seen.insert(ours.0.status);
            }
        }
    }
    assert_eq!(seen, HashSet::from(layout::STATUSES), "the histories reach every status");
}

/// Stored state is found by these, so they may never change.
#[test]
fn key_names_are_stable() {
    let table = Table::new("login", "default ip", 1);
    assert_eq!(layout::key_name("p", &table, Key(0x5633_e87d_d315_2a5b)), "p:v1:{5633e87dd3152a5b}:login:afe9ce3a");
    assert_eq!(layout::bans_name("p"), "p:v1:bans");
}
