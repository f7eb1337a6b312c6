//! The addresses of an upstream's name.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// How long a name's addresses are used before it is resolved again. A failure to connect ends that at once.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// How long a look-up is waited for while there are earlier addresses to go on with.
const PATIENCE: Duration = Duration::from_millis(250);

/// There is at most one look-up at a time, which goes on whether or not anyone waits for it.
#[derive(Default)]
pub struct Resolver(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// From the last look-up that worked.
    addresses: Vec<SocketAddr>,
    fresh_until: Option<Instant>,
    /// Why the last look-up failed.
    failure: String,
    running: Option<LookUp>,
}

#[derive(Clone)]
struct LookUp {
    started: Instant,
    /// Its sender is dropped when the look-up ends.
    ended: watch::Receiver<()>,
}

impl Resolver {
    /// The addresses, by a `look_up` if they are not fresh. If that fails or hangs, the earlier ones.
    pub async fn addresses<F>(&self, look_up: impl FnOnce() -> F) -> io::Result<Vec<SocketAddr>>
    where
        F: Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static,
    {
        let (LookUp { started, mut ended }, has_earlier) = {
            let mut state = self.0.lock();
            if state.fresh_until.is_some_and(|until| Instant::now() < until) {
                return Ok(state.addresses.clone());
            }
            let running = state.running.take().filter(|running| running.ended.has_changed().is_ok());
            let running = state.running.insert(running.unwrap_or_else(|| self.start(look_up()))).clone();
            (running, !state.addresses.is_empty())
        };
        if has_earlier {
            let _ = timeout_at(started + PATIENCE, ended.changed()).await;
        } else {
            let _ = ended.changed().await;
        }
        let state = self.0.lock();
        if state.addresses.is_empty() {
            Err(io::Error::other(state.failure.clone()))
        } else {
            Ok(state.addresses.clone())
        }
    }

    /// Has the name resolved again before its addresses are next used.
    pub fn expire(&self) {
        self.0.lock().fresh_until = None;
    }

    fn start(&self, look_up: impl Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static) -> LookUp {
        let (running, ended) = watch::channel(());
        let state = self.0.clone();
        tokio::spawn(async move {
            let _running = running;
            let result = look_up.await;
            let mut state = state.lock();
            match result {
                Ok(addresses) if addresses.is_empty() => state.failure = "the name has no address".into(),
                Ok(addresses) => state.addresses = addresses,
                Err(error) => state.failure = error.to_string(),
            }
            if !state.addresses.is_empty() {
                state.fresh_until = Some(Instant::now() + FRESH_FOR);
            }
        });
        LookUp { started: Instant::now(), ended }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::sleep;

    use super::*;

    const HANG: Duration = Duration::from_secs(30);

    /// The port that `resolver` gives and how long that takes, if a look-up would give `found` after `takes`.
    async fn ask(
        resolver: &Resolver,
        found: Option<u16>,
        takes: Duration,
        calls: &Cell<u32>,
    ) -> (Option<u16>, Duration) {
        let started = Instant::now();
        let look_up = || {
            calls.update(|calls| calls + 1);
            async move {
                sleep(takes).await;
                found.map(|port| vec![([192, 0, 2, 1], port).into()]).ok_or(io::ErrorKind::NotFound.into())
            }
        };
        (resolver.addresses(look_up).await.ok().map(|addresses| addresses[0].port()), started.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn the_addresses_that_worked_are_used_while_a_look_up_hangs() {
        let resolver = Resolver::default();
        let calls = Cell::new(0);
        assert_eq!(ask(&resolver, Some(1), HANG, &calls).await, (Some(1), HANG));
        sleep(FRESH_FOR).await;
        assert_eq!(ask(&resolver, Some(2), HANG, &calls).await, (Some(1), PATIENCE));
        resolver.expire();
        assert_eq!(ask(&resolver, Some(3), HANG, &calls).await, (Some(1), Duration::ZERO));
        sleep(HANG).await;
        assert_eq!(ask(&resolver, Some(3), HANG, &calls).await, (Some(2), Duration::ZERO));
        assert_eq!(calls.get(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_keeps_the_earlier_addresses_and_a_quick_answer_replaces_them() {
        let resolver = Resolver::default();
        let calls = Cell::new(0);
        for (found, expected) in [(None, None), (Some(1), Some(1)), (None, Some(1)), (Some(2), Some(2))] {
            resolver.expire();
            assert_eq!(ask(&resolver, found, PATIENCE / 2, &calls).await.0, expected);
        }
    }
}
