//! The running process: threads, signals, housekeeping and shutdown.

mod housekeeping;
mod reload;
mod workers;

use std::{io, net::SocketAddr, num::NonZero, sync::Arc, thread, time::Duration};

use tokio::{
    runtime::{self, Runtime},
    signal::unix::{Signal, SignalKind, signal},
    time::{sleep, timeout},
};

pub use reload::Reloader;

use self::{housekeeping::Housekeeping, workers::Workers};
use crate::{
    admin,
    config::{Config, Listen, Location, warnings},
    limiter::{Keeper, Limiter},
    proxy::{Census, Hub, Listener, Site},
    store::StateFile,
};

/// The part of the shutdown time that is kept for requests to finish in. Held ones must go before it.
const LAST_PART: u32 = 4;

pub struct Server {
    /// Where plain HTTP is served.
    pub address: SocketAddr,
    pub admin_address: Option<SocketAddr>,
    hub: Arc<Hub>,
    workers: Workers,
    housekeeping: Housekeeping,
    /// For signals and the admin port, which so answer while every worker is busy.
    control: Runtime,
    signals: [Signal; 3],
}

impl Server {
    /// Binds every port, restores the state and starts serving.
    pub fn start(config: Config, reloader: Option<Reloader>) -> io::Result<Self> {
        let control = runtime::Builder::new_current_thread().enable_all().build()?;
        let _context = control.enter();
        let signals =
            [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];

        let bind_all = |all: &[Listen], secure| {
            all.iter().map(|&one| Listener::bind(one, all, secure)).collect::<io::Result<Vec<_>>>()
        };
        let mut listeners = bind_all(&config.ports.listen, false)?;
        listeners.extend(bind_all(config.tls.as_ref().map_or(&[], |tls| &tls.listen), true)?);
        let admin = config.ports.admin.as_ref().map(|admin| Listener::bind(admin.listen, &[], false)).transpose()?;
        let (address, admin_address) = (listeners[0].address, admin.as_ref().map(|admin| admin.address));

        let threads = config.threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZero::get));
        let site = Site::new(config, None, |config| Limiter::new(config.policy.clone()))?;
        let keeper = keeper(&site, address.port())?;
        let hub = Arc::new(Hub::new(site, Census::default()));
        limit_connections(&hub, threads);
        let workers = Workers::start(&hub, threads, &listeners)?;
        announce(&hub, threads, admin_address, &listeners);
        if let Some(admin) = admin {
            control.spawn(admin::serve(tokio::net::TcpListener::from_std(admin.socket)?, hub.clone()));
        }
        let housekeeping = Housekeeping::start(hub.clone(), keeper, reloader, threads)?;
        Ok(Self { address, admin_address, hub, workers, housekeeping, control, signals })
    }

    /// Serves until `work` ends or SIGTERM or SIGINT comes, then drains and saves.
    pub fn run_while(mut self, work: impl Future<Output = ()>) {
        let [terminate, interrupt, hangup] = &mut self.signals;
        self.control.block_on(async {
            let reload_on_hangup = async {
                while hangup.recv().await.is_some() {
                    self.housekeeping.reload();
                }
            };
            tokio::select! {
                () = work => {}
                () = reload_on_hangup => {}
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            self.workers.stop_accepting();
            // A second Ctrl-C means now.
            tokio::select! {
                () = drain(&self.hub) => {}
                _ = interrupt.recv() => {}
            }
        });
        // Requests that are cut off are settled as they are dropped, so the save comes after.
        self.workers.stop();
        self.housekeeping.stop();
        self.hub.site.load().flush_log();
        tracing::info!("stopped");
    }
}

async fn drain(hub: &Hub) {
    let site = hub.site.load_full();
    let (allowed, shared) = (site.config.timeouts.shutdown, &site.limiter.shared);
    tracing::info!("shutting down: finishing {} connections, for up to {allowed:?}", hub.census.open());
    hub.census.drain();
    shared.close(shared.clock.now() + (allowed - allowed / LAST_PART).as_micros() as u64);
    let emptied = async {
        while hub.census.open() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    if timeout(allowed, emptied).await.is_err() {
        tracing::warn!("closing {} connections that have not finished", hub.census.open());
    }
}

/// A file that the user named must work. The default one need not.
fn keeper(site: &Site, port: u16) -> io::Result<Keeper> {
    let open = |path: &std::path::Path| {
        let keeper = Keeper::with_file(&site.limiter, path).map_err(io::Error::other)?;
        tracing::info!("keeping counts in {}", path.display());
        Ok(keeper)
    };
    match &site.config.policy.store.location {
        Location::File(path) => open(path),
        Location::Default => {
            let path = StateFile::default_path(port)
                .ok_or_else(|| io::Error::other("there is no home folder to keep state in"));
            Ok(path.and_then(|path| open(&path)).unwrap_or_else(|error| {
                tracing::warn!(
                    "{error}. Counts will not outlive a restart; set `file` in [store] to a path, or to false"
                );
                Keeper::default()
            }))
        }
        Location::Redis(redis) => {
            tracing::info!("the store is {redis:?}");
            Ok(Keeper::default())
        }
        Location::Nowhere => Ok(Keeper::default()),
    }
}

/// Raises the descriptor limit, and fits `max_connections` to it: each client may need a second
/// descriptor for the app.
fn limit_connections(hub: &Hub, threads: usize) {
    let descriptors = rlimit::increase_nofile_limit(u64::MAX).map_or(1024, |limit| limit as usize);
    let reserved = 24 + 6 * threads;
    hub.census.set_limit(hub.site.load().config.max_connections.min(descriptors.saturating_sub(reserved) / 2).max(1));
}

fn announce(hub: &Hub, threads: usize, admin: Option<SocketAddr>, listeners: &[Listener]) {
    let config = &hub.site.load().config;
    let lowered = if hub.census.limit() < config.max_connections { " (as the descriptor limit allows)" } else { "" };
    tracing::info!(
        "Penstock {}, threads: {threads}, connections: up to {}{lowered}",
        env!("CARGO_PKG_VERSION"),
        hub.census.limit()
    );
    config.routes.iter().for_each(|route| tracing::info!("route {}: {route}", route.name));
    config.policy.rules.iter().for_each(|rule| tracing::info!("rule {}: {rule}", rule.name));
    warnings(&config.policy).iter().for_each(|warning| tracing::warn!("{warning}"));
    admin.inspect(|address| tracing::info!("admin port on http://{address}"));
    for listener in listeners.iter().rev() {
        tracing::info!("listening on {}://{}", if listener.secure { "https" } else { "http" }, listener.address);
    }
}
