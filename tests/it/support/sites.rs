//! Sites with four workers, a home page with assets, and a slow search: a scripted one, and WordPress.

use std::{convert::Infallible, fs, net::SocketAddr, sync::Arc, time::Duration};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tempfile::TempDir;
use tokio::{
    net::TcpSocket,
    runtime::{Builder, Runtime},
    sync::Semaphore,
    time::sleep,
};

use super::{Process, Signal, command, eventually, free_port, local, run, source, wait_for_port};

const WORKERS: usize = 4;

/// A search takes a worker for 220 ms, the page for 60 ms, and each of its 30 assets for no time to speak of.
/// An upload has its worker while it arrives. Work is done in order, and even if its client has left.
pub struct ScriptedSite {
    pub address: SocketAddr,
    _runtime: Runtime,
}

impl ScriptedSite {
    pub fn start() -> Self {
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let _context = runtime.enter();
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(local(0)).unwrap();
        let listener = socket.listen(4096).unwrap();
        let address = listener.local_addr().unwrap();
        let workers = Arc::new(Semaphore::new(WORKERS));
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let workers = workers.clone();
                let service = service_fn(move |request| {
                    let work = tokio::spawn(answer(request, workers.clone()));
                    async { Ok::<_, Infallible>(Response::new(work.await.unwrap_or_default())) }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        Self { address, _runtime: runtime }
    }
}

async fn answer(request: Request<Incoming>, workers: Arc<Semaphore>) -> String {
    let _worker = workers.acquire().await;
    let (head, body) = request.into_parts();
    let _ = body.collect().await;
    if head.uri.path() != "/" {
        return "asset".into();
    }
    sleep(Duration::from_millis(if head.uri.query().is_some() { 220 } else { 60 })).await;
    (0..30).fold("<title>Site</title>".into(), |page, number| page + &format!("<img src='/{number}.png'>"))
}

/// Debian's WordPress on MariaDB, nginx and PHP-FPM, with enough posts for a search to be slow. It
/// makes no request of its own, and only nginx has a port.
pub struct WordPress {
    pub address: SocketAddr,
    php: Process,
    _others: [Process; 2],
    _folder: TempDir,
}

impl WordPress {
    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().display();
        run(&mut command(&format!("cp -rL /usr/share/wordpress {path}/site")));
        for name in ["wp-config.php", "install.php"] {
            fs::copy(source("tests/it/fixtures/wordpress").join(name), folder.path().join("site").join(name)).unwrap();
        }

        let data = format!("--no-defaults --datadir={path}/data --user={}", run(&mut command("id -un")));
        run(&mut command(&format!("mariadb-install-db {data} --skip-test-db")));
        let database = Process::spawn(&mut command(&format!(
            "mariadbd {data} --skip-networking --skip-grant-tables --socket={path}/database.sock"
        )));
        database.wait_for("ready for connections");
        run(&mut command(&format!("php {path}/site/install.php")));

        let pool = format!(
            "[global]\nerror_log = {path}/php.log\n[site]\nlisten = {path}/php.sock\npm = static\npm.max_children = {WORKERS}\n"
        );
        fs::write(folder.path().join("php.conf"), pool).unwrap();
        let version = run(command("php -r").arg("echo PHP_MAJOR_VERSION, '.', PHP_MINOR_VERSION;"));
        let php = Process::spawn(&mut command(&format!("php-fpm{version} -F -R -y {path}/php.conf")));
        eventually("PHP listens", || folder.path().join("php.sock").exists());

        let address = local(free_port());
        let nginx = Process::nginx(
            folder.path(),
            &format!(
                "include /etc/nginx/mime.types; server {{ listen {address}; root {path}/site; index index.php;
                   location ~ \\.php$ {{ include /etc/nginx/fastcgi.conf; fastcgi_param HTTP_HOST $http_host;
                     fastcgi_pass unix:{path}/php.sock; }} }}"
            ),
        );
        wait_for_port(address.port());
        Self { address, php, _others: [nginx, database], _folder: folder }
    }
}

impl Drop for WordPress {
    /// Killing PHP-FPM would leave its workers running.
    fn drop(&mut self) {
        self.php.signal(Signal::TERM);
        self.php.wait();
    }
}
