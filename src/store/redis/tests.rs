//! `decide.lua` against its twin in Rust, on a real Redis.

use std::{
    collections::HashSet,
    process::{Child, Command, Stdio},
    time::Duration,
};

use fastrand::Rng;

use super::{
    connection::Connection,
    server::{Server, Servers},
    *,
};
use crate::{
    algorithm::{Bucket, DAY, HOUR, MINUTE, Meter, SECOND, Window},
    config::{Location, Origin},
    store::{
        Balance, CheckResult, CheckStatus, Mode, Store,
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

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A store on a Redis of its own, and its session. Nothing probes it.
async fn store_on_redis(test: u8) -> (Process, Store, Arc<Session>) {
    // An address of this process's and test's own, so that the port is free.
    let [_, _, high, low] = std::process::id().to_be_bytes();
    let host = format!("127.{test}.{high}.{}", low.max(1));
    let mut command = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.args(["--bind", &host, "--port", "16379", "--save", "", "--protected-mode", "no"]);
    let process = Process(command.stdout(Stdio::null()).spawn().unwrap());
    let text = format!(
        "rule.a.limit = '1/s'\nstore = {{ redis = 'redis://{host}:16379', timeout = '30s', on_error = 'local' }}"
    );
    let Location::Redis(config) = Origin::Text(text).load_policy().unwrap().store.location else { panic!("no Redis") };
    let connect = async {
        loop {
            match Connection::to_server(&config, &config.nodes[0]).await {
                Ok(connection) => return Arc::new(connection),
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    let connection = tokio::time::timeout(Duration::from_secs(60), connect).await.unwrap();
    let server = Server::new(config.nodes[0].clone());
    server.connection.store(Some(connection));
    let session =
        Arc::new(Session::new(*config, SCRIPT_ON_A_SET_CLOCK, Clock::start(), Tables::default(), Arc::default()));
    session.servers.store(Servers { ranges: vec![(0..=layout::SLOTS - 1, server.into())] }.into());
    let set_sync = SetSync::new(session.clone(), Sets::default(), Arc::default()).into();
    let redis = Redis { session: session.clone(), set_sync, thread: RedisThread::start().unwrap() };
    let store = Store::new(redis, session.tables.clone(), session.bans.clone(), Sets::default(), Arc::default());
    store.note_changes();
    (process, store, session)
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
            Mode::TakeAll { max_wait: if rule < 2 { HOUR } else { Span::ZERO } },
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
async fn play(
    store: &Store,
    charges: &[Charge<'_>],
    terms: Terms,
    is_up: bool,
    now: Timestamp,
) -> Vec<(CheckResult, Balance)> {
    let results = store.decide(charges, terms, now, &|| Box::new(|_| {})).await.unwrap();
    for (charge, result) in charges.iter().zip(&results) {
        let adjustment = match charge.mode {
            Mode::Fit { reserved: 0 } if is_up || result.status == CheckStatus::Pass => {
                Adjustment::Settle { cost: charge.cost * charge.cost }
            }
            Mode::Prepaid if is_up && charge.cost == 1 => Adjustment::Refund { cost: 1, charged: now - 30 * MINUTE },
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
async fn the_script_and_the_tables_agree_on_random_histories_with_outages() {
    let (_process, redis, session) = store_on_redis(77).await;
    let server = session.server_of(Key(0)).unwrap();
    let connection = server.connection.load_full().unwrap();
    let memory = Store::in_memory();
    let mut seen = HashSet::new();
    for seed in 0..30 {
        let mut random = Rng::with_seed(seed);
        let has_outages = seed % 2 == 1;
        let [mut in_memory, mut in_redis] = [tables(seed), tables(seed)];
        if has_outages {
            // In the last, requests share entries. One that is added later gets its own, which is more exact.
            in_memory.pop();
            in_redis.pop();
        }
        redis.set_tables(in_redis.iter().map(|[handle, _]| handle.table.clone()).collect(), START);
        server.connection.store(Some(connection.clone()));
        let mut hours = 0;
        let mut tier = 0;
        for step in 0..300 {
            // Never in the last half of an hour, so no window is about to end.
            hours += random.choice([0, 0, 0, 1, 1, 2, 30]).unwrap();
            let now = START + hours * HOUR + step * Span::from_micros(1_000_007);
            connection.query::<()>(redis::cmd("SET").arg("now").arg(now.as_micros())).await.unwrap();
            if !has_outages && random.u8(..60) == 0 {
                tier = 1 - tier;
            }
            // With one node, an outage changes nothing, if all that it counted meanwhile reaches Redis once.
            // The exceptions are left out: a refund of what Redis charged, and the fraction of a token at a debt's ceiling.
            if has_outages && random.u8(..10) == 0 {
                server.connection.store((!server.is_up()).then(|| connection.clone()));
            }
            let terms = Terms { may_pass: true, may_hold: random.u8(..10) > 0 };
            let ours =
                play(&memory, &random_charges(&mut random.clone(), &in_memory, tier), terms, server.is_up(), now).await;
            let theirs = play(&redis, &random_charges(&mut random, &in_redis, tier), terms, server.is_up(), now).await;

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

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_script_adds_what_two_nodes_counted_apart_as_the_tables_do() {
    let (_process, redis, session) = store_on_redis(78).await;
    let server = session.server_of(Key(0)).unwrap();
    let connection = server.connection.load_full().unwrap();
    let terms = Terms { may_pass: true, may_hold: true };
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let meter = [bucket("300/day", 300, 1), Meter::Window(Window { count: 64, period: DAY })][seed as usize % 2];
        let nodes = [(); 2].map(|()| TableHandle::new(&Arc::new(Table::new(&seed.to_string(), "test", 9)), "", meter));
        redis.set_tables(nodes.iter().map(|node| node.table.clone()).collect(), START);
        server.connection.store(None);
        let mut now = START;
        for _ in 0..random.usize(1..200) {
            now += random.u64(1..60) * SECOND;
            let charges = [charge(&nodes[random.usize(..2)], 1, 1)];
            redis.decide(&charges, terms, now, &|| Box::new(|_| {})).await.unwrap();
        }
        let record = |node: &TableHandle| {
            node.with_key(Key(1), now, |entry, shard| entry.read(shard, now, |record, _| record.clone()))
        };
        let mut expected = record(&nodes[0]);
        expected.merge(record(&nodes[1]), u64::MAX, &meter, now);

        server.connection.store(Some(connection.clone()));
        connection.query::<()>(redis::cmd("SET").arg("now").arg(now.as_micros())).await.unwrap();
        for node in [&nodes[0], &nodes[1], &nodes[0]] {
            let Charge { handle, key, cost, .. } = charge(node, 1, 0);
            call::run(&session, Operation::Merge, handle, key, cost, now).await.unwrap();
        }
        assert_eq!(record(&nodes[0]).usage, expected.usage, "seed {seed}");
    }
}

#[test]
fn every_slot_has_a_marker() {
    let slots: HashSet<u16> = (0..1_000_000).map(|tag: u32| layout::slot_of(&tag.to_string())).collect();
    assert_eq!(slots.len(), usize::from(layout::SLOTS));
    assert_eq!(layout::slot_of("123456789"), 12_739, "the example in the cluster specification");
}

/// Stored state is found by these, so they may never change.
#[test]
fn key_names_are_stable() {
    let table = Table::new("login", "default ip", 1);
    assert_eq!(layout::key_name("p", &table, Key(0x5633_e87d_d315_2a5b)), "p:v1:{5633e87dd3152a5b}:login:afe9ce3a");
    assert_eq!(layout::bans_name("p"), "p:v1:bans");
}
