//! The rule for who makes room.
//!
//! First go the connections that are ending, then the idle and then the stalled, in each case those
//! that have been so longest. Last go active connections, always from the client that holds most.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use ipnet::IpNet;
use tokio::time::Instant;

use super::holder::{Standing, Summary};

/// A connection that holds some of what is short.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub id: usize,
    pub held: usize,
    /// What that counts as, when it is compared with others.
    pub weight: usize,
    pub summary: Summary,
}

/// Of connections that weigh the same, the highest goes first: one that has made no request, and then the oldest.
type TieBreak = Reverse<(bool, Instant)>;

impl Candidate {
    fn tie_break(&self) -> TieBreak {
        Reverse((self.summary.has_made_request, self.summary.since))
    }
}

/// Who needs the room. That decides which active connections may be closed for it.
#[derive(Clone, Copy)]
pub enum Claimant {
    /// One that can do without. None is closed.
    Optional,
    /// A new connection of this client. Only another client's is closed, and never a trusted proxy's.
    NewConnection(Option<IpNet>),
    /// What has already arrived, or one of a connection's first few requests. Any is closed.
    Essential,
}

/// What came of looking for room.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    /// Connections are closing.
    Coming,
    /// There is nothing that may be closed.
    Unavailable,
    /// Nor should the claimant wait: it holds most itself, and others need the room too.
    Denied,
}

/// An amount to be freed.
#[derive(Clone, Copy)]
pub struct Shortfall {
    pub needed: usize,
    /// More than that, so that the next claimants need not look. Active connections are not closed
    /// for it, unless the claimant is essential.
    pub wanted: usize,
}

/// The connections to close, in order.
pub fn choose(candidates: Vec<Candidate>, shortfall: Shortfall, claimant: Claimant) -> Result<Vec<Candidate>, Room> {
    let (active, mut inactive): (Vec<_>, Vec<_>) =
        candidates.into_iter().partition(|candidate| candidate.summary.standing == Standing::Active);
    inactive
        .sort_unstable_by_key(|Candidate { summary, .. }| (summary.standing, summary.client.is_none(), summary.since));
    let mut victims = Vec::new();
    let mut freed = 0;
    for candidate in inactive {
        if freed >= shortfall.wanted {
            break;
        }
        freed += candidate.held;
        victims.push(candidate);
    }

    let mut otherwise = Room::Unavailable;
    if freed < shortfall.needed {
        match claimant {
            Claimant::Optional => {}
            Claimant::Essential => {
                let mut clients = Clients::holding(active);
                while freed < shortfall.wanted
                    && let Some(candidate) = clients.take_from_largest()
                {
                    freed += candidate.held;
                    victims.push(candidate);
                }
            }
            Claimant::NewConnection(client) => {
                let has_others = active.iter().any(|candidate| candidate.summary.client != client);
                let untrusted = active.into_iter().filter(|candidate| candidate.summary.client.is_some());
                match Clients::holding(untrusted.collect()).take_from_largest() {
                    Some(candidate) if candidate.summary.client != client => victims.push(candidate),
                    Some(_) if has_others => otherwise = Room::Denied,
                    _ => {}
                }
            }
        }
    }
    if victims.is_empty() { Err(otherwise) } else { Ok(victims) }
}

/// Active connections, by client.
struct Clients {
    /// Each client's connections, the first to be closed last.
    connections: Vec<Vec<Candidate>>,
    ranks: BinaryHeap<ClientRank>,
}

/// The client that ranks highest loses a connection.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ClientRank {
    weight: usize,
    next: TieBreak,
    index: usize,
}

impl Clients {
    fn holding(candidates: Vec<Candidate>) -> Self {
        let mut by_client = HashMap::<IpNet, Vec<Candidate>>::default();
        let mut connections = Vec::new();
        for candidate in candidates {
            match candidate.summary.client {
                Some(client) => by_client.entry(client).or_default().push(candidate),
                None => connections.push(vec![candidate]),
            }
        }
        connections.extend(by_client.into_values());
        let mut clients = Self { connections, ranks: BinaryHeap::new() };
        for index in 0..clients.connections.len() {
            let own = &mut clients.connections[index];
            own.sort_unstable_by_key(|candidate| (candidate.weight, candidate.tie_break()));
            let weight = own.iter().map(|candidate| candidate.weight).sum();
            clients.rank(index, weight);
        }
        clients
    }

    fn rank(&mut self, index: usize, weight: usize) {
        if let Some(next) = self.connections[index].last() {
            self.ranks.push(ClientRank { weight, next: next.tie_break(), index });
        }
    }

    /// The largest connection of the client that holds most.
    fn take_from_largest(&mut self) -> Option<Candidate> {
        let ClientRank { weight, index, .. } = self.ranks.pop()?;
        let candidate = self.connections[index].pop()?;
        self.rank(index, weight - candidate.weight);
        Some(candidate)
    }
}

#[cfg(test)]
mod tests {
    use std::{net::IpAddr, time::Duration};

    use super::{
        Standing::{Active, Ending, Idle, Stalled},
        *,
    };

    /// Client 0 is a trusted proxy.
    fn client(number: u8) -> Option<IpNet> {
        (number > 0).then(|| IpAddr::from([192, 0, 2, number]).into())
    }

    /// Each connection is its client, standing and holding, the oldest first. Gives the victims' positions.
    fn victims(connections: &[(u8, Standing, usize)], needed: usize, claimant: Claimant) -> Result<Vec<usize>, Room> {
        let start = Instant::now();
        let candidates = connections.iter().enumerate().map(|(id, &(number, standing, held))| {
            let since = start + Duration::from_secs(id as u64);
            let summary = Summary { client: client(number), standing, since, has_made_request: true };
            Candidate { id, held, weight: held, summary }
        });
        let chosen = choose(candidates.collect(), Shortfall { needed, wanted: needed }, claimant)?;
        Ok(chosen.iter().map(|victim| victim.id).collect())
    }

    #[test]
    fn ending_go_before_idle_before_stalled_before_active() {
        let all = [(1, Active, 9), (2, Stalled, 1), (0, Idle, 1), (3, Idle, 1), (4, Idle, 1), (5, Ending, 1)];
        assert_eq!(victims(&all, 99, Claimant::Essential), Ok(vec![5, 3, 4, 2, 1, 0]));
        assert_eq!(victims(&all, 99, Claimant::Optional), Ok(vec![5, 3, 4, 2, 1]));
        assert_eq!(victims(&all, 2, Claimant::Essential), Ok(vec![5, 3]));
        assert_eq!(victims(&all[..1], 1, Claimant::Optional), Err(Room::Unavailable));
    }

    #[test]
    fn a_client_loses_connections_only_while_it_holds_most() {
        let all = [(1, Active, 5), (2, Active, 2), (2, Active, 3), (2, Active, 2), (3, Active, 1)];
        assert_eq!(victims(&all, 10, Claimant::Essential), Ok(vec![2, 0, 1]));
    }

    #[test]
    fn a_trusted_proxys_connections_are_not_added_up() {
        let all = [(0, Active, 2), (0, Active, 2), (0, Active, 4), (1, Active, 3)];
        assert_eq!(victims(&all, 7, Claimant::Essential), Ok(vec![2, 3]));
    }

    #[test]
    fn a_new_connection_displaces_only_another_clients() {
        let all = [(0, Active, 1), (1, Active, 1), (2, Active, 1), (2, Active, 1)];
        let newcomer = |number| Claimant::NewConnection(client(number));
        assert_eq!(victims(&all, 1, newcomer(3)), Ok(vec![2]));
        assert_eq!(victims(&all, 1, newcomer(0)), Ok(vec![2]));
        assert_eq!(victims(&all, 1, newcomer(2)), Err(Room::Denied));
        assert_eq!(victims(&all[2..], 1, newcomer(2)), Err(Room::Unavailable));
        assert_eq!(victims(&all[..1], 1, newcomer(3)), Err(Room::Unavailable));
    }
}
