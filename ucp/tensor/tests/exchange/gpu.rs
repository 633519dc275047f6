//! Tensors on a GPU.

use ucp_tensor::{ElementType, Error, Tensor};
use ucx_tests::{Setup, assert_pattern, cuda, on_transports, pattern};

use crate::{Sides, patterned};

on_transports!([shm, tcp, cuda_ipc], a_tensor_goes_to_and_from_a_gpu);

fn a_tensor_goes_to_and_from_a_gpu(setup: Setup) {
    cuda::load();
    let sides = Sides::with(setup, |builder| builder.checksums(true));
    for (step, length) in (0..).zip([1, 5000, 5000, 3 << 20]) {
        let buffer = cuda::upload(0, &pattern(step, length));
        let on_gpu = Tensor::on_gpu(ElementType::U8, &[length], buffer).unwrap();
        assert_pattern(sides.pass("down", on_gpu.clone()).bytes(), step);
        for (name, tensor) in [("across", on_gpu), ("up", patterned(&sides.producer, step, length))]
        {
            let offer = sides.producer.offer(step, name, tensor);
            let request = sides.consumer.request_on_gpu(&sides.peer, step, name, 0);
            let mut tensor = sides.finish(request).unwrap();
            assert_eq!(tensor.shape(), [length]);
            assert!(cuda::download(tensor.gpu_buffer().unwrap()) == pattern(step, length));
            assert_eq!(tensor.bytes_mut(), Err(Error::OnGpu));
            sides.finish(offer).unwrap();
        }
    }
}
