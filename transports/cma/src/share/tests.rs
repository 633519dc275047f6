//! The two sides of a shared copy, stepped by hand.

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use super::*;
use crate::peer::Cookie;
use crate::queue::{self, Queue};
use crate::regions::OpenRegion;
use crate::target::guard_page;

const REGION: u64 = 7;

/// Posts a get of three blocks from `source` into `destination`, and claims the first half.
fn half_claimed(source: &[u8; 30], destination: &mut [u8; 30], guard: &Pages) -> Queue {
    let file = memfd_create("queue", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, queue::SIZE as u64).unwrap();
    let queue = Queue::map(file, 0).unwrap();
    let [local, remote] = [destination.as_mut_ptr().cast_const(), source.as_ptr()]
        .map(|it| it.expose_provenance() as u64);
    let blocks = [(0, 25, 5), (5, 0, 15), (20, 15, 10)];
    let blocks = blocks.map(|(to, from, length)| block(local + to, remote + from, length));
    queue.job().post(&blocks, REGION, false, guard);
    assert_eq!(queue.job().claim_front(), Some(0..15));
    queue
}

fn open(source: &[u8], region: u64) -> (Arc<Regions>, OpenRegion) {
    let regions = Arc::new(Regions::default());
    let (address, length) = (source.as_ptr().addr() as u64, source.len() as u64);
    let open = regions.open(region, Extent { address, length, access: Access::READ });
    (regions, open)
}

fn help(job: &Job, source: &[u8], region: u64) {
    job.help(Peer(getpid().as_raw_pid()), &open(source, region).0);
}

#[test]
fn the_helper_copies_just_what_is_unclaimed() {
    let (source, mut destination) = (std::array::from_fn(|it| it as u8), [99; 30]);
    let guard = guard_page().unwrap();
    let queue = half_claimed(&source, &mut destination, &guard);
    let job = queue.job();
    help(job, &source, REGION);
    assert!(job.claim_front().is_none() && !job.is_in_use() && !job.has_failed());
    assert_eq!(destination[..], [&[99; 15], &source[10..25]].concat());
}

#[test]
fn the_helper_touches_nothing_outside_a_live_region() {
    let (source, mut destination, guard) = ([1; 30], [99; 30], guard_page().unwrap());
    let queue = half_claimed(&source, &mut destination, &guard);
    let job = queue.job();
    help(job, &source, REGION + 1);
    assert!(job.has_unclaimed() && !job.is_in_use() && !job.has_failed());
    help(job, &source[..24], REGION);
    assert!(!job.is_in_use() && job.has_failed());
    assert_eq!(destination, [99; 30]);
}

#[test]
fn a_helper_that_stops_after_its_claim_is_not_waited_for_and_writes_nothing() {
    let (source, mut destination, guard) = ([1; 30], [99; 30], guard_page().unwrap());
    let queue = half_claimed(&source, &mut destination, &guard);
    let (job, cookie, (regions, _open)) = (queue.job(), Cookie::new(), open(&source, REGION));
    let initiator = Peer(getpid().as_raw_pid());
    // SAFETY: The child takes no lock that another thread uses, and exits without returning.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let has_copied = job.claim_back(&regions).is_none_or(|(chunk, region)| {
            kill_process(getpid(), Signal::STOP).is_err() || job.copy(chunk, &region, initiator)
        });
        // SAFETY: Exiting at once runs none of the parent's handlers.
        unsafe { libc::_exit(has_copied.into()) }
    };
    let status = || waitpid(Some(child), WaitOptions::UNTRACED).unwrap().unwrap().1;
    assert!(status().stopped() && job.is_in_use());

    std::thread::scope(|scope| {
        let (done, wait) = std::sync::mpsc::channel();
        let (helper, cookie) = (Peer(child.as_raw_pid()), cookie.words());
        scope.spawn(move || {
            job.abandon(helper, cookie, &mut Some(guard));
            done.send(())
        });
        let outcome = wait.recv_timeout(Duration::from_secs(30));
        kill_process(child, Signal::CONT).unwrap();
        outcome.expect("the stopped helper was waited for");
    });
    assert_eq!((status().exit_status(), job.has_failed(), destination), (Some(0), true, [99; 30]));
}
