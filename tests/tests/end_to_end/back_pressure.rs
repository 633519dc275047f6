//! What a program leaves unread, or keeps, takes bounded memory and holds its sender back.

use std::cell::RefCell;
use std::rc::Rc;

use ucx_tests::*;

on_transports!(
    [loopback, shm, tcp],
    an_unread_stream_takes_a_few_megabytes,
    kept_messages_pause_their_sender
);

on_transports!(
    [shm, tcp],
    a_new_client_is_heard_past_what_departed_ones_have_left,
    what_departed_clients_leave_is_bounded_once_their_endpoints_are_dropped
);

fn what_departed_clients_leave_is_bounded_once_their_endpoints_are_dropped(setup: Setup) {
    const CLIENTS: u64 = 40;
    const COUNT: u64 = 100;
    let (server, context) =
        (setup.context(&[("MAX_UNEXPECTED", "1M")]).worker().unwrap(), setup.context(&[]));
    let (listener, mut kept) = (server.listen("127.0.0.1:0".parse().unwrap()).unwrap(), None);
    for tag in 0..CLIENTS {
        let client = context.worker().unwrap();
        let endpoint = client.dial(listener.local_address()).unwrap();
        let accepted = server.accept(listener.next_blocking(far_off()).unwrap()).unwrap();
        (0..COUNT).for_each(|seed| drop(endpoint.tag_send(pattern(seed, 1000), tag)));
        finish(&[&client, &server], endpoint.flush()).unwrap();
        drop((endpoint, client));
        progress_until(&[&server], || accepted.status().is_err());
        kept.get_or_insert(accepted);
        let load = server.counters().unwrap().pools.unexpected_bytes;
        assert!(load < 5 << 18, "{load} bytes are held after client {tag}");
    }

    let mut received = 0;
    for tag in 0..CLIENTS {
        let messages: Vec<_> = std::iter::from_fn(|| server.tag_take(tag).unwrap()).collect();
        received += messages.len() as u64;
        if [0, CLIENTS - 1].contains(&tag) || !messages.is_empty() {
            assert_eq!(messages.len() as u64, COUNT, "of client {tag}");
            (0..).zip(&messages).for_each(|(seed, it)| assert_pattern(it.data().unwrap(), seed));
        }
    }
    assert_eq!(received + server.counters().unwrap().dropped_messages, CLIENTS * COUNT);
}

fn a_new_client_is_heard_past_what_departed_ones_have_left(setup: Setup) {
    let pair = Pair::with(setup, &[("MAX_UNEXPECTED", "1M")]);
    let (server, context) = (pair.b(), setup.context(&[]));
    for _ in 0..17 {
        let client = context.worker().unwrap();
        let endpoint = client.connect(server.address()).unwrap();
        (0..200).for_each(|_| drop(endpoint.tag_send(vec![0; 1000], 1)));
        finish(&[&client, server], endpoint.flush()).unwrap();
    }
    assert!(load(&pair) > 1 << 20, "only {} bytes were left", load(&pair));

    let client = context.worker().unwrap();
    let (endpoint, back) = joined(&client, server);
    for (seed, size) in (0..300).zip([8, 4000, 300_000].into_iter().cycle()) {
        let _sends =
            (endpoint.tag_send(pattern(seed, size), 2), endpoint.stream_send(pattern(seed, size)));
        progress_until(&[&client, server], || server.tag_probe(2).unwrap().is_some());
        assert_pattern(
            &finish(&[&client, server], server.tag_receive(vec![0; size], 2)).unwrap().buffer,
            seed,
        );
        assert_pattern(
            &finish(&[&client, server], back.stream_receive_all(vec![0; size])).unwrap().buffer,
            seed,
        );
    }
}

fn load(pair: &Pair) -> usize {
    pair.b().counters().unwrap().pools.unexpected_bytes
}

fn an_unread_stream_takes_a_few_megabytes(setup: Setup) {
    let (pair, size) = (Pair::new(setup), 64 << 20);
    let (back, mut send) = (pair.back(), pair.endpoint.stream_send(pattern(1, size)));
    pair.until(|| load(&pair) > 4 << 20);
    idle(&[&pair.a, pair.b()]);
    assert!(!send.test() && load(&pair) < 24 << 20, "{} bytes are held", load(&pair));
    assert_pattern(&pair.finish(back.stream_receive_all(vec![0; size])).unwrap().buffer, 1);
    pair.finish(send).unwrap();
}

fn kept_messages_pause_their_sender(setup: Setup) {
    const COUNT: u64 = 16_000;
    let (pair, kept) =
        (Pair::with(setup, &[("MAX_UNEXPECTED", "1M")]), Rc::new(RefCell::new(Vec::new())));
    let shelf = Rc::clone(&kept);
    pair.b()
        .on_active_message(1, move |message| shelf.borrow_mut().push(message.keep().unwrap()))
        .unwrap();
    (0..COUNT).for_each(|seed| drop(pair.endpoint.am_send(1, &[], pattern(seed, 4000))));
    pair.until(|| load(&pair) > 1 << 20);
    idle(&[&pair.a, pair.b()]);
    assert!(kept.borrow().len() < COUNT as usize / 2, "{} are kept", kept.borrow().len());

    let mut seeds = 0..COUNT;
    pair.until(|| {
        kept.take().iter().for_each(|it| assert_pattern(it.data().unwrap(), seeds.next().unwrap()));
        seeds.is_empty()
    });
    assert_eq!(load(&pair), 0);
}
