//! The image and the compose files, in real containers.
//!
//! No image is pulled. One stand-in, made from this machine's own files, takes the place of the
//! Rust, PHP and Redis images, and the first stage builds on it from vendored crates.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    process::Command,
    thread,
};

use tempfile::TempDir;

use crate::support::*;

/// Images, and a copy of the repository. All that was made from them is removed on drop.
struct Stack {
    name: String,
    folder: TempDir,
    ports: [u16; 2],
}

impl Stack {
    fn build() -> Self {
        let stack = Self {
            name: format!("penstocktest{}", std::process::id()),
            folder: TempDir::new().unwrap(),
            ports: [free_port(), free_port()],
        };
        run(Command::new(source("tests/it/stand-in.sh")).arg(stack.folder.path()).arg(format!("{}-base", stack.name)));
        stack.docker("build --network none -f docker/Dockerfile --build-arg RUST_IMAGE=NAME-base -t NAME .");
        stack
    }

    /// `NAME` in `line` stands for the stack's.
    fn command(&self, line: &str) -> Command {
        let mut command = command(&line.replace("NAME", &self.name));
        command
            .current_dir(self.folder.path())
            .env("COMPOSE_PROJECT_NAME", &self.name)
            .env("PENSTOCK_IMAGE", &self.name);
        command.envs(["PHP_IMAGE", "REDIS_IMAGE"].map(|variable| (variable, format!("{}-base", self.name))));
        command.envs(["PUBLISH", "PUBLISH_TWO"].into_iter().zip(self.ports.map(|port| local(port).to_string())));
        command
    }

    fn docker(&self, line: &str) -> String {
        run(&mut self.command(&format!("docker {line}"))).trim().into()
    }

    fn compose(&self, file: &str, line: &str) -> String {
        run(&mut self.command(&format!("docker-compose -f docker/{file}.yaml {line}"))).trim().into()
    }

    fn try_ask(&self, node: usize, request: &str) -> Option<u16> {
        Some(Wire::over(TcpStream::connect(local(self.ports[node])).ok()?).try_ask(request).ok()?.status())
    }

    fn wait_for(&self, node: usize, status: u16) {
        eventually(&format!("a page gets {status}"), || {
            pause(200);
            self.try_ask(node, "GET /") == Some(status)
        });
    }

    fn bad_logins(&self, nodes: &[usize]) -> Vec<u16> {
        nodes.iter().map(|&node| self.try_ask(node, "POST /login\nContent-Length: 0").unwrap()).collect()
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        for line in [
            "docker rm -f -v NAME-plain NAME-squatter NAME-limited",
            "docker-compose -f docker/compose.redis.yaml down -v -t 1 --remove-orphans",
            "docker-compose -f docker/compose.yaml down -v -t 1",
            "docker rmi NAME NAME-base",
        ] {
            let _ = self.command(line).output();
        }
    }
}

#[test]
#[ignore = "needs docker, docker-compose, php and redis-server"]
fn the_image_and_both_compose_files_work() {
    let stack = Stack::build();
    the_image_is_small_and_runs_from_variables(&stack);
    no_flood_has_it_killed_in_128_megabytes(&stack);
    heavy_use_goes_on_in_256_megabytes(&stack);
    the_sidecar_keeps_counts_finds_a_new_app_and_stops_gently(&stack);
    two_nodes_share_a_limit_through_an_outage(&stack);
}

fn the_image_is_small_and_runs_from_variables(stack: &Stack) {
    assert!(stack.docker("image inspect -f {{.Size}} NAME").parse::<u64>().unwrap() < 15_000_000);
    let folder = format!("-v {}:/etc/penstock/penstock.toml", stack.folder.path().join("config").display());
    for mount in ["", &folder] {
        let said =
            both_outputs(&stack.command(&format!("docker run --rm --network none {mount} NAME")).output().unwrap());
        assert!(said.lines().count() == 1, "{said}");
        assert!(said.contains("PENSTOCK_UPSTREAM"), "{said}");
    }
    stack.docker("run -d --name NAME-plain --network none --read-only --cpus 1 -e PENSTOCK_UPSTREAM=127.0.0.1:1 -e PENSTOCK_LIMIT=1/s NAME");
    let log = || both_outputs(&stack.command("docker logs NAME-plain").output().unwrap());
    eventually("it starts", || log().contains("listening on"));
    assert!(log().contains("threads: 1,"), "{}", log());
    assert!(log().contains("keeping counts in /var/lib/penstock/state-8080"), "{}", log());
    assert_eq!(
        (stack.docker("exec NAME-plain penstock health"), stack.docker("inspect -f {{.Config.User}} NAME-plain")),
        ("ok".into(), "65532:65532".into())
    );
}

/// The image with a limit on its memory, on the host's loopback so that clients keep their addresses.
struct Limited<'a> {
    stack: &'a Stack,
    certificate: Certificate,
    plain: SocketAddr,
    secure: SocketAddr,
    admin: SocketAddr,
    _app: BusyApp,
    _folder: TempDir,
}

impl<'a> Limited<'a> {
    fn start(stack: &'a Stack, limits: &str) -> Self {
        let app = BusyApp::start();
        let certificate = Certificate::new("localhost");
        let [plain, secure, admin] = [(); 3].map(|()| local(free_port()));
        let config = flooded_config(&format!("listen = '{plain}'; admin.listen = '{admin}'"), &app, &certificate);
        let tls = format!("tls = {{ listen = '{secure}', certificates = {{ cert = 'pem', key = 'key' }} }}");
        let folder = folder_with(&config.replace(&certificate.config(), &tls));
        for ending in ["pem", "key"] {
            fs::copy(certificate.file(ending), folder.path().join(ending)).unwrap();
        }
        run(command("chmod -R a+rX").arg(folder.path()));
        let mount = format!("-v {}:/etc/penstock", folder.path().display());
        stack.docker(&format!("run -d --name NAME-limited --network host {limits} {mount} NAME"));
        wait_for_port(admin.port());
        Self { stack, certificate, plain, secure, admin, _app: app, _folder: folder }
    }

    fn flooder(&self) -> Flooder<'_> {
        Flooder::new(self.plain, self.secure, &self.certificate)
    }

    fn log(&self) -> String {
        both_outputs(&self.stack.command("docker logs NAME-limited").output().unwrap())
    }

    /// Checks that it has lived, and has kept under `max_memory`.
    fn finish(self, max_memory: u64, what: &str) {
        let state = self.stack.docker("inspect -f {{.State.Running}},{{.State.OOMKilled}},{{.State.Pid}} NAME-limited");
        let pid = state.strip_prefix("true,false,").unwrap_or_else(|| panic!("{what}: {state}"));
        let peak = process_memory(pid.parse().unwrap(), "VmHWM").unwrap();
        println!("{what}: at most {} MB", peak / 1_000_000);
        assert!(peak < max_memory, "{what}: {peak}");
        assert!(!self.log().contains("ERROR"), "{}", self.log());
        self.stack.docker("rm -f -v NAME-limited");
    }
}

fn no_flood_has_it_killed_in_128_megabytes(stack: &Stack) {
    const LIMITS: &str = "--memory 128000000 --memory-swap 128000000";
    for floods in Flood::ALL.chunks(1).chain([&Flood::ALL[..]]) {
        let limited = Limited::start(stack, LIMITS);
        let guess = || connect_from(3, limited.plain).ask("POST /xmlrpc.php").status();
        assert_eq!(count(&[(); 11].map(|()| guess()), 429), 1);
        let flooder = limited.flooder();
        with_a_polite_client(limited.plain, limited.admin, || {
            flooder.send(floods);
            pause(1000);
        });
        drop(flooder);
        assert_eq!(guess(), 429);
        assert!(limited.log().contains("up to 96.0 MB (three quarters"), "{}", limited.log());
        limited.finish(96_000_000, &format!("{floods:?}"));
    }

    let limited = Limited::start(stack, &format!("{LIMITS} --ulimit nofile=4096"));
    let flooder = limited.flooder();
    let mut statuses = Vec::new();
    with_a_polite_client(limited.plain, limited.admin, || statuses = flooder.run(flooder.slow_streams()));
    assert_eq!(count(&statuses, Some(200)) + count(&statuses, Some(503)), 4100);
    drop(flooder);
    limited.finish(96_000_000, &format!("4,096 descriptors, {} of 4,100 streams served", count(&statuses, Some(200))));
}

fn heavy_use_goes_on_in_256_megabytes(stack: &Stack) {
    const LIMITS: &str = "--memory 256000000 --memory-swap 256000000 --ulimit nofile=20000";
    let limited = Limited::start(stack, LIMITS);
    assert_eq!(limited.flooder().websockets(5000), 5000);
    limited.finish(192_000_000, "WebSockets");
    let limited = Limited::start(stack, LIMITS);
    assert_eq!(limited.flooder().steady_downloads(1000), 1000);
    limited.finish(192_000_000, "steady downloads");
}

fn the_sidecar_keeps_counts_finds_a_new_app_and_stops_gently(stack: &Stack) {
    let compose = |line| stack.compose("compose", line);
    compose("up -d --no-build");
    stack.wait_for(0, 200);
    assert_eq!(stack.bad_logins(&[0; 6]), [401, 401, 401, 401, 401, 429]);
    compose("restart penstock");
    stack.wait_for(0, 200);
    assert_eq!(stack.bad_logins(&[0]), [429]);

    // Another container takes the app's address, so that the new app has a different one.
    let address = || {
        stack.docker(&format!(
            "inspect -f {{{{range.NetworkSettings.Networks}}}}{{{{.IPAddress}}}}{{{{end}}}} {}",
            compose("ps -q app")
        ))
    };
    let before = address();
    compose("rm -s -f app");
    stack.docker("run -d --name NAME-squatter --network NAME_default NAME-base sleep 600");
    compose("up -d --no-build app");
    stack.wait_for(0, 200);
    assert_ne!(address(), before);
    stack.docker("rm -f NAME-squatter");

    let (penstock, mut slow) = (compose("ps -q penstock"), connect(local(stack.ports[0])));
    slow.ask("GET /");
    slow.send("GET /slow");
    pause(500);
    thread::scope(|scope| {
        scope.spawn(|| stack.docker(&format!("stop {penstock}")));
        assert!(slow.read().text().contains("That took a while."));
    });
    assert_eq!(stack.docker(&format!("inspect -f {{{{.State.ExitCode}}}} {penstock}")), "0");
    compose("down -v -t 1");
}

fn two_nodes_share_a_limit_through_an_outage(stack: &Stack) {
    // A busy machine can take longer than the default to answer, which would count as an outage.
    let file = stack.folder.path().join("docker/shared-limits/penstock.toml");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("[store]", "[store]\ntimeout = '3s'")).unwrap();
    let compose = |line| stack.compose("compose.redis", line);
    compose("up -d --no-build");
    let nodes = ["ps -q one", "ps -q two"].map(compose);
    let is_sharing = |node: usize| {
        let log = both_outputs(&stack.command(&format!("docker logs {}", nodes[node])).output().unwrap());
        log.matches("is not usable").count() == log.matches("is back").count()
    };
    for node in [0, 1] {
        stack.wait_for(node, 200);
        eventually("it has Redis", || is_sharing(node));
    }
    assert_eq!(stack.bad_logins(&[0, 1, 0, 1, 0, 1, 0]), [401, 401, 401, 401, 401, 429, 429]);

    stack.docker(&format!("network disconnect NAME_store {}", nodes[1]));
    eventually("it is cut off", || !is_sharing(1));
    assert_eq!((stack.try_ask(1, "GET /"), stack.bad_logins(&[1])), (Some(200), vec![429]));
    stack.docker(&format!("network connect NAME_store {}", nodes[1]));
    eventually("it rejoins", || is_sharing(1));
    assert_eq!(stack.bad_logins(&[1, 0]), [429, 429]);
    compose("exec -T redis redis-cli FLUSHALL");
    // A node remembers a refusal for a second.
    pause(1100);
    assert_eq!(stack.bad_logins(&[1, 0, 1, 0, 1, 0]), [401, 401, 401, 401, 401, 429]);
}
