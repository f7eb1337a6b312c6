//! `cost_field`, with answers as LLM back ends give them.

use std::io::{self, Read};

use serde_json::json;

use crate::support::*;

const TOKENS: &str =
    "rule.a = { key = 'bearer', limit = '1_000_000/day', cost = 100, cost_field = 'usage.total_tokens' }";

const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream";

/// Answers with the request's own body and type, in chunks of `X-Cut` bytes. With `X-Stay` it never ends the answer.
fn mirror() -> Server {
    Server::start(|mut wire| {
        while let Ok(request) = wire.try_read() {
            assert_eq!(request.header("accept-encoding"), None);
            wire.write(chunked_head(request.header("content-type").unwrap()));
            for part in request.body.chunks(request.number("x-cut") as usize) {
                wire.write(chunk(part));
            }
            if request.header("x-stay").is_none() {
                wire.write("0\r\n\r\n");
            }
        }
    })
}

fn asking(key: &str, content_type: &str, cut: usize) -> String {
    format!("POST /\nAuthorization: Bearer {key}\nAccept-Encoding: gzip\nContent-Type: {content_type}\nX-Cut: {cut}")
}

#[test]
fn each_format_passes_unchanged_and_is_charged_what_it_states() {
    let app = mirror();
    let anthropic = "event: message_start\ndata: {\"message\":{\"usage\":{\"input_tokens\":25,\"output_tokens\":1}}}\n\n\
        event: message_delta\ndata: {\"usage\":{\"output_tokens\":15}}\n\n";
    let ollama = "{\"response\":\"Hi\"}\n{\"prompt_eval_count\":26,\"eval_count\":290}\n";
    for (field, content_type, body, cost) in [
        ("'usage.total_tokens'", JSON, r#"{"usage": {"total_tokens": 21}}"#, 21),
        ("'usage.total_tokens'", EVENTS, "data: {\"response\":{\"usage\":{\"total_tokens\":4800}}}\n\n", 4800),
        ("['usage.input_tokens', 'usage.output_tokens']", EVENTS, anthropic, 40),
        ("['prompt_eval_count', 'eval_count']", "application/x-ndjson", ollama, 316),
        ("'usage.total_tokens'", JSON, r#"{"usage": {"total_tokens": -21}}"#, 100),
        ("'usage.total_tokens'", JSON, "<html>", 100),
        ("'usage.total_tokens'", EVENTS, &"data: {}\n\n".repeat(150), 150),
    ] {
        let rule = TOKENS.replace("'usage.total_tokens'", field);
        let proxy = Proxy::start(&format!("upstream = '{}'; {ADMIN}; {rule}", app.address));
        for cut in [1, 7, 10_000] {
            let key = format!("key-{cut}");
            assert_eq!(connect(proxy.address).post(&asking(&key, content_type, cut), body).text(), body);
            assert_eq!(proxy.spent("a", &key), cost, "{body}");
        }
        if body == "<html>" {
            proxy.process.wait_for("states no cost in the field usage.total_tokens");
        }
    }
}

#[test]
fn open_streams_keep_their_reservations_and_a_hang_up_is_charged_at_least_cost() {
    let app = mirror();
    let rule = TOKENS.replace("'1_000_000/day'", "'250/day', max_wait = '0s'");
    let proxy = Proxy::start(&format!("upstream = '{}'; {ADMIN}; {rule}", app.address));
    let open = |body: &str| {
        let mut wire = connect(proxy.address);
        wire.send(&format!("{}\nX-Stay: yes\nContent-Length: {}", asking("k", EVENTS, 10_000), body.len())).write(body);
        let status = wire.head().unwrap().status();
        while status == 200 && !wire.line().unwrap().contains("last") {}
        (wire, status)
    };
    let streams = [
        open("data: {\"usage\":{\"total_tokens\":5}, \"last\":1}\n\n"),
        open(&("data: {}\n\n".repeat(119) + "data: last\n\n")),
    ];
    assert_eq!(open("").1, 429);
    drop(streams);
    eventually("both are charged", || proxy.spent("a", "k") == 100 + 120);
    assert!(!proxy.process.output().contains("states no cost"));
}

#[test]
fn a_line_of_100_megabytes_passes_in_flat_memory_and_is_charged_cost() {
    const LENGTH: u64 = 100_000_000;
    for (content_type, start) in [(JSON, ""), (EVENTS, "data: ")] {
        let (start, end) = (format!("{start}{{\"text\":\""), "\",\"usage\":{\"total_tokens\":5}}\n\n");
        let length = LENGTH + (start.len() + end.len()) as u64;
        let app = Server::start(move |mut wire| {
            wire.read();
            wire.write(format!(
                "HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n{start}"
            ));
            let mut output = io::BufWriter::with_capacity(1 << 16, wire.0.get_mut());
            io::copy(&mut io::repeat(b'x').take(LENGTH).chain(end.as_bytes()), &mut output).unwrap();
        });
        let proxy = Proxy::start(&format!("upstream = '{}'; threads = 1; {ADMIN}; {TOKENS}", app.address));
        let before = proxy.process.memory("VmHWM");
        let mut wire = connect(proxy.address);
        let head = wire.send("GET /\nAuthorization: Bearer k").head().unwrap();
        assert_eq!(wire.body(&head, &mut io::sink()).unwrap(), length);
        assert_eq!(proxy.spent("a", "k"), 100);
        assert!(proxy.process.memory("VmHWM") < before + (32 << 20));
    }
}

#[test]
fn replay_charges_what_the_log_says() {
    let app = mirror();
    let rule = TOKENS.replace("1_000_000", "1000");
    let log = "log = { access = 'access.log', format = 'json' }";
    let proxy = Proxy::start(&format!("upstream = '{}'; {log}; {rule}", app.address));
    let ask = |_| connect(proxy.address).post(&asking("k", JSON, 9), r#"{"usage":{"total_tokens":400}}"#).status();
    assert_eq!([0; 5].map(ask), [200, 200, 200, 429, 429]);
    let folder = proxy.stop(Signal::TERM);
    let replayed: serde_json::Value =
        serde_json::from_str(&run(penstock(folder.path()).args(["replay", "--json", "access.log"]))).unwrap();
    assert_eq!(replayed["rules"]["a"]["refused"], 2, "{replayed}");
}

#[test]
#[ignore = "needs Redis"]
fn nodes_share_stated_costs_under_every_algorithm() {
    let (app, redis) = (mirror(), Redis::start());
    for algorithm in ["token-bucket", "leaky-bucket", "fixed-window", "sliding-window"] {
        let rule =
            format!("key = 'bearer', limit = '100/3000day', algorithm = '{algorithm}', cost = 0, cost_field = 'n'");
        let config = format!(
            "upstream = '{}'; {ADMIN}; store.redis = '{}'; store.timeout = '30s'; rule.a = {{ {rule} }}",
            app.address,
            redis.url()
        );
        let [one, other] = [(); 2].map(|()| Proxy::start(&config));
        let ask = |proxy: &Proxy| connect(proxy.address).post(&asking("k", JSON, 3), r#"{"n": 500}"#);
        assert_eq!(ask(&one).status(), 200);
        let is_bucket = algorithm.ends_with("bucket");
        eventually(algorithm, || {
            let status = &other.api("inspect", r#"{"key": "k"}"#).json()["rules"][0];
            status["remaining"] == 0 && (status["full_in"].as_u64().unwrap() > 3000 * 86400) == is_bucket
        });
        assert_eq!(ask(&other).status(), 429, "{algorithm}");
    }
}

/// OpenAI's chat completions and responses. A stream has 20 events of text, and every answer 321 tokens.
/// It waits `temperature` milliseconds between parts.
fn openai_mock() -> Server {
    Server::start(|mut wire| {
        while let Ok(request) = wire.try_read() {
            let asked = request.json();
            let usage = json!({"prompt_tokens": 300, "completion_tokens": 21, "total_tokens": 321});
            let is_stream = asked["stream"] == true;
            let mut body = json!({"choices": [{"message": {"content": "word"}}], "usage": usage}).to_string();
            if is_stream {
                let is_chat = request.word(1).ends_with("/chat/completions");
                let mut events = vec![json!({"choices": [{"delta": {"content": "word"}}], "usage": null}); 20];
                if !is_chat {
                    events.fill(json!({"type": "response.output_text.delta", "delta": "word"}));
                    events.push(json!({"type": "response.completed", "response": {"usage": usage}}));
                } else if asked["stream_options"]["include_usage"] == true {
                    events.push(json!({"choices": [], "usage": usage}));
                }
                body = events.iter().map(|event| format!("data: {event}\n\n")).collect();
                body += if is_chat { "data: [DONE]\n\n" } else { "" };
            }
            wire.write(chunked_head(if is_stream { EVENTS } else { JSON }));
            for part in body.as_bytes().chunks(37) {
                wire.write(chunk(part));
                pause(asked["temperature"].as_u64().unwrap_or(0));
            }
            // The SDK may hang up before this.
            pause(50);
            wire.write("0\r\n\r\n");
        }
    })
}

#[test]
#[ignore = "needs the openai package for Python"]
fn the_openai_sdk_is_charged_its_tokens_under_the_recipe() {
    let app = openai_mock();
    let proxy = recipe("llm", &[("localhost:8000", app.address.to_string())]);
    let script = source("tests/it/fixtures/openai_client.py");
    let output = run(command("python3").arg(script).arg(format!("http://{}/v1", proxy.address)));
    assert_eq!(output, "whole 321\nstreamed 321\nresponses 321\nno-usage 20\nhang-up 1\n");
    for (key, tokens) in [("whole", 321), ("streamed", 321), ("responses", 321), ("no-usage", 4000), ("hang-up", 4000)]
    {
        eventually(key, || proxy.spent("tokens", key) == tokens);
    }
}
