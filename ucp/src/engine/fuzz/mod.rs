//! Fuzzing of the frames: two programs at work on one connection, with forged frames among their
//! own. Whatever those do, each operation ends, and nothing is left once the connection is gone.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

mod forgery;
mod program;

use ucx_fuzzing::{Input, assert_printable};

use self::program::Program;
use crate::engine::proto::{flow, rndv};
use crate::fuzz::{Peers, progress_until};
use crate::{Access, Region, TagFilter, Worker};

/// The size of each region that frames name.
const SIZE: usize = 20_000;

/// The body of the target `protocol_frames`.
pub fn fuzz_frames(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let mut peers = Peers::new(&mut input);
    let is_mapped = input.one_in(4);
    let regions = [Access::all(), Access::READ].map(|access| region(&peers, access, is_mapped));
    let mut programs = [0, 1].map(|side| Program::new(&peers, side, &regions[0]));

    // A violation ends the connection, so some runs forge little and get further.
    let forges_one_in = input.pick(&[2, 4, 16]);
    while !input.is_empty() && peers.endpoints.iter().any(|endpoint| endpoint.status().is_ok()) {
        let side = input.below(2);
        if input.one_in(forges_one_in) {
            forgery::send(&peers, side, &regions, &mut input);
        } else {
            programs[side].step(&mut peers, &mut input);
        }
        if input.one_in(2) {
            peers.workers[1 - side].progress();
        }
    }
    (0..4).for_each(|turn| _ = peers.workers[turn % 2].progress());

    let Peers { endpoints, workers, .. } = peers;
    for endpoint in endpoints {
        let _ = endpoint.status().map_err(assert_printable);
        endpoint.abort();
    }
    programs.into_iter().for_each(|program| program.finish(&workers));
    workers.iter().for_each(assert_empty);
    let mut contents = vec![1; SIZE];
    regions[1].read(0, &mut contents).unwrap();
    assert!(contents == [0; SIZE], "a region was written against its owner's will");
}

/// Makes a region. If that can be mapped, both workers map it now, so that a forged RTS can name it.
fn region(peers: &Peers, access: Access, is_mapped: bool) -> Region {
    if !is_mapped {
        return peers.context.register(vec![0; SIZE].into(), access).unwrap();
    }
    let region = peers.context.allocate(SIZE, access).unwrap();
    for (worker, endpoint) in peers.workers.iter().zip(&peers.endpoints) {
        let key = endpoint.unpack_key(region.packed_key()).unwrap();
        let is_mapped = || {
            rndv::is_mapped(
                &mut worker.shared.engine().unwrap(),
                endpoint.connection(),
                region.id(),
            )
        };
        if key.pointer().unwrap().is_some() {
            progress_until(&peers.workers, is_mapped);
        }
    }
    region
}

fn assert_empty(worker: &Worker) {
    while let Some(taken) = worker.tag_take(TagFilter::ANY).transpose() {
        assert!(taken.err().is_none_or(|error| error.status() == ucs::Status::Truncated));
    }
    worker.progress();
    let engine = worker.shared.engine().unwrap();
    let left = (engine.operations.len(), flow::load(&engine), engine.connections.len());
    assert_eq!(left, (0, 0, 0), "operations, unexpected bytes and connections");
}

#[test]
fn forged_frames_leave_nothing_behind() {
    ucx_fuzzing::check(400, 600, fuzz_frames);
}
