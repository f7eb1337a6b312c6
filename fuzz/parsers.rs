//! Fuzzes the parser that `PARSER` names. CONTRIBUTING.md has the command.

#![no_main]

use std::sync::LazyLock;

use penstock::fuzz;

static PROPERTY: LazyLock<fn(&[u8]) -> bool> = LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("rate") => fuzz::rate,
    Ok("path") => fuzz::path,
    Ok("forwarded") => fuzz::forwarded,
    Ok("target") => fuzz::target,
    Ok("log_line") => fuzz::log_line,
    Ok("cost") => fuzz::cost,
    Ok("state") => fuzz::state,
    _ => panic!("set PARSER to rate, path, forwarded, target, log_line, cost or state"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    PROPERTY(input);
});
