//! Rules for what a transport says of itself, and for making connections.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::thread;

use super::Subject;
use super::host::{Damage, Handshake, Node, Rig, Step};
use crate::socket::DeviceAddress;
use crate::{Capabilities, Features, Flags, Message, Reach, Status};

/// The features, limits and costs agree with one another.
pub fn capabilities_are_sane(subject: &Subject) {
    let capabilities = &subject.capabilities;
    let &Capabilities { features, max_short, max_packed, max_gathered, .. } = capabilities;
    let atomics = Features::ATOMIC32 | Features::ATOMIC64;
    let transfers = Features::PUT | Features::GET;
    assert!(Features::all().contains(features), "unknown features in {features:?}");
    assert!(features.intersects(Features::MESSAGES | transfers | atomics), "it offers nothing");
    for (feature, one_of) in [
        (Features::GATHER, Features::MESSAGES),
        (Features::PUT_NOTIFY, Features::PUT),
        (Features::COHERENT_ATOMICS, atomics),
        (Features::NEEDS_LOCAL_KEY, Features::REGISTER),
        (transfers | atomics, Features::ALLOCATE | Features::REGISTER),
    ] {
        let is_met = !features.intersects(feature) || features.intersects(one_of);
        assert!(is_met, "{feature:?} needs one of {one_of:?}");
    }

    if subject.has(Features::MESSAGES) {
        assert!(max_packed >= Capabilities::MIN_PACKED, "max_packed is {max_packed}");
    }
    if subject.has(Features::GATHER) {
        assert!(max_gathered >= Message::MIN_START, "max_gathered is {max_gathered}");
    }
    let largest = max_short.max(max_packed).max(max_gathered);
    assert!(u32::try_from(largest).is_ok(), "no event can report a message of {largest} bytes");
    assert!(!features.intersects(transfers) || capabilities.max_transfer >= 8, "max_transfer");

    let &Capabilities { latency, overhead, registration, bandwidth, .. } = capabilities;
    for seconds in [latency, overhead, registration] {
        assert!((0.0..1.0).contains(&seconds), "a cost of {seconds} seconds");
    }
    assert!(bandwidth.is_finite() && bandwidth >= 1.0, "a bandwidth of {bandwidth}");
    assert_eq!(capabilities.reserved, [0; 8], "the reserved fields");

    if subject.has(Features::SOCKET) {
        assert_ne!(capabilities.reach, Reach::Worker, "a worker does not dial itself");
        let address = Rig::new(subject, false).nodes[0].connector.address().unwrap();
        assert!(DeviceAddress::unpack(&address).count() > 0, "its address lists no IP address");
    }
}

/// Each setting is read before any traffic, and a bad value is an error that names it.
pub fn a_bad_setting_is_named(subject: &Subject) {
    let open = |settings| {
        subject.plugin.devices(&settings)?;
        subject.plugin.open(&subject.device, &settings)?.open_interface(false, &settings).map(drop)
    };
    open(subject.settings.clone()).expect("opening the device with good settings");
    for setting in subject.plugin.settings() {
        let name = setting.name;
        assert!(!setting.doc.is_empty() && !name.starts_with("UCX_"), "{setting:?}");
        let mut settings = subject.settings.clone();
        // This character stands for bytes that are not UTF-8, which no type of setting accepts.
        settings.set(name, char::REPLACEMENT_CHARACTER);
        let Err(error) = open(settings) else { panic!("UCX_{name} is never read") };
        assert_eq!(error.status(), Status::InvalidParam, "{error}");
        assert!(error.message().contains(name), "the error for UCX_{name} is: {error}");
    }
}

/// No program that the process starts inherits the interface's descriptor, or a parcel's.
pub fn descriptors_close_on_exec(subject: &Subject) {
    let check = |descriptor: BorrowedFd<'_>| {
        // SAFETY: This request only reads the descriptor's flags.
        let flags = unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_GETFD) };
        assert_eq!(flags, libc::FD_CLOEXEC, "the flags of a descriptor");
    };
    let rig = Rig::new(subject, true);
    rig.nodes[0].interface.descriptor().into_iter().for_each(check);
    let handshake = rig.handshake();
    let endpoints =
        handshake.run(|_, parcel| parcel.descriptors.iter().map(AsFd::as_fd).for_each(check));
    endpoints.expect("connecting");
}

/// Connectors work on several threads at once, with no call to their interfaces.
pub fn another_thread_can_connect(subject: &Subject) {
    let mut rig = Rig::new(subject, false);
    let handshake = rig.handshake();
    let connections = thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| handshake.run(|_, _| {})));
        threads.map(|thread| thread.join().unwrap().expect("connecting"))
    });
    for endpoints in connections {
        let (a, b) = rig.adopt(endpoints);
        let (b, a) = (rig.attach(b), rig.attach(a));
        rig.exchange(a, b);
    }
}

/// What is sent to an endpoint before it is attached waits for it, whichever side that is.
pub fn messages_may_come_before_attach(subject: &Subject) {
    let Some((mut rig, ..)) = Rig::with_messages(subject, false) else { return };
    for offerer_sends in [true, false] {
        let endpoints = rig.handshake().run(|_, _| {}).expect("connecting");
        let (a, b) = rig.adopt(endpoints);
        let (early, late) = if offerer_sends { (a, b) } else { (b, a) };
        let early = rig.attach(early);
        for &kind in rig.kinds() {
            rig.send(early, kind, 100, Flags::empty());
        }
        rig.idle();
        let late = rig.attach(late);
        rig.deliver(early, late);
        rig.exchange(early, late);
    }
}

/// The host may drop an offer, or endpoints that it never attached.
pub fn an_abandoned_handshake_harms_nothing(subject: &Subject) {
    let mut rig = Rig::new(subject, false);
    let before = rig.connect();
    let Handshake { offering, accepting, .. } = rig.handshake();
    drop(offering.offer(&accepting.address().unwrap()).expect("offer"));
    drop(rig.handshake().run(|_, _| {}).expect("connecting"));
    rig.nodes.iter_mut().for_each(Node::progress);
    for (a, b) in [before, rig.connect()] {
        rig.exchange(a, b);
    }
}

/// A parcel of the wrong shape is an error. No parcel or address causes a panic.
pub fn damaged_parcels_are_errors(subject: &Subject) {
    let mut rig = Rig::new(subject, false);
    let handshake = rig.handshake();
    let mut cases = Vec::new();
    let intact = handshake.run(|step: Step, parcel| {
        cases.extend(Damage::all_for(parcel).into_iter().map(|damage| (step, damage)));
    });
    drop(intact.expect("connecting"));
    for (when, damage) in cases {
        damage.check(handshake.run(|step, parcel| {
            if step == when {
                damage.apply(parcel);
            }
        }));
    }

    // The address is only shortened: with other bytes it could name some other machine.
    let address = handshake.accepting.address().unwrap();
    for length in 0..address.len() {
        if let Err(error) = handshake.offering.reaches(&address[..length]) {
            assert!(!error.message().contains("panicked"), "{error}");
        }
    }
    let (a, b) = rig.connect();
    rig.exchange(a, b);
}
