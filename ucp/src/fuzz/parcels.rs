//! Fuzzing of the transports' parcels: keys and handshakes, with real descriptors in any order.

use std::sync::LazyLock;

use uct::{Access, Domain, EndpointId, Envelope, Events, Extent, Features, Flags, Parcel};
use ucx_fuzzing::{Input, assert_printable};

use crate::Context;

static CONTEXT: LazyLock<Context> = LazyLock::new(|| super::context(&[("TLS", "self,sm,tcp")]));

/// The body of the target `parcels`.
pub fn fuzz_parcels(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let index = input.below(CONTEXT.resources().len());
    let domain = &CONTEXT.0.inventory.domains[index];
    let features = CONTEXT.resources()[index].capabilities.features;
    // One that only reads memory would try that on whichever process its handshake named.
    let outcome = match features.contains(Features::MESSAGES) && input.one_in(2) {
        true => handshake(domain, &mut input),
        false => key(domain, features, &mut input),
    };
    let _ = outcome.map_err(assert_printable);
}

fn key(domain: &Domain, features: Features, input: &mut Input<'_>) -> ucs::Result<()> {
    let memory = [0; 100];
    let registration = match features.contains(Features::ALLOCATE) {
        true => domain.allocate(input.pick(&[100, 0, 4096, 4097]), Access::all(), None)?,
        // SAFETY: The memory outlives the registration.
        false => unsafe { domain.register(uct::Buffer::new(memory.as_ptr(), 100), Access::READ) }?,
    };
    let parcel = forge(registration.pack_key()?, input);
    let words = parcel.bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    let words: Vec<_> = words.collect();
    let key = domain.unpack_key(parcel)?;
    let Some(mapping) = key.mapping() else { return Ok(()) };
    // Some three words of the key are its extent.
    for Extent { address, length, .. } in words.array_windows().map(|&it| Extent::from_words(it)) {
        for offset in [0, length.wrapping_sub(1), length, input.number()] {
            if let Ok(byte) = mapping.locate(address.wrapping_add(offset), 1, Access::empty()) {
                // SAFETY: The mapping vouches for it, which is what is being tested.
                unsafe { byte.read_volatile() };
            }
        }
    }
    Ok(())
}

fn handshake(domain: &Domain, input: &mut Input<'_>) -> ucs::Result<()> {
    let (mut interface, connector) = domain.open_interface(input.one_in(2), &CONTEXT.0.config)?;
    let address = connector.address()?;
    let _ = connector.reaches(&input.mutate(&address)).map_err(assert_printable);
    let (offer, parcel) = connector.offer(&address)?;
    let (callee, answer) = connector.accept(&address, forge(parcel, input))?;
    let caller = connector.complete(offer, forge(answer, input))?;
    let mut events = Events::default();
    for (id, endpoint) in [(EndpointId(0), caller), (EndpointId(1), callee)] {
        interface.attach(id, endpoint)?;
        let envelope = Envelope { id: 1, word: 2, flags: Flags::UNTRACKED };
        let _ = interface.send_short(id, envelope, b"short")?;
        interface.progress(&mut events).expect("the transport has panicked");
    }
    Ok(())
}

fn forge(Parcel { bytes, mut descriptors }: Parcel, input: &mut Input<'_>) -> Parcel {
    if let Some(last) = descriptors.len().checked_sub(1) {
        match input.below(16) {
            13 => descriptors.swap(input.below(last + 1), input.below(last + 1)),
            14 => drop(descriptors.remove(input.below(last + 1))),
            15 => descriptors.push(descriptors[0].try_clone().unwrap()),
            _ => {}
        }
    }
    Parcel { bytes: if input.one_in(2) { input.mutate(&bytes) } else { bytes }, descriptors }
}

#[test]
fn forged_parcels_are_refused_or_harmless() {
    ucx_fuzzing::check(2000, 80, fuzz_parcels);
}
