//! `ucx-info --check-rdma`: checked traffic on each of this host's adapters, and a report of the outcome.
//!
//! Each check connects two workers of this process, so the adapter sends to itself.

use std::path::Path;
use std::time::{Duration, Instant};

use ucp::{Access, AtomicOperation, Block, Config, Context, Endpoint, Request, Result, Worker};
use ucs::{OsContext, error};
use uct::Features;

use super::{advice, build, devices, system};
use crate::base::console;

/// How long any one step may take.
const PATIENCE: Duration = Duration::from_secs(60);
const SIZE: usize = 1 << 20;

struct Check {
    name: &'static str,
    /// What the port must offer, as `rc_verbs`.
    needs: Features,
    settings: &'static [(&'static str, &'static str)],
    run: fn(&Pair) -> Result<()>,
}

const fn check(
    name: &'static str,
    settings: &'static [(&'static str, &'static str)],
    run: fn(&Pair) -> Result<()>,
) -> Check {
    Check { name, needs: Features::GET, settings, run }
}

const ON_EACH_PORT: &[Check] = &[
    check("messages", &[], messages),
    check("datagrams", &[("TLS", "ud_verbs")], messages),
    check("write rendezvous", &[("RNDV_SCHEME", "put_zcopy")], messages),
    check("puts, gets and lists", &[], remote_memory),
    Check {
        needs: Features::ATOMIC64,
        ..check("atomics on the adapter", &[("ATOMIC_MODE", "device")], atomics)
    },
    check(
        "RC on demand",
        &[("TLS", "rc_verbs,ud_verbs"), ("NUM_EPS", "1000000")],
        connection_on_demand,
    ),
    check("fail-over to tcp and back", &[("TLS", "rc_verbs,tcp")], fail_over),
];

const ON_ALL_PORTS: &[Check] =
    &[check("striping", &[], striping), check("fail-over between rails", &[], fail_over)];

pub(super) fn run(report: &Path) -> Result<()> {
    let (config, mut failures) = (Config::from_env()?, 0);
    let mut text =
        [build::version(), system::describe()?, system::topology(Path::new("/sys"))].concat();
    let all = Context::builder().config(config.clone()).build()?;
    text += &devices::list(&all, None)?.text();
    text += &advice::describe(&advice::for_this_host(Ok(&all)));
    let save = |text: &str| {
        std::fs::write(report, text).or_cannot(format_args!("write {}", report.display()))
    };

    let context = Context::builder().config(config.clone()).build()?;
    let ports = context.resources().iter().filter(|it| it.transport == "rc_verbs");
    let mut plan: Vec<_> =
        ports.map(|it| (it.device.clone(), it.capabilities.features, ON_EACH_PORT)).collect();
    if plan.len() > 1 {
        let names: Vec<_> = plan.iter().map(|(name, ..)| name.as_str()).collect();
        plan.push((names.join(","), Features::all(), ON_ALL_PORTS));
    }
    let mut rejections = context.rejections().iter().filter(|it| it.transport == "rc_verbs");
    let reason =
        rejections.next().map_or_else(|| "the settings allow none".into(), ToString::to_string);
    drop(context);
    text += "#\n# Checks\n#\n";
    if plan.is_empty() {
        text += &format!("# None could run: {reason}\n");
    }
    save(&text)?;
    for (ports, features, checks) in &plan {
        for Check { name, needs, settings, run } in *checks {
            let outcome = match features
                .contains(*needs)
                .then(|| run(&Pair::new(config.clone(), ports, settings)?))
            {
                None => "not offered by the adapter".to_owned(),
                Some(Ok(())) => "passed".to_owned(),
                Some(Err(error)) => {
                    failures += 1;
                    format!("FAILED: {error}")
                }
            };
            let line = format!("# {ports}, {name}: {outcome}\n");
            text += &line;
            save(&text).and_then(|()| console::print(line))?;
        }
    }
    match (plan.is_empty(), failures) {
        (true, _) => Err(error!(NoDevice, "no RDMA port can be used: {reason}").into()),
        (false, 0) => Ok(console::print(format!(
            "# Every check passed. The report is {}\n",
            report.display()
        ))?),
        (false, _) => Err(error!(
            Rejected,
            "checks that failed: {failures}; the report is {}",
            report.display()
        )
        .into()),
    }
}

struct Pair {
    endpoint: Endpoint,
    workers: [Worker; 2],
    context: Context,
}

impl Pair {
    fn new(mut config: Config, ports: &str, settings: &[(&str, &str)]) -> Result<Self> {
        config
            .set("TLS", "rc_verbs")
            .set("NET_DEVICES", format!("{ports},lo"))
            .set("WARN_INVALID_CONFIG", "n");
        settings.iter().for_each(|(name, value)| _ = config.set(name, value));
        let context = Context::builder().config(config).build()?;
        let workers = [context.worker()?, context.worker()?];
        let endpoint = workers[0].connect(workers[1].address())?;
        endpoint.report().map(|_| Self { endpoint, workers, context })
    }

    fn until(&self, what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !done()? {
            expect(Instant::now() < deadline, format_args!("{what} within {PATIENCE:?}"))?;
            if self.workers.iter().map(Worker::progress).sum::<usize>() == 0 {
                std::thread::sleep(Duration::from_micros(100));
            }
            self.endpoint.status()?;
        }
        Ok(())
    }

    fn finish<B: Send, T>(&self, mut request: Request<B, T>) -> Result<(B, T)> {
        self.until("the end of an operation", || Ok(request.test()))?;
        Ok(request.wait().map(|done| (done.buffer, done.info))?)
    }

    /// Sends a message, does something `meanwhile`, and checks what arrives.
    fn transfer(&self, size: usize, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let bytes = noise(size);
        let send = self.endpoint.tag_send(bytes.clone(), 1);
        meanwhile()?;
        let (received, _) = self.finish(self.workers[1].tag_receive(vec![0; size], 1))?;
        self.finish(send)?;
        expect(received == bytes, format_args!("an intact message of {size} bytes"))
    }

    /// The transport and the device of each lane.
    fn lanes(&self) -> Result<Vec<(String, String)>> {
        Ok(self
            .endpoint
            .counters()?
            .lanes
            .into_iter()
            .map(|lane| (lane.transport, lane.device))
            .collect())
    }
}

fn expect(is_so: bool, what: impl std::fmt::Display) -> Result<()> {
    if is_so { Ok(()) } else { Err(error!(Io, "expected {what}").into()) }
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes
}

/// Large buffers are freed and allocated again, so a stale registration would send old bytes.
fn messages(pair: &Pair) -> Result<()> {
    [0, 8, 200, 5000, 20_000, SIZE, SIZE]
        .into_iter()
        .try_for_each(|size| pair.transfer(size, || Ok(())))
}

fn remote_memory(pair: &Pair) -> Result<()> {
    let (region, endpoint, bytes) =
        (pair.context.allocate(SIZE, Access::all())?, &pair.endpoint, noise(SIZE));
    let key = endpoint.unpack_key(region.packed_key())?;
    let block =
        |local: usize| Block { local, remote: (SIZE - 32768 - local) as u64, length: 32768 };
    let reversing: Vec<_> = (0..SIZE).step_by(32768).map(block).collect();
    pair.finish(endpoint.put(bytes.clone(), &key, 0))?;
    endpoint.fence()?;
    let (reversed, ()) = pair.finish(endpoint.get_list(vec![0; SIZE], &key, &reversing, None))?;
    expect(reversed.rchunks(32768).eq(bytes.chunks(32768)), "a list to get what was put")?;
    pair.finish(endpoint.put_list(bytes, &key, &reversing, None))?;
    endpoint.fence()?;
    expect(
        pair.finish(endpoint.get(vec![0; SIZE], &key, 0))?.0 == reversed,
        "to get what a list has put",
    )
}

fn atomics(pair: &Pair) -> Result<()> {
    let region = pair.context.allocate(8, Access::all())?;
    let key = pair.endpoint.unpack_key(region.packed_key())?;
    let steps = [
        (AtomicOperation::Add(5u64), 0),
        (AtomicOperation::Xor(6), 5),
        (AtomicOperation::Swap(9), 3),
    ];
    steps.into_iter().try_for_each(|(operation, earlier)| {
        let (_, found) = pair.finish(pair.endpoint.fetch_atomic(operation, &key, 0))?;
        expect(found == earlier, format_args!("{operation:?} to find {earlier}, not {found}"))
    })
}

fn connection_on_demand(pair: &Pair) -> Result<()> {
    expect(pair.lanes()?[0].0 == "ud_verbs", "a start on datagrams")?;
    pair.transfer(2 * SIZE, || Ok(()))?;
    pair.until("a reliable connection", || Ok(pair.lanes()?[0].0 == "rc_verbs"))?;
    pair.transfer(SIZE, || Ok(()))
}

fn fail_over(pair: &Pair) -> Result<()> {
    let first = pair.lanes()?;
    pair.transfer(SIZE, || ucp::raw::break_lane(&pair.endpoint))?;
    expect(!pair.lanes()?.contains(&first[0]), "another lane")?;
    pair.until("the first lanes to come back", || Ok(pair.lanes()? == first))?;
    pair.transfer(SIZE, || Ok(()))
}

fn striping(pair: &Pair) -> Result<()> {
    remote_memory(pair)?;
    let lanes = pair.endpoint.counters()?.lanes;
    expect(
        lanes.iter().filter(|lane| lane.sent.bytes > SIZE as u64).count() > 1,
        "two rails to share the data",
    )
}
