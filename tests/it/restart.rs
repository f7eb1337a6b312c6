//! A new process that starts while the old one drains, and socket activation.

use std::{
    io::Read,
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::OwnedFd,
    process::Command,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread,
};

use tempfile::TempDir;

use crate::support::*;

const BUDGET: u64 = 100_000;

/// The files and ports that one process after another uses.
struct Site {
    app: App,
    folder: TempDir,
    address: SocketAddr,
    admin: SocketAddr,
}

impl Site {
    fn new(address: SocketAddr, rules: &str) -> Self {
        let app = App::start();
        let admin = local(free_port());
        let folder = folder_with(&format!(
            "listen = '{address}'; upstream = '{}'; timeouts.shutdown = '5min'; \
             admin = {{ listen = '{admin}', token = '{TOKEN}' }}; {rules}",
            app.address
        ));
        Self { app, folder, address, admin }
    }

    fn start(&self, command: &mut Command) -> Process {
        let process = Process::spawn(command);
        process.wait_for("listening on http://");
        process
    }

    fn command(&self) -> Command {
        penstock(self.folder.path())
    }

    /// Begins a download that keeps a process draining for as long as it is kept.
    fn download(&self) -> Wire {
        let mut download = connect_from(2, self.address);
        download.send("GET /?size=100000000000").0.read_exact(&mut [0; 1000]).unwrap();
        download
    }

    fn spent(&self) -> u64 {
        let request = format!("POST /api/inspect\nAuthorization: Bearer {TOKEN}");
        let answer = connect(self.admin).post(&request, r#"{"key": "127.0.0.1"}"#).json();
        BUDGET - answer["rules"][0]["remaining"].as_u64().unwrap()
    }

    /// Runs `work` while clients send, some on a new connection each time. Gives the requests that
    /// failed on a new connection. On an old one, a client must expect to meet the close.
    fn under_load(&self, work: impl FnOnce()) -> u64 {
        let is_done = AtomicBool::new(false);
        let failures = AtomicU64::new(0);
        let client = |keeps_alive: bool| {
            while !is_done.load(SeqCst) {
                let mut wire = TcpStream::connect(self.address).map(Wire::over).ok();
                let mut ask = || {
                    wire.as_mut().is_some_and(|wire| wire.try_ask("GET /").is_ok_and(|answer| answer.status() == 200))
                };
                failures.fetch_add(u64::from(!ask()), SeqCst);
                while keeps_alive && !is_done.load(SeqCst) && ask() {
                    pause(2);
                }
                pause(5);
            }
        };
        let more_requests = || {
            let before = self.app.times().len();
            eventually("requests are served", || self.app.times().len() > before + 100);
        };
        thread::scope(|scope| {
            for keeps_alive in [true, true, false, false] {
                scope.spawn(move || client(keeps_alive));
            }
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                more_requests();
                work();
                more_requests();
            }));
            is_done.store(true, SeqCst);
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
        failures.into_inner()
    }

    /// Every request that the app has seen from 127.0.0.1 has been counted, once.
    fn assert_no_count_is_lost(&self) {
        let served = self.app.requests().iter().filter(|request| request.word(1) == "/").count() as u64;
        eventually("all counts have arrived", || self.spent() >= served);
        assert_eq!(self.spent(), served);
    }
}

fn counting() -> String {
    format!("rule.a = {{ limit = '10/day', burst = {BUDGET} }}")
}

#[test]
fn a_process_that_starts_while_the_old_one_drains_has_all_its_counts_and_saves_them() {
    let site = Site::new(local(free_port()), &counting());
    let mut old = site.start(&mut site.command());
    let mut download = site.download();
    let mut new = None;
    site.under_load(|| {
        old.signal(Signal::TERM);
        new = Some(site.start(&mut site.command()));
    });
    site.assert_no_count_is_lost();
    assert_eq!(connect(site.admin).ask("GET /readyz").status(), 200);
    download.0.read_exact(&mut vec![0; 5_000_000]).unwrap();
    drop(download);
    assert!(old.wait().success());

    let mut new = new.unwrap();
    new.signal(Signal::TERM);
    assert!(new.wait().success());
    let _third = site.start(&mut site.command());
    site.assert_no_count_is_lost();
}

#[test]
fn an_answer_that_the_old_process_is_still_waiting_for_is_counted_by_the_new_one() {
    let site = Site::new(local(free_port()), "rule.a = { limit = '1/day', count_status = 401 }");
    let old = site.start(&mut site.command());
    let mut guess = connect(site.address);
    guess.send("POST /?gate&status=401");
    site.app.wait_for_running(1);
    old.signal(Signal::TERM);
    let _new = site.start(&mut site.command());
    assert_eq!(connect(site.address).ask("GET /").status(), 200);
    site.app.open_gate();
    assert_eq!(guess.read().status(), 401);
    eventually("it counts", || connect(site.address).ask("GET /").status() == 429);
}

#[test]
fn with_no_state_file_the_admin_port_is_shared_only_with_a_process_that_drains() {
    let site = Site::new(local(free_port()), &format!("store.file = false; {NO_LIMIT}"));
    let mut old = site.start(&mut site.command());
    let refused = site.command().args(["--listen", "127.0.0.1:0"]).output().unwrap();
    assert!(both_outputs(&refused).contains(&format!("cannot listen on {}", site.admin)));
    let download = site.download();
    old.signal(Signal::TERM);
    let _new = site.start(&mut site.command());
    drop(download);
    assert!(old.wait().success());
    assert_eq!(connect(site.admin).ask("GET /readyz").status(), 200);
}

/// Starts the binary as systemd does, with `socket` as its descriptor 3.
fn activate(site: &Site, socket: &TcpListener) -> Process {
    let mut shell = command("sh -c");
    shell.args(["exec 3<&0 </dev/null; LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\"", BINARY]);
    shell.current_dir(&site.folder).env("STATE_DIRECTORY", site.folder.path());
    Process::spawn_reading(&mut shell, OwnedFd::from(socket.try_clone().unwrap()).into())
}

fn activated(site: &Site, socket: &TcpListener) -> Process {
    let process = activate(site, socket);
    process.wait_for("listening on http://");
    process
}

#[test]
fn with_an_inherited_socket_a_restart_refuses_no_connection_and_loses_no_count() {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = Site::new(socket.local_addr().unwrap(), &counting());
    let mut first = activated(&site, &socket);
    let download = site.download();
    let mut last = None;
    let failures = site.under_load(|| {
        // Once while the old process drains, and once only after it has gone, as systemd does it.
        first.signal(Signal::TERM);
        let mut second = activated(&site, &socket);
        second.signal(Signal::TERM);
        assert!(second.wait().success());
        last = Some(activated(&site, &socket));
    });
    assert_eq!(failures, 0);
    assert!(!first.has_exited());
    site.assert_no_count_is_lost();
    drop(download);
}

#[test]
fn an_inherited_socket_on_another_address_than_the_files_is_an_error() {
    let socket = TcpListener::bind("127.0.0.2:0").unwrap();
    let site = Site::new(local(socket.local_addr().unwrap().port()), NO_LIMIT);
    let mut process = activate(&site, &socket);
    assert!(!process.wait().success());
    assert!(process.output().contains("give both the same address"), "{}", process.output());
}

#[test]
#[ignore = "needs systemd-socket-activate"]
fn sockets_from_systemd_take_the_place_of_the_addresses_with_their_ports() {
    let [plain, secure] = [(); 2].map(|()| local(free_port()));
    let certificate = Certificate::new("localhost");
    let tls = format!("tls = {{ listen = ':{}', certificates = {} }}", secure.port(), certificate.entry());
    let site = Site::new(local(free_port()), &format!("store.file = false; {tls}; {NO_LIMIT}"));
    let mut activate = command(&format!("systemd-socket-activate -l {secure} -l {} -l {plain} {BINARY}", site.admin));
    let process = Process::spawn(activate.current_dir(&site.folder));
    wait_for_port(plain.port());
    assert_eq!(connect(plain).ask("GET /").status(), 200);
    assert_eq!(certificate.connect(secure, "localhost", "http/1.1").ask("GET /").status(), 200);
    assert_eq!(connect(site.admin).ask("GET /healthz").text(), "ok\n");
    assert!(
        !process.output().contains(&site.address.to_string()),
        "a socket that the file does not name replaces `listen`"
    );
}
