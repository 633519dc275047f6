//! The processor time of a message, sent and received, on the simulated adapter.
//!
//! The simulated adapter works inside our calls. So each size is also sent with the bare verbs, and
//! the transport's cost is the difference.
#![allow(missing_docs)]

use std::hint::black_box;
use std::sync::Arc;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ucs::config::Config;
use uct::{EndpointId, Envelope, Events, Flags, Outcome, Plugin};
use uct_verbs::simulated::{Adapter, Model};
use uct_verbs::sys::{self, ibv_send_wr, ibv_wc};
use uct_verbs::*;

const BURST: usize = 16;
const ID: EndpointId = EndpointId(0);

fn messages(criterion: &mut Criterion) {
    let port = Adapter::plug_in(Model::default()).port();
    for length in [8, 4096] {
        let mut group = criterion.benchmark_group(format!("{length} bytes"));
        group.throughput(Throughput::Elements(BURST as u64));
        let mut burst = bare_verbs(&port, length);
        group.bench_function("bare verbs", |bencher| bencher.iter(&mut burst));
        for (name, flags) in [("one by one", Flags::empty()), ("chained", Flags::MORE)] {
            let mut burst = transport(&port, length, flags);
            group.bench_function(name, |bencher| bencher.iter(&mut burst));
        }
    }
}

fn transport(port: &str, length: usize, flags: Flags) -> impl FnMut() {
    // SAFETY: The entry point is one that `export_plugin!` made.
    let plugin = unsafe { Plugin::linked(uct_rc_verbs::uct_plugin_rc_verbs) }.unwrap();
    let domain = plugin.open(port, &Config::default()).unwrap();
    let [(mut sender, first), (mut receiver, second)] =
        [(); 2].map(|()| domain.open_interface(false, &Config::default()).unwrap());
    let address = first.address().unwrap();
    let (pending, offer) = first.offer(&address).unwrap();
    let (accepted, answer) = second.accept(&address, offer).unwrap();
    sender.attach(ID, first.complete(pending, answer).unwrap()).unwrap();
    receiver.attach(ID, accepted).unwrap();

    let (payload, mut events) = (vec![1; length], Events::default());
    move || {
        for word in 0..BURST as u64 {
            let outcome =
                sender.send_short(ID, Envelope { word, id: 1, flags }, black_box(&payload));
            assert_ne!(outcome.unwrap(), Outcome::NoRoom);
        }
        receiver.progress(&mut events).unwrap();
        assert_eq!(events.len(), BURST);
        sender.progress(&mut events).unwrap();
    }
}

/// Returns a burst of sends from a queue pair to itself, from one fixed buffer.
fn bare_verbs(port: &str, length: usize) -> impl FnMut() {
    let port: Arc<Port> = Port::open(port, &Config::default()).unwrap();
    let queue = CompletionQueue::new(&port, 2 * BURST, None).unwrap();
    let init = QpInitAttr::simple(Kind::Connected, BURST as u32, BURST as u32, &queue);
    let pair = QueuePair::new(&port, init).unwrap();
    let (path, peer) = (port.path_to(port.address()).unwrap(), pair.number());
    pair.connect(&ConnectParams::simple(path, peer)).unwrap();
    let mut pool = BufferPool::new(&port, 8192, BURST + 1).unwrap();
    let source = pool.take().unwrap();
    let (mut part, mut completions) =
        (pool.sge(source, 8 + length), [ibv_wc::default(); BURST + 1]);
    let inline = if length < 128 { sys::IBV_SEND_INLINE } else { 0 };
    move || {
        pair.post_from(&mut pool, BURST).unwrap();
        let mut request = ibv_send_wr { opcode: sys::IBV_WR_SEND_WITH_IMM, ..Default::default() };
        (request.sg_list, request.num_sge) = (&raw mut part, 1);
        for left in (0..BURST).rev() {
            request.send_flags = inline | if left == 0 { sys::IBV_SEND_SIGNALED } else { 0 };
            // SAFETY: The pool keeps the source.
            unsafe { pair.post_send(&mut request) }.unwrap();
        }
        assert_eq!(queue.poll(&mut completions), Ok(BURST + 1));
        completions[..BURST].iter().for_each(|arrival| pool.give(arrival.wr_id as u32));
    }
}

criterion_group!(benches, messages);
criterion_main!(benches);
