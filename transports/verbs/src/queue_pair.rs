//! Queue pairs of both kinds: making them, taking them through their states, and posting to them.

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, ptr};

use ucs::{Error, OsContext, Result};

use crate::cache::make_room_for;
use crate::object::{Object, cannot_pin, check};
use crate::receive::{ReceiveQueue, SharedReceiveQueue};
use crate::sys::{self, Functions};
use crate::{CompletionQueue, Path, Port};

/// The service of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A reliable connection (RC).
    Connected,
    /// Unreliable datagrams (UD).
    Datagram {
        /// The key that senders must present.
        qkey: u32,
    },
}

/// Where a queue pair finds its receive buffers.
#[derive(Clone, Copy)]
pub enum Receives<'a> {
    /// The buffers are in the queue pair's own queue, of this depth.
    Own(u32),
    /// The buffers are in a shared receive queue.
    Shared(&'a Arc<SharedReceiveQueue>),
}

/// The attributes of a new queue pair.
#[derive(Clone, Copy)]
pub struct QpInitAttr<'a> {
    /// The transport service.
    pub kind: Kind,
    /// The depth of the send queue.
    pub sends: u32,
    /// The most scatter-gather entries in one send.
    pub parts: u32,
    /// The bytes that a send should carry inline. The device may grant fewer, or more.
    pub inline: u32,
    /// The receive queue.
    pub receives: Receives<'a>,
    /// The completion queue for sends.
    pub send_completions: &'a Arc<CompletionQueue>,
    /// The completion queue for receives.
    pub receive_completions: &'a Arc<CompletionQueue>,
}

impl<'a> QpInitAttr<'a> {
    /// Describes a queue pair with one completion queue, one part in a send, and 128 inline bytes.
    pub fn simple(kind: Kind, sends: u32, receives: u32, queue: &'a Arc<CompletionQueue>) -> Self {
        let (send_completions, receive_completions) = (queue, queue);
        let (parts, inline, receives) = (1, 128, Receives::Own(receives));
        Self { kind, sends, parts, inline, receives, send_completions, receive_completions }
    }
}

/// The parameters of a reliable connection.
#[derive(Clone, Copy, Debug)]
pub struct ConnectParams {
    /// The path to the peer.
    pub path: Path,
    /// The number of the peer's queue pair.
    pub peer: u32,
    /// The 24-bit sequence number of our first packet.
    pub sq_psn: u32,
    /// The sequence number of the peer's first packet.
    pub rq_psn: u32,
    /// The reads and atomics that we may have in flight.
    pub reads_out: u8,
    /// The reads and atomics that the peer may have in flight.
    pub reads_in: u8,
    /// An acknowledgement is awaited for 4.096 µs times two to this power.
    pub timeout: u8,
    /// How often a packet is sent again, at most 7.
    pub retries: u8,
}

impl ConnectParams {
    /// Describes a connection to queue pair `peer` with PSNs of 0, and one read in flight each way.
    pub fn simple(path: Path, peer: u32) -> Self {
        let (sq_psn, rq_psn) = (0, 0);
        Self { path, peer, sq_psn, rq_psn, reads_out: 1, reads_in: 1, timeout: 14, retries: 7 }
    }
}

/// How long a peer waits before it tries again when we had no receive buffer: 0.64 ms.
const MIN_RNR_TIMER: u8 = 12;
const INFINITE_RNR_RETRY: u8 = 7;

/// A send queue and a receive queue. Only requests with `IBV_SEND_SIGNALED` complete.
pub struct QueuePair {
    object: Object<sys::ibv_qp>,
    number: u32,
    inline: usize,
    post_send: sys::Post<sys::ibv_qp, sys::ibv_send_wr>,
    post_recv: sys::Post<sys::ibv_qp, sys::ibv_recv_wr>,
    _shared: Option<Arc<SharedReceiveQueue>>,
    _completions: [Arc<CompletionQueue>; 2],
    domain: Arc<crate::ProtectionDomain>,
    port_number: u8,
}

impl QueuePair {
    /// Makes a queue pair that accepts receive buffers. A UD queue pair is also ready to send.
    pub fn new(port: &Port, init: QpInitAttr<'_>) -> Result<Self> {
        let device = port.device();
        let (object, inline) = make_room_for(|| create(port, &init))?;
        let pair = Self {
            // SAFETY: The object is alive.
            number: unsafe { (*object.as_ptr()).qp_num },
            object,
            inline,
            post_send: device.operation(|table| table.post_send)?,
            post_recv: device.operation(|table| table.post_recv)?,
            _shared: match init.receives {
                Receives::Shared(queue) => Some(queue.clone()),
                Receives::Own(_) => None,
            },
            _completions: [init.send_completions.clone(), init.receive_completions.clone()],
            domain: port.domain.clone(),
            port_number: port.number,
        };
        pair.start(port, init.kind).map(|()| pair)
    }

    fn start(&self, port: &Port, kind: Kind) -> Result<()> {
        let (pkey_index, port_num) = (port.partition_index, port.number);
        let mut values = sys::ibv_qp_attr { pkey_index, port_num, ..Default::default() };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT;
        if let Kind::Datagram { qkey } = kind {
            values.qkey = qkey;
            self.set_state(sys::IBV_QPS_INIT, values, mask | sys::IBV_QP_QKEY)?;
            self.set_state(sys::IBV_QPS_RTR, values, 0)?;
            self.set_state(sys::IBV_QPS_RTS, values, sys::IBV_QP_SQ_PSN)?;
        } else {
            values.qp_access_flags = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
            if port.device().attributes().atomic_cap != sys::IBV_ATOMIC_NONE {
                values.qp_access_flags |= sys::IBV_ACCESS_REMOTE_ATOMIC;
            }
            self.set_state(sys::IBV_QPS_INIT, values, mask | sys::IBV_QP_ACCESS_FLAGS)?;
        }
        Ok(())
    }

    /// Fails, with the reason, unless the port's device makes queue pairs of this kind.
    pub fn probe(port: &Port, kind: Kind) -> Result<()> {
        let queue = &CompletionQueue::new(port, 2, None)?;
        Self::new(port, QpInitAttr { inline: 0, ..QpInitAttr::simple(kind, 1, 1, queue) }).map(drop)
    }

    /// Makes a [`Kind::Connected`] queue pair ready to receive and to send. A peer that has no
    /// receive buffer is waited for without end, since it may only be busy.
    pub fn connect(&self, params: &ConnectParams) -> Result<()> {
        let values = sys::ibv_qp_attr {
            ah_attr: params.path.attributes,
            path_mtu: params.path.mtu,
            dest_qp_num: params.peer,
            rq_psn: params.rq_psn,
            max_dest_rd_atomic: params.reads_in,
            min_rnr_timer: MIN_RNR_TIMER,
            sq_psn: params.sq_psn,
            max_rd_atomic: params.reads_out,
            timeout: params.timeout,
            retry_cnt: params.retries,
            rnr_retry: INFINITE_RNR_RETRY,
            ..Default::default()
        };
        let path = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN;
        let inward =
            sys::IBV_QP_RQ_PSN | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
        self.set_state(sys::IBV_QPS_RTR, values, path | inward)?;
        let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
        let outward = sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.set_state(sys::IBV_QPS_RTS, values, retries | outward)
    }

    /// Enters the error state, in which all that is posted completes as `IBV_WC_WR_FLUSH_ERR`.
    pub fn stop(&self) -> Result<()> {
        self.set_state(sys::IBV_QPS_ERR, Default::default(), 0)
    }

    /// Resets the queue pair and keeps its number. Posted requests never complete, and unpolled
    /// completions may or may not stay in their queues.
    pub fn restart(&self, port: &Port, kind: Kind) -> Result<()> {
        self.set_state(sys::IBV_QPS_RESET, Default::default(), 0)?;
        self.start(port, kind)
    }

    fn set_state(&self, qp_state: u32, values: sys::ibv_qp_attr, mask: u32) -> Result<()> {
        let (pair, modify) = (self.object.in_this_process()?, self.functions().ibv_modify_qp);
        let mut values = sys::ibv_qp_attr { qp_state, ..values };
        // SAFETY: The queue pair is alive.
        check(unsafe { modify(pair, &mut values, (mask | sys::IBV_QP_STATE) as c_int) }).map_err(
            |error| match qp_state {
                sys::IBV_QPS_RTR => self.error("reach the peer's address", error),
                _ => self.error(&format!("enter state {qp_state}"), error),
            },
        )
    }

    /// Returns the queue pair number, by which peers and completions name it.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The most bytes that a send with `IBV_SEND_INLINE` may have.
    #[inline]
    pub fn max_inline(&self) -> usize {
        self.inline
    }

    /// Posts a chain of requests. After an error, some of them may have been posted.
    ///
    /// # Safety
    /// The chain must be valid. Its memory and address handles must stay valid until a completion
    /// covers them or the queue pair is dropped. Inline data need last only for the call.
    #[inline]
    pub unsafe fn post_send(&self, first: *mut sys::ibv_send_wr) -> Result<()> {
        let (pair, mut refused) = (self.object.in_this_process()?, ptr::null_mut());
        // SAFETY: The queue pair is alive, and the caller keeps the chain and its memory valid.
        check(unsafe { (self.post_send)(pair, first, &mut refused) })
            .map_err(|error| self.error("post a send", error))
    }

    fn functions(&self) -> &'static Functions {
        self.domain.device.functions
    }

    #[cold]
    fn error(&self, what: &str, error: io::Error) -> Error {
        let (device, port, number) = (self.domain.device.name(), self.port_number, self.number);
        ucs::error!(Io, "{device}:{port}, queue pair {number:#x}: cannot {what}: {error}")
    }
}

impl ReceiveQueue for QueuePair {
    #[inline]
    unsafe fn post_receive(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        let (pair, mut refused) = (self.object.in_this_process()?, ptr::null_mut());
        // SAFETY: The queue pair is alive, and the caller keeps the chain and its memory valid.
        check(unsafe { (self.post_recv)(pair, first, &mut refused) })
            .map_err(|error| self.error("post a receive", error))
    }
}

/// Gives the object and its inline limit. No query tells that limit, so it is found by trying.
fn create(port: &Port, init: &QpInitAttr<'_>) -> Result<(Object<sys::ibv_qp>, usize)> {
    let &Functions { ibv_create_qp, ibv_destroy_qp, .. } = port.device().functions;
    let (srq, max_recv_wr, max_recv_sge) = match init.receives {
        Receives::Own(depth) => (ptr::null_mut(), depth, 1),
        Receives::Shared(queue) => (queue.object.as_ptr(), 0, 0),
    };
    let (qp_type, service) = match init.kind {
        Kind::Connected => (sys::IBV_QPT_RC, "RC"),
        Kind::Datagram { .. } => (sys::IBV_QPT_UD, "UD"),
    };
    let (max_send_wr, max_send_sge, mut max_inline_data) = (init.sends, init.parts, init.inline);
    loop {
        let cap = sys::ibv_qp_cap {
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
        };
        let mut init_attr = sys::ibv_qp_init_attr {
            send_cq: init.send_completions.object.as_ptr(),
            recv_cq: init.receive_completions.object.as_ptr(),
            srq,
            cap,
            qp_type,
            ..Default::default()
        };
        let domain = port.domain.object.as_ptr();
        // SAFETY: The caller keeps the domain and the queues for as long as the queue pair.
        match unsafe { Object::new(ibv_create_qp(domain, &mut init_attr), ibv_destroy_qp) } {
            Ok(object) => return Ok((object, init_attr.cap.max_inline_data as usize)),
            // Providers differ in the error with which they refuse the size.
            Err(_) if max_inline_data > 0 => max_inline_data /= 2,
            Err(error) => {
                let what = format_args!("create a queue pair for {service} on {}", port.name());
                return Err(cannot_pin(what, error));
            }
        }
    }
}

/// A [`Path`], in the form that a datagram's request names.
pub struct AddressHandle {
    object: Object<sys::ibv_ah>,
    _domain: Arc<crate::ProtectionDomain>,
}

impl AddressHandle {
    /// With RoCE, the kernel first looks up the peer's Ethernet address.
    pub fn new(port: &Port, path: &Path) -> Result<Self> {
        let &Functions { ibv_create_ah: create, ibv_destroy_ah: destroy, .. } =
            port.device().functions;
        let (domain, mut attributes) = (port.domain.clone(), path.attributes);
        // SAFETY: The domain outlives the handle.
        let object =
            unsafe { Object::new(create(domain.object.as_ptr(), &mut attributes), destroy) }
                .or_cannot(format_args!("reach the peer's address from {}", port.name()))?;
        Ok(Self { object, _domain: domain })
    }

    /// For [`sys::ibv_send_wr_ud::ah`].
    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_ah {
        self.object.as_ptr()
    }
}
