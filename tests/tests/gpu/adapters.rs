//! GPUDirect RDMA, between a simulated adapter and the simulated driver.

mod simulated {
    use ucp::{Access, GpuBuffer};
    use uct_verbs::simulated::{Adapter, Model};
    use ucx_tests::*;

    const SIZE: usize = 4 << 20;
    /// The two sides are on one host, where only the settings keep them from mapping each other.
    const NO_IPC: &[&str] = &["UCX_TLS=rc_verbs leaves cuda_ipc out"];

    /// Sends, puts and gets between buffers on `device`, and returns how many copies the GPU made.
    fn transfer(has_dmabuf: bool, device: u32, log: &Log) -> u64 {
        cuda::load();
        Adapter::plug_in(Model { has_dmabuf, ..Model::default() });
        let settings = &[("TLS", "rc_verbs"), ("NET_DEVICES", "all")];
        let pair = Pair::with(Setup { transport: "rc_verbs", settings }, &[log.setting()]);
        let unaligned = |bytes: &[u8]| {
            cuda::upload(device, &[&[0; 100], bytes].concat()).slice(100..100 + SIZE)
        };
        let source = unaligned(&pattern(1, SIZE)).unwrap();
        let [received, put, got]: [GpuBuffer; 3] = [(); 3].map(|()| unaligned(&[0; SIZE]).unwrap());

        let before = cuda::count(c"cuMemcpyAsync");
        let send = pair.endpoint.tag_send(source.clone(), 1);
        pair.finish(pair.b().tag_receive(received.clone(), 1)).unwrap();
        pair.finish(send).unwrap();
        let region = pair.context.register_gpu(&put, Access::all()).unwrap();
        let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
        pair.finish(pair.endpoint.put(source, &key, 0)).unwrap();
        pair.finish(pair.endpoint.flush()).unwrap();
        pair.finish(pair.endpoint.get(got.clone(), &key, 0)).unwrap();
        let copies = cuda::count(c"cuMemcpyAsync") - before;
        [received, put, got].iter().for_each(|buffer| assert_pattern(&cuda::download(buffer), 1));
        copies
    }

    #[test]
    fn an_adapter_that_takes_a_dmabuf_needs_no_copy() {
        with_linked_transports(|| {
            let log = Log::new();
            assert_eq!(transfer(true, 0, &log), 0);
            log.expect(&[NO_IPC]);
        });
    }

    #[test]
    fn an_adapter_that_refuses_gets_staged_data() {
        with_linked_transports(|| {
            let log = Log::new();
            assert!(transfer(false, 0, &log) > 0);
            log.expect(&[NO_IPC, &["an adapter cannot reach", "staged", "dmabuf"]]);
        });
    }

    #[test]
    fn a_gpu_with_no_dmabuf_is_staged() {
        with_linked_transports(|| {
            let log = Log::new();
            assert!(transfer(true, 2, &log) > 0);
            log.expect(&[NO_IPC, &["an adapter cannot reach", "no dmabuf support"]]);
        });
    }
}
