//! The running process: threads, signals, reloads and shutdown.

mod reload;
mod workers;

use std::{io, net::SocketAddr, num::NonZero, path::Path, sync::Arc, thread, time::Duration};

use tokio::{
    runtime::{self, Runtime},
    signal::unix::{Signal, SignalKind, signal},
    time::{sleep, timeout},
};

pub use reload::Reloader;

use self::workers::Workers;
use crate::{
    admin,
    config::{Config, Listen, Location, warnings},
    limiter::{Maintenance, Wakeup},
    proxy::{Generation, Listener, Shared},
    store::StateFile,
};

/// The part of the shutdown time that is kept for requests to finish in. Held ones must go before it.
const LAST_PART: u32 = 4;

pub struct Server {
    /// Where plain HTTP is served.
    pub address: SocketAddr,
    pub admin_address: Option<SocketAddr>,
    shared: Arc<Shared>,
    workers: Workers,
    maintenance: Maintenance,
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
        let generation = Generation::first(config)?;
        let state_file = open_state_file(&generation, address.port())?;
        let shared = Arc::new(Shared::new(generation));
        limit_connections(&shared, threads);
        let workers = Workers::start(&shared, threads, &listeners)?;
        announce(&shared, threads, admin_address, &listeners);
        if let Some(admin) = admin {
            control.spawn(admin::serve(tokio::net::TcpListener::from_std(admin.socket)?, shared.clone()));
        }
        let maintenance = start_maintenance(&shared, state_file, reloader, threads)?;
        Ok(Self { address, admin_address, shared, workers, maintenance, control, signals })
    }

    /// Serves until `work` ends or SIGTERM or SIGINT comes, then drains and saves.
    pub fn run_while(mut self, work: impl Future<Output = ()>) {
        let [terminate, interrupt, hangup] = &mut self.signals;
        self.control.block_on(async {
            let reload_on_hangup = async {
                while hangup.recv().await.is_some() {
                    self.maintenance.wake();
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
                () = drain(&self.shared) => {}
                _ = interrupt.recv() => {}
            }
        });
        // Requests that are cut off are settled as they are dropped, so the save comes after.
        self.workers.stop();
        drop(self.maintenance);
        self.shared.generation.load().flush_log();
        tracing::info!("stopped");
    }
}

async fn drain(shared: &Shared) {
    let generation = shared.generation.load_full();
    let allowed = generation.config.timeouts.shutdown;
    tracing::info!("shutting down: finishing {} connections, for up to {allowed:?}", shared.connections.open());
    shared.connections.drain();
    generation.limiter.begin_shutdown(generation.limiter.now() + (allowed - allowed / LAST_PART).into());
    let emptied = async {
        while shared.connections.open() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    if timeout(allowed, emptied).await.is_err() {
        tracing::warn!("closing {} connections that have not finished", shared.connections.open());
    }
}

/// A file that the user named must work. The default one need not.
fn open_state_file(generation: &Generation, port: u16) -> io::Result<Option<StateFile>> {
    let open = |path: &Path| {
        let file = generation.limiter.open_state_file(path).map_err(io::Error::other)?;
        tracing::info!("keeping counts in {}", path.display());
        Ok(Some(file))
    };
    match &generation.config.policy.store.location {
        Location::File(path) => open(path),
        Location::Default => {
            let path = StateFile::default_path(port)
                .ok_or_else(|| io::Error::other("there is no home folder to keep state in"));
            path.and_then(|path| open(&path)).or_else(|error| {
                tracing::warn!(
                    "{error}. Counts will not outlive a restart; set `file` in [store] to a path, or to false"
                );
                Ok(None)
            })
        }
        Location::Redis(redis) => {
            tracing::info!("the store is {redis:?}");
            Ok(None)
        }
        Location::Nowhere => Ok(None),
    }
}

/// The limiter's maintenance, whose thread also reloads. It is woken for SIGHUP.
fn start_maintenance(
    shared: &Arc<Shared>,
    state_file: Option<StateFile>,
    mut reloader: Option<Reloader>,
    threads: usize,
) -> io::Result<Maintenance> {
    let limiter = {
        let shared = shared.clone();
        move || shared.generation.load().limiter.clone()
    };
    let shared = shared.clone();
    Maintenance::start(state_file, limiter, move |wakeup| {
        let is_hangup = wakeup == Wakeup::Requested;
        if is_hangup && let Err(error) = shared.generation.load().reopen_log() {
            tracing::error!("{error}");
        }
        if let Some(reloader) = &mut reloader
            && (is_hangup || reloader.change_has_stood())
        {
            reloader.reload(&shared);
            limit_connections(&shared, threads);
        }
    })
}

/// Raises the descriptor limit, and fits `max_connections` to it: each client may need a second
/// descriptor for the app.
fn limit_connections(shared: &Shared, threads: usize) {
    let descriptors = rlimit::increase_nofile_limit(u64::MAX).map_or(1024, |limit| limit as usize);
    let reserved = 24 + 6 * threads;
    shared.connections.set_limit(
        shared.generation.load().config.max_connections.min(descriptors.saturating_sub(reserved) / 2).max(1),
    );
}

fn announce(shared: &Shared, threads: usize, admin: Option<SocketAddr>, listeners: &[Listener]) {
    let config = &shared.generation.load().config;
    let lowered =
        if shared.connections.limit() < config.max_connections { " (as the descriptor limit allows)" } else { "" };
    tracing::info!(
        "Penstock {}, threads: {threads}, connections: up to {}{lowered}",
        env!("CARGO_PKG_VERSION"),
        shared.connections.limit()
    );
    config.routes.iter().for_each(|route| tracing::info!("route {}: {route}", route.name()));
    config.policy.rules.iter().for_each(|rule| tracing::info!("rule {}: {rule}", rule.name));
    warnings(&config.policy).iter().for_each(|warning| tracing::warn!("{warning}"));
    if let Some(address) = admin {
        tracing::info!("admin port on http://{address}");
    }
    for listener in listeners.iter().rev() {
        tracing::info!("listening on {}://{}", if listener.secure { "https" } else { "http" }, listener.address);
    }
}
