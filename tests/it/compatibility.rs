//! What real apps and clients send that a strict proxy would refuse or break.

use std::{process::Command, sync::mpsc};

use tempfile::TempDir;

use crate::{peers::curl, support::*};

/// Answers with a line that hyper would refuse, and what the client is to see of each.
const ODD_ANSWERS: [(&str, &str, &str); 8] = [
    ("204 No Content\r\nContent-Length: 2\r\nX-A: b\r\n\r\n{}", "x-a: b", "content-length"),
    ("200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok", "content-length: 2", "2\r\ncontent-length"),
    ("200 OK\r\nContent-Length: 2, 2\r\n\r\nok", "content-length: 2", "2, 2"),
    ("200 OK\r\nX-Frame-Options : DENY\r\nContent-Length: 2\r\n\r\nok", "x-frame-options: deny", "options :"),
    ("200 OK\r\nX-A: b\r\n\tc\r\nContent-Length: 2\r\n\r\nok", "x-a: b c", "\tc"),
    ("200 OK\r\nSet-Cookie: a=\x01\r\nSet-Cookie: b=2\r\nContent-Length: 2\r\n\r\nok", "set-cookie: b=2", "a="),
    ("200 OK\r\nno colon\r\nContent-Length: 2\r\n\r\nok", "\r\n\r\nok", "colon"),
    ("302 Found\r\nLocation: http://APP/a\r\nRefresh: 0; URL=http://APP/b\r\n\r\n", "location: /a", "127.0.0.1"),
];

/// Gives the answer whose index is the request's path, with its own address for `APP`, and closes.
fn odd_app() -> Server {
    Server::start(|mut wire| {
        let address = wire.0.get_ref().local_addr().unwrap().to_string();
        if let Ok(request) = wire.try_read() {
            let (answer, ..) = ODD_ANSWERS[request.word(1)[1..].parse::<usize>().unwrap()];
            wire.write(format!("HTTP/1.1 {}", answer.replace("APP", &address)));
        }
    })
}

fn assert_mended(index: usize, seen: &str) {
    let (_, kept, gone) = ODD_ANSWERS[index];
    let seen = seen.to_lowercase();
    assert!(seen.contains(kept), "{seen}");
    assert!(!seen.contains(gone), "{seen}");
}

/// A proxy with a TLS port, and curl for each version of HTTP with its URL.
struct BothVersions {
    proxy: Proxy,
    _certificate: Certificate,
}

impl BothVersions {
    fn before(app: std::net::SocketAddr, config: &str) -> Self {
        let certificate = Certificate::new("localhost");
        let proxy = Proxy::start(&format!("upstream = '{app}'; {}; {config}", certificate.config()));
        Self { proxy, _certificate: certificate }
    }

    fn curls(&self, target: &str) -> [Command; 2] {
        ["--http1.1", "--http2"].map(|version| {
            let mut curl = curl();
            curl.args([version, "--include", "--globoff"]).arg(format!("https://{}{target}", self.proxy.tls_address()));
            curl
        })
    }
}

#[test]
fn an_odd_line_in_an_answer_is_mended_or_dropped() {
    let app = odd_app();
    let proxy = Proxy::start(&format!("upstream = '{}'; {NO_LIMIT}", app.address));
    for index in 0..ODD_ANSWERS.len() {
        let answer = proxy.ask(&format!("GET /{index}"));
        assert_mended(index, &(answer.head.clone() + &answer.text()));
    }
}

#[test]
#[ignore = "needs curl"]
fn curl_takes_each_odd_answer_on_both_versions() {
    let app = odd_app();
    let both = BothVersions::before(app.address, NO_LIMIT);
    for (index, (answer, ..)) in ODD_ANSWERS.iter().enumerate() {
        for (mut curl, version) in both.curls(&format!("/{index}")).into_iter().zip(["HTTP/1.1", "HTTP/2"]) {
            let seen = run(&mut curl);
            assert!(seen.starts_with(&format!("{version} {}", &answer[..3])), "{seen}");
            assert_mended(index, &seen);
        }
    }
}

#[test]
fn an_odd_framing_header_is_a_502_and_the_request_is_not_sent_again() {
    for fields in
        ["Content-Length : 2", "Content-Length: 2\x01", "Transfer-Encoding:\r\n chunked", "Content-Length: 2, 3"]
    {
        let (asked, requests) = mpsc::channel();
        let app = Server::start(move |mut wire| {
            while let Ok(request) = wire.try_read() {
                asked.send(()).unwrap();
                let fields = if request.word(1) == "/odd" { fields } else { "Content-Length: 2" };
                wire.write(format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\nok"));
            }
        });
        let proxy = Proxy::start(&format!("upstream = '{}'; {NO_LIMIT}", app.address));
        let mut wire = connect(proxy.address);
        assert_eq!(["GET /", "GET /odd"].map(|request| wire.ask(request).status()), [200, 502], "{fields:?}");
        assert_eq!(requests.try_iter().count(), 2);
    }
}

#[test]
fn the_stray_body_of_a_204_is_never_taken_for_the_next_answer() {
    let app = Server::start(|mut wire| {
        let mut stray = "";
        while wire.try_read().is_ok() {
            wire.write(format!("{stray}HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n"));
            stray = "{}";
        }
    });
    let proxy = Proxy::start(&format!("upstream = '{}'; {NO_LIMIT}", app.address));
    let mut wire = connect(proxy.address);
    assert_eq!([(); 2].map(|()| wire.ask("GET /").status()), [204; 2]);
}

#[test]
fn a_target_that_hyper_refuses_is_encoded_unless_it_is_pipelined() {
    let app = App::start();
    let proxy = Proxy::before(&app, &format!("rule.a = {{ match.query.ids = '[\"2\"]', deny = true }}; {NO_LIMIT}"));
    let mut wire = connect(proxy.address);
    for (pieces, expected) in [
        (&[&br#"/s?ids=["1"]"#[..]][..], "/s?ids=[%221%22]"),
        (&[b"/<`\">?<`>"], "/%3C%60\"%3E?%3C`%3E"),
        (&[b"/caf\xe9?\xff\xc3\xa9"], "/caf%E9?%FFé"),
        (&[b"/a", b"<", b"b>"], "/a%3Cb%3E"),
    ] {
        wire.write("GET ");
        for piece in pieces {
            wire.write(piece);
            pause(if pieces.len() > 1 { 50 } else { 0 });
        }
        assert_eq!(wire.write(" HTTP/1.1\r\nHost: a\r\nX-A: <\"\r\n\r\n").read().status(), 200, "{expected}");
        assert_eq!((app.last().word(1), app.last().header("x-a")), (expected, Some("<\"")));
    }
    // By now the connection has given up its buffers.
    pause(1200);
    assert_eq!(wire.ask(r#"GET /s?ids=["2"]"#).status(), 403);
    wire.write(head_of("GET /") + &head_of("GET /<"));
    assert_eq!([(); 2].map(|()| wire.read().status()), [200, 400]);
}

#[test]
#[ignore = "needs curl"]
fn curl_sends_a_target_with_quotes_and_it_arrives() {
    let app = App::start();
    let both = BothVersions::before(app.address, NO_LIMIT);
    let [mut http1, _] = both.curls(r#"/s?ids=["1"]&a=<b>"#);
    assert!(run(&mut http1).starts_with("HTTP/1.1 200"));
    assert_eq!(app.last().word(1), "/s?ids=[%221%22]&a=%3Cb%3E");
}

#[test]
fn a_redirect_beneath_the_upstreams_prefix_leads_back_through_the_proxy() {
    let app = Server::saying("HTTP/1.1 302 Found\r\nLocation: /base/login?a\r\nContent-Length: 0\r\n\r\n");
    let proxy = Proxy::start(&format!("upstream = 'http://{}/base'; {NO_LIMIT}", app.address));
    assert_eq!(proxy.ask("GET /").header("location"), Some("/login?a"));
}

/// Answers as soon as it has the head, and closes on all that it has not read.
fn app_that_refuses_uploads() -> Server {
    Server::start(|mut wire| {
        if wire.head().is_ok() {
            wire.write("HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\nConnection: close\r\n\r\nbig");
        }
    })
}

#[test]
fn an_answer_from_an_app_that_closes_during_the_upload_is_not_lost() {
    let app = app_that_refuses_uploads();
    let proxy = Proxy::start(&format!("upstream = '{}'; {NO_LIMIT}", app.address));
    let body = vec![0; 2_000_000];
    at_once(4, |_| {
        for _ in 0..50 {
            let answer = connect(proxy.address).post("POST /", &body);
            assert_eq!((answer.status(), answer.text().as_str()), (413, "big"));
        }
    });
}

#[test]
#[ignore = "needs curl"]
fn curl_sees_an_early_answer_to_its_upload_on_both_versions() {
    let app = app_that_refuses_uploads();
    let both = BothVersions::before(app.address, "rule.a = { match.path = '/denied', deny = true }");
    std::fs::write(both.proxy.path("body"), vec![0; 5_000_000]).unwrap();
    for (target, status) in [("/", " 413"), ("/denied", " 403")] {
        at_once(4, |_| {
            for mut curl in (0..5).flat_map(|_| both.curls(target)) {
                let seen = run(curl.args(["--header", "Expect:", "--upload-file"]).arg(both.proxy.path("body")));
                assert!(seen.lines().next().unwrap().contains(status), "{seen}");
            }
        });
    }
}

#[test]
fn a_trailer_cannot_name_the_client_or_carry_a_key() {
    let (got, bodies) = mpsc::channel();
    let app = Server::start(move |mut wire| {
        if let (Ok(head), Ok(rest)) = (wire.head(), wire.head()) {
            got.send(head.head + &rest.head).unwrap();
            wire.write("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
        }
    });
    let rule = "rule.a = { key = 'header:X-Key', limit = '1000/s' }";
    let proxy = Proxy::start(&format!("upstream = '{}'; {TRUST_LOOPBACK}; {rule}", app.address));
    let names = ["X-Real-IP", "X-Forwarded-For", "X_Real_IP", "Forwarded", "X-Key"];
    for peer in [1, 2] {
        let mut wire = connect_from(peer, proxy.address);
        wire.send(&format!("POST /\nTransfer-Encoding: chunked\nTrailer: X-Sum, {}", names.join(", ")));
        let trailers = names.map(|name| format!("{name}: 192.0.2.66\r\n")).concat();
        assert_eq!(wire.write(format!("2\r\nhi\r\n0\r\n{trailers}X-Sum: 7\r\n\r\n")).read().status(), 204);
        let seen = bodies.recv_timeout(TIMEOUT).unwrap();
        assert!(seen.ends_with("0\r\nX-Sum: 7\r\n\r\n"), "{seen}");
        assert!(!seen.contains("192.0.2.66"), "{seen}");
    }
}

fn status_through(host: &str, certificate: &Certificate) -> u16 {
    let (app, _) = crate::tls::secure_app(certificate);
    let upstream = format!("url = 'https://{host}:{}', ca = {:?}", app.address.port(), certificate.file("pem"));
    Proxy::start(&format!("upstream = {{ {upstream} }}; {NO_LIMIT}")).status("GET /")
}

#[test]
fn an_upstreams_own_certificate_in_ca_is_trusted_while_it_is_valid_for_the_name() {
    for (names, until, host, status) in [
        (&["localhost"][..], 4000, "localhost", 200),
        (&[], 4000, "127.0.0.1", 200),
        (&["localhost"], 4000, "127.0.0.1", 502),
        (&["localhost"], 2000, "localhost", 502),
    ] {
        let mut params =
            rcgen::CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(until, 1, 1);
        assert_eq!(status_through(host, &Certificate::self_signed(&params)), status, "{names:?} {until} {host}");
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_certificate_from_openssl_req_is_trusted_through_ca() {
    for extension in ["", "-addext subjectAltName=DNS:localhost"] {
        let folder = TempDir::new().unwrap();
        let request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out pem -subj /CN=localhost";
        run(command(&format!("{request} {extension}")).current_dir(&folder));
        let port = free_port();
        let server = format!("openssl s_server -www -cert pem -key key -accept {}", local(port));
        let _server = Process::spawn(command(&server).current_dir(&folder));
        wait_for_port(port);
        let upstream = format!("url = 'https://localhost:{port}', ca = {:?}", folder.path().join("pem"));
        let proxy = Proxy::start(&format!("upstream = {{ {upstream} }}; {NO_LIMIT}"));
        assert_eq!(connect(proxy.address).send("GET /").head().unwrap().status(), 200, "{extension}");
    }
}

#[test]
fn a_held_request_is_not_forwarded_once_its_client_has_left_whatever_it_sent_last() {
    let app = App::start();
    let held = "rule.a = { limit = '1/h', algorithm = 'leaky-bucket', max_wait = '9h' }";
    let proxy = Proxy::before(&app, &format!("{ADMIN}; {held}"));
    proxy.ask("GET /");
    for after in ["\r\n", "GET / HTTP/1.1\r\n", &"a".repeat(30_000)] {
        let mut wire = connect(proxy.address);
        wire.write(head_of("POST /\nContent-Length: 2") + "hi" + after);
        eventually("it is held", || proxy.metric("held_requests") == 1.0);
        drop(wire);
        eventually("its leaving is noticed", || proxy.metric("held_requests") == 0.0);
    }
    assert_eq!(app.requests().len(), 1);
}

#[test]
fn a_proxy_header_that_is_not_expected_gets_a_warning_with_a_safe_fix() {
    let version_1 = &b"PROXY TCP4 192.0.2.7 192.0.2.1 1000 80\r\n"[..];
    let version_2 = &b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\xc0\0\x02\x01\x03\xe8\0\x50"[..];
    let app = App::start();
    for (header, is_secure, peer, advice) in [
        (version_1, false, 2, "turn the PROXY protocol off"),
        (version_2, false, 2, "Never trust all addresses"),
        (version_2, true, 2, "127.0.0.2 sent a PROXY header"),
        (version_1, false, 1, "Add to [client]: proxy_protocol = true"),
    ] {
        let both = BothVersions::before(app.address, &format!("{TRUST_LOOPBACK}; {NO_LIMIT}"));
        let address = if is_secure { both.proxy.tls_address() } else { both.proxy.address };
        connect_from(peer, address).write([header, head_of("GET /").as_bytes()].concat()).rest();
        both.proxy.process.wait_for(advice);
    }
}

#[test]
fn a_426_says_what_to_upgrade_to() {
    let app = Server::saying(
        "HTTP/1.1 426 Upgrade\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nContent-Length: 0\r\n\r\n",
    );
    let answer = Proxy::start(&format!("upstream = '{}'; {NO_LIMIT}", app.address)).ask("GET /");
    assert_eq!((answer.header("upgrade"), answer.header("connection")), (Some("websocket"), Some("Upgrade")));
}

#[test]
fn a_405_says_what_is_allowed_and_a_host_may_have_a_tilde() {
    let app = App::start();
    let proxy = Proxy::before(&app, NO_LIMIT);
    assert!(proxy.ask("CONNECT a:1").header("allow").unwrap().starts_with("GET, HEAD, POST"));
    let statuses = ["a~b.test", "a,b", "%61"].map(|host| proxy.status(&format!("GET /\nHost: {host}")));
    assert_eq!(statuses, [200, 400, 400]);
}

#[test]
fn an_http_1_0_client_is_told_keep_alive_only_if_that_is_true() {
    let request = "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n";
    for (answer, connection) in [
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", "close"),
        ("HTTP/1.1 200 OK\r\n\r\nok", "close"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", "keep-alive"),
    ] {
        let app = Server::saying(answer);
        let proxy = Proxy::start(&format!("upstream = '{}'; {NO_LIMIT}", app.address));
        let answer = connect(proxy.address).write(request).read();
        assert_eq!((answer.headers("connection"), answer.text().as_str()), (vec![connection], "ok"));
    }
}

#[test]
#[ignore = "needs curl"]
fn curl_takes_a_426_and_sends_a_tilde_on_both_versions() {
    let app = Server::saying(
        "HTTP/1.1 426 Upgrade\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nContent-Length: 0\r\n\r\n",
    );
    let both = BothVersions::before(app.address, NO_LIMIT);
    let [http1, http2] = both.curls("/").map(|mut curl| run(curl.args(["--header", "Host: a~b.test"])));
    assert!(http1.contains("Upgrade: websocket"), "{http1}");
    // HTTP/2 forbids the header.
    assert!(http2.starts_with("HTTP/2 426"), "{http2}");
}
