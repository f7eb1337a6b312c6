//! Output that never delays a request: lines go to a bounded buffer that a thread empties.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;

/// The most bytes that wait to be written. Further lines are dropped.
const MAX_BUFFER: usize = 4 << 20;

const FLUSH_EVERY: Duration = Duration::from_millis(50);

/// Lines that any sink has dropped.
pub static DROPPED: AtomicU64 = AtomicU64::new(0);

/// A destination for lines.
pub struct Sink {
    waiting: Mutex<Vec<u8>>,
    /// The output, and the buffer that takes turns with `waiting`.
    output: Mutex<(Box<dyn Write + Send>, Vec<u8>)>,
}

impl Sink {
    pub fn start(output: Box<dyn Write + Send>) -> Arc<Self> {
        let sink = Arc::new(Self { waiting: Mutex::default(), output: Mutex::new((output, Vec::new())) });
        let weak = Arc::downgrade(&sink);
        thread::spawn(move || {
            while let Some(sink) = weak.upgrade() {
                sink.drain();
                drop(sink);
                thread::sleep(FLUSH_EVERY);
            }
        });
        sink
    }

    pub fn push(&self, line: &[u8]) {
        let mut waiting = self.waiting.lock();
        if waiting.len() + line.len() > MAX_BUFFER {
            DROPPED.fetch_add(1, Relaxed);
        } else {
            waiting.extend_from_slice(line);
        }
    }

    /// Sends further lines to `output`. An output that is stuck is left in place.
    pub fn redirect(&self, output: Box<dyn Write + Send>) {
        if let Some(mut current) = self.output.try_lock_for(Duration::from_secs(1)) {
            current.0 = output;
        }
    }

    /// Writes what is waiting, giving up on an output that is stuck, such as a pipe nobody reads.
    pub fn finish(self: &Arc<Self>) {
        let (done, wait) = std::sync::mpsc::channel();
        let sink = self.clone();
        thread::spawn(move || {
            sink.drain();
            done.send(())
        });
        let _ = wait.recv_timeout(Duration::from_secs(1));
    }

    fn drain(&self) {
        let (output, lines) = &mut *self.output.lock();
        std::mem::swap(lines, &mut self.waiting.lock());
        if !lines.is_empty() && output.write_all(lines).and_then(|()| output.flush()).is_err() {
            DROPPED.fetch_add(memchr::memchr_iter(b'\n', lines).count() as u64, Relaxed);
        }
        lines.clear();
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.drain();
    }
}

impl Write for &Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_past_the_buffer_are_dropped_and_counted() {
        let sink = Sink::start(Box::new(io::sink()));
        let _stuck = sink.output.lock();
        (0..6).for_each(|_| sink.push(&[b'x'; 1 << 20]));
        assert_eq!((sink.waiting.lock().len(), DROPPED.load(Relaxed)), (MAX_BUFFER, 2));
    }
}
