//! The plugin's side of the ABI: C functions that call a transport's trait methods.
//!
//! Every function here has the same contract, which [`Plugin`](crate::Plugin) and the other host
//! wrappers keep: each handle is a live object of the type that the function names, made through
//! this table; an interface is used by one thread at a time; and slices and callbacks live until
//! the call returns.
#![expect(unsafe_op_in_unsafe_fn, reason = "one contract, stated above, covers every function")]

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::slice;

use super::*;
use crate::transport::{Connector, Interface, MemoryDomain, Registration, RemoteKey, Transport};
use crate::{Capabilities, Error, Outcome, Parcel, Result};

type InterfaceOf<T> = <<T as Transport>::Domain as MemoryDomain>::Interface;
type ConnectorOf<T> = <InterfaceOf<T> as Interface>::Connector;

impl Table {
    /// The table of `T`, for [`export_plugin!`](crate::export_plugin).
    pub const fn of<T: Transport>() -> Self {
        Self {
            header: Header { magic: MAGIC, version: VERSION, size: size_of::<Self>() as u32 },
            name: Bytes::text(T::NAME),
            initialize: host::initialize,
            last_error,
            settings: settings::<T>,
            devices: devices::<T>,
            open: open::<T>,
            open_interface: open_interface::<T::Domain>,
            allocate: allocate::<T::Domain>,
            allocate_over: Some(allocate_over::<T::Domain>),
            register: register::<T::Domain>,
            register_device: Some(register_device::<T::Domain>),
            register_cached: Some(register_cached::<T::Domain>),
            pack_key,
            unpack_key: unpack_key::<T::Domain>,
            address: address::<ConnectorOf<T>>,
            reaches: reaches::<ConnectorOf<T>>,
            offer: offer::<ConnectorOf<T>>,
            accept: accept::<ConnectorOf<T>>,
            complete: complete::<ConnectorOf<T>>,
            encrypt: Some(encrypt::<ConnectorOf<T>>),
            attach: attach::<InterfaceOf<T>>,
            hang_up: hang_up::<InterfaceOf<T>>,
            is_connected: Some(is_connected::<InterfaceOf<T>>),
            close: close::<InterfaceOf<T>>,
            send_short: send_short::<InterfaceOf<T>>,
            send_packed: send_packed::<InterfaceOf<T>>,
            send_gathered: send_gathered::<InterfaceOf<T>>,
            read_body: read_body::<InterfaceOf<T>>,
            put: put::<InterfaceOf<T>>,
            get: get::<InterfaceOf<T>>,
            put_list: Some(put_list::<InterfaceOf<T>>),
            get_list: Some(get_list::<InterfaceOf<T>>),
            help: Some(help::<InterfaceOf<T>>),
            probe: Some(probe::<InterfaceOf<T>>),
            atomic: atomic::<InterfaceOf<T>>,
            fence: fence::<InterfaceOf<T>>,
            flush: flush::<InterfaceOf<T>>,
            progress: progress::<InterfaceOf<T>>,
            arm: arm::<InterfaceOf<T>>,
            read_body_in_place: match <InterfaceOf<T>>::READ_BODY_IN_PLACE {
                Some(_) => Some(read_body_in_place::<InterfaceOf<T>>),
                None => None,
            },
        }
    }
}

thread_local!(static LAST_ERROR: Cell<Option<Error>> = const { Cell::new(None) });

/// Runs `body`, and turns its result, or its panic, into a status.
#[inline(always)]
fn operation(body: impl FnOnce() -> Result<Outcome>) -> i32 {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(outcome)) => outcome as i32,
        Ok(Err(error)) => fail(error),
        Err(panic) => fail(panicked(panic)),
    }
}

#[inline(always)]
fn step(body: impl FnOnce() -> Result<()>) -> i32 {
    operation(|| body().map(|()| Outcome::Done))
}

#[inline(always)]
fn infallible(body: impl FnOnce()) -> i32 {
    operation(|| {
        body();
        Ok(Outcome::Done)
    })
}

#[cold]
fn fail(error: Error) -> i32 {
    let code = error.status().code();
    // While the thread ends there is nowhere to keep the text, and only the status is returned.
    let _ = LAST_ERROR.try_with(|last| last.set(Some(error)));
    code
}

#[cold]
fn panicked(panic: Box<dyn std::any::Any + Send>) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    ucs::error!(Io, "the transport panicked: {text}")
}

unsafe fn shared<'a, T>(handle: Handle) -> &'a T {
    &*handle.cast()
}

#[inline(always)]
unsafe fn unique<'a, T>(handle: Handle) -> &'a mut T {
    &mut *handle.cast()
}

unsafe fn owned<T>(handle: Handle) -> T {
    *Box::from_raw(handle.cast())
}

unsafe fn reply(parcel: Parcel, to: Callback<RawParcel>) {
    RawParcel::pass(parcel, |parcel| to.call(parcel));
}

unsafe extern "C" fn last_error(to: Callback<Bytes>) {
    if let Ok(Some(error)) = LAST_ERROR.try_with(Cell::take) {
        infallible(|| to.call(&Bytes::text(error.message())));
    }
}

unsafe extern "C" fn settings<T: Transport>(to: Callback<RawDescription>) {
    infallible(|| {
        for setting in T::SETTINGS {
            let other_names: Vec<_> = setting.other_names.iter().map(|n| Bytes::text(n)).collect();
            to.call(&RawDescription {
                name: Bytes::text(setting.name),
                default: Bytes::text(setting.default),
                doc: Bytes::text(setting.doc),
                syntax: Bytes::text(setting.syntax),
                other_names: Slice::new(&other_names),
                trusted: setting.trusted,
            });
        }
    });
}

unsafe extern "C" fn devices<T: Transport>(settings: &RawSource, to: Callback<RawDevice>) -> i32 {
    step(|| {
        for device in T::devices(settings)? {
            let (status, reason, capabilities) = match &device.capabilities {
                Ok(capabilities) => (0, "", *capabilities),
                Err(error) => (error.status().code(), error.message(), Capabilities::default()),
            };
            let (name, reason) = (Bytes::text(&device.name), Bytes::text(reason));
            to.call(&RawDevice { name, status, reason, capabilities });
        }
        Ok(())
    })
}

unsafe extern "C" fn open<T: Transport>(
    name: Bytes,
    settings: &RawSource,
    out: &mut Object,
) -> i32 {
    step(|| T::open(name.get_text(), settings).map(|domain| *out = Object::new(domain)))
}

unsafe extern "C" fn open_interface<D: MemoryDomain>(
    domain: Handle,
    wakeup: bool,
    settings: &RawSource,
    out: &mut Opened,
) -> i32 {
    step(|| {
        let interface = shared::<D>(domain).open_interface(wakeup, settings)?;
        out.descriptor = interface.descriptor().map_or(-1, |fd| fd.as_raw_fd());
        out.connector = Object::new(interface.connector());
        out.interface = Object::new(interface);
        Ok(())
    })
}

unsafe extern "C" fn allocate<D: MemoryDomain>(
    domain: Handle,
    length: usize,
    access: Access,
    fixed: *mut u8,
    out: &mut Object,
    memory: &mut Buffer,
) -> i32 {
    step(|| {
        shared::<D>(domain)
            .allocate(length, access, NonNull::new(fixed))
            .map(|it| hand_over(it, out, memory))
    })
}

unsafe extern "C" fn allocate_over<D: MemoryDomain>(
    domain: Handle,
    length: usize,
    access: Access,
    address: NonNull<u8>,
    out: &mut Object,
    memory: &mut Buffer,
) -> i32 {
    step(|| {
        shared::<D>(domain)
            .allocate_over(length, access, address)
            .map(|it| hand_over(it, out, memory))
    })
}

unsafe extern "C" fn register<D: MemoryDomain>(
    domain: Handle,
    access: Access,
    out: &mut Object,
    memory: &mut Buffer,
) -> i32 {
    step(|| shared::<D>(domain).register(*memory, access).map(|it| hand_over(it, out, memory)))
}

unsafe extern "C" fn register_cached<D: MemoryDomain>(
    domain: Handle,
    access: Access,
    out: &mut Object,
    memory: &mut Buffer,
) -> i32 {
    step(|| {
        shared::<D>(domain).register_cached(*memory, access).map(|it| hand_over(it, out, memory))
    })
}

unsafe extern "C" fn register_device<D: MemoryDomain>(
    domain: Handle,
    dmabuf: Option<&DmaBuffer<'_>>,
    access: Access,
    out: &mut Object,
    memory: &mut Buffer,
) -> i32 {
    step(|| {
        shared::<D>(domain)
            .register_device(*memory, dmabuf.copied(), access)
            .map(|it| hand_over(it, out, memory))
    })
}

/// Gives the host a registration, and the memory that it covers.
fn hand_over(registration: Box<dyn Registration>, out: &mut Object, memory: &mut Buffer) {
    (*memory, *out) = (registration.memory(), Object::new(registration));
}

unsafe extern "C" fn pack_key(registration: Handle, to: Callback<RawParcel>) -> i32 {
    step(|| shared::<Box<dyn Registration>>(registration).pack_key().map(|key| reply(key, to)))
}

unsafe extern "C" fn unpack_key<D: MemoryDomain>(
    domain: Handle,
    key: &RawParcel,
    out: &mut Object,
    mapping: &mut *const Mapping,
) -> i32 {
    step(|| {
        *out = Object::new(shared::<D>(domain).unpack_key(key.take())?);
        let key = shared::<<D::Interface as Interface>::RemoteKey>(out.handle);
        *mapping = key.mapping().map_or(ptr::null(), ptr::from_ref);
        Ok(())
    })
}

unsafe extern "C" fn address<C: Connector>(connector: Handle, to: Callback<Bytes>) -> i32 {
    infallible(|| to.call(&Bytes::new(&shared::<C>(connector).address())))
}

unsafe extern "C" fn reaches<C: Connector>(connector: Handle, address: Bytes) -> i32 {
    step(|| shared::<C>(connector).reaches(address.get()))
}

unsafe extern "C" fn offer<C: Connector>(
    connector: Handle,
    address: Bytes,
    out: &mut Object,
    to: Callback<RawParcel>,
) -> i32 {
    step(|| {
        let (offer, parcel) = shared::<C>(connector).offer(address.get())?;
        *out = Object::new(offer);
        reply(parcel, to);
        Ok(())
    })
}

unsafe extern "C" fn accept<C: Connector>(
    connector: Handle,
    address: Bytes,
    offer: &RawParcel,
    out: &mut Object,
    to: Callback<RawParcel>,
) -> i32 {
    step(|| {
        let (endpoint, parcel) = shared::<C>(connector).accept(address.get(), offer.take())?;
        *out = Object::new(endpoint);
        reply(parcel, to);
        Ok(())
    })
}

unsafe extern "C" fn complete<C: Connector>(
    connector: Handle,
    offer: Handle,
    answer: &RawParcel,
    out: &mut Object,
) -> i32 {
    step(|| {
        *out = Object::new(shared::<C>(connector).complete(owned(offer), answer.take())?);
        Ok(())
    })
}

unsafe extern "C" fn encrypt<C: Connector>(
    connector: Handle,
    endpoint: Handle,
    cipher: Cipher,
) -> i32 {
    step(|| shared::<C>(connector).encrypt(unique(endpoint), cipher))
}

unsafe extern "C" fn attach<I: Interface>(this: Handle, id: EndpointId, endpoint: Handle) -> i32 {
    step(|| unique::<I>(this).attach(id, owned(endpoint)))
}

unsafe extern "C" fn hang_up<I: Interface>(this: Handle, id: EndpointId) -> i32 {
    infallible(|| unique::<I>(this).hang_up(id))
}

unsafe extern "C" fn is_connected<I: Interface>(
    this: Handle,
    id: EndpointId,
    out: &mut bool,
) -> i32 {
    infallible(|| *out = unique::<I>(this).is_connected(id))
}

unsafe extern "C" fn close<I: Interface>(this: Handle, id: EndpointId) -> i32 {
    infallible(|| unique::<I>(this).close(id))
}

unsafe extern "C" fn send_short<I: Interface>(
    this: Handle,
    id: EndpointId,
    envelope: Envelope,
    payload: Bytes,
) -> i32 {
    operation(|| unique::<I>(this).send_short(id, envelope, payload.get()))
}

unsafe extern "C" fn send_packed<I: Interface>(
    this: Handle,
    id: EndpointId,
    envelope: Envelope,
    length: usize,
    pack: &Callback<Buffer>,
) -> i32 {
    operation(|| {
        unique::<I>(this).send_packed(id, envelope, length, |room| {
            assert_eq!(room.len(), length, "the room for a packed send has the wrong size");
            pack.call(&Buffer::new(room.as_mut_ptr(), length));
        })
    })
}

unsafe extern "C" fn send_gathered<I: Interface>(
    this: Handle,
    id: EndpointId,
    envelope: Envelope,
    header: Bytes,
    parts: Slice<Buffer>,
) -> i32 {
    operation(|| unique::<I>(this).send_gathered(id, envelope, header.get(), parts.get()))
}

unsafe extern "C" fn read_body<I: Interface>(
    this: Handle,
    id: EndpointId,
    into: *mut u8,
    length: &mut usize,
) -> i32 {
    let into = slice::from_raw_parts_mut(into.cast(), *length);
    step(|| unique::<I>(this).read_body(id, into).map(|count| *length = count))
}

unsafe extern "C" fn read_body_in_place<I: Interface>(
    this: Handle,
    id: EndpointId,
    into: *mut u8,
    length: &mut usize,
) -> i32 {
    step(|| {
        let read = I::READ_BODY_IN_PLACE.expect("the table has no such function otherwise").0;
        read(unique(this), id, Buffer::new(into, *length)).map(|count| *length = count)
    })
}

unsafe extern "C" fn put<I: Interface>(
    this: Handle,
    id: EndpointId,
    source: &Buffer,
    target: &RawTarget,
    notice: Option<&u32>,
) -> i32 {
    operation(|| unique::<I>(this).put(id, *source, target.typed(), notice.copied()))
}

unsafe extern "C" fn get<I: Interface>(
    this: Handle,
    id: EndpointId,
    destination: &Buffer,
    target: &RawTarget,
) -> i32 {
    operation(|| unique::<I>(this).get(id, *destination, target.typed()))
}

unsafe extern "C" fn put_list<I: Interface>(
    this: Handle,
    id: EndpointId,
    blocks: Slice<Block>,
    key: Handle,
    flags: Flags,
) -> i32 {
    operation(|| unique::<I>(this).put_list(id, blocks.get(), shared(key), flags))
}

unsafe extern "C" fn get_list<I: Interface>(
    this: Handle,
    id: EndpointId,
    blocks: Slice<Block>,
    key: Handle,
    flags: Flags,
) -> i32 {
    operation(|| unique::<I>(this).get_list(id, blocks.get(), shared(key), flags))
}

unsafe extern "C" fn help<I: Interface>(this: Handle, id: EndpointId) -> i32 {
    infallible(|| unique::<I>(this).help(id))
}

unsafe extern "C" fn probe<I: Interface>(this: Handle, id: EndpointId, flags: Flags) -> i32 {
    operation(|| unique::<I>(this).probe(id, flags))
}

unsafe extern "C" fn atomic<I: Interface>(
    this: Handle,
    id: EndpointId,
    atomic: &Atomic,
    target: &RawTarget,
    fetched: *mut u64,
) -> i32 {
    operation(|| unique::<I>(this).atomic(id, atomic, target.typed(), NonNull::new(fetched)))
}

unsafe extern "C" fn fence<I: Interface>(this: Handle, id: EndpointId) -> i32 {
    step(|| unique::<I>(this).fence(id))
}

unsafe extern "C" fn flush<I: Interface>(this: Handle, id: EndpointId) -> i32 {
    operation(|| unique::<I>(this).flush(id))
}

unsafe extern "C" fn progress<I: Interface>(this: Handle, events: &mut Events) -> i32 {
    infallible(|| unique::<I>(this).progress(events))
}

unsafe extern "C" fn arm<I: Interface>(this: Handle) -> i32 {
    operation(|| Ok(if unique::<I>(this).arm()? { Outcome::Done } else { Outcome::Later }))
}
