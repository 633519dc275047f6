//! Datagrams that no correct peer sends are dropped, counted, and harm nothing.

mod support;

use std::sync::{Arc, Mutex};

use ucs::config::Config;
use uct_verbs::simulated::{Adapter, Model};
use uct_verbs::{
    AddressHandle, CompletionQueue, Kind, Port, PortAddress, QpInitAttr, QueuePair, sys,
};

use self::support::*;

const QKEY: u32 = 0x7563_7872;

struct Log(Mutex<Vec<String>>);

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(format!("{} {}", record.level(), record.args()));
    }

    fn flush(&self) {}
}

/// Sends each datagram from a queue pair of the test's own.
fn send_by_hand(to: &Host, datagrams: &[Vec<u8>]) {
    let adapter = Adapter::plug_in(Model::default());
    let port: Arc<Port> = Port::open(&adapter.port(), &Config::default(), &uct_verbs::UD).unwrap();
    let completions = &CompletionQueue::new(&port, 64, None).unwrap();
    let init = QpInitAttr::simple(Kind::Datagram { qkey: QKEY }, 64, 1, completions);
    let pair = QueuePair::new(&port, init).unwrap();
    let peer = PortAddress::parse(&to.connector.address().unwrap()[4..]).unwrap();
    let handle = AddressHandle::new(&port, &port.path_to(&peer).unwrap()).unwrap();
    for datagram in datagrams {
        let (addr, length) = (datagram.as_ptr().expose_provenance() as u64, datagram.len() as u32);
        let mut part = sys::ibv_sge { addr, length, lkey: 0 };
        let mut request = sys::ibv_send_wr {
            sg_list: &mut part,
            num_sge: (length > 0).into(),
            opcode: sys::IBV_WR_SEND,
            send_flags: sys::IBV_SEND_INLINE,
            ..Default::default()
        };
        let (ah, remote_qpn) = (handle.as_ptr(), to.queue_pair());
        request.wr.ud = sys::ibv_send_wr_ud { ah, remote_qpn, remote_qkey: QKEY };
        // SAFETY: The data is inline, and the simulated adapter sends it within the call.
        unsafe { pair.post_send(&mut request) }.unwrap();
    }
}

#[test]
fn they_are_dropped_and_counted() {
    static LOG: Log = Log(Mutex::new(Vec::new()));
    log::set_logger(&LOG).unwrap();
    log::set_max_level(log::LevelFilter::Info);

    let (mut a, mut b) = pair();
    a.stream(&mut b, 0, 10, 8);
    let ack_for = |name: u64| [&name.to_le_bytes()[..], &[0; 20]].concat();
    let name = b.ends[&0].name;
    let malformed = [vec![], vec![1; 27], vec![0xff; 100], ack_for(name)];
    send_by_hand(&b, &malformed);
    send_by_hand(&b, &[ack_for(0), ack_for(name ^ 1 << 40)]);
    a.stream(&mut b, 0, 10, 8);
    b.stream(&mut a, 0, 10, 8);
    drop(b);

    let log = LOG.0.lock().unwrap().clone();
    let warnings: Vec<_> = log.iter().filter(|line| line.starts_with("WARN")).collect();
    assert!(matches!(&warnings[..], [one] if one.contains("shorter than a header")), "{log:#?}");
    let counters = log.last().unwrap();
    assert!(counters.contains("; 20 received, "), "{counters}");
    assert!(counters.ends_with("4 malformed, 2 for no endpoint"), "{counters}");
}
