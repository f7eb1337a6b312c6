//! The thread that talks to Redis.

use std::{
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::{runtime, sync::oneshot, task::JoinHandle};

/// The thread ends when this is dropped.
pub struct RedisThread {
    runtime: runtime::Handle,
    /// Each task that the end of the process waits for has a clone.
    tasks: Arc<()>,
    _stop: oneshot::Sender<()>,
}

impl RedisThread {
    pub fn start() -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        thread::Builder::new().name("redis".into()).spawn(move || runtime.block_on(stopped))?;
        Ok(Self { runtime: handle, tasks: Arc::default(), _stop: stop })
    }

    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        let counted = self.tasks.clone();
        self.runtime.spawn(async move {
            let _counted = counted;
            task.await
        })
    }

    /// Starts a task that is not waited for.
    pub fn spawn_unawaited(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Blocks until every other task has ended, for at most `limit`.
    pub fn wait_until_idle(&self, limit: Duration) {
        let started = Instant::now();
        while Arc::strong_count(&self.tasks) > 1 && started.elapsed() < limit {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
