//! Listening sockets, which all threads share.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use socket2::{Domain, SockRef, Socket, Type};

use crate::{config::Listen, proxy::transport::set_tcp_options};

const BACKLOG: i32 = 4096;

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub secure: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    Exclusive,
    Shared,
}

impl Listener {
    /// Binds one of `all`. SO_REUSEPORT stays off: with it, a second instance would silently take
    /// half the traffic and double every limit.
    pub fn bind(listen: Listen, all: &[Listen], secure: bool) -> io::Result<Self> {
        Self::bind_with(listen, all, secure, Sharing::Exclusive)
    }

    fn bind_with(listen: Listen, all: &[Listen], secure: bool, sharing: Sharing) -> io::Result<Self> {
        let v4_is_listed =
            all.iter().any(|other| other.port == listen.port && other.address.is_some_and(|address| address.is_ipv4()));
        let bind = |address: IpAddr| listen_on(SocketAddr::new(address, listen.port), v4_is_listed, sharing);
        let bound = match listen.address {
            Some(address) => bind(address),
            None => match bind(Ipv6Addr::UNSPECIFIED.into()) {
                // The host may have no IPv6.
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind(Ipv4Addr::UNSPECIFIED.into()),
                bound => bound,
            },
        };
        let socket =
            bound.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {listen}: {error}")))?;
        Ok(Self { address: socket.local_addr()?, socket, secure })
    }

    /// Takes over a socket that is listening already, such as one from systemd.
    pub fn adopt(socket: TcpListener, secure: bool) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        set_tcp_options((&socket).into())?;
        Ok(Self { address: socket.local_addr()?, socket, secure })
    }

    /// Binds beside a listener that has called [`Self::make_way`]. It fails beside any other.
    pub fn bind_beside(listen: Listen) -> io::Result<Self> {
        let listener = Self::bind_with(listen, &[], false, Sharing::Shared)?;
        SockRef::from(&listener.socket).set_reuse_port(false)?;
        Ok(listener)
    }

    /// Lets a process that follows this one bind the port while this still listens on it.
    pub fn make_way(&self) -> io::Result<()> {
        SockRef::from(&self.socket).set_reuse_port(true)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { socket: self.socket.try_clone()?, ..*self })
    }
}

fn listen_on(address: SocketAddr, only_v6: bool, sharing: Sharing) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(sharing == Sharing::Shared)?;
    socket.set_nonblocking(true)?;
    // Accepted sockets inherit these, which saves the calls for each.
    set_tcp_options((&socket).into())?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
