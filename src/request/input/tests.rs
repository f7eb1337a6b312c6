//! The readings, against the parsers that apps really use.

use std::{
    collections::HashMap,
    io::Write,
    process::{Command, Stdio},
};

use fastrand::Rng;
use http::header::COOKIE;

use super::*;

fn readings(values: Result<Values<'_>, TooManyValues>) -> Vec<Vec<u8>> {
    values.unwrap().0.into_iter().map(|value| value.bytes.into()).collect()
}

fn cookies(line: &[u8]) -> HeaderMap {
    [(COOKIE, HeaderValue::from_bytes(line).unwrap())].into_iter().collect()
}

#[test]
fn a_dash_is_folded_in_a_header_and_not_in_a_parameter() {
    for found in ["a_b", "a.b", "a b", "a[b", "  a_b"] {
        assert_eq!(parameter_likeness(found.as_bytes(), "a_b"), Some(Likeness::Same), "{found}");
    }
    assert_eq!(parameter_likeness(b"a-b", "a_b"), None);
    for found in ["x-a-b", "x_a_b", "x-a_b", "x.a+b"] {
        assert!(same_header(found, "x-a-b"), "{found}");
    }
    assert!(!same_header("x-a-bc", "x-a-b"));
    assert!(!same_header("x-a0b", "x-a-b"));
}

/// Stored state is found by these readings.
#[test]
fn a_plain_value_has_one_reading_which_is_itself() {
    for (line, expected) in [
        ("a=1; s=abc; b=2", "abc"),
        ("s=YWJj+/==", "YWJj+/=="),
        ("s=s%3Aabc.d%2Be", "s:abc.d+e"),
        ("s=\"abc\"", "abc"),
        ("s={\"a\":1}", "{\"a\":1}"),
        ("s=eyJhbGciOjF9.e30.YQ", "eyJhbGciOjF9.e30.YQ"),
    ] {
        assert_eq!(readings(cookie(&cookies(line.as_bytes()), "s")), [expected.as_bytes()], "{line}");
    }
    for line in [
        "Bearer YWJj==",
        "Bearer a.b.c=",
        "Bearer eyJhbGciOjF9.e30.YQ",
        "Basic YTpiYw==",
        "Basic sk_live-1",
        "Token a",
        "ewa.k.user1",
        "k",
    ] {
        assert_eq!(readings(authorization(line.as_bytes())), [line.as_bytes()], "{line}");
    }
}

#[test]
fn two_people_share_no_reading() {
    for line in ["s=Ann N", r#"s={"id": N}"#, "s=Token N|abc", "s=Basic N==", "s=N; s[theme]=dark"] {
        let [one, other] = ["1", "2"].map(|who| readings(cookie(&cookies(line.replace('N', who).as_bytes()), "s")));
        assert!(one.iter().all(|reading| !other.contains(reading)), "{line}");
    }
}

#[test]
fn the_spellings_of_a_credential_have_the_plain_one_among_their_readings() {
    for line in [r#"s="\141bc""#, r#"s="\a\bc""#, "s=%61bc", "a=1 s=abc b=2", "s = abc\u{a0}", "S=abc", "%73=abc"] {
        assert!(readings(cookie(&cookies(line.as_bytes()), "s")).contains(&b"abc".to_vec()), "{line}");
    }
    for token in [
        "eyJhbGciOjF9.e30.-_8=",
        "eyJhbGciOjF9.e30.-_9",
        "eyJhbGciOjF9.e30.+/8",
        "eyJhbGciOjF9.e30.-!_8====",
        "eyJhbGciOjF9.e30.-_8=more",
    ] {
        let expected = b"eyJhbGciOjF9.e30.-_8".to_vec();
        assert!(readings(bearer(format!("bearer  {token}").as_bytes())).contains(&expected), "{token}");
        assert!(readings(cookie(&cookies(format!("s={token}").as_bytes()), "s")).contains(&expected), "{token}");
    }
    for line in
        [&b"Basic YTpiYx=="[..], b"BASIC YTpiYw", b"Basic Y T-piYw==", b"Basic\xa0YTpiYw==\x85", b"Basic YTpiYw==YQ"]
    {
        assert!(readings(authorization(line)).contains(&b"Basic YTpiYw==".to_vec()), "{}", line.escape_ascii());
    }
    assert_eq!(authorization(b"Basic a=b=c=d=e").unwrap_err(), TooManyValues);
}

/// Inputs of a few pieces each, most of them around a name that is more or less `names[0]`.
fn inputs(names: &[&str], pieces: &str, separators: &[&str]) -> Vec<String> {
    let pieces: Vec<&str> = pieces.split('|').collect();
    let mut random = Rng::with_seed(1);
    let mut input = || {
        let mut input = String::new();
        for _ in 0..random.usize(1..=2) {
            if !input.is_empty() {
                input += separators[random.usize(..separators.len())];
            }
            input += if random.bool() { names[0] } else { names[random.usize(..names.len())] };
            let quote = if random.u8(..3) == 0 && pieces.contains(&"\"") { "\"" } else { "" };
            let value: String = (0..random.usize(1..=3)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            input += &format!("={quote}{value}{quote}");
        }
        input.trim().to_owned()
    };
    (0..12_000).map(|_| input()).collect()
}

/// Gives a program one input on each line, and takes back a line for each: the value that it read, in hexadecimal.
fn read_by(program: &str, arguments: &[&str], inputs: &[String]) -> Vec<String> {
    let mut child = Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || input.write_all((inputs.join("\n") + "\n").as_bytes()).unwrap());
        child.wait_with_output().unwrap()
    });
    let values: Vec<String> = String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect();
    assert_eq!(values.len(), inputs.len());
    values
}

/// Asserts that all inputs which an app reads as one value have a reading in common. One that is turned away has none to need.
fn assert_one_budget(inputs: &[String], values: &[String], read: impl Fn(&str) -> Option<Vec<Vec<u8>>>) {
    let mut common = HashMap::<&str, (&str, Vec<Vec<u8>>)>::new();
    let mut respelled = 0;
    let mut turned_away = 0;
    // A value that is empty, or empty quotes, is as good as none.
    for (input, value) in inputs.iter().zip(values).filter(|(_, value)| !["", "2222"].contains(&value.as_str())) {
        let Some(readings) = read(input) else {
            turned_away += 1;
            continue;
        };
        let (first, shared) = common.entry(value).or_insert_with(|| (input, readings.clone()));
        shared.retain(|reading| readings.contains(reading));
        assert!(!shared.is_empty(), "`{input}` and `{first}` are both read as {value}");
        respelled += usize::from(first != input);
    }
    assert!(respelled > 1000, "{respelled}");
    assert!(turned_away < inputs.len() / 2, "{turned_away}");
}

fn cookie_inputs() -> Vec<String> {
    let names = ["a_b", "a.b", "a b", "a[b", "a_b ", "a_b[]", "x", "secure x", "$x", "\ta_b"];
    inputs(
        &names,
        r#"a|a|%61|\141|\a|"|%22|\"|\|%5c| |%20|\040|+|%2b|;|%3b|\073|=|,|%|%25|6|1"#,
        &["; ", ";", " ", ", "],
    )
}

fn cookie_readings(line: &str) -> Option<Vec<Vec<u8>>> {
    cookie(&cookies(line.as_bytes()), "a_b").ok().map(|values| readings(Ok(values)))
}

/// An array is not a key's value.
const PHP_VALUE: &str = "function value($v) { return is_array($v) ? '' : bin2hex($v); }";

#[test]
#[ignore = "needs php"]
fn queries_that_php_reads_as_one_value_share_a_budget() {
    let names = [
        "a_b", "a.b", "a+b", "a%5Bb", "+a_b", "%61_b", "a_b%00", "a.b%00c", "a_b[]", "a_b[x]y", "a_b[", "a_b%00[]", "x",
    ];
    let inputs = inputs(&names, "a|%61|+|%20|%2b|%|%25|6|1|%00|%ff|=|%3d|;", &["&", "&&"]);
    let script = "while ($line = fgets(STDIN)) { parse_str(rtrim($line), $q); echo value($q['a_b'] ?? ''), PHP_EOL; }";
    let values = read_by("php", &["-r", &format!("{PHP_VALUE} {script}")], &inputs);
    assert_one_budget(&inputs, &values, |query| {
        let mut found: Vec<Vec<u8>> =
            plain_values(parameter(query, "a_b")).map(|value| value.into_owned().into()).collect();
        found.dedup();
        (found.len() < 2).then_some(found)
    });
}

#[test]
#[ignore = "needs php"]
fn cookies_that_php_reads_as_one_value_share_a_budget() {
    // Only a server fills `$_COOKIE`. So one PHP starts PHP's own, and asks it.
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.php");
    std::fs::write(&page, format!("<?php {PHP_VALUE} echo value($_COOKIE['a_b'] ?? '');")).unwrap();
    let script = r#"
        $server = proc_open(['timeout', '300', PHP_BINARY, '-q', '-S', '127.0.0.1:0', $argv[1]], [2 => ['pipe', 'w']], $pipes);
        preg_match('~127.0.0.1:\d+~', fgets($pipes[2]), $address);
        while ($line = fgets(STDIN)) {
            $socket = stream_socket_client("tcp://$address[0]");
            fwrite($socket, "GET / HTTP/1.0\r\nCookie: " . rtrim($line) . "\r\n\r\n");
            echo explode("\r\n\r\n", stream_get_contents($socket))[1], PHP_EOL;
        }
        proc_terminate($server);"#;
    let inputs = cookie_inputs();
    let values = read_by("php", &["-r", script, page.to_str().unwrap()], &inputs);
    assert_one_budget(&inputs, &values, cookie_readings);
}

#[test]
#[ignore = "needs python3"]
fn cookies_that_python_reads_as_one_value_share_a_budget() {
    let script = "
import sys
from http import cookies
for line in sys.stdin:
    try:
        morsel = cookies.SimpleCookie(line.rstrip()).get('a_b')
    except cookies.CookieError:
        morsel = None
    print(morsel.value.encode().hex() if morsel else '')";
    let inputs = cookie_inputs();
    assert_one_budget(&inputs, &read_by("python3", &["-c", script], &inputs), cookie_readings);
}

#[test]
#[ignore = "needs php and python3"]
fn basic_credentials_that_php_or_python_reads_as_one_share_a_budget() {
    let mut random = Rng::with_seed(1);
    let spelling = |_| {
        let mut text = random.choice(["YTpi", "YTpiYw==", "YTpiY2Q=", "YTpiYx", "YTo/Pz8+"]).unwrap().to_owned();
        for _ in 0..random.usize(..3) {
            text.insert_str(random.usize(1..=text.len()), random.choice(["=", "==", "-", "_", "!", " ."]).unwrap());
        }
        text + random.choice(["", "", "=", "==YQ"]).unwrap()
    };
    let inputs: Vec<String> = (0..5000).map(spelling).collect();
    let php = "while ($line = fgets(STDIN)) echo bin2hex(base64_decode($line)), PHP_EOL;";
    let python = "
import base64, binascii, sys
for line in sys.stdin:
    try:
        print(base64.b64decode(line).hex())
    except binascii.Error:
        print()";
    for mut values in [read_by("php", &["-r", php], &inputs), read_by("python3", &["-c", python], &inputs)] {
        // Credentials have a colon, and no control characters (RFC 7617).
        let are_credentials = |bytes: Vec<u8>| bytes.contains(&b':') && !bytes.iter().any(u8::is_ascii_control);
        for value in values.iter_mut().filter(|value| !are_credentials(hex::decode(value).unwrap())) {
            value.clear();
        }
        assert_one_budget(&inputs, &values, |text| {
            authorization(format!("Basic {text}").as_bytes()).ok().map(|values| readings(Ok(values)))
        });
    }
}
