//! Requests as futures: on the simplest executor there is, and on tokio.

use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::{JoinHandle, LocalSet};
use ucp::mode::Multi;
use ucp::tokio::{Stream, drive};
use ucp::{Error, Features, Worker};
use ucx_tests::*;

on_transports!(
    [shm, tcp, named],
    an_idle_future_sleeps_and_is_woken,
    a_future_without_the_wakeup_feature_naps,
    an_idle_driver_sleeps,
    a_dead_peer_is_a_read_error,
);
on_every_transport!(
    spawned_tasks_share_a_driven_worker,
    streams_are_copied_both_ways,
    what_was_not_expected_can_be_awaited
);

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls a future only when it has been woken.
struct Executor(Waker, mpsc::Receiver<()>);

impl Executor {
    fn new() -> Self {
        let (sender, wakes) = mpsc::channel();
        let waker = Waker::from(Arc::new(Bell(sender)));
        waker.wake_by_ref();
        Self(waker, wakes)
    }

    /// Runs it until it is ready, or has not been woken for `quiet`.
    fn run<F: Future>(&self, mut future: Pin<&mut F>, quiet: Duration) -> Option<F::Output> {
        let deadline = far_off().unwrap();
        loop {
            assert!(std::time::Instant::now() < deadline, "it never sleeps");
            self.1.recv_timeout(quiet).ok()?;
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&self.0)) {
                return Some(output);
            }
        }
    }
}

const QUIET: Duration = Duration::from_millis(50);

fn an_idle_future_sleeps_and_is_woken(setup: Setup) {
    let context = setup.wakeful_context();
    let [a, b] = [0, 1].map(|_| context.worker().unwrap());
    let endpoint = a.connect(b.address()).unwrap();
    endpoint.report().unwrap();
    let executors = [0, 1].map(|_| Executor::new());
    let (mut first, mut second) = (b.tag_receive(vec![0], 1), b.tag_receive(vec![0], 2));
    assert!(executors[0].run(Pin::new(&mut first), QUIET).is_none());
    assert!(executors[1].run(Pin::new(&mut second), QUIET).is_none());
    // Neither has disturbed the other.
    assert!(executors[0].1.try_recv().is_err());

    wait(endpoint.tag_send("!", 1)).unwrap();
    assert_eq!(executors[0].run(pin!(first), PATIENCE).unwrap().unwrap().buffer, b"!");
    assert!(executors[1].run(Pin::new(&mut second), QUIET).is_none());
    // A call on its worker wakes it too.
    second.cancel();
    assert_eq!(
        executors[1].run(pin!(second), PATIENCE).unwrap().unwrap_err().error,
        Error::Cancelled
    );
}

fn a_future_without_the_wakeup_feature_naps(setup: Setup) {
    let context = setup.context(&[]);
    let worker = context.worker().unwrap();
    let address = worker.address().clone();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            let sender = context.worker().unwrap();
            let endpoint = sender.connect(&address).unwrap();
            for _ in 0..10 {
                std::thread::sleep(Duration::from_millis(8));
                wait(endpoint.tag_send_sync("!", 1)).unwrap();
            }
        });
        for _ in 0..10 {
            Executor::new().run(pin!(worker.tag_receive(vec![0], 1)), PATIENCE).unwrap().unwrap();
        }
    });
}

fn on_tokio(test: impl Future<Output = ()>) {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(3).enable_all().build().unwrap();
    // The time-out is looked at first, so that its wake-up cannot stand in for a lost one.
    let local = LocalSet::new();
    local.block_on(&runtime, async {
        tokio::select! {
            biased;
            () = tokio::time::sleep(2 * PATIENCE) => panic!("gave up waiting"),
            () = test => {}
        }
    });
}

fn driven(setup: Setup) -> (Arc<Worker<Multi>>, JoinHandle<ucp::Result<()>>) {
    let worker = setup.wakeful_context().worker_builder().multi().unwrap();
    let driver = tokio::spawn(drive(&worker).unwrap());
    (Arc::new(worker), driver)
}

/// A client's worker and a server's, which on `self` are one.
fn two_driven(setup: Setup) -> [Arc<Worker<Multi>>; 2] {
    let first = driven(setup).0;
    [Arc::clone(&first), if setup.transport == "self" { first } else { driven(setup).0 }]
}

async fn streams([client, server]: &[Arc<Worker<Multi>>; 2]) -> (Stream, Stream) {
    let listener = server.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let dialled = client.dial(listener.local_address()).unwrap();
    let accepted = server.accept(listener.next().await.unwrap()).unwrap();
    (Stream::new(dialled), Stream::new(accepted))
}

fn spawned_tasks_share_a_driven_worker(setup: Setup) {
    on_tokio(async {
        let size = |round: u64| [1, 3000, 200_000][round as usize % 3];
        let [a, b] = two_driven(setup);
        let (endpoint, mut tasks) = (Arc::new(a.connect(b.address()).unwrap()), Vec::new());
        for tag in 0..20 {
            let (endpoint, b) = (Arc::clone(&endpoint), Arc::clone(&b));
            tasks.push(tokio::spawn(async move {
                for round in 0..50 {
                    endpoint.tag_send_sync(pattern(tag + round, size(round)), tag).await.unwrap();
                }
            }));
            tasks.push(tokio::spawn(async move {
                for round in 0..50 {
                    let received = b.tag_receive(vec![0; size(round)], tag).await.unwrap();
                    assert_pattern(&received.buffer, tag + round);
                }
            }));
        }
        for task in tasks {
            task.await.unwrap();
        }
    });
}

fn streams_are_copied_both_ways(setup: Setup) {
    on_tokio(async {
        let workers = two_driven(setup);
        let (client, server) = streams(&workers).await;
        let echo = tokio::spawn(async {
            let (mut from, mut to) = tokio::io::split(server);
            let count = tokio::io::copy(&mut from, &mut to).await.unwrap();
            to.shutdown().await.unwrap();
            count
        });
        let (mut from, mut to) = tokio::io::split(client);
        let writer = tokio::spawn(async move {
            to.write_all(&pattern(5, 5 << 20)).await.unwrap();
            to.shutdown().await.unwrap();
            to.write(b"more").await.unwrap_err().kind()
        });
        let mut echoed = Vec::new();
        assert_eq!(from.read_to_end(&mut echoed).await.unwrap(), 5 << 20);
        assert_pattern(&echoed, 5);
        assert_eq!(writer.await.unwrap(), std::io::ErrorKind::NotConnected);
        assert_eq!(echo.await.unwrap(), 5 << 20);
    });
}

fn what_was_not_expected_can_be_awaited(setup: Setup) {
    on_tokio(async {
        let [a, b] = two_driven(setup);
        let endpoint = a.connect(b.address()).unwrap();
        let server = tokio::spawn(async move {
            let message = b.next_tagged(2).await.unwrap();
            let room = vec![0; message.info().length];
            let text = message.receive(room).await.unwrap().buffer;
            (text, b.next_ready_streams().await.unwrap()[0].stream_take().unwrap().unwrap())
        });
        for (text, tag) in [("not this", 1), ("but this", 2)] {
            tokio::time::sleep(QUIET).await;
            endpoint.tag_send(text, tag).await.unwrap();
        }
        tokio::time::sleep(QUIET).await;
        endpoint.stream_send("!").await.unwrap();
        assert_eq!(server.await.unwrap(), (b"but this".to_vec(), b"!".to_vec()));
    });
}

fn a_dead_peer_is_a_read_error(setup: Setup) {
    on_tokio(async {
        let workers = two_driven(setup);
        let (mut client, mut server) = streams(&workers).await;
        client.write_all(b"!").await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), b'!');
        client.into_endpoint().abort();
        assert_eq!(server.read_u8().await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    });
}

fn an_idle_driver_sleeps(setup: Setup) {
    on_tokio(async {
        let context = setup.wakeful_context();
        let [a, b] = [0, 1].map(|_| context.worker().unwrap());
        let endpoint = a.connect(b.address()).unwrap();
        let polls = std::rc::Rc::new(std::cell::Cell::new(0));
        let (count, mut driver) = (polls.clone(), Box::pin(drive(&b).unwrap()));
        tokio::task::spawn_local(std::future::poll_fn(move |context| {
            count.set(count.get() + 1);
            driver.as_mut().poll(context)
        }));
        wait(endpoint.tag_send("!", 1)).unwrap();
        b.tag_receive(vec![0], 1).await.unwrap();
        // The polling eventually stops.
        while polls.replace(0) > 0 {
            tokio::time::sleep(QUIET).await;
        }
    });
}

#[test]
fn futures_outlive_their_driver_and_a_driver_ends_with_its_worker() {
    on_tokio(async {
        let (worker, driver) = driven(Setup::shm());
        assert_eq!(drive(&worker).err(), Some(Error::AlreadyDriven));
        let receive = tokio::spawn(worker.tag_receive(vec![0], 1));
        tokio::time::sleep(QUIET).await;
        driver.abort();
        assert!(driver.await.unwrap_err().is_cancelled());
        let sender = Setup::shm().context(&[]).worker().unwrap();
        let endpoint = sender.connect(worker.address()).unwrap();
        endpoint.tag_send("!", 1).await.unwrap();
        receive.await.unwrap().unwrap();

        let driver = tokio::spawn(drive(&worker).unwrap());
        let orphan = tokio::spawn(worker.tag_receive(vec![0], 1));
        drop(worker);
        assert_eq!(driver.await.unwrap(), Ok(()));
        assert_eq!(orphan.await.unwrap().unwrap_err().error, Error::Cancelled);
        assert_eq!(drive(&sender).err(), Some(Error::FeatureMissing(Features::WAKEUP)));
    });
}
