//! A system call that a container forbids costs a lane, not the connection.

use ucp::report::Protocol;
use ucp::{Access, Endpoint};
use ucx_tests::*;

/// Makes `call` fail with `EPERM` in every thread of this process.
fn forbid(call: libc::c_long) {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: The program outlives the call.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) }, 0);
}

fn reason(endpoint: &Endpoint, transport: &str) -> String {
    let mut rejections = endpoint.report().unwrap().rejections.into_iter();
    rejections.find(|rejection| rejection.transport == transport).unwrap().reason
}

fn send_a_megabyte(pair: &Pair) {
    let send = pair.endpoint.tag_send(pattern(1, 1 << 20), 1);
    assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; 1 << 20], 1)).unwrap().buffer, 1);
    pair.finish(send).unwrap();
}

#[test]
fn without_cross_process_reads_data_goes_through_the_ring() {
    Child::spawn(|_| {
        let earlier = Pair::new(Setup::shm_and_cma());
        let path = |pair: &Pair| pair.endpoint.report().unwrap().message_path(1 << 20).protocol;
        assert_eq!(path(&earlier), Protocol::RendezvousGet);
        forbid(libc::SYS_process_vm_readv);

        // A lane that was made already fails each time, and the data takes the other way.
        send_a_megabyte(&earlier);
        let region = earlier.context.register(pattern(2, 1000).into(), Access::READ).unwrap();
        let key = earlier.endpoint.unpack_key(region.packed_key()).unwrap();
        assert_pattern(
            &earlier.finish(earlier.endpoint.get(vec![0; 1000], &key, 0)).unwrap().buffer,
            2,
        );

        let later = Pair::new(Setup::shm_and_cma());
        assert_eq!(path(&later), Protocol::Rendezvous);
        assert!(reason(&later.endpoint, "cma").contains("seccomp"));
        send_a_megabyte(&later);
    })
    .join();
}

#[test]
fn without_shared_memory_the_endpoint_comes_up_on_tcp() {
    Child::spawn(|_| {
        let context = context(&[]).unwrap();
        let [a, b] = [0, 1].map(|_| context.worker().unwrap());
        forbid(libc::SYS_memfd_create);

        let endpoint = a.connect(b.address()).unwrap();
        drop(endpoint.tag_send(b"early", 1));
        assert_eq!(endpoint.report().unwrap().lanes[0].transport, "tcp");
        assert!(reason(&endpoint, "shm").contains("shared memory"));
        assert_eq!(finish(&[&a, &b], b.tag_receive(vec![0; 5], 1)).unwrap().buffer, b"early");
    })
    .join();
}
