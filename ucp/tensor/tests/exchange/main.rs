//! Exchanges on every transport, through the public API.

mod background;
mod endings;
mod gpu;
mod limits;
mod orders;
mod transfers;
mod values;

use std::time::Instant;

use ucp::mode::Multi;
use ucp::{Context, Worker};
use ucp_tensor::{ElementType, Exchange, ExchangeBuilder, Peer, Result, Tensor, Transfer};
use ucx_tests::{PATIENCE, Setup, pattern};

/// A producer and a consumer, which one thread progresses.
struct Sides {
    producer: Exchange,
    consumer: Exchange,
    /// The consumer's handle to the producer.
    peer: Peer,
}

impl Sides {
    fn new(setup: Setup) -> Self {
        Self::with(setup, |builder| builder)
    }

    /// `choose` configures the consumer.
    fn with(setup: Setup, choose: impl FnOnce(ExchangeBuilder) -> ExchangeBuilder) -> Self {
        let producer = exchange(setup);
        let consumer = choose(builder(&setup.context(&[]))).build().unwrap();
        let peer = consumer.connect(producer.worker().address()).unwrap();
        let sides = Self { producer, consumer, peer };
        sides.settle();
        let counters = sides.consumer.worker().counters().unwrap();
        assert_eq!(counters.endpoints[0].lanes[0].transport, setup.transport);
        sides
    }

    #[track_caller]
    fn until(&self, done: impl FnMut() -> bool) {
        progress_until(&[self.producer.worker(), self.consumer.worker()], done);
    }

    #[track_caller]
    fn finish<T>(&self, transfer: Transfer<T>) -> Result<T> {
        self.until(|| transfer.test());
        transfer.wait()
    }

    fn request(&self, step: u64, name: &str) -> Transfer<Tensor> {
        self.consumer.request(&self.peer, step, name)
    }

    /// Offers a tensor, and returns what a request for it receives.
    #[track_caller]
    fn pass(&self, name: &str, tensor: Tensor) -> Tensor {
        let offer = self.producer.offer(0, name, tensor);
        let tensor = self.finish(self.request(0, name)).unwrap();
        self.finish(offer).unwrap();
        tensor
    }

    /// Returns once the producer has all that the consumer has sent, and then the reverse.
    fn settle(&self) {
        self.pass("marker", Tensor::dead());
    }
}

fn exchange(setup: Setup) -> Exchange {
    builder(&setup.context(&[])).build().unwrap()
}

/// With no background thread, a test decides when each side runs.
fn builder(context: &Context) -> ExchangeBuilder {
    Exchange::builder(context).background_thread(false)
}

#[track_caller]
fn progress_until(workers: &[&Worker<Multi>], mut done: impl FnMut() -> bool) {
    ucx_tests::progress_until(&[], || {
        let is_done = done();
        workers.iter().filter(|_| !is_done).for_each(|worker| _ = worker.progress());
        is_done
    });
}

/// A vector of bytes with that [`pattern`].
fn patterned(exchange: &Exchange, seed: u64, length: usize) -> Tensor {
    exchange.pool().tensor_of_bytes(ElementType::U8, &[length], &pattern(seed, length)).unwrap()
}

/// Waits as a program would, but not for ever.
fn wait<T>(transfer: Transfer<T>) -> Result<T> {
    transfer.with_deadline(Instant::now() + PATIENCE).wait()
}
