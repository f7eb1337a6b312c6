//! Finding the primaries: the one that is written, the one that sentinels name, or a cluster's.

use std::{ops::RangeInclusive, sync::Arc};

use redis::{ErrorKind, FromRedisValue, RedisError, RedisResult, Value};

use super::{
    connection::{Connection, TIMEOUT, host_of, with_timeout},
    layout::SLOTS,
    server::{Server, Servers},
};
use crate::config::{RedisConfig, Topology};

/// Slots, and the address of their primary.
type Range = (RangeInclusive<u16>, String);

/// The servers as they are now. Those in `known` that still have slots stay as they are.
pub async fn discover(config: &RedisConfig, known: &Servers) -> RedisResult<Servers> {
    let mut found = match &config.topology {
        Topology::Single => vec![(0..=SLOTS - 1, config.nodes.concat())],
        Topology::Sentinel { primary } => {
            let questions = config.nodes.iter().map(|address| ask_sentinel(config, address, primary)).collect();
            vec![(0..=SLOTS - 1, first_answer(questions).await?)]
        }
        Topology::Cluster => {
            let known = known.each();
            let connected =
                known.iter().filter_map(|(_, server)| Some((&server.address, Some(server.connection.load_full()?))));
            let others = config.nodes.iter().chain(known.iter().map(|(_, server)| &server.address));
            let nodes = connected.chain(others.map(|address| (address, None)));
            let questions: Vec<_> =
                nodes.map(|(address, connection)| ask_cluster(config, address, connection)).collect();
            first_answer(questions).await?
        }
    };
    found.sort_by_key(|(slots, _)| *slots.start());
    let mut servers = Servers::default();
    for (slots, address) in found {
        let same = known.ranges.iter().chain(&servers.ranges).find(|(_, server)| server.address == address);
        let server = same.map_or_else(|| Server::new(address.clone()).into(), |(_, server)| server.clone());
        servers.ranges.push((slots, server));
    }
    Ok(servers)
}

async fn first_answer<T>(questions: Vec<impl Future<Output = RedisResult<T>>>) -> RedisResult<T> {
    let mut failure = mistake("there is nobody to ask");
    for question in questions {
        match with_timeout(TIMEOUT, question).await {
            Ok(answer) => return Ok(answer),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn ask_sentinel(config: &RedisConfig, address: &str, name: &str) -> RedisResult<String> {
    let connection = Connection::to_sentinel(config, address).await?;
    let primary: Option<(String, u16)> =
        connection.query(redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(name)).await?;
    let (host, port) = primary.ok_or_else(|| mistake("the sentinel knows no primary of that name"))?;
    Ok(join(&host, port))
}

async fn ask_cluster(
    config: &RedisConfig,
    address: &str,
    connection: Option<Arc<Connection>>,
) -> RedisResult<Vec<Range>> {
    let connection = match connection {
        Some(connection) => connection,
        None => Connection::to_server(config, address).await?.into(),
    };
    let reply: Vec<Vec<Value>> = connection.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
    let ranges: Option<Vec<_>> = reply.iter().map(|range| read_range(range, address)).collect();
    ranges.filter(|ranges| !ranges.is_empty()).ok_or_else(|| mistake("the cluster has no slots"))
}

/// A node that leaves the host out means the one at which it was asked.
fn read_range(range: &[Value], asked: &str) -> Option<Range> {
    let [first, last, Value::Array(primary), ..] = range else { return None };
    let [host, port, ..] = &primary[..] else { return None };
    let number = |value| u16::from_redis_value_ref(value).ok();
    let host = String::from_redis_value_ref(host).ok().filter(|host| !host.is_empty());
    Some((number(first)?..=number(last)?, join(host.as_deref().unwrap_or(host_of(asked)), number(port)?)))
}

fn join(host: &str, port: u16) -> String {
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn mistake(what: &'static str) -> RedisError {
    (ErrorKind::InvalidClientConfig, what).into()
}
