//! The image and the compose files, in real containers.
//!
//! No image is pulled. One stand-in, made from this machine's own files, takes the place of the
//! Rust, PHP and Redis images, and the first stage builds on it from vendored crates.

use std::{fs, net::TcpStream, process::Command, thread};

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
            "docker rm -f -v NAME-plain NAME-squatter",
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
    compose("exec -T redis redis-cli FLUSHALL");
    stack.docker(&format!("network connect NAME_store {}", nodes[1]));
    eventually("it rejoins", || is_sharing(1));
    pause(1000);
    assert_eq!(stack.bad_logins(&[1, 0, 1, 0, 1, 0]), [401, 401, 401, 401, 401, 429]);
}
