//! A server and worker processes train a small model. In each step the workers fetch the weights,
//! and the server fetches their gradients. The result must equal that of one process, bit for bit.
//!
//! ```sh
//! cargo run --release --example parameter_server
//! UCX_TLS=tcp cargo run --release --example parameter_server
//! ```
//!
//! With `--wrong-batch` the workers train on other data, which the check must notice.

#![forbid(unsafe_code)]

mod model;
#[path = "../processes/mod.rs"]
mod processes;

use std::process::ExitCode;
use std::time::Instant;

use ucp_tensor::Tensor;

use crate::model::{LAYERS, Layers, descend, initial_weights, loss_and_gradients};
use crate::processes::{Child, Result, TIMEOUT, exchange, join_parent};

const WORKERS: u64 = 4;
const STEPS: u64 = 200;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => serve(0),
        ["--wrong-batch"] => serve(1),
        ["--worker", number, shift] => work(number, shift),
        _ => Err("its only option is --wrong-batch".into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("parameter_server: {error}");
    ExitCode::FAILURE
}

fn serve(shift: u64) -> Result {
    let exchange = exchange()?;
    let start = |number: u64| {
        Child::start(&exchange, &["--worker".into(), number.to_string(), shift.to_string()])
    };
    let workers = (0..WORKERS).map(start).collect::<Result<Vec<_>>>()?;
    let mut weights = Vec::new();
    for ((_, shape), values) in LAYERS.into_iter().zip(initial_weights()) {
        weights.push(exchange.pool().tensor(shape, &values)?);
    }

    for step in 0..STEPS {
        let deadline = Instant::now() + TIMEOUT;
        let mut requests = Vec::new();
        for (number, worker) in workers.iter().enumerate() {
            for ((name, _), tensor) in LAYERS.into_iter().zip(&weights) {
                // Do not wait for the offer: the gradient shows that the weights arrived.
                drop(exchange.offer(step, &format!("{name} for {number}"), tensor.clone()));
            }
            let request = |name| exchange.request(&worker.peer, step, name).with_deadline(deadline);
            requests.push((request("loss"), LAYERS.map(|(name, _)| request(name))));
        }
        // A fixed order makes the sums repeatable. Weights that are still on offer are copied
        // before they change, so a slow worker gets those of this step.
        let mut loss = 0.0;
        for (share, gradients) in requests {
            loss += share.wait()?.scalar::<f32>()? / WORKERS as f32;
            for (layer, gradient) in weights.iter_mut().zip(gradients) {
                descend(layer.values_mut()?, gradient.wait()?.values()?, WORKERS);
            }
        }
        if step == 0 {
            let lane = &exchange.worker().counters()?.endpoints[0].lanes[0];
            println!("{WORKERS} workers over {}/{}", lane.transport, lane.device);
        }
        if step % 50 == 0 || step == STEPS - 1 {
            println!("step {step:3}: loss {loss:.4}");
        }
    }

    let counters = exchange.counters()?;
    println!("the server made {} requests, of which {} missed", counters.requests, counters.misses);
    exchange.close_blocking(Some(Instant::now() + TIMEOUT))?;
    workers.into_iter().try_for_each(Child::join)?;
    compare(&weights, &train_alone())
}

fn work(number: &str, shift: &str) -> Result {
    let (number, shift): (u64, u64) = (number.parse()?, shift.parse()?);
    let exchange = exchange()?;
    let server = join_parent(&exchange)?;
    for step in 0..STEPS {
        let deadline = Instant::now() + TIMEOUT;
        let [hidden, output] = LAYERS.map(|(name, _)| {
            exchange.request(&server, step, &format!("{name} for {number}")).with_deadline(deadline)
        });
        let (hidden, output) = (hidden.wait()?, output.wait()?);
        let batch = (step * WORKERS).wrapping_add(number).wrapping_add(shift);
        let (loss, gradients) = loss_and_gradients([hidden.values()?, output.values()?], batch);

        let mut offers = vec![exchange.offer(step, "loss", exchange.pool().scalar(loss)?)];
        for ((name, shape), gradient) in LAYERS.into_iter().zip(gradients) {
            offers.push(exchange.offer(step, name, exchange.pool().tensor(shape, &gradient)?));
        }
        offers.into_iter().try_for_each(|offer| offer.with_deadline(deadline).wait())?;
    }
    Ok(exchange.close_blocking(Some(Instant::now() + TIMEOUT))?)
}

fn train_alone() -> Layers {
    let mut weights = initial_weights();
    for step in 0..STEPS {
        let old = weights.clone();
        for number in 0..WORKERS {
            let (_, gradients) = loss_and_gradients([&old[0], &old[1]], step * WORKERS + number);
            for (layer, gradient) in weights.iter_mut().zip(gradients) {
                descend(layer, &gradient, WORKERS);
            }
        }
    }
    weights
}

fn compare(found: &[Tensor], expected: &Layers) -> Result {
    for ((name, _), (found, expected)) in LAYERS.into_iter().zip(found.iter().zip(expected)) {
        if found.values::<f32>()? != expected {
            return Err(format!("the weights of layer {name} differ from one process's").into());
        }
    }
    println!("the weights equal those of training in one process");
    Ok(())
}
