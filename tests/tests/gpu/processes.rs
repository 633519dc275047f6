//! `cuda_ipc`: one process maps the GPU memory of another.

use std::thread::sleep;
use std::time::Duration;

use ucp::report::Protocol;
use ucp::{Access, Context, Endpoint, Error, Features, GpuBuffer, GpuRegion, RemoteKey, Worker};
use ucx_tests::cuda::CHUNK;
use ucx_tests::*;

use crate::{Memory, reversed, reversing, sent_by};

const SIZE: usize = 1 << 20;
const SHARED_BY_DESCRIPTOR: i32 = 1;

/// One of two processes, with an endpoint to the other.
struct Side<'a> {
    line: &'a mut Parent,
    log: Log,
    context: Context,
    worker: Worker,
    endpoint: Endpoint,
}

/// Runs `owner` and `user` in a process each, with the default settings.
fn run(owner: impl FnOnce(&mut Side<'_>), user: impl FnOnce(&mut Side<'_>)) {
    let role = Role::new(|line| {
        let (is_owner, log) = (line.receive() == [0], Log::new());
        let builder = Context::builder().config(config(&[log.setting()]));
        let context = builder.features(Features::all()).build().unwrap();
        let worker = context.worker().unwrap();
        line.send(worker.address().as_bytes());
        let endpoint = worker.connect(&line.receive_address()).unwrap();
        endpoint.report().unwrap();
        // The driver is loaded only now, with the connection already up.
        cuda::load();
        let mut side = Side { line, log, context, worker, endpoint };
        if is_owner {
            owner(&mut side)
        } else {
            user(&mut side)
        }
        side.meet();
    });
    let mut children = [0, 1].map(|index| {
        let mut child = role.start("");
        child.line.send(&[index]);
        child
    });
    children[0].relay(&children[1]);
    children.iter_mut().rev().for_each(Child::join);
}

impl Side<'_> {
    /// Progresses until the other side has come to its own call of this, or of [`Self::pause`].
    fn meet(&mut self) {
        self.line.send(&[]);
        progress_until(&[&self.worker], || self.line.has_message());
        self.line.receive();
    }

    /// Waits as [`Self::meet`] does, with no progress.
    fn pause(&mut self) {
        self.line.send(&[]);
        self.line.receive();
    }

    fn share(&mut self, buffer: &GpuBuffer) -> GpuRegion {
        let region = self.context.register_gpu(buffer, Access::all()).unwrap();
        self.line.send(region.packed_key());
        region
    }

    fn key(&mut self) -> RemoteKey {
        self.endpoint.unpack_key(&self.line.receive()).unwrap()
    }

    fn send(&self, buffer: GpuBuffer, seed: u64) {
        buffer.write(0, &pattern(seed, buffer.len())).unwrap();
        wait(self.endpoint.tag_send(buffer, seed)).unwrap();
    }

    #[track_caller]
    fn receive(&self, device: u32, size: usize, seed: u64) {
        let received = wait(self.worker.tag_receive(GpuBuffer::new(device, size).unwrap(), seed));
        assert_pattern(&cuda::download(&received.unwrap().buffer), seed);
    }
}

/// Each buffer is freed before the next is allocated, which then tends to have its address.
#[test]
fn a_mapping_never_serves_memory_that_was_freed() {
    run(
        |side| {
            (0..8).for_each(|seed| side.send(GpuBuffer::new(0, SIZE).unwrap(), seed));
            (8..12).for_each(|seed| side.send(cuda::chunks(2, SHARED_BY_DESCRIPTOR), seed));
            assert_eq!(sent_by(&side.worker, Protocol::CudaIpc), 12);
        },
        |side| {
            (0..8).for_each(|seed| side.receive(0, SIZE, seed));
            (8..12).for_each(|seed| side.receive(0, 2 * CHUNK, seed));
            side.log.expect(&[]);
        },
    );
}

/// The region starts and ends inside chunks, and has more of them than one answer holds.
#[test]
fn a_region_of_many_chunks_is_reached_while_its_owner_computes() {
    const BLOCK: usize = CHUNK / 4 * 3;
    const COUNT: usize = 33;
    run(
        |side| {
            let buffer = cuda::chunks(26, SHARED_BY_DESCRIPTOR);
            let region = side.share(&buffer.slice(CHUNK / 2..CHUNK / 2 + COUNT * BLOCK).unwrap());
            side.pause();
            assert_pattern(&reversed(&cuda::download(region.buffer()), BLOCK), 1);
        },
        |side| {
            let (key, blocks) = (side.key(), reversing(COUNT, BLOCK));
            let source = cuda::upload(0, &pattern(1, COUNT * BLOCK));
            wait(side.endpoint.put_list(source, &key, &blocks, None)).unwrap();
            wait(side.endpoint.flush()).unwrap();
            let got = wait(side.endpoint.get_list(vec![0; COUNT * BLOCK], &key, &blocks, None));
            assert_pattern(&got.unwrap().buffer, 1);
            side.pause();
        },
    );
}

#[test]
fn memory_that_cannot_be_shared_is_staged_with_one_warning() {
    run(
        |side| {
            side.send(Memory::Managed.on_gpu(&[0; SIZE]), 0);
            side.send(Memory::Managed.on_gpu(&[0; SIZE]), 1);
            side.send(cuda::chunks(1, 0), 2);
            side.log.expect(&[&["cannot map", "staged", "managed memory"]]);
        },
        |side| {
            [SIZE, SIZE, CHUNK]
                .into_iter()
                .zip(0..)
                .for_each(|(size, seed)| side.receive(0, size, seed))
        },
    );
}

#[test]
fn a_receiver_that_has_not_started_cuda_gets_staged_data() {
    run(
        |side| side.send(GpuBuffer::new(0, SIZE).unwrap(), 1),
        |side| {
            assert_pattern(&wait(side.worker.tag_receive(vec![0; SIZE], 1)).unwrap().buffer, 1);
            side.log.expect(&[&["staged", "has not started CUDA"]]);
        },
    );
}

#[test]
fn the_owners_death_fails_an_access_and_nothing_else() {
    run(
        |side| {
            let _region = side.share(&cuda::upload(0, &pattern(1, SIZE)));
            side.pause();
            side.line.send(&[]);
            // SAFETY: The process ends at once, with nothing cleaned up.
            unsafe { libc::_exit(0) }
        },
        |side| {
            let (key, room) = (side.key(), GpuBuffer::new(0, SIZE).unwrap());
            wait(side.endpoint.get(room.clone(), &key, 0)).unwrap();
            side.pause();
            let mut gets = (0..100_000).map(|_| wait(side.endpoint.get(room.clone(), &key, 0)));
            let error = gets.find_map(Result::err).unwrap().error;
            assert!(matches!(error, Error::ConnectionLost(_)), "{error}");
            assert_pattern(&cuda::download(&room), 1);
            std::process::exit(0)
        },
    );
}

mod simulated {
    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    /// An owner that shares a region of `size` bytes until the user is done.
    fn owner_of(size: usize) -> impl FnOnce(&mut Side<'_>) {
        move |side| {
            let _region = side.share(&cuda::upload(0, &pattern(1, size)));
            side.pause();
        }
    }

    #[test]
    fn a_list_is_one_batch_or_on_an_old_driver_one_copy_for_each_block() {
        run(owner_of(4096 * 64), |side| {
            let (key, blocks) = (side.key(), reversing(4096, 64));
            for (is_old, expected) in [(false, [1, 0, 1]), (true, [1, 4096, 1])] {
                cuda::set(c"old", is_old);
                let room = GpuBuffer::new(0, 4096 * 64).unwrap();
                let calls = [c"cuMemcpyBatchAsync", c"cuMemcpyAsync", c"cuEventRecord"];
                let before = calls.map(cuda::count);
                wait(side.endpoint.get_list(room.clone(), &key, &blocks, None)).unwrap();
                assert_eq!([0, 1, 2].map(|it| cuda::count(calls[it]) - before[it]), expected);
                assert_pattern(&reversed(&cuda::download(&room), 64), 1);
            }
            side.pause();
        });
    }

    #[test]
    fn a_mapping_is_made_once_and_closed_after_its_last_use() {
        run(
            |side| {
                let buffer = GpuBuffer::new(0, SIZE).unwrap();
                (0..5).for_each(|seed| side.send(buffer.clone(), seed));
                side.send(cuda::chunks(3, 8), 5);
            },
            |side| {
                (0..5).for_each(|seed| side.receive(1, SIZE, seed));
                side.receive(1, 3 * CHUNK, 5);
                let opened = [c"cuIpcOpenMemHandle_v2", c"cuMemImportFromShareableHandle"];
                assert_eq!(opened.map(cuda::count), [1, 3]);
                progress_until(&[], || cuda::count(c"imports") == 0);
            },
        );
    }

    #[test]
    fn a_gpu_with_no_way_to_the_peers_gets_staged_data() {
        run(
            |side| {
                let region = side.share(&GpuBuffer::new(0, SIZE).unwrap());
                side.send(region.buffer().clone(), 1);
                side.meet();
            },
            |side| {
                let key = side.key();
                side.receive(2, SIZE, 1);
                let got = wait(side.endpoint.get(GpuBuffer::new(2, SIZE).unwrap(), &key, 0));
                assert_pattern(&cuda::download(&got.unwrap().buffer), 1);
                side.log.expect(&[&["we cannot map", "PEER_ACCESS_UNSUPPORTED"]]);
                side.meet();
            },
        );
    }

    #[test]
    fn a_region_is_released_only_after_a_put_that_has_begun() {
        run(
            |side| {
                let buffer = GpuBuffer::new(0, SIZE).unwrap();
                let region = side.share(&buffer);
                side.pause();
                drop(region);
                assert_pattern(&cuda::download(&buffer), 1);
                side.pause();
            },
            |side| {
                let (key, source) = (side.key(), cuda::upload(0, &pattern(1, SIZE)));
                cuda::set(c"held", true);
                let put = side.endpoint.put(source.clone(), &key, 0);
                progress_until(&[&side.worker], || cuda::count(c"cuEventRecord") == 1);
                side.pause();
                sleep(Duration::from_millis(100));
                cuda::set(c"held", false);
                // The owner goes on although this worker does not progress.
                side.pause();
                wait(put).unwrap();
                assert_eq!(
                    wait(side.endpoint.put(source, &key, 0)).unwrap_err().error,
                    Error::Revoked
                );
            },
        );
    }

    #[test]
    fn the_end_of_a_copy_wakes_a_sleeping_worker() {
        run(owner_of(SIZE), |side| {
            let (key, room, worker) = (side.key(), GpuBuffer::new(0, SIZE).unwrap(), &side.worker);
            cuda::set(c"held", true);
            let mut get = side.endpoint.get(room, &key, 0);
            let is_woken = |within: Duration| {
                let descriptor =
                    PollFd::from_borrowed_fd(worker.descriptor().unwrap(), PollFlags::IN);
                poll(&mut [descriptor], Some(&within.try_into().unwrap())).unwrap() == 1
            };
            let sleeps = || worker.arm().unwrap() && !is_woken(Duration::from_millis(50));
            progress_until(&[worker], || cuda::count(c"cuEventRecord") == 1 && sleeps());
            assert!(!get.test());
            cuda::set(c"held", false);
            assert!(is_woken(PATIENCE));
            assert_pattern(&cuda::download(&wait(get).unwrap().buffer), 1);
            side.pause();
        });
    }
}
