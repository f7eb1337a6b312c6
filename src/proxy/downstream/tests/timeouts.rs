//! How long a connection is waited for, and how a shutdown ends it.

use std::{rc::Rc, task::Poll, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, timeout},
};

use super::support::*;
use crate::{
    config::Origin,
    proxy::downstream::{state::ConnectionState, timer::ConnectionTimer},
};

#[test]
fn a_connection_that_sends_no_request_is_closed_without_a_word() {
    run(async |app| {
        assert_eq!(takes(HEADER, app.http1().await.rest()).await, "");
        let (_sender, served) = app.http2().await;
        takes(HEADER, served).await.unwrap();
        let (mut client, served) = app.connect_to_tls_port().await;
        client.write_all(b"\x16\x03\x01").await.unwrap();
        takes(HEADER, served).await.unwrap();
        assert_eq!(app.unreadable_heads.get(), 0);
    });
}

#[test]
fn a_head_that_trickles_gets_408_however_steadily_it_comes() {
    run(async |app| {
        let mut pipe = app.http1().await;
        pipe.ask(GET).await;
        sleep(IDLE / 2).await;
        let trickle = async {
            pipe.write("GET /").await;
            for _ in 1..HEADER.as_secs() {
                sleep(Duration::from_secs(1)).await;
                pipe.write("a").await;
            }
            pipe.rest().await
        };
        assert!(takes(HEADER, trickle).await.starts_with("HTTP/1.1 408"));
        assert_eq!(app.unreadable_heads.get(), 1);
    });
}

#[test]
fn an_idle_connection_is_closed_and_each_request_starts_that_time_again() {
    run(async |app| {
        let mut pipe = app.http1().await;
        for _ in 0..3 {
            pipe.ask(GET).await;
            sleep(IDLE - Duration::from_secs(1)).await;
        }
        pipe.ask(GET).await;
        assert_eq!(takes(IDLE, pipe.rest()).await, "");

        let (sender, served) = app.http2().await;
        drop(get_over_http2(&sender, "/").await);
        takes(IDLE, served).await.unwrap();
    });
}

#[test]
fn a_connection_works_again_after_it_has_given_up_its_buffers() {
    run(async |app| {
        for mut pipe in [app.http1().await, app.https().await] {
            // The second request has begun when the first is answered.
            assert_eq!(pipe.ask(&format!("{GET}POST /next HT")).await, "got 0.");
            sleep(UNTIL_IDLE).await;
            assert_eq!(pipe.ask("TP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nab").await, "got 2.");
            sleep(UNTIL_IDLE).await;
            pipe.write("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n\r\n").await;
            assert_eq!(pipe.ask(&"x".repeat(100_000)).await, "got 100000.");
        }
    });
}

#[test]
fn a_request_that_the_app_is_working_on_has_no_timeout_here() {
    run(async |app| assert_eq!(app.http1().await.ask(&GET.replace("/ ", "/slow ")).await, "got 0."));
}

#[test]
fn a_client_is_cut_off_when_it_stops_reading_and_not_while_it_reads_slowly() {
    run(async |app| {
        for is_secure in [false, true] {
            let mut pipe = if is_secure { app.https().await } else { app.http1().await };
            pipe.write(&GET.replace("/ ", "/endless ")).await;
            for _ in 0..5 {
                sleep(STALL / 2).await;
                pipe.stream.read_exact(&mut vec![0; 100_000]).await.unwrap();
            }
            takes(STALL, pipe.served).await.unwrap();
        }
    });
}

#[test]
fn a_stream_that_opens_no_window_is_reset_and_its_connection_goes_on() {
    run(async |app| {
        let (sender, _served) = app.http2().await;
        let mut stream = get_over_http2(&sender, "/endless").await;
        let until_reset = async { while stream.data().await.unwrap().is_ok() {} };
        takes(STALL, until_reset).await;
        drop(stream);
        assert_eq!(get_over_http2(&sender, "/").await.data().await.unwrap().unwrap(), "got 0.");
    });
}

#[test]
fn a_drain_closes_idle_connections_at_once_and_lets_a_request_finish() {
    run(async |app| {
        let mut idle = app.http1().await;
        idle.ask(GET).await;
        let mut busy = app.http1().await;
        busy.write(&GET.replace("/ ", "/slow ")).await;
        sleep(UNTIL_IDLE).await;
        app.limits.drain();
        assert_eq!(at_once(idle.rest()).await, "");
        let response = busy.rest().await;
        assert!(response.contains("Connection: close"), "{response}");
        assert!(response.ends_with("got 0."), "{response}");
    });
}

#[test]
fn a_drain_waits_for_the_end_of_a_response_that_http2_has_buffered() {
    run(async |app| {
        let (sender, served) = app.http2().await;
        let mut stream = get_over_http2(&sender, "/large").await;
        app.limits.drain();
        sleep(STALL / 2).await;
        let mut received = 0;
        while let Some(data) = stream.data().await.transpose().unwrap() {
            received += data.len();
            stream.flow_control().release_capacity(data.len()).unwrap();
        }
        assert_eq!(received, LARGE);
        at_once(served).await.unwrap();
    });
}

#[test]
fn an_http2_client_that_is_told_to_go_has_the_stall_timeout_to_take_what_is_buffered() {
    run(async |app| {
        let (sender, served) = app.http2().await;
        let _unread = get_over_http2(&sender, "/large").await;
        app.limits.drain();
        takes(STALL, served).await.unwrap();
    });
}

#[test]
fn a_trusted_proxys_idle_connection_outlasts_a_balancers() {
    let timeouts = |text: &str| {
        Origin::Text(format!("upstream = 'app:80'\nrule.a.limit = '1/s'\n{text}")).load(&[]).unwrap().timeouts
    };
    assert!(timeouts("timeouts.stall = '5s'").proxy_idle > Duration::from_secs(900));
    assert_eq!(timeouts("timeouts.idle = '5s'").proxy_idle, Duration::from_secs(5));
    run(async |app| {
        let mut direct = app.http1().await;
        direct.ask(GET).await;
        takes(IDLE, direct.rest()).await;
        app.next_peer.set(PROXY);
        let mut balancer = app.http1().await;
        balancer.ask(GET).await;
        takes(app.config.timeouts.proxy_idle, balancer.rest()).await;
    });
}

#[test]
fn an_idle_websocket_does_not_wake_and_one_that_is_not_read_is_cut_off() {
    run(async |app| {
        let account = app.capacity.open_account(None);
        let registration = account.register().await;
        let state = Rc::new(ConnectionState::new(&account));
        let _request = state.on_request(false);
        let mut timer = ConnectionTimer::new(state.clone(), &registration, app.limits.clone(), app.config.timeouts);
        let mut polls = 0;
        let mut expired = std::pin::pin!(timer.tunnel_expired());
        let counted = std::future::poll_fn(|cx| {
            polls += 1;
            expired.as_mut().poll(cx)
        });
        assert!(timeout(10 * IDLE, counted).await.is_err());
        assert_eq!(polls, 2, "once to begin, and once for the test's own timeout");
        state.on_write(&Poll::Pending);
        takes(STALL, expired).await;
    });
}
