//! HTTP/1 by hand, so that a test sees and sends exact bytes.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
};

use super::TIMEOUT;

/// A request or a response.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub head: String,
    pub body: Vec<u8>,
}

impl Message {
    /// A word of the first line.
    pub fn word(&self, index: usize) -> &str {
        self.head.split_whitespace().nth(index).unwrap_or_default()
    }

    pub fn status(&self) -> u16 {
        self.word(1).parse().unwrap()
    }

    pub fn headers(&self, name: &str) -> Vec<&str> {
        let fields = self.head.lines().skip(1).filter_map(|line| line.split_once(':'));
        fields.filter(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim()).collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).first().copied()
    }

    pub fn number(&self, name: &str) -> u64 {
        self.header(name).unwrap_or_else(|| panic!("no {name} in {}", self.head)).parse().unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub struct Wire<S = TcpStream>(pub BufReader<S>);

pub fn connect(address: SocketAddr) -> Wire {
    Wire::over(TcpStream::connect(address).unwrap())
}

/// Connects from the address 127.0.0.`client`.
pub fn connect_from(client: u8, address: SocketAddr) -> Wire {
    connect_as(Ipv4Addr::new(127, 0, 0, client), address)
}

pub fn connect_as(client: Ipv4Addr, address: SocketAddr) -> Wire {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((client, 0)).into()).unwrap();
    socket.connect(&address.into()).unwrap();
    Wire::over(socket.into())
}

/// The head of `request`: a method and target, then any header lines, separated by `\n`.
pub fn head_of(request: &str) -> String {
    let mut lines = request.lines();
    let mut head = format!("{} HTTP/1.1\r\n", lines.next().unwrap());
    if !request.to_lowercase().contains("\nhost:") {
        head += "Host: test\r\n";
    }
    lines.fold(head, |head, line| head + line + "\r\n") + "\r\n"
}

impl Wire {
    pub fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }
}

impl<S: Read + Write> Wire<S> {
    /// A peer that has closed is no error here. It shows when reading.
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let _ = self.0.get_mut().write_all(bytes.as_ref());
        self
    }

    pub fn send(&mut self, request: &str) -> &mut Self {
        self.write(head_of(request))
    }

    pub fn ask(&mut self, request: &str) -> Message {
        self.try_ask(request).unwrap()
    }

    pub fn try_ask(&mut self, request: &str) -> io::Result<Message> {
        self.send(request);
        if request.starts_with("HEAD") { self.head() } else { self.try_read() }
    }

    pub fn post(&mut self, request: &str, body: impl AsRef<[u8]>) -> Message {
        self.send(&format!("{request}\nContent-Length: {}", body.as_ref().len())).write(body).read()
    }

    pub fn line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(String::from_utf8_lossy(&line).into()),
        }
    }

    pub fn head(&mut self) -> io::Result<Message> {
        let mut message = Message::default();
        while !message.head.ends_with("\r\n\r\n") {
            message.head += &self.line()?;
        }
        Ok(message)
    }

    pub fn read(&mut self) -> Message {
        self.try_read().unwrap()
    }

    pub fn try_read(&mut self) -> io::Result<Message> {
        let (mut message, mut body) = (self.head()?, Vec::new());
        self.body(&message, &mut body)?;
        message.body = body;
        Ok(message)
    }

    /// Copies the body that follows a head, and gives its length.
    pub fn body(&mut self, head: &Message, into: &mut impl Write) -> io::Result<u64> {
        let mut exactly = |wire: &mut Self, length| match io::copy(&mut wire.0.by_ref().take(length), into)? {
            copied if copied == length => Ok(copied),
            _ => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
        };
        if ["100", "101", "204", "304"].contains(&head.word(1)) {
            Ok(0)
        } else if head.header("transfer-encoding").is_some() {
            let mut total = 0;
            loop {
                let length = u64::from_str_radix(self.line()?.trim(), 16).map_err(io::Error::other)?;
                total += exactly(self, length)?;
                if self.line().map(|_| length)? == 0 {
                    return Ok(total);
                }
            }
        } else if head.header("content-length").is_some() {
            exactly(self, head.number("content-length"))
        } else if head.head.starts_with("HTTP/") {
            io::copy(&mut self.0, into)
        } else {
            Ok(0)
        }
    }

    /// Reads until the peer closes, which it must.
    pub fn rest(&mut self) -> String {
        let mut rest = Vec::new();
        let result = self.0.read_to_end(&mut rest);
        assert!(!result.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock), "the connection stayed open");
        String::from_utf8_lossy(&rest).into()
    }
}
