//! Keeping this node's copy of the operators' bans up to date, by fetching only what has changed.

use std::collections::HashMap;

use ipnet::IpNet;

use super::{
    layout,
    session::{Failure, Session},
};
use crate::{
    algorithm::{Span, Timestamp},
    store::StoreError,
};

/// Version 0.1.0 does not list its changes. One that leaves the number of bans as it was is found this late.
const FETCH_ALL_EVERY: Span = Span::from_secs(10 * 60);

/// The bans as Redis has them. Times are Redis's.
#[derive(Default)]
pub struct BanCopy {
    ends: HashMap<String, Timestamp>,
    fetched_at: Option<Timestamp>,
    all_fetched_at: Option<Timestamp>,
    /// Redis has lost its data, and is to be given these.
    pub is_lost: bool,
}

/// Bans one network for a span, if one is given, and fetches what has changed.
pub async fn sync(session: &Session, change: Option<(IpNet, Span)>) -> Result<(), StoreError> {
    let mut copy = session.ban_copy.lock().await;
    let redis_now = session.redis_time(session.clock.now());
    let mut changes = Vec::new();
    if copy.is_lost {
        changes
            .extend(copy.ends.iter().filter_map(|(network, end)| Some((network.clone(), end.remaining(redis_now)?))));
    }
    changes.extend(change.map(|(network, span)| (network.to_string(), span)));

    let is_recent = copy.all_fetched_at.is_some_and(|then| redis_now < then + FETCH_ALL_EVERY);
    let since = if is_recent && !copy.is_lost { copy.fetched_at } else { None };
    let is_complete = exchange(session, &mut copy, since, &changes).await?;
    copy.is_lost = false;
    if !is_complete {
        exchange(session, &mut copy, None, &[]).await?;
    }
    Ok(())
}

/// Runs the script. False if the copy then has another number of bans than Redis.
async fn exchange(
    session: &Session,
    copy: &mut BanCopy,
    since: Option<Timestamp>,
    changes: &[(String, Span)],
) -> Result<bool, Failure> {
    let prefix = &session.config.prefix;
    let server = session.server_of_tag(&layout::bans_name(prefix))?;
    let mut command = redis::cmd("EVAL");
    command.arg(layout::BANS_SCRIPT).arg(2).arg(layout::bans_name(prefix)).arg(layout::ban_changes_name(prefix));
    command.arg(since.map_or(0, Timestamp::as_micros));
    for (network, span) in changes {
        command.arg(network).arg(span.as_micros());
    }
    let (time, count, is_all, bans): (u64, usize, bool, Vec<(String, f64)>) =
        session.in_background(&server, &command).await?;

    let time = Timestamp::from_micros(time);
    copy.fetched_at = Some(time);
    if is_all {
        copy.all_fetched_at = Some(time);
        copy.ends.clear();
    }
    let has_changed = is_all || !bans.is_empty();
    copy.ends.extend(bans.into_iter().map(|(network, end)| (network, Timestamp::from_micros(end as u64))));
    copy.ends.retain(|_, end| *end > time);
    if has_changed {
        session
            .bans
            .replace(copy.ends.iter().filter_map(|(network, &end)| Some((network.parse().ok()?, end))).collect());
    }
    Ok(copy.ends.len() == count)
}
