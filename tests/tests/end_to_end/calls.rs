//! Calls on tokio, and what a driven worker must survive.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use ucp::call::{Calls, Client, Error, MAX_OPEN, Server};
use ucp::{Access, Context, Features, Status};
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp, encrypted],
    calls_of_every_size_get_their_own_replies,
    a_deadline_reaches_the_server_and_its_late_reply_leaves_nothing,
    a_slow_server_holds_its_client_back,
    cancellations_reach_a_server_that_is_past_its_memory_limit,
    each_side_hears_of_the_others_end,
    a_client_that_ignores_the_limit_loses_its_connection,
    a_driver_outlives_a_handlers_panic,
    a_driven_worker_does_not_wait_for_a_connection,
);

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    runtime.block_on(async { timeout(4 * PATIENCE, test).await.unwrap() });
}

async fn until(mut done: impl FnMut() -> bool) {
    while !done() {
        sleep(Duration::from_millis(1)).await;
    }
}

async fn connect(setup: Setup) -> (Server, Calls, Client) {
    connect_in(&setup.wakeful_context()).await
}

async fn connect_in(context: &Context) -> (Server, Calls, Client) {
    let server = Server::bind(context, "127.0.0.1:0".parse().unwrap()).unwrap();
    let (calls, client) =
        tokio::join!(server.accept(), Client::connect(context, server.local_address()));
    (server, calls.unwrap(), client.unwrap())
}

fn spawn_calls(client: &Client, sizes: Vec<usize>, limit: Duration) -> JoinSet<Result<(), Error>> {
    let call = |(seed, size): (u32, usize)| {
        let (client, bytes) = (client.clone(), pattern(seed.into(), size));
        async move { client.call(seed, bytes.clone(), limit).await.map(|reply| assert!(reply == bytes)) }
    };
    (0..).zip(sizes).map(call).collect()
}

async fn echo(mut calls: Calls) {
    while let Some(mut call) = calls.next().await {
        tokio::spawn(async move {
            let body = call.body().await.unwrap();
            assert_pattern(&body, call.method().into());
            call.reply(body);
        });
    }
}

fn calls_of_every_size_get_their_own_replies(setup: Setup) {
    run(async {
        let (_server, calls, client) = connect(setup).await;
        tokio::spawn(echo(calls));
        let sizes = [[0, 64, 9000].repeat(400), vec![100_000, 3 << 20, 1 << 20]].concat();
        spawn_calls(&client, sizes, PATIENCE).join_all().await.into_iter().for_each(Result::unwrap);
    });
}

fn a_deadline_reaches_the_server_and_its_late_reply_leaves_nothing(setup: Setup) {
    run(async {
        let (server, mut calls, client) = connect(setup).await;
        for size in [8, 2 << 20] {
            let caller = spawn_calls(&client, vec![size], PATIENCE);
            let mut call = calls.next().await.unwrap();
            assert!(!call.is_cancelled() && call.body_length() == size);
            drop(caller);
            call.cancelled().await;
            call.reply(vec![0; size]);
        }
        // More calls time out than may be open, and each gives its slot back.
        let results =
            spawn_calls(&client, [8, 200_000].repeat(MAX_OPEN), Duration::from_millis(20))
                .join_all()
                .await;
        assert!(results.iter().all(|it| *it == Err(ucp::Error::DeadlinePassed.into())));
        let caller = spawn_calls(&client, vec![5], PATIENCE);
        let mut call = loop {
            // A cancellation may still be on its way.
            match calls.next().await.unwrap() {
                call if call.body_length() == 5 => break call,
                late => late.reply(vec![0; 2 << 20]),
            }
        };
        let body = call.body().await.unwrap();
        call.reply(body);
        assert_eq!(caller.join_all().await, [Ok(())]);
        until(|| {
            server.worker().counters().is_ok_and(|it| it.pending + it.pools.unexpected_bytes == 0)
        })
        .await;
        until(|| client.endpoint().counters().unwrap().pending == 0).await;
    });
}

fn a_slow_server_holds_its_client_back(setup: Setup) {
    run(async {
        let (server, calls, client) = connect(setup).await;
        let callers = spawn_calls(&client, vec![1000; 4 * MAX_OPEN], PATIENCE);
        let arrived = || server.worker().counters().unwrap().traffic.active.messages;
        until(|| arrived() >= MAX_OPEN as u64).await;
        sleep(Duration::from_millis(100)).await;
        assert_eq!(arrived(), MAX_OPEN as u64);
        tokio::spawn(echo(calls));
        callers.join_all().await.into_iter().for_each(Result::unwrap);
    });
}

fn cancellations_reach_a_server_that_is_past_its_memory_limit(setup: Setup) {
    run(async {
        let config = config(&[setup.settings, &[("MAX_UNEXPECTED", "16K")]].concat());
        let context = Context::builder().config(config).features(Features::all()).build().unwrap();
        let (server, mut calls, client) = connect_in(&context).await;
        let callers = spawn_calls(&client, [6000, 60_000].repeat(MAX_OPEN / 2), PATIENCE);
        let mut parked = Vec::new();
        while parked.len() < MAX_OPEN {
            parked.push(calls.next().await.unwrap());
        }
        let counters = server.worker().counters().unwrap();
        let received: u64 = counters.endpoints[0].lanes.iter().map(|it| it.received.bytes).sum();
        assert!(counters.pools.unexpected_bytes > 16 << 10 && received < 600 << 10, "{counters}");
        drop(callers);
        for mut call in parked {
            call.cancelled().await;
        }
        tokio::spawn(echo(calls));
        let results = spawn_calls(&client, vec![60_000; MAX_OPEN], PATIENCE).join_all().await;
        results.into_iter().for_each(Result::unwrap);
    });
}

fn each_side_hears_of_the_others_end(setup: Setup) {
    run(async {
        let (server, mut calls, client) = connect(setup).await;
        let call = || client.call(1, "", PATIENCE);
        let (result, ()) = tokio::join!(call(), async { calls.next().await.unwrap().fail("no") });
        assert_eq!(result, Err(Error::Failed("no".into())));
        let (result, ()) = tokio::join!(call(), async { drop(calls.next().await) });
        assert_eq!(result, Err(Error::Failed("it was dropped with no reply".into())));
        drop(calls);
        assert_eq!(call().await, Err(Error::Failed("the server takes no more calls".into())));
        drop(server);
        for _ in 0..2 {
            assert!(
                matches!(call().await, Err(Error::Transport(it)) if it != ucp::Error::DeadlinePassed)
            );
        }

        let (server, mut calls, client) = connect(setup).await;
        let callers = spawn_calls(&client, vec![8], PATIENCE);
        let mut call = calls.next().await.unwrap();
        client.endpoint().clone().abort();
        call.cancelled().await;
        assert!(calls.next().await.is_none());
        assert_eq!(callers.join_all().await, [Err(ucp::Error::Closed.into())]);
        drop((call, calls));
        until(|| server.worker().counters().unwrap().endpoints.is_empty()).await;
    });
}

fn a_client_that_ignores_the_limit_loses_its_connection(setup: Setup) {
    run(async {
        for (most, size) in [(MAX_OPEN as u64, 0), (64, 8 << 10)] {
            let (_server, _calls, client) = connect(setup).await;
            for number in 0..=most {
                let header = postcard::to_stdvec(&(0u8, number, 1u32)).unwrap();
                assert_eq!(client.endpoint().status(), Ok(()));
                drop(client.endpoint().am_send(254, &header, vec![0; size]));
            }
            until(|| client.endpoint().status().is_err()).await;
        }
    });
}

fn a_driver_outlives_a_handlers_panic(setup: Setup) {
    run(async {
        let (server, calls, client) = connect(setup).await;
        tokio::spawn(echo(calls));
        server.worker().on_active_message(1, |_| std::panic::resume_unwind(Box::new(42))).unwrap();
        let refused = client.endpoint().am_send(1, &[], vec![0; 2 << 20]).await.unwrap_err();
        assert_eq!(refused.error.status(), Status::Rejected);
        assert_eq!(spawn_calls(&client, vec![8], PATIENCE).join_all().await, [Ok(())]);
    });
}

fn a_driven_worker_does_not_wait_for_a_connection(setup: Setup) {
    run(async {
        let context = setup.wakeful_context();
        let server = Server::bind(&context, "127.0.0.1:0".parse().unwrap()).unwrap();
        let region = context.register(b"abc".to_vec().into(), Access::READ).unwrap();
        let endpoint = server.worker().dial(server.local_address()).unwrap();
        assert_eq!(endpoint.report().unwrap_err().status(), Status::Busy);
        let key = endpoint.unpack_key(region.packed_key()).unwrap();
        let (got, _calls) = tokio::join!(endpoint.get(vec![0; 3], &key, 0), server.accept());
        assert_eq!(got.unwrap().buffer, b"abc");
        endpoint.connected().await.unwrap();
        assert_eq!(endpoint.report().unwrap().lanes[0].transport, setup.transport);
    });
}
