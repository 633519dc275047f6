//! Tagged messages on every transport.

use ucp::{Error, TagFilter};
use ucx_tests::*;

on_every_transport!(
    every_size_reaches_a_posted_receive,
    every_size_waits_for_a_late_receive,
    mixed_sizes_keep_their_order,
    any_threshold_works,
    masks_choose_among_messages,
    truncation_harms_no_later_message,
    a_flood_queues_and_loses_nothing,
    senders_pause_at_the_limit_and_resume,
    a_synchronous_send_waits_for_its_match,
    a_synchronous_send_is_cancelled_or_received,
    a_probed_message_is_received_by_its_taker_alone,
    a_taken_message_fails_with_its_sender,
    many_tags_match_in_any_order,
);

fn every_size_reaches_a_posted_receive(setup: Setup) {
    let pair = Pair::new(setup);
    for (seed, size) in (0..).zip(pair.sizes()) {
        let receive = pair.b().tag_receive(vec![0xee; size + 1], seed);
        pair.finish(pair.endpoint.tag_send(pattern(seed, size), seed)).unwrap();
        let received = pair.finish(receive).unwrap();
        assert_eq!((received.info.tag, received.info.length), (seed, size));
        assert_pattern(&received.buffer[..size], seed);
        assert_eq!(received.buffer[size], 0xee);
    }
}

fn every_size_waits_for_a_late_receive(setup: Setup) {
    let pair = Pair::new(setup);
    for (seed, size) in (0..).zip(pair.sizes()) {
        let send = pair.endpoint.tag_send(pattern(seed, size), seed);
        pair.settle();
        let received = pair.finish(pair.b().tag_receive(vec![0; size], seed)).unwrap();
        assert_eq!(received.info.length, size);
        assert_pattern(&received.buffer, seed);
        pair.finish(send).unwrap();
    }
}

fn exchange_in_order(pair: &Pair, sizes: &[usize]) {
    let sends: Vec<_> = (0..)
        .zip(sizes)
        .map(|(seed, &size)| pair.endpoint.tag_send(pattern(seed, size), 5))
        .collect();
    for (seed, &size) in (0..).zip(sizes) {
        let received = pair.finish(pair.b().tag_receive(vec![0; size], 5)).unwrap();
        assert_eq!(received.info.length, size);
        assert_pattern(&received.buffer, seed);
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
}

fn mixed_sizes_keep_their_order(setup: Setup) {
    let pair = Pair::new(setup);
    let sizes = pair.sizes();
    exchange_in_order(&pair, &sizes.iter().flat_map(|&size| [size, 3]).collect::<Vec<_>>());
}

fn any_threshold_works(setup: Setup) {
    for setting in
        [("RNDV_THRESH", "0"), ("RNDV_THRESH", "inf"), ("BCOPY_THRESH", "0"), ("ZCOPY_THRESH", "0")]
    {
        exchange_in_order(
            &Pair::with(setup, &[setting]),
            &[0, 1, 0, 5000, 70_000, (9 << 20) + 1, 2],
        );
    }
}

fn masks_choose_among_messages(setup: Setup) {
    let pair = Pair::new(setup);
    let odd = pair.b().tag_receive(vec![0], TagFilter::masked(1, 1));
    let three = pair.b().tag_receive(vec![0], 3);
    for tag in [2, 3, 4, 3] {
        pair.finish(pair.endpoint.tag_send(vec![tag as u8], tag)).unwrap();
    }
    assert_eq!(pair.finish(odd).unwrap().info.tag, 3);
    assert_eq!(pair.finish(three).unwrap().buffer, [3]);
    for tag in [2, 4] {
        assert_eq!(
            pair.finish(pair.b().tag_receive(vec![0], TagFilter::ANY)).unwrap().info.tag,
            tag
        );
    }
}

fn truncation_harms_no_later_message(setup: Setup) {
    let pair = Pair::new(setup);
    for length in pair.sizes().into_iter().filter(|&size| size > 0) {
        for (capacity, is_late) in [(length / 2, false), (length - 1, true), (0, false)] {
            let post = || pair.b().tag_receive(vec![0; capacity], 1);
            let early = (!is_late).then(post);
            let send = pair.endpoint.tag_send(pattern(9, length), 1);
            pair.settle();
            let failure = pair.finish(early.unwrap_or_else(post)).unwrap_err();
            assert_eq!(failure.error, Error::Truncated { tag: 1, length, capacity });
            assert_pattern(&failure.buffer.unwrap(), 9);
            pair.finish(send).unwrap();
        }
    }
}

fn a_flood_queues_and_loses_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    let mut sends: Vec<_> =
        (0..40_000).map(|seed| pair.endpoint.tag_send(pattern(seed, 500), 1)).collect();
    assert!(!sends.last_mut().unwrap().test(), "the transport took everything");
    for seed in 0..40_000 {
        assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; 500], 1)).unwrap().buffer, seed);
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
}

fn senders_pause_at_the_limit_and_resume(setup: Setup) {
    let count = u64::from(repeats(60_000));
    let pair = Pair::with(setup, &[("MAX_UNEXPECTED", "1M"), ("LOG_LEVEL", "error")]);
    let large = pair.endpoint.tag_send(pattern(7, 2 << 20), 2);
    let mut sends: Vec<_> =
        (0..count).map(|seed| pair.endpoint.tag_send(pattern(seed, 1000), 1)).collect();

    // Unchecked, these rounds would carry every message several times over.
    let mut rounds = 0..20_000;
    pair.until(|| rounds.next().is_none());
    let sent = sends.iter_mut().map(|send| send.test()).filter(|&done| done).count();
    assert!((900..count as usize / 2).contains(&sent), "{sent} messages of 1000 bytes were sent");

    // Data that has been matched passes the pause.
    assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; 2 << 20], 2)).unwrap().buffer, 7);
    pair.finish(large).unwrap();
    assert!(!sends.last_mut().unwrap().test());

    for seed in 0..count {
        assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; 1000], 1)).unwrap().buffer, seed);
    }
}

on_transports!([shm, tcp], a_sender_that_never_waits_still_pauses);

/// The receiver keeps the transport empty, so no send has any other reason to be refused.
fn a_sender_that_never_waits_still_pauses(setup: Setup) {
    let pair = Pair::with(setup, &[("MAX_UNEXPECTED", "1M"), ("LOG_LEVEL", "error")]);
    let is_sent = |_: &usize| {
        while pair.b().progress() > 0 {}
        pair.endpoint.try_tag_send(&[0; 1000], 1).unwrap()
    };
    assert!((0..100_000).take_while(is_sent).count() < 10_000);
    pair.until(|| !pair.endpoint.try_tag_send(&[], 1).unwrap() && pair.a.progress() == 0);
    assert_eq!(pair.endpoint.try_tag_send(&[], 1), Ok(false));
}

fn a_synchronous_send_waits_for_its_match(setup: Setup) {
    let pair = Pair::new(setup);
    for (seed, size) in (0..).zip(pair.sizes()) {
        let mut send = pair.endpoint.tag_send_sync(pattern(seed, size), 1);
        pair.settle();
        assert!(!send.test(), "{size} bytes completed unmatched");
        let received = pair.finish(pair.b().tag_receive(vec![0; size], 1)).unwrap();
        assert_eq!(received.info.length, size);
        assert_pattern(&received.buffer, seed);
        pair.finish(send).unwrap();
    }
}

fn a_synchronous_send_is_cancelled_or_received(setup: Setup) {
    let pair = Pair::new(setup);
    let mut send = pair.endpoint.tag_send_sync(b"lost", 1);
    send.cancel();
    assert_eq!(pair.finish(send).unwrap_err().error, Error::Cancelled);
    assert_eq!(pair.b().tag_probe(1), Ok(None));

    // An eager send carries its data, so a posted receive makes the cancel too late.
    let receive = pair.b().tag_receive(vec![0; 3], 1);
    let mut send = pair.endpoint.tag_send_sync(b"late", 1);
    send.cancel();
    pair.finish(send).unwrap();
    let failure = pair.finish(receive).unwrap_err();
    assert_eq!(failure.error, Error::Truncated { tag: 1, length: 4, capacity: 3 });
    assert_eq!(failure.buffer.unwrap(), b"lat");
}

fn a_probed_message_is_received_by_its_taker_alone(setup: Setup) {
    let pair = Pair::new(setup);
    for (seed, size) in (0..).zip(pair.sizes()) {
        let sends = [seed, seed + 1].map(|seed| pair.endpoint.tag_send(pattern(seed, size), 6));
        pair.settle();
        let info = pair.b().tag_probe(TagFilter::ANY).unwrap().unwrap();
        assert_eq!((info.tag, info.length), (6, size));

        let [first, second] = [(); 2].map(|()| pair.b().tag_take(6).unwrap().unwrap());
        assert_eq!((first.info(), pair.b().tag_probe(6)), (info, Ok(None)));
        drop(first);
        let received = pair.finish(second.receive(vec![0; size])).unwrap();
        assert_eq!(received.info, info);
        assert_pattern(&received.buffer, seed + 1);
        sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
    }
}

fn a_taken_message_fails_with_its_sender(setup: Setup) {
    let pair = Pair::with(setup, &[("RNDV_THRESH", "2"), ("RNDV_SCHEME", "am")]);
    let other = pair.a.connect(pair.b().address()).unwrap();
    let (mut cancelled, _aborted) = (pair.endpoint.tag_send(b"one", 1), other.tag_send(b"two", 2));
    pair.until(|| [1, 2].iter().all(|&tag| pair.b().tag_probe(tag).unwrap().is_some()));
    let [one, two] = [1, 2].map(|tag| pair.b().tag_take(tag).unwrap().unwrap());
    assert_eq!(one.data(), None);
    cancelled.cancel();
    other.abort();
    pair.settle();

    assert_eq!(pair.finish(one.receive(vec![0; 3])).unwrap_err().error, Error::Cancelled);
    let lost = pair.finish(two.receive(vec![0; 3])).unwrap_err().error;
    assert!(matches!(lost, Error::ConnectionLost(_)), "{lost}");
}

fn many_tags_match_in_any_order(setup: Setup) {
    let count = u64::from(repeats(100_000));
    let pair = Pair::new(setup);
    let receive = |tag| pair.b().tag_receive(vec![0; 8], tag);
    let early: Vec<_> = (0..count).map(receive).collect();
    let sends = (0..2 * count).rev().map(|tag| pair.endpoint.tag_send(pattern(tag, 8), tag));
    // A wait for each, so that the time limit finds a stall and does not measure speed.
    sends.collect::<Vec<_>>().into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
    pair.settle();
    for (tag, request) in (0..).zip(early.into_iter().chain((count..2 * count).map(receive))) {
        assert_pattern(&pair.finish(request).unwrap().buffer, tag);
    }
}

/// Far more receives than the ring of recent ones holds, with messages mostly in order, results
/// that are collected late, and cancellations.
#[test]
fn receives_keep_their_order_however_they_are_kept() {
    let pair = Pair::new(Setup::loopback());
    let mut dice = pattern(1, 1 << 16).into_iter().cycle().map(usize::from);
    let mut roll = |sides: usize| dice.next().unwrap() % sides;
    let (mut waiting, mut matched) = (Vec::new(), Vec::new());
    for number in 0..20_000u64 {
        // The queue grows and drains in waves, and in every other one nothing is out of order.
        let (is_growing, is_orderly) = (number / 500 % 2 == 0, number / 2000 % 2 == 0);
        if waiting.is_empty() || roll(4) < if is_growing { 3 } else { 1 } {
            let mask = if roll(8) == 0 { 1 } else { u64::MAX };
            let tag = roll(5) as u64;
            let filter = TagFilter::masked(tag, mask);
            waiting.push((tag, filter, pair.b().tag_receive(vec![0; 8], filter)));
            continue;
        }
        let place = if is_orderly || roll(4) > 0 { 0 } else { roll(waiting.len()) };
        if !is_orderly && roll(8) == 0 {
            let (.., mut receive) = waiting.remove(place);
            receive.cancel();
            assert_eq!(pair.finish(receive).unwrap_err().error, Error::Cancelled);
            continue;
        }
        let tag = waiting[place].0;
        let first = waiting.iter().position(|(_, filter, _)| filter.matches(tag)).unwrap();
        pair.finish(pair.endpoint.tag_send(number.to_le_bytes().to_vec(), tag)).unwrap();
        pair.b().progress();
        matched.push((number, tag, waiting.remove(first).2));
        while matched.len() > 200 || roll(2) == 0 && !matched.is_empty() {
            let (number, tag, receive) = matched.swap_remove(roll(matched.len()));
            let message = pair.finish(receive).unwrap();
            assert_eq!((message.info.tag, message.buffer), (tag, number.to_le_bytes().to_vec()));
        }
        if number % 100 == 0 {
            assert_eq!(pair.b().counters().unwrap().pending, waiting.len());
        }
    }
    assert!(waiting.iter_mut().all(|(.., receive)| !receive.test()));
    drop((waiting, matched));
    assert_eq!(pair.b().counters().unwrap().pools.requests, 0);
}
