//! A TCP relay that can lose or delay a server's replies.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use super::{Server, eventually};

pub struct Relay {
    pub server: Server,
    mute: Arc<AtomicBool>,
    delay: Arc<AtomicBool>,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let mute = Arc::<AtomicBool>::default();
        let muted = mute.clone();
        let delay = Arc::<AtomicBool>::default();
        let delayed = delay.clone();
        let server = Server::start(move |wire| {
            let (client, server) = (wire.0.into_inner(), TcpStream::connect(target).unwrap());
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &client, &mut &server).and_then(|_| server.shutdown(Shutdown::Both)));
                let (mut buffer, mut lost) = ([0; 4096], false);
                while let Ok(length @ 1..) = (&server).read(&mut buffer) {
                    eventually("replies may pass", || !delayed.load(SeqCst));
                    // A stream with a gap would pair replies with the wrong commands, which TCP never does.
                    lost |= muted.load(SeqCst);
                    if !lost && (&client).write_all(&buffer[..length]).is_err() {
                        break;
                    }
                }
            });
        });
        Self { server, mute, delay }
    }

    /// While delayed, commands get through and replies wait.
    pub fn set_delayed(&self, delayed: bool) {
        self.delay.store(delayed, SeqCst);
    }

    /// While mute, commands get through and replies do not.
    pub fn set_mute(&self, mute: bool) {
        self.mute.store(mute, SeqCst);
    }
}
