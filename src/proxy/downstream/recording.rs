//! An HTTP/1 connection in memory that notes its requests, for fuzzing what happens to their bytes.

use std::{
    cell::RefCell,
    convert::Infallible,
    io,
    net::IpAddr,
    rc::Rc,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use tokio::{
    io::{AsyncWriteExt, DuplexStream, duplex},
    net::TcpStream,
    runtime::{Builder, LocalOptions},
    task::{spawn_local, yield_now},
};

use super::{
    accept::serve,
    connection::{Connection, Handler, OpenRequest},
    handshake::{Opened, Peer},
    limits::ConnectionLimits,
    tracked_body::TrackedBody,
};
use crate::{
    config::{Config, Origin},
    proxy::{
        capacity::{Capacity, Resource, ThreadCapacity},
        transport::Io,
    },
};

/// Room for all input and all responses, so that no write waits.
const PIPE: usize = 1 << 24;

/// Enough turns for the connection to do all that it can with one piece of input.
const TURNS: usize = 8;

static CONFIG: LazyLock<Arc<Config>> = LazyLock::new(|| {
    Origin::Text("upstream = 'app:80'\nrule.a.limit = '1/s'".into()).load(&[]).expect("the file is valid").into()
});

impl Io for DuplexStream {
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

/// The whole requests that a client makes by sending `pieces`, with a pause after each.
pub fn requests_in(pieces: &[Vec<u8>]) -> Vec<Request<Bytes>> {
    let runtime = Builder::new_current_thread().enable_time().build_local(LocalOptions::default());
    runtime.expect("a runtime needs no resource here").block_on(async {
        let capacity = Arc::<Capacity>::default();
        for resource in [Resource::Memory, Resource::Descriptors, Resource::Connections] {
            capacity.set_limit(resource, 1 << 30);
        }
        let recorder = Rc::new(Recorder {
            limits: ConnectionLimits::new(capacity.clone()).into(),
            capacity: ThreadCapacity::new(capacity),
            requests: RefCell::default(),
        });
        let admitted = recorder.limits.acquire(recorder.capacity.open_account(None), None, 0).await;
        let (mut client, server) = duplex(PIPE);
        let peer = Peer { address: [192, 0, 2, 1].into(), is_secure: false };
        let open = async move |_: &Config, _| Some(Opened { stream: Box::new(server), peer, is_http2: false });
        spawn_local(serve(recorder.clone(), open, false, admitted.expect("there is room")));
        for piece in pieces {
            let _ = client.write_all(piece).await;
            for _ in 0..TURNS + piece.len() / 4 {
                yield_now().await;
            }
        }
        recorder.requests.take()
    })
}

struct Recorder {
    limits: Arc<ConnectionLimits>,
    capacity: Rc<ThreadCapacity>,
    requests: RefCell<Vec<Request<Bytes>>>,
}

impl Handler for Recorder {
    type PerConnection = ();
    type Body = Empty<Bytes>;

    async fn handle(
        connection: Rc<Connection<Self>>,
        request: Request<Incoming>,
        open_request: OpenRequest,
    ) -> Result<Response<TrackedBody<Self::Body>>, Infallible> {
        let (head, body) = request.into_parts();
        let body = connection.request_body(&head, body, Duration::from_secs(60));
        // The body of a DELETE is left unread, as that of a refused request is.
        if head.method != "DELETE"
            && let Ok(body) = body.collect().await
        {
            connection.handler.requests.borrow_mut().push(Request::from_parts(head, body.to_bytes()));
        }
        Ok(connection.respond(open_request, Response::new(Empty::new()), true))
    }

    fn config(&self) -> Arc<Config> {
        CONFIG.clone()
    }

    fn connection_limits(&self) -> &Arc<ConnectionLimits> {
        &self.limits
    }

    fn capacity(&self) -> &Rc<ThreadCapacity> {
        &self.capacity
    }

    fn on_unexpected_proxy_header(&self, _: IpAddr) {}

    fn on_unreadable_head(&self) {}

    fn on_accept_error(&self, _: &io::Error) {}
}
