//! Real Redis servers: alone, in a cluster, and under sentinels. `REDIS_SERVER` may name Valkey's.

use std::process::Command;

use tempfile::TempDir;

use super::{Process, eventually, free_port, wait_for_port};

pub struct Redis {
    pub port: u16,
    pub process: Process,
    _folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::on(free_port(), "")
    }

    /// `settings` are lines of its file, separated by `; `.
    pub fn on(port: u16, settings: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let text = format!("port {port}; bind 127.0.0.1; dir {}; {settings}\n", folder.path().display());
        std::fs::write(folder.path().join("redis.conf"), text.replace("; ", "\n")).unwrap();
        let mut command = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.arg(folder.path().join("redis.conf"));
        command.args(if settings.contains("sentinel") {
            &["--sentinel"][..]
        } else {
            &["--save", "", "--repl-diskless-sync-delay", "0"]
        });
        let process = Process::spawn(&mut command);
        wait_for_port(port);
        Self { port, process, _folder: folder }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn ask<T: ::redis::FromRedisValue>(&self, line: &str) -> T {
        let mut connection = ::redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        let mut words = line.split(' ');
        ::redis::cmd(words.next().unwrap()).arg(words.collect::<Vec<_>>()).query(&mut connection).unwrap()
    }

    /// The number after `name` in the output of `INFO`.
    pub fn info(&self, name: &str) -> u64 {
        let info: String = self.ask("INFO everything");
        info.split_once(name)
            .map_or(0, |(_, after)| after.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap())
    }

    /// Three shards, each with `replicas`, and their URL. The primaries come first.
    pub fn cluster(replicas: usize) -> (Vec<Self>, String) {
        let node = |_| {
            let bus = free_port();
            (Self::on(free_port(), &format!("cluster-enabled yes; cluster-port {bus}; cluster-node-timeout 3000")), bus)
        };
        let (nodes, buses): (Vec<_>, Vec<_>) = (0..3 * (1 + replicas)).map(node).unzip();
        for (index, slots) in ["0 5460", "5461 10922", "10923 16383"].iter().enumerate() {
            nodes[index].ask::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            nodes[index].ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        }
        nodes[1..]
            .iter()
            .for_each(|node| node.ask::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {}", nodes[0].port, buses[0])));
        let all_say = |question, test: &dyn Fn(String) -> bool| {
            eventually("the cluster forms", || nodes.iter().all(|node| test(node.ask(question))))
        };
        all_say("CLUSTER NODES", &|known| known.lines().count() == nodes.len() && !known.contains("handshake"));
        for (index, replica) in nodes.iter().enumerate().skip(3) {
            replica.ask::<()>(&format!("CLUSTER REPLICATE {}", nodes[index % 3].ask::<String>("CLUSTER MYID")));
            replica.wait_until_in_step();
        }
        all_say("CLUSTER NODES", &|known| known.matches("slave").count() == 3 * replicas);
        all_say("CLUSTER INFO", &|info| info.contains("cluster_state:ok"));
        let addresses: Vec<_> = nodes.iter().map(|node| format!("127.0.0.1:{}", node.port)).collect();
        (nodes, format!("redis+cluster://{}", addresses.join(",")))
    }

    /// A primary, its replica and a sentinel, and their URL.
    pub fn with_sentinel() -> ([Self; 3], String) {
        let primary = Self::start();
        let replica = Self::on(free_port(), &format!("replicaof 127.0.0.1 {}", primary.port));
        replica.wait_until_in_step();
        let watch = format!(
            "sentinel monitor main 127.0.0.1 {} 1; sentinel down-after-milliseconds main 3000; sentinel failover-timeout main 6000",
            primary.port
        );
        let sentinel = Self::on(free_port(), &watch);
        eventually("the sentinel knows the replica", || {
            format!("{:?}", sentinel.ask::<::redis::Value>("SENTINEL REPLICAS main")).contains("\"ok\"")
        });
        let url = format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", free_port(), sentinel.port);
        ([primary, replica, sentinel], url)
    }

    fn wait_until_in_step(&self) {
        eventually("the replica is in step", || {
            self.ask::<String>("INFO replication").contains("master_link_status:up")
        });
    }
}
