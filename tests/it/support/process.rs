//! Other programs, which end when their handle is dropped.

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpStream},
    path::Path,
    process::{Child, Command, ExitStatus, Output, Stdio},
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::NamedTempFile;

use super::eventually;

/// A port for a program that cannot be given port 0. It is below the range that connections take
/// their own ports from, so it stays free.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 20_000 + ((std::process::id() * 500 + TAKEN.fetch_add(1, SeqCst)) % 12_000) as u16;
    // It binds and does not listen: a child that is being forked would keep a listener open for a moment.
    let is_free = |&port: &u16| {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).and_then(|()| socket.bind(&local(port).into())).is_ok()
    };
    std::iter::repeat_with(next).find(is_free).unwrap()
}

/// Traefik, kept from calling home.
pub const TRAEFIK: &str = "traefik --global.checknewversion=false --global.sendanonymoususage=false";

pub fn local(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

pub fn wait_for_port(port: u16) {
    eventually("the port accepts", || TcpStream::connect(local(port)).is_ok());
}

/// A command from words that hold no spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

pub fn both_outputs(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, both_outputs(&output));
    String::from_utf8_lossy(&output.stdout).into()
}

pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_reading(command, Stdio::null())
    }

    pub fn spawn_reading(command: &mut Command, input: Stdio) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || File::options().append(true).open(output.path()).unwrap();
        let child = command.stdin(input).stdout(file()).stderr(file()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), output }
    }

    /// nginx as one process, with `http` as the inside of that block.
    pub fn nginx(folder: &Path, http: &str) -> Self {
        Self::spawn(&mut nginx_command(folder, http))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        eventually(text, || self.output().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process exits", || self.has_exited());
        self.child.wait().unwrap()
    }

    /// A field of `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        self.try_memory(field).unwrap()
    }

    pub fn try_memory(&self, field: &str) -> Option<u64> {
        process_memory(self.id(), field)
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }
}

/// A field of `/proc/PID/status`, in bytes.
pub fn process_memory(id: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(field))?;
    Some(1024 * line.split_whitespace().nth(1)?.parse::<u64>().ok()?)
}

pub fn nginx_command(folder: &Path, http: &str) -> Command {
    let file = folder.join(format!("nginx-{}.conf", free_port()));
    let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {};", folder.display()))
        .concat();
    let main = format!(
        "daemon off; master_process off; error_log stderr crit; pid {}.pid; events {{ worker_connections 16000; }}",
        file.display()
    );
    fs::write(&file, format!("{main} http {{ {temporary} access_log off; {http} }}")).unwrap();
    command(&format!("nginx -e stderr -p {} -c {}", folder.display(), file.display()))
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            let output = self.output();
            eprintln!(
                "--- the end of a process's output:\n{}",
                &output[output.ceil_char_boundary(output.len().saturating_sub(3000))..]
            );
        }
    }
}
