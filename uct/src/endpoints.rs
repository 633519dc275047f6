//! A table for a transport to keep its endpoints in.

use crate::{EndpointId, Error, Result};

/// An interface's endpoints, by id.
#[derive(Debug)]
pub struct Endpoints<E>(Vec<Option<Box<E>>>);

impl<E> Endpoints<E> {
    /// Adds an endpoint.
    pub fn insert(&mut self, id: EndpointId, endpoint: E) {
        let index = id.0 as usize;
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = Some(Box::new(endpoint));
    }

    /// Takes an endpoint out.
    pub fn remove(&mut self, id: EndpointId) -> Option<E> {
        self.0.get_mut(id.0 as usize)?.take().map(|endpoint| *endpoint)
    }

    /// The endpoint with this id, if there is one.
    #[inline]
    pub fn find(&mut self, id: EndpointId) -> Option<&mut E> {
        self.0.get_mut(id.0 as usize)?.as_deref_mut()
    }

    /// The endpoint with this id, or an error.
    #[inline]
    pub fn get(&mut self, id: EndpointId) -> Result<&mut E> {
        self.find(id).ok_or_else(|| unknown_endpoint(id))
    }

    /// Every endpoint. This takes time in proportion to the highest id.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (EndpointId, &mut E)> {
        (0..).map(EndpointId).zip(&mut self.0).filter_map(|(id, e)| Some((id, e.as_deref_mut()?)))
    }
}

impl<E> Default for Endpoints<E> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

#[cold]
fn unknown_endpoint(id: EndpointId) -> Error {
    ucs::error!(NotConnected, "the interface has no endpoint {}", id.0)
}
