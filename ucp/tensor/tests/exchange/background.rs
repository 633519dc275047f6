//! Exchanges with their default background thread, and on several threads of the program's.

use std::thread;

use ucp_tensor::{Error, Exchange};
use ucx_tests::{Setup, assert_pattern, on_transports};

use crate::{patterned, progress_until, wait};

on_transports!(
    [shm, tcp],
    tensors_move_while_both_programs_compute,
    threads_share_an_exchange,
    a_request_that_is_dropped_at_any_moment_loses_no_tensor,
);

fn exchanges(setup: Setup) -> [Exchange; 2] {
    [setup.context(&[]), setup.wakeful_context()].map(|context| Exchange::new(&context).unwrap())
}

fn tensors_move_while_both_programs_compute(setup: Setup) {
    let [a, b] = exchanges(setup);
    for (producer, consumer) in [(&a, &b), (&b, &a)] {
        let peer = consumer.connect(producer.worker().address()).unwrap();
        let offer = producer.offer(0, "weights", patterned(producer, 1, 8 << 20));
        let request = consumer.request(&peer, 0, "weights");
        progress_until(&[], || offer.test() && request.test());
        assert_pattern(wait(request).unwrap().bytes(), 1);
        wait(offer).unwrap();
    }
}

fn threads_share_an_exchange(setup: Setup) {
    let [producer, consumer] = exchanges(setup);
    let peer = consumer.connect(producer.worker().address()).unwrap();
    let run = |name: &str| {
        for step in 0..200 {
            let offer =
                producer.offer(step, name, patterned(&producer, step, 100 + step as usize / 50));
            assert_pattern(wait(consumer.request(&peer, step, name)).unwrap().bytes(), step);
            wait(offer).unwrap();
        }
    };
    thread::scope(|scope| ["a", "b", "c"].map(|name| drop(scope.spawn(move || run(name)))));
    thread::spawn(move || consumer.close_blocking(ucx_tests::far_off())).join().unwrap().unwrap();
}

fn a_request_that_is_dropped_at_any_moment_loses_no_tensor(setup: Setup) {
    let [producer, consumer] = exchanges(setup);
    let peer = consumer.connect(producer.worker().address()).unwrap();
    for step in 0..300 {
        let offer = producer.offer(step, "x", patterned(&producer, step, 1000));
        let (dropped, mut rounds) = (consumer.request(&peer, step, "x"), 0);
        progress_until(&[producer.worker(), consumer.worker()], || {
            rounds += 1;
            dropped.test() || step % 5 != 0 && rounds == step % 5
        });
        drop(dropped);
        assert_pattern(wait(consumer.request(&peer, step, "x")).unwrap().bytes(), step);
        wait(offer).unwrap();
    }
    let _offer = producer.offer_error(0, "y", 7, "no");
    let dropped = consumer.request(&peer, 0, "y");
    progress_until(&[], || dropped.test());
    drop(dropped);
    assert!(matches!(wait(consumer.request(&peer, 0, "y")), Err(Error::Offered { code: 7, .. })));
}
