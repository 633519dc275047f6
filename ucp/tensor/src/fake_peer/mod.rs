//! A fake peer that sends whatever a test or a fuzzer wants to an exchange on the same thread.

pub(crate) mod fuzz;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucp::{Access, Config, Context, Endpoint, Region, Worker};

use crate::metadata::Metadata;
use crate::wire::{Message, Target};
use crate::{Exchange, ExchangeBuilder, MESSAGE_ID, Peer};

const MAX_TENSOR: usize = 4096;
const MAX_POOL: usize = 1 << 20;

struct Fixture {
    exchange: Exchange,
    /// The exchange's handle to the fake peer.
    peer: Peer,
    fake_worker: Worker,
    endpoint: Endpoint,
    /// The fake peer's memory, for the exchange to write.
    region: Region,
    /// The messages that the exchange has sent.
    received: Rc<RefCell<VecDeque<Vec<u8>>>>,
}

impl Fixture {
    fn new() -> Self {
        Self::with(|builder| builder)
    }

    /// Connects the two over tcp, whose peers are not trusted.
    fn with(choose: fn(ExchangeBuilder) -> ExchangeBuilder) -> Self {
        let mut config = Config::default();
        config.set("NET_DEVICES", "lo");
        config.set("TLS", "tcp");
        let context = Context::builder().config(config).build().unwrap();
        let exchange = choose(Exchange::builder(&context).background_thread(false))
            .max_tensor_bytes(MAX_TENSOR);
        let exchange = exchange.max_pool_bytes(MAX_POOL).build().unwrap();
        let (fake_worker, received) =
            (context.worker().unwrap(), Rc::<RefCell<VecDeque<_>>>::default());
        let inbox = Rc::clone(&received);
        let listen = move |message: ucp::ActiveMessage<'_>| {
            inbox.borrow_mut().push_back([message.header(), message.data().unwrap()].concat())
        };
        fake_worker.on_active_message(MESSAGE_ID, listen).unwrap();
        fake_worker.on_notice(|_| {}).unwrap();
        let endpoint = fake_worker.connect(exchange.worker().address()).unwrap();
        endpoint.report().unwrap();
        let peer = exchange.connect(fake_worker.address()).unwrap();
        let region = context.allocate(MAX_TENSOR, Access::WRITE).unwrap();
        Self { exchange, peer, fake_worker, endpoint, region, received }
    }

    fn target(&self, metadata: Metadata) -> Target<'_> {
        Target { metadata, slot: 0, key: Some(self.region.packed_key()), offset: 0 }
    }

    #[cfg(test)]
    fn send(&self, message: &Message<'_>) {
        self.send_bytes(&encode(message));
    }

    /// Sends `bytes`, and returns once the exchange has handled them or has disconnected.
    fn send_bytes(&self, bytes: &[u8]) {
        drop(self.endpoint.am_send(MESSAGE_ID, bytes, &[][..]));
        self.settle();
    }

    /// Waits until each side has all that the other has sent.
    fn settle(&self) {
        let mut marker = self.exchange.worker().tag_receive(vec![0], 0);
        let mut send = self.endpoint.tag_send_sync(b"!", 0);
        self.until(|| send.test());
        marker.cancel();
        self.until(|| marker.test());
    }

    #[track_caller]
    fn until(&self, mut done: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !done() {
            assert!(Instant::now() < deadline, "gave up waiting");
            if self.exchange.worker().progress() + self.fake_worker.progress() == 0 {
                std::thread::yield_now();
            }
        }
    }
}

fn encode(message: &Message<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    bytes
}
