//! What release 0.1.0 stored refuses the same keys, of every kind.
//!
//! Its binary wrote the fixtures. The state file is from a clock set to 2099, so no time has passed since.

use std::fs;

use crate::{sharing::store, support::*};

fn fixture(name: &str) -> std::path::PathBuf {
    source("tests/it/fixtures/0.1.0").join(name)
}

fn folder(app: &App, store: &str) -> tempfile::TempDir {
    folder_with(&format!(
        "upstream = '{}'; {store}; {}",
        app.address,
        fs::read_to_string(fixture("penstock.toml")).unwrap()
    ))
}

#[track_caller]
fn assert_all_get(proxy: &Proxy, status: u16) {
    for request in fs::read_to_string(fixture("requests")).unwrap().lines() {
        assert_eq!(proxy.status(&request.replace('|', "\n")), status, "{request}");
    }
}

#[test]
fn its_state_file_refuses_the_same_keys_before_and_after_it_is_rewritten() {
    let app = App::start();
    let fresh = Proxy::in_folder(folder(&app, "store.file = false"));
    assert_all_get(&fresh, 200);

    let mut folder = folder(&app, "store.file = 'state'");
    fs::copy(fixture("state"), folder.path().join("state")).unwrap();
    for version in [1, 3] {
        assert_eq!(fs::read(folder.path().join("state")).unwrap()[8], version);
        let proxy = Proxy::in_folder(folder);
        assert_all_get(&proxy, 429);
        folder = proxy.stop(Signal::TERM);
    }
}

/// The fixture has Redis's time, then each ban and its end, and each key and its value in hexadecimal.
#[test]
#[ignore = "needs redis-server"]
fn its_keys_in_redis_refuse_the_same_keys() {
    let (app, redis) = (App::start(), Redis::start());
    let text = fs::read_to_string(fixture("redis")).unwrap();
    let mut lines = text.lines();
    let since = jiff::Timestamp::now().as_microsecond() as f64 - lines.next().unwrap().parse::<f64>().unwrap();
    for (name, value) in lines.map(|line| line.split_once(' ').unwrap()) {
        if !name.starts_with("penstock") {
            redis.ask::<()>(&format!("ZADD penstock:v1:bans {} {name}", value.parse::<f64>().unwrap() + since));
            continue;
        }
        // Its times are moved on to now.
        let mut numbers: Vec<f64> =
            hex::decode(value).unwrap().as_chunks().0.iter().map(|&bytes| f64::from_be_bytes(bytes)).collect();
        let is_window = numbers[3] == 0.0;
        for (index, number) in numbers.iter_mut().enumerate() {
            if *number > 0.0 && (index < 2 || (is_window && index % 2 == 0 && index != 4)) {
                *number += since;
            }
        }
        let bytes: Vec<u8> = numbers.into_iter().flat_map(f64::to_be_bytes).collect();
        ::redis::cmd("SET").arg(name).arg(bytes).exec(&mut ::redis::Client::open(redis.url()).unwrap()).unwrap();
    }
    let proxy = Proxy::in_folder(folder(&app, &format!("{}; {ADMIN}", store(&redis.url()))));
    eventually("it has the bans", || proxy.api("status", "").json()["bans"].as_array().unwrap().len() == 1);
    assert_all_get(&proxy, 429);
}
