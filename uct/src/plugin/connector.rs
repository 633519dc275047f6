//! The making of endpoints.

use crate::abi::{Bytes, Callback, Object, RawParcel, Table};
use crate::transport::{Cipher, unsupported};
use crate::{Parcel, Result};

/// Makes an interface's endpoints, from any thread. See
/// [`transport::Connector`](crate::transport::Connector).
#[derive(Debug)]
pub struct Connector {
    pub(super) table: &'static Table,
    pub(super) object: Object,
}

/// A connection that waits for its answer.
#[derive(Debug)]
pub struct Offer {
    table: &'static Table,
    object: Object,
}

/// A connected endpoint that is not yet [attached](crate::Interface::attach).
#[derive(Debug)]
pub struct Endpoint {
    pub(super) table: &'static Table,
    pub(super) object: Object,
}

impl Connector {
    /// The interface's address.
    pub fn address(&self) -> Result<Vec<u8>> {
        let mut address = Vec::new();
        // SAFETY: The object is this table's connector, which lends the bytes for the callback.
        self.table.check(unsafe {
            let mut keep = |raw: &Bytes| address = raw.get().to_vec();
            (self.table.address)(self.object.handle, Callback::new(&mut keep))
        })?;
        Ok(address)
    }

    /// Fails, with the reason, if the interface at `address` is out of reach.
    pub fn reaches(&self, address: &[u8]) -> Result<()> {
        // SAFETY: The object is this table's connector.
        self.table.check(unsafe { (self.table.reaches)(self.object.handle, Bytes::new(address)) })
    }

    /// Starts to connect to the interface at `address`.
    pub fn offer(&self, address: &[u8]) -> Result<(Offer, Parcel)> {
        let (table, mut object) = (self.table, Object::default());
        // SAFETY: The object is this table's connector.
        let parcel = table.parcel(|to| unsafe {
            (table.offer)(self.object.handle, Bytes::new(address), &mut object, to)
        })?;
        Ok((Offer { table, object }, parcel))
    }

    /// Answers an offer from the interface at `address`.
    pub fn accept(&self, address: &[u8], offer: Parcel) -> Result<(Endpoint, Parcel)> {
        let (table, mut object) = (self.table, Object::default());
        let answer = table.parcel(|to| {
            // SAFETY: The object is this table's connector, which takes the parcel once.
            RawParcel::pass(offer, |offer| unsafe {
                (table.accept)(self.object.handle, Bytes::new(address), offer, &mut object, to)
            })
        })?;
        Ok((Endpoint { table, object }, answer))
    }

    /// Finishes what [`Self::offer`] started.
    pub fn complete(&self, offer: Offer, answer: Parcel) -> Result<Endpoint> {
        let (table, mut object) = (self.table, Object::default());
        table.owns(offer.table)?;
        // SAFETY: Connector and offer are this table's, and the plugin takes the parcel once.
        table.check(RawParcel::pass(answer, |answer| unsafe {
            (table.complete)(self.object.handle, offer.object.into_handle(), answer, &mut object)
        }))?;
        Ok(Endpoint { table, object })
    }

    /// Has an `endpoint` that this connector has made use `cipher` on its socket.
    pub fn encrypt(&self, endpoint: &mut Endpoint, cipher: Cipher) -> Result<()> {
        let encrypt = self.table.encrypt.ok_or_else(|| unsupported("encrypt"))?;
        self.table.owns(endpoint.table)?;
        // SAFETY: Connector and endpoint are this table's, and nothing else uses the endpoint.
        self.table.check(unsafe { encrypt(self.object.handle, endpoint.object.handle, cipher) })
    }
}
