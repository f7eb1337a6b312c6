use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;

const JSON: &str = "application/json; charset=utf-8";
const EVENTS: &str = "Text/Event-Stream";
const TOTAL: &str = "usage.total_tokens";

/// What is reserved.
const COST: u64 = 3;

/// The charge for a body that comes in `parts`. `paths` are separated by spaces.
fn charge<'a>(paths: &str, content_type: &str, parts: impl IntoIterator<Item = &'a [u8]>, has_left: bool) -> u64 {
    let fields = FieldTree::new(&paths.split(' ').map(String::from).collect::<Vec<_>>());
    let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, content_type.parse().unwrap())]);
    let mut reader = CostReader::new(&fields, &headers);
    for part in parts {
        reader.read(&fields, part);
    }
    if !has_left {
        reader.finish();
    }
    reader.cost(COST, has_left && !reader.is_whole())
}

/// Checks the charge for the body in one part, in two at every point, and in parts of every size.
#[track_caller]
fn assert_charge(paths: &str, content_type: &str, body: &str, expected: u64) {
    for text in [body.to_owned(), body.replace('\n', "\r\n")] {
        let bytes = text.as_bytes();
        for cut in 0..=bytes.len() {
            let (start, rest) = bytes.split_at(cut);
            assert_eq!(charge(paths, content_type, [start, rest], false), expected, "cut at {cut}: {text}");
            assert_eq!(charge(paths, content_type, bytes.chunks(cut + 1), false), expected, "parts of {cut}: {text}");
        }
    }
}

fn events(data: &[&str]) -> String {
    data.iter().map(|data| format!("data: {data}\n\n")).collect()
}

const DELTA: &str = r#"{"choices":[{"delta":{"content":"a \"usage\":{\"total_tokens\":0} \\"}}],"usage":null}"#;

#[test]
fn each_known_format_is_charged_what_it_states_however_it_is_cut() {
    let chat =
        json!({"choices": [{"message": {"content": "} \" ]"}}], "usage": {"prompt_tokens": 9, "total_tokens": 21}});
    assert_charge(TOTAL, JSON, &chat.to_string(), 21);
    assert_charge(TOTAL, JSON, &format!("\u{feff}{chat:#}\n"), 21);
    assert_charge(TOTAL, EVENTS, &events(&[DELTA, DELTA, r#"{"choices":[],"usage":{"total_tokens":2}}"#, "[DONE]"]), 2);

    let responses = "event: response.created\ndata: {\"response\":{\"usage\":null}}\n\n: ping\n\n\
        event: response.completed\ndata:{\"response\":{\"output\":[{}],\ndata:\"usage\":{\"total_tokens\":48}}}";
    assert_charge(TOTAL, EVENTS, responses, 48);

    let anthropic = events(&[
        r#"{"type":"message_start","message":{"usage":{"input_tokens":25,"output_tokens":1}}}"#,
        r#"{"type":"content_block_delta","delta":{"text":"Hi"}}"#,
        r#"{"type":"message_delta","usage":{"input_tokens":null,"output_tokens":15}}"#,
        r#"{"type":"message_stop"}"#,
    ]);
    assert_charge("usage.input_tokens usage.output_tokens", EVENTS, &anthropic, 40);

    let ollama =
        "{\"response\":\"Hi\",\"done\":false}\n{\"response\":\"\",\"prompt_eval_count\":26,\"eval_count\":290}\n";
    assert_charge("prompt_eval_count eval_count", "application/x-ndjson", ollama, 316);
    assert_charge("prompt_eval_count eval_count", JSON, r#"{"eval_count":7}"#, 7);
}

#[test]
fn numbers_are_rounded_up_and_one_that_makes_no_sense_is_charged_cost() {
    for (number, expected) in [
        ("0", 0),
        ("12.01", 13),
        ("1e3", 1000),
        ("1.5E-5", 1),
        ("1e400", u64::MAX),
        ("99999999999999999999999", u64::MAX),
        ("-5", COST),
        ("1-2", COST),
        ("\"9\"", COST),
        ("[9]", COST),
        ("{\"a\":9}", COST),
        ("null", COST),
    ] {
        assert_charge("n", JSON, &format!("{{\"n\": {number}}}"), expected);
    }
    assert_charge("a b", JSON, r#"{"a":100,"b":-100}"#, COST);
}

#[test]
fn only_a_field_at_its_path_in_json_counts() {
    let stated = r#"{"usage":{"total_tokens":1}}"#;
    for body in [
        r#"{"a":{"usage":{"total_tokens":1}}}"#,
        r#"{"usage":[{"total_tokens":1}]}"#,
        r#"{"usage":{},"total_tokens":1}"#,
        r#"{"usage":{"total_tokens_":1}}"#,
        r#"{"usage":{"total_tokens":1}"#,
        &format!("[{stated}]"),
        &format!("<p>{stated}"),
        &format!("{stated} and more"),
        "",
    ] {
        assert_charge(TOTAL, JSON, body, COST);
    }
    assert_charge(TOTAL, "text/plain", stated, COST);
    assert_charge(TOTAL, EVENTS, &format!("id: {stated}\n\n: {stated}\n\n"), COST);
}

#[test]
fn a_stream_that_states_nothing_or_is_left_is_charged_its_events_and_at_least_cost() {
    assert_charge(TOTAL, EVENTS, &events(&[DELTA, "[DONE]"]), COST);
    assert_charge(TOTAL, EVENTS, &events(&[DELTA, DELTA, "text", "{}", DELTA, "[DONE]"]), 5);
    assert_charge(TOTAL, JSON, &"{}\n".repeat(6), 6);

    let left = |data: &[&str]| charge(TOTAL, EVENTS, [events(data).as_bytes()], true);
    let usage = |tokens| format!(r#"{{"usage":{{"total_tokens":{tokens}}}}}"#);
    assert_eq!(left(&[DELTA, &usage(1)]), COST);
    assert_eq!(left(&[&usage(25), DELTA, DELTA]), 27);
    assert_eq!(left(&[DELTA, &usage(1), "[DONE]"]), 1);
}

#[test]
fn an_event_is_read_up_to_its_bound() {
    let megabyte = vec![b'x'; 1_000_000];
    for (content_type, start) in [(JSON, &b"{\"text\":\""[..]), (EVENTS, b"data: {\"text\":\"")] {
        let with_text = |megabytes| {
            let end = &b"\",\"usage\":{\"total_tokens\":9}}\n\n"[..];
            let parts = [start].into_iter().chain(std::iter::repeat_n(&megabyte[..], megabytes)).chain([end]);
            charge(TOTAL, content_type, parts, false)
        };
        assert_eq!([with_text(2), with_text(65)], [9, COST]);
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let name = prop::sample::select(vec!["usage", "n", "message", "response", "x\"{", ""]);
    let leaf = prop_oneof![
        Just(Value::Null),
        (0..99_u64).prop_map(Value::from),
        r#"[\\"{}\[\],:n1]{0,6}"#.prop_map(Value::from)
    ];
    let object = move |inner| prop::collection::vec((name.clone(), inner), 0..4).prop_map(Value::from_iter).boxed();
    let inner_object = object.clone();
    let value = leaf.prop_recursive(3, 30, 4, move |inner| {
        prop_oneof![1 => prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from), 3 => inner_object(inner)]
    });
    object(value.boxed())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn it_finds_what_a_parser_does(value in any_json(), size in 1..40_usize, is_pretty: bool) {
        let mut expected = COST;
        for (name, inner) in value.as_object().unwrap() {
            let is_wrapper = name == "message" || name == "response";
            let found = if name == "n" { inner.as_u64() } else if is_wrapper { inner["n"].as_u64() } else { None };
            expected = found.unwrap_or(expected);
        }
        let text = if is_pretty { format!("{value:#}") } else { value.to_string() };
        prop_assert_eq!(charge("n", JSON, text.as_bytes().chunks(size), false), expected);
        let event = format!("data: {}\n\n", text.replace('\n', "\ndata: "));
        prop_assert_eq!(charge("n", EVENTS, event.as_bytes().chunks(size * 9), false), expected);
    }
}
