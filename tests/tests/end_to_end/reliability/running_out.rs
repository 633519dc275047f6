//! Each resource runs out at each point of a session in turn. The error names the limit, nothing
//! spins or leaks, and all works once the resource is back.

use std::ffi::c_void;
use std::time::Duration;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::Resource;
use ucp::{Access, Address, Context, Features, Result};
use ucx_tests::usage::Limit;
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp],
    address_space_runs_out,
    mappings_run_out,
    a_worker_that_cannot_accept_neither_spins_nor_gives_up,
    pending_operations_stop_short_of_the_end_of_memory,
    unexpected_messages_pause_short_of_the_end_of_memory,
);

on_transports!([shm, shm_and_cma, tcp, named], descriptors_run_out);

const SIZE: usize = 100_000;
const QUIET: [(&str, &str); 1] = [("LOG_LEVEL", "error")];

/// A peer with a region, which answers each active message with a large tagged one.
fn serve(setup: Setup, parent: &mut Parent) {
    let context = setup.context(&QUIET);
    let worker = context.worker().unwrap();
    let region = std::sync::Arc::new(context.allocate(SIZE, Access::all()).unwrap());
    parent.send(worker.address().as_bytes());
    parent.send(region.packed_key());
    let answer = move |message: ucp::ActiveMessage<'_>| {
        drop(message.reply_endpoint().unwrap().tag_send(region.clone(), 1));
    };
    worker.on_active_message(1, answer).unwrap();
    while !parent.has_message() {
        worker.tag_receive(vec![], 2).wait_until(std::time::Instant::now() + PATIENCE / 1000);
    }
}

/// Everything from a new context to a close. Its own buffers are static, or the library's.
fn session(setup: Setup, peer: &Address, key: &[u8]) -> Result<()> {
    static DATA: [u8; SIZE] = [7; SIZE];
    let config = config(&[setup.settings, &QUIET].concat());
    let context = Context::builder().config(config).features(Features::all()).build()?;
    let worker = context.worker()?;
    let _listener = worker.listen("127.0.0.1:0".parse().unwrap())?;
    let endpoint = worker.connect(peer)?;
    let key = endpoint.unpack_key(key)?;
    wait(endpoint.put(&DATA, &key, 0))?;
    wait(endpoint.flush())?;
    let receive = worker.tag_receive(context.allocate(SIZE, Access::all())?, 1);
    wait(endpoint.am_send(1, b"", b""))?;
    let mut last = [0];
    wait(receive)?.buffer.read(SIZE - 1, &mut last)?;
    assert_eq!(last, [7]);
    wait(endpoint.close())?;
    Ok(())
}

/// Runs sessions in a child, with 0, 1, 2… of a resource to spare, until one succeeds.
fn sweep<G>(setup: Setup, limit: &str, least_failures: usize, leave: impl Fn(usize) -> G) {
    let role = Role::new(|parent| {
        if parent.receive().is_empty() {
            return serve(setup, parent);
        }
        let (peer, key) = (parent.receive_address(), parent.receive());
        // The first makes what the process keeps for good.
        session(setup, &peer, &key).unwrap();
        let held = || (usage::descriptors(), usage::shared_mappings());
        let at_rest = held();
        for spare in 0.. {
            let shortage = leave(spare);
            let result = session(setup, &peer, &key);
            drop(shortage);
            progress_until(&[], || held() == at_rest);
            match result {
                Ok(()) => return assert!(spare >= least_failures, "only {spare} sessions failed"),
                Err(error) => assert!(error.to_string().contains(limit), "{spare} left: {error}"),
            }
            session(setup, &peer, &key).unwrap();
        }
    });
    let [mut peer, mut starved] = [0, 1].map(|_| role.start(""));
    peer.line.send(b"");
    starved.line.send(b"starve");
    (0..2).for_each(|_| starved.line.send(&peer.line.receive()));
    starved.join();
}

fn descriptors_run_out(setup: Setup) {
    sweep(setup, "ulimit -n", 10, |spare| {
        Limit::new(Resource::Nofile, usage::descriptors() + spare)
    });
}

fn address_space_runs_out(setup: Setup) {
    let leave = |spare: usize| Limit::new(Resource::As, usage::memory("VmSize") + (spare << 14));
    sweep(setup, "ulimit -v", 5, leave);
}

fn mappings_run_out(setup: Setup) {
    // With its thread's stack kept from an earlier session, tcp may need no new mapping.
    sweep(setup, "vm.max_map_count", usize::from(setup.transport == "shm"), Crowd::leaving);
}

/// Pages that take up all but a few of the process's mappings.
struct Crowd(*mut c_void, usize);

impl Crowd {
    fn leaving(spare: usize) -> Self {
        let most = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let page = rustix::param::page_size();
        let length = (most.trim().parse::<usize>().unwrap() + 2) * page;
        // SAFETY: All of it is within a new mapping, which nothing refers to.
        unsafe {
            let (none, private) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
            let start = mmap_anonymous(std::ptr::null_mut(), length, none, private).unwrap();
            let at = |index: usize| start.byte_add(index * page);
            // Each hole splits it once more, and each piece that goes gives a mapping back.
            let split = |index: &usize| {
                rustix::mm::mprotect(at(2 * index + 1), page, rustix::mm::MprotectFlags::READ)
                    .is_ok()
            };
            let pieces = (0..).take_while(split).count();
            assert!(2 * pieces > spare);
            let given_back = spare * page;
            if spare > 0 {
                munmap(start, given_back).unwrap();
            }
            Self(start.byte_add(given_back), length - given_back)
        }
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        // SAFETY: It is what is left of our mapping.
        unsafe { munmap(self.0, self.1) }.unwrap();
    }
}

fn a_worker_that_cannot_accept_neither_spins_nor_gives_up(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let context = setup.context(&[("LOG_FILE", log.path().to_str().unwrap())]);
        let worker = context.worker().unwrap();
        let shortage = Limit::new(Resource::Nofile, 0);
        parent.send(worker.address().as_bytes());
        progress_until(&[], || log.as_file().metadata().unwrap().len() > 0);
        let start = usage::processor_time();
        std::thread::sleep(Duration::from_secs(1));
        assert!(usage::processor_time() - start < Duration::from_millis(100), "it spins");
        drop(shortage);
        let text = std::fs::read_to_string(&log).unwrap();
        assert!(text.lines().count() == 1 && text.contains("ulimit -n"), "{text}");
        assert_eq!(wait(worker.tag_receive(vec![0; 5], 1)).unwrap().buffer, b"hello");
    });
    let worker = setup.context(&[]).worker().unwrap();
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    wait(endpoint.tag_send(b"hello", 1)).unwrap();
    child.join();
}

fn pending_operations_stop_short_of_the_end_of_memory(setup: Setup) {
    Child::spawn(|_| {
        let pair = Pair::new(setup);
        pair.settle();
        let _shortage = Limit::new(Resource::As, usage::memory("VmSize") + (100 << 20));
        // The last is refused. The others are dropped, and go on.
        let refusal = (0..).find_map(|count| {
            let mut send = pair.endpoint.tag_send(b"queued", 1);
            send.test().then(|| Some((count, send.wait().err()?.to_string()))).flatten()
        });
        let (mut count, error) = refusal.unwrap();
        assert!(error.contains("operations pending") && error.contains("ulimit -v"), "{error}");
        pair.until(|| {
            while pair.b().try_tag_receive(&mut [0; 6], 1).unwrap().is_some() {
                count -= 1;
            }
            count == 0
        });
        pair.settle();
    })
    .join();
}

fn unexpected_messages_pause_short_of_the_end_of_memory(setup: Setup) {
    const COUNT: u64 = 300_000;
    let mut child = Child::spawn(|parent| {
        let worker = setup.context(&[QUIET[0], ("MAX_UNEXPECTED", "inf")]).worker().unwrap();
        let shortage = Limit::new(Resource::As, usage::memory("VmSize") + (200 << 20));
        parent.send(worker.address().as_bytes());
        progress_until(&[&worker], || parent.has_message());
        // With the memory back, the rest come although none has been received.
        drop(shortage);
        let kept = || worker.counters().unwrap().pools.unexpected_messages as u64;
        progress_until(&[&worker], || kept() == COUNT);
        for seed in 0..COUNT {
            assert_pattern(&wait(worker.tag_receive(vec![0; 1000], 1)).unwrap().buffer, seed);
        }
    });
    let worker = setup.context(&[]).worker().unwrap();
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    let mut has_paused = false;
    for seed in 0..COUNT {
        let bytes = pattern(seed, 1000);
        progress_until(&[&worker], || {
            let has_gone = endpoint.try_tag_send(&bytes, 1).unwrap();
            if !has_gone && !has_paused && endpoint.counters().unwrap().state.contains("paused") {
                has_paused = true;
                child.line.send(b"paused");
            }
            has_gone
        });
    }
    assert!(has_paused);
    child.join();
}
