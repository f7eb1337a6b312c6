//! The state file.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use crate::support::*;

fn exhausted(app: &App) -> Proxy {
    let proxy = Proxy::before(app, &format!("store.file = 'state'; {ADMIN}; rule.a.limit = '5/day'"));
    assert_eq!(proxy.passes(9, "GET /"), 5);
    proxy
}

fn fails_to_start(folder: &std::path::Path, cause: &str) {
    let output = penstock(folder).output().unwrap();
    assert!(output.status.code() == Some(1), "{}", both_outputs(&output));
    assert!(both_outputs(&output).contains(cause), "{}", both_outputs(&output));
}

#[test]
fn counts_and_bans_outlive_a_restart_by_default() {
    let (app, port) = (App::start(), free_port());
    let proxy = Proxy::start(&format!(
        "listen = '{}'; upstream = '{}'; {ADMIN}; rule.a = {{ limit = '5/day', key = 'bearer' }}",
        local(port),
        app.address
    ));
    let request = "GET /\nAuthorization: Bearer hunter2";
    assert_eq!(proxy.passes(9, request), 5);
    proxy.api("ban", r#"{"address": "127.0.0.2", "for": "1h"}"#);
    let proxy = Proxy::in_folder(proxy.stop(Signal::TERM));
    assert_eq!([proxy.status(request), proxy.status_from(2, "GET /"), proxy.status("GET /")], [429, 429, 200]);
    let file = proxy.path(&format!("state-{port}"));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!String::from_utf8_lossy(&fs::read(file).unwrap()).contains("hunter2"));
}

#[test]
fn a_crash_loses_only_what_came_after_the_last_save() {
    let app = App::start();
    let proxy = exhausted(&app);
    // The second save from now began after the requests.
    for client in [2, 3] {
        let before = fs::read(proxy.path("state")).ok();
        proxy.status_from(client, "GET /");
        eventually("it saves by itself", || fs::read(proxy.path("state")).ok() != before);
    }
    assert_eq!(Proxy::in_folder(proxy.stop(Signal::KILL)).status("GET /"), 429);
}

/// The `crashes` benchmark does this a hundred times, with a million keys, and measures what is lost.
#[test]
fn the_files_open_after_a_crash_under_load_and_have_all_that_was_saved() {
    let crashes = at_once(2, |lane| {
        let mut random = fastrand::Rng::with_seed(lane as u64);
        let mut crashes = Crashes::new(50_000);
        [false, true, false, true].map(|in_a_rewrite| {
            crashes.crash(in_a_rewrite, |proxy| {
                // The second save from now has some of the load.
                for _ in 0..2 {
                    let length = || fs::metadata(proxy.path("state.journal")).map_or(0, |file| file.len());
                    let before = length();
                    eventually("it saves", || length() > before);
                }
                pause(random.u64(..1000));
            })
        })
    });
    for crash in crashes.iter().flatten() {
        assert!(crash.kept > 0, "all of the last {:?} is lost", crash.oldest_lost);
    }
    assert!(crashes.iter().flatten().any(|crash| crash.was_in_a_rewrite));
}

#[test]
fn status_lists_the_rules_bans_after_a_restart_and_says_that_there_is_a_file() {
    let app = App::start();
    let proxy = Proxy::before(
        &app,
        &format!("store.file = 'state'; {ADMIN}; rule.a = {{ limit = '1/day', ban_for = '2day' }}"),
    );
    assert_eq!(proxy.passes(2, "GET /"), 1);
    let proxy = Proxy::in_folder(proxy.stop(Signal::TERM));
    let status = proxy.api("status", "").json();
    assert_eq!(status["store"], "file");
    let listed = &status["rules"][0]["most_refused"][0];
    assert_eq!(listed["key"], "593ab0a3def091b0");
    assert!(listed["banned_for"].as_u64().unwrap() > 86_400);
    assert_eq!(proxy.status("GET /"), 429);
    assert_eq!(proxy.api("status", "").json()["rules"][0]["most_refused"][0]["key"], "127.0.0.1");
}

#[test]
fn a_damaged_file_is_set_aside_and_serving_goes_on() {
    let app = App::start();
    let folder = exhausted(&app).stop(Signal::TERM);
    let mut damaged = fs::read(folder.path().join("state")).unwrap();
    damaged.pop();
    fs::write(folder.path().join("state"), &damaged).unwrap();
    let proxy = Proxy::in_folder(folder);
    assert!(proxy.status("GET /") == 200);
    assert!(proxy.process.output().contains("is corrupt"));
    let aside = fs::read_dir(proxy.folder.path())
        .unwrap()
        .flatten()
        .find(|file| file.file_name().to_string_lossy().contains("corrupt"));
    assert_eq!(fs::read(aside.unwrap().path()).unwrap(), damaged);
}

#[test]
fn a_newer_file_is_left_untouched() {
    let folder = folder_with(&format!("upstream = 'app:80'; store.file = 'state'; {NO_LIMIT}"));
    let mut newer = b"PENSTOCK\x03\0\0\0whatever comes".to_vec();
    newer.extend(crc32fast::hash(&newer).to_le_bytes());
    fs::write(folder.path().join("state"), &newer).unwrap();
    fails_to_start(folder.path(), "a newer Penstock wrote it");
    assert_eq!(fs::read(folder.path().join("state")).unwrap(), newer);
}

#[test]
fn a_file_that_cannot_be_had_is_an_error_if_named_and_a_warning_if_not() {
    let app = App::start();
    fails_to_start(exhausted(&app).folder.path(), "another Penstock");
    // Not even root can write there.
    fails_to_start(
        folder_with(&format!("upstream = 'app:80'; store.file = '/proc/state'; {NO_LIMIT}")).path(),
        "cannot keep state",
    );
    let folder = folder_with(&format!("upstream = '{}'; {NO_LIMIT}", app.address));
    let proxy = Proxy::launch(penstock(folder.path()).env("STATE_DIRECTORY", "/proc"), folder);
    assert!(proxy.status("GET /") == 200);
    assert!(proxy.process.output().contains("will not outlive a restart"));
}

#[test]
fn a_full_disk_keeps_the_old_file() {
    let app = App::start();
    let proxy = Proxy::in_folder(exhausted(&app).stop(Signal::TERM));
    symlink("/dev/full", proxy.path("state.new")).unwrap();
    // A second link to the old file shows what became of it, even if a later save has replaced it.
    fs::hard_link(proxy.path("state"), proxy.path("old")).unwrap();
    let good = fs::read(proxy.path("old")).unwrap();
    assert_eq!(proxy.status_from(2, "GET /"), 200);
    proxy.process.wait_for("No space left");
    assert_eq!(fs::read(proxy.path("old")).unwrap(), good);
    assert_eq!(proxy.metric("store_errors_total"), 1.0);
    proxy.process.wait_for("works again");
    assert_ne!(fs::read(proxy.path("state")).unwrap(), good);
}

#[test]
fn saves_that_keep_failing_leave_the_old_file_in_place() {
    let app = App::start();
    let proxy = Proxy::in_folder(exhausted(&app).stop(Signal::TERM));
    // No save can make its file while a folder has that name, and none removes a folder.
    fs::create_dir(proxy.path("state.new")).unwrap();
    let good = fs::read(proxy.path("state")).unwrap();
    assert_eq!(proxy.status_from(2, "GET /"), 200);
    proxy.process.wait_for("the last good file stays");
    assert_eq!(proxy.metric("store_up"), 0.0);
    let folder = proxy.stop(Signal::TERM);
    assert_eq!(fs::read(folder.path().join("state")).unwrap(), good);
}

#[test]
#[ignore = "needs faketime"]
fn a_step_of_the_wall_clock_changes_nothing() {
    let app = App::start();
    let folder = folder_with(&format!("upstream = '{}'; rule.a.limit = '1/30min'", app.address));
    let mut command = crate::peers::with_fake_clock(folder.path(), "+0");
    let proxy = Proxy::launch(&mut command, folder);
    assert_eq!(proxy.status("GET /"), 200);
    for (client, hours) in [(2, 1), (3, -1)] {
        fs::write(proxy.path("clock"), format!("{hours:+}h")).unwrap();
        assert!((1500..=1800).contains(&proxy.ask("GET /").number("retry-after")));
        // The log's timestamps are the wall clock's, which shows that it did step.
        assert_eq!([(); 2].map(|()| proxy.status_from(client, "GET /")), [200, 429]);
        let key = format!("key=127.0.0.{client}");
        proxy.process.wait_for(&key);
        let log = proxy.process.output();
        let logged: jiff::Timestamp =
            log.lines().find(|line| line.contains(&key)).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!((logged.as_second() - jiff::Timestamp::now().as_second() - 3600 * hours).abs() < 600);
    }
}

#[test]
#[ignore = "needs faketime"]
fn days_the_access_log_and_the_file_follow_a_step_of_the_wall_clock() {
    let app = App::start();
    let folder = folder_with(&format!(
        "upstream = '{}'; log = {{ access = 'access', format = 'json' }}; store.file = 'state'; \
         rule.day = {{ limit = '1/day', algorithm = 'fixed-window', match.path = '/day' }}; \
         rule.ban = {{ limit = '1/min', ban_for = '1h', match.path = '/ban' }}",
        app.address
    ));
    // The clock is first set to about noon, and then to six in the evening.
    // A minute more keeps the log's hour clear of rounding.
    let to_noon = 43_260 - jiff::Timestamp::now().as_second() % 86_400;
    let later = format!("{:+}", to_noon + 6 * 3600);
    let proxy = Proxy::launch(&mut crate::peers::with_fake_clock(folder.path(), &format!("{to_noon:+}")), folder);
    assert_eq!(proxy.passes(2, "GET /day"), 1);
    fs::write(proxy.path("next"), &later).and_then(|()| fs::rename(proxy.path("next"), proxy.path("clock"))).unwrap();
    eventually("the day ends at the new midnight", || {
        (21_000..=21_601).contains(&proxy.ask("GET /day").number("retry-after"))
    });
    assert_eq!(proxy.passes(2, "GET /ban"), 1);

    let folder = proxy.stop(Signal::TERM);
    let log = fs::read_to_string(folder.path().join("access")).unwrap();
    assert!(log.lines().last().unwrap().contains("T18:0"), "{log}");
    let proxy = Proxy::launch(&mut crate::peers::with_fake_clock(folder.path(), &later), folder);
    assert!((3000..=3600).contains(&proxy.ask("GET /ban").number("retry-after")));
    assert_eq!(proxy.status("GET /day"), 429);
}

#[test]
fn sleep_counts_as_time_and_a_restart_after_it_keeps_fresh_bans() {
    let app = App::start();
    let folder = folder_with(&format!(
        "upstream = '{}'; store.file = 'state'; rule.a = {{ limit = '1/30min', ban_for = '3h' }}",
        app.address
    ));
    let library = folder.path().join("sleep.so");
    run(command("rustc --edition 2024 --crate-type cdylib -o").arg(&library).arg(source("tests/it/fixtures/sleep.rs")));
    let start = |folder: tempfile::TempDir| Proxy::launch(penstock(folder.path()).env("LD_PRELOAD", &library), folder);
    let minutes_left =
        |proxy: &Proxy, client| connect_from(client, proxy.address).ask("GET /").number("retry-after") / 60;

    let proxy = start(folder);
    assert_eq!(proxy.passes(2, "GET /"), 1);
    fs::write(proxy.path("asleep"), "").unwrap();
    eventually("two of the three hours have passed", || (50..=60).contains(&minutes_left(&proxy, 1)));
    assert_eq!([(); 2].map(|()| proxy.status_from(2, "GET /")), [200, 429]);
    let proxy = start(proxy.stop(Signal::TERM));
    assert!((50..=60).contains(&minutes_left(&proxy, 1)));
    assert!((170..=180).contains(&minutes_left(&proxy, 2)));
}
