//! Receive queues, and handing buffers to them.

use std::ptr;
use std::sync::Arc;

use ucs::{OsContext, Result};

use crate::object::{Object, cannot_pin, check};
use crate::sys::{self, Functions};
use crate::{BufferPool, Port, ProtectionDomain};

/// The most receives that are posted in one call.
const CHAIN: usize = 16;

/// A queue pair's own receive queue, or a shared one.
pub trait ReceiveQueue {
    /// Posts a chain of requests. After an error, some of them may have been posted.
    ///
    /// # Safety
    /// The chain must be valid, and its memory left to the device until each request completes.
    unsafe fn post_receive(&self, first: *mut sys::ibv_recv_wr) -> Result<()>;

    /// Takes `count` buffers from `pool`, or all that are free, and posts each with its index as
    /// `wr_id`. Returns their number.
    fn post_from(&self, pool: &mut BufferPool, count: usize) -> Result<usize> {
        let count = count.min(pool.available());
        let mut parts = [sys::ibv_sge::default(); CHAIN];
        let mut requests = [sys::ibv_recv_wr::default(); CHAIN];
        for done in (0..count).step_by(CHAIN) {
            let mut next = ptr::null_mut();
            for (request, part) in requests.iter_mut().zip(&mut parts).take(count - done) {
                let index = pool.take().expect("the count is at most what is free");
                *part = pool.sge(index, usize::MAX);
                *request =
                    sys::ibv_recv_wr { wr_id: index.into(), next, sg_list: part, num_sge: 1 };
                next = request;
            }
            // SAFETY: The buffers are taken, and the pool deregisters them before it frees them.
            unsafe { self.post_receive(next) }?;
        }
        Ok(count)
    }
}

/// Receive buffers for many queue pairs.
pub struct SharedReceiveQueue {
    pub(crate) object: Object<sys::ibv_srq>,
    post: sys::Post<sys::ibv_srq, sys::ibv_recv_wr>,
    domain: Arc<ProtectionDomain>,
}

impl SharedReceiveQueue {
    /// A queue for `depth` buffers.
    pub fn new(port: &Port, depth: u32) -> Result<Arc<Self>> {
        let domain = port.domain.clone();
        let post = domain.device.operation(|table| table.post_srq_recv)?;
        let &Functions { ibv_create_srq: create, ibv_destroy_srq: destroy, .. } =
            domain.device.functions;
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let mut init_attr = sys::ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: The domain outlives the queue.
        let object =
            unsafe { Object::new(create(domain.object.as_ptr(), &mut init_attr), destroy) }
                .map_err(|error| cannot_pin("create a shared receive queue", error))?;
        Ok(Arc::new(Self { object, post, domain }))
    }
}

impl ReceiveQueue for SharedReceiveQueue {
    #[inline]
    unsafe fn post_receive(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        let (queue, mut refused) = (self.object.in_this_process()?, ptr::null_mut());
        // SAFETY: The queue is alive, and the caller keeps the chain and its memory valid.
        check(unsafe { (self.post)(queue, first, &mut refused) })
            .or_cannot(format_args!("post a shared receive on {}", self.domain.device.name()))
    }
}
