//! Whether the limiter scales: the time for a request on each of two threads, against one alone.
//!
//! Two limiters that share nothing are the control. A lock or counter that every request writes
//! would show as a ratio to them well above 1.

#![allow(clippy::unwrap_used)]

use std::{
    convert::Infallible,
    future::{Ready, ready},
    net::SocketAddr,
    task::{Context, Poll},
    thread,
    time::Instant,
};

use futures_util::FutureExt;
use http::{Request, Response};
use penstock::RateLimitLayer;
use tower_layer::Layer;
use tower_service::Service;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const REQUESTS: u32 = 500_000;

#[derive(Clone)]
struct Empty;

impl Service<Request<()>> for Empty {
    type Response = Response<()>;
    type Error = Infallible;
    type Future = Ready<Result<Response<()>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        ready(Ok(Response::new(())))
    }
}

/// Nanoseconds for a request, with a thread for each layer, and a thousand clients for each thread.
fn time(layers: &[&RateLimitLayer]) -> f64 {
    let started = Instant::now();
    thread::scope(|scope| {
        for (number, layer) in (0_u32..).zip(layers) {
            scope.spawn(move || {
                let mut service = layer.layer(Empty);
                for index in 0..REQUESTS {
                    let mut request = Request::new(());
                    request
                        .extensions_mut()
                        .insert(SocketAddr::from(((number << 16 | (index % 1000)).to_be_bytes(), 1)));
                    service.call(request).now_or_never().unwrap().unwrap();
                }
            });
        }
    });
    started.elapsed().as_nanos() as f64 / f64::from(REQUESTS)
}

fn main() {
    for (name, limit) in [("allowed", "1000000/s"), ("refused", "1/min")] {
        let [one, other] = [(); 2].map(|()| RateLimitLayer::from_toml(&format!("rule.a.limit = '{limit}'")).unwrap());
        let rounds: Vec<_> = (0..9).map(|_| [time(&[&one]), time(&[&one, &other]), time(&[&one, &one])]).collect();
        let [alone, apart, together] =
            [0, 1, 2].map(|index| rounds.iter().map(|round| round[index]).fold(f64::MAX, f64::min));
        println!(
            "{name}: {alone:.0} ns alone, {apart:.0} on two limiters, {together:.0} on one = {:.2} times",
            together / apart
        );
    }
}
