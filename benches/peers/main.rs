//! Penstock beside nginx, HAProxy, Traefik and GoAccess, and beside itself.
//!
//! `cargo bench --bench peers` runs every row, and `-- WORD...` those named. `docs/performance.md`
//! has the method.

#![allow(clippy::unwrap_used)]

mod floods;
mod instructions;
mod lab;
mod memory;
mod others;
mod overload;
mod requests;
mod state;
mod streams;
#[expect(unused, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use lab::Lab;

type Row = fn(&Lab);

const ROWS: [(&str, Row); 38] = [
    ("forwarded", requests::forwarded),
    ("refused", requests::refused),
    ("instructions", instructions::per_request),
    ("latency", requests::latency),
    ("tls", requests::tls),
    ("http2", requests::http2),
    ("large", requests::large),
    ("upload", requests::upload),
    ("paths", requests::paths),
    ("connect", requests::connect),
    ("log", requests::log),
    ("rules", requests::rules),
    ("keys", requests::keys),
    ("scraped", requests::scraped),
    ("other-binary", requests::other_binary),
    ("key-memory", memory::per_key),
    ("full-table", memory::full_table),
    ("idle", memory::idle),
    ("stalled", memory::stalled),
    ("floods", floods::floods),
    ("heavy-use", floods::heavy_use),
    ("counted", floods::counted),
    ("reload", others::reload),
    ("state", state::large_file),
    ("crashes", state::crashes),
    ("redis", others::redis),
    ("redis-flood", others::redis_flood),
    ("fair", others::fair_queue),
    ("overload", overload::scripted),
    ("wordpress", overload::wordpress),
    ("new-addresses", overload::new_addresses),
    ("check-page", overload::check_page),
    ("sandbox", streams::sandbox),
    ("slots", streams::slots),
    ("shared-bandwidth", streams::shared_bandwidth),
    ("slowed", streams::slowed),
    ("cost-field", streams::cost_field),
    ("replay", others::replay),
];

fn main() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    assert!(
        wanted.iter().all(|word| ROWS.iter().any(|(name, _)| name == word)),
        "the rows are {:?}",
        ROWS.map(|row| row.0)
    );
    let lab = Lab::start();
    for (name, row) in ROWS.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name))
    {
        println!("\n{name}");
        row(&lab);
    }
}
