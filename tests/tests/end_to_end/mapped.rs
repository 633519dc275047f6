//! Messages from memory that the library allocated, which the receiver maps.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucp::report::Protocol;
use ucp::{Access, Context, Endpoint, Error, Features, Region, Request, TagInfo, Worker};
use ucx_tests::*;

const MIB: usize = 1 << 20;

fn filled(context: &Context, seed: u64, length: usize) -> Arc<Region> {
    let region = context.allocate(length, Access::all()).unwrap();
    region.write(0, &pattern(seed, length)).unwrap();
    Arc::new(region)
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn mapped_sends(endpoint: &Endpoint) -> u64 {
    let sent = endpoint.counters().unwrap().traffic.sent;
    sent.get(&Protocol::RendezvousMapped).map_or(0, |tally| tally.messages)
}

struct Ends {
    contexts: [Context; 2],
    a: Worker,
    b: Worker,
    endpoint: Endpoint,
}

impl Ends {
    fn new(settings: &[(&str, &str)]) -> Self {
        let config = || config(&[Setup::shm().settings, settings].concat());
        let context = || Context::builder().config(config()).features(Features::TAG).build();
        let contexts = [(); 2].map(|()| context().unwrap());
        let [a, b] = contexts.each_ref().map(|context| context.worker().unwrap());
        let endpoint = a.connect(b.address()).unwrap();
        endpoint.report().unwrap();
        Self { contexts, a, b, endpoint }
    }

    /// Sends `region` until the receiver has mapped it, and so finishes with no help from the sender.
    fn acquaint(&self, region: &Arc<Region>) {
        progress_until(&[], || {
            let send = self.endpoint.tag_send(Arc::clone(region), 0);
            progress_until(&[&self.b], || self.b.tag_probe(0).unwrap().is_some());
            let mut receive = self.b.tag_receive(vec![0; region.len()], 0);
            let has_finished_alone = receive.test();
            let workers = [&self.a, &self.b];
            assert!(finish(&workers, receive).unwrap().buffer == contents(region));
            finish(&workers, send).unwrap();
            has_finished_alone
        });
    }
}

#[test]
fn every_size_reaches_every_kind_of_buffer() {
    let ends = Ends::new(&[]);
    let workers = [&ends.a, &ends.b];
    let first = *ends.endpoint.report().unwrap().allocated_messages[0].0.start();
    for (seed, length) in (1..).zip([first, (128 << 10) - 1, 128 << 10, MIB + 1, 9 * MIB + 4097]) {
        let source = filled(&ends.contexts[0], seed, length);
        ends.acquaint(&source);
        let before = mapped_sends(&ends.endpoint);
        let sends = [(); 3].map(|()| ends.endpoint.tag_send(Arc::clone(&source), 1));

        let region = ends.b.tag_receive(filled(&ends.contexts[1], 0, length + 64), 1);
        let short = ends.b.tag_receive(filled(&ends.contexts[1], 0, length - 1), 1);
        let pieces = ends.b.tag_receive(Shape::Coarse.room(length), 1);
        let region = finish(&workers, region).unwrap();
        assert_eq!(region.info.length, length);
        let bytes = contents(&region.buffer);
        assert_pattern(&bytes[..length], seed);
        assert_eq!(bytes[length..], pattern(0, length + 64)[length..]);
        let short = finish(&workers, short).unwrap_err();
        assert_eq!(short.error, Error::Truncated { tag: 1, length, capacity: length - 1 });
        assert_pattern(&contents(&short.buffer.unwrap()), seed);
        assert_pattern(&finish(&workers, pieces).unwrap().buffer.to_vec(), seed);

        sends.into_iter().for_each(|send| drop(finish(&workers, send).unwrap()));
        assert_eq!(mapped_sends(&ends.endpoint) - before, 3);
    }
}

#[test]
fn only_a_large_readable_region_is_offered_and_only_if_the_settings_allow() {
    for (settings, access, length, count) in [
        (&[][..], Access::READ, MIB, 1),
        (&[], Access::WRITE, MIB, 0),
        (&[], Access::READ, 1024, 0),
        (&[("RNDV_THRESH", "1K")], Access::READ, 1024, 1),
        (&[("RNDV_THRESH", "inf")], Access::READ, MIB, 0),
        (&[("RNDV_SCHEME", "am")], Access::READ, MIB, 0),
    ] {
        let ends = Ends::new(settings);
        let receive = ends.b.tag_receive(vec![0; length], 1);
        let send = ends.endpoint.tag_send(ends.contexts[0].allocate(length, access).unwrap(), 1);
        finish(&[&ends.a, &ends.b], send).unwrap();
        finish(&[&ends.a, &ends.b], receive).unwrap();
        assert_eq!(mapped_sends(&ends.endpoint), count, "{settings:?} {access:?} {length}");
    }
}

#[test]
fn a_buffer_that_the_sender_has_taken_back_is_not_delivered() {
    let ends = Ends::new(&[]);
    let source = filled(&ends.contexts[0], 1, MIB);
    ends.acquaint(&source);
    let Ends { a, b, endpoint, .. } = ends;
    let send = endpoint.tag_send(Arc::clone(&source), 1);
    progress_until(&[&b], || b.tag_probe(1).unwrap().is_some());
    endpoint.abort();
    assert_eq!(wait(send).unwrap_err().error, Error::Cancelled);
    source.write(0, &pattern(2, MIB)).unwrap();

    let error = finish(&[&a, &b], b.tag_receive(vec![0; MIB], 1)).unwrap_err().error;
    assert!(matches!(error, Error::ConnectionLost(_)), "{error}");
}

#[test]
fn mappings_of_released_regions_do_not_pile_up() {
    let mut child = Child::spawn(|parent| {
        let ends = Ends::new(&[]);
        (0..20).for_each(|seed| ends.acquaint(&filled(&ends.contexts[0], seed, 1 << 20)));
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        parent.send(&[maps.matches("ucx-region").count() as u8]);
    });
    // The owner's copy-control table in one piece or two, and the mapped regions of that table and
    // of the last buffer.
    let mappings = child.line.receive()[0];
    assert!((3..=4).contains(&mappings), "{mappings} mappings");
}

#[test]
fn messages_from_many_regions_of_a_stopped_sender_do_not_break_the_link() {
    const COUNT: u64 = 600;
    let mut child = Child::spawn(|parent| {
        let context = Setup::shm().context(&[]);
        let worker = context.worker().unwrap();
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        endpoint.report().unwrap();
        let send = |seed| endpoint.tag_send(filled(&context, seed, 40_000), seed);
        let sends: Vec<_> = (0..COUNT).map(send).collect();
        parent.send(b"sent");
        sends.into_iter().for_each(|send| drop(wait(send).unwrap()));
        wait(endpoint.close()).unwrap();
    });
    let worker = Setup::shm().context(&[]).worker().unwrap();
    child.line.send(worker.address().as_bytes());
    child.line.receive();
    child.stop();
    let receives: Vec<_> = (0..COUNT).map(|tag| worker.tag_receive(vec![0; 40_000], tag)).collect();
    idle(&[&worker]);
    child.resume();
    (0..).zip(receives).for_each(|(seed, it)| assert_pattern(&wait(it).unwrap().buffer, seed));
}

#[test]
fn a_receiver_with_no_descriptor_to_spare_is_sent_the_data() {
    let mut child = Child::spawn(|parent| {
        let worker = Setup::shm().context(&[]).worker().unwrap();
        parent.send(worker.address().as_bytes());
        wait(worker.tag_receive(vec![0], 0)).unwrap();
        let limit = Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let _all: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        parent.send(b"full");
        for _ in 0..20 {
            assert_pattern(&wait(worker.tag_receive(vec![0; MIB], 1)).unwrap().buffer, 1);
            thread::sleep(Duration::from_millis(2));
        }
    });
    let context = Setup::shm().context(&[]);
    let (worker, source) = (context.worker().unwrap(), filled(&context, 1, MIB));
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    wait(endpoint.tag_send(b"!", 0)).unwrap();
    child.line.receive();
    (0..20).for_each(|_| drop(wait(endpoint.tag_send(Arc::clone(&source), 1)).unwrap()));
    child.join();
}

/// A child that sends messages of `length` bytes, with the patterns 0, 1 and 2 in turn.
fn sender(length: usize) -> (Child, Context, Worker, Endpoint) {
    let mut child = Child::spawn(|parent| {
        let context = Setup::shm().context(&[]);
        let worker = context.worker().unwrap();
        parent.send(worker.address().as_bytes());
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        let regions = [0, 1, 2].map(|seed| filled(&context, seed, length));
        for (seed, region) in (0..).zip(&regions).cycle() {
            let mut send = endpoint.tag_send(Arc::clone(region), seed);
            while !send.test() {
                worker.progress();
            }
            if send.wait().is_err() {
                parent.receive();
            }
        }
    });
    let context = Setup::shm().context(&[]);
    let worker = context.worker().unwrap();
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    endpoint.report().unwrap();
    child.line.send(worker.address().as_bytes());
    (child, context, worker, endpoint)
}

#[test]
fn both_sides_copy_and_every_byte_arrives() {
    let (_child, context, worker, endpoint) = sender(4 * MIB + 1);
    let sink = filled(&context, 9, 4 * MIB + 1);
    let frames = || endpoint.counters().unwrap().lanes[0].received.messages;
    let (mut seeds, mut helped) = ((0..3).cycle(), 0);
    progress_until(&[], || {
        let seed = seeds.next().unwrap();
        progress_until(&[&worker], || worker.tag_probe(seed).unwrap().is_some());
        let before = frames();
        wait(worker.tag_receive(Arc::clone(&sink), seed)).unwrap();
        assert_pattern(&contents(&sink), seed);
        progress_until(&[&worker], || worker.tag_probe((seed + 1) % 3).unwrap().is_some());
        // `HELPED`, and the next RTS.
        helped += usize::from(frames() - before == 2);
        helped == 10
    });
}

/// Stops the sender until that catches it inside a chunk, and gives the receive that it is writing.
fn catch(
    child: &Child,
    worker: &Worker,
    endpoint: &Endpoint,
    sink: &Arc<Region>,
) -> Request<Arc<Region>, TagInfo> {
    let frames = || endpoint.counters().unwrap().lanes[0].received.messages;
    let any = ucp::TagFilter::masked(0, 0);
    let (mut caught, mut is_mapped) = (None, [false; 3]);
    progress_until(&[], || {
        progress_until(&[worker], || worker.tag_probe(any).unwrap().is_some());
        let (tag, before) = (worker.tag_probe(any).unwrap().unwrap().tag as usize, frames());
        let mut receive = thread::scope(|threads| {
            threads.spawn(|| {
                thread::sleep(Duration::from_millis(1));
                child.stop();
            });
            worker.tag_receive(Arc::clone(sink), any)
        });
        (0..100).for_each(|_| _ = worker.progress());
        if is_mapped[tag] && !receive.test() {
            caught = Some(receive);
        } else {
            child.resume();
            wait(receive).unwrap();
            is_mapped[tag] = frames() - before <= 2;
        }
        caught.is_some()
    });

    caught.unwrap()
}

/// Closes by force behind a stopped sender, and then lets `release` end the wait.
fn a_stopped_sender_keeps_the_buffer_until(release: fn(&mut Child)) {
    let (mut child, context, worker, endpoint) = sender(32 * MIB);
    let sink = filled(&context, 9, 32 * MIB);
    let mut receive = catch(&child, &worker, &endpoint, &sink);
    endpoint.abort();
    idle(&[&worker]);
    assert!(!receive.test(), "the buffer was given back while the sender could write it");
    release(&mut child);
    assert_eq!(wait(receive).unwrap_err().error, Error::Cancelled);
    sink.write(0, &pattern(9, sink.len())).unwrap();
    idle(&[&worker]);
    assert_pattern(&contents(&sink), 9);
}

#[test]
fn a_stopped_sender_keeps_the_buffer_until_it_goes_on() {
    a_stopped_sender_keeps_the_buffer_until(|child| child.resume());
}

#[test]
fn a_stopped_sender_keeps_the_buffer_until_it_dies() {
    a_stopped_sender_keeps_the_buffer_until(Child::kill);
}

/// Lets the sender go on after far longer than any wait with a limit, while `call` must not return.
fn assert_waits_for_sender(child: &Child, sink: &Region, call: impl FnOnce()) {
    let has_resumed = AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(|| {
            thread::sleep(Duration::from_secs(2));
            has_resumed.store(true, Ordering::SeqCst);
            child.resume();
        });
        call();
        assert!(has_resumed.load(Ordering::SeqCst), "the sender could still write the buffer");
        sink.write(0, &pattern(9, sink.len())).unwrap();
    });
    idle(&[]);
    assert_pattern(&contents(sink), 9);
}

#[test]
fn dropping_a_worker_waits_for_a_stopped_sender() {
    let (child, context, worker, endpoint) = sender(32 * MIB);
    let sink = filled(&context, 9, 32 * MIB);
    let _receive = catch(&child, &worker, &endpoint, &sink);
    assert_waits_for_sender(&child, &sink, || drop(worker));
}

/// A timer's handler panics in a blocking receive that has outlasted the sender's stop by far.
#[test]
fn a_panic_in_a_blocking_receive_waits_for_a_stopped_sender() {
    let (child, context, worker, _endpoint) = sender(32 * MIB);
    let (sink, any) = (filled(&context, 9, 32 * MIB), ucp::TagFilter::masked(0, 0));
    let receive = || {
        // SAFETY: Nothing else here touches the region meanwhile.
        let buffer = unsafe { std::slice::from_raw_parts_mut(sink.as_ptr(), sink.len()) };
        worker.tag_receive_blocking(buffer, any, far_off()).unwrap()
    };
    (0..12).for_each(|_| _ = receive());
    progress_until(&[], || {
        progress_until(&[&worker], || worker.tag_probe(any).unwrap().is_some());
        let (has_panicked, has_resumed) =
            (Arc::new(AtomicBool::new(false)), AtomicBool::new(false));
        let flag = Arc::clone(&has_panicked);
        let _timer = worker.call_at(Instant::now() + Duration::from_secs(1), move || {
            flag.store(true, Ordering::SeqCst);
            std::panic::resume_unwind(Box::new(()));
        });
        let (stopped, is_over) = (&child, AtomicBool::new(false));
        thread::scope(|threads| {
            threads.spawn(|| {
                thread::sleep(Duration::from_millis(1));
                stopped.stop();
                progress_until(&[], || {
                    is_over.load(Ordering::SeqCst) || has_panicked.load(Ordering::SeqCst)
                });
                if has_panicked.load(Ordering::SeqCst) {
                    thread::sleep(Duration::from_millis(500));
                }
                has_resumed.store(true, Ordering::SeqCst);
                stopped.resume();
            });
            let is_caught =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(receive)).is_err();
            let was_awaited = has_resumed.load(Ordering::SeqCst);
            is_over.store(true, Ordering::SeqCst);
            assert!(was_awaited || !is_caught, "the sender could still write the buffer");
            is_caught
        })
    });
}
