//! Penstock beside other real programs.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// The binary with its wall clock off by what the file `clock` says, which starts as `offset`.
pub fn with_fake_clock(folder: &Path, offset: &str) -> Command {
    let library = run(&mut command("faketime -m -f +0 printenv LD_PRELOAD"));
    fs::write(folder.join("clock"), offset).unwrap();
    let mut command = penstock(folder);
    command.env("LD_PRELOAD", library.trim()).env("FAKETIME_TIMESTAMP_FILE", folder.join("clock"));
    command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    command
}

pub fn curl() -> Command {
    command("curl --silent --show-error --insecure --noproxy * --max-time 60")
}

const PHP: &str = r#"<?php echo json_encode([
    'client' => $_SERVER['HTTP_X_FORWARDED_FOR'], 'host' => $_SERVER['HTTP_HOST'], 'cookies' => $_COOKIE, 'form' => $_POST,
    'file' => isset($_FILES['f']) ? hash_file('sha256', $_FILES['f']['tmp_name']) : hash('sha256', file_get_contents('php://input')),
]);"#;

/// Sends a form with a file, and a PUT, over each HTTP version, to the app on `port` that serves `folder`.
fn php_sees_requests_intact(folder: &Path, port: u16) {
    let content: Vec<u8> = (0..900_000_u32).map(|index| (index % 251) as u8).collect();
    let hash = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(&content));
    fs::write(folder.join("upload"), content).and_then(|()| fs::write(folder.join("index.php"), PHP)).unwrap();
    wait_for_port(port);
    let certificate = Certificate::new("localhost");
    let proxy = Proxy::start(&format!("upstream = '{}'; {}; {NO_LIMIT}", local(port), certificate.config()));
    for version in ["1.1", "2"] {
        for (body, form) in [("-F a=é -F f=@upload", json!({ "a": "é" })), ("-T upload", json!([]))] {
            let arguments = format!(
                "--http{version} -w %{{http_version}} --interface 127.0.0.5 -H Host:shop.example -H X_Forwarded_For:1.2.3.4 -b a=1 -b b=2 {body}"
            );
            let output = run(curl()
                .args(arguments.split(' '))
                .arg(format!("https://{}/index.php", proxy.tls_address()))
                .current_dir(folder));
            let seen: Value = serde_json::from_str(output.strip_suffix(version).unwrap()).unwrap();
            assert_eq!(
                seen,
                json!({ "client": "127.0.0.5", "host": "shop.example", "cookies": { "a": "1", "b": "2" }, "form": form, "file": hash })
            );
        }
    }
}

#[test]
#[ignore = "needs php and curl"]
fn phps_own_server_sees_requests_intact() {
    let (folder, port) = (TempDir::new().unwrap(), free_port());
    let _php = Process::spawn(command(&format!("php -S {}", local(port))).current_dir(folder.path()));
    php_sees_requests_intact(folder.path(), port);
}

#[test]
#[ignore = "needs php-fpm, nginx and curl"]
fn php_fpm_behind_nginx_sees_requests_intact() {
    let (folder, fpm_port, port) = (TempDir::new().unwrap(), free_port(), free_port());
    let settings = format!(
        "[global]\nerror_log = /dev/null\n[www]\nlisten = {}\npm = static\npm.max_children = 1\n",
        local(fpm_port)
    );
    fs::write(folder.path().join("fpm.conf"), settings).unwrap();
    let version = run(command("php -r").arg("echo PHP_MAJOR_VERSION, '.', PHP_MINOR_VERSION;"));
    let mut fpm = Process::spawn(command(&format!("php-fpm{version} -F -R -y")).arg(folder.path().join("fpm.conf")));
    let script = format!(
        "include /etc/nginx/fastcgi_params; fastcgi_param SCRIPT_FILENAME {}/index.php; fastcgi_param HTTP_HOST $host;",
        folder.path().display()
    );
    let _nginx = Process::nginx(
        folder.path(),
        &format!("server {{ listen {}; location / {{ {script} fastcgi_pass {}; }} }}", local(port), local(fpm_port)),
    );
    wait_for_port(fpm_port);
    let result = std::panic::catch_unwind(|| php_sees_requests_intact(folder.path(), port));
    // Killing it outright would leave its worker behind.
    fpm.signal(Signal::TERM);
    fpm.wait();
    result.unwrap();
}

#[test]
#[ignore = "needs h2load"]
fn h2load_gets_exactly_the_limit() {
    let (app, certificate) = (App::start(), Certificate::new("localhost"));
    let proxy = Proxy::before(&app, &format!("{}; rule.a.limit = '300/day'", certificate.config()));
    let report = run(&mut command(&format!("h2load -n 2000 -c 4 -m 50 https://{}/", proxy.tls_address())));
    assert!(report.contains("Application protocol: h2"), "{report}");
    assert!(report.contains("300 2xx, 0 3xx, 1700 4xx, 0 5xx"), "{report}");
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy_names_the_client_in_both_versions_of_the_proxy_protocol() {
    let (app, certificate) = (App::start(), Certificate::new("localhost"));
    let proxy = Proxy::before(
        &app,
        &format!("{}; {TRUST_LOOPBACK}; client.proxy_protocol = true; {NO_LIMIT}", certificate.config()),
    );
    let targets =
        [format!("{} send-proxy", proxy.address), format!("{} send-proxy-v2 ssl verify none", proxy.tls_address())];
    for (client, target) in [7, 8].into_iter().zip(targets) {
        let port = free_port();
        fs::write(
            proxy.path("haproxy.cfg"),
            format!("listen a\n mode tcp\n bind {}\n server s {target}\n", local(port)),
        )
        .unwrap();
        let _haproxy = Process::spawn(command("haproxy -db -f").arg(proxy.path("haproxy.cfg")));
        wait_for_port(port);
        assert_eq!(connect_from(client, local(port)).ask("GET /").status(), 200);
        assert_eq!(app.last().header("x-real-ip"), Some(format!("127.0.0.{client}").as_str()));
    }
}

#[test]
#[ignore = "needs openssl and curl"]
fn keys_load_as_openssl_writes_them() {
    let app = App::start();
    for (make_key, label) in [
        ("genrsa -traditional 2048", "RSA PRIVATE KEY"),
        ("genrsa 2048", "BEGIN PRIVATE KEY"),
        ("ecparam -name prime256v1 -genkey", "EC PRIVATE KEY"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:secp384r1", "BEGIN PRIVATE KEY"),
    ] {
        let folder = folder_with(&format!(
            "upstream = '{}'; tls = {{ listen = '127.0.0.1:0', certificates.cert = 'all.pem' }}; {NO_LIMIT}",
            app.address
        ));
        let openssl = |line: &str| run(command(&format!("openssl {line}")).current_dir(folder.path()));
        let key = openssl(make_key);
        fs::write(folder.path().join("key"), &key).unwrap();
        let chain = openssl("req -x509 -key key -subj /CN=localhost")
            + &fs::read_to_string(Certificate::new("issuer").file("pem")).unwrap();
        fs::write(folder.path().join("all.pem"), (key.clone() + &chain).replace('\n', "\r\n")).unwrap();
        let proxy = Proxy::in_folder(folder);
        assert!(key.contains(label));
        assert!(run(curl().arg(format!("https://{}/", proxy.tls_address()))) == "xx");
    }
}

/// The pairs that `docs/migrating.md` gives.
#[test]
#[ignore = "needs nginx"]
fn nginxs_settings_and_ours_pass_and_hold_the_same() {
    for (theirs, ours, at_once_and_held) in [
        ("", "burst = 1", (1, 0)),
        ("burst=20 nodelay", "burst = 21", (21, 0)),
        ("burst=20 delay=8", "burst = 9; queue = 12", (9, 12)),
        ("burst=20", "algorithm = 'leaky-bucket'; queue = 20", (1, 20)),
    ] {
        let (apps, port) = ([App::start(), App::start()], free_port());
        let proxy = Proxy::before(&apps[0], &format!("[rule.a]; limit = '1r/m'; {ours}"));
        let location =
            format!("limit_req zone=z {theirs}; limit_req_status 429; proxy_pass http://{};", apps[1].address);
        let _nginx = Process::nginx(
            proxy.folder.path(),
            &format!(
                "limit_req_zone $binary_remote_addr zone=z:1m rate=1r/m; server {{ listen {}; location / {{ {location} }} }}",
                local(port)
            ),
        );
        wait_for_port(port);
        for address in [proxy.address, local(port)] {
            let mut wires: Vec<_> = (0..30).map(|_| connect(address)).collect();
            wires.iter_mut().for_each(|wire| wire.send("GET /").0.get_ref().set_nonblocking(true).unwrap());
            let (mut statuses, (passed, held)) = (Vec::new(), at_once_and_held);
            eventually("all but the held are answered", || {
                statuses.extend(wires.iter_mut().filter_map(|wire| wire.try_read().ok()).map(|answer| answer.status()));
                statuses.len() >= 30 - held
            });
            assert_eq!((count(&statuses, 200), count(&statuses, 429)), (passed, 30 - passed - held), "{theirs}");
        }
    }
}

#[test]
#[ignore = "needs nginx and traefik"]
fn the_logs_of_nginx_and_traefik_are_read_whole() {
    let app = App::start();
    let folder = folder_with("upstream = 'app:80'; rule.a = { limit = '2/h', match.path = '/a' }");
    let (ports, here) = ([(); 3].map(|()| free_port()), folder.path().display());
    let format = r#"'$host $remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent" "$http_x_forwarded_for"'"#;
    let logs =
        format!("log_format wide {format}; access_log {here}/combined.log combined; access_log {here}/wide.log wide;")
            .replacen("access_log", "server { access_log", 1);
    let _nginx = Process::nginx(folder.path(), &format!("{logs} listen {}; return 200; }}", local(ports[0])));
    let routes = format!(
        "http.routers.r = {{ rule = 'PathPrefix(`/`)', service = 's' }}\nhttp.services.s.loadBalancer.servers = [{{ url = 'http://{}' }}]",
        app.address
    );
    fs::write(folder.path().join("routes.toml"), routes).unwrap();
    let _traefiks = [("common", ports[1]), ("json", ports[2])].map(|(format, port)| {
        let logging = format!("--accesslog.filepath={here}/{format}.log --accesslog.format={format}");
        Process::spawn(&mut command(&format!(
            "{TRAEFIK} --entrypoints.web.address={} --providers.file.filename={here}/routes.toml {logging}",
            local(port)
        )))
    });
    for port in ports {
        wait_for_port(port);
        eventually("it serves", || connect(local(port)).ask("GET /ready").status() == 200);
        for request in
            ["GET /a", "POST //a?b=%20", "HEAD /%61\nUser-Agent: \"é\" \\", "GET /a/é\nReferer: x y", "GET /b"]
        {
            connect(local(port)).ask(request);
        }
    }
    for log in ["combined.log", "wide.log", "common.log", "json.log"] {
        eventually(log, || {
            fs::read_to_string(folder.path().join(log)).is_ok_and(|text| text.contains("/b") && text.ends_with('\n'))
        });
        eventually(log, || crate::replay::replay(folder.path(), &[log])["rules"]["a"]["matched"] == 4);
        let report = crate::replay::replay(folder.path(), &[log]);
        assert_eq!([&report["skipped"], &report["refused"]], [0, 2], "{log}");
    }
}
