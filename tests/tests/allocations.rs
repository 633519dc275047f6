//! Steady short sends and receives allocate nothing.
//!
//! A plugin file has an allocator of its own, so this counts at `malloc`, which they all reach.

use std::cell::Cell;
use std::ffi::c_void;
use std::rc::Rc;

use ucp::Access;
use ucx_tests::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

macro_rules! count {
    ($($name:ident => $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" {
            fn $real($($argument: $type),*) -> *mut c_void;
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
            // SAFETY: It is the function that this one stands in for.
            unsafe { $real($($argument),*) }
        }
    )*};
}

count! {
    malloc => __libc_malloc(size: usize);
    calloc => __libc_calloc(count: usize, size: usize);
    realloc => __libc_realloc(pointer: *mut c_void, size: usize);
}

fn allocations_in(action: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    action();
    ALLOCATIONS.get() - before
}

on_transports!([loopback, shm, tcp], steady_traffic_allocates_nothing);

fn steady_traffic_allocates_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    let handled = Rc::new(Cell::new(0));
    let shared = Rc::clone(&handled);
    pair.b().on_active_message(1, move |_| shared.set(shared.get() + 1)).unwrap();
    let region = pair.context.allocate(8, Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();

    let mut buffers = Some((vec![0; 100], vec![0; 100]));
    let mut round = |number: u64| {
        let (first, second) = buffers.take().unwrap();
        let expected = pair.b().tag_receive(first, number);
        // A burst, of which tcp holds some back. The first message finds no receive.
        let sends =
            [pair.endpoint.tag_send(&[1; 100], !number), pair.endpoint.tag_send(&[2; 100], number)];
        let first = pair.finish(expected).unwrap().buffer;
        buffers = Some((first, pair.finish(pair.b().tag_receive(second, !number)).unwrap().buffer));
        sends.into_iter().for_each(|send| _ = pair.finish(send).unwrap());

        pair.until(|| pair.endpoint.try_am_send(1, b"header", b"data").unwrap());
        pair.until(|| handled.get() == number + 1);
        pair.endpoint.put_blocking(&[3; 8], &key, 0, None).unwrap();
        pair.until(|| pair.endpoint.try_stream_send(&[4; 8]).unwrap());
        pair.until(|| pair.back().try_stream_receive(&mut [0; 8]).unwrap().is_some());
    };
    (0..2000).for_each(&mut round);
    assert_eq!(allocations_in(|| (2000..12_000).for_each(&mut round)), 0);
}

#[test]
fn the_counter_sees_into_a_plugin() {
    let catalog = uct::loader::Catalog::scan(&ucp::Config::default(), &[]).unwrap();
    let plugin = catalog.load("self").unwrap();
    // The host's side of this call allocates nothing: only the plugin's domain does.
    assert!(allocations_in(|| drop(plugin.open("memory", &ucp::Config::default()).unwrap())) > 0);
}
