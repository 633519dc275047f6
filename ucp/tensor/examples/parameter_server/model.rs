//! A perceptron with one hidden layer, the function that it is to learn, and gradient descent.

const INPUTS: usize = 4;
const HIDDEN: usize = 32;
const BATCH: usize = 32;
const RATE: f32 = 0.1;

/// The name and the shape of each layer. The last column of the first is its bias.
pub(crate) const LAYERS: [(&str, &[usize]); 2] =
    [("hidden", &[HIDDEN, INPUTS + 1]), ("output", &[HIDDEN])];

/// Weights or gradients, by layer.
pub(crate) type Layers = [Vec<f32>; 2];

pub(crate) fn initial_weights() -> Layers {
    let mut random = fastrand::Rng::with_seed(u64::MAX);
    LAYERS.map(|(_, shape)| (0..shape.iter().product()).map(|_| random.f32() - 0.5).collect())
}

/// The mean squared error on the batch that has this number, and its gradients.
pub(crate) fn loss_and_gradients([hidden, output]: [&[f32]; 2], batch: u64) -> (f32, Layers) {
    let mut random = fastrand::Rng::with_seed(batch);
    let (mut loss, mut gradients) = (0.0, [vec![0.0; hidden.len()], vec![0.0; output.len()]]);
    for _ in 0..BATCH {
        let mut input = [1.0; INPUTS + 1];
        input[..INPUTS].fill_with(|| 2.0 * random.f32() - 1.0);
        let truth = (2.0 * input[0]).sin() + input[1] - 0.5 * input[2] * input[3];

        let units: Vec<_> = hidden.chunks(input.len()).map(|row| dot(row, &input).tanh()).collect();
        let error = dot(output, &units) - truth;
        loss += error * error / BATCH as f32;

        let slope = 2.0 * error / BATCH as f32;
        for (index, unit) in units.into_iter().enumerate() {
            gradients[1][index] += slope * unit;
            let inner = slope * output[index] * (1.0 - unit * unit);
            add(&mut gradients[0][index * input.len()..], &input, inner);
        }
    }
    (loss, gradients)
}

/// Applies one of the `shares` gradients of a step.
pub(crate) fn descend(weights: &mut [f32], gradient: &[f32], shares: u64) {
    add(weights, gradient, -RATE / shares as f32);
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn add(sums: &mut [f32], terms: &[f32], factor: f32) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}
