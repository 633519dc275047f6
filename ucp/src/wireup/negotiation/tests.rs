//! The frames of a negotiation, passed by hand between its two sides.

use super::*;
use crate::recorder::{self, WIRE};

impl LocalWorker {
    /// A worker that has `devices` recorders, and does not listen.
    pub(crate) fn for_test(devices: usize) -> Self {
        let context = recorder::context(devices, &[]);
        let open = |domain: &uct::Domain| Ok(domain.open_interface(false, &context.0.config)?.1);
        let connectors: Vec<_> = context.0.inventory.domains.iter().map(open).collect();
        let address =
            Address::new(crate::wireup::identify(&context, &connectors).unwrap()).unwrap();
        Self { context, address, connectors, client_id: None, folder: None, _proc_socket: None }
    }
}

/// Negotiates until the caller is done, and returns each side's lanes and the number of offers.
fn negotiate(devices: usize) -> Result<([Lanes; 2], usize)> {
    let workers = [(); 2].map(|()| LocalWorker::for_test(devices));
    let [mut caller, mut callee] =
        [1, 0].map(|peer| Negotiation::new(workers[peer].address.clone(), true));
    let (mut step, mut offers) = (caller.start(&workers[0])?, 0);
    while let Step::Send(offer @ Frame { message: Message::Offer { .. }, .. }) = step {
        let Step::Send(answer) = callee.on_frame(&workers[1], offer)? else { panic!("no answer") };
        (step, offers) = (caller.on_frame(&workers[0], answer)?, offers + 1);
    }
    match (step, callee.on_frame(&workers[1], Message::Ready { detaches: true }.into())?) {
        (
            Step::Done { lanes: ours, is_caller: true },
            Step::Done { lanes: theirs, is_caller: false },
        ) => Ok(([ours, theirs], offers)),
        _ => panic!("a side is not done"),
    }
}

#[test]
fn a_lane_that_the_callee_refuses_is_replaced() {
    let ([first, _], offers) = negotiate(2).unwrap();
    assert_eq!(offers, 1);
    WIRE.with_borrow_mut(|wire| wire.refusals = 1);
    let ([ours, theirs], offers) = negotiate(2).unwrap();
    assert_eq!((offers, ours.plan.mirrored()), (2, theirs.plan));
    assert!(!ours.plan.lanes.contains(&first.plan.lanes[0]));
}

#[test]
fn with_no_lane_left_the_error_quotes_the_callee() {
    WIRE.with_borrow_mut(|wire| wire.refusals = 1);
    let error = negotiate(1).err().unwrap().to_string();
    assert!(error.contains("the peer says: the recorder refuses"), "{error}");
}

#[test]
fn ready_before_an_offer_is_refused() {
    let worker = LocalWorker::for_test(1);
    let step = Negotiation::new(worker.address.clone(), true)
        .on_frame(&worker, Message::Ready { detaches: true }.into());
    assert_eq!(step.err().unwrap().to_string(), "it broke the order of the handshake");
}
