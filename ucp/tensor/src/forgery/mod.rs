//! A peer that says whatever a test or a fuzzer wants, to an exchange on the same thread.
#![forbid(unsafe_code)]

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

struct Scene {
    victim: Exchange,
    /// The forger, as the victim knows it.
    peer: Peer,
    forger: Worker,
    endpoint: Endpoint,
    /// The forger's, for the victim to write.
    region: Region,
    /// What the victim has sent.
    heard: Rc<RefCell<VecDeque<Vec<u8>>>>,
}

impl Scene {
    fn new() -> Self {
        Self::with(|builder| builder)
    }

    /// Over tcp, whose peers are not trusted.
    fn with(choose: fn(ExchangeBuilder) -> ExchangeBuilder) -> Self {
        let mut config = Config::default();
        config.set("NET_DEVICES", "lo");
        config.set("TLS", "tcp");
        let context = Context::builder().config(config).build().unwrap();
        let victim = choose(Exchange::builder(&context)).max_tensor_bytes(MAX_TENSOR);
        let victim = victim.max_pool_bytes(MAX_POOL).build().unwrap();
        let (forger, heard) = (context.worker().unwrap(), Rc::<RefCell<VecDeque<_>>>::default());
        let inbox = Rc::clone(&heard);
        let listen = move |message: ucp::ActiveMessage<'_>| {
            inbox.borrow_mut().push_back([message.header(), message.data().unwrap()].concat())
        };
        forger.on_active_message(MESSAGE_ID, listen).unwrap();
        forger.on_notice(|_| {}).unwrap();
        let endpoint = forger.connect(victim.worker().address()).unwrap();
        endpoint.report().unwrap();
        let peer = victim.connect(forger.address()).unwrap();
        let region = context.allocate(MAX_TENSOR, Access::WRITE).unwrap();
        Self { victim, peer, forger, endpoint, region, heard }
    }

    fn target(&self, metadata: Metadata) -> Target<'_> {
        Target { metadata, slot: 0, key: Some(self.region.packed_key()), offset: 0 }
    }

    fn say(&self, message: &Message<'_>) {
        self.say_bytes(&encode(message));
    }

    /// Returns once the victim has acted on them, or has hung up.
    fn say_bytes(&self, bytes: &[u8]) {
        drop(self.endpoint.am_send(MESSAGE_ID, bytes, &[][..]));
        self.settle();
    }

    /// Waits until each side has all that the other has sent.
    fn settle(&self) {
        let marker = self.victim.worker().tag_receive(vec![0], 0);
        let mut send = self.endpoint.tag_send_sync(b"!", 0);
        self.until(|| send.test());
        drop(marker);
    }

    #[track_caller]
    fn until(&self, mut done: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !done() {
            assert!(Instant::now() < deadline, "gave up waiting");
            if self.victim.worker().progress() + self.forger.progress() == 0 {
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
