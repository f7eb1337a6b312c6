//! Who is closed when something runs out, and what the others may do meanwhile.

use std::{
    io::{self, Write},
    rc::Rc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::{spawn_local, yield_now},
    time::{Instant, sleep, timeout},
};

use super::support::*;
use crate::proxy::{
    capacity::{Allocation, Claimant, Machine, MemoryPlan, Registration, Resource, Standing},
    downstream::{
        accept::{ERROR_PAUSE, accept_from},
        handshake::Opened,
        limits::{MAX_WAIT, TurnedAway},
        timer::SLOW_STEP,
    },
};

/// A client's preface and settings.
const HTTP2_START: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

fn http2_get(stream: u8) -> Vec<u8> {
    [&b"\0\0\x06\x01\x05\0\0\0"[..], &[stream], b"\x82\x87\x84\x01\x01a"].concat()
}

/// Opens HTTP/2 by hand and makes one request. It then answers nothing, not even a ping.
async fn deaf_http2(app: &Rc<App>) -> Pipe {
    let mut pipe = app.connect(true).await;
    pipe.stream.write_all(&[HTTP2_START, &http2_get(1)].concat()).await.unwrap();
    sleep(UNTIL_IDLE).await;
    pipe
}

#[test]
fn at_the_bound_the_longest_idle_connection_makes_room() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 2);
        let mut newer = app.http1().await;
        let mut oldest = app.http1().await;
        for pipe in [&mut oldest, &mut newer] {
            pipe.ask(GET).await;
            sleep(UNTIL_IDLE).await;
        }
        assert_eq!(at_once(app.http1()).await.ask(GET).await, "got 0.");
        assert_eq!(at_once(oldest.rest()).await, "");
        assert_eq!(newer.ask(GET).await, "got 0.");
    });
}

#[test]
fn at_the_bound_with_none_idle_a_new_connection_waits_without_spinning() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 1);
        app.next_peer.set(PROXY);
        let mut busy = app.http1().await;
        busy.write(&GET.replace("/ ", "/slow ")).await;
        let mut polls = 0;
        let mut connecting = std::pin::pin!(app.http1());
        let counted = std::future::poll_fn(|cx| {
            polls += 1;
            assert!(polls < 1000, "it spins");
            connecting.as_mut().poll(cx)
        });
        assert!(timeout(Duration::from_secs(10), counted).await.is_err());
        drop(busy);
        assert_eq!(at_once(connecting).await.ask(GET).await, "got 0.");
    });
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_ends_accepting() {
    run(async |app| {
        let failing = accept_from(async || Err(io::Error::other("too many open files")), false, app.clone());
        assert!(timeout(10 * ERROR_PAUSE + ERROR_PAUSE / 2, failing).await.is_err());
        assert_eq!(app.accept_errors.get(), 11);
    });
}

#[test]
fn an_idle_http2_client_that_answers_no_ping_goes_as_quickly_as_any() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 1);
        let mut deaf = deaf_http2(&app).await;
        let newcomer = at_once(app.http1()).await;
        let mut frames = Vec::new();
        at_once(deaf.stream.read_to_end(&mut frames)).await.unwrap();
        assert!(frames.windows(9).any(|header| header == b"\0\0\x08\x07\0\0\0\0\0"), "it was sent GOAWAY");
        drop(newcomer);

        let deaf = deaf_http2(&app).await;
        app.limits.drain();
        at_once(deaf.served).await.unwrap();
    });
}

#[test]
fn room_is_made_by_the_ending_then_the_idle_then_the_stalled_then_the_largest() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 6);
        let slow = GET.replace("/ ", "/slow ");
        let mut pipes = Vec::new();
        // They are opened in the opposite order, so that age alone would pick wrongly.
        for (client, text) in [(1, &*slow), (2, &slow), (2, &slow), (3, "GET / HT"), (4, GET), (5, "\0\r\n\r\n")] {
            app.next_peer.set([192, 0, 2, client].into());
            let mut pipe = app.http1().await;
            pipe.write(text).await;
            sleep(Duration::from_millis(1300)).await;
            pipes.push(pipe);
        }
        let mut newcomers = Vec::new();
        for (client, victim) in (10..).zip([5, 4, 3, 1]) {
            app.next_peer.set([192, 0, 2, client].into());
            assert!(!pipes[victim].served.is_finished());
            newcomers.push(at_once(app.http1()).await);
            assert!(pipes[victim].served.is_finished(), "{victim}");
        }
        assert!(pipes[1].rest().await.starts_with("HTTP/1.1 503"));
        assert!(!pipes[0].served.is_finished());
        assert!(!pipes[2].served.is_finished());
        assert!(app.capacity.shared.evictions().all(|(_, count)| count == 1));
    });
}

#[test]
fn a_client_that_holds_every_connection_waits_for_a_while_and_is_then_turned_away() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 1);
        let mut busy = app.http1().await;
        busy.write(&GET.replace("/ ", "/slow ")).await;
        let client = Some(app.next_peer.get().into());
        let another = async || app.limits.acquire(app.capacity.open_account(client), client, usize::MAX).await.err();
        assert_eq!(takes(MAX_WAIT, another()).await, Some(TurnedAway::NoRoom));
        assert_eq!(at_once(another()).await, Some(TurnedAway::NoRoom));
    });
}

#[test]
fn a_slow_reader_is_not_taken_for_a_stalled_one() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Connections, 2);
        let mut slow = app.http1().await;
        slow.write(&GET.replace("/ ", "/endless ")).await;
        sleep(UNTIL_IDLE).await;
        slow.stream.read_exact(&mut vec![0; 20_000]).await.unwrap();
        sleep(UNTIL_IDLE).await;
        let mut stalled = app.http1().await;
        stalled.write(&GET.replace("/ ", "/endless ")).await;
        sleep(UNTIL_IDLE).await;
        let mut newcomer = at_once(app.http1()).await;
        newcomer.write(&GET.replace("/ ", "/slow ")).await;
        assert!(stalled.served.is_finished());
        assert!(!slow.served.is_finished());

        sleep(SLOW_STEP).await;
        at_once(app.http1()).await;
        assert!(slow.served.is_finished());
    });
}

#[test]
fn memory_that_is_over_its_limit_closes_the_largest_and_all_of_it_is_given_back() {
    run(async |app| {
        let capacity = &app.capacity.shared;
        capacity.set_limit(Resource::Memory, 2_000_000);
        let mut small = app.http1().await;
        small.write(&GET.replace("/ ", "/slow ")).await;
        let mut large = Vec::new();
        for client in 10..110 {
            app.next_peer.set([192, 0, 2, client].into());
            let mut pipe = app.http1().await;
            let _ = pipe.stream.write_all(format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(60_000)).as_bytes()).await;
            large.push(pipe);
            assert!(capacity.used(Resource::Memory) < 2_400_000);
        }
        assert!((5..20).contains(&large.iter().filter(|pipe| !pipe.served.is_finished()).count()));
        assert_eq!(small.read().await, "got 0.");
        drop((small, large));
        sleep(UNTIL_IDLE).await;
        app.capacity.report();
        let used =
            [Resource::Memory, Resource::Descriptors, Resource::Connections].map(|resource| capacity.used(resource));
        assert_eq!(used, [0; 3]);
    });
}

#[test]
fn an_ordinary_request_is_not_closed_for_being_a_little_larger_than_a_flood_of_heads() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Memory, 2_000_000);
        app.next_peer.set(PROXY);
        let mut ordinary = app.http1().await;
        ordinary.write(&GET.replace("/ ", "/slow ")).await;
        let mut heads = Vec::new();
        for _ in 0..300 {
            let mut pipe = app.http1().await;
            pipe.write("GET /").await;
            yield_now().await;
            heads.push(pipe);
        }
        assert!(heads.iter().filter(|pipe| pipe.served.is_finished()).count() > 200);
        assert_eq!(ordinary.read().await, "got 0.");
    });
}

#[test]
fn a_connection_that_is_closed_for_memory_does_not_first_read_what_has_come() {
    for is_secure in [false, true] {
        run(async |app| {
            let mut pipes = Vec::new();
            for _ in 0..100 {
                let mut pipe = if is_secure { app.https().await } else { app.http1().await };
                pipe.write("GET /slow HTTP/1.1\r\n").await;
                pipes.push(pipe);
            }
            sleep(UNTIL_IDLE).await;
            for pipe in &mut pipes {
                tokio::task::coop::unconstrained(pipe.write("Host: a\r\n\r\n")).await;
            }
            app.capacity.shared.set_limit(Resource::Memory, 1_000_000);
            sleep(UNTIL_IDLE).await;
            assert!((1..50).contains(&app.requests.get()), "{}", app.requests.get());
        });
    }
}

/// Stands for an idle connection on a thread that gets no CPU. It is evicted first, and closes only when dropped.
async fn slow_to_close(app: &App, bytes: usize) -> (Allocation, Registration) {
    let account = app.capacity.open_account(None);
    let registration = account.register().await;
    registration.set_standing(Standing::Idle, Instant::now());
    (account.memory(bytes), registration)
}

/// The clock stands still while tasks are paused, so sleeping would never end.
async fn let_others_run() {
    for _ in 0..1000 {
        yield_now().await;
    }
}

#[test]
fn no_stream_begins_and_no_connection_opens_until_room_has_been_made() {
    run(async |app| {
        let (sender, _served) = app.http2().await;
        drop(get_over_http2(&sender, "/").await);
        let idle = slow_to_close(&app, 1_000_000).await;
        let capacity = &app.capacity.shared;
        capacity.set_limit(Resource::Memory, capacity.used(Resource::Memory));
        let streams = spawn_local(async move { join_all([(); 99].map(|()| get_over_http2(&sender, "/"))).await });
        let_others_run().await;
        let begun = app.requests.get();
        assert!(begun < 50, "{begun}");

        spawn_local(accept_from(async || Err(io::Error::other("it has tried")), false, app.clone()));
        let account = app.capacity.open_account(None);
        let to_app = spawn_local(async move { account.room_for_app_connection().await });
        let_others_run().await;
        assert_eq!((app.requests.get(), app.accept_errors.get(), to_app.is_finished()), (begun, 0, false));
        drop(idle);
        assert_eq!(at_once(streams).await.unwrap().len(), 99);
        assert_eq!(app.accept_errors.get(), 1);
        assert!(at_once(to_app).await.unwrap().is_ok());
    });
}

#[test]
fn the_streams_of_an_evicted_connection_end_without_being_begun() {
    run(async |app| {
        app.capacity.shared.set_limit(Resource::Memory, 100_000);
        let mut pipe = app.connect(true).await;
        let requests: Vec<u8> = (1..200).step_by(2).flat_map(http2_get).collect();
        pipe.stream.write_all(&[HTTP2_START, &requests].concat()).await.unwrap();
        at_once(pipe.served).await.unwrap();
        app.capacity.report();
        assert_eq!((app.requests.get(), app.capacity.shared.used(Resource::Memory)), (0, 0));
    });
}

#[test]
fn connections_do_not_run_on_while_a_measurement_is_kept_waiting() {
    run(async |app| {
        let capacity = &app.capacity.shared;
        capacity.follow(&MemoryPlan::new(&app.config, Machine { memory: usize::MAX / 2, container_limit: None }));
        let idle = slow_to_close(&app, 1_000_000).await;
        capacity.make_room(Resource::Memory, 0, Claimant::Optional);
        assert!((0..100).any(|_| app.capacity.is_paused()));
        drop(idle);
        assert!(!app.capacity.is_paused());
    });
}

/// Whether input has come can only be told of a real socket.
#[test]
fn a_connection_whose_input_has_just_come_is_spared_and_waits_its_turn() {
    let upload = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\n";
    is_spared(false, GET.as_bytes(), GET.as_bytes());
    is_spared(false, upload, &[b"a", GET.as_bytes()].concat());
    is_spared(true, &[HTTP2_START, &http2_get(1)].concat(), &http2_get(3));
}

/// `first` has one request, and `second` another.
fn is_spared(is_http2: bool, first: &[u8], second: &[u8]) {
    run(async |app| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, _) = listener.accept().unwrap();
        server.set_nonblocking(true).unwrap();
        let stream = Box::new(TcpStream::from_std(server.try_clone().unwrap()).unwrap());
        let _served = app.connect_by(async move |_, peer, _| Some(Opened { stream, peer, is_http2 })).await;
        let mut send = |bytes| {
            client.write_all(bytes).unwrap();
            while server.peek(&mut [0]).is_err() {}
        };
        send(first);
        sleep(UNTIL_IDLE).await;

        let newer = slow_to_close(&app, 2_000_000).await;
        newer.1.set_standing(Standing::Stalled, Instant::now());
        let counted = || {
            app.capacity.report();
            app.capacity.shared.used(Resource::Memory)
        };
        let before = counted();
        send(second);
        app.capacity.shared.set_limit(Resource::Memory, 1_000_000);
        assert!(app.capacity.is_paused());
        let_others_run().await;
        assert_eq!((app.requests.get(), counted()), (1, before));
        drop(newer);
        sleep(UNTIL_IDLE).await;
        assert_eq!(app.requests.get(), 2);
    });
}
