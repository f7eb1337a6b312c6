//! Large state files, and killing a proxy that is under load.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::{App, Proxy, Signal, connect, eventually, folder_with, pause, whole};

/// Writes a state file of format 1, in which `count` random keys of `rule.many = { limit = '1000/day' }` have spent one each.
pub fn write_many_keys(path: &Path, count: usize) {
    let now = jiff::Timestamp::now().as_microsecond() as u64;
    let mut file = BufWriter::new(File::create(path).unwrap());
    let mut checksum = crc32fast::Hasher::new();
    let mut write = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes).unwrap();
    };
    write(b"PENSTOCK\x01\0\0\0");
    let start = ((0_u8, now), (2_u8, "many", "default ip"), (3_u8, "", 1_u8, 1000_u64, 86_400_000_000_u64));
    write(&postcard::to_stdvec(&start).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..count {
        let key = (4_u8, random.u64(..).to_be_bytes(), 0_u32, false, 0_u64, now, &[(now, 1_u64)][..]);
        write(&postcard::to_stdvec(&key).unwrap());
    }
    file.write_all(&checksum.finalize().to_le_bytes()).unwrap();
}

/// A proxy that is killed again and again. Each request of its load has a key of its own, which may pass once.
pub struct Crashes {
    app: App,
    folder: Option<TempDir>,
    many: usize,
    reloads: usize,
    keys: usize,
}

/// What one crash did.
pub struct Crash {
    /// The state file was being rewritten.
    pub was_in_a_rewrite: bool,
    /// How many requests passed before the first whose count was lost.
    pub kept: usize,
    /// How long before the crash that one was answered.
    pub oldest_lost: Duration,
}

impl Crashes {
    /// `many` keys make a rewrite take a while.
    pub fn new(many: usize) -> Self {
        let mut crashes = Self { app: App::start(), folder: None, many, reloads: 0, keys: 0 };
        let folder = folder_with(&crashes.config());
        write_many_keys(&folder.path().join("state"), many);
        crashes.folder = Some(folder);
        crashes
    }

    fn config(&self) -> String {
        format!(
            "upstream = '{}'; threads = 1; store = {{ file = 'state', max_keys = 20_000_000 }}; \
             rule.once = {{ limit = '1/day', key = 'bearer' }}; rule.many.limit = '{}/day'; rule.many.match.path = '/many'",
            self.app.address,
            1000 + self.reloads
        )
    }

    /// Starts it, loads it until `wait` returns, and kills it: at once, or during a rewrite.
    pub fn crash(&mut self, in_a_rewrite: bool, wait: impl FnOnce(&Proxy)) -> Crash {
        let proxy = Proxy::in_folder(self.folder.take().unwrap());
        let request = |key: usize| format!("GET /\nAuthorization: Bearer {key}");
        let first = self.keys;
        let is_killed = AtomicBool::new(false);
        let (answered, killed_at) = std::thread::scope(|scope| {
            let load = scope.spawn(|| {
                let mut wire = connect(proxy.address);
                let mut answered = Vec::new();
                while wire.try_ask(&request(first + answered.len())).is_ok() && !is_killed.load(SeqCst) {
                    answered.push(Instant::now());
                    pause(5);
                }
                answered
            });
            wait(&proxy);
            if in_a_rewrite {
                self.wait_for_rewrite(&proxy);
                pause(fastrand::Rng::with_seed(first as u64).u64(..=self.many as u64 / 10_000));
            }
            proxy.process.signal(Signal::KILL);
            let killed_at = Instant::now();
            is_killed.store(true, SeqCst);
            (load.join().unwrap(), killed_at)
        });
        self.keys += answered.len() + 1;
        let folder = proxy.stop(Signal::KILL);
        let was_in_a_rewrite = folder.path().join("state.new").exists();

        let proxy = Proxy::in_folder(folder);
        let log = proxy.process.output();
        assert!(!log.contains("corrupt") && !log.contains("damaged"), "{log}");
        let mut wire = connect(proxy.address);
        let kept = (0..answered.len()).take_while(|index| wire.ask(&request(first + index)).status() == 429).count();
        self.folder = Some(proxy.stop(Signal::KILL));
        Crash { was_in_a_rewrite, kept, oldest_lost: answered.get(kept).map_or(Duration::ZERO, |&at| killed_at - at) }
    }

    /// New numbers for a rule have the file rewritten. That may be over before it is seen, and is then tried again.
    fn wait_for_rewrite(&mut self, proxy: &Proxy) {
        eventually("it is being rewritten", || {
            self.reloads += 1;
            std::fs::write(proxy.path("next"), whole(&self.config())).unwrap();
            std::fs::rename(proxy.path("next"), proxy.path("penstock.toml")).unwrap();
            proxy.process.signal(Signal::HUP);
            (0..3000).any(|_| {
                pause(1);
                std::fs::metadata(proxy.path("state.new")).is_ok_and(|file| file.len() > 0)
            })
        });
    }
}
