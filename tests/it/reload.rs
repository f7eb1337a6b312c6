//! Changing the configuration of a running proxy.

use std::{
    fs,
    os::unix::fs::symlink,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::support::*;

#[test]
fn a_change_applies_however_the_file_is_saved_and_a_bad_one_changes_nothing() {
    let app = App::start();
    let config = |path| {
        format!("upstream = '{}'; {ADMIN}; rule.{path} = {{ deny = true, match.path = '/{path}' }}", app.address)
    };
    let proxy = Proxy::start(&config("a"));
    let (file, other) = (proxy.path("penstock.toml"), proxy.path("other"));
    let denied = |path| eventually(path, || proxy.status(&format!("GET /{path}")) == 403);

    fs::write(&file, whole(&config("b"))).unwrap();
    denied("b");
    fs::write(&other, whole(&config("c"))).and_then(|()| fs::rename(&other, &file)).unwrap();
    denied("c");
    fs::write(proxy.path("target"), whole(&config("d"))).unwrap();
    symlink("target", &other).and_then(|()| fs::rename(&other, &file)).unwrap();
    denied("d");
    proxy.process.wait_for("rule d added");
    proxy.process.wait_for("rule c removed");

    for (count, bad) in [(1, ""), (2, &whole(&config("e"))[..60])] {
        fs::write(&file, bad).unwrap();
        eventually("it is rejected", || proxy.process.output().matches("the old one stays").count() >= count);
        assert_eq!((proxy.status("GET /d"), proxy.metric("last_reload_successful")), (403, 0.0));
    }
}

#[test]
fn a_list_that_the_file_names_is_watched_too() {
    let app = App::start();
    let folder =
        folder_with(&format!("upstream = '{}'; rule.a = {{ deny = true, match.ip = 'file:list' }}", app.address));
    fs::write(folder.path().join("list"), "").unwrap();
    let proxy = Proxy::in_folder(folder);
    assert_eq!(proxy.status("GET /"), 200);
    fs::write(proxy.path("list"), "127.0.0.1\n").unwrap();
    proxy.process.wait_for("rule a changed");
    assert_eq!(proxy.status("GET /"), 403);
}

#[test]
fn a_new_upstream_takes_over_while_places_carry_on_and_listeners_wait_for_a_restart() {
    let (old, new) = (App::start(), App::start());
    let proxy = Proxy::before(&old, "rule.a.concurrency = 1");
    let mut wire = connect(proxy.address);
    wire.send("GET /?gate");
    old.wait_for_running(1);
    proxy.reload(&format!("listen = '{}'; upstream = '{}'; rule.a.concurrency = 1", local(free_port()), new.address));
    assert!(proxy.process.output().contains("`listen` needs a restart"));
    assert_eq!(proxy.status("GET /"), 429);
    old.open_gate();
    assert_eq!([wire.read().status(), wire.ask("GET /").status()], [200; 2]);
    assert_eq!(new.requests().len(), 1);
}

#[test]
fn a_hundred_reloads_under_load_fail_nothing_and_free_nothing() {
    let app = App::start();
    let config = |round: usize| {
        let mut rules = [
            "rule.a = { limit = '50/day', match.path = '/limited' }".into(),
            format!("rule.b.limit = '{}/s'", 1_000_000 + round),
        ];
        rules.rotate_left(round % 2);
        format!("upstream = '{}'; {}", app.address, rules.join("; "))
    };
    let (proxy, done) = (Proxy::start(&config(0)), AtomicBool::new(false));
    let passed = at_once(4, |role| {
        if role == 0 {
            let reloads = std::panic::catch_unwind(|| (1..=100).for_each(|round| proxy.reload(&config(round))));
            done.store(true, SeqCst);
            return reloads.map(|()| 0).unwrap();
        }
        let (mut wire, mut passed) = (connect(proxy.address), 0);
        while !done.load(SeqCst) {
            assert_eq!(wire.ask("GET /").status(), 200);
            passed += usize::from(wire.ask("GET /limited").status() == 200);
            pause(5);
        }
        passed
    });
    assert_eq!(passed.iter().sum::<usize>(), 50);
}
